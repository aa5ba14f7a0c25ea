import json
from itertools import islice

import pytest

from difftest.audit import baselines, catalog, report, runner
from difftest.core.declare import ATTRIBUTE
from difftest.core.settings import Settings
from difftest.project.targets import Target
from difftest.worker.serve import describe

CORRECT_BY_OP = {getattr(catalog.KERNELS[name], ATTRIBUTE).op: name for name in reversed(list(catalog.CORRECT))}


def test_the_catalog_is_as_large_as_the_docs_say():
    assert (len(catalog.BUGGY), len(catalog.CORRECT), len(catalog.KERNELS)) == (296, 60, 356)


def test_the_quick_audit_catches_every_fault_and_rejects_no_sound_kernel(cli_process, tmp_path):
    run = cli_process("audit", "--quick", "--seed", 0, "--device", "cpu", "--jobs", 1, "--json", "audit.json")
    kernels = json.loads((tmp_path / "audit.json").read_text())["kernels"]
    assert run.returncode == 0 and len(kernels) >= 15
    assert all(each["runs"][0]["status"] == ("passed" if each["sound"] else "failed") for each in kernels)


@pytest.mark.slow
def test_a_full_audit_also_asks_the_usual_rules():
    settings = Settings(device="cpu", seed=0, cases=40, jobs=1, fail_fast=True, shrink_budget=0)
    _, run, rejections = runner._audit_one(("dk_default_scale", settings, True))
    assert (run.status, rejections) == ("failed", list(baselines.RULES))


@pytest.mark.parametrize("name", CORRECT_BY_OP.values())
def test_the_usual_grid_fits_each_operator(name, monkeypatch):
    for each in (baselines._grid, baselines._pool_grid):
        monkeypatch.setattr(baselines, each.__name__, lambda *given, grid=each: islice(grid(*given), 1))
    monkeypatch.setattr(baselines, "_yardsticks", {})
    function = catalog.KERNELS[name]
    rejections = baselines.rejections(
        function, describe(function, Target(f"{catalog.__name__}:{name}"), Settings(), "cpu"), 0
    )
    assert "twice_eager" not in rejections and baselines._yardsticks


def test_a_miss_and_a_false_alarm_are_listed_and_fail_the_audit():
    def audit(sound, status):
        entry = report.Entry("kernel", sound, "About it.", [report.Run(1, status, 9, 1.0)])
        return report.Audit(device="cpu", seeds=[1], rules={}, kernels=[entry])

    for outcome, line in ((audit(False, "passed"), "- MISSED kernel"), (audit(True, "failed"), "- FALSE ALARM kernel")):
        assert report.exit_status(outcome) == 1 and list(report.lines(outcome))[-1].startswith(line)
