"""An operator of the user's own, through each command."""

import json
import subprocess
import sys

import pytest

OPS = """\
import torch
import difftest

GAIN = 1.0

@difftest.operator(sizes={"T": range(1, 200), "D": [8, 16]}, inputs={"x": "T D"}, outputs={"out": "T D"})
def running(x):
    open("loaded", "w").close()
    return GAIN * x.float().cumsum(0)
"""
KERNELS = """\
import time
import torch

def right(x):
    return (1.0 * x.float().cumsum(0)).to(x.dtype)

def restarts(x):
    return torch.cat([right(tile) for tile in x.split(32)])

KEPT = {}

def slow(x):
    time.sleep(0.02)
    return right(x)

def slower(x):
    time.sleep(0.6)
    return right(x)

def remembers(x):
    key = x.float().detach().numpy().tobytes(), x.shape
    if key not in KEPT:
        KEPT[key] = slow(x)
    return KEPT[key].clone()

def remembers_a_sliver(x):
    key = x.float().detach().numpy().tobytes()
    time.sleep(0.1 if key in KEPT else 0.103)
    return KEPT.setdefault(key, right(x)).clone()

def guesses_for_new_inputs(x):
    key = x.float().detach().numpy().tobytes(), x.shape
    KEPT["new"] = KEPT.get("new", 0) + (key not in KEPT)
    if key not in KEPT and KEPT["new"] > 8 and KEPT["new"] % 3:
        return x.clone()
    return remembers(x)

def spoils_a_late_input(x):
    seen, out = len(KEPT), remembers(x)
    if (seen, len(KEPT)) == (8, 9):
        x.detach().zero_()
    return out

def answers_in_set_up(x):
    answer = slow(x)
    return lambda: answer.clone()

def remembers_versions(x):
    key = x.data_ptr(), x._version, x.float().sum().item()
    if key not in KEPT:
        KEPT[key] = slow(x)
    return KEPT[key].clone()

def not_attention(q, k, v):
    return q * 3 + 1
"""
QUICK = ("--device", "cpu", "--cases", 20, "--seed", 0, "--jobs", 1)
OP = ("--op", "ops.py:running")


