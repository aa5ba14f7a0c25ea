"""Tells a lane which variants to leave alone, since they probably do not compile."""

from collections import defaultdict
from dataclasses import dataclass, field

from ..core.known import Known
from ..core.verdict import Verdict
from ..strategies.case import Case
from .tally import Tally

_EXCEPTIONS = 2
_COSTLY_SECONDS = 1.0


@dataclass
class _Passes:
    """A variant's forward or backward cases."""

    exceptions: int = 0
    returned: bool = False
    causes: set[Known] = field(default_factory=set)
    unexplained: bool = False

    @property
    def is_broken(self) -> bool:
        return self.exceptions >= _EXCEPTIONS and not self.returned

    @property
    def is_hopeless(self) -> bool:
        return self.is_broken and self.unexplained


class Broken:
    """An excused exception counts only if it cost a compile, and spares only the cases of its known failure."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._met: dict[tuple[int, bool], _Passes] = defaultdict(_Passes)

    def add(self, variant: int, case: Case, verdict: Verdict) -> None:
        own, tally = self._met[variant, case.backward], self._tally
        if not any(problem.kind == "exception" for problem in verdict.problems):
            own.returned = True
        elif (new := tally.without_known(case, verdict).problems) or verdict.compile_seconds >= _COSTLY_SECONDS:
            known = {each for each in tally.outcomes if each.explains(case, verdict.problems[0])}
            own.exceptions += 1
            own.causes |= known
            own.unexplained |= bool(new) or not known

    def rules_out(self, variant: int, case: Case) -> bool:
        return self._met[variant, case.backward].is_hopeless

    def rules_out_all(self) -> bool:
        return all(each.is_hopeless for each in self._met.values())

    def causes(self, variant: int, case: Case) -> set[Known]:
        own = self._met[variant, case.backward]
        return own.causes if own.is_broken else set()
