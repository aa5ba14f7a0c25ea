"""One backend's way through a benchmark."""

import threading
from dataclasses import replace

from ..backends import BUILT_IN
from ..core.errors import NothingToCheck, Unavailable
from ..core.record import Result, Row
from ..core.settings import Settings
from ..engine.excuses import Excuses
from ..engine.failures import described, recorded
from ..engine.shrink import Finding, Shrinker
from ..engine.tally import LEAST_SHARE_PASSED, Suspect, Tally
from ..engine.triage import triage
from ..project.targets import Target
from ..shapes.select import limits_among
from ..shapes.suites import Shape
from ..worker.client import Worker
from .measure import Measurement
from .rows import row_of

_WHEN_TIMED = "right at first, and wrong while being timed: it reuses an answer or weights, or leaves work unfinished"
_STALE_INPUTS = "its set-up copies the inputs, so its timed calls could not each be given new ones"
_WITH_SET_UP = "its set-up was timed too, since the callable that it returns leaves some of the work to it"
_GENTLER_PROBE = "it was timed after a gentler needle probe, since the usual one meets a known failure"


class BackendRun:
    def __init__(self, target: Target, settings: Settings, where: tuple[str, ...], stop: threading.Event) -> None:
        self.worker, self._where = Worker(target, settings, stop), where
        op = BUILT_IN[target.text].op if target.built_in else settings.op or ""
        self.result = Result(backend=target.label(target.text), op=op, seed=settings.seed or 0)
        self.ready = False
        self._suspects: list[Suspect] = []

    def load(self, asked_for: bool) -> None:
        worker, result = self.worker, self.result
        try:
            backend = worker.start()
            if limits := limits_among(self._where, backend.op):
                worker.settings = replace(worker.settings, where=worker.settings.where + limits)
                backend = worker.start()
        except (Unavailable, NothingToCheck) as error:
            if asked_for and isinstance(error, NothingToCheck):
                raise
            result.status, result.reason = "unavailable" if asked_for else "skipped", str(error)
            return
        result.backend, result.op = worker.target.label(backend.name), backend.op
        result.version, result.environment = backend.declared.version, backend.environment
        result.notes, self.ready = list(backend.warnings), True
        self._excuses = Excuses(worker.target, backend, worker.settings, worker.stop)
        tally = Tally(Result(backend="", op=""), worker.known)
        tally.stands = worker.stands = self._excuses.stands
        self._without_known = tally.without_known

    def row(self, shape: Shape, measured: Measurement) -> Row:
        result, verdict = self.result, measured.verdict
        row = row_of(shape, measured, result.environment["device"])
        result.compile_seconds += verdict.compile_seconds
        if row.status == "passed":
            dtype = shape.case.dtype
            result.roundings[dtype] = sorted({*result.roundings.get(dtype, ()), *verdict.roundings})
            for name, share in verdict.shares.items():
                result.largest_share[name] = max(share, result.largest_share.get(name, 0.0))
            if measured.cost and not measured.cost.fresh_inputs and _STALE_INPUTS not in result.notes:
                result.notes.append(_STALE_INPUTS)
            if measured.cost and measured.cost.with_set_up and _WITH_SET_UP not in result.notes:
                result.notes.append(_WITH_SET_UP)
            if measured.avoided and (note := f"{_GENTLER_PROBE}: {measured.avoided}") not in result.notes:
                result.notes.append(note)
        elif row.status == "failed":
            self._failed(row, measured)
        return row

    def add(self, row: Row) -> None:
        result = self.result
        result.rows.append(row)
        result.cases += 1
        counter = "known" if row.status == "failed" and not row.failure else row.status.replace("too_large", "declined")
        setattr(result, counter, getattr(result, counter) + 1)
        if row.failure and not result.failures:
            result.status, result.failures = "failed", [row.failure]

    def shrink(self) -> None:
        """The failing rows keep their full-size cases. The report shows the smallest case of each bug."""
        if self._suspects:
            ran = [suspect.case for suspect in self._suspects]
            findings = triage(self._suspects, Shrinker(self.worker, self.worker.domain, ran[:1], self._without_known))
            self.result.failures = [recorded(finding, self.worker) for finding in findings] or self.result.failures

    def conclude(self, asked_for: bool) -> None:
        result = self.result
        if result.passed:
            result.grade = self.worker.backend.operator.grade(any(result.roundings.values()))
        if result.failures:
            result.status = "failed"
        elif result.unverified:
            result.reason = f"{result.unverified} shapes could not be judged"
        elif result.passed and (result.passed >= LEAST_SHARE_PASSED * result.cases or not asked_for):
            result.status = "passed"
        else:
            first = next((f": {row.reason}" for row in result.rows if row.reason), "")
            result.status = "unverified" if asked_for else "skipped"
            result.reason = f"only {result.passed} of {result.cases} shapes were verified{first}"

    def _failed(self, row: Row, measured: Measurement) -> None:
        new = self._without_known(measured.case, measured.verdict)
        if not new.problems:
            matching = (
                each for each in self.worker.known if each.explains(measured.case, measured.verdict.problems[0])
            )
            known = next(filter(self._excuses.stands, matching))
            row.reason = f"a known failure: {known.reason}"
        elif measured.timed_calls_failed:  # one call does not show it, so there is no case to save
            row.failure = described(Finding(measured.case, new, reproduced=True), self.worker.backend.space)
            row.failure.patterns.insert(0, _WHEN_TIMED)
        else:
            # Apart from the shrunk cases, which every later check runs first.
            row.failure = recorded(Finding(measured.case, new, reproduced=True), self.worker, "bench/cases")
            row.failure.patterns += self._excuses.near_misses(measured.case, new.problems)
            self._suspects.append(Suspect(measured.case, new, ()))
