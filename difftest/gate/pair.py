"""A worker that makes each call on both sides, so that state left by earlier calls is the same on both too."""

import contextlib
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..core.backend import Backend, fitted
from ..core.casefile import MAX_ATTEMPTS
from ..core.errors import Unavailable
from ..core.known import Known
from ..core.verdict import FAR, Problem, Verdict
from ..engine.shrink import Finding
from ..strategies.case import Case
from ..strategies.domain import Domain
from ..worker.client import Worker
from .import_check import Origins
from .rows import moved, spread
from .verdict_diff import VerdictDiff, beyond, loss

CLEAR_MARGIN = 2.0
_NEAR_MISS = 4
"""A base that fails by less than this many bounds passes or fails some cases by luck."""
_RETRIES = {False: 2, True: 40}
_STREAK = 20
_OTHER_SEEDS = 20
_SAME = partial(math.isclose, rel_tol=1e-10, abs_tol=1e-9)

Run = Callable[[Mapping[str, str]], Verdict]
"""One more call on one side, with these choices of the autotuner."""


@dataclass
class Shared:
    """What all the pairs of one comparison know."""

    origins: Origins
    base: Backend
    base_domain: Domain
    known: list[Known] = field(default_factory=list)
    """The entries that may excuse a case which the base passes."""
    margin: float = 1.0
    near_miss: bool = False
    """Whether the base has failed a case so narrowly that it may pass others by luck."""
    erratic: bool = False
    """Whether a side has both passed and failed one case."""
    base_hangs: bool = False
    both_hang: bool = False
    interpreted: bool = False
    slowest: float = 0.0
    redefined: bool = False
    """Whether the two sides' references have differed on a case."""

    def for_base(self, case: Case) -> Case | None:
        case = fitted(case, self.base)
        return case if self.base_domain.allows(case) else None

    def beyond(self, mine: Verdict, other: Verdict) -> list[Problem]:
        return beyond(mine, other, self.margin, self.erratic)


