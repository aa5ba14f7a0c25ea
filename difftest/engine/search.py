"""Runs planned cases on one backend until the budget is spent."""

import contextlib
import math
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ..core import casefile
from ..core.casefile import MAX_BEFORE
from ..core.known import Known
from ..core.settings import Settings
from ..core.shards import parse as parse_shard
from ..core.verdict import Verdict
from ..strategies.case import Case
from ..strategies.constraints import Constraint, equals
from ..strategies.domain import Domain
from ..worker.client import Worker
from .guide import Aim, Guide
from .item_budget import place_of
from .lane import Lane
from .large_cases import Large, compiled_for, planned, run_large, shapes_for
from .plan import Plan, opening
from .rounds import Rounds, Unclaimed
from .scouts import Abandoned, Scouts
from .spares import Spares
from .tally import Tally

DEFAULT_CASES = {"cpu": 400, "cuda": 1500}
DEFAULT_BUDGET = 45.0

_ENOUGH = {"hang": 2, "crash": 8, "exit": 8, "any": 40}
"""New failures after which more would add nothing but time."""
_OPENING_CASES, _CASES_PER_OPENING = 12, 25
_INTERPRETER_SLOWDOWN = 8
_SLOW_COMPILE_SECONDS = 10
_EXTRA_LANE_BUDGET = 0.5
_CROWD = 6
"""So many lanes keep a GPU busy, so by default each of them gets an extra lane's budget."""
_FEW_CASES, _SHORT_BUDGET = 350, 2
"""By default on a GPU, every lane goes on to so many whole budgets while its backend has fewer cases."""
_LARGE_BUDGET = {"cpu": 1 / 8, "cuda": 1 / 3}
"""The share of the budget that large cases get on top, if the small ones leave them less."""


