"""The measured tolerance passes chunked kernels against a token loop, and still catches small bugs."""

import pytest
import torch

import difftest
from difftest.audit.linear import kda
from difftest.audit.softmax import catalog
from difftest.operators import OPERATORS, space_of
from difftest.operators.shipped.delta_net import delta_net
from difftest.operators.shipped.dplr import dplr
from difftest.operators.shipped.gla import gla
from difftest.operators.shipped.merge_states import merge_states
from difftest.references.linear.plain import plain_kda
from difftest.strategies import inputs
from difftest.strategies.domain import complete

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPE = {"seqlen": 130, "head_dim": 16, "head_dim_v": 16, "backward": True, "output_final_state": True}


def case_of(op, **values):
    return complete(space_of(op), values)


def without_gates(kernel):
    def adapted(q, k, v, beta, output_final_state):
        return kernel(q, k, v, torch.zeros_like(k).float(), beta, 0.25, None, None, output_final_state)

    return adapted


def chunked_gla(q, k, v, g):
    """Its running sum of gates, and the two factors of each decay, are nowhere in the token loop."""
    state, out = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]).float(), []
    for query, key, value, gate in zip(*(x.float().transpose(1, 2).split(16, 2) for x in (q, k, v, g)), strict=True):
        total = gate.cumsum(2)
        up, down = (x.bfloat16().float() for x in (0.25 * query * total.exp(), key * (-total).exp()))
        out.append(up @ state.bfloat16().float() + (up @ down.mT).tril().bfloat16().float() @ value)
        state = total[:, :, -1:].exp().mT * (state + down.mT @ value)
    return torch.cat(out, 2).transpose(1, 2).to(v.dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("keys", "values"), [("normal", "normal"), ("equal", "normal"), ("equal", "offset")])
def test_a_chunked_delta_rule_passes(keys, values, device):
    case = case_of("delta_net", **SHAPE, dtype="float16", values_k=keys, values_v=values)
    tensors, kernel = inputs(case, device=device), without_gates(kda.CORRECT["rounded_heads"])
    leaves = {name: tensors[name].requires_grad_() for name in ("q", "k", "v", "beta")}
    out, _ = kernel(*leaves.values(), False)
    grads = dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], tensors["do"]), strict=True))
    numerics = delta_net.__difftest_operator__.numerics
    expected = numerics.reference(numerics.standardised({**leaves, "do": tensors["do"]}), ["operands"], None)
    found = {"out": out, **{f"d{name}": x for name, x in grads.items()}}
    assert max(expected[name].share(x)[0] for name, x in found.items()) < 0.7


def test_an_outlier_in_a_float32_state_may_have_been_held_in_16_bits():
    def rounded(x):
        return x.bfloat16().float()

    shape = {"seqlen": 1, "batch": 8, "heads": 8, "head_dim": 128, "head_dim_v": 128, "dtype": "bfloat16"}
    tensors = inputs(case_of("gla", **shape, g=True, initial_state=True, values_initial_state="outliers"))
    k, v, decay = tensors["k"][:, 0].float(), tensors["v"][:, 0].float(), tensors["g"][:, 0].exp()
    state = rounded(
        rounded(rounded(tensors["initial_state"]) * rounded(decay)[..., None]) + k[..., None] * v[:, :, None]
    )
    numerics = gla.__difftest_operator__.numerics
    assert numerics.reference(numerics.standardised(tensors), ["operands"], None)["final_state"].share(state)[0] < 0.8


@pytest.mark.parametrize("device", DEVICES)
def test_a_gates_gradient_may_be_lost_to_cancellation_under_strong_gates(device):
    case = case_of("gla", **SHAPE | {"seqlen": 70}, dtype="bfloat16", g=True, values_g="strong")
    assert {"out", "dq", "dk", "dv"} <= difftest.verify(chunked_gla, case, device=device).keys()


@pytest.mark.parametrize("bug", ["scale_slightly_off", "one_write_short", "dstate_decays_more"])
def test_a_small_bug_in_a_kernel_that_rounds_is_caught(bug):
    with pytest.raises(AssertionError, match="wrong values"):
        difftest.verify(without_gates(kda.BUGGY[bug]), case_of("delta_net", **SHAPE), device="cpu")


