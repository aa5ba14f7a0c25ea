"""`kda_fused` and `gated_delta`: their values, their bounds, and what their probes grant."""

from itertools import cycle
from pathlib import Path

import pytest
import torch

import difftest
from difftest.audit.linear.kda_fused import BUGGY, CORRECT, FLASH_LIMITS, GATED_BUGGY, GATED_CORRECT
from difftest.core import casefile
from difftest.core.declare import Declaration
from difftest.core.errors import UsageError
from difftest.core.settings import Settings
from difftest.operators import OPERATORS
from difftest.operators.numerics import Probe
from difftest.operators.tensors import checksum, values
from difftest.project.targets import Target
from difftest.references.linear.activations import gate
from difftest.repro.replay import replay
from difftest.strategies import noise
from difftest.strategies.domain import complete
from difftest.strategies.linear.space import KDA_FUSED
from difftest.strategies.linear.values import BETAS, GATES, KEYS, VALUES

neumann = BUGGY["half_neumann_inverse"]

NEEDS = {
    "recurrent": set(),
    "tensor_cores": {"chunks", "activations"},
    "half_activations": {"chunks", "activations"},
    "half_state": {"chunks", "state"},
    "half_state_sum": {"chunks"},
    "tanh": {"chunks", "activations", "state", "tanh"},
    "coarse_tanh": {"chunks", "activations", "coarse_tanh"},
}
RECIPES = [
    {"gates": gates, "keys": keys, "betas": betas, "values": sizes, "dtype": dtype, "seed": seed}
    | {"norms": norms, "gate_params": parameters, "lower_bound": bound}
    for seed, gates, keys, betas, sizes, dtype, norms, parameters, bound in zip(
        range(12),
        cycle(GATES),
        cycle(KEYS),
        cycle(BETAS),
        cycle(VALUES[::-1]),
        cycle(("bfloat16", "float16", "float16")),
        cycle(("mixed", "small", "large", "normal", "normal")),
        cycle(("uniform", "model", "wide", "zero", "model", "wide", "uniform")),
        cycle((-5.0, -5.0, 0.0, -1.0, 0.0)),
    )
]


def case_of(op="kda_fused", **fields):
    plain = {"dtype": "bfloat16", "seqlen": 70, "head_dim": 24, "head_dim_v": 16, "gate_min": -20.0}
    plain |= dict.fromkeys(("backward", "initial_state", "output_final_state"), True)
    return complete(
        OPERATORS[op].space, {name: x for name, x in (plain | fields).items() if name in OPERATORS[op].space.fields}
    )


def call(kernel, case, x):
    operator = OPERATORS[case.op]
    leaves = {name: x[name].detach().requires_grad_() for name in operator.differentiated(Declaration()) if name in x}
    options = {"initial_state": None, "cu_seqlens": x.get("cu_seqlens"), **operator.numerics.options(case)}
    results = kernel(**options | leaves)
    found = dict(zip(("out", "final_state"), results, strict=True))
    if case.backward:
        gradients = torch.autograd.grad(results, list(leaves.values()), [x["do"], x["dfinal_state"]])
        found |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return found


def plain_kernel(case):
    return lambda output_final_state, **others: OPERATORS[case.op].numerics.plain(**others)


def arguments(case):
    operator = OPERATORS[case.op]
    return values(case) | operator.numerics.options(case) | {"independent": operator.numerics.independent(case)}


def reference(case, roundings=(), **changes):
    operator = OPERATORS[case.op]
    return operator.numerics.reference(
        arguments(case) | changes, set(roundings) & set(operator.numerics.roundings), Declaration()
    )


def share(expected, found):
    return max(expected[name].share(x)[0] for name, x in found.items())


@pytest.mark.parametrize(("op", "bound"), [("kda_fused", 0.0), ("kda_fused", -2.5), ("gated_delta", 0.0)])
def test_values_and_gradients_are_those_of_the_token_loop_in_scripts(op, bound):
    shape = {"varlen": True, "seqlen": (67, 0, 3), "heads": 2, "v_heads": 4}
    case = case_of(op, **shape, lower_bound=bound, norms="mixed", gates="mixed", gate_params="wide")
    wide = {name: x.double() if x.is_floating_point() else x for name, x in values(case).items()}
    found, expected = call(plain_kernel(case), case, wide), reference(case)
    assert set(found) == set(expected)
    for name, x in found.items():
        torch.testing.assert_close(expected[name].value, x, rtol=1e-9, atol=1e-11 * float(x.detach().abs().max()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "recipe"),
    [
        *(("kda_fused", each) for each in RECIPES[:7]),
        ("kda_fused", {"gates": "strong", "gate_params": "low", "dtype": "float16"}),
        *(("gated_delta", each) for each in RECIPES[:4]),
    ],
)
def test_sound_kernels_are_within_bounds(op, recipe):
    case = case_of(op, **recipe)
    for name, kernel in (CORRECT if op == "kda_fused" else GATED_CORRECT).items():
        expected = reference(case, NEEDS[name])
        assert share(expected, call(kernel, case, values(case))) <= 1, name
        assert all(each.bound.isfinite().all() for each in expected.values())