class Pair(Worker):
    """To the search and the shrinker it is the head's worker, whose verdicts are `VerdictDiff`s."""

    def __init__(self, head: Worker, base: Worker, shared: Shared) -> None:
        super().__init__(head.target, head.settings, head.stop)
        self.head, self.base, self.shared = head, base, shared
        self.ranks = base.ranks = head.ranks  # so that both sides pin the same configurations
        self._calls = self._old = 0
        self._mirror()

    def sibling(self) -> "Pair":
        return Pair(self.head.sibling(), self.base.sibling(), self.shared)

    def start(self) -> Backend:
        self.close()
        self.head.start()
        self._mirror()
        return self.backend

    def warm_up(self) -> None:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Worker.warm_up, (self.head, self.base)))

    def close(self) -> None:
        self.history = []
        self.base.close()
        self.head.close()

    def run(
        self,
        case: Case,
        job: str = "check",
        tuning: Mapping[str, str] | None = None,
        timeout: float | None = None,
        steer: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> Verdict:
        shared, theirs = self.shared, self.shared.for_base(case)
        self.head.meanwhile, steer = self.meanwhile, steer and any(each.stale for each in shared.known)
        if self.base.history and not self.head.history:
            self.base.close()
        # Waiting out an old hang in full, case after case, would leave no time to look for anything new.
        hasty = timeout or 1 + 10 * shared.slowest

        def on_head(pinned: Mapping[str, str] | None, limit: float | None = timeout) -> Verdict:
            return self.head.run(case, job, pinned, limit, steer, options)

        def on_base(pinned: Mapping[str, str] | None) -> Verdict:
            assert theirs
            return self.base.run(theirs, "check", pinned, hasty if shared.base_hangs else timeout, steer)

        with ThreadPoolExecutor(1) as pool:
            hurried = bool(theirs) and shared.both_hang
            pending = pool.submit(on_base, tuning) if theirs else None
            head = on_head(tuning, hasty if hurried else timeout)
            base = pending.result() if pending else None
        if base:
            if hurried and _hung(head) and not _hung(base) and not timeout:
                head = on_head(tuning)
            if head.case and base.problems and not base.case and (gentler := shared.for_base(head.case)):
                theirs = gentler  # the head failed on this twin, which the base never reached
                base = on_base(tuning)
            self._learn(head, base, patient=not timeout)
            base = self._retried(base, on_base, head, on_head)
            head = self._retried(head, on_head, base, on_base)
        contrast = self._contrast(case, head, base)
        self._mirror()
        self._calls, self._old = self._calls + 1, self._old + bool(contrast.old)
        if self._calls.bit_count() == 1 or (contrast.old and self._old.bit_count() == 1):
            prove(shared.origins, self.head, self.base)
        return contrast

    def base_shares(self, finding: Finding) -> bool:
        """The base's last chance to show the same fault: in a fresh process, after the same calls, and many times."""
        case, verdict, theirs = finding.case, finding.verdict, self.shared.for_base(finding.case)
        if theirs is None:
            return False
        steady = finding.reproduced and finding.attempts == 1
        dear = self.backend.space.cost(case) > 4 * self.domain.work
        before = filter(None, map(self.shared.for_base, finding.before))
        self.close()
        with self:
            attempts = 3 if dear else _STREAK if steady else MAX_ATTEMPTS
            on_head, on_base = partial(self.head.run, case, "check"), partial(self.base.run, theirs, "check")
            first = self.base.run_saved([*before, theirs], attempts, verdict.tuning)
            if new := self.shared.beyond(verdict, first):
                if not all(spread(verdict, first, problem.tensor) for problem in new):
                    return False
                repeats = (on_base(verdict.tuning) for _ in range(min(attempts, _STREAK)))
                if not any(moved(first, again, new[0].tensor) for again in repeats):
                    return False
            self.shared.erratic = True
            return bool(finding.before) or not self._stands_out(verdict, on_head, on_base)

    def _mirror(self) -> None:
        self.history, self.known, self.printed = self.head.history, self.shared.known, self.head.printed
        if hasattr(self.head, "backend"):
            self.backend, self.domain, self.device_id = self.head.backend, self.head.domain, self.head.device_id

    def _learn(self, head: Verdict, base: Verdict, patient: bool) -> None:
        shared = self.shared
        shared.slowest = max([shared.slowest, *(each.seconds for each in (head, base) if each.status == "passed")])
        if head.fingerprint and base.fingerprint and head.differentiable == base.differentiable:
            alike = len(head.fingerprint) == len(base.fingerprint)
            shared.redefined |= not (alike and all(map(_SAME, head.fingerprint, base.fingerprint)))
        shared.interpreted |= head.interpreted or base.interpreted
        shared.base_hangs |= patient and _hung(base)
        shared.both_hang |= patient and _hung(base) and _hung(head)
        shared.near_miss |= any(1 < share < _NEAR_MISS for share in base.shares.values())

    def _retried(self, better: Verdict, on_better: Run, worse: Verdict, on_worse: Run) -> Verdict:
        """A race, or one configuration of an autotuner, can spare a side that has the same fault."""
        if better.status == "declined" or better.fatal or _hung(better) or not self.shared.beyond(worse, better):
            return better
        for _ in range(_RETRIES[self.shared.erratic]):
            again = on_better(worse.tuning)
            if better.status == "unverified":
                better = again
            elif not self.shared.beyond(worse, again):
                self.shared.erratic = True
                return better if self._stands_out(worse, on_worse, on_better) else again
        return better

    def _stands_out(self, worse: Verdict, on_worse: Run, on_better: Run) -> bool:
        """Whether one side fails every time and the other mostly does not: its own fault, beside a shared race."""
        if _hung(worse):
            return False
        beyond, tuning = self.shared.beyond, worse.tuning
        if any(beyond(worse, on_worse(tuning)) for _ in range(_STREAK)):
            return False
        return 2 * sum(bool(beyond(worse, on_better(tuning))) for _ in range(_STREAK)) >= _STREAK

    def _beyond_luck(self, case: Case, head: Verdict, base: Verdict) -> list[Problem] | None:
        """The head's new problems; or None if luck could explain them, but the base was not seen to have them.

        New arithmetic moves an old fault of rounding to other inputs, so the base is tried on other values.
        """
        new, shares, theirs = self.shared.beyond(head, base), head.shares, self.shared.for_base(case)
        slight = all(each.kind == "mismatch" and shares.get(each.tensor, FAR) < FAR for each in new)
        if not (new and slight and self.shared.near_miss and theirs):
            return new
        worst = {each.tensor: base.shares.get(each.tensor, 0.0) for each in new}
        for number in range(1, _OTHER_SEEDS + 1):
            again = self.base.run(theirs.replace(seed=(theirs.seed + number) % 2**32), tuning=head.tuning)
            worst = {name: max(share, again.shares.get(name, 0.0)) for name, share in worst.items()}
            close = {name for name, share in worst.items() if shares[name] <= CLEAR_MARGIN * share}
            if all(name in close and share > 1 for name, share in worst.items()):
                return []
        return [each for each in new if each.tensor not in close] or None

    def _contrast(self, case: Case, head: Verdict, base: Verdict | None) -> VerdictDiff:
        contrast = VerdictDiff(**vars(head), base=base)
        if base is None:
            return contrast
        contrast.seconds = max(head.seconds, base.seconds)
        contrast.compile_seconds = max(head.compile_seconds, base.compile_seconds)
        if head.problems and base.status == "unverified":
            return VerdictDiff("unverified", reason=f"the head fails a case, and on the base {base.reason}")
        if (new := self._beyond_luck(case, head, base)) is None:
            return VerdictDiff("unverified", reason="the head narrowly fails a case, and the base narrowly passes it")
        contrast.old = [problem for problem in head.problems if problem not in new]
        contrast.patterns = [*filter(None, (spread(head, base, problem.tensor) for problem in new)), *head.patterns]
        if not head.problems and head.status != "unverified":
            contrast.mended = self.shared.beyond(base, head)
        if not new and (problem := loss(case, head, base, self.head.backend, self.shared.base)):
            contrast.status, contrast.problems, contrast.lost = "failed", [*head.problems, problem], True
            contrast.differentiable = None  # or the search would take the kernel for one that never had gradients
        return contrast


def prove(origins: Origins, head: Worker, base: Worker) -> None:
    """Again and again during a run, since a kernel may import more as it goes."""
    for side, worker in ((origins.head, head), (origins.base, base)):
        if worker.history:
            with contextlib.suppress(Unavailable):
                origins.add(side, worker.sources())


def _hung(verdict: Verdict) -> bool:
    return any(problem.kind == "hang" for problem in verdict.problems)
