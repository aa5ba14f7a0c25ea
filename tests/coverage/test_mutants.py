"""benchmarks/mutants.py."""

import ast
import importlib
import json
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = (ROOT / "examples" / "flash_attention.py").read_text()
KERNEL = """\
import torch

def attend(q, k, v):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    gain = 1
    if q.ndim == 1:
        gain = 1
    out = torch.nn.functional.scaled_dot_product_attention(*(x.float().transpose(1, 2) for x in (q, k, v)))
    return (gain * out).transpose(1, 2).to(q.dtype)
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("mutants")


def test_a_mutant_changes_one_line_of_a_kernel_and_the_seed_draws_it(script):
    order = script.drawn({"k.py": SOURCE}, 1, "_forward|_locate|_tile")
    assert (
        order
        == script.drawn({"k.py": SOURCE}, 1, "_forward|_locate|_tile")
        != script.drawn({"k.py": SOURCE}, 2, "_forward|_locate|_tile")
    )
    assert len({each.kind for each in order[:8]}) == 8
    last = SOURCE[: SOURCE.index("def _launch")].count("\n")
    for mutant in order[:24]:
        text = mutant.applied(SOURCE)
        differing = [n for n, (a, b) in enumerate(zip(text.split("\n"), SOURCE.split("\n"), strict=True), 1) if a != b]
        assert differing == [mutant.line] and mutant.line < last
        assert ast.dump(ast.parse(text)) != ast.dump(ast.parse(SOURCE))


def test_a_run_goes_on_where_it_ended_and_replaces_what_does_not_compile(script, tmp_path):
    order, tried, journal = script.drawn({"k.py": SOURCE}, 1, "_forward|_locate|_tile"), [], tmp_path / "rows.jsonl"

    def row(mutant):
        tried.append(mutant)
        ending = "survived" if mutant == order[2] else "caught"
        return asdict(mutant) | {"compiles": mutant != order[1], "difftest": ending, "cases": 0}

    trials = SimpleNamespace(sources={}, check=[], tests="", prepare=lambda: None, row=row)
    script.run(trials, order, 2, 1, journal)
    journal.write_text(journal.read_text() + "\n" + json.dumps(asdict(order[3]))[:20])
    said = list(script.summary(script.run(trials, order, 3, 1, journal)))
    assert tried == order[:4]
    assert said[:2] == ["3 mutants compiled, and 1 did not", "difftest caught 2"]
    assert "never reached" in said[3] and said[5] == f"  + {order[2].after.strip()}"


@pytest.mark.slow
def test_a_mutant_gets_the_cases_that_reached_its_line(script, tmp_path):
    (tmp_path / "k.py").write_text(source := KERNEL)
    check = ["k.py:attend", "--op", "attention", "--device", "cpu", "--cases", "6", "--seed", "0", "--jobs", "1"]
    trials = script.Trials(tmp_path, {"k.py": source}, check, "", 100)
    trials.prepare()
    edits = (5, "    gain = 2"), (5, "    gain = 1.0"), (7, "        gain = 2")
    rows = [trials.row(script.Mutant("k.py", line, "term", "", after)) for line, after in edits]
    assert [(row["difftest"], row["cases"] > 0) for row in rows] == [
        ("caught", True),
        ("survived", True),
        ("survived", False),
    ]
