"""Has Hypothesis draw one case, which depends on the seed and on nothing else in the process."""

import contextlib
import random
import threading
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, strategies
from hypothesis.errors import Unsatisfiable
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, PrimitiveProvider

from .strategies.case import Case
from .strategies.domain import Domain
from .strategies.draw import cases_in

_lock = threading.Lock()
_chance = random.Random()


class Seeded(PrimitiveProvider):
    """Hypothesis's own backend mixes in the constants of whatever modules happen to be imported."""

    def draw_integer(self, min_value: Any = None, max_value: Any = None, **_: Any) -> int:
        return _chance.randint(min_value, max_value)

    def draw_boolean(self, p: float = 0.5) -> bool:
        return _chance.random() < p

    def _never(self, *_: Any, **__: Any) -> Any:
        raise TypeError("cases are drawn from whole numbers alone")

    draw_float = draw_string = draw_bytes = _never


# This registry and `PrimitiveProvider` are how Hypothesis's manual says to add a backend, in spite of their path.
AVAILABLE_PROVIDERS["difftest"] = f"{__name__}.Seeded"
_SETTINGS = hypothesis.settings(
    backend="difftest",
    max_examples=2,
    database=None,
    deadline=None,
    derandomize=False,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
    verbosity=Verbosity.quiet,
)


def draw(group: Domain, siblings: Domain, seed: str) -> Case | None:
    """Hypothesis always starts with its simplest example, so it is offered a simpler one than any case."""
    drawn: list[Case | None] = []

    def collect(case: Case | None) -> None:  # not decorated, since Hypothesis reads all its source on every run
        drawn.append(case)

    offered = strategies.integers(0, 2**62).flatmap(lambda n: cases_in(group, siblings) if n else strategies.none())
    with _lock, contextlib.suppress(Unsatisfiable):
        _chance.seed(seed)
        hypothesis.seed(seed)(_SETTINGS(hypothesis.given(offered)(collect)))()
    return drawn[-1] if drawn else None
