"""What is ours in the adapters of the GPU libraries, and can be tested without a GPU."""

import ast
import builtins
import os
import re
import symtable
import sys
from collections import Counter
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from difftest.backends import BUILT_IN, fa4, support, tables
from difftest.backends.support import declining, keywords_of, require_nvidia
from difftest.core.errors import Unavailable
from difftest.core.settings import Settings
from difftest.core.signature import inspect_kernel
from difftest.project.targets import Target
from difftest.repro.kernel_source import kernel_source
from difftest.strategies.constraints import parse, violated
from difftest.strategies.domain import complete
from difftest.worker.serve import describe

IMPORT_NAMES = {
    "fa2": "flash_attn",
    "fa3": "flash_attn_interface",
    "fa4": "flash_attn",
    "flashinfer": "flashinfer",
    "flashmla": "flash_mla",
    "tilelang": "tilelang",
    "modular": "max",
}
LIBRARIES = [name for name, entry in BUILT_IN.items() if entry.module in IMPORT_NAMES]
SUBMODULES = {
    "fa4": ["flash_attn.cute"],
    "flashinfer": ["flashinfer.mla"],
    "tilelang": ["example_mla_decode", "example_mla_decode_paged"],
    "modular": [f"max.{name}" for name in ("driver", "dtype", "engine", "graph", "nn.attention", "nn.kernels")],
}
SUSPECT = {
    "fa2": "seqlen_q=3 and seqlen_k=1 and window_left=0 and causal=false",
    "fa2.varlen": "seqlen_q=0 and group=2",
    "fa3": "head_dim=192 and head_dim_v=128 and backward",
    "flashinfer.fa2.single": "head_dim_v=192 and seqlen_k=1024",
    "flashinfer.fa2.varlen": "causal=false and window_left=100 and seqlen_q=1024",
    "flashinfer.fa3.single": "dtype=fp8 and softcap>0",
    "flashmla": "head_dim=512",
    "flashmla.sparse": "selection=empty_rows and topk_length and poison=nan",
    "fa2.decode": "rotary_dim=32 and causal=false and window_left=4096",
    "tilelang.mla": "seqlen_k=65 and heads=96",
    "tilelang.paged": "seqlen_k=0",
    "tilelang.paged.split": "page_size=128 and num_splits=2 and seqlen_k=64",
}
"""Cases that a library accepts and may well get wrong, which no limit must hide."""
SCRIPT_NAMES = (
    r"normal|stored|strided|fenced|memory_of|storage_at|run|call|main|"
    r"plain_(attention|varlen|paged|mla|kda\w*|gated\w*)|inputs_\d+|DATA|DEVICE"
)


def reason(name):
    with pytest.raises(Unavailable) as caught:
        Target(name).load("cpu")
    [line] = str(caught.value).splitlines()
    return line


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Puts empty files on the path, in place of any FlashAttention that is installed."""

    def install(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("Version: 1\n" * name.endswith("METADATA"))
        monkeypatch.setattr(sys, "path", [str(tmp_path), *(p for p in sys.path if "-packages" not in p)])

    return install


@pytest.fixture
def declared(site, tmp_path, monkeypatch):
    """A backend as it is declared on a Hopper. Nothing stands behind the library's names, so it cannot be run."""
    x = torch.ones(1, requires_grad=True)
    x.backward(torch.ones(1))  # autograd imports more on first use, and `site` hides the installed packages
    site(*(f"examples/deepseek_mla/{example}.py" for example in SUBMODULES["tilelang"]))
    monkeypatch.setenv("DIFFTEST_TILELANG", str(tmp_path))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    library = MagicMock(__spec__=MagicMock(), __version__="1", USE_TRITON_ROCM=False)
    library.flash_attn_interface, library.interface.flash_attn_func = library, lambda return_lse: None

    def load(name):
        for module in (IMPORT_NAMES[BUILT_IN[name].module], *SUBMODULES.get(BUILT_IN[name].module, ())):
            monkeypatch.setitem(sys.modules, module, library)
        return describe(Target(name).load("cuda"), Target(name), Settings(), "cpu")

    return load


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_missing_library_gives_one_line_with_how_to_install_it(name, monkeypatch):
    module = IMPORT_NAMES[BUILT_IN[name].module]
    monkeypatch.setitem(sys.modules, module, None)
    assert re.search(f"No module named '{module}'; .* pip install", reason(name))


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_limits_for_a_hopper_leave_cases_and_the_signature_fits(name, declared):
    backend = declared(name)
    assert backend.op == BUILT_IN[name].op and not backend.warnings
    assert "scale" in backend.keywords or "scale" not in backend.operator.keywords
    assert backend.domain(Settings(extreme=True)).narrowed(parse(backend.space, [SUSPECT.get(name, "calls=once")]))


