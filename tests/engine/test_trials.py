"""How trials of autotuner configurations share a GPU. No kernel runs."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from difftest.core.backend import Backend
from difftest.core.configurations import Offer
from difftest.core.declare import Declaration
from difftest.core.record import Result
from difftest.core.settings import Settings
from difftest.core.verdict import NO_MEMORY, Verdict
from difftest.engine import trials
from difftest.engine.search import Search
from difftest.engine.tally import Tally


@pytest.mark.parametrize("fits_alone", [True, False])
def test_a_trial_that_finds_no_memory_beside_others_runs_again_alone(fits_alone):
    settings, offers = Settings(where=("backward=false",)), {"kernel": Offer("", ("a", "b", "c", "d"))}
    backend = Backend("kernel", "attention", Declaration(), (), (), "cuda", None, {})
    started = []

    @contextmanager
    def sibling():
        started.append(own := SimpleNamespace(history=[]))

        def run(case, tuning):
            is_alone = own in started[4:]
            if is_alone and fits_alone:
                return Verdict("passed", tuning=tuning, offers=offers)
            return Verdict("unverified", reason=NO_MEMORY)

        own.run = run
        yield own

    worker = SimpleNamespace(backend=backend, settings=settings, sibling=sibling)
    search = Search(worker, backend.domain(settings), Tally(Result(backend="", op="attention"), ()), print)
    search.count(search.domain.nearest({}), Verdict("passed", offers=offers), ())
    trials.one_wave(search, 4, threading.Semaphore(4))
    result, tried = search.tally.result, search.tally.tuning.summary()["kernel"].tried
    assert (len(started), result.cases) == (5, 1 + 4 * 6)
    assert (tried, result.unverified) == ((["a", "b", "c", "d"], 0) if fits_alone else ([], 24))