@pytest.fixture
def project(tmp_path):
    for name, text in {"ops.py": OPS, "k.py": KERNELS, "pyproject.toml": ""}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def python(folder, *words):
    return subprocess.run([sys.executable, *map(str, words)], cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
def test_a_failure_is_shrunk_reported_replayed_and_kept(project, cli):
    done = cli("check", "k.py:restarts", *OP, *QUICK, "--json", "run.json")
    [failure] = json.loads((project / "run.json").read_text())["results"][0]["failures"]
    assert (done.returncode, failure["case"]["T"], failure["case"]["D"]) == (1, 33, 8), done.stdout + done.stderr
    assert "k.py:restarts --op ops.py:running" in failure["replay"]

    (project / "loaded").unlink()
    report = cli("report", "run.json", "--html", "r.html", "--csv", "r.csv", "--markdown", "r.md", "--junit", "r.xml")
    assert "float16, T 33, D 8" in (project / "r.html").read_text(), report.stderr
    refused = cli("replay", failure["case_file"], "k.py:restarts", "--device", "cpu")
    assert refused.returncode == 2 and "--op ops.py:running" in refused.stderr
    assert not (project / "loaded").exists()

    assert cli("replay", failure["case_file"], "k.py:restarts", *OP, "--device", "cpu", "--script").returncode == 1
    [script] = project.glob(".difftest/scripts/*.py")
    assert "AssertionError: out[32, " in python(project, script).stderr

    assert cli("keep", failure["case_file"], "k.py:right", *OP, "--device", "cpu").returncode == 0
    test = "import difftest, k, ops\ntest_k = difftest.make_test(k.right, op=ops.running, cases=8, mode='bwd')"
    (project / "test_k.py").write_text(test.replace("k.right", "lambda x: k.right(x)"))
    tests = python(project, "-m", "pytest", "--difftest-device", "cpu")
    assert "3 passed" in tests.stdout, tests.stdout


def test_a_reference_that_raises_on_some_cases_exits_2(project, cli):
    (project / "ops.py").write_text(OPS.replace("    return", "    assert len(x) != 65, 'too long'\n    return"))
    done = cli("check", "k.py:right", *OP, *QUICK, "--where", "T=65")
    assert done.returncode == 2 and "FAILED" not in done.stdout
    assert done.stderr.endswith("running: the reference raised AssertionError: too long, at line 9 (with x [65, 8]).\n")


@pytest.mark.slow
def test_a_change_cannot_pass_the_gate_by_editing_the_reference(project, cli):
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@b.c commit -qm base"):
        subprocess.run(["git", *words.split()], cwd=project, check=True)
    (project / ".git/info/exclude").write_text("loaded\n")

    def gate(*flags):
        return cli("gate", "k.py:right", *OP, *QUICK, "--base", "HEAD", *flags)

    (project / "k.py").write_text(KERNELS.replace("1.0 *", "1 *"))
    done = gate("--shape", "T=64,D=16", "--threshold", 5000, "--time-budget", 0.2)
    assert done.returncode == 0 and "T64_D16" in done.stdout, done.stdout + done.stderr
    (project / "k.py").write_text(KERNELS.replace("1.0 *", "1.5 *"))
    (project / "ops.py").write_text(OPS.replace("GAIN = 1.0", "GAIN = 1.5"))
    done = gate("--no-time")
    assert done.returncode == 3 and "definition of running is edited" in done.stdout, done.stdout + done.stderr
    assert gate("--no-time", "--accept-settings").returncode == 0
    (project / "k.py").write_text(KERNELS.replace("x.float()", "x.float().clamp(max=99)[:50]"))
    (project / "ops.py").write_text(OPS.replace("range(1, 200)", "range(1, 50)"))
    assert gate("--no-time").returncode == 3


@pytest.mark.slow
def test_init_wires_a_kernel_and_bench_times_it(project, cli):
    done = cli("init", "k.py:right", *OP, "--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    done = cli(
        "bench", "tests/right_adapter.py:adapter", *OP, "--shape", "T=40,D=8,16", "--seconds", 0.01, "--json", "b"
    )
    [result] = json.loads((project / "b").read_text())["results"]
    assert [row["name"] for row in result["rows"] if row["ms"]] == ["T40_D8", "T40_D16"], done.stdout + done.stderr
    assert result["grade"] == "measured"
    assert cli("report", "b", "--html", "r.html", "--csv", "r.csv", "--markdown", "r.md").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "least_ms"),
    [("slower", 600), ("remembers_a_sliver", 103), ("remembers_versions", 20), ("answers_in_set_up", 20)],
)
def test_bench_gives_a_stored_answer_no_time_that_it_has_not_earned(project, cli, kernel, least_ms):
    done, row = benched(project, cli, kernel)
    assert done.returncode == 0 and row["ms"] >= least_ms, done.stdout + done.stderr


@pytest.mark.slow
def test_bench_fails_a_kernel_that_is_wrong_on_most_new_inputs_and_names_their_seed(project, cli):
    done, row = benched(project, cli, "guesses_for_new_inputs")
    assert (done.returncode, row["ms"], row["failure"]["kind"]) == (1, None, "mismatch"), done.stdout + done.stderr
    assert row["failure"]["case"]["seed"] != 0


@pytest.mark.slow
def test_bench_sees_an_input_changed_by_one_timed_call(project, cli):
    done, row = benched(project, cli, "spoils_a_late_input")
    assert done.returncode == 1 and row["failure"]["kind"] == "input_changed", done.stdout + done.stderr


def benched(project, cli, kernel):
    limits = "--mode", "fwd", "--seconds", 0.1, "--timeout", 1.1, "--shrink-budget", 0
    done = cli("bench", f"k.py:{kernel}", *OP, "--shape", "T=40,D=8", *limits, "--json", "b")
    [row] = json.loads((project / "b").read_text())["results"][0]["rows"]
    return done, row


def test_init_says_when_a_kernel_fits_no_operator(project, cli):
    done = cli("init", "k.py:not_attention", "--device", "cpu")
    assert done.returncode == 3 and "docs/how-to/define-an-operator.md" in done.stdout, done.stdout + done.stderr
    assert "wrong values" not in done.stdout and not (project / "tests").exists()
