"""How trials of autotuner configurations share a GPU. No kernel runs."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import difftest
from difftest.core.backend import Backend
from difftest.core.configurations import Offer
from difftest.core.declare import Declaration
from difftest.core.record import Result
from difftest.core.settings import Settings
from difftest.core.verdict import NO_MEMORY, Verdict
from difftest.engine import trials
from difftest.engine.search import Search
from difftest.engine.tally import Tally
from difftest.operators import OPERATORS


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


@pytest.fixture
def projection():
    wide = range(16, 2**15 + 1, 16)

    @difftest.operator(
        sizes={"tokens": range(1, 4097), "wide_in": wide, "wide_out": wide},
        inputs={"x": "tokens wide_in", "weight": "wide_in wide_out"},
        outputs={"out": "tokens wide_out"},
    )
    def projection(x, weight):
        return x @ weight

    yield
    del OPERATORS["projection"]


@pytest.mark.parametrize(
    ("op", "least", "most"),
    [("kda", 256, 256), ("gla", 256, 256), ("dplr", 256, 256), ("mla_decode", 576, 576), ("projection", 128, 1024)],
)
def test_tilings_are_tried_up_to_the_widest_width_that_is_affordable(projection, op, least, most):
    settings, backend = Settings(), Backend("kernel", op, Declaration(), (), (), "cuda", None, {})
    worker = SimpleNamespace(backend=backend, settings=settings)
    search = Search(worker, backend.domain(settings), Tally(Result(backend="", op=op), ()), print)
    search.count(search.domain.nearest({}), Verdict("passed", offers={"kernel": Offer("", ("a",))}), ())
    found = trials._at_each_width(search, trials._cases(search, {}))
    assert least <= max(cases[0][name] for cases in found for name in backend.space.hints.widths) <= most
    assert ["too costly" in gap for gap in search.tally.result.not_checked] == [True] * (op == "projection")
