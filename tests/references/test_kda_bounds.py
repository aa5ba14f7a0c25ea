"""Sound KDA kernels stay within the bounds, and faulty ones do not."""

from itertools import product
from typing import Any

import pytest
import torch
from torch import Tensor

from difftest.audit.linear import kda_kernels
from difftest.audit.linear.kda import BUGGY, CORRECT, OF_SIZE
from difftest.audit.linear.kda_kernels import Kernel, Site, Style
from difftest.references.expected import Expected
from difftest.references.linear.kda import LADDER, kda
from difftest.strategies.case import Case
from difftest.strategies.linear import values
from difftest.strategies.linear.values import BETAS, GATES, KEYS, STATE_PROBE, VALUES

PLAIN = Case(
    {"dtype": "bfloat16", "backward": True, "varlen": False, "seqlen": (130,), "heads": 1, "v_heads": 1, "head_dim": 32}
    | {"head_dim_v": 16, "scale": None, "initial_state": True, "output_final_state": True, "seed": 3}
    | {"gate_min": -20.0, "gates": "slow", "keys": "normal", "betas": "normal", "values": "normal"}
)
SHAPES: list[dict[str, Any]] = [
    {"seqlen": (140,)},
    {"seqlen": (1, 1), "head_dim": 128, "scale": 2.0},
    {"varlen": True, "seqlen": (0, 65, 7), "v_heads": 3, "head_dim": 24, "scale": 0.02},
    {"seqlen": (40,), "heads": 2, "v_heads": 2, "head_dim_v": 56, "initial_state": False},
    {"seqlen": (129,), "head_dim": 16, "output_final_state": False, "gate_min": -5.0},
]
RECIPES = [
    PLAIN.replace(
        gates=gates, keys=keys, betas=BETAS[n % 5], values=VALUES[(n + n // 5) % 5], **SHAPES[(n + 2 * (n // 5)) % 5]
    )
    for n, (gates, keys) in enumerate(product(GATES, KEYS))
]
# With equal keys and no decay, the inverse's entries all round the same way, and the errors meet at a chunk's end.
RECIPES += [
    PLAIN.replace(gates="none", keys="equal", betas="high", values="offset", head_dim=16, seqlen=(61,), seed=3275929718)
]
RUNGS = {"recurrent": 0, "chunked": 0, "half_state": -1, "half_neumann_inverse": -1}  # the others are on rung 1


def call(kernel: Kernel, case: Case, x: dict[str, Tensor]) -> dict[str, Tensor]:
    names = ("q", "k", "v", "g", "beta", "initial_state")
    leaves = {name: x[name].detach().requires_grad_() for name in names if name in x}
    options = {"cu_seqlens": x.get("cu_seqlens"), "output_final_state": case.output_final_state}
    out, final = kernel(**{"initial_state": None} | leaves, scale=case.scale or case.head_dim**-0.5, **options)
    found = {"out": out} if final is None else {"out": out, "final_state": final}
    if case.backward:
        incoming = [x["do" if name == "out" else "dfinal_state"] for name in found]
        gradients = torch.autograd.grad(list(found.values()), list(leaves.values()), incoming)
        found |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return found


def reference(case: Case, rung: int) -> dict[str, Expected]:
    roundings = ((), *LADDER[getattr(torch, case.dtype)])[rung]
    x = values.inputs(case)
    return kda(**x, scale=case.scale, roundings=roundings, independent=values.independent(case))


def share(expected: dict[str, Expected], found: dict[str, Tensor]) -> float:
    return max(expected[name].share(x)[0] for name, x in found.items())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("case", RECIPES, ids=lambda c: f"{c.gates}-{c['keys']}-{c.betas}-{c['values']}")
def test_sound_kernels_are_within_bounds(case: Case, dtype: str) -> None:
    case = case.replace(dtype=dtype)
    expected = {rung: reference(case, rung) for rung in (0, 1, -1)}
    x = values.inputs(case)
    for name, kernel in CORRECT.items():
        assert share(expected[RUNGS.get(name, 1)], call(kernel, case, x)) <= 1, name
    assert all(y.bound.isfinite().all() and (y.bound > 0).all() for y in expected[-1].values())
    assert expected[-1]["out"].rejects_zeros()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_tensor_cores_do_not_reach_the_strict_grade(dtype: str) -> None:
    case = PLAIN.replace(dtype=dtype)
    assert share(reference(case, 0), call(CORRECT["tensor_cores"], case, values.inputs(case))) > 1


def merging_in_tf32() -> Kernel:
    """Like FLA 0.5, builds the inverse from those of its diagonal tiles by TF32 products."""
    kept: list[Tensor] = []

    def keep(overlaps: Tensor, site: Site) -> Tensor:
        kept.append(overlaps)
        return overlaps

    def merge(exact: Tensor, site: Site) -> Tensor:
        def dot(a: Tensor, b: Tensor) -> Tensor:
            return site.operand(a) @ site.operand(b)

        inverse = exact.clone()
        a, x = ([row.split(16, -1) for row in matrix.split(16, -2)] for matrix in (kept.pop(), inverse))
        for i in range(1, len(x)):
            x[i][i - 1].copy_(-dot(dot(x[i][i], a[i][i - 1]), x[i - 1][i - 1]))
            for j in range(i - 1):
                x[i][j].copy_(-dot(x[i][i], torch.stack([dot(a[i][n], x[n][j]) for n in range(j, i)]).sum(0)))
        return inverse

    return kda_kernels.kernel(Style(tensor_cores=True, taps={"overlaps": keep, "inverse": merge}))


@pytest.mark.parametrize(
    "changes",
    [
        {"keys": "correlated", "gates": "normal", "gate_min": -1.0, "seqlen": (58, 58, 58), "v_heads": 5, "seed": 71},
        {"seqlen": (20,), "heads": 2, "v_heads": 2, "head_dim": 64, "initial_state": False, "seed": 295374},
        {"seqlen": (64,), "heads": 2, "v_heads": 2, "head_dim": 128, "seed": 236024},
    ],
    ids=["correlated", "equal-two-tiles", "equal-four-tiles"],
)
def test_an_inverse_merged_in_tf32_is_well_within_bounds(changes: dict[str, Any]) -> None:
    case = PLAIN.replace(dtype="float16", scale=1.0, gates="none", keys="equal", betas="one", values="offset")
    case = case.replace(**changes)
    expected = reference(case, 1)
    for name, found in call(merging_in_tf32(), case, values.inputs(case)).items():
        assert expected[name].summary(found).max() < 0.7, name


def test_a_rounded_gradient_of_the_inverse_is_well_within_bounds() -> None:
    """As after `out.sum().backward()`, with similar keys and values."""
    case = PLAIN.replace(gates="resets", gate_min=-1.0, keys="correlated", betas="one", values="offset", seed=1)
    case = case.replace(seqlen=(320,), heads=2, v_heads=2, head_dim=128, head_dim_v=128)
    case = case.replace(initial_state=False, output_final_state=False)
    x = values.inputs(case)
    x["do"] = torch.full_like(x["do"], 0.9)
    assert share(kda(**x, roundings=("chunks",)), call(CORRECT["through_inverse"], case, x)) < 0.5


def test_the_state_probe_shows_only_a_rounded_state() -> None:
    case = PLAIN.replace(**STATE_PROBE, backward=False)
    x = values.inputs(case)
    kept = {name for name, f in CORRECT.items() if torch.equal(call(f, case, x)["final_state"], x["initial_state"])}
    assert set(CORRECT) - kept == {"half_state"}


def test_bounds_are_the_same_each_time_and_leave_the_global_generator_alone() -> None:
    before = torch.get_rng_state()
    first, second = reference(PLAIN, -1), reference(PLAIN, -1)
    assert all(torch.equal(first[name].bound, second[name].bound) for name in first)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_rms_test_sees_what_no_element_shows() -> None:
    expected = reference(PLAIN, 1)["out"]
    worst, trend = expected.share(expected.value + 0.5 * expected.bound)
    assert worst > 1
    assert trend is not None


TRIGGERS: dict[str, dict[str, Any]] = {
    "last_write_dropped": {"seqlen": (65,)},
    "last_channels_dropped": {"head_dim": 56},
    "long_sequence": {"seqlen": (577,), "backward": False},
    "state_decays_more": {"betas": "low"},
    "one_write_short": {"keys": "needle"},
    "one_decay_skipped": {"gates": "normal"},
    "half_neumann_inverse": {"keys": "correlated", "betas": "high", "head_dim": 128, "backward": False},
    "factored_decay": {"gates": "strong"},
    "gates_clamped": {"gates": "strong"},
    "slow_gates_lost": {"betas": "low"},
    "half_gate_sums": {"gates": "resets"},
    "state_through_float16": {"values": "tiny"},
    "empty_loses_state": {"varlen": True, "seqlen": (3, 0)},
    "state_after_empty": {"varlen": True, "seqlen": (0, 3)},
    "state_transposed": {"head_dim_v": 32},
    "recall_unscaled": {"scale": 0.2},
    "wide_values": {"varlen": True, "head_dim_v": 40},
    "heads_cycled": {"heads": 2, "v_heads": 4},
    "dfinal_state_ignored": {"seqlen": (64,)},
    "dg_misses_last_token": {"varlen": True, "seqlen": (3, 5)},
    "dg_slightly_off": {"gates": "normal", "betas": "low"},
    "dbeta_first_tile": {"head_dim": 72},
    "dk_odd_group": {"v_heads": 3},
    "backward_default_scale": {"scale": 0.2},
    "dstate_decays_more": {"betas": "low"},
    "dbeta_lost_at_zero": {"betas": "binary"},
}
OF_MEMORY = {"head_stride_ignored", "reads_past_gates", "initial_state_overwritten", "stale_offsets"}


@pytest.mark.parametrize("name", sorted(set(BUGGY) - OF_MEMORY - set(OF_SIZE)))
def test_faults_are_outside_the_bounds(name: str) -> None:
    case = PLAIN.replace(**TRIGGERS.get(name, {}))
    assert share(reference(case, RUNGS.get(name, 1)), call(BUGGY[name], case, values.inputs(case))) > 1


def test_faults_of_memory_need_more_than_dense_inputs_and_one_call() -> None:
    case = PLAIN.replace(varlen=True, seqlen=(3, 20), v_heads=2, head_dim=24)
    x, expected = values.inputs(case), reference(case, 1)
    for name in OF_MEMORY:
        assert share(expected, call(BUGGY[name], case, values.inputs(case))) <= 1, name

    def padded(y: Tensor, filler: float) -> Tensor:
        return torch.nn.functional.pad(y, (0, 8), value=filler)[..., :-8]

    assert share(expected, call(BUGGY["head_stride_ignored"], case, x | {"v": padded(x["v"], 0.0)})) > 1
    assert share(expected, call(BUGGY["reads_past_gates"], case, x | {"g": padded(x["g"], 1e4)})) > 1
    other = case.replace(seqlen=(20, 3))
    assert share(reference(other, 1), call(BUGGY["stale_offsets"], other, values.inputs(other))) > 1
    call(BUGGY["initial_state_overwritten"], case, x)
    assert not torch.equal(x["initial_state"], values.inputs(case)["initial_state"])
