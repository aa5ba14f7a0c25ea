"""`save_case`, and `replay` and `keep` on what it writes."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import difftest
from difftest.core import casefile, tensorfile
from difftest.core.backend import fitted
from difftest.core.errors import UsageError
from difftest.core.settings import Settings
from difftest.operators import OPERATORS, SHIPPED, operator_of
from difftest.operators.capture import capture_of
from difftest.operators.conventions import Conventions
from difftest.operators.linear import records as linear
from difftest.operators.softmax import records as softmax
from difftest.operators.tensors import checksum, values
from difftest.project.targets import Target
from difftest.strategies import inputs
from difftest.strategies.domain import complete, domain
from difftest.worker.serve import describe

KERNELS = Path(__file__).parents[1] / "data" / "captured_kernels.py"
FILE = "model.safetensors"
MARK = 7.0


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape).to(dtype)


def whole(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def qkv(tokens=12, dtype=torch.float16):
    return [normal(1, tokens, 2, 16, dtype=dtype) for _ in range(3)]


@pytest.fixture(autouse=True)
def _seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def replay(cli):
    def run(name, *words, file=FILE):
        done = cli("replay", file, f"{KERNELS}:{name}", "--device=cpu", "--json=run.json", *words)
        assert done.returncode != 2, done.stderr
        return done.returncode, json.loads(Path("run.json").read_text())["results"][0]

    return run


def dense():
    q, k, v = normal(2, 9, 4, 16), normal(2, 9, 2, 16), normal(2, 9, 2, 16)
    v[1, 5, 1, 0] = MARK
    return "attention", (q, k, v), {"causal": True, "do": normal(2, 9, 4, 16)}


def varlen():
    q, k, v = normal(9, 2, 16), normal(14, 2, 16), normal(14, 2, 16)
    v[6, 1, 0], k[13] = MARK, torch.nan
    return "attention_varlen", (q, k, v, whole(0, 2, 2, 9), whole(0, 3, 4, 13)), {}


def paged():
    k, v = normal(9, 4, 2, 16), normal(9, 4, 2, 16)
    v[2, 1, 0, 0], v[8], k[5, 2:] = MARK, torch.nan, torch.nan
    table = whole([1, 5, 8], [7, 4, 2])
    return "attention_decode", (normal(2, 1, 2, 16), k, v, whole(6, 11), table), {}


def kda():
    q, k, v = qkv(7)
    v[0, 4, 1, 0] = MARK
    tensors = q, k / 4, v, -torch.rand(1, 7, 2, 16), torch.rand(1, 7, 2).half()
    return "kda", tensors, {"cu_seqlens": whole(0, 3, 7), "initial_state": torch.randn(2, 2, 16, 16), "do": v.flip(1)}


def pool():
    q, k, v = qkv(4)
    states = torch.randn(6, 2, 16, 16)
    v[0, 2, 1, 0], states[0], q[0, 3] = MARK, torch.nan, torch.nan
    gates = normal(1, 4, 2, 16), normal(1, 4, 2), torch.zeros(2), torch.zeros(2, 16)
    return "kda_decode", (q, k, v, *gates, states, whole(4, 2, -1), whole(0, 1, 3, 4)), {}


def defined():
    q, k, v = qkv(7)
    v[0, 4, 1, 0] = MARK
    return "gla", (q, k, v), {"cu_seqlens": whole(0, 3, 7), "g_head": -torch.rand(1, 7, 2)}


@pytest.mark.slow
@pytest.mark.parametrize(("call", "tokens"), [(dense, 1), (varlen, 1), (paged, 2), (kda, 1), (pool, 1), (defined, 1)])
def test_a_failure_is_cut_down_to_the_token_that_causes_it(replay, call, tokens):
    op, tensors, options = call()
    original = difftest.save_case(FILE, op, *tensors, **options).read_bytes()
    status, result = replay(call.__name__)
    assert status == 0, result
    status, result = replay(f"{call.__name__}_marked")
    [failure] = result["failures"]
    assert (status, failure["kind"], failure["case"]["backward"]) == (1, "mismatch", False)
    small = load_file(failure["case_file"])
    v = small.get("v", small.get("v_cache"))
    assert MARK in v and len(v.flatten(0, -3)) == (4 if call is paged else 1) and v.shape[-2] == 1
    assert failure["case"].get("seqlen_k", tokens) in (tokens, [tokens]) and failure["case"]["batch"] == 1
    assert Path(FILE).read_bytes() == original


@pytest.mark.slow
def test_a_kept_case_fails_under_pytest_until_the_bug_is_out(cli, pytester):
    op, tensors, options = dense()
    pytester.makepyprojecttoml("")
    source = KERNELS.read_text()
    pytester.makepyfile(k=source)
    difftest.save_case(FILE, op, *tensors, **options)
    assert cli("keep", FILE, "k.py:dense_marked", "--device=cpu").returncode == 0
    kept = casefile.load(Path("tests/cases/model.difftest.safetensors"))
    assert (kept.target, kept.recording) == ("k.py:dense_marked", casefile.load(Path(FILE)).recording)
    pytester.runpytest_inprocess("--difftest-device=cpu").assert_outcomes(failed=1)
    pytester.makepyfile(k=source.replace("MARK = 7.0", "MARK = 1e9"))
    pytester.runpytest_inprocess("--difftest-device=cpu").assert_outcomes(passed=1)


@pytest.mark.slow
def test_a_cut_does_not_slide_to_a_kind_of_call_that_the_model_never_made(replay):
    difftest.save_case(FILE, "attention", *qkv(), causal=True)
    case = replay("square_only")[1]["failures"][0]["case"]
    assert (case["seqlen_q"], case["seqlen_k"], case["heads"], case["kv_heads"]) == (5, 5, 1, 1)


@pytest.mark.slow
def test_guards_find_what_the_saved_tensors_do_not_show(replay):
    op, (q, k, v, *rest), _ = paged()
    difftest.save_case(FILE, op, q, k.nan_to_num(), v.nan_to_num(), *rest)
    status, result = replay("paged_reads_unused")
    assert (status, result["failures"][0]["case"]["poison"]) == (1, "nan")


@pytest.mark.slow
def test_strides_are_kept_in_the_terms_of_each_kernel(replay):
    q, k, v = (normal(1, 2, 12, 16).transpose(1, 2) for _ in range(3))
    difftest.save_case(FILE, "attention", q[:, :5].transpose(1, 2).contiguous().transpose(1, 2), k, v, causal=True)
    status, result = replay("heads_first")
    assert (status, result["notes"]) == (0, [])
    status, result = replay("ignores_strides", "--script")
    case = result["failures"][0]["case"]
    assert (status, case["layout_q"], case["layout_k"]) == (1, "head_major", "contiguous")
    assert result["notes"][0].startswith("there is no script")


@pytest.mark.slow
def test_rounding_neither_fails_a_kernel_nor_passes_one_for_nothing(replay):
    q, k, v = qkv(dtype=torch.bfloat16)
    difftest.save_case(FILE, "attention", q + 20, k / 8 + 20, v)
    assert replay("dense")[0] == 0
    status, result = replay("eager")
    assert (status, result["unchecked"]) == (3, 1), result


@pytest.mark.slow
def test_bad_inputs_are_named_and_the_kernel_is_not_blamed(replay):
    q, k, v = qkv()
    difftest.save_case(FILE, "attention", q, k, v.abs(), do=torch.full_like(q, 6e4), causal=True)
    status, result = replay("dense_marked")
    assert status == 3 and "overflows float16, so the kernel is not to blame" in result["reason"]
    k[0, 3, 1, 2] = torch.inf
    difftest.save_case(FILE, "attention", q, k, v)
    status, result = replay("dense_marked")
    assert status == 3 and "`k` already holds NaN or infinity, first at batch 0, key 3, head 1" in result["reason"]


@pytest.mark.slow
def test_a_mask_and_options_reach_the_kernel(replay):
    keep = torch.rand(12, 12) > 0.3
    options = {"window": [4, 2], "softcap": 3, "scale": 0.4, "bias": keep.fill_diagonal_(True)}
    options["do"] = normal(1).expand(1, 12, 2, 16)
    difftest.save_case(FILE, "attention", *qkv(), **options)
    assert load_file(FILE)["bias"].shape == (1, 1, 12, 12)
    assert replay("dense")[0] == 0
    assert "outside what" in replay("dense_marked")[1]["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dense", "paged"])
def test_tensors_on_a_gpu_are_saved_and_cut_down(replay, name):
    op, tensors, options = {"dense": dense, "paged": paged}[name]()
    difftest.save_case(FILE, op, *(x.cuda() for x in tensors), **options)
    status, result = replay(name, "--device=cuda")
    assert status == 0, result
    status, result = replay(f"{name}_marked", "--device=cuda")
    assert status == 1 and result["failures"][0]["case"]["heads"] == 1, result


FEATURES = [
    ("attention", {"block_mask": "random", "block_size": 16}),
    ("attention_varlen", {"seqused_q": True, "seqused_k": True}),
    ("attention_decode", {"k_new": True, "rotary_dim": 16}),
    ("attention_paged", {"kv_dtype": "float8_e4m3fn", "kv_scales": "token", "query_mask": "tree"}),
    ("mla_sparse", {"topk_length": True}),
    ("kda_decode", {"speculative": True, "draft_slots": 3, "seqlen": 3, "state_dtype": "bfloat16"}),
]


@pytest.mark.parametrize(
    ("op", "feature"),
    [(op, {}) for op in (*(each.op for each in (*softmax.FAMILY, *linear.FAMILY)), *SHIPPED)] + FEATURES,
)
def test_every_operator_keeps_its_bits_and_can_be_cut(op, feature):
    operator = operator_of(op)
    space, numerics, capture = operator.space, operator.numerics, capture_of(operator)
    wanted = {**space.probe, "batch": 2, "backward": True, "layout_q": "fused", "scale": 0.3, "seqlen_k": 48}
    wanted |= {"seqlen": 4}
    case = domain(space).nearest(wanted).replace(**feature)
    case = complete(space, case)
    given = numerics.options(case) | inputs(case)
    named = {name: given[name] for name in (*operator.keywords, *operator.incoming.values()) if name in given}
    difftest.save_case(FILE, op, *(given[name] for name in operator.positional), **named)
    [saved] = casefile.load(Path(FILE)).cases()
    for name in (*space.headline, "backward", "scale", "layout_q", *feature.keys() - {"block_mask", "query_mask"}):
        assert saved.get(name) == case.get(name), name
    tensors = values(saved)
    assert checksum(values(case)) == checksum({name: tensors[name] for name in values(case)})

    def halved(size):
        return tuple(map(halved, size)) if isinstance(size, tuple) else range(-(-size // 2))

    tokens = next((name for name in ("seqlen_q", *space.hints.planned_first) if name in case), None)
    cut = capture.cut(saved, tensors, {tokens: halved(saved[tokens])})
    smaller = capture.described_again(saved, cut)
    assert space.cost(smaller) < space.cost(saved)
    assert numerics.reference(numerics.options(smaller) | cut | {"independent": False}, (), Conventions())


def test_a_bug_in_tokens_that_a_sequence_does_not_use_survives_saving_and_cutting(cli):
    (q, k, v), offsets = (normal(24, 2, 16) for _ in range(3)), whole(0, 8, 24)
    k[5:8] = v[5:8] = torch.nan
    difftest.save_case(FILE, "attention_varlen", q, k, v, offsets, offsets, seqused_k=whole(5, 16))
    assert cli("replay", FILE, "difftest.audit.catalog:serving_used_tokens").returncode == 0
    failed = cli("replay", FILE, "difftest.audit.catalog:serving_used_keys_in_whole_vectors")
    assert failed.returncode == 1 and "batch 1" in failed.stdout and "cut down" in failed.stdout


def test_a_replay_puts_back_the_tokens_past_the_last_sequence(replay):
    (q, k, v), offsets = (normal(8, 1, 16) for _ in range(3)), whole(0, 5)
    v[5:] = torch.nan
    difftest.save_case(FILE, "attention_varlen", q, k, v, offsets, offsets)
    assert replay("varlen")[0] == 0
    assert replay("varlen_times_zero")[1]["failures"][0]["kind"] == "mismatch"


def test_a_defined_operators_call_keeps_its_options_and_sizes(monkeypatch):
    monkeypatch.setitem(OPERATORS, "gated", None)

    @difftest.operator(
        sizes={"T": range(1, 300), "D": [16, 32, 64]},
        inputs={"x": "T 2*D"},
        outputs={"out": "T D"},
        options={"activation": ["silu", None], "factor": [None, 0.5]},
    )
    def gated(x, activation, factor):
        gate, value = x.chunk(2, -1)
        return (torch.nn.functional.silu(gate) if activation else gate) * value * (factor or 1)

    x, options = normal(5, 64), {"activation": None, "factor": 0.125}
    difftest.assert_close(gated, gated(x.float(), **options).half(), x, **options)
    with pytest.raises(AssertionError, match="wrong values"):
        difftest.assert_close(gated, gated(x.float(), "silu", 0.125).half(), x, **options)
    [saved] = casefile.load(difftest.save_case(FILE, gated, x, **options)).cases()
    assert (saved["D"], saved["activation"], saved["factor"]) == (32, None, 0.125)
    with pytest.raises(UsageError, match=r"no sizes give 2\*D = 50"):
        difftest.save_case(FILE, gated, normal(5, 50))


def test_sizes_that_no_tensor_shows_are_not_searched_without_end(monkeypatch):
    monkeypatch.setitem(OPERATORS, "doubled", None)

    @difftest.operator(sizes=dict.fromkeys("ABC", range(1, 128)), inputs={"x": "A*B*C"}, outputs={"out": "A*B*C"})
    def doubled(x):
        return 2 * x

    with pytest.raises(UsageError, match="no tensor shows A or B or C alone, and they have over 1,000,000 values"):
        difftest.save_case(FILE, doubled, normal(24))


def test_options_that_do_not_apply_to_a_cache():
    op, tensors, options = paged()
    [saved] = casefile.load(difftest.save_case(FILE, op, *tensors, **options, rotary_interleaved=True)).cases()
    assert not saved.rotary_interleaved
    with pytest.raises(UsageError, match="need an fp8 cache"):
        difftest.save_case(FILE, op, *tensors, **options, k_descale=torch.ones(1), v_descale=torch.ones(1))


def test_a_probe_of_a_captured_case_is_a_generated_one():
    [case] = casefile.load(difftest.save_case(FILE, "attention", *qkv())).cases()
    backend = describe(lambda q, k, v: q, Target("k:f"), Settings(op="attention"), "cpu")
    same = fitted(case, backend).replace(poison="nan", layout_q="padded", causal=False)
    assert checksum(values(same)) == checksum(values(case))
    for other in (case.replace(seed=0), case.replace(logits="gentle")):
        assert other != case and checksum(values(other)) != checksum(values(case))


def test_a_cache_past_the_limit_is_saved_without_its_unused_pages(monkeypatch):
    op, tensors, _ = paged()
    monkeypatch.setattr(tensorfile, "MAX_BYTES", 4000)
    small = load_file(difftest.save_case(FILE, op, *tensors))
    assert len(small["v_cache"]) == 5
    assert small["v_cache"][small["block_table"][1]].equal(tensors[2][tensors[4][1]])
    with pytest.raises(UsageError, match="and the limit is"):
        difftest.save_case(FILE, "attention", *qkv(100))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda q, k, v, n, t: (q, k, v, n, t + 5), "names a page that is not among"),
        (lambda q, k, v, n, t: (q, k, v, n + 9, t), "reaches past the end"),
        (lambda q, k, v, n, t: (q[0], k, v, n, t), "`q` must have the axes"),
        (lambda q, k, v, n, t: (q[..., :8], k, v, n, t), "has 16 for head_dim"),
        (lambda q, k, v, n, t: (q.double(), k, v, n, t), "dtype takes"),
    ],
)
def test_tensors_that_are_no_call_are_refused(change, said):
    op, tensors, _ = paged()
    with pytest.raises(ValueError, match=said):
        difftest.save_case(FILE, op, *change(*tensors))
    assert not Path(FILE).exists()


class _Trap:
    def __reduce__(self):
        return open, ("ran", "w")


def _too_large(path, data):
    with path.open("wb") as file:
        file.truncate(tensorfile.MAX_BYTES * 2)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda path, data: path.write_bytes(data[:-9]), "damaged case file"),
        (lambda path, data: path.write_bytes(b""), "damaged case file"),
        (lambda path, data: path.write_bytes(data[:-1] + bytes([data[-1] ^ 1])), "do not match its checksum"),
        (lambda path, data: path.write_bytes(pickle.dumps(_Trap())), "looks like a pickle"),
        (lambda path, data: torch.save(_Trap(), path), "looks like a pickle"),
        (lambda path, data: save_file({"q": normal(2)}, path), "but no case"),
        (lambda path, data: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path, data: path.unlink(), "cannot read"),
        (_too_large, "larger than the limit of 2 GiB"),
    ],
)
def test_a_bad_file_is_refused(cli, spoil, said):
    path = difftest.save_case(FILE, "attention", *qkv())
    spoil(path, path.read_bytes())
    for command in ("replay", "keep"):
        done = cli(command, FILE, "sdpa.math")
        assert done.returncode == 2 and said in done.stderr
    assert not Path("ran").exists()


@pytest.mark.slow
def test_loading_needs_no_torch():
    difftest.save_case(FILE, "attention", *qkv(dtype=torch.bfloat16))
    load = f"from difftest.core.casefile import load, Path; load(Path({FILE!r})).cases()"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {load}"], check=True)


def test_a_failed_assert_close_says_how_to_save_the_case():
    q, k, v = qkv()
    with pytest.raises(AssertionError, match=r'save_case\("case.safetensors", "attention", q, k, v\)'):
        difftest.assert_close("attention", v, q, k, v)
