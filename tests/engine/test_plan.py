import importlib
import random
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import combinations
from types import SimpleNamespace

import pytest

from difftest.core.backend import Backend
from difftest.core.declare import Declaration
from difftest.core.known import Known
from difftest.core.record import Result
from difftest.core.settings import Settings
from difftest.core.verdict import NO_MEMORY, Verdict, failed
from difftest.engine import large_cases
from difftest.engine.pairs import Coverage
from difftest.engine.plan import Plan
from difftest.engine.rounds import Rounds
from difftest.engine.sampling import draw
from difftest.engine.search import Search
from difftest.engine.tally import Tally
from difftest.operators import OPERATORS, space_of
from difftest.strategies import cases as public_cases
from difftest.strategies.constraints import parse
from difftest.strategies.domain import domain


def planned(op, count, seed=0, order=iter, **settings):
    backend = Backend("kernel", op, Declaration(), OPERATORS[op].keywords, (), "cpu", None, {})
    domain = backend.domain(Settings(**settings))
    plan = Plan(backend, domain, Settings(**settings), seed, [])
    return domain, {index: plan.case(index) for index in order(range(count))}


@pytest.mark.slow
@pytest.mark.parametrize("op", ["attention", "attention_varlen", "kda"])
def test_the_planned_part_of_a_default_run_covers_all_pairs_with_legal_cases(op):
    domain, cases = planned(op, 340)
    coverage = Coverage(domain)
    for case in cases.values():
        assert domain.allows(case)
        coverage.add(case)
    reached, possible = coverage.pairs()
    assert possible > 5000 and reached >= 0.999 * possible
    if op == "attention":
        shifted = [c for c in cases.values() if c.backward and not c.causal and c.shift < -24]
        assert any(c.seqlen_k % 128 == 64 for c in shifted)
        assert any(c.seqlen_q == 1 and c.seqlen_k % 64 == 0 for c in shifted)
    else:
        lengths = [case.get("seqlen") or case.seqlen_k for case in cases.values()]
        assert (
            any(n[0] == 0 for n in lengths) and any(n[-1] == 0 for n in lengths) and any(0 in n[1:-1] for n in lengths)
        )


def test_the_seed_fixes_the_plan_in_whatever_order_workers_ask():
    assert planned("kda", 12)[1] == planned("kda", 12, order=reversed)[1] != planned("kda", 12, seed=1)[1]


@pytest.mark.slow
def test_rare_cases_come_only_with_their_tier():
    def reached(**tier):
        cases = planned("attention", 120, **tier)[1].values()
        return any(c.scale in (0.0, -0.1) for c in cases), any("far" in dict(c).values() for c in cases)

    assert (reached(), reached(extreme=True), reached(large=True)) == ((False, False), (True, False), (False, True))


def test_constants_in_imported_modules_change_no_case(tmp_path, monkeypatch):
    before = planned("attention", 25)[1]
    (tmp_path / "many_constants.py").write_text(f"SIZES = {list(range(100, 300, 3))}")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("many_constants")
    assert planned("attention", 25)[1] == before


