import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from difftest.core import casefile
from difftest.core.settings import Settings
from difftest.core.verdict import failed
from difftest.project.targets import Target
from difftest.repro import run_script
from difftest.repro.replay import replay

pytestmark = pytest.mark.slow

CATALOG = "difftest.audit.catalog"
ODD = {"backward": True, "heads": 2, "head_dim": 16, "layout_k": "padded", "poison": "nan"}


@pytest.mark.parametrize(
    ("faulty", "sound", "case"),
    [
        (
            "dk_default_scale",
            "eager_float32",
            {"op": "attention", "seqlen_q": 9, "seqlen_k": 5, "causal": True, "scale": 1.0, "shift": -24},
        ),
        (
            "varlen_next_key_leaks",
            "varlen_flash",
            {"op": "attention_varlen", "seqlen_q": [3, 0, 4], "seqlen_k": [16, 2, 6], "logits": "needle"},
        ),
        (
            "mla_scale_from_latent",
            "mla_float16_lse",
            {"op": "mla_decode", "seqlen_k": [9, 0], "page_size": 4, "pages": "wide", "layout_kv": "padded"},
        ),
        (
            "serving_chunk_of_query_index",  # which has no backward pass
            "serving_masked_flash",
            {"op": "attention", "seqlen_q": 2, "seqlen_k": 6, "attention_chunk": 4},
        ),
        (
            "kda_backward_default_scale",
            "kda_chunked",
            {"op": "kda", "seqlen": 9, "v_heads": 2, "initial_state": True, "scale": 1.0},
        ),
        (
            "decode_lengths_cached_by_address",
            "decode_eager",
            {"op": "attention_decode", "seqlen_k": [9, 2], "pages": "wide", "poison": "zeros", "calls": "refill"},
        ),
        (
            "kda_decode_state_cached",
            "kda_decode_recurrent",
            {"op": "kda_decode", "seqlen": [1, 1], "backward": False, "v_heads": 2, "padded": "last", "calls": "steps"},
        ),
    ],
)
def test_a_script_fails_with_the_faulty_kernel_and_passes_with_a_sound_one(tmp_path, faulty, sound, case):
    saved = casefile.CaseFile(format=1, case=({"poison": "nan"} if "pages" in case else ODD) | case)
    result = replay(
        saved, Path("case.json"), Target(f"{CATALOG}:{faulty}"), Settings(device="cpu", out=tmp_path), script=True
    ).result
    assert result.status == "failed" and "fails too" in result.notes[-1]
    script = tmp_path / "scripts" / "case.py"
    assert script.read_text().count("difftest.") == 1  # where the kernel is imported from
    script.write_text(script.read_text().replace(repr(faulty), repr(sound)))
    assert subprocess.run([sys.executable, script]).returncode == 0


ADAPTER = """
import difftest
from doubling import doubled
{relative}

@difftest.backend(op="attention")
def adapter(q, k, v):
    return doubled(v)
"""


@pytest.mark.parametrize("in_package", [False, True])
def test_a_script_finds_what_the_adapter_imports_and_needs_no_difftest(tmp_path, monkeypatch, in_package):
    monkeypatch.chdir(tmp_path)
    Path("doubling.py").write_text("def doubled(v):\n    return 2 * v\n")
    Path("checks").mkdir()
    Path("checks/adapter.py").write_text(ADAPTER.format(relative="from . import NAME" if in_package else ""))
    if in_package:
        Path("checks/__init__.py").write_text("NAME = 1")
    saved, settings = casefile.CaseFile(format=1, case={"op": "attention"}), Settings(device="cpu", out=tmp_path)
    replayed = replay(saved, Path("case.json"), Target("checks/adapter.py:adapter"), settings, script=True)
    assert "fails too" in replayed.result.notes[-1]
    alone = "import runpy, sys; sys.modules['difftest'] = None; runpy.run_path('scripts/case.py')"
    assert (
        "AssertionError: out["
        in subprocess.run([sys.executable, "-P", "-c", alone], capture_output=True, text=True).stderr
    )