def test_a_partial_build_of_flash_attention_3_narrows_the_cases(declared, monkeypatch):
    flags = {f"FLASHATTENTION_DISABLE_{name}": True for name in ("HDIM192", "HDIM256", "FP8", "BACKWARD")}
    config = MagicMock(__spec__=MagicMock(), CONFIG={"build_flags": flags | {"FLASHATTENTION_DISABLE_FP16": False}})
    monkeypatch.setitem(sys.modules, "flash_attn_config", config)
    pools = declared("fa3").domain(Settings()).pools
    assert (max(pools["head_dim"]), max(pools["head_dim_v"]), pools["backward"]) == (128, 128, (False,))
    assert pools["dtype"] == ("float16", "bfloat16")


def test_flash_attention_2_and_4_are_not_taken_for_each_other(site):
    site("flash_attn/cute/__init__.py")
    assert "is FlashAttention-4" in reason("fa2")
    assert "needs an NVIDIA GPU" in reason("fa4")
    site("flash_attn/__init__.py", "flash_attn-2.8.3.dist-info/METADATA")
    sys.path_importer_cache.clear()
    assert "is FlashAttention-2" in reason("fa4")
    assert "needs a GPU" in reason("fa2")


def test_tilelang_says_what_is_wrong_with_its_checkout(site, tmp_path, monkeypatch):
    site("tilelang/__init__.py", "examples/deepseek_mla/example_mla_decode.py")
    monkeypatch.delenv("DIFFTEST_TILELANG", raising=False)
    assert "DIFFTEST_TILELANG is not set" in reason("tilelang.mla")
    monkeypatch.setenv("DIFFTEST_TILELANG", str(tmp_path))
    assert "has no examples/deepseek_mla/example_mla_decode_paged.py" in reason("tilelang.paged")
    assert "needs an NVIDIA GPU" in reason("tilelang.mla")


def test_the_wrong_architecture_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert require_nvidia("cuda", 8) == require_nvidia("cuda", 8, 9) == 8
    with pytest.raises(Unavailable, match=r"capability 9\.x, and this one has 8\.6"):
        require_nvidia("cuda", 9, 9)
    with pytest.raises(Unavailable, match=r"capability 6\.x to 7\.x, and"):
        require_nvidia("cuda", 6, 7)


@pytest.mark.parametrize(
    ("pages", "page_size", "taken"), [("contiguous", 1024, True), ("ordered", 1024, False), ("ordered", 128, True)]
)
def test_fa4_needs_head_dims_of_16n_only_for_pages_that_are_not_a_tile(pages, page_size, taken):
    kernel = fa4._declared("attention_decode", 9)(lambda q, k_cache, v_cache, cache_seqlens, block_table, **_: None)
    backend = describe(kernel, Target("fa4.decode"), Settings(), "cpu")
    case = complete(backend.space, {"head_dim": 56, "seqlen_k": (100,), "pages": pages, "page_size": page_size})
    assert (violated(backend.space, backend.domain(Settings()).limits, case) is None) == taken


def test_only_a_named_refusal_declines():
    with pytest.raises(NotImplementedError, match=r"^no fp16$"), declining(r"no \w+"):
        raise RuntimeError("this build has no fp16\nframe 0")
    with pytest.raises(RuntimeError, match="illegal"), declining(r"no \w+"):
        raise RuntimeError("illegal memory access")


