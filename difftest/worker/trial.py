"""Puts one case to the kernel, with every guard, and says how it went."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..errors import one_line
from ..loaded import Backend
from ..operators import OPERATORS
from ..settings import Settings
from ..strategies.case import Case
from ..strategies.layouts import POISONS, bits
from ..strategies.tensors import checksum, values
from ..verdict import Problem, Verdict, failed
from .call import BrokenContract, Call, companions
from .diagnosis import diagnose
from .fresh import FreshMemory
from .judge import Judge, Observation, References
from .phases import Phases
from .timing import NotCapturable, Stopwatch, Verified
from .triton_hooks import TritonHooks

T = TypeVar("T")

_FORWARD_ONLY = re.compile(r"requires? grad|automatic differentiation")
_NO_MEMORY = re.compile(
    r"can't allocate memory|(CUDA|HIP)\b.{0,40}out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|hipErrorOutOfMemory|_STATUS_\w*ALLOC(ATION)?_FAILED"
)
"""On a full GPU, loading a module or making a handle fails in the driver, where torch's allocator does not see it."""
_Outcome = tuple[Call, list[dict[str, Tensor]], list[Problem]]
"""The call, each copy of its results, and any problem seen on the way."""
_KEPT_CPU_BYTES, _KEPT_GPU_SHARE = 2**28, 1 / 8
_OURS = str(Path(__file__).parent)


