"""Chooses the cases of a run.

The plan is a list of groups, each with one class of every factor, picked greedily so that all pairs of classes, and the
operator's listed combinations, are soon covered. The seed fixes the plan. Hypothesis draws a case within each group.
"""

import math
import random
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, product

from .coverage import Class, factors
from .drawing import draw
from .known import Known
from .loaded import Backend
from .settings import Settings
from .strategies.case import Case
from .strategies.domain import Domain
from .strategies.limits import equals, parse

_COMBINATION_WEIGHT = 6
_DEAREST_GOAL = {False: 12, True: 200}
"""Without and with --large: how many times the usual cost a case may have, where nothing cheaper covers its goal."""
_SIZES_FIRST = ("backward", "seqlen_k", "seqlen_q", "seqlen", "lengths", "queries", "key tiles")


class Plan:
    def __init__(
        self,
        backend: Backend,
        domain: Domain,
        settings: Settings,
        seed: int,
        spent: list[Case],
        place: tuple[int, int] = (0, 1),
        known: Sequence[Known] = (),
    ) -> None:
        """The variants of the cases `spent` are among the plan's. `place` is as `part.place_of` gives it.

        No compile or case is spent on a variant that lies wholly within a `known` failure.
        """
        self.domain, self.seed, self._known = domain, seed, known
        self._dearest = _DEAREST_GOAL[settings.large]
        self._random = random.Random(seed)
        self._factors = factors(domain)
        self._forget()
        crossed = (tuple(name for name in names if name in self._factors) for names in domain.space.combinations)
        self._crossed = [names for names in crossed if len(names) > 2]
        self._goals = self._shuffled_goals()
        self._unmet: dict[Domain, Iterator[tuple[Class, ...]]] = {}
        self._groups: list[Domain] = []
        self._lock = threading.Lock()
        found = self._variants(backend, settings, spent, place)
        self.variants = list(filter(self._can_pass, found.values())) or list(found.values()) or [domain]
        self.compiled = list(found)
        """What `Backend.variant` gives in each variant. Empty for a backend that does not specialize."""

    def case(self, index: int) -> Case | None:
        with self._lock:
            while len(self._groups) <= index:
                self._groups.append(self._group(self.variants[len(self._groups) % len(self.variants)]))
        group, variant, seed = self._groups[index], self.variants[index % len(self.variants)], f"{self.seed}/{index}"
        case = draw(group, variant, seed)
        # Half of the cases step out of the known failures that spoil `out`. The rest may meet another fault there.
        for each in self._known if index // len(self.variants) % 2 else ():
            if case and each.kind != "stray_write" and "out" in (each.outputs or ["out"]) and each.covers(case):
                ways_out = ([limit.negated()] for limit in reversed(parse(variant.space, each.where)))
                for way in ways_out:
                    if outside := variant.narrowed(way):
                        group, variant = group.narrowed(way) or outside, outside
                        case = draw(group, variant, seed) or case
                        break
        return case

    def near(self, case: Case, index: int) -> Case | None:
        """A case that keeps most of this one's settings, for the variant that `index` belongs to."""
        chance = random.Random(f"{self.seed}/{index}")
        around = variant = self.variants[index % len(self.variants)]
        for name in around.space.fields:
            if name != "seed" and chance.random() < 0.75:
                value = chance.choice(case[name]) if name in around.space.lengths else case[name]
                around = around.narrowed([equals(name, value)]) or around
        return draw(around, variant, f"{self.seed}/near {index}")

    def _variants(
        self, backend: Backend, settings: Settings, spent: list[Case], place: tuple[int, int]
    ) -> dict[tuple[object, ...], Domain]:
        """A few settings of the compile-time fields. A quarter of the cap is left for saved cases and shrinking."""
        if not any(backend.compile_settings(settings)):
            return {}
        cap, (part, parts) = backend.max_compiles(settings), place
        most = max(1, len(range(part, cap - cap // 4, parts)))
        chosen = {backend.variant(case, settings): case for case in spent}
        usual = None if part else self.domain.nearest(self.domain.space.realistic[-1])
        around = usual and self.domain.narrowed(backend.variant_limits(usual, settings))
        if usual and around and around.least_work() <= around.work and len(chosen) < most and self._can_pass(around):
            chosen.setdefault(backend.variant(usual, settings), usual)  # what models use is never left to chance
        # A variant that is cheap at its smallest leaves room for the fields that still vary.
        cheap = replace(self.domain, work=self.domain.work / 4)
        futile = None
        for attempt in range(4 * cap * (1 + len(self._known))):
            if len(chosen) >= most:
                break
            group = self._group(cheap)
            if case := draw(group, group, f"{self.seed}/variant {attempt}"):
                if self._can_pass(self.domain.narrowed(backend.variant_limits(case, settings)) or self.domain):
                    chosen.setdefault(backend.variant(case, settings), case)
                else:
                    futile = case
        if futile and not chosen:
            chosen[backend.variant(futile, settings)] = futile
        self._forget()
        narrowed = {key: self.domain.narrowed(backend.variant_limits(case, settings)) for key, case in chosen.items()}
        return {key: variant for key, variant in narrowed.items() if variant}

    def _can_pass(self, variant: Domain) -> bool:
        return not any(each.leaves_nothing_of(variant) for each in self._known)

    def _shuffled_goals(self) -> list[tuple[Class, ...]]:
        """Small combinations first, so that even a short run completes them. Pairs mostly get covered on the way."""

        def goals(groups: Iterable[tuple[str, ...]]) -> list[tuple[Class, ...]]:
            found = [goal for names in groups for goal in product(*(self._factors[name] for name in names))]
            return self._random.sample(found, len(found))

        tables = sorted((goals([names]) for names in self._crossed), key=len)
        return [*chain(*tables), *goals(combinations(self._factors, 2))]

    def _group(self, within: Domain) -> Domain:
        """Starts from something not yet covered, then gives each other factor the class that is most overdue."""
        chosen: dict[str, Class] = {}
        most = self._dearest * max(within.work, within.least_work())
        for goal in self._unmet.setdefault(within, iter(self._goals)):
            narrower = (
                None if self._counts[frozenset(goal)] else within.narrowed(x for each in goal for x in each.limits)
            )
            if narrower and narrower.least_work() <= most:
                within, chosen = narrower, {each.factor: each for each in goal}
                break
        names = self._random.sample(list(self._factors), len(self._factors))
        for name in sorted(names, key=lambda name: name not in _SIZES_FIRST):
            if name in chosen:
                continue
            allowed = max(within.work, within.least_work())
            for each in self._neediest(name, chosen):
                narrower = within.narrowed(each.limits)
                if narrower and narrower.least_work() <= allowed:
                    within, chosen[name] = narrower, each
                    break
        for a, b in combinations(chosen.values(), 2):
            pair = frozenset((a, b))
            self._counts[pair] = count = self._counts[pair] + 1
            self._overdue[a][b], self._overdue[b][a] = _overdue(b.weight, count), _overdue(a.weight, count)
        self._counts.update(
            frozenset(map(chosen.__getitem__, names)) for names in self._crossed if {*names} <= {*chosen}
        )
        return within

    def _neediest(self, factor: str, chosen: dict[str, Class]) -> list[Class]:
        crossed = [
            [chosen[name] for name in names if name != factor]
            for names in self._crossed
            if factor in names and all(name in chosen or name == factor for name in names)
        ]

        def need(candidate: Class) -> float:
            total = sum(map(self._overdue[candidate].__getitem__, chosen.values())) or 1.0
            for others in crossed:
                count = self._counts[frozenset((candidate, *others))]
                total += _COMBINATION_WEIGHT * _overdue(math.prod(each.weight for each in others), count)
            return total * candidate.weight * self._random.uniform(0.85, 1.0)

        return sorted(self._factors[factor], key=lambda each: -need(each))

    def _forget(self) -> None:
        """Nothing is covered yet."""
        self._counts: Counter[frozenset[Class]] = Counter()
        first = {each: _overdue(each.weight, 0) for each in chain(*self._factors.values())}
        self._overdue = {each: dict(first) for each in first}
        """For each class, how overdue its pair with each other class is."""


def _overdue(weight: float, count: int) -> float:
    return weight / (count + 0.3)
