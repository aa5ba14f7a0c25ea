"""One worker's share of a search's small cases."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Self

from ..core.casefile import MAX_BEFORE
from ..core.verdict import Verdict
from ..strategies.case import Case
from ..worker.client import Worker
from .broken import Broken
from .guide import Aim
from .plan import Plan
from .rounds import Turn
from .tally import Tally

FREE_COMPILE_SECONDS = 240.0
"""Compiling does not count against the budget until a worker has spent this long on it."""


class Lane:
    """Each case is drawn while the one before it runs. On a GPU the two take about as long."""

    def __init__(
        self,
        worker: Worker,
        plan: Plan,
        turns: Iterator[Turn],
        tally: Tally,
        count: Callable[[Case, Verdict, Sequence[Case]], None],
        aim: Aim,
    ) -> None:
        self._worker, self._plan, self._turns = worker, plan, turns
        self._tally, self._count, self._aim = tally, count, aim
        self.variants: set[int] = set()
        """Those that it has drawn a turn of."""
        self._broken, self._near = Broken(tally), lru_cache(maxsize=1)(plan.near)
        self._ready: tuple[Turn, Case | None] | None = None
        self._hottest: dict[int, tuple[tuple[int, float], Case]] = {}
        """By variant, the case of its round that reached the most aimed lines, and came closest to its bounds."""
        self._compiling = 0.0

    def __enter__(self) -> Self:
        self._worker.warm_up()
        self._worker.meanwhile, self._started = self._draw, time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.meanwhile = None

    @property
    def seconds(self) -> float:
        """What it has taken of the budget."""
        return time.monotonic() - self._started - min(self._compiling, FREE_COMPILE_SECONDS)

    def step(self) -> bool:
        """Takes a turn. False if it has none left that is worth taking."""
        self._draw()
        if self._ready is None:
            return False
        (turn, case), self._ready = self._ready, None
        if turn.planned is None:  # the case before it may have become the hottest
            case = self._near_hottest(turn)
        if turn.opens_round:
            self._hottest.pop(turn.variant, None)
        if case is None:
            return True
        if self._broken.rules_out(turn.variant, case):
            return not (turn.opens_round and self._broken.rules_out_all())  # by then it has met all its variants
        self._run(turn.variant, case)
        return True

    def _run(self, variant: int, case: Case) -> None:
        self._hottest.setdefault(variant, ((0, -1.0), case))
        if self._tally.steers_around(case, self._broken.causes(variant, case)):
            return
        history = self._worker.history[-MAX_BEFORE:]
        verdict = self._worker.run(case)
        self._count(case, verdict, history)
        self._compiling += verdict.compile_seconds
        if len(self._plan.variants) > 1:
            self._broken.add(variant, case, verdict)
        if verdict.status == "passed" and (heat := self._heat(verdict)) > self._hottest[variant][0]:
            self._hottest[variant] = heat, case

    def _draw(self) -> None:
        if self._ready is None and (turn := next(self._turns, None)):
            self.variants.add(turn.variant)
            self._ready = turn, self._near_hottest(turn) if turn.planned is None else self._plan.case(turn.planned)

    def _near_hottest(self, turn: Turn) -> Case | None:
        return self._near(self._hottest[turn.variant][1], turn.index) if turn.variant in self._hottest else None

    def _heat(self, verdict: Verdict) -> tuple[int, float]:
        aimed = sum(len(numbers & self._aim(file)) for file, numbers in verdict.lines.items())
        return aimed, max(verdict.shares.values())