@pytest.mark.parametrize("op", ["kda_fused", "gated_delta"])
def test_sequences_with_no_tokens_pass_their_state_through(op):
    case = case_of(op, varlen=True).replace(seqlen=(0, 0))
    assert reference(case, NEEDS["tanh"])["final_state"].value.equal(values(case)["initial_state"].double())


def test_an_error_along_one_key_is_well_within_the_bound_on_dq():
    recipes = {"gates": "resets", "keys": "correlated", "values": "offset", "gate_params": "wide", "lower_bound": -1.0}
    case = case_of(seqlen=58, head_dim=144, head_dim_v=24, scale=0.05, initial_state=False, seed=60, **recipes)
    found = call(CORRECT["tensor_cores"], case, values(case))
    assert reference(case, NEEDS["tensor_cores"])["dq"].share(found["dq"])[0] < 0.6


SLOW = {"gates": "slow", "betas": "low"}
TRIGGERS = {
    "half_neumann_inverse": {"keys": "correlated", "betas": "high", "gates": "slow", "lower_bound": -5.0},
    "epsilon_outside_root": {"norms": "small"},
    "epsilon_too_large": {"norms": "small"},
    "half_squares": {"norms": "large"},
    "zero_query": {"norms": "mixed"},
    "bound_as_clamp": {"lower_bound": -1.0},
    "bound_fixed": {"lower_bound": -2.5},
    "bias_after_rate": {"lower_bound": -5.0},
    "softplus_overflows": {"gates": "strong", "gate_params": "low", "v_heads": 1, "heads": 1},
    "softplus_cut_early": {"gate_params": "wide", "v_heads": 4, "dtype": "float16"},
    "half_softplus": SLOW | {"gate_params": "model"},
    "rate_of_first_heads": {"v_heads": 5},
    "beta_clamped": {"betas": "binary"},
    "dq_misses_epsilon": {"norms": "small"},
    "dA_log_of_softplus": SLOW | {"lower_bound": -5.0},
    "dA_log_in_base_two": SLOW,
    "ddt_bias_first_row": SLOW | {"batch": 2},
    "ddt_bias_whole_tiles": SLOW | {"seqlen": 60},
    "factored_decay": {"gates": "strong"},
    "one_decay_skipped": {"seqlen": 130, "v_heads": 4},
    "padding_decays": {"v_heads": 4},
    "dg_misses_state": SLOW,
    "dg_slightly_off": SLOW | {"dtype": "float16"},
    "dg_first_tile": {"head_dim": 72},
    "gate_of_even_head": {"v_heads": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "name"), [*(("kda_fused", name) for name in BUGGY), *(("gated_delta", name) for name in GATED_BUGGY)]
)
def test_faults_are_outside_the_loosest_bounds_that_need_no_probe(op, name):
    case, kernel = case_of(op, **TRIGGERS.get(name, {})), (BUGGY if op == "kda_fused" else GATED_BUGGY)[name]
    assert share(reference(case, OPERATORS[op].numerics.possible(case.dtype)), call(kernel, case, values(case))) > 1


@pytest.mark.slow
def test_where_flashkda_loses_accuracy_the_right_answer_is_the_token_loops():
    case = case_of(seqlen=1000, head_dim=128, head_dim_v=128, lower_bound=-5.0, backward=False, gate_params="zero")
    x, noise = values(case), torch.Generator().manual_seed(0)
    shared = torch.randn(128, generator=noise)
    for name, mean, spread in (("k", shared, 0.5), ("g", -7.0, 1.0), ("beta", 3.0, 1.0)):
        x[name] = (mean + spread * torch.randn(x[name].shape, generator=noise)).to(x[name].dtype)
    expected = reference(case, ("chunks", "state", "activations"), **x)
    loop = call(plain_kernel(case), case, {name: each.double() for name, each in x.items()})
    torch.testing.assert_close(expected["out"].value, loop["out"].detach(), rtol=1e-9, atol=1e-12)
    assert share(expected, call(CORRECT["tensor_cores"], case, x)) <= 1 < share(expected, call(neumann, case, x))


def test_a_check_within_flashkdas_limits_finds_the_neumann_inverse_unaided(checked):
    result = checked(f"{__file__}:neumann", op="kda_fused", where=FLASH_LIMITS, fail_fast=True, shrink_budget=0)
    [failure] = result.failures
    assert failure.kind == "mismatch" and failure.case["keys"] != "normal"


