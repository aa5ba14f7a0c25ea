"""Real models' shapes, offsets past 2^31, and the order of autotuner configurations."""

import functools
import threading
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

import difftest
from difftest.audit.catalog import BUGGY, CORRECT
from difftest.backends.support import naming
from difftest.core.backend import Backend
from difftest.core.configurations import spread
from difftest.core.declare import Declaration
from difftest.core.record import Result
from difftest.core.settings import Settings
from difftest.core.verdict import NO_MEMORY, Problem, Verdict
from difftest.engine.large_cases import planned, run_large, shapes_for
from difftest.engine.plan import Plan
from difftest.engine.tally import Tally
from difftest.operators import OPERATORS, space_of
from difftest.report import reach
from difftest.strategies import layouts
from difftest.strategies.domain import complete
from difftest.worker import room


def backend_of(op, device="cpu", **declared):
    return Backend("", op, Declaration(**declared), OPERATORS[op].keywords, (), device, None, {})


def large_of(backend, **given):
    settings = Settings(**given)
    plan = Plan(backend, backend.domain(settings), settings, 1, [])
    return plan, planned(shapes_for(backend, settings, 400, (0, 1)), plan, False)


def longest(case, name):
    return max(case[name]) if isinstance(case[name], tuple) else case[name]


@pytest.mark.parametrize("op", [op for op, each in OPERATORS.items() if each.space.models and not each.in_place])
def test_a_cpu_check_has_long_rows_and_many_heads_at_a_bounded_cost(op):
    backend = backend_of(op)
    plan, large = large_of(backend)
    cases, length = [each.case for each in large], backend.space.lengths[:1] or ("seqlen_k",)
    assert all(plan.domain.allows(case) and backend.space.cost(case) <= 80 * plan.domain.work for case in cases)
    assert max(longest(case, *length) for case in cases) > 8192 and max(case.heads for case in cases) >= 32
    assert len(cases) <= 14 and not any(map(backend.space.is_far, cases))


def test_large_cases_keep_to_a_kernels_constraints_and_compile_nothing():
    where = ("seqlen<=3000", "heads==v_heads")
    backend = backend_of("kda", "cuda", where=where, specializes=("dtype", "heads", "head_dim", "head_dim_v", "varlen"))
    plan, large = large_of(backend)
    assert all(plan.domain.allows(each.case) for each in large)
    assert {backend.variant(each.case, Settings()) for each in large} <= {*plan.compiled}
    dense, packed, states, trained = (each.case for each in large if each.shape.fill > 1)
    assert trained.backward and trained.batch_copies * backend.space.elements(trained) > 2**31
    assert states.varlen and states.backward
    assert 1 < states.batch_copies * states.batch * states.v_heads * states.head_dim * states.head_dim_v / 2**31 < 1.1
    assert packed.varlen
    assert dense.head_dim == 128 and dense.batch_copies * backend.space.elements(dense) > 2**31


def test_the_width_that_models_use_is_compiled_even_where_their_heads_cost_too_much():
    plan, _ = large_of(backend_of("kda", specializes=("v_heads", "head_dim", "head_dim_v")))
    assert (128, 128) in [key[1:] for key in plan.compiled]


@pytest.mark.parametrize(
    ("device", "large", "far"), [("cpu", False, False), ("cpu", True, True), ("cuda", False, True)]
)
def test_offsets_past_2_to_the_31_are_planned_on_each_axis(device, large, far):
    _, cases = large_of(backend_of("attention", device), large=large)
    assert ({each.case.layout_k for each in cases} >= {"far", "far_heads", "far_tokens"}) == far


@pytest.mark.parametrize(("layout", "axis"), [("far", 0), ("far_tokens", 1), ("far_heads", 2)])
@pytest.mark.parametrize("order", [None, (0, 2, 1, 3)])
def test_a_far_layout_crosses_the_limit_along_its_own_axis(layout, axis, order, monkeypatch):
    monkeypatch.setattr(layouts, "FAR_OFFSET", 2**16)
    values = torch.randn(3, 5, 4, 8)
    view = layouts.place(values, layout, "zeros", order).view.permute(order or (0, 1, 2, 3))
    reaches = [(size - 1) * stride >= 2**16 for size, stride in zip(view.shape, view.stride(), strict=True)]
    assert view.equal(values) and reaches == [index == axis for index in range(4)]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("reach_drops_keys_past_4096", {"seqlen_k": 4163}),
        ("reach_heads_past_32", {"heads": 64}),
        ("kda_width_128_long", {"head_dim": 128, "seqlen": 1024}),
    ],
)
def test_the_audits_bugs_of_size_fail_on_a_planned_case(name, values):
    kernel = BUGGY[name]
    backend = replace(backend_of(kernel.__difftest__.op), declared=kernel.__difftest__, keywords=())
    fits = [x.case for x in large_of(backend)[1] if all(longest(x.case, k) >= v for k, v in values.items())]
    with pytest.raises(AssertionError, match="wrong values"):
        difftest.verify(kernel, min(fits, key=backend.space.cost).replace(backward=False), device="cpu")


