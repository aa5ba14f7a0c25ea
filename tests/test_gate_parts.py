"""The gate's rules and its action, without workers."""

import os
import re
import subprocess
from pathlib import Path
from random import Random

import pytest

from difftest.gate.adapter import only_forwards
from difftest.gate.contrast import beyond
from difftest.gate.outcome import Change, Gate, GateRecord
from difftest.gate.render import markdown
from difftest.gate.rows import spread
from difftest.record import Result
from difftest.verdict import FAR, FAR_OUT, RIGHT, WRONG, Problem, Rows, Verdict, failed

ROOT = Path(__file__).parents[1]


def judged(**shares):
    problems = [Problem("mismatch", "", name) for name, share in shares.items() if share > 1]
    return Verdict("failed" if problems else "passed", problems, shares=shares)


@pytest.mark.parametrize(
    ("head", "base", "margin", "new"),
    [
        (judged(out=1.1), judged(out=0.9), 1, ["out"]),
        (judged(out=1.1), judged(out=0.9), 2, []),
        (judged(out=50), judged(out=5), 1, []),
        (judged(out=500), judged(out=5), 1, ["out"]),
        (judged(out=5, dq=5), judged(out=5, dq=0.5), 2, ["dq"]),
        (judged(out=5), failed("exception", "AssertionError"), 1, ["out"]),
        (judged(out=5), Verdict("declined"), 1, ["out"]),
        (failed("exception", "ValueError"), failed("exception", "AssertionError"), 1, []),
        (failed("crash", ""), failed("exception", "AssertionError"), 1, [""]),
        (failed("crash", ""), failed("hang", ""), 1, []),
        (failed("crash", ""), judged(lse=5), 1, [""]),
    ],
)
def test_what_is_new(head, base, margin, new):
    assert [problem.tensor for problem in beyond(head, base, margin, erratic=False)] == new


def by_rows(shares):
    verdict = judged(lse=1e30)
    grades = bytes(RIGHT if share <= 1 else WRONG if share <= FAR else FAR_OUT for share in shares)
    verdict.rows = {"lse": Rows(4, (("head", 2), ("query", len(shares) // 2)), grades)}
    return verdict


def test_rows_that_were_right_and_are_far_out_are_new_unless_errors_are_erratic():
    head, base = by_rows([99, 0, 0, 0, 0, 0, 99, 99, 99, 99]), by_rows([99] + [0] * 9)
    assert beyond(head, base, 1, erratic=False) and not beyond(head, base, 1, erratic=True)
    assert spread(head, base, "lse").endswith("not in 4 rows of `lse` that now are, from head 5, query 1")


@pytest.mark.parametrize("size", [3, 10, 30, 100, 1000])
def test_errors_of_random_size_are_not_new_for_falling_in_other_rows(size):
    chance = Random(size)
    for count in [2, 4, 8, 16, 32, 64, 256, 1024] * 40:
        head, base = (by_rows([abs(chance.gauss(0, size)) for _ in range(count)]) for _ in range(2))
        assert not spread(head, base, "lse")


@pytest.mark.parametrize(
    ("body", "forwards"),
    [
        ("return old(q, k, v, is_causal=causal)", True),
        ("return lib.old(q.transpose(1, 2), k.contiguous(), v, torch.float16)[0]", True),
        ("return old(q, k[:, :-1], v)", False),
        ("return old(q * 2, k, v)", False),
        ("return old(q, k, v) if causal else v", False),
        ("return old(q.mul(2), k, v)", False),
        ("return F.scaled_dot_product_attention(q, k, v)", False),
        ("from new import kernel; return kernel(q, k, v)", False),
    ],
)
def test_a_file_that_computes_is_not_taken_for_an_adapter(tmp_path, body, forwards):
    imports = "import lib, torch\nimport torch.nn.functional as F\nfrom lib import old\n"
    (tmp_path / "a.py").write_text(f"{imports}def f(q, k, v, causal):\n    {body}\n")
    assert only_forwards(tmp_path / "a.py") == forwards


def test_a_comment_keeps_text_as_text_and_fits():
    words = "<img src=x> @someone [a](b) | `c`"
    results = [Result(backend=words, op="attention", reason=words, notes=[words * 100] * 5) for _ in range(9)]
    about = Gate(base=words, commit="0" * 40, threshold=5, changes=[Change(backend=words) for _ in results])
    comment = markdown(GateRecord(results=results, gate=about))
    outside_code = re.sub(r"`` .*? ``", "", comment)
    assert len(comment) < 65_536 and not re.search(r"(?<!\\)(<img|\[a\])|@someone", outside_code)


def test_inputs_reach_the_actions_shell_only_as_variables():
    commands = [line for line in (ROOT / "action.yml").read_text().splitlines() if line.strip().startswith("run:")]
    assert len(commands) == 2 and not any("${{" in line or line.endswith(("|", ">")) for line in commands)


def test_the_action_fetches_the_base_of_a_shallow_merge_and_expands_nothing(tmp_path):
    def git(words, folder="origin"):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words.split()]
        return subprocess.run(command, cwd=tmp_path / folder, check=True, capture_output=True, text=True).stdout.strip()

    git("init -q origin", "")
    git("commit --allow-empty -m base")
    git("commit --allow-empty -m merge")
    git(f"clone --depth=1 {(tmp_path / 'origin').as_uri()} clone", "")
    (tmp_path / "python").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\nexit 1\n")
    (tmp_path / "python").chmod(0o755)
    variables = {
        "RUNNER_TEMP": tmp_path,
        "GITHUB_OUTPUT": tmp_path / "output",
        "GITHUB_STEP_SUMMARY": tmp_path / "summary",
        "GITHUB_EVENT_NAME": "pull_request",
        "GITHUB_SHA": git("rev-parse HEAD"),
        "GATE_TARGETS": "a.py:f\nb.py:g",
        "GATE_ARGS": "--where 'head_dim<=128 if backward' $(id) *",
        "GATE_PYTHON": tmp_path / "python",
    } | dict.fromkeys(("GATE_BASE", "GATE_EVENT_BASE", "GATE_BASE_PYTHON"), "")
    command = ["bash", ROOT / ".github" / "gate.sh"]
    run = subprocess.run(command, cwd=tmp_path / "clone", env=os.environ | variables, capture_output=True, text=True)
    words, base = run.stdout.splitlines(), git("rev-parse HEAD~1")
    assert run.returncode == 1 and "status=1" in (tmp_path / "output").read_text()
    assert f"--base={base}" in words and git(f"cat-file -t {base}", "clone") == "commit"
    assert words[6:12] == ["a.py:f", "b.py:g", "--where", "head_dim<=128 if backward", "$(id)", "*"]
