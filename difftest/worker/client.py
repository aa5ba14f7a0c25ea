"""The engine's handle on a worker."""

import contextlib
import os
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from ..core.backend import Backend, without_guards
from ..core.declare import among
from ..core.errors import Unavailable, UsageError
from ..core.known import Known
from ..core.settings import Settings
from ..core.verdict import NO_MEMORY, Verdict
from ..operators.defined.records import adopt
from ..project.config import known_of
from ..project.targets import Target
from ..strategies.case import Case
from . import locate
from .choice import Choice
from .gpu_lock import DeviceLock
from .process import Lost, Process

_UNSEEN_COMPILE_SECONDS = 60.0
"""For the first call of a kernel that is not declared to compile, and not seen to: more likely it hangs."""
_INTERPRETER_PATIENCE = 15
"""Triton's interpreter takes tens of seconds over a loop of a few hundred tokens."""
_MOST_STRETCH = 30
_CALLS = {"time": 12, "hold": 6, "lap": 3}
"""About how many times a job calls a slow kernel."""


class Worker:
    """Runs one backend's cases in a child process, which it replaces whenever that is lost."""

    def __init__(self, target: Target, settings: Settings, stop: threading.Event | None = None) -> None:
        self.target, self.settings, self.stop = target, settings, stop or threading.Event()
        self.history: list[Case] = []
        """What the present process has run."""
        self.known: list[Known] = []
        """The known failures of this backend."""
        self.printed = ""
        """The end of what the last call printed."""
        self.meanwhile: Callable[[], object] | None = None
        """A few milliseconds' work, to do whenever a case has been sent. A thread would hold up the sending."""
        self.stands: Callable[[Known], bool] = lambda _: True
        """Whether a known failure is still unfixed."""
        self.ranks: dict[tuple[object, ...], int] = {}
        """The plan's variants by number, so that each takes the next configuration of every autotuned kernel."""
        self.tried: frozenset[tuple[str, str, str]] = frozenset()
        """The configurations that earlier runs have tried, as `Choice` takes them."""
        self.for_timing = False
        """Whether cases are checked in order to be timed. They then run with the configurations that tuning picks."""
        self.device_id: str | None = None
        self._process: Process | None = None
        self._given_up: dict[str, str] = {}
        """Guards that cost this kernel its process through no fault of its own, with the reason."""
        self._variables: dict[str, str] = {}
        self._fenced = ""
        self._warm: set[object] = set()
        self._interpreted = False
        self._first_call_seconds: dict[object, float] = {}

    def sibling(self) -> "Worker":
        """Another worker for the same backend, which shares what first calls are known to take."""
        other = Worker(self.target, self.settings, self.stop)
        other._first_call_seconds, other._interpreted = self._first_call_seconds, self._interpreted
        other.ranks, other.stands, other._given_up = self.ranks, self.stands, self._given_up
        other.tried = self.tried
        return other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Backend:
        """A fresh process, with the target loaded."""
        self.close()
        self._process = process = Process(self.target.python, self.settings.device, self.stop)
        try:
            limit = max(self.settings.compile_limit, 120)
            # A worker writes no file, and a pickled Path cannot cross between Python 3.12 and 3.13.
            portable = replace(self.settings, out=None)  # type: ignore[arg-type]
            reply = self._ask((self.target, portable, process.environment | self._variables), limit, limit)
        except Lost as lost:
            if (said := process.forkserver_error()) is not None:
                raise Unavailable(f"{self.target.python or 'the worker process'} could not start: {said}") from None
            cause = lost.verdict.problems[0].message if lost.verdict.problems else lost.verdict.reason
            last_words = f" ({self.printed.splitlines()[-1][:200]})" if self.printed else ""
            error = Unavailable if self.target.built_in or self.target.plug_in else UsageError
            raise error(f"cannot load {self.target.text}: on import, {cause}{last_words}.") from None
        if isinstance(reply, Exception):
            self.close()
            raise reply
        self.backend: Backend = reply[0]
        if self.backend.outline:
            adopt(self.backend.outline)
        self.device_id = reply[1]
        backend, self.domain = self.backend, self.backend.domain(self.settings)
        self.known = [] if self.settings.ignore_known else known_of(backend, self.settings)
        for each in self.known:
            among("field", each.stale, backend.space.fields)
        return self.backend

    def warm_up(self) -> None:
        """Starts a process if there is none. If that fails, the next case says so."""
        with contextlib.suppress(Unavailable, UsageError):
            if not self._process:
                self.start()

    def run(
        self,
        case: Case,
        job: str = "check",
        tuning: Mapping[str, str] | None = None,
        timeout: float | None = None,
        steer: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> Verdict:
        """Runs one case. `job` is one of these:

        - "check" judges it, and "probe" does so without its twins.
        - "explain" also looks for patterns in a failure, and for the tensor that a fault at a fence went past.
        - "time" also times a pass. Nothing that is timed has a fence.
        - "hold" checks a case and keeps it, each "lap" times it for a while, and "release" judges what the timed calls
          did. They let workers take turns. The caller of "lap" locks the device. `options` go to the stopwatch.

        `DryRunner` describes "survey", "rehearse" and "precompile". "cut" gives a part of a captured case.

        With `steer`, a case that known stale state could spoil gets a fresh process.
        """
        asked = {"fence": case.fence != "off", "graph": case.calls == "graph"}
        given_up = {guard: reason for guard, reason in self._given_up.copy().items() if asked[guard]}
        overruns = (each for each in self.known if each.may_cross_a_fence and each.covers(case))
        if asked["fence"] and any(map(self.stands, overruns)):
            given_up["fence"] = "a known failure writes past a tensor, and would fault"
        sent = without_guards(case, asked if job in _CALLS else given_up)
        verdict = self._run(sent, job, tuning, timeout, steer, options)
        if self.device_id and job == "check" and verdict.reason == NO_MEMORY and not self.backend.space.is_far(sent):
            with self._far_lock():  # another worker's far case may have held most of the memory
                verdict = self._run(sent, job, tuning, timeout, steer, options)
        if verdict.spoilt_by_guard:
            self._given_up |= verdict.unguarded
            return self.run(case, job, tuning, timeout, steer, options)
        verdict.unguarded |= given_up
        can_locate = job == "explain" and (sent.fence != "off" or self.device_id)
        if can_locate and any(each.kind == "crash" for each in verdict.problems):
            return locate.located(verdict, sent.fence, lambda: self._repeated(sent, verdict.tuning))
        return verdict

    def _far_lock(self) -> DeviceLock:
        """Cases with offsets past 2^31 take turns at it, since each may need most of a device's memory."""
        return DeviceLock(f"{self.device_id}-far", True, self.stop)

    def _repeated(self, case: Case, tuning: Mapping[str, str]) -> locate.Repeat:
        with self.sibling() as other:
            other._variables = locate.ENVIRONMENT
            again = other._run(case, "locate", tuning, None, False, None)
        return locate.Repeat(again, other._fenced, other.printed)

    def _run(
        self,
        case: Case,
        job: str,
        tuning: Mapping[str, str] | None,
        timeout: float | None,
        steer: bool,
        options: Mapping[str, Any] | None,
    ) -> Verdict:
        stale = (each for each in self.known if each.stale and any(each.spoils(old, case) for old in self.history))
        if steer and any(map(self.stands, stale)):
            self.close()
        try:
            if not self._process:
                self.start()
        except (Unavailable, UsageError) as error:
            return Verdict("unverified", reason=f"a new worker could not start: {error}")
        if self.backend.vary:
            case = self.backend.with_options(case)
        timeout = timeout or self.settings.timeout * (_INTERPRETER_PATIENCE if self._interpreted else 1)
        timeout *= min(max(1.0, self.backend.space.cost(case) / self.domain.work / 4), _MOST_STRETCH)
        # Compiling in C code cannot be seen, so a variant's first call gets the longer limit. After a restart it gets
        # what it needed before, or a hang would cost that limit again at every step of shrinking.
        self.for_timing |= job in _CALLS
        choice = self._choice(case)
        variant = (case.backward, self.backend.variant(case, self.settings), choice.tune)
        if job == "time" and self.device_id and variant[1] and variant not in self._warm:
            return self._compile_and_time(case, tuning, options)
        limit = timeout * _CALLS.get(job, 1) + (options or {}).get("seconds", 0)
        if variant not in self._first_call_seconds:
            limit = max(limit, self._first_call_limit(declared=bool(variant[1])))
        elif variant not in self._warm:
            limit += 2 * self._first_call_seconds[variant]
        if job not in ("lap", "release"):
            self.history.append(case)
        process = self._process
        assert process
        takes_room = job != "precompile" and self.backend.space.is_far(case)
        try:
            with (
                self._far_lock() if takes_room else contextlib.nullcontext(),
                DeviceLock(None if job == "lap" else self.device_id, job == "time", self.stop) as lock,
            ):
                request = case, job, dict(tuning or {}), dict(options or {}), choice
                compiles = bool(variant[1]) and variant not in self._warm
                verdict: Verdict = self._ask(
                    request, limit, self.settings.compile_limit, lock, compiles, self.meanwhile
                )
        except Lost as lost:
            verdict = lost.verdict
        if isinstance(verdict, Exception):  # a mistake in the operator's definition
            raise verdict
        if verdict.problems and not verdict.tuning:
            verdict.tuning = dict(process.launched)
        verdict.seconds = process.spent["kernel"]
        verdict.compile_seconds = process.spent["compiling"] + process.spent["preparing"]
        self._interpreted |= verdict.interpreted
        hung = any(problem.kind == "hang" for problem in verdict.problems)
        if variant not in self._warm and verdict.status != "declined" and job != "rehearse":
            if variant[1]:
                verdict.seconds, verdict.compile_seconds = 0.0, verdict.seconds + verdict.compile_seconds
            self._first_call_seconds.setdefault(variant, 0.0 if hung else process.spent["kernel"] + 1e-3)
            self._warm.add(variant)
        if verdict.fatal or not process.is_open:
            self.close()
        return verdict

    def run_saved(self, cases: Sequence[Case], attempts: int, tuning: Mapping[str, str], job: str = "check") -> Verdict:
        """The calls of a case file, in one process whatever state they leave. The last is the one judged."""
        *before, case = cases
        if before and self.history:
            self.close()
        for earlier in before:
            self.run(earlier, tuning=tuning, steer=False)
        for _ in range(attempts):
            verdict = self.run(case, job, tuning, steer=not before)
            if verdict.status != "passed":
                break
        return verdict

    def sources(self) -> dict[str, str]:
        """The file of each module that the process has imported so far."""
        return self._query("sources")

    def opened(self) -> dict[str, bool]:
        """Each file that the process has opened or mapped so far, and whether it wrote to it."""
        return self._query("opened")

    def close(self) -> None:
        """Ends the process and all that it started."""
        if process := self._process:
            process.close()
        self._process, self.history, self._warm = None, [], set()

    def _query(self, request: str) -> Any:
        if not self._process:
            self.start()
        try:
            return self._ask(request, self.settings.timeout, self.settings.timeout)
        except Lost:
            raise Unavailable(f"the worker of {self.target.text} was lost") from None

    def _ask(self, *request: Any) -> Any:
        """`Process.ask`, which also forgets a process that has ended."""
        process = self._process
        assert process
        try:
            return process.ask(*request)
        finally:
            self.printed, self._fenced = process.printed, process.fenced
            if not process.is_open:
                self.close()

    def _choice(self, case: Case) -> Choice:
        settings = self.settings
        if settings.autotune is False:
            return Choice()
        if (settings.autotune or self.for_timing) and self.device_id:  # an interpreter has nothing to time
            return Choice(tune=True, threads=len(os.sched_getaffinity(0)) if self.for_timing else 1)
        # A kernel that declares nothing still compiles anew for these.
        variant = self.backend.variant(case, settings) or tuple(
            case[name] for name in ("dtype", *self.backend.space.hints.compiled)
        )
        rank = self.ranks.get(variant, zlib.crc32(repr(variant).encode()))
        rank += 0 if self.device_id else case.seed  # an interpreter compiles nothing, so each case can take another
        return Choice(seed=settings.seed or 0, rank=rank, tried=self.tried)

    def _compile_and_time(
        self, case: Case, tuning: Mapping[str, str] | None, options: Mapping[str, Any] | None
    ) -> Verdict:
        """Compiling with the device to itself would hold up every other worker, and might wait for a paused one."""
        first = self.run(case, tuning=tuning, steer=False)
        if first.status != "passed":
            return first
        timed = self.run(case, "time", tuning, steer=False, options=options)
        timed.compile_seconds += first.compile_seconds
        return timed

    def _first_call_limit(self, declared: bool) -> float:
        if 0.0 in self._first_call_seconds.values():  # a first call has hung already
            return 0.0
        if declared or self.settings.compile_timeout:
            return self.settings.compile_limit
        return max(_UNSEEN_COMPILE_SECONDS, 6 * self.settings.timeout)
