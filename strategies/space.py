"""The vocabulary in which an operator describes its cases: fields, classes of values, and rules."""

import difflib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .case import Case
from .hints import Hints


class DomainError(ValueError):
    """A limit or a case that makes no sense for its operator."""


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """A sentence for a name that is not among `choices`."""
    choices = list(choices)
    close = difflib.get_close_matches(str(name), choices, n=1, cutoff=0.7)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}."
    return f"unknown {what} {str(name)[:80]!r}; {hint}"


def spell(value: Any) -> str:
    """A field's value as it is written in a limit."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(spell, value))}]" if len(value) <= 12 else f"{spell(value[:8])[:-1]}, ...]"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Field:
    name: str
    help: str
    values: tuple[Any, ...]
    """The default domain. The first is the plainest: what shrinking aims for, and what an absent field means."""
    extreme: tuple[Any, ...] = ()
    large: tuple[Any, ...] = ()
    opt_in: tuple[Any, ...] = ()
    """Legal, but generated only where a limit names them."""
    span: tuple[float, float] | None = None
    """For a number, everything legal, ends included. Whole numbers only, if these are."""
    any_number: bool = False
    """Whether a case may hold any number, as a model's own call may, though only the `values` are drawn."""
    steps: tuple[int, ...] = ()
    """For a size, the values that shrinking tries, rising. Smaller is then plainer."""
    option: str | None = None
    """The keyword that a kernel must name for this field to vary."""
    fixable: bool = False
    """Whether a limit can fix the field for a kernel that does not name `option`."""
    per_sequence: bool = False
    often: int | None = None
    """A length that is drawn far more often than any other."""
    widens: tuple[str, ...] | None = None
    """For a switch that widens the contract, and that reports name while it is off: the switches that it acts under."""
    far: tuple[Any, ...] = ()
    """The values that take gigabytes, to reach offsets past 2^31."""
    own: bool = False
    """Whether it is an option of one kernel, and no part of the operator."""
    needs: tuple[str, ...] | None = None
    """For a feature that few kernels have, its keywords. A kernel that does not name them all never meets the field."""
    turned_on_by: str = ""
    """The limit that such a feature takes as well. A report suggests it to a kernel that has the keywords."""

    @property
    def plain(self) -> Any:
        return self.values[0]

    @cached_property
    def listed(self) -> tuple[Any, ...]:
        return self.values + self.opt_in + self.extreme + self.large

    @cached_property
    def by_spelling(self) -> dict[str, Any]:
        """Each listed value, by the word for it in a limit."""
        digits = {"0": False, "1": True} if isinstance(self.plain, bool) else {}
        return {spell(value).lower(): value for value in self.listed} | digits

    @property
    def whole(self) -> bool:
        return self.span is not None and isinstance(self.span[0], int)

    def absent(self, keywords: Container[str]) -> str:
        """A keyword that a kernel must name for this field to vary, and that is not among these. Empty if none."""
        return next((word for word in self.needs or [self.option] if word and word not in keywords), "")

    def legal(self, value: Any) -> bool:
        if self.any_number and type(value) in (int, float):
            return math.isfinite(value)
        if self.span and type(value) in ((int,) if self.whole else (int, float)):
            return math.isfinite(value) and self.span[0] <= value <= self.span[1]
        return any(type(value) is type(choice) and value == choice for choice in self.listed)

    def choices(self) -> str:
        words = [spell(value) for value in self.listed if not self.span or isinstance(value, str)]
        return ", ".join(words + ([f"{spell(self.span[0])} to {spell(self.span[1])}"] if self.span else []))

    def rank(self, value: Any) -> int:
        """Lower is plainer."""
        if isinstance(value, tuple):
            return sum(map(self.rank, value))
        if self.steps:
            return 0 if value == self.plain else 1 + abs(value)
        return self.listed.index(value) if value in self.listed else len(self.listed)


