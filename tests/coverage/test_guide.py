"""The choice of variants, with dry runs made up from each case's fields."""

from dataclasses import replace

import pytest

from difftest.core.backend import Backend
from difftest.core.declare import Declaration
from difftest.core.settings import Settings
from difftest.core.verdict import Verdict, failed
from difftest.engine.guide import Guide
from difftest.engine.plan import Plan

DECLARED = Declaration(op="kda", specializes=("dtype", "head_dim", "varlen", "initial_state", "output_final_state"))
KEYWORDS = ("initial_state", "cu_seqlens", "output_final_state")
BACKEND = Backend("mine", "kda", DECLARED, KEYWORDS, (), "cuda", None, {})


def lines_of(case):
    wide, flags = case.head_dim > 192, (case.varlen, case.initial_state, case.output_final_state)
    branches = [True, wide, not wide, *flags, wide and flags[1], wide and all(flags), case.head_dim < 64 and flags[0]]
    return frozenset(number for number, taken in enumerate(branches) if taken)


def surveyed(case):
    return Verdict("unchecked", lines={"k.py": lines_of(case)})


def planned(survey=surveyed, seed=0, most=4, aim=()):
    guide, settings = Guide(lambda cases: [*map(survey, cases)], lambda _: frozenset(aim)), Settings(max_compiles=most)
    plan = Plan(BACKEND, BACKEND.domain(settings), settings, seed, [], guide=guide)
    return plan, [plan.case(index) for index in range(len(plan.variants))], guide.note


@pytest.mark.parametrize("seed", range(3))
def test_few_variants_reach_lines_under_several_conditions(seed):
    _, firsts, note = planned(seed=seed, most=6)
    assert {line for case in firsts for line in lines_of(case)} == set(range(9)) and not note
    assert len(firsts) == 5 and (firsts[0].dtype, firsts[0].head_dim) == ("bfloat16", 128)


def test_a_seed_fixes_the_choice():
    assert planned()[1] == planned()[1] != planned(seed=1)[1]


def test_changed_lines_come_first_and_what_has_no_room_is_said():
    _, firsts, note = planned(most=2, aim=[8])
    assert 8 in lines_of(firsts[0]) and "--max-compiles" in note


def test_a_variant_whose_dry_run_fails_is_tried_and_not_avoided():
    _, firsts, _ = planned(lambda case: failed("exception", "no") if case.head_dim < 64 else surveyed(case))
    assert any(case.head_dim < 64 for case in firsts)


@pytest.mark.parametrize(
    ("verdict", "said"),
    [(Verdict("unchecked"), ""), (Verdict("unverified", reason="too slow"), "too slow")],
)
def test_a_kernel_that_dry_runs_do_not_suit_gets_one_and_then_the_usual_plan(verdict, said):
    asked = []
    plan, _, note = planned(lambda case: asked.append(case) or verdict)
    settings = Settings(max_compiles=4)
    assert len(asked) == 1 and note.rpartition(": ")[2] == said
    assert plan.compiled == Plan(BACKEND, BACKEND.domain(settings), settings, 0, []).compiled


@pytest.mark.parametrize("seed", range(3))
def test_a_branch_of_a_rare_kernel_is_reached_and_with_sizes_that_expose_a_wrong_index(seed):
    def survey(case):
        rare = case.head_dim <= 64 and case.dtype == "float16" and case.initial_state
        branches = [1000 + case.varlen + 2 * case.output_final_state]
        return Verdict("unchecked", lines={"k.py": frozenset([0, *range(1, 200), *branches] if rare else [0])})

    declared = Declaration(op="kda", specializes=(*DECLARED.specializes, "heads", "v_heads"))
    backend, settings = replace(BACKEND, declared=declared), Settings(max_compiles=8)
    guide = Guide(lambda cases: [*map(survey, cases)], lambda _: frozenset())
    plan = Plan(backend, backend.domain(settings), settings, seed, [], guide=guide)
    rare = [case for case in map(plan.case, range(len(plan.variants))) if 1 in survey(case).lines["k.py"]]
    assert len({(case.varlen, case.output_final_state) for case in rare}) == 4
    assert any(1 < case.heads < case.v_heads for case in rare) and any(
        case.head_dim not in (16, 32, 64) for case in rare
    )


def test_a_field_that_recompiles_under_a_condition_is_fixed_only_there():
    backend = replace(BACKEND, declared=Declaration(op="kda", specializes=("dtype", "batch if varlen=false")))
    plan = Plan(backend, backend.domain(Settings()), Settings(), 0, [])
    cases = [plan.case(index) for index in range(10 * len(plan.variants))]
    assert {backend.variant(case, Settings()) for case in cases} == {*plan.compiled}
    batches = {(each.pools["varlen"], len(each.pools["batch"]) > 1) for each in plan.variants}
    assert batches == {((True,), True), ((False,), False)}