@pytest.mark.slow
def test_another_process_with_another_profile_draws_the_same_and_leaves_no_trace(tmp_path):
    program = """if True:
        from hypothesis import Verbosity, settings
        settings.register_profile("loud", verbosity=Verbosity.debug, max_examples=1, deadline=1, derandomize=True)
        settings.load_profile("loud")
        from difftest.engine.sampling import draw
        from difftest.strategies.domain import domain
        from difftest.operators import space_of
        whole = domain(space_of("kda"), work=1e7)
        print([dict(draw(whole, whole, str(n))) for n in range(5)])
    """
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    whole = domain(space_of("kda"), work=1e7)
    assert (run.stdout, run.stderr) == (f"{[dict(draw(whole, whole, str(n))) for n in range(5)]}\n", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_threads_draw_what_one_thread_does_and_leave_the_global_generator_alone():
    whole, state = domain(space_of("attention"), work=1e7), random.getstate()
    one, seeds = partial(draw, whole, whole), list(map(str, range(40)))
    with ThreadPoolExecutor(4) as pool:
        cases = list(pool.map(one, seeds))
    assert cases == list(map(one, seeds)) and len(set(cases)) == 40 and random.getstate() == state


@pytest.mark.filterwarnings("error")
def test_a_rejected_draw_is_none_and_the_strategy_has_a_short_name(monkeypatch):
    whole = domain(space_of("mla_decode"), work=1e7)
    assert draw(whole, whole, "0") and len(repr(public_cases("mla_decode"))) < 200
    monkeypatch.setattr(type(whole), "build", lambda *_: None)
    assert draw(whole, whole, "0") is None


def test_the_largest_ragged_batches_do_not_run_out_of_bytes():
    space = space_of("attention_paged")
    whole = domain(space, parse(space, ["batch=64"]), work=1e9)
    assert all(len(set(draw(whole, whole, str(n)).seqlen_k)) > 4 for n in range(3))


@pytest.mark.parametrize("variants", [1, 3, 9])
@pytest.mark.parametrize("shards", [1, 2, 4, 20])
def test_shards_and_lanes_divide_the_turns_exactly(variants, shards):
    parts = [Rounds(variants, 437, shard, shards) for shard in range(shards)]
    turns = [turn for part in parts for lane in range(3) for turn in part.turns(part.variants(), lane, 3)]
    assert Counter(turns) == Counter(Rounds(variants, 437).turns(range(variants)))
    assert sorted(turn.index for turn in turns) == list(range(437))
    assert sorted(turn.planned for turn in turns if turn.planned is not None)[:360] == list(range(360))
    assert sum(len(part.variants()) for part in parts) == max(variants, shards)


class Passes(SimpleNamespace):
    """A worker whose kernel passes everything, some cases more narrowly than others."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def sibling(self):
        return self

    def warm_up(self):
        pass

    def run(self, case):
        return Verdict("passed", shares={"out": case.seed / 100})


def search_of(device="cuda", **given):
    settings = Settings(
        **{
            "cases": 46,
            "where": ("contiguous=true", "backward=false", "heads=1", "values=normal", "calls=once"),
            "max_compiles": 3,
        }
        | given
    )
    backend = Backend("kernel", "attention", Declaration(), ("causal",), (), device, None, {})
    worker, domain = Passes(backend=backend, settings=settings, history=[], ranks={}), backend.domain(settings)
    return Search(worker, domain, Tally(Result(backend="kernel", op="attention"), ()), lambda done: None)


def searched(lanes=1, saved=(), **given):
    search = search_of(**given)
    search.first_contact()
    for fields in saved:
        search.count(search.domain.nearest(fields), Verdict("passed"), ())
    search.run(5, lanes, threading.Semaphore(lanes))
    assert saved or search.cases == search.tally.result.cases
    assert search.tally.result.inapplicable == (not search.tally.passed)
    return Counter(search.tally.passed[len(saved) :])


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"cases": 1}, {"specializes": ("head_dim",), "max_compiles": 2}])
def test_the_cases_depend_on_neither_lanes_nor_shards(given):
    whole = searched(**given)
    assert whole.total() == given.get("cases", 46)
    assert sum((searched(lanes=2, shard=f"{i}/3", **given) for i in (1, 2, 3)), Counter()) == whole


@pytest.mark.slow
def test_drawing_while_a_case_runs_changes_no_case(monkeypatch):
    def run(worker, case):
        if ahead and worker.meanwhile:
            worker.meanwhile()
        order.append(case)
        return Verdict("passed", shares={"out": len(order) % 19 / 100})  # some last cases of a round become its hottest

    monkeypatch.setattr(Passes, "run", run)
    orders = {False: [], True: []}
    for ahead, order in orders.items():  # noqa: B007
        search_of(cases=60).run(5, 1, threading.Semaphore())
    assert orders[True] == orders[False] and len(orders[True]) == 60


@pytest.mark.parametrize("shard", ["1/2", "2/2"])
def test_a_plainest_call_that_fails_counts_in_any_shard(shard):
    search = search_of(shard=shard)
    search.worker.run = lambda case: failed("exception", "ValueError")
    search.first_contact()
    assert search.tally.result.failed == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("by_variant", "ruled_out"),
    [([False] * 3, True), ([False, None, False], True), ([False, False, True], False), ([None] * 3, False)],
)
def test_on_a_gpu_gradients_are_ruled_out_only_if_no_case_had_them(by_variant, ruled_out):
    search, dims = search_of(where=("backward=true",), specializes=("head_dim",)), []

    def run(case):
        dims.extend({case.head_dim} - {*dims})
        has = by_variant[dims.index(case.head_dim)]
        return Verdict("declined") if has is None else Verdict("passed", shares={"out": 0.1}, differentiable=has)

    search.worker.run = run
    search.first_contact()
    search.run(0, 1, threading.Semaphore())
    search.last_word()
    assert (len(dims), search.tally.result.inapplicable) == (3, ruled_out)


@pytest.mark.slow
def test_saved_cases_change_the_plan_only_to_keep_the_cap_on_compiles():
    given = {"specializes": ("head_dim",), "max_compiles": 4, "cases": 12}
    whole = searched(**given)
    first, second = [dim for dim in range(24, 256, 16) if dim not in {case.head_dim for case in whole}][:2]
    assert searched(saved=[{"head_dim": first}], **given) == whole
    crowded = searched(saved=[{"head_dim": first}, {"head_dim": second}], **given)
    assert {case.head_dim for case in crowded} == {first, second, 128}


@pytest.mark.slow
def test_no_variant_lies_wholly_in_a_known_failure_unless_all_do():
    def head_dims(where=(), **entry):
        settings = Settings(specializes=("head_dim",), max_compiles=12, where=where)
        backend = Backend("kernel", "attention", Declaration(), (), (), "cpu", None, {})
        known = [Known("kernel", "wrong", ("head_dim>32",), **entry)]
        plan = Plan(backend, backend.domain(settings), settings, 0, [], known=known)
        return [variant.pools["head_dim"][0] for variant in plan.variants]

    assert max(head_dims()) <= 32 < max(head_dims(outputs=("dq",)))
    assert len(head_dims(("head_dim>32",))) == 1


@pytest.mark.parametrize(
    ("entry", "mode", "replayed", "wide"),
    [
        ({"kind": "exception", "message": "out of resource"}, "fwd", (64, 256), [False, False, True, True]),
        ({"outputs": ("dq",)}, "bwd", (), [False, True]),
        ({"outputs": ("dq",)}, "fwd", (), [True]),
        ({}, "fwd", (64,), [False]),
    ],
)
def test_variants_that_all_lie_in_known_failures_get_a_clear_one_beside_them(entry, mode, replayed, wide):
    settings = Settings(specializes=("head_dim",), max_compiles=4, mode=mode)
    backend = Backend("kernel", "attention", Declaration(), (), (), "cuda", None, {})
    domain, known = backend.domain(settings), [Known("kernel", "wrong", ("head_dim>32",), **entry)]
    plan = Plan(backend, domain, settings, 0, [domain.nearest({"head_dim": dim}) for dim in replayed], (0, 4), known)
    assert [variant.pools["head_dim"][0] > 32 for variant in plan.variants] == wide


def test_half_of_the_cases_step_out_of_a_known_failure():
    backend = Backend("kernel", "attention_varlen", Declaration(), (), (), "cpu", None, {})
    known = Known("kernel", "wrong", ("seqlen_k%64!=0",))
    plan = Plan(backend, backend.domain(Settings()), Settings(), 0, [], known=[known])
    inside = [known.covers(plan.case(index)) for index in range(20)]
    assert any(inside[::2]) and not any(inside[1::2])


@pytest.mark.parametrize("seed", range(4))
def test_a_few_variants_turn_every_option_on_and_most_pairs_of_them(seed):
    options = "window_left>=0", "softcap>0", "sinks", "alibi"
    settings = Settings(specializes=(*options, "dtype", "causal", "heads", "kv_heads", "head_dim"), max_compiles=12)
    backend = Backend("kernel", "attention", Declaration(), OPERATORS["attention"].keywords, (), "cpu", None, {})
    plan = Plan(backend, backend.domain(settings), settings, seed, [])
    cases = [plan.case(index) for index in range(len(plan.variants))]
    on = [(case.window_left >= 0, case.softcap > 0, case.sinks, case.alibi) for case in cases]
    assert all(2 <= sum(column) <= len(on) - 2 for column in zip(*on, strict=True))
    assert sum(any(each[i] and each[j] for each in on) for i, j in combinations(range(4), 2)) >= 5


@pytest.mark.slow
def test_each_variant_has_a_rank_of_its_own():
    search = search_of(specializes=("head_dim",), max_compiles=8)
    search.run(5, 1, threading.Semaphore())
    assert sorted(search.worker.ranks.values()) == list(range(6))


@pytest.mark.slow
def test_a_variant_that_never_compiles_does_not_end_the_others():
    search, dims = search_of(specializes=("head_dim",), max_compiles=4), []

    def run(case):
        dims.append(case.head_dim)
        return failed("exception", "no") if case.head_dim == dims[0] else Verdict("passed", shares={"out": 0.1})

    search.worker.run = run
    search.run(5, 1, threading.Semaphore())
    assert dims.count(dims[0]) == 2 and len({case.head_dim for case in search.tally.passed}) == 2


@pytest.mark.slow
def test_free_slots_take_over_the_variants_of_a_slow_compiler(monkeypatch):
    monkeypatch.setattr("difftest.engine.search._SLOW_COMPILE_SECONDS", 0.01)
    search, all_compiling = search_of(specializes=("head_dim",), max_compiles=4, cases=3), threading.Barrier(3)

    def run(worker, case):
        all_compiling.wait(20)
        return Verdict("passed", shares={"out": 0.1})

    monkeypatch.setattr(Passes, "run", run)
    search.run(5, 1, threading.Semaphore(3))
    assert search.tally.result.passed == 3


@pytest.mark.slow
def test_a_crowd_of_slow_lanes_goes_on_to_enough_small_cases_and_then_runs_each_large_one(monkeypatch):
    monkeypatch.setattr("difftest.engine.lane.Lane.seconds", 30.0)  # past a crowded lane's budget
    monkeypatch.setattr("difftest.engine.search._FEW_CASES", 200)
    search, large, ran = search_of(specializes=("head_dim",), max_compiles=8, cases=None), [], []

    def plan_large(*given):
        large.extend(large_cases.planned(*given))
        return large

    def run_large(worker, each, *_):
        ran.append((each, len(search.ran)))
        return 0.0

    monkeypatch.setattr("difftest.engine.search.planned", plan_large)
    monkeypatch.setattr("difftest.engine.search.run_large", run_large)
    search.run(5, 6, threading.Semaphore(6))
    assert len(large) > 10 and Counter(each for each, _ in ran) == Counter(large)
    assert 200 <= min(before for _, before in ran) <= len(search.ran) < 210


def searched_with_costly_exceptions(raises, known, **given):
    """The cases that raised, and the tally."""
    search, raised = search_of(cases=90, **given), []
    search.tally = Tally(search.tally.result, known)

    def run(case):
        if not raises(case):
            return Verdict("passed", shares={"out": 0.5})
        raised.append(case)
        return replace(failed("exception", "no"), compile_seconds=2)

    search.worker.run = run
    if not known:  # as a gate excuses what the base raises too
        search.tally.without_known = lambda case, verdict: replace(verdict, problems=[])
    search.run(0, 1, threading.Semaphore())
    return raised, search.tally


LONG = Known("kernel", "it does not compile", ("seqlen_q>2",), kind="exception")


def test_a_known_exception_that_costs_compiles_spares_only_its_own_cases():
    _, tally = searched_with_costly_exceptions(LONG.covers, [LONG], specializes=("dtype",))
    assert {case.dtype for case in tally.passed} == {"float16", "bfloat16"} and tally.outcomes[LONG].avoided


@pytest.mark.parametrize("specializes", [(), ("dtype",)])
def test_a_known_exception_spares_no_case_where_others_of_its_kind_return(specializes):
    def raises(case):
        return case.dtype == "bfloat16" and LONG.covers(case)

    _, tally = searched_with_costly_exceptions(raises, [LONG], specializes=specializes)
    assert sum(map(LONG.covers, tally.passed)) > 25


def test_a_variant_that_compiles_on_neither_side_of_a_gate_is_left_alone():
    raised, _ = searched_with_costly_exceptions(lambda case: case.dtype == "bfloat16", [], specializes=("dtype",))
    assert len(raised) == 2


@pytest.mark.parametrize("budget", [None, 45])
def test_a_copied_batch_that_found_no_memory_is_sent_once_more_when_the_other_lanes_have_ended(budget):
    search, sent = search_of(cases=100, budget=budget, where=("backward=false",)), []

    def run(case):
        sent.append(case)
        is_cramped = case.batch_copies > 1000 and sent.count(case) == 1
        return Verdict("unverified", reason=NO_MEMORY) if is_cramped else Verdict("passed", shares={"out": 0.5})

    search.worker.run = run
    search.run(0, 2, threading.Semaphore(2))
    assert search.tally.result.far["dense tensors"] and sum(case.batch_copies > 1 for case in sent) == 3


@pytest.mark.parametrize("text", ["causal if backward", "Causal if backward", "contiguous if backward"])
def test_a_flag_with_a_condition_specializes_as_a_constraint(text):
    backend = search_of().backend
    fields, conditions = backend.compile_settings(Settings(specializes=(text,)))
    assert not fields and conditions and all(each.when for each in conditions)
