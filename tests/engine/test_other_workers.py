"""The workers that a search keeps besides its first: spares and scouts."""

import threading
from types import SimpleNamespace

import pytest

from difftest.core.settings import Settings
from difftest.core.verdict import Verdict
from difftest.engine.scouts import Scouts
from difftest.engine.spares import Spares
from difftest.operators import space_of
from difftest.project.targets import Target
from difftest.strategies.domain import complete
from difftest.worker.client import Worker


class Idle:
    def __init__(self, made):
        self.made, self.is_open = made, False

    def sibling(self):
        self.made.append(Idle(self.made))
        return self.made[-1]

    def warm_up(self):
        self.is_open = True

    def close(self):
        self.is_open = False


def test_spares_start_once_and_those_that_no_lane_takes_are_closed():
    made = []
    with Spares(Idle(made), 3) as spares:
        assert not spares.take().is_open
        spares.start()
        spares.start()
        assert spares.take().is_open
    assert [each.is_open for each in made] == [False, True, False, False]


@pytest.mark.parametrize(("seconds", "rehearsed"), [(0.1, {"small"}), (5.0, {"small", "large"})])
def test_large_cases_are_rehearsed_only_if_small_ones_had_to_compile(monkeypatch, seconds, rehearsed):
    ran, closed = set(), threading.Event()

    def run(worker, case, job, steer):
        ran.add(case)
        return Verdict("unchecked", compile_seconds=seconds)

    monkeypatch.setattr(Worker, "run", run)
    monkeypatch.setattr(Worker, "close", lambda _: closed.set())
    first = SimpleNamespace(settings=Settings(jobs=2), target=None, stop=None, ranks={}, tried=frozenset())
    with Scouts(first, 1, lambda: False) as scouts:
        scouts.precompile(["small"], ["large"])
        assert closed.wait(20)
    assert ran == rehearsed


@pytest.mark.slow
def test_a_worker_that_never_started_leaves_its_case_unverified(tmp_path):
    (tmp_path / "kernel.py").write_text("raise ImportError('the GPU is full')")
    with Worker(Target(f"{tmp_path}/kernel.py:attend"), Settings(op="attention", device="cpu")) as worker:
        verdict = worker.run(complete(space_of("attention"), {}))
    assert verdict.status == "unverified" and "could not start" in verdict.reason
