"""What the gate, and a later `init`, make of the adapters that `init` writes."""

from dataclasses import replace
from itertools import product

import pytest

from difftest.gate.adapter import text_only_forwards
from difftest.init.existing import calls
from difftest.init.inside import _parameters
from difftest.init.source import Declared, Origin, adapter_source
from difftest.init.wiring import wirings
from difftest.targets import Target

FILES = "k.py", "v2/k.py", "other.py", "src/pkg/__init__.py", "src/pkg/k.py", "my-k.py", "v2/my-k.py"


def pair(q, k, v, causal, window_size=(-1, -1), softcap=0.0): ...
def sided(q, k, v, window_left=-1, window_right=None): ...
def number(q, k, v, sliding_window: int): ...
def packed(q, k, v, cu_seqlens, dropout_p): ...


def wired(function):
    return wirings("kernel", list(_parameters(function)), None, {})[0]


@pytest.fixture
def origins(tmp_path):
    """Different kernels of one name."""
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    texts = (f"{place}:{name}" for place in (*FILES, "installed.k") for name in ("f", "a.f", "torch.f"))
    return [Origin.of(Target(text, str(tmp_path)), tmp_path / "tests") for text in texts]


def test_the_gate_knows_every_adapter_that_does_no_arithmetic(origins):
    forms = [*wired(number).windows(), wired(pair), wired(sided), wired(packed).batched()]
    forms.append(replace(wired(pair), result="[:2]"))
    declarations = Declared(), Declared(["batch=1"], ["heads=1"], ["float16"], ["dtype", "head_dim"])
    for origin, wiring, declared in product(origins[::2], forms, declarations):
        source = adapter_source("mine", origin, wiring, declared)
        assert text_only_forwards(source) == ("+ 1" not in source), source


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("window[0] if", "window[0] - 1 if"),
        ("if window else -1", "if q.shape[1] else -1"),
        ("else -1", "else q.size(1)"),
        ("(q, k, v, window_left", "(-q, k, v, window_left"),
        ("(q, k, v, window_left", "(q, k[:2], v, window_left"),
        ("(q, k, v, window_left", "(q, k, window and v, window_left"),
        ("(q, k, v, window_left", "(q, k, torch.relu(v), window_left"),
        ("window[0] if window else -1", "min(window)"),
        ("else None)", "else None)[:1]"),
        ("else None)", "else None).half()"),
        ("    return", "    k[0] = 0\n    return"),
        ("    return", "    f.BLOCK = 7\n    return"),
        ("from k import f", "f = importlib.import_module('torch').matmul"),
        ("from k import f", "def f(q, k, v, **_): return q @ k"),
        ("@difftest.backend(", "@dict("),
    ],
)
def test_an_adapter_that_was_edited_to_compute_is_not_lent_to_the_base(old, new):
    source = adapter_source("mine", Origin("k", ("f",), '"src"'), wired(sided), Declared(specializes=["dtype"]))
    source = f"import importlib\n{source}"
    assert text_only_forwards(source) and source.count(old) == 1
    assert not text_only_forwards(source.replace(old, new))


def test_an_adapter_is_known_for_its_own_kernel_and_for_no_other(origins, tmp_path):
    path = tmp_path / "adapter.py"
    for own in origins:
        path.write_text(adapter_source("mine", own, wired(pair), Declared()))
        assert [origin for origin in origins if calls(path, origin)] == [own]
    path.write_text("not Python (")
    assert not calls(path, origins[0]) and not calls(tmp_path, origins[0])