def test_the_recurrences_agree_with_kda_where_they_overlap():
    case = case_of("dplr", seqlen=[5, 0, 9], heads=2, head_dim=16, head_dim_v=24, cu_seqlens=True, initial_state=True)
    q, _, v, k, _, g, state, offsets = (x.double() if x.is_floating_point() else x for x in inputs(case).values())
    beta, rest = v[..., 0].sigmoid(), {"initial_state": state, "cu_seqlens": offsets, "scale": 0.3}
    written = beta[..., None] * k
    torch.testing.assert_close(
        dplr(q, written, v, k * g.exp(), -written, g, **rest), plain_kda(q, k, v, g, beta, **rest)
    )
    torch.testing.assert_close(delta_net(q, k, v, beta, **rest), plain_kda(q, k, v, 0 * g, beta, **rest))
    torch.testing.assert_close(gla(q, k, v, g, **rest), dplr(q, k, v, k, 0 * k, g, **rest))
    torch.testing.assert_close(gla(q, k, v, g_head=g[..., 0], **rest), gla(q, k, v, g[..., :1].expand_as(g), **rest))


def test_merged_parts_are_attention_over_all_keys():
    scores, v = torch.randn(3, 2, 10).double(), torch.randn(10, 4).double()
    scores[0, :, :6] = scores[1] = -torch.inf

    def attention(keys):
        return (scores[..., keys].softmax(-1) @ v[keys]).nan_to_num(), scores[..., keys].logsumexp(-1)

    torch.testing.assert_close(merge_states(*attention(slice(6)), *attention(slice(6, 10))), attention(slice(10)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_merge_must_survive_two_empty_parts(device):
    def merge(a, a_lse, b, b_lse):
        out, lse = merge_states(a.float(), a_lse, b.float(), b_lse)
        return out.to(a.dtype), lse

    def careless(a, a_lse, b, b_lse):
        weight = (a_lse - b_lse).sigmoid()[..., None]
        return (weight * a + (1 - weight) * b).to(a.dtype)

    case = case_of("merge_states", seqlen=40, backward=True, values_a_lse="some_empty", values_b_lse="some_empty")
    assert {"out", "lse", "da_lse"} <= difftest.verify(merge, case, device=device).keys()
    with pytest.raises(AssertionError, match="all NaN"):
        difftest.verify(careless, case, device=device)


def test_a_backward_pass_may_round_its_scores_anew_under_a_saturated_softmax(monkeypatch):
    monkeypatch.setitem(OPERATORS, "one_head", None)  # so that it is taken out again

    @difftest.operator(
        sizes={"S": range(1, 200), "D": [64]},
        inputs=dict.fromkeys("qkv", "1 S 1 D"),
        outputs={"out": "1 S 1 D"},
    )
    def one_head(q, k, v):
        return torch.einsum("bhqk,bkhd->bqhd", (torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3).softmax(-1), v)

    tensors = inputs(case_of(one_head, S=125, backward=True, values_q="large", values_k="offset", values_v="offset"))
    leaves = {name: tensors[name].requires_grad_() for name in "qkv"}
    out = catalog.CORRECT["flash_scaled_k"](*leaves.values(), scale=0.3)[0]
    grads = dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], tensors["dout"]), strict=True))
    assert max(difftest.assert_close(one_head, out, *leaves.values(), do=tensors["dout"], grads=grads).values()) < 0.8


def test_the_largest_logit_may_get_its_whole_rows_gradient_errors(monkeypatch):
    monkeypatch.setitem(OPERATORS, "long_row", None)

    @difftest.operator(
        sizes={"Sk": range(1, 5000), "D": [16]},
        inputs={"q": "2 D", "k": "Sk D", "v": "Sk D"},
        outputs={"out": "2 D"},
    )
    def long_row(q, k, v):
        return (q @ k.T).softmax(-1) @ v

    def eager(q, k, v):
        scores = q @ k.T
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    numerics = long_row.__difftest_operator__.numerics
    for seed in range(4):
        case = case_of(long_row, dtype="bfloat16", Sk=4193, backward=True, values_q="tiny", values_v="equal", seed=seed)
        tensors = inputs(case)
        expected = numerics.reference(numerics.standardised(tensors), ["operands"], None)["dk"]
        k = tensors["k"].clone().requires_grad_()
        [dk] = torch.autograd.grad(eager(tensors["q"], k, tensors["v"]), k, tensors["dout"])
        assert expected.share(dk)[0] < 1


