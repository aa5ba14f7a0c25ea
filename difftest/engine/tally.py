"""Counts verdicts as they come, and says at the end what a run did and did not show."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ..core.backend import Backend
from ..core.declare import GUARDS
from ..core.known import Known
from ..core.lines import Lines, joined
from ..core.record import KnownOutcome, Result
from ..core.settings import Settings
from ..core.verdict import Problem, Verdict
from ..operators import operator_of, space_of
from ..report import reach
from ..report.pairs import unreached
from ..strategies.case import Case
from ..strategies.common import FP8
from ..strategies.constraints import equals, matches, parse
from ..strategies.domain import Domain
from ..strategies.space import Shape
from .asked import Asked
from .pairs import Coverage
from .tuning import Tuning

LEAST_SHARE_PASSED = 0.1
_LEAST_PASSED = 10
_MOST_UNMET = 4


@dataclass(frozen=True)
class Suspect:
    """A failing case, before it is shrunk."""

    case: Case
    verdict: Verdict
    history: tuple[Case, ...]
    """What its process had run before it."""


class Tally:
    def __init__(self, result: Result, known: Sequence[Known]) -> None:
        self.result = result
        self.stands: Callable[[Known], bool] = lambda _: True
        """Whether an entry may still excuse anything; see `Excuses`."""
        self.asked: list[Asked] = []
        self.suspects: list[Suspect] = []
        self.passed: list[Case] = []
        self.lines: Lines = {}
        """Those that the cases in `passed` reached."""
        self.out_of_memory: set[Case] = set()
        """Copied batches that found no memory beside other workers."""
        self.varied = 0
        self.tuning = Tuning()
        self._pace = math.inf
        self._unguarded: dict[str, Counter[str]] = {}
        self._lock = threading.Lock()
        self.outcomes = {
            each: KnownOutcome(reason=each.reason, where=list(each.where), link=each.link, case_file=each.case)
            for each in known
        }
        result.known_failures = list(self.outcomes.values())

    @property
    def pace(self) -> float:
        """The fewest seconds that the kernel has taken for a unit of a case's cost; 0 if it has not been timed."""
        return self._pace if self._pace < math.inf else 0.0

    def without_known(self, case: Case, verdict: Verdict) -> Verdict:
        """A case in a known region can still fail in a new way."""
        case = verdict.case or case
        return replace(verdict, problems=[each for each in verdict.problems if not any(self._excusing(case, each))])

    def _excusing(self, case: Case, problem: Problem) -> Iterator[KnownOutcome]:
        for each, outcome in self.outcomes.items():
            if each.explains(case, problem) and self.stands(each):
                yield outcome

    def steers_around(self, case: Case, costly: Collection[Known] = ()) -> bool:
        """A known crash or hang would cost a restart and show nothing, so such a case is counted and not run."""
        for each, outcome in self.outcomes.items():
            if (each in costly and each.covers(case)) or self._would_be_fatal(each, case):
                with self._lock:
                    outcome.avoided += 1
                    self._note_asked(case, "known")
                return True
        return False

    def _would_be_fatal(self, known: Known, case: Case) -> bool:
        """A saved case past 2^31 may find no memory. Its entry could then excuse nothing, so only a pass counts."""
        outcome = self.outcomes[known]
        if outcome.still_fails is None and space_of(case.op).is_far(case) and known.is_fatal_for(case):
            return self.stands(known) or outcome.still_fails is None
        return bool(outcome.still_fails) and known.is_fatal_for(case) and self.stands(known)

    def add(self, case: Case, verdict: Verdict, history: Sequence[Case], seconds: float) -> None:
        started, result = time.monotonic(), self.result
        sent, case = case, verdict.case or case
        excusing = {id(each): each for problem in verdict.problems for each in self._excusing(case, problem)}
        if verdict.problems and self.outcomes:  # a saved case may have been compiled, which no budget should pay for
            verdict.compile_seconds += time.monotonic() - started
        new = self.without_known(case, verdict)
        with self._lock:
            result.cases += 1
            result.compile_seconds += verdict.compile_seconds
            for guard, reason in verdict.unguarded.items():
                self._unguarded.setdefault(guard, Counter())[reason] += 1
            for outcome in excusing.values():
                outcome.cases += 1
            counter = "known" if verdict.problems and not new.problems else verdict.status
            setattr(result, counter, getattr(result, counter) + 1)
            partly_right = counter == "known" and verdict.shares.get(operator_of(case.op).main_result, 2) <= 1
            self._note_asked(sent, "passed" if partly_right else counter)
            if new.problems:
                self.suspects.append(Suspect(case, new, tuple(history)))
                result.first_failure = result.first_failure or (result.cases, seconds)
            elif verdict.status == "passed":
                self.passed.append(case)
                self.lines = joined([self.lines, verdict.lines])
                self.varied += verdict.varies
                self._note_reach(case, verdict)
                result.roundings[case.dtype] = sorted({*result.roundings.get(case.dtype, ()), *verdict.roundings})
                for name, share in verdict.shares.items():
                    result.largest_share[name] = max(share, result.largest_share.get(name, 0.0))
            elif verdict.reason:
                self.explain(verdict.status, verdict.reason)

    def _note_reach(self, case: Case, verdict: Verdict) -> None:
        space, largest = space_of(case.op), self.result.largest
        for name in filter(case.__contains__, space.hints.reported):
            largest[name] = max(largest.get(name, 0), max(case[name]) if name in space.lengths else case[name])
        if verdict.seconds and (cost := space.cost(case)):
            self._pace = min(self._pace, verdict.seconds / cost)
        if verdict.offers:
            self.tuning.add(case, verdict, space.is_far(case))

    def _note_asked(self, case: Case, ending: str) -> None:
        for each in self.asked:
            if matches(space_of(case.op), [each.constraint], case):
                each.seen[ending] += 1

    def explain(self, status: str, reason: str) -> None:
        key = f"{status}: {reason}"
        key = key if key in self.result.reasons or len(self.result.reasons) < 20 else f"{status}: other reasons"
        self.result.reasons[key] = self.result.reasons.get(key, 0) + 1

    def conclude(
        self, backend: Backend, domain: Domain, settings: Settings, wanted: int | None, hurry: bool = False
    ) -> None:
        """In a `hurry`, pairs go uncounted: finding those that a short run missed takes seconds."""
        result, domain_is_backward = self.result, False not in domain.pools["backward"]
        whole = backend.domain(settings)
        result.known_failures = [
            outcome
            for each, outcome in self.outcomes.items()
            if outcome.cases or outcome.avoided or whole.narrowed(parse(whole.space, each.where))
        ]
        if backend.operator.main_gradient not in result.largest_share:
            domain = domain.narrowed([equals("backward", False)]) or domain
        coverage = Coverage(domain)
        for case in self.passed:
            coverage.add(case)
        result.pairs, result.classes = (0, 0) if hurry else coverage.pairs(), coverage.by_factor()
        result.configurations = self.tuning.summary()
        labels = [shape.label for shape in _far_shapes(backend, domain)] or ["any tensor"]
        result.far = dict.fromkeys(labels, False) | result.far
        result.not_checked += self._gaps(backend, domain, settings)
        if result.passed:
            result.grade = backend.operator.grade(any(result.roundings.values()))
        if self.varied:
            result.notes.append(f"not deterministic: {self.varied} repeated calls differed, within tolerance")
        verified, tried = self._verified()
        least = max(min(_LEAST_PASSED, (wanted or 2 * _LEAST_PASSED) / 2), LEAST_SHARE_PASSED * tried)
        if result.failures:
            result.status = "failed"
        elif result.inapplicable:
            return
        elif result.unverified:
            result.reason = f"{result.unverified} cases could not be judged"
        elif verified < least:
            advice = "; declare its constraints with --where" if result.declined else ""
            result.reason = f"only {verified} of {result.cases} cases were verified{advice}"
        elif domain_is_backward and backend.operator.main_gradient not in result.largest_share:
            result.reason = "no gradient was checked"
        elif unmet := [each for each in self.asked if not each.is_met]:
            result.reason = "; ".join(_why_unmet(each, domain) for each in unmet[:_MOST_UNMET])
        else:
            result.status = "passed"

    def _verified(self) -> tuple[int, int]:
        """How many cases count towards a pass, and of how many."""
        return self.result.passed, self.result.cases

    def _gaps(self, backend: Backend, domain: Domain, settings: Settings) -> Iterator[str]:
        space, pools, result = domain.space, domain.pools, self.result
        checked = result.largest_share
        said = [gap.split()[0] for gap in result.not_checked]
        operator, constraints = backend.operator, backend.declared.where + settings.where
        backward = operator.main_gradient in checked
        if checked and operator.main_gradient and not backward and "gradients" not in said:
            yield "gradients"
        for name in operator.results if checked else ():
            if name not in checked:
                yield f"{name} (not returned)" if name in operator.flags else name
        for name, gradient in operator.gradients.items() if backward else ():
            if (
                name in (*operator.positional, *backend.keywords)
                and name not in operator.outputs
                and gradient not in checked
            ):
                undeclared = name in operator.optional_gradients and name not in backend.declared.grads
                yield f"the gradient of {name}" + (" (not declared)" if undeclared else "")
        for limit in parse(space, space.unless_named.values()):
            if limit in domain.limits and not any(limit.left.name in text for text in constraints):
                yield f"{limit.negated()} (no constraint names {limit.left.name})"
        options = dict.fromkeys(f.option for f in space.field_list if f.option and pools[f.name] == (f.plain,))
        if unnamed := [name for name in options if name not in (*backend.keywords, *operator.result_keywords)]:
            yield f"{', '.join(unnamed)} (not in the signature)"
        if defaulted := backend.defaulted:
            yield f"the parameter{'s' if defaulted[1:] else ''} {', '.join(defaulted)} (never passed; see --vary)"
        if FP8 in pools["dtype"] and (
            unscaled := [name for name in operator.switched_keywords if name not in (*backend.keywords, *unnamed)]
        ):
            yield f"{', '.join(unscaled)} (not in the signature)"
        if constraints:
            yield f"cases outside {'; '.join(constraints)}"
        if absent := [name for name in space.fields["dtype"].listed if name not in pools["dtype"] and name not in said]:
            yield ", ".join(absent)
        yield from reach.gaps(result)
        for each in space.field_list:
            if each.widens is not None and True not in pools[each.name] and all(True in pools[n] for n in each.widens):
                yield f"{each.help} (--where {each.name}=true)"
        limited = {name for limit in parse(space, constraints) for name in limit.reads}
        for each in (each for each in space.field_list if each.turned_on_by and not each.absent(backend.keywords)):
            if limited.isdisjoint(parse(space, [each.turned_on_by])[0].reads):
                yield f"{each.help} (--where {each.turned_on_by})"
        for name in backend.skipped_guards(settings):
            yield f"that {GUARDS[name]} (guard `{name}` skipped)"
        for name, reasons in self._unguarded.items():
            yield f"that {GUARDS[name]} (guard `{name}`, in {reasons.total()} cases: {reasons.most_common(1)[0][0]})"
        if result.configurations and not settings.all_configs:
            yield "each autotuner configuration at other widths than it was drawn with (--all-configs)"
        yield from unreached(result)


def _far_shapes(backend: Backend, domain: Domain) -> Iterator[Shape]:
    """Less those of a tensor that this kernel is never given, or that cannot lie so far apart."""
    fields = domain.space.fields
    for shape in domain.space.far:
        needed = [(fields.get(name), shape.values[name]) for name in shape.needs]
        possible = all(each and each.legal(x) and each.option in (None, *backend.keywords) for each, x in needed)
        if possible and (True in domain.pools["backward"] or not shape.values.get("backward")):
            yield shape


def _why_unmet(asked: Asked, domain: Domain) -> str:
    if set(asked.seen) == {"declined"}:
        why = f"all {asked.seen.total()} of its cases were declined"
    elif asked.seen:
        why = f"none of its {asked.seen.total()} cases passed"
    elif domain.narrowed([asked.constraint]):
        why = "no case of it was run (see --max-compiles)"
    else:
        why = "this kernel cannot be checked for it here"
    return f"{asked.constraint} was {'asked for' if asked.required else 'declared'}, but {why}"