@pytest.mark.parametrize(("name", "dtype"), [*((name, "bfloat16") for name in CORRECT), ("tanh", "float16")])
def test_probes_grant_what_a_kernel_needs_and_no_more(name, dtype):
    def run(case):
        found, exact = call(CORRECT[name], case, values(case)), reference(case)
        errors = {key: float((x.detach() - exact[key].value).square().mean().sqrt()) for key, x in found.items()}
        return Probe(errors, lambda roundings: share(reference(case, roundings), found) <= 1, shares=None, excess=None)

    assert (
        OPERATORS["kda_fused"].numerics.allowed_roundings(case_of(backward=False, dtype=dtype), run, lambda case: True)
        == NEEDS[name]
    )


@pytest.mark.parametrize(
    ("name", "words"), [("bound_as_clamp", "as a clamp"), ("epsilon_outside_root", "epsilon outside the root")]
)
def test_a_misreading_is_named(name, words):
    case = case_of(backward=False, **TRIGGERS[name])
    out = call(BUGGY[name], case, values(case))["out"]
    common_bugs = OPERATORS[case.op].numerics.common_bugs(case, arguments(case))
    misread = ((text, reference(case, ["chunks"], **changes)["out"]) for text, changes in common_bugs)
    [matched] = [text for text, expected in misread if expected.bound.isfinite().all() and expected.share(out)[0] <= 1]
    assert words in matched


def test_assert_close():
    case = case_of(lower_bound=-5.0, initial_state=False)
    x = values(case)
    found, inputs = call(CORRECT["tanh"], case, x), [x[name] for name in OPERATORS[case.op].positional]
    backward = {"do": x["do"], "dfinal_state": x["dfinal_state"], "grads": {"A_log": found["dA_log"], "g": found["dg"]}}
    assert "dA_log" in difftest.assert_close(case.op, found["out"], *inputs, lower_bound=-5.0, **backward)
    with pytest.raises(AssertionError, match="wrong values in out"):
        difftest.assert_close(case.op, found["out"], *inputs)
    with pytest.raises(UsageError, match="lower_bound must be negative"):
        difftest.assert_close(case.op, found["out"], *inputs, lower_bound=5.0)
    with pytest.raises(UsageError, match=r"dt_bias must have shape \[1, 24\], not \[24\]"):
        difftest.assert_close(case.op, found["out"], *inputs[:-1], x["dt_bias"].flatten())
    with pytest.raises(UsageError, match=r"g must have shape \[1, 70, 1\]"):
        difftest.assert_close("gated_delta", found["out"], *inputs[:5])


def test_the_plain_case_has_the_inputs_of_public_benchmarks():
    x = values(complete(KDA_FUSED, {"seqlen": 200, "heads": 32, "v_heads": 32, "head_dim": 16, "lower_bound": -5.0}))
    for name in ("q", "k", "v", "g", "beta"):
        assert abs(x[name].float().mean()) < 0.05 and abs(x[name].float().std() - 1) < 0.05
    for name in ("A_log", "dt_bias"):
        assert 0 <= x[name].min() < 0.15 and 0.85 < x[name].max() < 1


@pytest.mark.parametrize("parameters", KDA_FUSED.fields["gate_params"].values)
def test_raw_gates_give_what_their_recipes_say(parameters):
    def gates(recipe, bound, gate_min=-20.0):
        x = values(case_of(gates=recipe, lower_bound=bound, gate_min=gate_min, gate_params=parameters, v_heads=4))
        return gate(x["g"].double(), x["A_log"].double(), x["dt_bias"].double(), bound or None)

    for bound in (0.0, -5.0):
        assert 50 < -1 / gates("slow", bound).mean() < 1000
        assert gates("none", bound).min() > -1e-12
        assert gates("strong", bound).median() < 0.9 * (bound or -20)
    assert all(gates(recipe, 0.0, least).min() >= least for recipe in GATES for least in (-20.0, -1.0, -0.001))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("piece", [2**17, 500])
def test_bits_are_pinned_whatever_the_size_of_a_piece(device, piece, monkeypatch):
    monkeypatch.setitem(noise._PIECE_ELEMENTS, device, piece)
    sums = [
        checksum(
            {
                str(n): torch.cat([x.flatten().double() for x in values(case_of(op, **recipe), device).values()])
                for n, recipe in enumerate(RECIPES)
            }
        )
        for op in ("kda_fused", "gated_delta")
    ]
    assert sums == ["8815dce8534ac649", "c80111c1f724e8fc"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernel"), [("subnormal-dbeta", "kda_fused_half_activations"), ("drifting-dg", "gated_delta_tensor_cores")]
)
def test_a_rare_but_sound_error_passes(name, kernel):
    """A 16-bit sigmoid rounds a subnormal dbeta twice. In a running sum, many tokens share one unlucky error."""
    path = Path(__file__).parents[1] / "data" / f"{name}.json"
    sound = Target(f"difftest.audit.catalog:{kernel}")
    assert replay(casefile.load(path), path, sound, Settings(device="cpu")).result.status == "passed"