class _Ended(Exception):
    """The kernel did not return."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Examiner:
    def __init__(self, function: Callable[..., Any], backend: Backend, settings: Settings, phases: Phases) -> None:
        self.function, self.backend, self.phases = function, backend, phases
        self.operator = OPERATORS[backend.op]
        self.skipped = backend.skipped_guards(settings)
        self.judge = Judge(backend, settings, self._probe)
        self.home = "cpu" if settings.judge_on_cpu else backend.device
        self.fresh = FreshMemory(backend.device)
        self.triton = TritonHooks(settings.autotune and backend.device != "cpu")  # an interpreter has nothing to time
        self._held: Stopwatch | None = None
        self._kept: References | None = None

    def examine(self, case: Case, job: str, tuning: Mapping[str, str], options: Mapping[str, Any]) -> Verdict:
        """`Worker.run` describes the jobs."""
        self.triton.chosen, self.triton.pinned = {}, tuning
        held, self._held = self._held if job in ("lap", "release") else None, None
        try:
            if job not in ("lap", "release"):
                verdict = self._examine(case, job, options)
            elif held is None:
                verdict = Verdict("unverified", reason="its process was replaced while it was being timed")
            else:
                verdict = self._lap(held, **options) if job == "lap" else self._release(held)
        except _Ended as ended:
            verdict = ended.verdict
        finally:
            self.fresh.forget()
            self._kept = self._kept if self._held else None
        verdict.interpreted, verdict.tuning = self.triton.interpreted, verdict.tuning or self.triton.chosen
        if job == "explain":
            verdict.checksum = checksum(values(case, self.home))
        return verdict

    def _examine(self, case: Case, job: str, options: Mapping[str, Any]) -> Verdict:
        call, copies, problems = getattr(self, f"_{case.calls}")(case)
        suspect = torch.stack(self._suspicions(call))
        differences = [flag for copy in copies[1:] for flag in _differences(copies[0], copy).values()]
        tuning = dict(self.triton.chosen)
        # Gradients that are summed by atomics differ in every timed call, and are then judged a second time.
        self._kept = {} if job in ("time", "hold") and call.differentiable and self._room_for(copies[0]) else None
        observation = Observation(case, call.arguments(), copies, self.backend, kept=self._kept)
        verdict = self.judge.verdict(observation, diagnose if job in ("explain", "hold") else None)
        verdict.tuning, verdict.differentiable = tuning, call.differentiable if case.backward else None
        # Judging has waited for the device, so reading the flags now does not.
        verdict.varies = _any(differences)
        if any(suspect.tolist()):
            problems += self._damage(call)
        if problems:
            verdict.status, verdict.problems = "failed", problems + verdict.problems
        if job not in ("time", "hold") or verdict.status != "passed":
            return verdict
        with self._kernel():
            watch = Stopwatch(Verified(call, verdict, copies[0]), **options)
            timing = watch.timing() if job == "time" else None
        if job == "hold":
            self._held = watch
        elif (after := self._release(watch)).status != "passed":
            return after
        return replace(verdict, timing=timing, cost=watch.cost)

    def _lap(self, watch: Stopwatch, seconds: float) -> Verdict:
        with self._kernel():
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
            return self.judge.verdict(observation, diagnose)
        return watch.verified.verdict

    def _room_for(self, results: Mapping[str, Tensor]) -> bool:
        """Whether their float64 values and bounds would take only a small share of the free memory."""
        room = _KEPT_CPU_BYTES if self.home == "cpu" else torch.cuda.mem_get_info()[0] * _KEPT_GPU_SHARE
        return 16 * sum(x.numel() for x in results.values()) <= room

    # One method for each value of the field `calls`.

    def _once(self, case: Case) -> _Outcome:
        call = self._call(case)
        return call, [self._run(call)], []

    def _repeat(self, case: Case) -> _Outcome:
        call, copies, _ = self._once(case)
        while len(copies) < 3 and not (_any(call.suspicions()) and _raised(call.changed_inputs())):
            call.load({})
            copies.append(self._run(call))
        return call, copies, []

    def _paired(self, case: Case) -> _Outcome:
        """Calls of the same shape come before this one and between its two passes, as other layers of a model do."""
        others = companions(case, partial(self.judge.allows, like=case))
        contents = self._values(others[0])
        first, earlier, between = (Call(self.function, self.backend, other, contents) for other in others)
        call = self._call(case)
        self._spare(first)
        before = earlier.found() if self._spare(earlier) else {}
        self._pass(call, call.forward)
        changes = [_differences(before, earlier.found())] if before else []
        own = call.found()
        self._spare(between)
        changes.append(_differences(own, call.found()))
        self._pass(call, call.backward)
        overwritten = [name for flags in changes for name in _raised(flags)]
        message = "`{}` changed during a later call, after it had been returned"
        return call, [call.found() | own], [Problem("output_changed", message.format(n), n) for n in overwritten[:1]]

    def _refill(self, case: Case) -> _Outcome:
        call = self._call(self.operator.companion(case))
        self._spare(call)
        call.refill(case, self._values(case))
        return call, [self._run(call)], []

    def _stream(self, case: Case) -> _Outcome:
        """The inputs arrive late on a side stream, so that a kernel on any other stream reads them too early."""
        call = self._call(case)
        if self.backend.device == "cpu":
            return call, [self._run(call)], []
        floats = {name: tensor for name, tensor in call.values.items() if tensor.is_floating_point()}
        torch.cuda.synchronize()
        with torch.cuda.stream(self._side_stream):
            self._passes(call)  # compiling would hide the delay, and so would set-up that waits for the device
            call.load({name: torch.zeros_like(tensor) for name, tensor in floats.items()})
            torch.cuda.synchronize()
            torch.cuda._sleep(10_000_000)
            call.load(floats)
            self._passes(call)
        return call, [call.found()], []

    @cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        """Just one, since torch keeps a pool of memory for each."""
        return torch.cuda.Stream()

    def _values(self, case: Case) -> dict[str, Tensor]:
        return values(case, self.home, dlse="lse" in self.backend.declared.grads)

    def _call(self, case: Case) -> Call:
        call = Call(self.function, self.backend, case, self._values(case))
        call.seal()
        return call

    def _run(self, call: Call) -> dict[str, Tensor]:
        self._passes(call)
        return call.found()

    def _spare(self, call: Call) -> bool:
        """Whether the kernel took this call. It may decline it without declining the case."""
        try:
            self._passes(call)
        except _Ended as ended:
            if ended.verdict.status == "declined":
                return False
            raise
        return True

    def _passes(self, call: Call) -> None:
        self._pass(call, call.forward)
        self._pass(call, call.backward)

    def _pass(self, call: Call, step: Callable[[], None]) -> None:
        if step == call.backward and not call.differentiable:
            return
        poison = POISONS[call.case.poison]
        guarded = "fresh" not in self.skipped  # zeros too: a failure must not depend on what was freed before it
        with (
            self._kernel(forward=step == call.forward and call.case.backward),
            self.fresh.poisoned(poison) if guarded else nullcontext(),
        ):
            step()

    @contextmanager
    def _kernel(self, forward: bool = False) -> Iterator[None]:
        """Whatever goes wrong in here is the kernel's doing."""
        try:
            with self.phases.kernel():
                yield
                if self.backend.device != "cpu":
                    torch.cuda.synchronize()
        except BrokenContract as broken:
            raise _Ended(Verdict("failed", [broken.problem])) from None
        except NotImplementedError as error:
            raise _Ended(Verdict("declined", reason=" ".join(str(error).split())[:200] or "no reason given")) from None
        except NotCapturable as error:
            raise _Ended(Verdict("declined", reason=f"a CUDA graph cannot hold it: {error}", fatal=True)) from None
        except SystemExit as error:
            raise _Ended(failed("exit", f"it called exit({error.code!r})", _trace(error), fatal=True)) from None
        except BaseException as error:
            if out_of_memory(error):
                raise
            if forward and _FORWARD_ONLY.search(str(error)):
                reason = "it cannot take inputs that require gradients"
                raise _Ended(Verdict("declined", reason=reason, differentiable=False)) from None
            raise _Ended(failed("exception", one_line(error), _trace(error))) from None

    def _suspicions(self, call: Call) -> list[Tensor]:
        """Flags, of which one is raised if `_damage` would find anything."""
        return [*call.suspicions(), *map(self.fresh.overrun, call.results.values())]

    def _damage(self, call: Call) -> list[Problem]:
        flags: dict[Problem, Tensor] = {}
        if "inputs" not in self.skipped:
            flags |= {
                Problem("input_changed", f"the kernel changed `{n}`", n): x for n, x in call.changed_inputs().items()
            }
        if "zones" not in self.skipped:
            overrun = {name: self.fresh.overrun(result) for name, result in call.results.items()} | call.overrun()
            flags |= {Problem("stray_write", f"the kernel wrote outside `{n}`", n): x for n, x in overrun.items()}
        return _raised(flags)

    def _probe(self, case: Case) -> Observation | None:
        try:
            call, copies, _ = self._once(case.replace(poison="zeros"))
        except _Ended:
            return None
        return Observation(case, call.arguments(), copies, self.backend)


def out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def _raised(flags: Mapping[T, Tensor]) -> list[T]:
    """Reads all the flags with one wait for the device. Waits are what a GPU shared by many workers is short of."""
    return list(compress(flags, torch.stack(list(flags.values())).tolist())) if flags else []


def _any(flags: Sequence[Tensor]) -> bool:
    return bool(_raised(dict(enumerate(flags))))


def _differences(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: (bits(tensor) != bits(second[name])).any() for name, tensor in first.items() if name in second}


def _trace(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
    frames = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return "\n".join(f"{Path(f.filename).name} line {f.lineno}, in {f.name}: {f.line}" for f in frames[-4:])
