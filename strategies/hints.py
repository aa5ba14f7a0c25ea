"""What an operator can tell the engine about its fields. No hint is needed, and none changes a case's verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .case import Case


@dataclass(frozen=True)
class Hints:
    # Planning.
    planned_first: tuple[str, ...] = ()
    """The factors that get their class before the others, while a case can still afford any."""
    compiled: tuple[str, ...] = ()
    """The fields beside the dtype for which nearly any kernel compiles anew."""
    split: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """A switch that pytest gives an item for each side of -> the names of the sides, off first."""
    widths: tuple[str, ...] = ()
    """The numbers of channels, to which a kernel fits its tiles."""
    trial: Mapping[str, Any] = field(default_factory=dict)
    """What further autotuner configurations are tried on: a common dtype and width that compile quickly."""
    reported: tuple[str, ...] = ()
    """The sizes for which a report names the largest that passed."""

    # Shrinking.
    counts: tuple[str, ...] = ()
    """The sizes that shrinking first tries to make plain all at once."""
    follows: Mapping[str, str] = field(default_factory=dict)
    """A field -> another. Where the two are equal, the first is not worth a mention."""
    resized: Mapping[str, Callable[[Case, int], Mapping[str, Any]]] = field(default_factory=dict)
    """A size -> the changes that give it a new value, and keep the rest of a case in proportion."""
    commoner: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """A field whose plain value many kernels refuse -> values to try instead. The last that passes is reported."""

    # Telling failures apart.
    incidental: tuple[str, ...] = ()
    """The fields beside the dtype that can make a bug visible without being its cause."""
    signed: tuple[str, ...] = ()
    """The fields whose values are alike if they have the same sign."""
    leave_out: Callable[[Case, Sequence[str], Mapping[str, Case]], str] = lambda case, needs, cures: ""
    """From a refused case, the fields that it needs and the cases that cure it: a limit that is likely to be meant."""

    # The gate's timing.
    cpu_sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The most of each size that is timed on a CPU, and in Triton's interpreter."""
    named: tuple[str, ...] = ()
    """The fields that the name of a timed shape shows, beside the headline and the direction."""