def test_a_kernel_names_the_keywords_that_it_hands_on():
    kernel = keywords_of(lambda causal, scale: None)(lambda q, k, v, return_lse, **options: None)
    named, *_ = inspect_kernel(kernel, "kernel", "attention", "qkv", ("causal", "scale", "window", "return_lse"))
    assert named == ("return_lse", "causal", "scale")


@st.composite
def caches(draw):
    """A cache whose slots hold their own numbers, a table with spare columns, the lengths, and each sequence's keys."""
    page_size, lengths = draw(st.integers(1, 5)), draw(st.lists(st.integers(0, 12), min_size=1, max_size=4))
    width = -(-max(lengths) // page_size) + draw(st.integers(1, 2))
    pages = draw(st.permutations(range(len(lengths) * width + draw(st.integers(0, 9)))))
    table = torch.tensor(pages[: len(lengths) * width], dtype=torch.int32).view(-1, width)
    keys = [
        [int(row[j // page_size]) * page_size + j % page_size for j in range(n)]
        for row, n in zip(table, lengths, strict=True)
    ]
    cache = torch.arange(len(pages) * page_size).view(-1, page_size, 1, 1)
    return cache, table, torch.tensor(lengths, dtype=torch.int32), keys


@settings(max_examples=40)
@given(caches(), st.integers(1, 16))
def test_every_form_of_a_table_names_the_same_keys(drawn, least):
    cache, table, lengths, keys = drawn
    page_size = cache.shape[1]
    starts, pages, last = tables.compressed(lengths, table, page_size)
    slots, wide = tables.padded(cache, table, least)
    assert {starts.dtype, pages.dtype, last.dtype, wide.dtype} == {torch.int32}
    assert starts[0] == 0 and starts[-1] == len(pages)
    assert len(slots) == wide.numel() * page_size >= least * len(keys)
    for b, expected in enumerate(keys):
        own = cache[pages[starts[b] : starts[b + 1]]].flatten().tolist()
        assert (1 <= last[b] <= page_size) if expected else (last[b] == 0 and not own)
        assert own[: len(own) - page_size + last[b]] == expected
        assert slots.view(-1, page_size)[wide[b]].flatten().tolist()[: len(expected)] == expected
        assert tables.gathered(cache, table, len(expected))[b].flatten().tolist() == expected


@pytest.mark.parametrize(
    ("table", "pages", "dropped"),
    [([[0], [1]], 2, True), ([[1], [0]], 2, False), ([[0], [1]], 3, False), ([[0, 1]], 2, False)],
)
def test_a_table_is_dropped_only_where_a_library_would_assume_it(table, pages, dropped):
    table = torch.tensor(table, dtype=torch.int32)
    assert tables.unless_contiguous(table, torch.empty(pages, 4, 1, 8)) is (None if dropped else table)


@pytest.mark.parametrize("name", [name for name, entry in BUILT_IN.items() if not entry.script])
def test_an_adapter_copied_into_a_script_is_whole_and_clashes_with_nothing(name):
    source = kernel_source(Target(name))
    tree, scopes = ast.parse(source), [symtable.symtable(source, name, "exec")]
    defined = {each.get_name() for each in scopes[0].get_symbols() if each.is_local()}
    for scope in scopes:
        scopes += scope.get_children()
    used = {each.get_name() for scope in scopes for each in scope.get_symbols() if each.is_global()}
    assert used - defined - set(dir(builtins)) == {"DEVICE"}
    assert not any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree))
    own = Counter(node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    own.update(ast.unparse(node.targets[0]) for node in tree.body if isinstance(node, ast.Assign))
    assert [each for each, count in own.items() if count > 1 or re.fullmatch(SCRIPT_NAMES, each)] == []


@pytest.mark.parametrize("has_gpu", [False, True])
def test_vllm_is_made_to_keep_triton_where_there_is_no_gpu(monkeypatch, has_gpu):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(support, "require_module", str)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    support.require_vllm()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0" * has_gpu