@pytest.fixture
def forgetting(monkeypatch):
    monkeypatch.setitem(OPERATORS, "forgetting", None)

    @difftest.operator(
        sizes={"T": range(1, 400), "D": [16]},
        inputs={"q": "T D", "k": "T D", "v": "T D", "g": difftest.TensorSpec("T", values=(-5, 0))},
        outputs={"out": "T D"},
    )
    def forgetting(q, k, v, g):
        return forgetting_scores(q, k, g).softmax(-1) @ v

    return forgetting


def forgetting_scores(q, k, g, reach=400):
    total, back = g.double().cumsum(0), torch.arange(len(g))[:, None] - torch.arange(len(g))
    scores = q @ k.T / 4 + (total[:, None] - total).to(q.dtype)
    return scores.masked_fill((back < 0) | (back > reach), -torch.inf)


def test_rounded_weights_are_allowed_though_gentle_inputs_stay_inside_the_float32_tolerance(forgetting):
    def kernel(q, k, v, g):
        scores = forgetting_scores(q.float(), k.float(), g)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return (weights.half().float() @ v.float() / weights.sum(-1, keepdim=True)).half()

    for seed in range(12):
        assert difftest.verify(kernel, case_of(forgetting, T=300, values_k="tiny", values_g="high", seed=seed))


def test_a_range_has_values_close_enough_to_its_end_for_a_gate_to_keep_distant_keys(forgetting):
    def short_sighted(q, k, v, g):
        return (forgetting_scores(q.float(), k.float(), g, reach=256).softmax(-1) @ v.float()).half()

    with pytest.raises(AssertionError, match="wrong values"):
        difftest.verify(short_sighted, case_of(forgetting, T=300, values_g="highest"))


def test_rounded_logits_of_some_hundreds_may_move_a_row_from_key_to_key(monkeypatch):
    monkeypatch.setitem(OPERATORS, "far_keys", None)

    def logits(q, k):
        return q @ k.T - 260

    @difftest.operator(
        sizes={"Sq": range(1, 9000), "Sk": range(1, 200), "D": [40]},
        inputs={"q": "Sq D", "k": "Sk D", "v": "Sk D"},
        outputs={"out": "Sq D"},
    )
    def far_keys(q, k, v):
        return logits(q, k).softmax(-1) @ v

    q, k, v = inputs(case_of(far_keys, dtype="bfloat16", Sq=8000, Sk=8)).values()
    out = logits(q.float(), k.float()).bfloat16().float().softmax(-1) @ v.float()
    numerics = far_keys.__difftest_operator__.numerics
    expected = numerics.reference(numerics.standardised({"q": q, "k": k, "v": v}), ["operands"], None)["out"]
    assert expected.share(out)[0] < 0.5


@pytest.mark.parametrize(
    ("dtype", "gain", "sink", "keys"), [("bfloat16", 60, -torch.inf, 128), ("float16", 0.01, 16.2, 600)]
)
def test_coarse_logits_and_subnormal_weights_are_allowed_for(monkeypatch, dtype, gain, sink, keys):
    monkeypatch.setitem(OPERATORS, "sunk", None)

    def weights(q, k, stored=lambda x: x):
        scores = stored(stored(q @ k.T) * gain)
        return stored(torch.nn.functional.pad(scores, (0, 1), value=sink).softmax(-1)[:, :-1])

    @difftest.operator(
        sizes={"Sq": range(1, 9000), "Sk": range(1, 900), "D": [40]},
        inputs={"q": "Sq D", "k": "Sk D", "v": "Sk D"},
        outputs={"out": "Sq D"},
    )
    def sunk(q, k, v):
        return weights(q, k) @ (v + 8 * (sink > 0))

    q, k, v = inputs(case_of(sunk, dtype=dtype, Sq=4000 if sink < 0 else 50, Sk=keys)).values()
    out = weights(q.float(), k.float(), lambda x: x.to(q.dtype).float()) @ (v.float() + 8 * (sink > 0))
    numerics = sunk.__difftest_operator__.numerics
    expected = numerics.reference(numerics.standardised({"q": q, "k": k, "v": v}), ["operands"], None)["out"]
    assert expected.share(out)[0] < 0.7