COPIED = [
    ("attention", {"seqlen_q": 5, "seqlen_k": 9, "heads": 2, "batch": 2, "sinks": True, "return_lse": True}),
    ("attention_varlen", {"seqlen_q": (5, 2), "seqlen_k": (9, 3), "heads": 2, "return_lse": True}),
    ("kda", {"seqlen": (5, 3), "varlen": True, "initial_state": True, "output_final_state": True}),
    ("kda_fused", {"seqlen": 5, "initial_state": True, "backward": False}),
]


@pytest.mark.parametrize(("op", "values"), COPIED)
def test_one_wrong_copy_of_a_batch_shows(op, values):
    operator = OPERATORS[op]
    case = complete(operator.space, {"batch_copies": 7, "backward": True, "head_dim": 16} | values)
    keywords = [each for each in operator.keywords if each != "out" and "descale" not in each]

    def kernel_with(spoil):
        def kernel(*tensors, **options):
            given = dict(zip(operator.positional, tensors, strict=True)) | options
            given = {n: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for n, x in given.items()}
            plain = operator.numerics.plain_options(Declaration()) | given
            names = operator.numerics.plain_parameters(plain, Declaration())
            out, second = operator.numerics.plain(**{name: plain[name] for name in names})
            factor = torch.ones(out.numel())
            factor[out.numel() // 2 :][:16] = spoil
            return (out * factor.view_as(out)).half(), second.float()

        return difftest.backend(op=op)(naming(keywords)(kernel))

    assert ("dv" in difftest.verify(kernel_with(1), case, device="cpu")) == case.backward
    with pytest.raises(AssertionError, match="wrong values"):
        difftest.verify(kernel_with(2), case, device="cpu")


def test_a_case_that_does_not_fit_is_not_checked_and_is_no_failure(monkeypatch):
    backend = backend_of("attention", "cuda")
    [dense, _] = (each for each in large_of(backend)[1] if each.shape.fill)
    tally, sent = Tally(Result(backend="", op="attention", far={dense.shape.label: False}), ()), []

    def run(case):
        sent.append(case.batch_copies)
        return (
            Verdict("unverified", reason=NO_MEMORY)
            if case.batch_copies == dense.case.batch_copies
            else Verdict("passed")
        )

    worker = SimpleNamespace(backend=backend, settings=Settings(), history=[], run=run, stop=threading.Event())
    run_large(worker, dense, 10, tally, lambda *ended: tally.add(*ended, 0), is_alone=True)
    assert sent[0] < sent[2] < sent[1] and (tally.result.passed, tally.result.unverified) == (1, 0)
    assert "offsets past 2^31" in reach.gaps(tally.result)
    monkeypatch.setattr(room, "_available", lambda: 2**32)
    with (
        pytest.raises(MemoryError),
        room.room_for(backend.space, dense.case.replace(batch_copies=1, layout_q="far"), "cpu"),
    ):
        pass


@pytest.mark.parametrize("fits_alone", [True, False])
def test_a_case_that_does_not_fit_beside_others_is_cut_only_if_it_does_not_fit_alone(fits_alone):
    backend = backend_of("attention", "cuda")
    [dense, _] = (each for each in large_of(backend)[1] if each.shape.fill)
    tally, whole = Tally(Result(backend="", op="attention"), ()), dense.case.batch_copies

    def shares_sent(fits, is_alone):
        def run(case):
            sent.append(round(case.batch_copies / whole, 2))
            return Verdict("passed") if fits or case.batch_copies < whole else Verdict("unverified", reason=NO_MEMORY)

        sent, worker = [], SimpleNamespace(backend=backend, settings=Settings(), history=[], run=run)
        run_large(worker, dense, 10, tally, lambda *ended: tally.add(*ended, 0), is_alone)
        return sent

    assert (shares_sent(fits=False, is_alone=False), tally.result.cases) == ([0.03, 1], 0)
    assert shares_sent(fits_alone, is_alone=True) == ([1] if fits_alone else [1, 0.55])
    assert (tally.result.passed, any(tally.result.far.values())) == (1, fits_alone)


@pytest.mark.parametrize(("pilot_seconds", "failed"), [(0.01, 1), (0.5, 0)])
def test_a_copied_batch_that_never_ends_fails_unless_its_pilot_was_slow(pilot_seconds, failed):
    backend = backend_of("attention", "cuda")
    [dense, _] = (each for each in large_of(backend)[1] if each.shape.fill)
    tally = Tally(Result(backend="", op="attention"), ())
    verdicts = [Verdict("passed", seconds=pilot_seconds), Verdict("failed", [Problem("hang", "it did not end")])]
    worker = SimpleNamespace(backend=backend, settings=Settings(), history=[], run=lambda _: verdicts.pop(0))
    run_large(worker, dense, 10, tally, lambda *ended: tally.add(*ended, 0), is_alone=True)
    assert (tally.result.failed, verdicts) == (failed, [])


def test_a_copied_batch_is_not_timed(checked):
    result = checked("plain", time=True, cases=3, where=("batch_copies=4", "seqlen_q<9", "seqlen_k<9"))
    assert (result.status, result.timings) == ("passed", [])


def test_a_report_says_what_sizes_it_left_out(checked):
    gaps = checked("sdpa.flash", op=None, where=("seqlen_k<=9", "seqlen_q=3", "heads=2", "head_dim=16")).not_checked
    assert {"sizes past seqlen_q 3, seqlen_k 9, heads 2, head_dim 16", "offsets past 2^31"} <= {*gaps}
    assert any(gap.startswith("head_dim_v!=head_dim") for gap in gaps)


@pytest.mark.parametrize("seed", range(5))
def test_a_few_configurations_hold_every_setting_of_tiles_and_warps(seed):
    grid = product((32, 64), (64, 128), (2, 4), (2, 3, 4))
    texts = frozenset("BK: {}, BV: {}, num_warps: {}, num_stages: {}".format(*each) for each in grid)
    order = spread(texts, seed, "kernel")
    assert sorted(order) == sorted(texts) and len({text.rpartition(",")[0] for text in order[:8]}) == 8
    assert len({value for text in order[:3] for value in text.split(", ")}) == 9


@pytest.mark.gpu
def test_a_gpu_judges_tensors_past_2_to_the_31():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB")

    def wraps(q, k, v):
        out = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
        out[2**31 // out[0].numel() + 1 :] = 0
        return out

    case = complete(space_of("attention"), {"seqlen_q": 2113, "seqlen_k": 77, "heads": 8, "head_dim": 128})
    assert difftest.verify(wraps, case.replace(batch_copies=900))
    with pytest.raises(AssertionError, match="wrong values"):
        difftest.verify(wraps, case.replace(batch_copies=1013))


@pytest.mark.parametrize(("op", "varlen"), [("kda", True), ("kda", False), ("gated_delta_fused", True)])
def test_a_sequence_that_is_copied_within_itself_is_judged_far_along(op, varlen):
    sound = CORRECT["kda_tensor_cores" if op == "kda" else "gated_delta_fused_half_activations"]
    fields = {"seqlen": 1024, "head_dim": 16, "gates": "strong", "gate_min": -1.0, "varlen": varlen}
    fields |= {"sequence_copies": 3, "initial_state": True, "output_final_state": True}
    case = complete(OPERATORS[op].space, fields | ({} if op == "kda" else {"lower_bound": -0.1}))

    @functools.wraps(sound)
    def wraps(*tensors, **options):
        out, state = sound(*tensors, **options)
        return torch.cat([out[:, :3000], out[:, :72]], 1) if out.shape[1] > 3000 else out, state

    assert difftest.verify(sound, case)
    with pytest.raises(AssertionError, match=r"out\["):
        difftest.verify(wraps, case)


@pytest.mark.parametrize(
    ("limit", "copied"),
    [("batch<=8", {"sequence_copies"}), ("seqlen<=4096", {"batch_copies"}), ("batch_copies=1", set())],
)
def test_copies_keep_to_a_kernels_constraints(limit, copied):
    _, large = large_of(backend_of("kda", "cuda", where=(limit,)))
    assert {each.shape.copied for each in large if each.shape.fill} == copied