@dataclass(frozen=True)
class Derived:
    """A number worked out from fields, which limits can name."""

    help: str
    reads: tuple[str, ...]
    compute: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Shape:
    """A kind of case that the default domain lacks. A kernel gets the nearest that it takes."""

    values: Mapping[str, Any]
    """The weightiest first. Fields that the operator lacks are passed over."""
    free: tuple[str, ...] = ()
    """The fields to draw. The rest are plain."""
    cut: tuple[tuple[str, ...], ...] = ()
    """While it costs too much, the first of these groups of sizes is halved; and once that is all ones, the next."""
    dearer: float = 1
    """How much more than others it may cost."""
    needs: tuple[str, ...] = ()
    """The fields for which nearly is not enough."""
    fill: float = 0
    """If not 0, its batch is copied until its largest tensor has this share of 2^31 elements."""
    filled: Callable[[Case], int] | None = None
    """The elements of another tensor to measure that by."""
    copied: str = "batch_copies"
    """The field that `fill` raises."""
    variants: int = 1
    """How many of a plan's variants get it, if they compile other lines."""
    label: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Space:
    """All the cases of one operator."""

    op: str
    field_list: tuple[Field, ...]
    """In the order in which they are drawn."""
    work: Callable[[Mapping[str, Any]], float]
    """What one case costs to judge, if all its sequences were alike. Never falls as a size grows."""
    sizes: tuple[str, ...]
    """The fields that `work` reads."""
    derived: Mapping[str, Derived] = field(default_factory=dict)
    rules: tuple[str, ...] = ()
    """Limits that every legal case meets."""
    classes: Mapping[str, Mapping[str, tuple[float, str]]] = field(default_factory=dict)
    """Factor -> class -> (weight, limits joined by " and "). Other fields with few values get a class for each."""
    combinations: tuple[tuple[str, ...], ...] = ()
    """Factors whose classes a plan crosses in full. It crosses all others in pairs."""
    ragged: Callable[[Mapping[str, Any]], bool] = lambda case: False
    """Whether the sequences of this case may differ in length."""
    unless_named: Mapping[str, str] = field(default_factory=dict)
    """Field -> a limit that holds until another limit names that field."""
    usual: tuple[str, ...] = ()
    """Limits that generated cases meet, except under --extreme or where other limits leave no such case."""
    opens: Mapping[str, str] = field(default_factory=dict)
    """A limit -> the field whose `opt_in` values it brings in."""
    implied: Callable[[Mapping[str, Any], Mapping[str, Any]], Mapping[str, Any]] = lambda given, filled: {}
    """What absent fields mean, where that is neither their plain value nor that of a field that they follow."""
    elements: Callable[[Case], int] = lambda case: 0
    """In a case's largest tensor, at most."""
    together: tuple[tuple[str, ...], ...] = ()
    """Fields that shrinking also moves as one."""
    headline: tuple[str, ...] = ()
    """Fields that a description always shows. It shows the others where they are not plain."""
    probe: Mapping[str, Any] = field(default_factory=dict)
    """A small, unremarkable shape."""
    realistic: tuple[Mapping[str, Any], ...] = ()
    """Shapes that fill a GPU, for timing."""
    models: tuple[Shape, ...] = ()
    """Real models' shapes. Each check ends with them."""
    far: tuple[Shape, ...] = ()
    """Shapes with offsets past 2^31."""
    needles: Mapping[str, Any] = field(default_factory=dict)
    """Values under which one wrong key shows at any size, or one token lost from a state."""
    gentler: Mapping[str, Any] = field(default_factory=dict)
    """Values that keep the needles, and avoid the faults that needles alone bring on."""
    hints: Hints = field(default_factory=Hints)

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {f.name: f for f in self.field_list}

    def named(self, word: str) -> str:
        """The field that a word of a limit stands for, since limits ignore case; or else the word."""
        return word if word in self.fields else next((name for name in self.fields if name.lower() == word), word)

    @cached_property
    def lengths(self) -> tuple[str, ...]:
        """The fields that hold one value for each sequence."""
        return tuple(f.name for f in self.field_list if f.per_sequence)

    @property
    def count(self) -> str:
        """The field that counts a case's sequences, if it has any."""
        return "batch" if "batch" in self.fields else ""

    @cached_property
    def layouts(self) -> tuple[str, ...]:
        return tuple(f.name for f in self.field_list if f.name.startswith("layout_") and not f.own)

    @cached_property
    def options(self) -> tuple[str, ...]:
        """The fields that are the kernel's own."""
        return tuple(f.name for f in self.field_list if f.own)

    def dormant(self, keywords: Iterable[str], named: Container[str] = ()) -> set[str]:
        """The fields whose features neither these keywords nor the `named` fields ask for."""
        features = [each for each in self.field_list if each.needs is not None]
        asked = {*keywords, *(word for each in features if each.name in named for word in each.needs or ())}
        return {each.name for each in features if not asked.issuperset(each.needs or ())}

    def sequences(self, case: Case) -> list[Mapping[str, Any]]:
        """The case as each of its distinct sequences sees it, with plain numbers for lengths."""
        if not self.lengths:
            return [case]
        distinct = dict.fromkeys(zip(*(case[name] for name in self.lengths), strict=True))
        return [case.replace(**dict(zip(self.lengths, lengths, strict=True))) for lengths in distinct]

    def copies(self, case: Case) -> int:
        """How many times over the kernel is given the case's tokens."""
        return math.prod(int(case.get(name, 1)) for name in self._copying)

    def joins(self, case: Case) -> bool:
        """Whether its copies make one long sequence."""
        return "sequence_copies" in self._copying and case["sequence_copies"] > 1

    def as_limited(self, case: Case, counts: Iterable[int]) -> Iterator[Case]:
        """What limits see of a copied case: the call made of each count of copies; and any copies, as a batch's."""
        one = self.near(case)
        for count in counts:
            grown = {"seqlen": (one.seqlen[0] * count,)} if self.joins(case) else {"batch": one.batch * count}
            yield one.replace(**grown)
        yield one.replace(batch_copies=self.copies(case))

    @cached_property
    def _copying(self) -> list[str]:
        return [
            name for name in ("batch_copies", "sequence_copies") if name in self.fields and name not in self.options
        ]

    @cached_property
    def _far_fields(self) -> tuple[Field, ...]:
        return tuple(f for f in self.field_list if f.far)

    def near(self, case: Case) -> Case:
        """The same call, less whatever takes it past 2^31."""
        changes = {f.name: f.plain for f in self._far_fields if case[f.name] in f.far}
        changes |= dict.fromkeys(self._copying, 1) if self.copies(case) > 1 else {}
        return case.replace(**changes) if changes else case

    def is_far(self, case: Case) -> bool:
        """Whether it may take gigabytes."""
        return self.near(case) is not case

    def cost(self, case: Case) -> float:
        alike = [self.work(sequence) for sequence in self.sequences(case)]
        return sum(alike) / len(alike)

    def describe(self, case: Case, hidden: Container[str] = ()) -> str:
        words = []
        for name in (*self.headline, *(name for name in self.fields if name not in self.headline)):
            value, implied = case[name], case.get(self.hints.follows.get(name, ""), self.fields[name].plain)
            if name == "dtype":
                words.append(value)
            elif name in self.headline or (value != implied and name not in hidden):
                words.append(name if value is True else f"{name} {spell(value)}")
        return ", ".join(words)
