"""One backend's way through a run: load it, search, shrink what failed, and then time what passed."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from ..backends import BUILT_IN
from ..core import casefile
from ..core.backend import Backend
from ..core.coverage import measured
from ..core.errors import DomainError, NothingToCheck, Stopped, Unavailable, UsageError
from ..core.known import Known
from ..core.record import Result
from ..core.settings import Settings
from ..project.targets import Target
from ..report.reach import untried
from ..report.text import counted
from ..strategies.captured import Captured
from ..strategies.case import Case
from ..strategies.constraints import parse
from ..worker.client import Worker
from . import trials
from .asked import asked_of
from .excuses import Excuses
from .failures import recorded
from .item_budget import place_of
from .sampling import draw
from .search import Search
from .shrink import Finding, Shrinker
from .tally import Tally
from .triage import triage
from .tuning import state_path

Progress = Callable[[Result, str, float], None]
"""Told a backend's result so far, what is being done, and how much of that is done."""

_MOST_SAVED = 20
_QUICK_SECONDS = 30
"""A search that took longer tries no further configurations unasked: with their compiles it would pass a minute."""
_TRIES_PER_ASKED = 8


class Check:
    tally_kind = Tally
    saves_tuning = True
    search: Search

    def __init__(self, target: Target, settings: Settings, stop: threading.Event, progress: Progress) -> None:
        self.worker, self.settings, self.progress = Worker(target, settings, stop), settings, progress
        op = BUILT_IN[target.text].op if target.built_in else settings.op or ""
        self.result = Result(backend=target.label(target.text), op=op, seed=settings.seed or 0)
        self.is_loaded = False
        self.goes_on = False
        """Whether it starts from the autotuner configurations that earlier runs left untried."""
        self.error: Exception | None = None

    def load(self, asked_for: bool) -> None:
        result = self.result
        try:
            backend = self.worker.start()
            self._require_options(backend)
        except (Unavailable, NothingToCheck) as error:
            if asked_for and isinstance(error, NothingToCheck):
                raise
            result.status, result.reason = "unavailable" if asked_for else "skipped", str(error)
            self.error = error
            self.worker.close()
            return
        result.backend = self.worker.target.label(backend.name)
        result.op, result.version = backend.op, backend.declared.version
        result.environment, result.notes = backend.environment, list(backend.warnings)
        result.vary = {name: list(values) for name, values in backend.vary.items()}
        domain = backend.domain(self.settings)
        parse(backend.space, (text for each in self.worker.known for text in each.where))  # a typo shows at once
        self.tally = self.tally_kind(result, self.worker.known)
        self.excuses = Excuses(self.worker.target, backend, self.settings, self.worker.stop)
        self.tally.stands = self.worker.stands = self._stands
        self.tally.asked = asked_of(backend, self.settings)
        # A shard or a pytest item has only some of the cases, and a backend that was not named only does what it can.
        is_part = self.settings.shard is not None or place_of(self.settings, backend)[1] > 1
        for each in self.tally.asked:
            each.required &= not is_part and (asked_for or bool(domain.narrowed([each.constraint])))
        self.search = Search(self.worker, domain, self.tally, lambda done: self.progress(result, "checking", done))
        self.is_loaded = True

    def _require_options(self, backend: Backend) -> None:
        if backend.lacking_options:
            raise NothingToCheck(backend.lacks())

    def verify(self, lanes: int, slots: threading.Semaphore) -> None:
        started, result = time.monotonic(), self.result
        backend = self.worker.backend
        state = state_path(self.settings.out, self.worker.target.text, backend.declared.version, backend.environment)
        if self.goes_on:
            self.tally.tuning.load(state)
            self.worker.tried = self.tally.tuning.earlier
        with contextlib.suppress(Stopped):
            with slots:
                self.search.first_contact()
                self._replay_known()
                self._replay_saved()
            if not result.inapplicable:
                self._explore(lanes, slots)
                self.search.last_word()
                with slots:
                    self._reach_asked()
                self._try_configurations(lanes, slots, time.monotonic() - started)
        with slots:
            self._report_suspects()
        self.tally.conclude(
            self.worker.backend, self.search.domain, self.settings, self.search.cases, self.worker.stop.is_set()
        )
        if self.saves_tuning and not result.failures:
            self.tally.tuning.save(state)
        if self.settings.all_configs and result.status == "passed" and (left := untried(result)):
            result.status, result.reason = "unverified", f"no case passed with {left} of the autotuner's configurations"
        result.coverage = measured(self.tally.lines, self.worker.target.folder)
        result.seconds = time.monotonic() - started
        if self.worker.stop.is_set():
            result.status = "interrupted"
        if not self.settings.time:
            self.worker.close()
        self.progress(result, "checked", 1.0)

    def time(self) -> None:
        """Shapes of a realistic size first, each verified like any other; then the cases that passed, largest first."""
        backend, space, result = self.worker.backend, self.worker.backend.space, self.result
        shrinker = self._shrinker()
        gradients = backend.operator.main_gradient in result.largest_share
        shapes = [shape for shape in space.realistic if gradients or not shape.get("backward")]
        realistic = dict.fromkeys(self.search.domain.nearest(shape) for shape in shapes if backend.device != "cpu")
        cases = [case for case in realistic if case and shrinker.may_compile(case)] if result.status == "passed" else []
        generated = (case for case in self.tally.passed if not (isinstance(case, Captured) or space.is_far(case)))
        cases = list(dict.fromkeys(cases + sorted(generated, key=space.cost, reverse=True)))
        spent, compiling = 0.0, 0.0
        untimed: Counter[str] = Counter()
        self.tally.suspects.clear()
        for case in cases:
            if spent >= self.settings.time_budget:
                result.notes.append(f"timed {len(result.timings)} of {len(cases)} cases; --time-budget allows more")
                break
            self.progress(result, "timing", max(spent / self.settings.time_budget, len(result.timings) / len(cases)))
            started, history = time.monotonic(), tuple(self.worker.history)
            verdict = self.worker.run(case, "time")
            compiling += verdict.compile_seconds
            spent += time.monotonic() - started - verdict.compile_seconds * (compiling < 2 * self.settings.time_budget)
            if verdict.timing:
                result.timings.append(verdict.timing)
            elif verdict.problems:
                self.tally.add(case, verdict, history, result.seconds)
            else:
                untimed[verdict.reason] += 1
        result.notes += [f"{counted(count, 'case')} not timed: {reason}" for reason, count in untimed.items()]
        self.search.ran += cases
        self._report_suspects()
        if result.failures:
            result.status = "failed"

    def _explore(self, lanes: int, slots: threading.Semaphore) -> None:
        self.search.run(self.result.seed, lanes, slots)

    def _try_configurations(self, lanes: int, slots: threading.Semaphore, seconds: float) -> None:
        """Unasked, only where they cost compiles, and the user has set no bound that more of those would break."""
        settings = self.settings
        bounds = settings.cases, settings.budget, settings.max_compiles, settings.autotune, settings.shard
        is_whole = self.saves_tuning and place_of(settings, self.worker.backend)[1] == 1
        if self.tally.suspects or self.result.failures:
            return
        if settings.all_configs:
            trials.all_of_them(self.search, lanes, slots)
        elif self.worker.device_id and is_whole and seconds < _QUICK_SECONDS and all(each is None for each in bounds):
            trials.one_wave(self.search, lanes, slots)

    def _reach_asked(self) -> None:
        """Aims a few more cases at each value that was asked for and has not passed, within the cap on compiles."""
        search, shrinker = self.search, self._shrinker()
        for asked in self.tally.asked:
            within = None if asked.is_met else search.domain.narrowed([asked.constraint])
            for attempt in range(_TRIES_PER_ASKED):
                if not within or asked.is_met or self.tally.suspects or self.result.failures:
                    break
                case = draw(within, within, f"{self.result.seed}/{asked.constraint}/{attempt}")
                if case and shrinker.may_compile(case) and not self.tally.steers_around(case):
                    history = self.worker.history[-casefile.MAX_BEFORE :]
                    search.count(case, self.worker.run(case), history)

    def _shrinker(self) -> Shrinker:
        return Shrinker(self.worker, self.search.domain, self.search.ran, self.tally.without_known)

    def _report_suspects(self) -> None:
        if not self.tally.suspects:
            return
        self.progress(self.result, "shrinking", 1.0)
        shrinker = self._shrinker()
        for finding in triage(self.tally.suspects, shrinker):
            self._report(finding)

    def _report(self, finding: Finding) -> None:
        result, failure = self.result, recorded(finding, self.worker)
        if self._is_fluke(finding):
            result.failed, result.unverified = result.failed - 1, result.unverified + 1
            result.first_failure = result.first_failure if result.failed else None
            kept = f"; try `{failure.replay}`" if failure.replay else ""  # it may be a rare deadlock
            self.tally.explain("unverified", f"{failure.message}, once; it did not happen again{kept}")
            return
        # Timing can meet a bug that the search has reported.
        if not any((each.case, each.kind) == (failure.case, failure.kind) for each in result.failures):
            failure.patterns += self.excuses.near_misses(finding.case, finding.verdict.problems)
            result.failures.append(failure)

    def _is_fluke(self, finding: Finding) -> bool:
        """A busy machine can stall or kill a correct kernel. It cannot make one give a wrong answer."""
        problem = finding.verdict.problems[0]
        external = problem.kind == "hang" or "SIGKILL" in problem.message
        return external and not finding.reproduced and not self.worker.stop.is_set()

    def _replay_known(self) -> None:
        """Runs the saved cases that fit this run. `Excuses` runs any other when its entry is first needed."""
        entries = self.tally.outcomes.items()
        for path in dict.fromkeys(known.case for known, _ in entries if known.case):
            saved = casefile.load(Path(path))
            cases = self._cases_of(saved)
            if self.search.enough() or not all(map(self._may_run, cases)):
                continue
            verdict = self.worker.run_saved(cases, saved.attempts, saved.tuning)
            for known, outcome in entries:
                if known.case == path and verdict.status in ("passed", "failed"):
                    outcome.still_fails = self.excuses.saw(known, cases[-1], verdict)
            self.search.count(cases[-1], verdict, self.worker.history[:-1] or cases[:-1])

    def _stands(self, known: Known) -> bool:
        stands = self.excuses.stands(known)
        for each, outcome in self.tally.outcomes.items():
            outcome.still_fails = self.excuses.still_fails.get(each, outcome.still_fails)
        return stands

    def _replay_saved(self) -> None:
        """Failures that earlier runs saved for this target go first, newest first."""
        found = []
        for path in (self.settings.out / "cases").glob(f"{self.result.op}-*.json"):
            try:
                saved = casefile.load(path)
                saved.cases()  # its operator's definition may have changed since
                found.append((path.stat().st_mtime, saved))
            except (UsageError, DomainError, OSError) as error:
                self.result.notes.append(f"left out a saved case: {error}")
        found.sort(key=lambda pair: -pair[0])
        mine = [saved for _, saved in found if saved.target == self.worker.target.text]
        for saved in mine[:_MOST_SAVED]:
            if not self.search.enough() and all(map(self._may_run, cases := self._cases_of(saved))):
                self._run_and_count(saved, cases)

    def _cases_of(self, saved: casefile.CaseFile) -> list[Case]:
        backend = self.worker.backend
        return [backend.with_options(case) if case.op == backend.op else case for case in saved.cases()]

    def _run_and_count(self, saved: casefile.CaseFile, cases: Sequence[Case]) -> None:
        verdict = self.worker.run_saved(cases, saved.attempts, saved.tuning)
        self.search.count(cases[-1], verdict, self.worker.history[:-1] or cases[:-1])

    def _may_run(self, case: Case) -> bool:
        backend, settings = self.worker.backend, self.settings
        variants = {backend.variant(each, settings) for each in (*self.search.ran, case)}
        affordable = variants == {()} or len(variants) <= backend.max_compiles(settings) // 2
        if case.op != backend.op or not affordable or (backend.space.is_far(case) and not settings.large):
            return False
        domain = self.search.domain
        rare = (field for field in domain.space.field_list if case[field.name] in field.extreme + field.large)
        return domain.allows(case) and all(case[field.name] in domain.pools[field.name] for field in rare)
