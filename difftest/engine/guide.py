"""Chooses the variants of a plan for the lines that they would compile.

Candidates are surveyed in generations: first those that the plan would have drawn, then neighbours of those that reach
rare lines, since what is still missed mostly lies behind these.

Nothing here depends on time or on which worker answers first, so a seed gives the same choice in every shard.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.lines import Lines
from ..core.verdict import Verdict
from ..strategies.case import Case
from .candidates import Candidates

Aim = Callable[[str], frozenset[int]]
"""The lines of a file that come before all others, as those that a change touches do."""
_Line = tuple[str, int]

_LEAST, _MOST = 18, 48
"""The candidates of a generation."""
_GENERATIONS, _AIMED_GENERATIONS, _PATIENCE = 5, 8, 2
"""The most generations of neighbours, without and with lines to aim at; and how many in a row may add no line."""
_REVIEWS = 2
"""How often each chosen variant is chosen again, given all the others."""
_MOST_ERRORS = 2
"""Variants whose dry run fails may fail a real one too, so so many are chosen for that alone."""


@dataclass
class _Variant:
    """Sets of lines are the bits of an int."""

    cases: list[Case] = field(default_factory=list)
    """Each reaches a line that those before it do not, since sizes can choose among kernels too."""
    lines: int = 0
    aimed: int = 0
    errors: set[str] = field(default_factory=set)
    traits: dict[Hashable, int] = field(default_factory=dict)
    """The lines that are reached with each trait."""

    def take_in(self, other: "_Variant") -> None:
        self.lines |= other.lines
        self.aimed |= other.aimed
        self.errors |= other.errors
        self.traits |= {trait: lines | self.traits.get(trait, 0) for trait, lines in other.traits.items()}

    def gain(self, have: "_Variant") -> tuple[int, ...]:
        """What choosing it would add, the weightiest first."""
        fails_anew = bool(self.errors - have.errors) and len(have.errors) < _MOST_ERRORS
        new = (self.aimed & ~have.aimed).bit_count(), fails_anew, (self.lines & ~have.lines).bit_count()
        traits = sum((lines & ~have.traits.get(trait, 0)).bit_count() for trait, lines in self.traits.items())
        return *new, bool(self.aimed), traits


class Guide:
    def __init__(self, survey: Callable[[Sequence[Case]], list[Verdict]], aim: Aim) -> None:
        self._survey, self._aim = survey, aim
        self._verdicts: dict[Case, Verdict] = {}
        self._bit_of: dict[_Line, int] = {}
        self.note = ""
        """Why the choice was left to chance, or what it had no room for."""

    def choose(self, candidates: Candidates, kept: Sequence[Case], room: int) -> list[list[Case]]:
        """The cases that reach the lines of each of `room` variants, with those of `kept`. Empty if unguided."""
        self.note, size = "", min(max(3 * room // 2, _LEAST), _MOST)
        cases = [*map(candidates.like, kept), *filter(None, (candidates.fresh() for _ in range(size)))]
        # One alone at first: if the kernel compiles with something else, each dry run is a whole compile.
        if not cases or not self._is_of_use(first := self._surveyed(cases[:1]), most_failed=1):
            return []
        if first[0].status == "unchecked" and not first[0].lines:
            return []
        if not self._is_of_use(self._surveyed(cases), most_failed=len(cases) // 2):
            return []
        found, barren = self._reachers(cases), 0
        is_aimed = any(self._aim(file) for file, _ in found)
        for _ in range(_AIMED_GENERATIONS if is_aimed else _GENERATIONS):
            if not found or barren == _PATIENCE:
                break
            cases += filter(None, (candidates.near(found[line], line) for line in _rarest(found, size)))
            if not self._is_of_use(self._surveyed(cases), most_failed=len(cases)):
                return []
            before, found = found, self._reachers(cases)
            barren = barren + 1 if len(found) == len(before) else 0
        return self._best(candidates, cases, kept, room) if found else []

    def lines(self, cases: Sequence[Case]) -> frozenset[_Line]:
        """Of cases that were surveyed."""
        return frozenset(self._reachers(cases))

    def _reachers(self, cases: Sequence[Case]) -> dict[_Line, list[Case]]:
        """For each line, the cases that reach it."""
        found = defaultdict(list)
        for case in cases:
            for line in _listed(self._verdicts[case].lines):
                found[line].append(case)
        return found

    def _best(self, candidates: Candidates, cases: Sequence[Case], kept: Sequence[Case], room: int) -> list[list[Case]]:
        variants: dict[Hashable, _Variant] = defaultdict(_Variant)
        for case in cases:
            self._add(variants[candidates.variant_of(case)], case, candidates.traits_of(case))
        fixed = [variants.pop(key) for key in dict.fromkeys(map(candidates.variant_of, kept))]
        left, chosen = list(variants.values()), list[_Variant]()
        for _ in range(min(room - len(fixed), len(left))):
            chosen.append(_take_best(left, fixed + chosen))
        for _ in range(_REVIEWS * len(chosen)):  # an early choice did not know what the later ones would reach
            left.append(chosen.pop(0))
            chosen.append(_take_best(left, fixed + chosen))
        chosen = (fixed + chosen)[:room]
        beyond = (_union([*fixed, *left]).lines & ~_union(chosen).lines).bit_count()
        self.note = f"variants for {beyond} more lines were found, but --max-compiles left no room" if beyond else ""
        return [each.cases for each in sorted(chosen, key=lambda each: not each.aimed)]

    def _surveyed(self, cases: Sequence[Case]) -> list[Verdict]:
        new = [case for case in dict.fromkeys(cases) if case not in self._verdicts]
        self._verdicts.update(zip(new, self._survey(new), strict=True))
        return [self._verdicts[case] for case in cases]

    def _is_of_use(self, verdicts: Sequence[Verdict], most_failed: int) -> bool:
        causes = [each.reason for each in verdicts if each.status == "unverified"]
        errors = [each.problems[0].message for each in verdicts if each.problems]
        if causes := causes or errors[most_failed:]:
            self.note = f"variants were not chosen for their lines, since a dry run failed: {causes[0]}"
        return not causes

    def _add(self, variant: _Variant, case: Case, traits: set[Hashable]) -> None:
        verdict = self._verdicts[case]
        lines = self._bits(verdict.lines)
        errors = {re.sub(r"\d+", "", problem.message) for problem in verdict.problems[:1]}
        if not variant.cases or lines & ~variant.lines or errors - variant.errors:
            variant.cases.append(case)
        aimed = self._bits({file: numbers & self._aim(file) for file, numbers in verdict.lines.items()})
        variant.take_in(_Variant([], lines, aimed, errors, dict.fromkeys(traits, lines)))

    def _bits(self, lines: Lines) -> int:
        return sum(1 << self._bit_of.setdefault(line, len(self._bit_of)) for line in _listed(lines))


def _rarest(found: Mapping[_Line, list[Case]], count: int) -> list[_Line]:
    """Each stands for all that the same cases reach. The more lines those are, the more branches they probably hold."""
    groups = defaultdict(list)
    for line, cases in found.items():
        groups[tuple(map(id, cases))].append(line)  # to hash each case for each line would take seconds
    bids = [
        (len(lines) ** 0.5 / (len(cases) + turn), min(lines))
        for cases, lines in groups.items()
        for turn in range(count)
    ]
    return [line for _, line in sorted(bids, key=lambda bid: -bid[0])[:count]]


def _take_best(left: list[_Variant], others: Sequence[_Variant]) -> _Variant:
    have = _union(others)
    return left.pop(max(range(len(left)), key=lambda index: left[index].gain(have)))


def _listed(lines: Lines) -> list[_Line]:
    return [(file, number) for file in sorted(lines) for number in sorted(lines[file])]


def _union(variants: Sequence[_Variant]) -> _Variant:
    whole = _Variant()
    for each in variants:
        whole.take_in(each)
    return whole
