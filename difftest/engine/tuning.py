"""Which autotuner configurations have passed a case, in this run and earlier ones, and trials of the rest."""

import hashlib
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..core import files
from ..core.configurations import spread, tiling
from ..core.errors import UsageError
from ..core.record import Configurations
from ..core.verdict import Verdict
from ..operators import space_of
from ..strategies.case import Case

_EXAMPLES = 4

Done = frozenset[tuple[str, str, str]]
"""A kernel's name, the hash of its code, and a configuration."""
_Widths = tuple[int, ...]
_Examples = deque[tuple[Case, dict[str, str]]]
"""The last cases that passed, with the configurations that they had."""


class _Place(NamedTuple):
    widths: _Widths
    offered: tuple[str, ...]
    """What pruning has left there."""
    is_far: bool


@dataclass(frozen=True)
class Trial:
    cases: Sequence[Case]
    tuning: dict[str, str]


@dataclass
class _Kernel:
    source: str = ""
    examples: dict[_Place, _Examples] = field(default_factory=dict)
    tried: set[str] = field(default_factory=set)
    unfit: set[tuple[_Widths, str]] = field(default_factory=set)

    @property
    def offered(self) -> set[str]:
        return {text for place in self.examples for text in place.offered}

    @property
    def usable(self) -> set[str]:
        return {text for text in self.offered if self.places(text)} | self.tried

    def places(self, text: str) -> list[_Examples]:
        """Where it may still fit. One that neither the narrowest nor the widest case can use is ruled out.

        A case past 2^31 may need the whole GPU, so it serves only if no other offers the configuration.
        """
        found = sorted(place for place in self.examples if text in place.offered)
        found = [place for place in found if not place.is_far] or found
        return [self.examples[place] for place in (found[0], found[-1]) if (place.widths, text) not in self.unfit]


class Tuning:
    def __init__(self) -> None:
        self.earlier: Done = frozenset()
        self._kernels: dict[str, _Kernel] = defaultdict(_Kernel)
        self._lock = threading.Lock()

    def add(self, case: Case, verdict: Verdict, is_far: bool) -> None:
        """Of a case that passed."""
        widths = tuple(case[name] for name in space_of(case.op).hints.compiled)
        with self._lock:
            for name, offer in verdict.offers.items():
                kernel = self._kernels[name]
                kernel.source = offer.source
                kernel.unfit |= {(widths, text) for text in offer.unfit}
                kernel.tried.update(filter(None, [verdict.tuning.get(name)]))
                place = _Place(widths, offer.configurations, is_far)
                kernel.examples.setdefault(place, deque(maxlen=_EXAMPLES)).append((case, verdict.tuning))

    def summary(self) -> dict[str, Configurations]:
        return {
            name: Configurations(
                usable=sorted(each.usable), tried=sorted(each.tried), earlier=sorted(self._earlier(name))
            )
            for name, each in self._kernels.items()
        }

    def together(self, cases: Sequence[Case], seed: int, most: int | None) -> list[Trial]:
        """Each gives every kernel a configuration that it has not had, since one compile then tries them all."""
        return _in_turns(cases, {name: self._left(name, seed) for name in self._kernels})[:most]

    def tilings(self, cases: Sequence[Case], seed: int) -> list[Trial]:
        """Between them they give every kernel each of its tilings, whatever it has had on other cases."""
        orders = {name: spread(frozenset(each.offered), seed, name) for name, each in self._kernels.items()}
        return _in_turns(cases, {name: [*{tiling(x): x for x in order}.values()] for name, order in orders.items()})

    def singly(self, seed: int) -> Iterator[Trial]:
        """For each configuration that is still left, cases that are known to offer it."""
        for name, kernel in self._kernels.items():
            for text in self._left(name, seed):
                examples = kernel.places(text)[0]
                yield Trial([case for case, _ in examples], examples[-1][1] | {name: text})

    def load(self, path: Path) -> None:
        """The file only saves work, so one that is missing or damaged means a fresh start."""
        with suppress(OSError, UsageError, msgspec.DecodeError, RecursionError):
            self.earlier = msgspec.json.decode(files.read_text(path), type=Done)

    def save(self, path: Path) -> None:
        """Entries for a kernel's older code are dropped."""
        stored, kernels = Tuning(), self._kernels
        stored.load(path)
        kept = {each for each in stored.earlier if each[0] not in kernels or kernels[each[0]].source == each[1]}
        done = {name: each.tried | (each.offered - each.usable) for name, each in kernels.items()}
        new = {(name, kernels[name].source, text) for name, texts in done.items() for text in texts}
        if new:
            with suppress(OSError, UsageError):
                files.write(path, files.to_json(sorted(kept | new)))

    def _earlier(self, name: str) -> set[str]:
        kernel = self._kernels[name]
        return {text for text in kernel.usable if (name, kernel.source, text) in self.earlier}

    def _left(self, name: str, seed: int) -> tuple[str, ...]:
        kernel = self._kernels[name]
        return spread(frozenset(kernel.usable - kernel.tried - self._earlier(name)), seed, name)


def _in_turns(cases: Sequence[Case], orders: Mapping[str, Sequence[str]]) -> list[Trial]:
    turns = range(max(map(len, orders.values()), default=0) if cases else 0)
    return [Trial(cases, {name: order[n % len(order)] for name, order in orders.items() if order}) for n in turns]


def state_path(out: Path, *facts: object) -> Path:
    """`facts` are all that a pass of a configuration holds for."""
    return out / "configurations" / f"{hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]}.json"
