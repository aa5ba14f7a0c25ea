import compileall
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from difftest.cli import exit_status
from difftest.core.settings import Settings
from difftest.engine.check import check
from difftest.project.targets import Target

pytest_plugins = ["pytester"]

KERNELS = Path(__file__).parent / "data" / "kernels.py"
SLOW_FIXTURES = {"checked", "cli_process", "pytester"}
"""A test that uses one of these runs a whole search or a new interpreter, so it is not in the quick tier."""

settings.register_profile(
    "own", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("own")
torch.set_num_threads(1)


def pytest_configure(config):
    """Under PYTHONDONTWRITEBYTECODE, each of a thousand processes would compile the package again."""
    if sys.dont_write_bytecode and not hasattr(config, "workerinput"):
        for folder in ("difftest", "references", "strategies"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)


def pytest_itemcollected(item):
    if SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ())):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_teardown():
    """One test can leave 40 GB in torch's cache, which the tests in other processes would then lack."""
    torch.cuda.empty_cache()


@pytest.fixture
def kernel():
    """The target for a function of data/kernels.py."""
    return lambda name: f"{KERNELS}:{name}"


@pytest.fixture
def checked(tmp_path, kernel):
    """Checks one target in this process, on the CPU and with a fixed seed, and returns its result."""

    def run(name, **given):
        defaults = {"op": "attention", "device": "cpu", "seed": 0, "cases": 30, "jobs": 1, "out": tmp_path}
        [result] = check([Target(name if "." in name else kernel(name))], Settings(**defaults | given))
        return result

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, in this process. That saves importing torch again for its workers."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["difftest", *map(str, words)])
        return subprocess.CompletedProcess(sys.argv, exit_status(), *capsys.readouterr())

    return run


@pytest.fixture
def cli_process(tmp_path):
    """Runs the command in an empty folder, as a user would."""

    def run(*words, **options):
        command = [sys.executable, "-P", "-m", "difftest", *map(str, words)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ, **options)

    return run