class Search:
    def __init__(self, worker: Worker, domain: Domain, tally: Tally, progress: Callable[[float], None]) -> None:
        self.worker, self.domain, self.tally, self.progress = worker, domain, tally, progress
        self.backend, self.settings = worker.backend, worker.settings
        self._place = place_of(self.settings, self.backend)
        self.cases, self.budget = allowance(self.settings, self.backend.device, self._place[1])
        self._is_gpu_default = self.backend.device != "cpu" and not (self.settings.cases or self.settings.budget)
        self.aim: Aim = lambda _: frozenset()
        self.ran: list[Case] = []
        self._given: list[Case] = []
        """Those of `ran` that count against `cases`. Saved ones come on top, and so never shorten the plan."""
        self._started = time.monotonic()
        number, self._shards = parse_shard(self.settings.shard)
        # Each backend starts at a shard of its own, or the first shard would get the most of every one.
        self._shard = (number + zlib.crc32(self.backend.name.encode(errors="replace"))) % self._shards
        self._shapes = shapes_for(self.backend, self.settings, self.cases, self._place)
        self._interpreted = False
        self._uncounted = 0
        """How many of `ran` are another shard's to count."""
        self._gradients: dict[bool, Verdict] = {}
        """A verdict that had gradients, and one that could have none."""

    def first_contact(self) -> None:
        """The plainest calls show whether the kernel has a backward pass, and whether Triton is interpreting it."""
        result = self.tally.result
        specializes = any(self.backend.compile_settings(self.settings))
        if specializes and (self.backend.device != "cpu" or self.backend.max_compiles(self.settings) < 2):
            return  # a compile is too dear to spend on this
        within, small = self.domain, replace(self.domain, work=self.domain.work / _INTERPRETER_SLOWDOWN)
        if specializes and self._place[1] > 1:  # or every item would compile the plainest variant
            within = Plan(self.backend, small, self.settings, self.settings.seed or 0, [], self._place).variants[0]
        forward, backward = self._plainest(within, backward=False), self._plainest(within, backward=True)
        self._given = list(self.ran)
        if any(verdict and verdict.interpreted for verdict in (forward, backward)):
            self.domain, self._interpreted = small, True
            result.not_checked.append("compiled code (Triton's interpreter shows no race or misalignment)")
            if "bfloat16" in self.domain.pools["dtype"]:
                self._rule_out(equals("dtype", "bfloat16"), "bfloat16 (Triton's interpreter computes wrongly in it)")
        # To decline one backward pass is not to lack them all, so that is left to the search.
        if backward and backward.differentiable is False and not result.inapplicable:
            self._rule_out_gradients(backward)

    def count(self, case: Case, verdict: Verdict, history: Sequence[Case]) -> None:
        """`history` is what the case's process had run before it."""
        if verdict.differentiable is not None:
            self._gradients[verdict.differentiable] = verdict
        if verdict.differentiable is False:
            case = case.replace(backward=False, layout_do="contiguous")
        self.ran.append(case)
        self.tally.add(case, verdict, history, time.monotonic() - self._started)

    def run(self, seed: int, lanes: int, slots: threading.Semaphore) -> None:
        """Each lane is one worker. `slots` limits how many are busy, over all backends."""
        has_variants = any(self.backend.compile_settings(self.settings))
        is_item = self._place[1] > 1  # pytest's know nothing of each other's variants, and would all choose the same
        if is_item or not (has_variants and self.backend.compiles_triton):
            self._run(self._plan(seed, None), lanes, slots, self.worker.sibling, lambda *_: None)
            return
        with (
            Spares(self.worker, min(lanes, self.backend.max_compiles(self.settings)) - 1) as spares,
            Scouts(self.worker, lanes, self.enough) as scouts,
            contextlib.suppress(Abandoned),
        ):

            def survey(cases: Sequence[Case]) -> list[Verdict]:
                verdicts = scouts.survey(cases)
                spares.start()  # any sooner, they would hold up the scouts' own start
                return verdicts

            guide, notes = Guide(survey, self.aim), self.tally.result.notes
            with self._opening(seed, slots):
                plan = self._plan(seed, guide)
            if guide.note and guide.note not in notes:
                notes.append(guide.note)
            self._run(plan, lanes, slots, spares.take, scouts.precompile)

    @contextlib.contextmanager
    def _opening(self, seed: int, slots: threading.Semaphore) -> Iterator[None]:
        """Meanwhile the variant that models use gets a few cases, so that a plain bug need not wait for a survey."""
        count = min(_OPENING_CASES, (self.cases or 10**6) // _CASES_PER_OPENING)
        is_first = not self.worker.ranks  # a gate may search again
        cases = opening(self.backend, self.domain, self.settings, seed, self._unmended(), count * is_first)
        self.worker.ranks.update({self.backend.variant(case, self.settings): 0 for case in cases})

        def run() -> None:
            with slots:
                for case in cases:
                    if not (self._shard or self.tally.suspects or self.tally.steers_around(case)):
                        history = self.worker.history[-MAX_BEFORE:]
                        self.count(case, self.worker.run(case), history)

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run)
            if self.settings.jobs == 1:
                running.result()
            yield
            running.result()
        self._given += cases

    def _run(
        self,
        plan: Plan,
        lanes: int,
        slots: threading.Semaphore,
        other_worker: Callable[[], Worker],
        precompile: Callable[[list[Case], list[Case]], None],
    ) -> None:
        large = planned(self._shapes, plan, self._interpreted)
        small = self.cases and max(0, self.cases - len(self._given) - len(large))
        rounds = Rounds(len(plan.variants), small, self._shard, self._shards)
        variants = rounds.variants()
        large = [each for number, each in enumerate(large) if rounds.shard_for(each.variant, number) == self._shard]
        if self._shards > 1 and self.cases:
            turns = sum(1 for _ in rounds.turns(variants)) + len(large)
            self.cases = len(self.ran) - self._uncounted + turns
            if not turns and (self._shard or not self._given):
                result = self.tally.result
                result.status, result.inapplicable, result.reason = "skipped", True, "this shard has none of its cases"
        ranked = sorted(plan.compiled, key=lambda key: self.worker.ranks.get(key) != 0)  # the opening's keeps its rank
        self.worker.ranks.update({key: self._place[0] + n * self._place[1] for n, key in enumerate(ranked)})
        # Lanes take variants from the first on, so these are compiled from the last back.
        firsts = [case for variant in reversed(variants) for case in plan.surveyed(variant)]
        precompile(firsts, [case for each in large for case in compiled_for(each, self.backend.space)])
        unclaimed = Unclaimed(variants)
        is_crowded = self._is_gpu_default and bool(plan.compiled) and min(lanes, len(variants)) >= _CROWD
        # On a CPU, offsets past 2^31 take seconds each.
        for_small = 1 / 2 if self.settings.large and large and self.backend.device == "cpu" else 1

        def work(number: int) -> None:
            # A backend that is slow to compile gets more lanes than its share, as others leave their slots.
            if number >= lanes and unclaimed.gone.wait(_SLOW_COMPILE_SECONDS):
                return
            turns = unclaimed.turns(rounds) if plan.compiled else rounds.turns(variants, number, lanes)
            budget = (self.budget or math.inf) * (1 if number < lanes and not is_crowded else _EXTRA_LANE_BUDGET)
            with slots, other_worker() if number else contextlib.nullcontext(self.worker) as worker:
                if number and (self.enough() or (plan.compiled and unclaimed.gone.is_set())):
                    return  # while it waited for its slot
                with (
                    Lane(worker, plan, turns, self.tally, self.count, self.aim) as lane,
                    contextlib.closing(unclaimed),
                ):
                    self._small_cases(lane, budget * for_small)
                own = [x for x in large if x.variant in lane.variants] if plan.compiled else large[number::lanes]
                self._large_cases(worker, own, budget - lane.seconds, is_alone=count == 1)

        count = len(variants) if plan.compiled else lanes
        with ThreadPoolExecutor(max(count, 1)) as pool:
            list(pool.map(work, range(count)))
        for each in large:
            if each.case in self.tally.out_of_memory:  # the other lanes' workers may have held what it needs
                with slots:
                    self._large_cases(self.worker, [each], 0 if self.budget else math.inf, is_alone=True)
        self._shapes = self._shapes if self.tally.suspects else []  # a gate searches again if those are old
        self._given = list(self.ran)

    def last_word(self) -> None:
        """Where first contact was too dear, only the whole search shows that the kernel has no backward pass."""
        only_gradients = False not in self.domain.pools["backward"]
        if only_gradients and [*self._gradients] == [False] and not self.tally.result.inapplicable:
            self._rule_out_gradients(self._gradients[False])

    def _plan(self, seed: int, guide: Guide | None) -> Plan:
        """Saved cases differ between machines, so they shape the plan only if the cap on compiles forces it."""
        known = [casefile.load(Path(each.case)).cases()[-1] for each in self.tally.outcomes if each.case]
        spent = self._given + [case for case in map(self.backend.with_options, known) if case in self.ran]
        unmended = self._unmended()
        plan = Plan(self.backend, self.domain, self.settings, seed, spent, self._place, unmended, guide)
        compiled = {*plan.compiled, *(self.backend.variant(case, self.settings) for case in self.ran)}
        if len(compiled) <= self.backend.max_compiles(self.settings) or {*self.ran} <= {*spent}:
            return plan
        self.tally.result.notes.append("to stay within --max-compiles, the plan took up the variants of saved cases")
        return Plan(self.backend, self.domain, self.settings, seed, self.ran, self._place, unmended, guide)

    def _unmended(self) -> list[Known]:
        return [each for each, outcome in self.tally.outcomes.items() if outcome.still_fails]

    def _small_cases(self, lane: Lane, budget: float) -> None:
        while not self.enough():
            is_short = self._is_gpu_default and len(self.ran) < _FEW_CASES
            if lane.seconds >= (_SHORT_BUDGET * (self.budget or math.inf) if is_short else budget):
                return
            done = (len(self.ran) - self._uncounted) / (self.cases or math.inf)
            self.progress(max(min(lane.seconds / budget, 1), done))
            if not lane.step():
                return

    def _large_cases(self, worker: Worker, cases: Sequence[Large], seconds: float, is_alone: bool) -> None:
        """A failure among the small cases is easier to read, so these run only if there is none.

        They come last because those past 2^31 need the memory that busy lanes hold.
        """
        least = (self.budget or 0) * _LARGE_BUDGET[self.backend.device.partition(":")[0]]
        deadline = time.monotonic() + max(seconds, least)
        for each in cases:
            if self.tally.suspects or (left := deadline - time.monotonic()) <= 0:
                return
            deadline += run_large(worker, each, left, self.tally, self.count, is_alone)

    def enough(self) -> bool:
        kinds = [suspect.verdict.problems[0].kind for suspect in list(self.tally.suspects)]
        if len(kinds) >= (1 if self.settings.fail_fast else _ENOUGH["any"]):
            return True
        return any(kinds.count(kind) >= most for kind, most in _ENOUGH.items())

    def _plainest(self, domain: Domain, backward: bool) -> Verdict | None:
        within = domain.narrowed([equals("backward", backward)])
        case = within and within.nearest(self.domain.space.probe)
        if not case or self.enough() or len(self.ran) == self.cases:
            return None
        verdict = self.worker.run(case)
        if verdict.problems or (verdict.status == "passed" and verdict.differentiable is not False):
            # Every shard needs these calls. Only the one with the first round counts them, unless they fail anew.
            if self._shard and not self.tally.without_known(case, verdict).problems:
                self.ran.append(case)
                self._uncounted += 1
            else:
                self.count(case, verdict, self.worker.history[:-1])
        return verdict

    def _rule_out_gradients(self, verdict: Verdict) -> None:
        reason = verdict.reason if verdict.status == "declined" else "the output has no grad_fn"
        self._rule_out(equals("backward", True), f"gradients ({reason})")

    def _rule_out(self, limit: Constraint, gap: str) -> None:
        result, narrower = self.tally.result, self.domain.narrowed([limit.negated()])
        result.not_checked.append(gap)
        self.domain = narrower or self.domain
        if narrower is None:
            result.inapplicable, result.reason = True, f"it cannot be checked for {gap}"


def allowance(settings: Settings, device: str, parts: int) -> tuple[int | None, float | None]:
    """The most cases and the most seconds. Giving one lifts the other's default."""
    cases, budget = settings.cases, settings.budget
    if not cases and not budget:
        cases, budget = DEFAULT_CASES[device.partition(":")[0]], DEFAULT_BUDGET
    return cases and math.ceil(cases / parts), budget and max(budget / parts, min(budget, 15.0))
