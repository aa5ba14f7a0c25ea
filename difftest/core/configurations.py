"""The configurations of an autotuned kernel, as text, and the order in which to try them."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

_MOST_SPREAD = 64
_PIPELINING = "num_stages"


@dataclass(frozen=True)
class Offer:
    """What one autotuned kernel could have run with in a case."""

    source: str
    """A hash of its code."""
    configurations: tuple[str, ...]
    unfit: frozenset[str] = frozenset()
    """Those that the GPU's resources or a `static_assert` ruled out."""


@lru_cache(1024)
def spread(configurations: frozenset[str], seed: int, kernel: str) -> tuple[str, ...]:
    """Each is as unlike those before it as can be, so that a few hold every value and most pairs of values.

    Each tiling comes once before any comes with other stages.
    """
    left = sorted(configurations, key=lambda text: hashlib.sha256(repr((seed, kernel, text)).encode()).digest())
    traits = {text: _traits(text) for text in left}
    order, seen = list[str](), Counter[object]()
    while left and len(order) < _MOST_SPREAD:
        order.append(text := min(left, key=lambda text: [sum(map(seen.__getitem__, each)) for each in traits[text]]))
        left.remove(text)
        seen.update(trait for each in traits[text] for trait in each)
    return (*order, *left)


def tiling(text: str) -> tuple[str, ...]:
    """A configuration's tiles and warps. With a case's widths, they decide which instructions a kernel compiles to."""
    return tuple(value for value in text.split(", ") if not value.startswith(_PIPELINING))


def _traits(text: str) -> tuple[list[object], ...]:
    values, tiles = text.split(", "), tiling(text)
    return [frozenset(tiles)], [*combinations(tiles, 2)], [*values], [*combinations(values, 2)]
