"""Known failures: conditions on a case and on how it fails. The search goes on around them."""

import re
from dataclasses import dataclass

from ..operators import operator_of, space_of
from ..strategies.case import Case
from ..strategies.constraints import matches, parse
from ..strategies.domain import Domain
from ..strategies.varied import varied_in
from .declare import among
from .errors import UsageError
from .verdict import KINDS, SCRATCH, Problem

OUT_OF_BOUNDS = "out_of_bounds"
"""A kind of entry, not of failure: whether such an access faults or gives wrong values depends on what lies there."""

_FATAL = ("crash", "hang", "exit", OUT_OF_BOUNDS)
_WORST_IS_NOT_FINITE = re.compile(r"\] = -?(nan|inf), expected")


@dataclass(frozen=True)
class Known:
    backend: str
    reason: str
    where: tuple[str, ...]
    kind: str = "mismatch"
    outputs: tuple[str, ...] = ()
    nonfinite: bool | tuple[str, ...] = False
    """The tensors whose wrong elements are all NaN or infinite. True is every tensor."""
    finite: tuple[str, ...] = ()
    """The tensors in which no wrong element is."""
    message: str = ""
    stale: tuple[str, ...] = ()
    versions: str = ""
    device: str = ""
    link: str = ""
    case: str = ""

    def check(self) -> None:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet  # not at the top: a worker may have only torch

        among("kind of failure", (self.kind,), (*KINDS, OUT_OF_BOUNDS))
        among("device", (self.device or "cpu",), ("cpu", "cuda", "nvidia", "rocm"))
        try:
            SpecifierSet(self.versions)
        except InvalidSpecifier:
            raise UsageError(f"versions must be a range such as '>=1.2,<2', not {self.versions!r}.") from None

    def concerns(self, backend: str, version: str | None, device: str, rocm: bool = False) -> bool:
        from packaging.specifiers import SpecifierSet
        from packaging.version import InvalidVersion, Version

        kinds = ("cpu",) if device == "cpu" else ("cuda", "rocm" if rocm else "nvidia")
        if backend != self.backend or self.device not in ("", *kinds):
            return False
        try:
            return not self.versions or Version(version or "").base_version in SpecifierSet(self.versions)
        except InvalidVersion:
            return False

    def spoils(self, earlier: Case, case: Case) -> bool:
        """Whether `earlier` may have left state that `case` would trip over, so that `case` needs a fresh process."""
        alike = all(earlier[name] == case[name] for name in (*space_of(case.op).headline, "backward"))
        return (
            alike and bool(self.stale) and (earlier.calls == "paired" or any(earlier[n] != case[n] for n in self.stale))
        )

    def is_fatal_for(self, case: Case) -> bool:
        """Whether the case may take the process down. Stale strides can send a kernel anywhere in memory."""
        return (self.kind in _FATAL or self._writes_anywhere or bool(self.stale)) and self.covers(case)

    def covers(self, case: Case) -> bool:
        space = varied_in(space_of(case.op), case)
        return matches(space, parse(space, self.where), case)

    def is_of_gradients(self, op: str) -> bool:
        return bool(self.outputs) and set(self.outputs).isdisjoint(operator_of(op).results)

    @property
    def may_cross_a_fence(self) -> bool:
        """An overrun of scratch is taken to stay within the slack that alignment leaves."""
        return self.kind == "stray_write" and self.outputs != (SCRATCH,)

    @property
    def _writes_anywhere(self) -> bool:
        return self.kind == "stray_write" and not self.outputs

    def leaves_nothing_of(self, domain: Domain) -> bool:
        """Whether every case of the domain is either not run, or spoilt in every result."""
        total = self.kind in ("mismatch", *_FATAL) and not (
            self.outputs or self.nonfinite is True or self.message or self.stale
        )
        return total and self.encloses(domain)

    def encloses(self, domain: Domain) -> bool:
        return not any(domain.narrowed([limit.negated()]) for limit in parse(domain.space, self.where))

    def explains(self, case: Case, problem: Problem) -> bool:
        if self.kind == OUT_OF_BOUNDS and problem.kind == "crash":
            return self.covers(case)
        as_mismatch = self.kind == OUT_OF_BOUNDS or (self.kind == "nan_padding" and case.poison == "nan")
        return (
            (problem.kind == self.kind or (as_mismatch and problem.kind == "mismatch") or self._writes_anywhere)
            and (not self.outputs or problem.tensor in self.outputs)
            and (problem.nonfinite or not (self.nonfinite is True or problem.tensor in (self.nonfinite or ())))
            and not (problem.tensor in self.finite and _WORST_IS_NOT_FINITE.search(problem.message))
            and self.message in problem.message
            and self.covers(case)
        )
