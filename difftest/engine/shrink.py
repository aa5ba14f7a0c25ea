"""From a suspect to a finding: reproduce it in a fresh process, shrink it, and confirm the result."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ..core.errors import Stopped
from ..core.verdict import Verdict
from ..strategies.case import Case
from ..strategies.domain import Domain
from ..worker.choice import OTHER_THAN
from ..worker.client import Worker
from .reduce import Reducer
from .tally import Suspect

_FLAKY_ATTEMPTS = 40


class _OutOfTime(Exception):
    pass


@dataclass
class Finding:
    case: Case
    verdict: Verdict
    before: tuple[Case, ...] = ()
    attempts: int = 1
    reproduced: bool = False
    shrunk: bool = False
    capped: bool = False
    """Whether the cap on compiles kept some simpler case from being tried."""
    needs: list[str] = field(default_factory=list)
    """The fields that must differ from their plain value for it to fail."""
    cures: dict[str, Case] = field(default_factory=dict)
    """For each of those, a neighbour that passes."""


def symptom(verdict: Verdict) -> tuple[str, frozenset[str]]:
    """Shrinking keeps this fixed, so that it does not slide from one bug to another.

    A finite error can drop below one gradient's bound and not another's as a case shrinks, so only the first counts.
    A NaN is either there or not, so which gradients hold one tells bugs apart.
    """
    problem = verdict.problems[0]
    if problem.kind == "exception":
        return problem.kind, frozenset([problem.message.partition(":")[0]])
    if problem.nonfinite and problem.tensor.startswith("d"):
        return problem.kind, frozenset(["NaN", *(each.tensor for each in verdict.problems if each.nonfinite)])
    return problem.kind, frozenset([problem.tensor])


class Shrinker:
    def __init__(
        self, worker: Worker, domain: Domain, ran: list[Case], without_known: Callable[[Case, Verdict], Verdict]
    ) -> None:
        self.worker, self.domain, self.without_known = worker, domain, without_known
        self.backend, self.settings = worker.backend, worker.settings
        self.variants = {self.backend.variant(case, self.settings) for case in ran}
        self.deadline = time.monotonic() + self.settings.shrink_budget
        self.met: dict[object, Suspect] = {}
        """By symptom, cases that failed in a plainly different way while another was being shrunk."""
        self._hit_cap = False
        self._slowest = 0.0
        self._unjudged = False
        """Whether the last attempt gave no verdict, as for want of memory. That says nothing of a race or of state."""

    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def investigate(self, suspect: Suspect) -> Finding:
        """An interruption, or the end of the budget, leaves the finding as small as it had become."""
        finding, self._hit_cap = Finding(suspect.case, suspect.verdict), False
        with contextlib.suppress(Stopped):
            self._reproduce(finding, suspect.history)
            if not finding.reproduced:
                return finding
            original = replace(finding)
            for isolated in (True,) if finding.before else (False, True):
                with contextlib.suppress(_OutOfTime):
                    self._reduce(finding, isolated)
                if confirmed := self._fails(finding, finding.case, finding.before, isolated=True, job="explain"):
                    finding.verdict = confirmed
                    break
                # What failed was a product of the attempts before it. Start again, with a new process for each.
                vars(finding).update(vars(original))
            self._blame_configurations(finding)
        finding.capped = self._hit_cap
        return finding

    def run(self, case: Case, tuning: Mapping[str, str]) -> Verdict | None:
        """Runs a case with these autotuner configurations, unless it would compile a variant past the cap."""
        return self.without_known(case, self.worker.run(case, tuning=tuning)) if self.may_compile(case) else None

    def _reproduce(self, finding: Finding, history: tuple[Case, ...]) -> None:
        case, kind = finding.case, finding.verdict.problems[0].kind
        if self._fails(finding, case, (), isolated=True):
            finding.reproduced = True
            if kind == "mismatch" and not all(self._fails(finding, case, ()) for _ in range(3)):
                finding.attempts = _FLAKY_ATTEMPTS
            return
        if self._unjudged:
            return
        repeats = replace(finding, attempts=2 if kind == "hang" else _FLAKY_ATTEMPTS)
        if self._fails(repeats, case, ()):
            finding.reproduced, finding.attempts = True, 2 * repeats.attempts
        elif history and self._fails(finding, case, history, isolated=True):
            while len(history) > 1 and not self.out_of_time():
                half = len(history) // 2
                parts = (history[-1:], history[half:], history[:half])
                shorter = next((part for part in parts if self._fails(finding, case, part, isolated=True)), None)
                if shorter is None:
                    break
                history = shorter
            finding.reproduced, finding.before = True, history

    def _reduce(self, finding: Finding, isolated: bool) -> None:
        def still_fails(case: Case, before: tuple[Case, ...]) -> bool:
            if self.out_of_time():
                raise _OutOfTime
            verdict = all(map(self.may_compile, (*before, case))) and self._fails(
                finding, case, before, isolated, hasty=True
            )
            if verdict:
                finding.case, finding.before, finding.verdict = case, before, verdict
            return bool(verdict)

        def with_its_forerunner(case: Case) -> bool:
            """Stale state usually needs the two calls to be alike, so a change is tried on both first."""
            changes = {name: value for name, value in case.items() if value != finding.case[name]}
            alike = reducer.changed(finding.before[0], changes) if len(finding.before) == 1 else None
            return bool(alike and still_fails(case, (alike,))) or still_fails(case, finding.before)

        reducer = Reducer(finding.case, self.domain, with_its_forerunner)
        reducer.run()
        if len(finding.before) == 1:
            Reducer(finding.before[0], self.domain, lambda earlier: still_fails(finding.case, (earlier,))).run()
        finding.shrunk, finding.needs = True, reducer.unplain()
        for name, neighbour in reducer.neighbours() if finding.attempts == 1 and not finding.before else ():
            if self.out_of_time():
                return
            verdict = self.may_compile(neighbour) and self.worker.run(neighbour, tuning=finding.verdict.tuning)
            if verdict and verdict.status == "passed":
                finding.cures[name] = neighbour

    def _blame_configurations(self, finding: Finding) -> None:
        """Names each autotuned kernel that can make the case pass by taking another configuration."""
        tuning = finding.verdict.tuning
        for name, configuration in tuning.items() if finding.attempts == 1 and not finding.before else ():
            if self.out_of_time():
                return
            verdict = self.worker.run(finding.case, tuning=tuning | {name: OTHER_THAN + configuration})
            if verdict.status == "passed":
                finding.verdict.patterns.append(f"passes if {name} has another configuration than {configuration}")

    def _fails(
        self,
        finding: Finding,
        case: Case,
        before: tuple[Case, ...],
        isolated: bool = False,
        hasty: bool = False,
        job: str = "check",
    ) -> Verdict | None:
        """The verdict on `case`, if it fails in the way that the finding does."""
        if isolated and self.worker.history:
            self.worker.close()
        # Waiting out the whole timeout at every step would make a hang too slow to shrink. The last step does wait.
        hangs = hasty and finding.verdict.problems[0].kind == "hang"
        timeout = min(self.settings.timeout, 0.5 + 10 * self._slowest) if hangs else None
        for earlier in before:
            self.worker.run(earlier, tuning=finding.verdict.tuning, timeout=timeout)
        for _ in range(finding.attempts):
            verdict = self.worker.run(case, job, finding.verdict.tuning, timeout)
            self.deadline += min(verdict.compile_seconds, self.settings.compile_limit) * (not hangs)
            self._unjudged = verdict.status == "unverified"
            if self._unjudged:
                break
            if verdict.status == "passed":
                self._slowest = max(self._slowest, verdict.seconds)
            if verdict.case and finding.verdict.case in (None, finding.case):
                continue  # what failed is this case's twin, and a finding keeps to cases that fail by themselves
            verdict = self.without_known(case, verdict)
            if verdict.problems and symptom(verdict) == symptom(finding.verdict):
                return verdict
            if verdict.problems and not before and not hangs:
                problem = verdict.problems[0]
                if problem.kind != finding.verdict.problems[0].kind or problem.nonfinite:
                    self.met.setdefault(symptom(verdict), Suspect(case, verdict, ()))
                elif (problem.kind, problem.tensor) == ("mismatch", self.backend.operator.main_result):
                    # A wrong forward pass can show first in a gradient. With one finding to give, follow it home.
                    if hasty and self.settings.fail_fast:
                        return verdict
                    self.met.setdefault(symptom(verdict), Suspect(case, verdict, ()))
        return None

    def may_compile(self, case: Case) -> bool:
        variant = self.backend.variant(case, self.settings)
        if variant not in self.variants and len(self.variants) >= self.backend.max_compiles(self.settings):
            self._hit_cap = True
            return False
        self.variants.add(variant)
        return True
