"""Draws the cases that a guide surveys, each as an example of its variant."""

import random
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from ..core.backend import Backend
from ..core.settings import Settings
from ..strategies.case import Case
from ..strategies.constraints import equals, matches
from ..strategies.domain import Domain
from .groups import Groups
from .pairs import Class
from .sampling import draw

_KEPT = 0.85
"""The chance that a field of a neighbour's variant comes from a parent."""
_DRAWS = 3
"""Of a neighbour, to keep the one whose sizes would reveal most bugs."""
_SIZE_WEIGHT = 4
"""How many classes one revealing size is worth."""
_LONG = 257
"""A length of several chunks or tiles."""


class Candidates:
    def __init__(
        self,
        backend: Backend,
        settings: Settings,
        domain: Domain,
        factors: dict[str, list[Class]],
        seed: int,
        can_pass: Callable[[Domain], bool],
    ) -> None:
        """`factors` are those that choose a variant."""
        self._backend, self._settings, self._domain, self._can_pass = backend, settings, domain, can_pass
        self._classes = [each for name, classes in factors.items() if name != "backward" for each in classes]
        self._class_counts = {name: len(classes) for name, classes in factors.items()}
        self._tried: Counter[tuple[Hashable, Class | None]] = Counter()
        self._picker = Groups(domain.space, factors, seed, settings.large)
        self._chance = random.Random(f"{seed}/candidates")
        # The same parents have many neighbours.
        self._limits_of = cache(lambda case: backend.variant_limits(case, settings))
        self._classes_of = cache(self._classes_in)
        cheap = replace(domain, work=domain.work / 4)
        fields, conditions = backend.compile_settings(settings)
        is_free = "backward" not in {*fields, *(name for limit in conditions for name in limit.involves)}
        # A backward case has a forward pass too.
        self._within = (is_free and cheap.narrowed([equals("backward", True)])) or cheap

    def variant_of(self, case: Case) -> tuple[object, ...]:
        return self._backend.variant(case, self._settings)

    def domain_of(self, case: Case) -> Domain | None:
        return self._domain.narrowed(self._limits_of(case))

    def traits_of(self, case: Case) -> set[Hashable]:
        """Its variant's classes and revealing sizes. Each line is best tried with every trait."""
        return {*self._classes_of(case), *product(self._revealing_sizes(case), range(_SIZE_WEIGHT))}

    def _revealing_sizes(self, case: Case) -> list[Hashable]:
        """A wrong index can hide in a size of 1 or in two equal sizes, and a lost mask in a power of two."""
        space, variant = self._domain.space, self.domain_of(case) or self._domain
        sizes = {name: variant.pools[name] for name in space.sizes if space.fields[name].whole}
        longest = {name: min(_LONG, max(sizes.pop(name))) for name in space.lengths}
        return [
            *((name, "past 1") for name, pool in sizes.items() if max(pool) > 1),
            *((name, "odd") for name in space.hints.compiled if any(size & (size - 1) for size in sizes.get(name, ()))),
            *(names for names in space.together if len({size for name in names for size in sizes.get(name, ())}) > 1),
            *["long"] * (variant.least_work(backward=True, **longest) <= variant.work),
        ]

    def fresh(self) -> Case | None:
        """Of the variant that pairs of classes need most."""
        return self._drawn(self._picker.group(self._within))

    def near(self, parents: Sequence[Case], shared: Hashable) -> Case | None:
        """It has a class that no parent has. Its other fields mostly come from them, to keep what they have `shared`.

        Flags come first, since they choose most branches.
        """
        classes = self._chance.sample(self._classes, len(self._classes))
        had = frozenset[Class]().union(*map(self._classes_of, parents))
        lacking = (each for each in classes if each not in had)
        new = min(lacking, key=lambda each: (self._tried[shared, each], self._class_counts[each.factor]), default=None)
        self._tried[shared, new] += 1
        start = (new and self._within.narrowed(new.limits)) or self._within
        drawn = filter(None, (self._neighbour(parents, start) for _ in range(_DRAWS)))
        return max(drawn, key=lambda case: len(self._revealing_sizes(case)), default=None)

    def _classes_in(self, case: Case) -> frozenset[Class]:
        return frozenset(each for each in self._classes if matches(self._domain.space, each.limits, case))

    def _neighbour(self, parents: Sequence[Case], around: Domain) -> Case | None:
        for limits in zip(*map(self._limits_of, parents), strict=True):
            if self._chance.random() < _KEPT:
                around = around.narrowed([self._chance.choice([*dict.fromkeys(limits)])]) or around
        return self._drawn(self._picker.group(around))

    def like(self, case: Case) -> Case:
        """A small case of the same variant."""
        variant = self._within.narrowed(self._limits_of(case))
        return (variant and self._drawn(variant)) or case

    def _drawn(self, group: Domain) -> Case | None:
        case = draw(group, group, str(self._chance.random()))
        variant = case and self.domain_of(case)
        return case if variant and self._can_pass(variant) else None
