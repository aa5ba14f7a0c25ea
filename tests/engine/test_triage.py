from types import SimpleNamespace

from difftest.core.backend import Backend
from difftest.core.declare import Declaration
from difftest.core.settings import Settings
from difftest.core.verdict import NO_MEMORY, Problem, Verdict
from difftest.engine import triage
from difftest.engine.shrink import Finding, Shrinker
from difftest.engine.tally import Suspect


def test_a_bug_of_one_autotuner_configuration_is_not_taken_for_an_earlier_bug():
    backend, pinned = Backend("kernel", "attention", Declaration(), ("causal",), (), "cpu", None, {}), {"k": "2"}
    wrong = Verdict("failed", [Problem("mismatch", "", "out")], tuning=pinned)
    worker = SimpleNamespace(backend=backend, settings=Settings())
    worker.run = lambda case, tuning=None: wrong if tuning == pinned else Verdict("passed")
    domain = backend.domain(Settings())
    causal, plain = domain.nearest({"causal": True}), domain.nearest({})
    earlier = Finding(causal, wrong, shrunk=True, needs=["causal"], cures={"causal": plain})
    shrinker = Shrinker(worker, domain, [], lambda case, verdict: verdict)
    assert triage._with_found_bugs_cured(Suspect(causal, wrong, ()), [earlier], shrinker).case == plain


def test_a_failure_that_finds_no_memory_again_is_not_taken_for_a_race_or_stale_state():
    backend = Backend("kernel", "attention", Declaration(), (), (), "cpu", None, {})
    crash, domain = Verdict("failed", [Problem("crash", "")]), backend.domain(Settings())
    verdicts = [Verdict("unverified", reason=NO_MEMORY), crash]
    worker = SimpleNamespace(backend=backend, settings=Settings(), history=[], run=lambda *_: verdicts.pop(0))
    suspect = Suspect(domain.nearest({}), crash, (domain.nearest({"batch": 2}),))
    finding = Shrinker(worker, domain, [], lambda case, verdict: verdict).investigate(suspect)
    assert (finding.reproduced, finding.attempts, finding.before, verdicts) == (False, 1, (), [crash])
