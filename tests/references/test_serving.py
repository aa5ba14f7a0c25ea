"""fp8 caches, masks, appended tokens, unused tokens and top-k indices: references, inputs and wiring."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import difftest
from difftest.audit import catalog
from difftest.core import casefile
from difftest.core.errors import NothingToCheck, UsageError
from difftest.core.settings import Settings
from difftest.engine.plan import Plan
from difftest.engine.reduce import Reducer
from difftest.init.inside import _parameters
from difftest.init.wiring import wirings
from difftest.operators import OPERATORS
from difftest.operators.conventions import Conventions
from difftest.operators.tensors import checksum, values
from difftest.project.targets import Target
from difftest.references.softmax.sparse import mla_sparse
from difftest.repro.replay import replay
from difftest.strategies import cases
from difftest.strategies.common import FP8
from difftest.strategies.domain import complete, domain
from difftest.worker.serve import describe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FEATURES = [
    ("attention", "block_mask!=none and attention_chunk>=0 and block_size=16"),
    ("attention_varlen", "seqused_q=false,true and seqused_k and attention_chunk>=0"),
    ("attention_decode", "kv_dtype=fp8 and kv_scales=none,tensor,head,token and query_mask!=shared"),
    ("attention_decode", "rotary_dim>0 and attention_chunk>=0"),
    ("attention_paged", "kv_dtype=same,fp8 and kv_scales=none,token and query_mask!=none and seqused_q"),
    ("mla_decode", "kv_dtype=fp8 and kv_scales=tensor,token"),
    ("mla_sparse", "kv_dtype=same,fp8 and kv_scales=none,tensor,token and topk<=33"),
]
SHAPE = {"seqlen_q": 20, "seqlen_k": 70, "heads": 4, "poison": "nan"}
PAGES = SHAPE | {"batch": 2, "kv_heads": 2, "page_size": 16, "pages": "shuffled", "causal": True}
CALLS = {
    "serving_masked_flash": SHAPE | {"block_mask": "random", "attention_chunk": 50, "backward": True},
    "serving_used_tokens": SHAPE | {"batch": 2, "seqused_q": True, "seqused_k": True, "backward": True},
    "serving_append": PAGES | {"k_new": True, "rotary_dim": 32},
    "serving_folded_factors": PAGES | {"kv_dtype": FP8, "kv_scales": "head"},
    "serving_dequantised": PAGES | {"kv_dtype": FP8, "kv_scales": "token", "query_mask": "tree", "seqused_q": True},
    "serving_mla_dequantised": PAGES | {"kv_heads": 1, "kv_dtype": FP8, "kv_scales": "tensor"},
    "sparse_flash": SHAPE | {"topk": 32, "selection": "holes", "topk_length": True, "backward": True},
    "sparse_eager": SHAPE | {"topk": 32, "selection": "empty_rows", "topk_length": True},
}
BITS = "a7b1f0ed02e62755"


def backend_of(kernel, op=None):
    return describe(kernel, Target("kernels:kernel"), Settings(op=op), "cpu")


def case_of(name, **changes):
    return complete(backend_of(catalog.KERNELS[name]).space, CALLS[name] | changes)


@pytest.mark.parametrize(("op", "feature"), FEATURES)
@settings(max_examples=10)
@given(data=st.data())
def test_the_plain_reference_agrees_with_the_blocked_one(op, feature, data):
    operator, small = OPERATORS[op], ["seqlen_q<=20", "seqlen_k<=40", "heads<=4", "head_dim<=96"]
    case = data.draw(cases(op, where=[feature, *small, *(["batch<=3"] if operator.space.count else [])]))
    declared = Conventions(grads=tuple(name for name in operator.optional_gradients if name == "sinks"))
    arguments = values(case, declared=declared) | operator.numerics.options(case)
    numerics = operator.called_with(arguments).numerics
    blocked = numerics.reference(arguments, (), declared)
    for name, plain in numerics.exact(arguments, declared).items():
        checked = blocked[name].value.isfinite() & blocked[name].bound.isfinite()
        assert ((plain - blocked[name].value).abs() <= 1e-3 * blocked[name].bound + 1e-12)[checked].all(), name
    assert blocked["out"].value.isfinite().all()


@pytest.mark.parametrize("device", DEVICES)
def test_the_features_keep_their_bits(device):
    made = [values(case_of(name, logits=logits), device) for name in CALLS for logits in ("normal", "needle")]
    assert checksum({f"{index} {name}": x for index, each in enumerate(made) for name, x in each.items()}) == BITS


@pytest.mark.parametrize("selection", OPERATORS["mla_sparse"].space.fields["selection"].values)
def test_indices_are_distinct_and_every_other_row_holds_poison(selection):
    made = values(case_of("sparse_eager", selection=selection))
    rows = [[n for n in row if n >= 0] for row in made["indices"][:, 0].tolist()]
    assert all(len(set(row)) == len(row) for row in rows)
    poisoned = set(made["kv"].isnan().all(-1).nonzero()[:, 0].tolist())
    assert poisoned and poisoned == set(range(70)) - {n for row in rows for n in row}
    counted = [
        max(row[:n], default=-1) >= 0
        for row, n in zip(made["indices"][:, 0].tolist(), made["topk_length"].tolist(), strict=True)
    ]
    assert all(counted) == (selection != "empty_rows")


@pytest.mark.parametrize("name", CALLS)
def test_assert_close_takes_a_correct_result_and_not_one_that_is_2_percent_off(name):
    kernel, case = catalog.KERNELS[name], case_of(name)
    backend, operator = backend_of(kernel), OPERATORS[case.op]
    made = values(case, declared=Conventions()) | operator.numerics.options(case)
    inputs = [made[each] for each in operator.positional]
    options = {each: made[each] for each in backend.keywords if each in made}
    own = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
    leaves = {
        n: x.requires_grad_()
        for n, x in zip(operator.positional, own, strict=True)
        if case.backward and n in operator.gradients
    }
    out = kernel(*own, **options)
    out = out[0] if isinstance(out, tuple) else out
    if leaves:
        out.backward(made["do"])
        options |= {"do": made["do"], "grads": {each: x.grad for each, x in leaves.items()}}
    caches = [None, *own[1:3]] if case.get("k_new") else []
    shares = difftest.assert_close(case.op, [out, *caches], *inputs, **options)
    assert len(shares) == 1 + len(leaves) + len(caches[1:])
    with pytest.raises(AssertionError, match="wrong values in out"):
        difftest.assert_close(case.op, [out * 1.02, *caches], *inputs, **options)


def test_the_reference_does_not_copy_the_keys_for_each_head():
    q, kv = torch.randn(2, 128, 64).bfloat16(), torch.randn(512, 1, 64).bfloat16()
    with torch.profiler.profile(profile_memory=True) as profile:
        mla_sparse(q, kv, torch.arange(512).expand(2, 1, -1), 64, roundings=["scaled_q"], independent=True)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 8 * 2 * 128 * 512


def test_indices_that_break_the_contract_are_refused():
    q, kv = torch.ones(1, 1, 32).half(), torch.ones(4, 1, 32).half()
    for row in ([1, 1], [0, 4]):
        with pytest.raises(UsageError, match="distinct rows of the 4"):
            difftest.assert_close("mla_sparse", q, q, kv, torch.tensor([[row]]), 32)


@pytest.mark.parametrize("op", ["attention", "attention_varlen", "attention_decode", "attention_paged", "mla_decode"])
def test_a_kernel_that_names_no_feature_gets_the_cases_that_it_would_without_them(op):
    space, run = OPERATORS[op].space, Settings(op=op)
    rare = {each.name for each in space.field_list if each.needs is not None}
    without = replace(
        space,
        field_list=tuple(each for each in space.field_list if each.name not in rare),
        rules=tuple(rule for rule in space.rules if not any(name in rule for name in rare)),
        classes={name: table for name, table in space.classes.items() if name not in rare},
    )
    plans = [
        Plan(backend_of(lambda *tensors: None, op), domain(each, large=True), run, 1, []) for each in (space, without)
    ]
    for index in range(4):
        case, bare = (plan.case(index) for plan in plans)
        assert case == bare.replace(**{name: space.fields[name].plain for name in rare})
        assert plans[0].near(case, index).items() >= plans[1].near(bare, index).items()


def test_a_feature_counts_only_with_all_its_keywords():
    tiled = backend_of(lambda q, k, v, block_size=64, block_m=16: q, "attention")
    assert (tiled.keywords, tiled.warnings) == ((), ())
    with pytest.raises(NothingToCheck, match="does not name `block_mask`"):
        tiled.domain(Settings(where=("block_mask=random",)))
    with pytest.raises(UsageError, match="name all of block_mask, block_size"):
        backend_of(lambda q, k, v, block_mask: q, "attention")
    masked = backend_of(lambda q, k, v, block_mask, block_size: q, "attention")
    assert "random" in masked.domain(Settings()).pools["block_mask"]


def test_shrinking_keeps_what_a_feature_needs():
    case = case_of("serving_append", rotary_interleaved=True)
    reducer = Reducer(
        case,
        backend_of(catalog.KERNELS["serving_append"]).domain(Settings()),
        lambda each: each.rotary_interleaved and each.seqlen_q > 2,
    )
    reducer.run()
    best = reducer.best
    assert (best.k_new, best.rotary_dim, best.seqlen_q, best.seqlen_k) == (True, 16, 3, (3,))


def test_init_wires_features_by_their_libraries_names():
    def with_kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, page_table=None, attention_chunk=0): ...
    def sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None): ...
    def tiled(q, k, v, block_size=64): ...

    decode, sparse, dense = (wirings("f", list(_parameters(f)), None, {})[0] for f in (with_kvcache, sparse_fwd, tiled))
    assert [decode.passed[name].source for name in ("k", "v", "attention_chunk")] == [
        "k_new",
        "v_new",
        "attention_chunk or 0",
    ]
    assert (sparse.op, sparse.passed["d_v"].uses, sparse.passed["attn_sink"].uses) == (
        "mla_sparse",
        "head_dim_v",
        "sinks",
    )
    assert "block_size" not in dense.passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "correct", "changes"),
    [
        ("serving_stores_unrotated_keys", "serving_append", {}),
        (
            "sparse_descale_of_first_row",
            "sparse_flash",
            {"backward": False, "topk_length": False, "kv_dtype": FP8, "kv_scales": "token"},
        ),
    ],
)
def test_a_script_fails_the_bug_and_passes_a_correct_kernel(bug, correct, changes, tmp_path):
    saved = casefile.CaseFile(format=1, case=dict(case_of(correct, **changes)))
    target, run = Target(f"{catalog.__name__}:{bug}"), Settings(device="cpu", out=tmp_path)
    result = replay(saved, Path("case.json"), target, run, script=True).result
    assert result.status == "failed" and "fails too" in result.notes[-1]
    script = tmp_path / "scripts" / "case.py"
    script.write_text(script.read_text().replace(bug, correct))
    assert subprocess.run([sys.executable, script]).returncode == 0
