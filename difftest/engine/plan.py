"""Chooses the cases of a run.

The plan is a list of groups, which the seed fixes. Hypothesis draws a case within each group.
"""

import random
import threading
from collections.abc import Sequence
from dataclasses import replace

from ..core.backend import Backend
from ..core.known import Known
from ..core.settings import Settings
from ..operators import operator_of
from ..strategies.case import Case
from ..strategies.constraints import equals, parse
from ..strategies.domain import Domain
from .candidates import Candidates
from .groups import Groups
from .guide import Guide
from .pairs import Class, factors
from .sampling import draw

_ATTEMPTS = 100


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
        guide: Guide | None = None,
    ) -> None:
        """The variants of the cases `spent` are among the plan's. `place` is as `item_budget.place_of` gives it.

        No compile or case is spent on a variant that lies wholly within a `known` failure.
        """
        self.domain, self.seed, self._known, self._guide = domain, seed, known, guide
        self._cheap = replace(domain, work=domain.work / 4)
        """Where variants are drawn: one that is cheap at its smallest leaves room for the fields that still vary."""
        self._picker = Groups(domain.space, factors(domain), seed, settings.large)
        self._groups: list[Domain] = []
        self._lock = threading.Lock()
        self._surveyed: dict[Domain, list[Case]] = {}
        found = self._variants(backend, settings, spent, place, guide)
        useful = list(filter(self._can_pass, found.values()))
        if found and not any(map(self._is_clear, useful)) and (extra := self._clear_variant(backend, settings)):
            key, found[key] = extra
            useful = [found[key]] * max(1, len(useful)) + useful  # so that it has half of the cases
        self.variants = useful or list(found.values()) or [domain]
        self.compiled = list(found)
        """What `Backend.variant` gives in each variant. Empty for a backend that does not specialize."""

    def surveyed(self, variant: int) -> list[Case]:
        """The cases whose dry runs had this variant chosen. They are its first."""
        return self._surveyed.get(self.variants[variant], [])

    def lines(self, variant: int) -> frozenset[object]:
        """Those that its dry runs reached."""
        return self._guide.lines(self.surveyed(variant)) if self._guide else frozenset()

    def case(self, index: int) -> Case | None:
        turn, number = divmod(index, len(self.variants))
        if turn < len(first := self.surveyed(number)):
            return first[turn]
        with self._lock:
            while len(self._groups) <= index:
                self._groups.append(self._picker.group(self.variants[len(self._groups) % len(self.variants)]))
        group, variant, seed = self._groups[index], self.variants[index % len(self.variants)], f"{self.seed}/{index}"
        case = draw(group, variant, seed)
        main = operator_of(variant.space.op).main_result
        # Half of the cases step out of the known failures that spoil that result. The rest may meet another bug there.
        for each in self._known if index // len(self.variants) % 2 else ():
            if case and each.kind != "stray_write" and main in (each.outputs or [main]) and each.covers(case):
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
            if name != "seed" and not self.domain.unused(name) and chance.random() < 0.75:
                value = chance.choice(case[name]) if name in around.space.lengths else case[name]
                around = around.narrowed([equals(name, value)]) or around
        return draw(around, variant, f"{self.seed}/near {index}")

    def _variants(
        self, backend: Backend, settings: Settings, spent: list[Case], place: tuple[int, int], guide: Guide | None
    ) -> dict[tuple[object, ...], Domain]:
        """A few settings of the compile-time fields. A quarter of the cap is left for saved cases and shrinking."""
        fields, conditions = backend.compile_settings(settings)
        if not fields and not conditions:
            return {}
        compiled = {*fields, *(name for limit in conditions for name in limit.involves)}
        choosing = _compiled_factors(self.domain, compiled)
        picker = Groups(self.domain.space, choosing, self.seed, settings.large)
        cap, (part, parts) = backend.max_compiles(settings), place
        most = max(1, len(range(part, cap - cap // 4, parts)))
        chosen = {backend.variant(case, settings): case for case in spent}
        if not part and len(chosen) < most and (usual := _usual(backend, self.domain, settings, self._known)):
            chosen.setdefault(backend.variant(usual, settings), usual)  # what models use is never left to chance
        if guide and len(chosen) < most:
            candidates = Candidates(backend, settings, self.domain, choosing, self.seed, self._can_pass)
            guided = guide.choose(candidates, list(chosen.values()), most)
            self._surveyed = {variant: cases for cases in guided if (variant := candidates.domain_of(cases[0]))}
            if self._surveyed:
                return {candidates.variant_of(cases[0]): variant for variant, cases in self._surveyed.items()}
        futile = None
        for attempt in range(4 * cap * (1 + len(self._known))):
            if len(chosen) >= most:
                break
            group = picker.group(self._cheap)
            if case := draw(group, group, f"{self.seed}/variant {attempt}"):
                if self._can_pass(self.domain.narrowed(backend.variant_limits(case, settings)) or self.domain):
                    chosen.setdefault(backend.variant(case, settings), case)
                else:
                    futile = case
        if futile and not chosen:
            chosen[backend.variant(futile, settings)] = futile
        narrowed = {key: self.domain.narrowed(backend.variant_limits(case, settings)) for key, case in chosen.items()}
        return {key: variant for key, variant in narrowed.items() if variant}

    def _clear_variant(self, backend: Backend, settings: Settings) -> tuple[tuple[object, ...], Domain] | None:
        for attempt in range(_ATTEMPTS):
            case = draw(self._cheap, self._cheap, f"{self.seed}/clear variant {attempt}")
            variant = self.domain.narrowed(backend.variant_limits(case, settings)) if case else None
            if case and variant and self._is_clear(variant):
                return backend.variant(case, settings), variant
        return None

    def _is_clear(self, variant: Domain) -> bool:
        """A known failure may take every case that it covers. Without a clear variant, none might be verified."""
        backward = True in variant.pools["backward"]
        possible = (each for each in self._known if backward or not each.is_of_gradients(variant.space.op))
        return not any(each.encloses(variant) and not each.encloses(self.domain) for each in possible)

    def _can_pass(self, variant: Domain) -> bool:
        return not any(each.leaves_nothing_of(variant) for each in self._known)


def opening(
    backend: Backend, domain: Domain, settings: Settings, seed: int, known: Sequence[Known], count: int
) -> list[Case]:
    """Cases of the variant that models use, which every plan has. With so many heads, several tiles cost more."""
    usual = _usual(backend, domain, settings, known)
    variant = usual and replace(domain, work=domain.work * 4).narrowed(backend.variant_limits(usual, settings))
    if not variant:
        return []
    picker = Groups(domain.space, factors(domain), seed, settings.large)
    return [*filter(None, (draw(picker.group(variant), variant, f"{seed}/opening {n}") for n in range(count)))]


def _usual(backend: Backend, domain: Domain, settings: Settings, known: Sequence[Known]) -> Case | None:
    """A realistic case, with fewer heads if its variant would have no affordable one."""
    realistic = domain.space.realistic
    for fewer in ({}, dict.fromkeys(domain.space.hints.counts, 1)) if realistic else ():
        usual = domain.nearest({**realistic[-1], **fewer})
        around = usual and domain.narrowed(backend.variant_limits(usual, settings))
        if around and around.least_work() <= around.work and not any(each.leaves_nothing_of(around) for each in known):
            return usual
    return None


def _compiled_factors(domain: Domain, fields: set[str]) -> dict[str, list[Class]]:
    """Those that choose a variant. Options that most cases leave off get an even chance, since variants are few."""
    options = {field.name for field in domain.space.field_list if field.option or field.needs}
    chosen = {}
    for name, classes in factors(domain).items():
        reads = {field for each in classes for field in each.reads} - {"op"}
        if reads & fields or name == "backward":
            chosen[name] = [replace(each, weight=1) for each in classes] if reads <= options else classes
    return chosen
