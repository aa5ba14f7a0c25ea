"""After a search, runs autotuner configurations that it did not: one wave on idle cores, or else all of them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

from ..core.casefile import MAX_BEFORE
from ..core.verdict import NO_MEMORY
from ..strategies.case import Case
from ..strategies.constraints import equals
from ..strategies.domain import Domain
from ..strategies.shapes import aimed
from ..strategies.space import Shape
from ..worker.client import Worker
from .sampling import draw
from .search import Search
from .tuning import Trial

_LEAST_LANES, _MOST_TRIALS = 4, 8
_CASES = 6
_DEARER = 32
"""Than at the usual width. A defined operator may allow widths whose product no memory holds."""
_PASSES = 4
"""A configuration may not fit a case, or may lead to a kernel that no case had launched."""


def one_wave(search: Search, lanes: int, slots: threading.Semaphore) -> None:
    if lanes >= _LEAST_LANES:
        seed = search.tally.result.seed
        _run(search, search.tally.tuning.together(_cases(search, {}), seed, min(lanes, _MOST_TRIALS)), lanes, slots)


def all_of_them(search: Search, lanes: int, slots: threading.Semaphore) -> None:
    """Each configuration at one width, and each tiling at the others: a compiler can get just one such pair wrong."""
    tuning, seed, usual = search.tally.tuning, search.tally.result.seed, _cases(search, {})
    others = (trial for cases in _at_each_width(search, usual) for trial in tuning.tilings(cases, seed))
    _run(search, [*tuning.together(usual, seed, None), *others], lanes, slots)
    for _ in range(_PASSES):
        _run(search, list(tuning.singly(seed)), lanes, slots)


def _at_each_width(search: Search, usual: Sequence[Case]) -> list[list[Case]]:
    space = search.domain.space
    most = _DEARER * space.cost(usual[0]) if usual else 0
    found = filter(None, (_cases(search, widths) for widths in _widths(search.domain)))
    distinct = {tuple(cases[0][name] for name in space.hints.widths): cases for cases in found}
    if costly := [widths for widths, cases in distinct.items() if space.cost(cases[0]) > most]:
        least = ", ".join(f"{name} {size}" for name, size in zip(space.hints.widths, min(costly), strict=True))
        search.tally.result.not_checked.append(f"each autotuner configuration at widths from {least} up (too costly)")
    return [cases for widths, cases in distinct.items() if widths not in costly]


def _widths(domain: Domain) -> Iterator[dict[str, int]]:
    """One for each power of two that a tile may be padded to: in every width, and if it is narrow, in each alone."""
    hints = domain.space.hints
    sizes = sorted({size for name in hints.widths for size in domain.pools[name]})
    for size in {(size - 1).bit_length(): size for size in sizes}.values():
        yield dict.fromkeys(hints.widths, size)
        yield from ({name: size} for name in hints.widths if size < hints.trial.get(name, 0))


def _cases(search: Search, widths: Mapping[str, int]) -> list[Case]:
    """Of one variant, as like the `trial` shape with these widths as the kernel allows, with any gradients it has."""
    backend, within, seed = search.backend, search.domain, search.tally.result.seed
    if not search.tally.tuning.summary():
        return []
    gradients = backend.operator.main_gradient in search.tally.result.largest_share
    within = within.narrowed([equals("backward", gradients)]) or within
    wanted = {**within.space.hints.trial, **widths}
    fit = aimed(Shape({**within.space.probe, **wanted}), within, float("inf"))
    first = fit and draw(*fit, f"{seed}/trial")
    if not first:
        return []
    fixed = [equals(name, first[name]) for name in wanted if name in first]
    variant = within.narrowed([*backend.variant_limits(first, search.settings), *fixed])
    others = (draw(variant, variant, f"{seed}/trial {number}") for number in range(1, _CASES) if variant)
    return [first, *filter(None, others)]


def _run(search: Search, trials: Sequence[Trial], lanes: int, slots: threading.Semaphore) -> None:
    """Those that find no memory beside the other lanes run again alone."""
    left: SimpleQueue[Trial] = SimpleQueue()
    for trial in trials:
        left.put(trial)
    lanes, cramped = min(lanes, len(trials)), list[Trial]()

    def lane(_: int) -> None:
        with slots, search.worker.sibling() as worker, suppress(Empty):
            while not search.tally.suspects:
                if rest := _try(search, worker, left.get_nowait(), is_alone=lanes == 1):
                    cramped.append(rest)

    with ThreadPoolExecutor(max(lanes, 1)) as pool:
        list(pool.map(lane, range(lanes)))
    if cramped:
        _run(search, cramped, 1, slots)


def _try(search: Search, worker: Worker, trial: Trial, is_alone: bool) -> Trial | None:
    """Returns what is left of it for want of memory."""
    for number, case in enumerate(trial.cases):
        if search.tally.steers_around(case):
            continue
        history = worker.history[-MAX_BEFORE:]
        verdict = worker.run(case, tuning=trial.tuning)
        if verdict.reason == NO_MEMORY and not is_alone:
            return Trial(trial.cases[number:], trial.tuning)
        search.count(case, verdict, history)
        if search.tally.without_known(case, verdict).problems:
            break
    return None
