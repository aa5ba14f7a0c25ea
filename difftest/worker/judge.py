"""Holds a kernel's results against the reference, allowing only the roundings that the kernel is seen to make."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ..loaded import Backend
from ..operators import OPERATORS
from ..operators.base import Arguments, Probe
from ..operators.heads import Heads, split
from ..references import Expected
from ..references.expected import Standing
from ..references.fused_standings import standings
from ..settings import Settings
from ..strategies.case import Case
from ..verdict import FAR, FAR_OUT, RIGHT, WRONG, Problem, Rows, Verdict

_LARGEST_SHARE = 1e30  # JSON has no infinity
_ELEMENTS_AT_ONCE = 2**24
_SEEDS_AT_SHAPE = 3  # a tiny shape has so few roundings that one probe can miss them

References = dict[tuple[Heads, frozenset[str]], dict[str, Expected]]


@dataclass
class Observation:
    """What the kernel returned for one case, once or several times."""

    case: Case
    arguments: Arguments
    copies: list[dict[str, Tensor]]
    backend: Backend
    heads: Heads = field(default_factory=Heads)
    """Which of the case's heads the tensors hold."""
    kept: References | None = None
    """If given, it holds on to each part's references, for other results of the same call."""
    _expected: References = field(default_factory=dict)
    _standings: dict[frozenset[str], dict[str, Standing]] = field(default_factory=dict)

    def parts(self) -> Iterator["Observation"]:
        """Itself, or a few heads at a time where its references would not fit in memory at once."""
        operator = OPERATORS[self.case.op]
        for heads in split(self.arguments, self.copies[0], _ELEMENTS_AT_ONCE):
            if heads.stop - heads.start == heads.groups:
                yield self
            else:
                copies = [heads.results(operator, copy) for copy in self.copies]
                yield Observation(self.case, heads.arguments(self.arguments), copies, self.backend, heads, self.kept)

    def first_head(self, name: str) -> int:
        """The number that the first head here has in the whole result."""
        count = self.copies[0][name].shape[OPERATORS[self.case.op].axes(name).index("head")]
        return self.heads.start * count // (self.heads.stop - self.heads.start)

    def expected(self, roundings: Collection[str]) -> dict[str, Expected]:
        known, key = self._expected if self.kept is None else self.kept, (self.heads, frozenset(roundings))
        if key not in known:
            known[key] = OPERATORS[self.case.op].reference(self.arguments, key[1], self.backend.declared)
        return known[key]

    def standings(self, roundings: Collection[str]) -> dict[str, Standing]:
        """Of each result's worst copy."""
        key = frozenset(roundings)
        if key not in self._standings:
            expected, names = self.expected(key), list(self.copies[0])
            found = iter(standings([(expected[name], copy[name]) for name in names for copy in self.copies]))
            self._standings[key] = {name: max(next(found) for _ in self.copies) for name in names}
        return self._standings[key]

    def shares(self, roundings: Collection[str]) -> dict[str, float]:
        return {name: min(each.share, _LARGEST_SHARE) for name, each in self.standings(roundings).items()}

    def passes(self, roundings: Collection[str]) -> bool:
        return max(self.shares(roundings).values()) <= 1

    def worst_copy(self, name: str, roundings: Collection[str]) -> Tensor:
        return max(
            (copy[name] for copy in self.copies), key=lambda found: self.expected(roundings)[name].share(found)[0]
        )

    def rows(self, name: str, granted: Collection[str], loosest: Collection[str]) -> Rows:
        found, axes = self.worst_copy(name, granted), OPERATORS[self.case.op].axes(name)
        shares = [self.expected(roundings)[name].shares(found) for roundings in (granted, loosest)]
        tight, loose = (x.amax(-1) if axes[-1].endswith(("channel", "key")) else x for x in shares)
        grades = torch.where(tight <= 1, RIGHT, torch.where(loose > FAR, FAR_OUT, WRONG))
        sizes = tuple(zip(axes, grades.shape, strict=False))
        return Rows(self.first_head(name), sizes, bytes(grades.flatten().tolist()))


