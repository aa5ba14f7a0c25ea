"""A granted rounding hides no bug, probes that a bug spoils blame no rounding, and kept weights gain no time."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import difftest
from difftest.audit import catalog
from difftest.audit.linear import kda
from difftest.audit.linear.kda_fused_kernels import GATE, Activations, fused
from difftest.audit.softmax import bugs_allowances
from difftest.audit.softmax.kernels import EAGER_16BIT
from difftest.core.settings import Settings
from difftest.operators.tensors import checksum, values
from difftest.project.targets import Target
from difftest.references.linear.kda import recurrence
from difftest.strategies.domain import complete
from difftest.worker.case_runner import CaseRunner
from difftest.worker.serve import describe

LONG = {"seqlen_q": 96, "seqlen_k": 400, "head_dim": 32, "backward": True}


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def case_runner(kernel, op="attention", **settings):
    kernel = catalog.KERNELS[kernel] if isinstance(kernel, str) else kernel
    settings = Settings(device="cpu", op=op, **settings)
    backend = describe(kernel, Target(f"{__file__}:kernel"), settings, "cpu")
    return CaseRunner(kernel, backend, settings, SimpleNamespace(kernel=nullcontext, launching=None))


def judged(case_runner, job="check", **fields):
    case = complete(case_runner.backend.space, {"dtype": "bfloat16"} | fields)
    return case_runner.examine(case, job, {}, {})


def weights(q, k, dtype=torch.float32):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.to(dtype), k.to(dtype)) * q.shape[-1] ** -0.5
    return scores.softmax(-1)


def applied(p, v):
    return torch.einsum("bhqk,bkhd->bqhd", p, v.to(p.dtype)).to(v.dtype)


@pytest.mark.parametrize("name", bugs_allowances.BUGGY)
def test_a_bug_that_large_logits_would_hide_fails_on_a_twin_that_fails_by_itself(name):
    verdict = judged(case_runner(name), **LONG, shift=-384)
    assert verdict.status == "failed" and f"(with logits {verdict.case.logits}, shift 0)" in verdict.problems[0].message
    alone = case_runner(name).examine(verdict.case, "check", {}, {})
    assert alone.case is None and verdict.problems[0].message.startswith(alone.problems[0].message)


def test_a_rounding_carried_over_from_another_case_hides_nothing():
    worker = case_runner("eager_dq_six_percent")
    assert judged(worker, seqlen_q=20, seqlen_k=20, backward=True, shift=-24).roundings
    assert [problem.tensor for problem in judged(worker, **LONG).problems] == ["dq"]


@pytest.mark.parametrize("name", ["eager_16bit", "eager_16bit_sinks", "flash_exp2"])
def test_a_correct_kernel_that_rounds_is_timed_with_every_result_verified(name):
    verdict = judged(case_runner(name), "hold", **LONG, causal=True)
    assert verdict.status == "passed" and verdict.shares.keys() >= {"out", "dq", "dk", "dv"}


def test_a_row_whose_gradient_is_nearly_free_has_no_time():
    worker = case_runner("eager_16bit", where=("shift=-384", "logits=needle"))  # which leave it no gentler inputs
    assert judged(worker, **LONG, shift=-384, logits="needle").status == "passed"
    verdict = judged(worker, "hold", **LONG, shift=-384, logits="needle")
    assert verdict.status == "unchecked" and "dq" in verdict.reason and verdict.cost is None


def test_a_chunked_kernel_is_held_to_gentle_keys_too():
    hard = {"dtype": "float16", "seqlen": 130, "head_dim": 32, "keys": "equal", "gates": "strong"}
    assert judged(case_runner("kda_tensor_cores"), **hard).status == "passed"
    verdict = judged(case_runner("kda_state_decays_more"), **hard)
    assert verdict.status == "failed" and (verdict.case["keys"], verdict.case.gates) == ("normal", "slow")


def test_a_twin_stays_in_the_variant_and_within_the_limits():
    judge = case_runner("eager_16bit", specializes=("shift",), where=("logits!=every_key",)).judge
    case = complete(judge.backend.space, LONG | {"shift": 24})
    assert judge.twins(case, ["scores"], timed=True) == [case.replace(logits="gentle")]


@pytest.mark.parametrize("lost", [None, 0, 1, 2222, 4095])
@pytest.mark.parametrize("op", ["attention", "attention_varlen", "attention_decode", "attention_paged", "mla_decode"])
def test_one_key_lost_from_a_long_row_gets_no_time(op, lost):
    style = EAGER_16BIT
    style = style.hooked(keep=lambda c, keep: keep & (c.j != lost)) if lost is not None else style
    kernel = bugs_allowances.Kernel("", "", style.inference()).publish("kernel", op)
    shape = {"seqlen_q": 1, "seqlen_k": 4096, "head_dim": 32} | ({"head_dim_v": 16} if op == "mla_decode" else {})
    assert judged(case_runner(kernel, op), "hold", **shape).status == ("passed" if lost is None else "failed")


def bounded_gate_spoils_dg(q, k, v, g, beta, A_log, dt_bias, scale, lower_bound):
    if lower_bound is not None and g.requires_grad:
        g = g.clone()
        g.register_hook(lambda dg: dg * torch.nan)
    return catalog.KERNELS["kda_fused_tensor_cores"](
        q, k, v, g, beta, A_log, dt_bias, lower_bound=lower_bound, scale=scale, **NO_STATE
    )


NO_STATE = {"initial_state": None, "cu_seqlens": None, "output_final_state": False}


@pytest.mark.slow
def test_a_bug_under_other_options_is_not_blamed_on_this_cases_rounding():
    worker, shape = case_runner(bounded_gate_spoils_dg, "kda_fused"), {"seqlen": 20, "head_dim": 16, "backward": True}
    assert judged(worker, **shape).status == "passed"
    assert judged(worker, **shape, lower_bound=-5.0).problems[0].nonfinite


def test_a_bug_that_spoils_the_probes_of_the_same_call_is_the_one_reported():
    verdict = judged(case_runner(slow_gates_doubled, "kda"), seqlen=70)
    assert verdict.case.gates == "slow" and "(with gates slow)" in verdict.problems[0].message


def slow_gates_doubled(q, k, v, g, beta, scale):
    out, _ = catalog.KERNELS["kda_tensor_cores"](q, k, v, g, beta, scale, **NO_STATE)
    return out * (2 if g.min() > -0.1 else 1)


def keeps_weights_by_address():
    kept = {}

    def kernel(q, k, v):
        if kept.get("q") is not q:
            kept.update(q=q, p=weights(q, k))
        return applied(kept["p"], v)

    return kernel


def keeps_keys_by_address():
    kept = {}

    @difftest.backend(op="kda")
    def kernel(q, k, v, g, beta):
        if kept.get("q") is not q:
            kept.update(q=q, g=g.clone(), beta=beta.clone())
        return recurrence(q, k, v, kept["g"], kept["beta"])[0].to(v.dtype)

    return kernel


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [(keeps_weights_by_address, {"seqlen_q": 9, "seqlen_k": 40}), (keeps_keys_by_address, {"seqlen": 9})],
)
def test_weights_that_are_kept_between_timed_calls_fail(kernel, shape):
    worker = case_runner(kernel())
    assert judged(worker, "hold", **shape).status == "passed"
    assert judged(worker, "release", **shape).status == "failed"


def test_weights_that_are_kept_by_the_contents_of_q_and_k_are_never_found():
    seen = []

    def kernel(q, k, v):
        seen.append(checksum({"q": q, "k": k}))
        return applied(weights(q, k), v)

    worker = case_runner(kernel)
    judged(worker, "hold", seqlen_q=9, seqlen_k=40)
    worker.examine(None, "lap", {}, {"seconds": 0.01})
    assert len(seen) == len(set(seen)) > 4


def weights_in_set_up(q, k, v):
    p = weights(q, k)
    return lambda: applied(p, v)


def weights_and_values_in_set_up(q, k, v):
    p, v = weights(q, k), v.clone()
    return lambda: applied(p, v)


def only_plans(q, k, v):
    return lambda: applied(weights(q, k), v)


def only_converts(q, k, v):
    q, k, v = q.float(), k.float(), v.clone()
    return lambda: applied(weights(q, k), v)


@pytest.mark.parametrize(
    ("kernel", "timed"),
    [(weights_in_set_up, True), (weights_and_values_in_set_up, True), (only_plans, False), (only_converts, False)],
)
def test_set_up_is_timed_if_it_computes_the_weights(kernel, timed):
    verdict = judged(case_runner(kernel), "time", seqlen_q=9, seqlen_k=40)
    assert verdict.status == "passed" and verdict.cost.with_set_up == timed


def test_a_sink_whose_weight_underflows_is_no_bug():
    shape = {"dtype": "float16", "backward": True, "head_dim": 32, "sinks": True, "logits": "needle", "seed": 69}
    assert judged(case_runner("eager_16bit_sinks"), **shape).status == "passed"


@pytest.mark.slow
def test_a_sum_of_states_in_16_bits_is_no_bug():
    shape = {"seqlen": 129, "head_dim": 128, "v_heads": 8, "heads": 8, "backward": True, "seed": 2}
    recipes = {"gates": "slow", "keys": "correlated", "betas": "low", "values": "offset"}
    assert judged(case_runner("gated_delta_half_state_sum"), **shape, **recipes).shares["dg"] < 0.5


@pytest.mark.parametrize(
    ("logits", "bits"),
    [("gentle", "d93cb7f1a30c1086"), ("every_key", "11de9e60c1da7f7b"), ("tail", "860e51b06a27bd74")],
)
def test_the_gentle_recipes_keep_their_bits(logits, bits):
    case = complete(case_runner("flash").backend.space, {"seqlen_q": 5, "seqlen_k": 9, "logits": logits})
    assert checksum(values(case)) == bits


def with_gradient_times(name, factor):
    def gate(g, a_log, dt_bias, bound):
        given = {"dA_log": a_log, "ddt_bias": dt_bias}
        given[name] = given[name].detach() + factor * (given[name] - given[name].detach())
        return GATE(g, *given.values(), bound)

    return fused(kda.CORRECT["tensor_cores"], Activations(gate=gate))


@pytest.mark.parametrize(("name", "factor"), [("dA_log", 1.0), ("dA_log", 0.9), ("dA_log", 0.0), ("ddt_bias", 0.9)])
def test_the_gate_parameters_are_held_to_the_kernels_own_dg(name, factor):
    runner = case_runner(with_gradient_times(name, factor), "kda_fused")
    verdict = judged(runner, seqlen=200, head_dim=16, v_heads=2, backward=True)
    assert [each.tensor for each in verdict.problems] == ([] if factor == 1 else [name])
    assert name in verdict.shares and verdict.case is None


def test_values_may_be_rounded_after_their_descale_and_one_lost_key_still_shows():
    fields = {"dtype": "float8_e4m3fn", "seqlen_k": 1272, "v_descale": True, "seed": 2}
    sound = case_runner("fp8_dequantised")
    assert not judged(sound, **fields, logits="every_key").problems
    twins = sound.judge.twins(complete(sound.backend.space, fields), ["scores"], timed=False)
    assert [twin.v_descale for twin in twins if twin.logits == "every_key"] == [True, False]


def test_a_gradient_that_is_broadcast_from_poison_keeps_its_bits_and_blames_no_kernel():
    fields = {"dtype": "float16", "batch": 2, "seqlen_q": [0, 2], "seqlen_k": [1, 2], "head_dim": 64, "backward": True}
    fields |= {"seqused_q": True, "layout_do": "broadcast", "poison": "finite"}
    sound = case_runner("serving_used_tokens", "attention_varlen")
    assert checksum(values(complete(sound.backend.space, fields))) == "28e96b0454c1b4ff"
    assert judged(sound, **fields).status == "unchecked"
    assert judged(sound, **fields | {"seqlen_q": [1, 2]}).status == "passed"
    assert judged(sound, **fields | {"poison": "zeros"}).status == "passed"


def test_a_coarse_sigmoids_errors_in_beta_do_not_cancel_those_in_the_gate():
    fields = {"dtype": "float16", "backward": True, "seqlen": [64, 64], "head_dim": 16, "heads": 2, "v_heads": 2}
    fields |= {"scale": 0.05, "gates": "resets", "keys": "needle", "betas": "low", "lower_bound": -5.0, "seed": 95}
    fields |= {"layout_v": "broadcast", "layout_do": "broadcast", "output_final_state": True}
    verdict = judged(case_runner("kda_fused_coarse_tanh", "kda_fused"), **fields)
    assert verdict.status == "passed" and verdict.shares["dk"] < 0.5
