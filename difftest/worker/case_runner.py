"""Puts one case to the kernel, with every guard, and says how it went."""

import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compare.captured import CapturedJudge
from ..compare.diagnosis import diagnose
from ..compare.judge import Explain, Judge, Observation, References, nearly_free, on_other_inputs
from ..core.backend import Backend, without_guards
from ..core.settings import Settings
from ..core.verdict import Problem, Verdict, failed
from ..operators.tensors import checksum, values
from ..strategies.captured import Captured
from ..strategies.case import Case
from . import locate
from .call import Call
from .caller import Caller, Ended, any_raised, differences, raised
from .choice import Choice
from .dry_run import DRY_JOBS, DryRunner
from .line_meter import LineMeter
from .own_code import OwnCode
from .phases import Phases
from .timing import Stopwatch, Verified
from .triton_hooks import TritonHooks

_KEPT_CPU_BYTES, _KEPT_GPU_SHARE = 2**28, 1 / 8
_NOT_REPEATED = ("fence", "graph")
"""Guards that probes and twins go without, since those differ from the case only in their values."""


class CaseRunner:
    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        settings: Settings,
        phases: Phases,
        own: OwnCode | None = None,
    ) -> None:
        """With the kernel's `own` code, a passing check also tells the lines that it reached."""
        self.backend, self.judge = backend, Judge(backend, settings, self._probe)
        self.caller = Caller(function, backend, settings, self.judge.domain, phases)
        self.triton = TritonHooks(phases.launching)
        self._meter = LineMeter(own, lambda: self.triton.is_tuning)
        self.caller.around_pass = self._meter.one_pass
        self._dry = DryRunner(self.caller, self._meter)
        self._captured = CapturedJudge(self.judge, self.caller.home, self.caller.skipped)
        self._held: Stopwatch | None = None
        self._kept: References | None = None

    def examine(
        self, case: Case, job: str, tuning: Mapping[str, str], options: Mapping[str, Any], choice: Choice | None = None
    ) -> Verdict:
        """`Worker.run` describes the jobs."""
        self.triton.begin(tuning, choice or Choice())
        held, self._held = self._held if job in ("lap", "release") else None, None
        self.caller.unguarded, self.caller.spoilt = {}, False
        self.caller.fence.begin()
        try:
            if job == "locate":
                verdict = self._locate(case)
            elif job == "cut":
                verdict = self._captured.cut(case, **options)
            elif isinstance(case, Captured) and (refusal := self._captured.refusal(case)):
                verdict = refusal
            elif job in ("time", "hold") and self.backend.space.copies(case) > 1:
                verdict = Verdict("declined", reason="a batch that is copied cannot be timed; raise `batch` instead")
            elif job in DRY_JOBS:
                verdict = self._dry.run(case, job)
            elif job not in ("lap", "release"):
                verdict = self._examine(case, job, options)
                verdict.lines = self._meter.take() if verdict.status == "passed" else {}
            elif held is None:
                verdict = Verdict("unverified", reason="its process was replaced while it was being timed")
            else:
                verdict = self._lap(held, **options) if job == "lap" else self._release(held)
        except Ended as ended:
            verdict = ended.verdict
            if verdict.problems and self.backend.space.cost(case) <= 4 * self.judge.domain.work:
                self.judge.numerics.vet(case.replace(backward=False))  # autograd may touch a faulted GPU
        finally:
            self.caller.fresh.forget()
            self._kept = self._kept if self._held else None
        if self.caller.spoilt:  # even by a probe, whose failures are passed over
            verdict = Verdict("unverified", reason="; ".join(self.caller.unguarded.values()), fatal=True)
        verdict.interpreted, verdict.tuning = self.triton.interpreted, verdict.tuning or self.triton.chosen
        verdict.offers = self.triton.offers
        missed = self.caller.fence.missed
        verdict.unguarded = ({"fence": missed} if missed and not verdict.fatal else {}) | self.caller.unguarded
        if job == "explain":
            verdict.checksum = checksum(values(case, self.caller.home))
        return verdict

    def _locate(self, case: Case) -> Verdict:
        """Calls the kernel again and again, each time with a fence at one more tensor, of which the engine is told."""
        fence, deadline = self.caller.fence, None
        for count in itertools.count():
            fence.limit(count, self.caller.phases.fencing)
            self.caller.outcome(case)
            self.caller.fresh.forget()
            fence.begin()
            deadline = deadline or time.monotonic() + locate.SECONDS  # the first call may have compiled
            if fence.left or time.monotonic() > deadline:
                break
        return Verdict("passed", fatal=True)

    def _examine(self, case: Case, job: str, options: Mapping[str, Any]) -> Verdict:
        if flaw := self.judge.numerics.flaw(case):
            return Verdict("unchecked", reason=flaw)
        with self._meter.counting(job == "check"):
            call, copies, problems = self.caller.outcome(case)
        suspect = torch.stack(self._suspicions(call))
        unequal = [flag for copy in copies[1:] for flag in differences(copies[0], copy).values()]
        tuning = dict(self.triton.chosen)
        # Gradients that are summed by atomics differ in every timed call, and are then judged a second time.
        self._kept = {} if job in ("time", "hold") and call.differentiable and self._room_for(copies[0]) else None
        observation = Observation(case, call.arguments(), copies, self.backend, kept=self._kept)
        explain = diagnose if job in ("explain", "hold") else None
        judge = self._captured if isinstance(case, Captured) else self.judge
        verdict = self._wrong_step(call, explain) or judge.verdict(observation, explain)
        verdict.fingerprint = self.judge.numerics.fingerprint(observation.arguments)
        verdict.tuning, verdict.differentiable = tuning, call.differentiable if case.backward else None
        # Judging has waited for the device, so reading the flags now does not.
        verdict.varies = self.backend.space.copies(case) == 1 and any_raised(unequal)
        if any(suspect.tolist()):
            problems += self._damage(call)
        if problems:
            own = verdict.problems if verdict.case is None else []
            verdict.status, verdict.problems, verdict.case = "failed", problems + own, None
        del observation  # its references would take the room of the twins'
        if not verdict.problems and job != "probe":
            verdict = self._with_twins(case, verdict, explain, list(copies[0]) if job in ("time", "hold") else [])
        if job not in ("time", "hold") or verdict.status != "passed":
            return verdict
        with self.caller.kernel():
            watch = Stopwatch(Verified(call, verdict, copies[0]), self.caller.kernel, **options)
        timing = watch.timing() if job == "time" else None
        if job == "hold":
            self._held = watch
        elif (after := self._release(watch)).status != "passed":
            return after
        return replace(verdict, timing=timing, cost=watch.cost)

    def _wrong_step(self, call: Call, explain: Explain | None) -> Verdict | None:
        """The verdict on the first of a run's earlier calls to fail. The very first is a case by itself."""
        for number, (case, arguments, found) in enumerate(call.steps, 1):
            verdict = self.judge.verdict(Observation(case, arguments, [found], self.backend), explain)
            if verdict.problems and number == 1:
                return replace(verdict, case=verdict.case or case)
            if verdict.problems:
                note = f" (in call {number} of the run)"
                return replace(verdict, problems=[replace(x, message=x.message + note) for x in verdict.problems])
        return None

    def _with_twins(self, case: Case, verdict: Verdict, explain: Explain | None, timed: list[str]) -> Verdict:
        """A pass stands only if the same call passes on gentler inputs too. Each `timed` result must be verified."""
        loose = any(name not in verdict.shares for name in timed)
        roundings = self.judge.numerics.possible(case.dtype) if loose else verdict.roundings
        for twin in self.judge.twins(self.backend.space.near(case), roundings, bool(timed)):
            try:
                call, copies, _ = self.caller.outcome(without_guards(twin, _NOT_REPEATED))
                other = self.judge.verdict(Observation(twin, call.arguments(), copies, self.backend), explain)
                del call, copies
            except Ended as ended:
                other = ended.verdict
            if other.problems:
                return replace(on_other_inputs(other, case, twin), differentiable=verdict.differentiable)
            verdict.shares, verdict.fatal = other.shares | verdict.shares, other.fatal
            verdict.roundings = tuple(sorted({*verdict.roundings, *other.roundings}))
        if not timed:
            return verdict
        free = [name for name in timed if name not in verdict.shares and name not in verdict.vanishing]
        if free or not verdict.shares:
            return replace(verdict, status="unchecked", reason=nearly_free(free or timed))
        return replace(verdict, status="passed", reason="")

    def _lap(self, watch: Stopwatch, seconds: float) -> Verdict:
        ms = watch.lap(seconds)
        self._held = watch
        return Verdict("passed", ms=ms)

    def _release(self, watch: Stopwatch) -> Verdict:
        """The verdict on all that the timed calls did."""
        call, copies = watch.call, watch.finish()
        if problems := self._damage(call):
            return Verdict("failed", problems)
        if watch.impossibly_fast():
            return failed(
                "too_fast", "its callable ignores new inputs, and ends sooner than this device could do the work"
            )
        if copies:
            observation = Observation(call.case, call.arguments(), copies, self.backend, kept=self._kept)
            if (verdict := self.judge.verdict(observation, diagnose)).problems:
                return verdict
        if watch.takes_new_inputs:
            case, arguments, found = watch.on_other_inputs()
            self._kept = None
            verdict = self.judge.verdict(Observation(case, arguments, [found], self.backend), diagnose)
            if verdict.problems:
                return replace(verdict, case=verdict.case or case)
        return watch.verified.verdict

    def _room_for(self, results: Mapping[str, Tensor]) -> bool:
        """Whether their float64 values and bounds would take only a small share of the free memory."""
        room = _KEPT_CPU_BYTES if self.caller.home == "cpu" else torch.cuda.mem_get_info()[0] * _KEPT_GPU_SHARE
        return 16 * sum(x.numel() for x in results.values()) <= room

    def _suspicions(self, call: Call) -> list[Tensor]:
        """Flags, of which one is raised if `_damage` would find anything."""
        return [*call.suspicions(), *self.caller.fresh.suspicions()]

    def _damage(self, call: Call) -> list[Problem]:
        flags: dict[Problem, Tensor] = {}
        if "inputs" not in self.caller.skipped:
            flags |= {
                Problem("input_changed", f"the kernel changed `{n}`", n): x for n, x in call.changed_inputs().items()
            }
        if "zones" not in self.caller.skipped:
            inputs = ((name, f"`{name}`", flag) for name, flag in call.overrun().items())
            for name, words, flag in (*inputs, *self.caller.fresh.overrun(call.results)):
                problem = Problem("stray_write", f"the kernel wrote outside {words}", name)
                flags[problem] = flags[problem] | flag if problem in flags else flag
        return raised(flags)

    def _probe(self, case: Case) -> Observation | None:
        case = self.backend.space.near(case)
        try:
            call, copies, _ = self.caller.outcome(without_guards(case, _NOT_REPEATED))
        except Ended:
            return None
        return Observation(case, call.arguments(), copies, self.backend)