class Judge:
    def __init__(self, backend: Backend, settings: Settings, observe: Callable[[Case], Observation | None]) -> None:
        self.backend, self.settings, self.observe = backend, settings, observe
        self.operator = OPERATORS[backend.op]
        self.domain = backend.domain(settings)
        self.allows = partial(backend.takes, self.domain, settings)
        self._needed: dict[str, frozenset[str]] = {}
        """For each dtype, the roundings that earlier cases have needed. Starting from them saves references."""
        self._granted: dict[Case, frozenset[str]] = {}

    def verdict(self, whole: Observation, explain: Callable[[Observation, Verdict], None] | None = None) -> Verdict:
        """A failure is that of the first part to fail, which `explain` is then given."""
        verdicts = []
        for part in whole.parts():
            verdicts.append(verdict := self._verdict(part))
            if verdict.problems:
                if explain:
                    explain(part, verdict)
                return verdict
        for other in verdicts:
            verdict.shares = other.shares | {n: max(x, other.shares.get(n, 0.0)) for n, x in verdict.shares.items()}
        # The roundings only grow from part to part, so the last has them all.
        return replace(verdict, status="passed", reason="") if "out" in verdict.shares else verdict

    def _verdict(self, seen: Observation) -> Verdict:
        dtype = seen.case.dtype
        roundings = self._needed.get(dtype, frozenset())
        shares = seen.shares(roundings)
        if max(shares.values()) > 1 and self.settings.precision == "standard":
            roundings = self._widened(seen, roundings)
            shares = seen.shares(roundings)
        problems = [self._problem(seen, name, roundings) for name, share in shares.items() if share > 1]
        loosest = roundings | self.operator.possible(dtype) if self.settings.precision == "standard" else roundings
        if problems and not seen.passes(loosest):
            # The same fault may have spoilt the probes, so what a sound kernel's roundings would explain is not blamed.
            problems = [
                replace(each, nonfinite=self._problem(seen, each.tensor, loosest).nonfinite)
                for each in problems
                if seen.shares(loosest)[each.tensor] > 1
            ]
        verdict = Verdict(
            "failed" if problems else "passed", problems, shares=shares, roundings=tuple(sorted(roundings))
        )
        verdict.rows = {each.tensor: seen.rows(each.tensor, roundings, loosest) for each in problems}
        if not problems:  # a result counts as checked only where zeros would not have passed
            verdict.shares = {name: share for name, share in shares.items() if seen.standings(roundings)[name].telling}
            if "out" not in verdict.shares:
                verdict.status, verdict.reason = "unchecked", "zeros would have passed too"
        return verdict

    def _problem(self, seen: Observation, name: str, roundings: frozenset[str]) -> Problem:
        found, expected = seen.worst_copy(name, roundings), seen.expected(roundings)[name]
        return mismatch(name, found, expected, self.operator.axes(name), seen.first_head(name))

    def _widened(self, seen: Observation, start: frozenset[str]) -> frozenset[str]:
        """The fewest granted roundings that explain the error; or all that are granted, if they do not."""
        explicable = seen.passes(self.operator.possible(seen.case.dtype))
        allowed = start
        general = self._general_probe(seen.case)
        for probe in chain(filter(None, [general]), self._own_probes(seen.case)):
            if probe not in self._granted:
                granted = self.operator.granted(probe, self._run, partial(self.allows, like=probe))
                if probe is general and not granted:  # the search cannot miss a fault that shows there
                    granted = self.operator.granted_beside_a_fault(probe, self._run)
                self._granted[probe] = granted
            allowed |= self._granted[probe]
            if not explicable:
                break
            if seen.passes(allowed):
                for rounding in reversed(list(self.operator.roundings)):
                    if rounding in allowed - start and seen.passes(allowed - {rounding}):
                        allowed -= {rounding}
                self._needed[seen.case.dtype] = allowed
                break
        return allowed

    def _general_probe(self, case: Case) -> Case | None:
        """A shape that is the same for every case of a variant."""
        kept = {name: case[name] for name in ("dtype", "backward", "scale")}
        usual = self.domain.narrowed(self.backend.variant_limits(case, self.settings))
        return usual.nearest({**self.backend.space.probe, **kept}) if usual else None

    def _own_probes(self, case: Case) -> Iterable[Case]:
        for name, value in self.operator.distractions.items():
            plainer = case.replace(**{name: value}) if name in case else case
            if self.allows(plainer, like=case):
                case = plainer
        for seed in range(_SEEDS_AT_SHAPE):
            yield case.replace(seed=seed, calls="once")

    def _run(self, case: Case) -> Probe | None:
        seen = self.observe(case)
        if seen is None:
            return None
        seen = next(seen.parts())
        exact = seen.expected(self.operator.possible(case.dtype))
        errors = {
            name: float((found - exact[name].value).square().mean().sqrt()) for name, found in seen.copies[0].items()
        }
        return Probe(errors, seen.passes)


def mismatch(name: str, found: Tensor, expected: Expected, axes: tuple[str, ...], first_head: int = 0) -> Problem:
    """The problem with a result that is known to be out of bounds."""
    share, trend = expected.share(found)
    if trend:
        return Problem(
            "mismatch",
            f"{name}: no single element is out of bounds, but {trend} is {share:.2f} times its allowance",
            name,
        )
    shares = expected.shares(found)
    index = tuple(int(i) for i in torch.unravel_index(shares.argmax(), shares.shape))
    in_whole = tuple(i + first_head * (axis == "head") for axis, i in zip(axes, index, strict=True))
    place = ", ".join(f"{axis} {i}" for axis, i in zip(axes, in_whole, strict=True))
    value, bound = float(expected.value[index]), float(expected.bound[index])
    digits = min(9, max(4, 2 + len(str(int(abs(value) / bound))))) if bound > 0 and abs(value) < torch.inf else 4
    message = f"{name}[{place}] = {float(found[index]):.{digits}g}, expected {value:.{digits}g} ± {bound:.2g}"
    return Problem("mismatch", message, name, not bool(found[shares > 1].isfinite().any()), index=in_whole, bound=bound)