def test_a_script_that_cannot_load_its_kernel_says_why(tmp_path):
    (tmp_path / "raising.py").write_text("def kernel(q, k, v):\n    raise RuntimeError('no')\n")
    target = Target("raising:kernel", import_path=(str(tmp_path),))
    saved, settings = casefile.CaseFile(format=1, case={"op": "attention"}), Settings(device="cpu", out=tmp_path)
    note = replay(saved, Path("case.json"), target, settings, script=True).result.notes[-1]
    assert note.endswith("cannot load the kernel: ModuleNotFoundError: No module named 'raising'")


TUNED = """
import torch, triton
def scaled(x, GAIN): ...
class Launcher:
    fn, arg_names = staticmethod(scaled), ("x", "GAIN")
    def run(self, x, GAIN, **_):
        return x * GAIN
configs = [triton.Config({"GAIN": gain}) for gain in (1, 2)]
tuner = triton.autotune(configs, [], do_bench=lambda call, quantiles: [1.0])(Launcher())
def f(q, k, v):
    return tuner.run(v)
"""


def test_a_script_runs_the_configuration_that_failed(tmp_path):
    triton = pytest.importorskip("triton")
    (tmp_path / "k.py").write_text(TUNED)
    saved = casefile.CaseFile(format=1, case={"op": "attention"}, tuning={"scaled": str(triton.Config({"GAIN": 2}))})
    settings = Settings(device="cpu", out=tmp_path)
    result = replay(saved, Path("case.json"), Target(f"{tmp_path}/k.py:f"), settings, script=True).result
    assert result.status == "failed" and "fails too" in result.notes[-1]


@pytest.mark.parametrize(("field", "limit"), [("batch_copies", "len(cu_seqlens) > 3"), ("sequence_copies", "True")])
def test_a_script_copies_the_batch(tmp_path, monkeypatch, field, limit):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(
        "def kernel(q, k, v, g, beta, cu_seqlens):\n"
        f"    if {limit} and cu_seqlens[-1] == q.shape[1] == beta.shape[1] == 3072:\n"
        "        raise RuntimeError('too many')\n"
        "    return v\n"
    )
    case = {"op": "kda", "varlen": True, "seqlen": 1024, "head_dim": 16, "gates": "strong", field: 3}
    target, settings = Target("k.py:kernel", str(tmp_path)), Settings(device="cpu", out=tmp_path)
    result = replay(casefile.CaseFile(format=1, case=case), Path("case.json"), target, settings, script=True).result
    assert "too many" in result.failures[0].message and "fails too" in result.notes[-1]


def test_a_script_sees_a_write_past_a_tensor(tmp_path):
    case = {"op": "attention", "seqlen_q": 9, "seqlen_k": 5, "head_dim": 16, "poison": "finite"}
    target, settings = Target(f"{CATALOG}:writes_past_out"), Settings(device="cpu", out=tmp_path)
    result = replay(casefile.CaseFile(format=1, case=case), Path("case.json"), target, settings, script=True).result
    assert result.failures[0].kind == "stray_write" and "fails too" in result.notes[-1]
    script = tmp_path / "scripts" / "case.py"
    script.write_text(script.read_text().replace("found = run(", "found = {} and run("))
    assert subprocess.run([sys.executable, script]).returncode == 0


def test_a_script_passes_an_adapters_options_even_at_their_plain_values(tmp_path):
    pytest.importorskip("fla")
    saved = casefile.CaseFile(format=1, case={"op": "kda_fused", "seqlen": 2, "head_dim": 16, "dtype": "float16"})
    replay(saved, Path("c.json"), Target("fla.recurrent_fused"), Settings(device="cpu", out=tmp_path), script=True)
    text = (tmp_path / "scripts" / "c.py").read_text()
    assert "offsets=x.get('offsets')" in text and "'offsets': 'int32'" in text


@pytest.mark.parametrize(
    ("last_line", "said"),
    [("RuntimeError: CUDA error: an illegal memory access", "fails too"), ("TypeError: no", "way: TypeError: no")],
)
def test_a_script_that_only_raises_has_not_shown_a_gpu_fault(tmp_path, monkeypatch, last_line, said):
    writer = Mock(text=str, verdict=failed("crash", ""), settings=Settings(), target=Target("sdpa.math"))
    monkeypatch.setattr(run_script, "run", lambda *_: (1, f"Traceback\n  line 1, in main\n{last_line}\n"))
    assert run_script.write_and_try(writer, tmp_path / "s.py").endswith(said)
