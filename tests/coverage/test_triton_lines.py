"""Lines from Triton's front end, and the search that they guide. These fail if Triton changes what they rest on."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

FILE = Path(__file__).parents[1] / "data" / "compiled_kernels.py"
LINES = {
    line.partition("# is: ")[2]: number
    for number, line in enumerate(FILE.read_text().split("\n"), 1)
    if "  # is: " in line
}
ALWAYS = {"constant", "several lines", "dead", "never run", "other arm", "last"}
LAUNCHES = """
import json, runpy, sys, torch
from difftest.worker import triton_lines

def show(launch):
    print(json.dumps({file: sorted(numbers) for file, numbers in launch.lines().items()}))

for file in sys.argv[1:]:
    marks = runpy.run_path(file)["marks"]
    pointer = torch.zeros(1, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    with triton_lines.dry(show):
        assert marks[(1,)](pointer, 5, False, True) is None
    with triton_lines.watching(lambda kernel: show(triton_lines.launch_of(kernel))):
        marks[(1,)](pointer, 5, True, False)
    marks[(1,)](pointer, 5, True, False)
"""


def words(numbers):
    return {word for word, number in LINES.items() if number in numbers}


def test_each_compiled_statement_is_found_in_its_own_file_whoever_filled_the_cache(tmp_path):
    copy, moved = tmp_path / "copy.py", tmp_path / "moved.py"
    shutil.copy(FILE, copy)
    shutil.copy(FILE, moved)
    files = [str(copy), str(moved), str(copy)]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, "-c", LAUNCHES, *files], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = [{file: words(numbers) for file, numbers in json.loads(line).items()} for line in run.stdout.splitlines()]
    assert found == [{file: ALWAYS | more} for file in files for more in ({"early"}, {"late", "alias"})]
    assert len(list(tmp_path.glob("cache/*/marks.json"))) == 1
    assert len(list(tmp_path.glob("cache/*/difftest-lines.json"))) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_three_variants_of_32_are_enough_where_they_are_chosen_for_their_lines(checked, device):
    if device == "cpu" and pytest.importorskip("torch").cuda.is_available():
        pytest.skip("the kernel is launched on a GPU")
    result = checked(f"{FILE}:attend", device=device, cases=12, jobs=2, max_compiles=4)
    [own] = result.coverage.values()
    assert result.status == "passed" and not result.notes, result
    assert words(own.reached) == set(LINES)


def test_the_search_goes_on_where_dry_runs_fail(checked, monkeypatch):
    monkeypatch.setenv("NEEDS_ITS_LAUNCH", "1")
    result = checked(f"{FILE}:attend", device="auto", cases=4, max_compiles=3)
    assert result.status == "passed" and words(*[own.reached for own in result.coverage.values()]) >= ALWAYS
    assert "a dry run failed: AttributeError" in result.notes[0]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_plain_bug_does_not_wait_for_the_survey(checked, monkeypatch, jobs):
    monkeypatch.setenv("GAIN", "2")
    monkeypatch.setattr("difftest.engine.search.Search._run", lambda *_: pytest.fail("the plan was made"))
    monkeypatch.setattr("difftest.engine.guide._PATIENCE", 10**6)
    monkeypatch.setattr("difftest.engine.guide._GENERATIONS", 10**6)
    result = checked(f"{FILE}:attend", device="auto", jobs=jobs, max_compiles=4, fail_fast=True, shrink_budget=0)
    assert result.status == "failed" and result.cases < 4 and not result.notes, result


def test_shards_share_the_opening_cases(checked):
    def cases(shard):
        return checked(f"{FILE}:attend", device="auto", cases=50, max_compiles=3, shard=shard).cases

    assert cases("1/2") + cases("2/2") == cases(None) == 50
