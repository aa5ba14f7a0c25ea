"""The end of a search: real models' shapes, and offsets past 2^31. They use only the variants that the plan has."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from ..core.backend import Backend
from ..core.casefile import MAX_BEFORE
from ..core.settings import Settings
from ..core.verdict import KILLED, NO_MEMORY, Verdict
from ..strategies.case import Case
from ..strategies.common import FAR_OFFSET
from ..strategies.constraints import violated
from ..strategies.domain import Domain
from ..strategies.shapes import aimed
from ..strategies.space import Shape, Space
from ..worker.client import Worker
from .plan import Plan
from .sampling import draw
from .tally import Tally

_LEAST_CASES = 100
"""A shorter run has no large case."""
_CASES_PER_MODEL, _CASES_PER_FAR = 28, 16
_DEARER = 40
"""Than the usual case."""
_LONGEST_SECONDS = 15.0
_PILOT = 32
_HUNG = 10
"""A copied batch has hung, and is not merely slow, if it takes so many times longer than its pilot foretold."""
_SMALLER = 0.55
"""Where inputs past 2^31 elements do not fit, a kernel's own buffers may still get there."""


@dataclass(frozen=True, eq=False)
class Large:
    shape: Shape
    case: Case
    variant: int


def shapes_for(backend: Backend, settings: Settings, cases: int | None, place: tuple[int, int]) -> list[Shape]:
    """This pytest item's share of those that a run of so many cases has."""
    (part, parts), space = place, backend.space
    total = cases * parts if cases else 10**6
    if total < _LEAST_CASES:
        return []
    far = [shape for shape in space.far if not shape.fill] if backend.device == "cpu" else list(space.far)
    far = far[: total // _CASES_PER_FAR] if settings.large or backend.device != "cpu" else []
    models = list(space.models[: total // _CASES_PER_MODEL])
    return (far + models if settings.large else models + far)[part::parts]


def planned(shapes: Sequence[Shape], plan: Plan, interpreted: bool) -> list[Large]:
    """A case of each shape, in the variant that is most like it; and for some, in those that add the most lines."""
    found = []
    for number, shape in enumerate(shapes):
        own = list(islice(_fitted(shape, number, plan, interpreted), 1))
        while own and len(own) < shape.variants:
            reached = frozenset[object]().union(*(plan.lines(each.variant) for each in own))
            gains = {
                each: len(plan.lines(each.variant) - reached) for each in _fitted(shape, number, plan, interpreted)
            }
            if not any(gains.values()):
                break
            own.append(max(gains, key=gains.__getitem__))
        found += own
    return list({each.case: each for each in found}.values())


def _fitted(shape: Shape, number: int, plan: Plan, interpreted: bool) -> Iterator[Large]:
    variants = plan.variants
    for index in sorted(range(len(variants)), key=lambda index: _unlike(shape, variants[index], index - number)):
        within = variants[index]
        fit = aimed(shape, within, within.work * (_DEARER / 4 if interpreted else _DEARER))
        case = fit and draw(*fit, f"{plan.seed}/large {number}")
        if case and (case := _filled(case, shape, within)) and _is_taken(case, plan.domain):
            yield Large(shape, case, index)


def _unlike(shape: Shape, variant: Domain, turn: int) -> tuple[list[bool], int]:
    """The shape's first fields weigh most. Variants that are alike take turns."""
    fixed = {name: pool[0] for name, pool in variant.pools.items() if len(pool) == 1}
    return [fixed.get(name, value) != value for name, value in shape.values.items()], turn % 7


def _filled(case: Case, shape: Shape, within: Domain) -> Case | None:
    if not shape.fill:
        return case
    if shape.copied not in case:
        return None
    elements = shape.filled or within.space.elements
    case = case.replace(**{shape.copied: math.ceil(shape.fill * FAR_OFFSET / elements(case))})
    return case if within.allows(case) else None


def _is_taken(case: Case, domain: Domain) -> bool:
    """The kernel's constraints hold for the call that it gets, too."""
    space = domain.space
    if (copies := space.copies(case)) == 1:
        return True
    return not any(violated(space, domain.limits, each) for each in space.as_limited(case, _sizes(copies)))


def compiled_for(large: Large, space: Space) -> list[Case]:
    """The calls that it usually takes. Within a variant, a kernel may still compile anew for their sizes."""
    return [_with_copies(large, size) for size in _sizes(space.copies(large.case))[:2]]


def _sizes(copies: int) -> list[int]:
    """A pilot, the whole, and what to try if that finds no memory."""
    return [max(1, copies // _PILOT), copies, math.ceil(copies * _SMALLER)] if copies > 1 else [1]


def _with_copies(large: Large, copies: int) -> Case:
    return large.case.replace(**{large.shape.copied: copies}) if large.shape.fill else large.case


def run_large(
    worker: Worker,
    large: Large,
    seconds_left: float,
    tally: Tally,
    count: Callable[[Case, Verdict, Sequence[Case]], None],
    is_alone: bool,
) -> float:
    """Returns the seconds that went on compiling. What there is no memory or time for is left as not checked.

    Beside other workers, a copied batch that finds no memory is only noted, to be run again once they have gone.
    """
    case, space, started = large.case, worker.backend.space, time.monotonic()
    if tally.steers_around(case):
        return 0.0
    if tally.pace * space.cost(case) > min(_LONGEST_SECONDS, max(seconds_left, _LONGEST_SECONDS / 5)):
        return 0.0
    copies = space.copies(case)
    should_end = False
    first = 1 if case in tally.out_of_memory else 0  # its pilot has passed
    for step, size in enumerate(_sizes(copies)[first:], first):
        sent, history = _with_copies(large, size), worker.history[-MAX_BEFORE:]
        verdict = worker.run(sent)
        too_slow = size > 1 and not should_end and any(problem.kind == "hang" for problem in verdict.problems)
        if too_slow or (verdict.status == "unverified" and verdict.reason.endswith((NO_MEMORY, KILLED))):
            if step == 1 and not too_slow:
                if is_alone:
                    continue
                tally.out_of_memory.add(case)
            break
        if step == 0 and copies > 1 and verdict.status == "passed":
            if verdict.seconds * _PILOT > worker.settings.timeout:
                break
            should_end = verdict.seconds * _PILOT * _HUNG < worker.settings.timeout
            continue
        count(sent, verdict, history)
        if large.shape.label and verdict.status == "passed" and size == copies:
            tally.result.far[large.shape.label] = verdict.differentiable is not False
        break
    return min(verdict.compile_seconds, time.monotonic() - started)
