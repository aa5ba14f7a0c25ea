import json
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet

from difftest.compare.judge import mismatch
from difftest.core import casefile
from difftest.core.backend import fitted
from difftest.core.errors import DomainError
from difftest.core.known import Known
from difftest.core.record import Result
from difftest.core.settings import Settings
from difftest.core.verdict import Problem
from difftest.engine.tally import Tally
from difftest.operators import SHIPPED, space_of
from difftest.operators.record import Axis
from difftest.operators.tensors import checksum, values
from difftest.project.config import built_in_known
from difftest.project.targets import Target
from difftest.references import attention
from difftest.references.expected import Expected
from difftest.repro.replay import replay
from difftest.strategies.constraints import matches, parse
from difftest.worker.client import Worker

BUILT_IN = {Path(known.case).stem: known for known in built_in_known()}


def tile_fault(target, folder):
    (folder / "known.json").write_text(json.dumps({"format": 1, "case": {"op": "attention", "seqlen_k": 65}}))
    return (Known(target, "drops a key", ("seqlen_k%64==1", "seqlen_k>64"), case=str(folder / "known.json")),)


def test_the_search_goes_on_around_a_known_failure(checked, kernel, tmp_path):
    known = tile_fault(kernel("drops_last_key"), tmp_path)
    result = checked("drops_last_key", known=known, where=("seqlen_k=40,64,65,129",))
    assert result.status == "passed" and result.known > 1 and result.known_failures[0].still_fails
    [other] = checked("two_bugs", known=tile_fault(kernel("two_bugs"), tmp_path)).failures
    assert other.case["scale"] != "default"


def test_a_known_failure_that_only_large_cases_meet_excuses_them(checked, kernel):
    given = {"cases": 112, "where": ("backward=false", "heads<=2", "head_dim=16"), "shrink_budget": 0}
    where = {"listed": "seqlen_k>4096", "out of reach": "scale=0"}
    known = tuple(Known(kernel("wrong_on_long_rows"), reason, (text,)) for reason, text in where.items())
    result = checked("wrong_on_long_rows", known=known, **given)
    assert result.status == "passed" and result.known
    assert [each.reason for each in result.known_failures] == ["listed"]


def test_a_typo_in_a_known_failure_is_refused_before_any_case(checked, kernel, monkeypatch):
    monkeypatch.delattr(Worker, "run")
    with pytest.raises(DomainError, match="head_dm"):
        checked("plain", known=(Known(kernel("plain"), "a typo", ("head_dm=64",)),))


def test_an_access_out_of_bounds_explains_a_crash_or_wrong_values_in_what_it_names():
    known = BUILT_IN["cudnn-far-gradient"]
    [case] = casefile.load(Path(known.case)).cases()
    problems = [("crash", ""), ("mismatch", "dq"), ("mismatch", "out"), ("input_changed", "q"), ("hang", "")]
    assert [known.explains(case, Problem(kind, "", name)) for kind, name in problems] == [True] * 2 + [False] * 3
    assert not known.explains(case.replace(layout_do="padded"), Problem("crash", ""))


@pytest.mark.parametrize(("still_fails", "avoided"), [(True, True), (None, True), (False, False)])
def test_a_known_crash_past_2_31_is_run_only_if_its_saved_case_was_seen_to_pass(still_fails, avoided):
    known = BUILT_IN["varlen-backward-past-2-31"]
    [case], tally = casefile.load(Path(known.case)).cases(), Tally(Result(backend="", op=""), [known])

    def stands(each):
        tally.outcomes[each].still_fails = still_fails
        return bool(still_fails)

    tally.stands = stands
    assert tally.steers_around(case) == avoided
    tally.outcomes[known].still_fails, tally.stands = True, lambda _: False  # a gate's base has mended it
    assert not tally.steers_around(case)


@pytest.mark.parametrize("seed", range(3))
def test_a_known_exception_hides_no_bug_in_the_rest_of_its_variant(checked, kernel, seed):
    name = "raises_and_doubles_in_bfloat16"
    known = Known(kernel(name), "it has no such backward pass", ("backward", "dtype=bfloat16"), kind="exception")
    small = {"where": ("seqlen_q<=16", "seqlen_k<=16", "heads<=2"), "fail_fast": True, "shrink_budget": 0}
    result = checked(name, known=(known,), specializes=("dtype",), cases=60, seed=seed, **small)
    assert [failure.kind for failure in result.failures] == ["mismatch"]


def test_a_known_failure_that_is_mended_is_reported(checked, kernel, tmp_path):
    [outcome] = checked("plain", cases=5, known=tile_fault(kernel("plain"), tmp_path)).known_failures
    assert outcome.still_fails is False


def test_cudnns_nan_is_known_where_a_mask_and_not_a_shift_leaves_only_low_logits():
    [case] = casefile.load(Path(__file__).parents[1] / "data" / "cudnn-low-lse-unshifted.json").cases()
    x = values(case)
    assert case.shift == 0 and attention(x["q"], x["k"], x["v"], bias=x["bias"])["lse"].value[0, 0, 116] < -16
    assert BUILT_IN["cudnn-dq-nan"].explains(case, Problem("mismatch", "", "dq", nonfinite=True))


def test_a_known_failure_that_needs_an_earlier_call_is_not_taken_for_mended(checked, kernel, tmp_path):
    [failure] = checked("remembers_first_scale", where=("calls=once",), fail_fast=True, out=tmp_path / "first").failures
    known = Known(kernel("remembers_first_scale"), "stale", (), stale=("scale",), case=failure.case_file)
    assert checked("remembers_first_scale", cases=3, known=(known,)).known_failures[0].still_fails


def test_a_known_failure_covers_only_its_versions_and_its_symptom():
    known = BUILT_IN["cudnn-dq-nan"]
    [case] = casefile.load(Path(known.case)).cases()
    assert known.concerns("sdpa.cudnn", "9.19.0", "cuda:1") and not known.concerns("sdpa.cudnn", "9.10.2", "cuda")
    seen_on_nvidia = BUILT_IN["flash-scale-zero"].concerns
    assert seen_on_nvidia("sdpa.flash", "2.11.0+cu130", "cuda")
    assert not seen_on_nvidia("sdpa.flash", "2.11.0", "cuda", rocm=True)
    assert known.explains(case, Problem("mismatch", "", "dq", nonfinite=True))
    assert not known.explains(case, Problem("mismatch", "", "dq"))
    assert not known.explains(case, Problem("mismatch", "", "out", nonfinite=True))
    assert not known.explains(case.replace(seqlen_k=128), Problem("mismatch", "", "dq", nonfinite=True))


@pytest.mark.parametrize(
    "name", [n for n, x in BUILT_IN.items() if casefile.load(Path(x.case)).kind not in ("crash", "exit")]
)
def test_a_known_failures_case_gives_the_bits_of_its_checksum(name):
    saved = casefile.load(Path(BUILT_IN[name].case))
    assert checksum(values(saved.cases()[-1])) == saved.checksum


CORRECT = {"attention": "eager_float32", "attention_varlen": "varlen_flash", "attention_decode": "decode_eager"}
CORRECT |= {"attention_paged": "paged_flash", "mla_decode": "mla_exp2"}
CORRECT |= {"kda": "kda_recurrent", "kda_fused": "kda_fused_recurrent", "kda_decode": "kda_decode_recurrent"}
CORRECT |= {"gated_delta": "gated_delta_recurrent", "gated_delta_decode": "gated_delta_decode_recurrent"}


def sound_for(known):
    case = casefile.load(Path(known.case)).case
    if case.get("kv_dtype") == "float8_e4m3fn":
        return "difftest.audit.catalog:serving_dequantised"
    if case.get("k_new"):
        return "difftest.audit.catalog:serving_append"
    if case.get("seqused_q"):
        return "difftest.audit.catalog:serving_used_tokens"
    if case["op"] in SHIPPED:  # in float32, its reference is a correct kernel
        return f"difftest.operators.shipped.{case['op']}:{case['op']}"
    return "difftest.audit.catalog:" + ("fp8_folded" if case["dtype"] == "float8_e4m3fn" else CORRECT[case["op"]])


@pytest.mark.slow
@pytest.mark.parametrize("sound", sorted(set(map(sound_for, BUILT_IN.values()))))
def test_a_sound_kernel_passes_each_saved_case(sound):
    op = sound.rpartition(":")[2]
    with Worker(Target(sound), Settings(device="cpu", op=op if op in SHIPPED else None)) as worker:
        backend = worker.start()
        for name, known in BUILT_IN.items():
            if sound_for(known) == sound:
                cases = [fitted(case, backend) for case in casefile.load(Path(known.case)).cases()]
                cases = [case.replace(dtype="float32") for case in cases] if op in SHIPPED else cases
                if not backend.space.is_far(cases[-1]):  # those take gigabytes
                    assert worker.run_saved(cases, 1, {}).status == "passed", name


SHIFTED = {"shift": -128, "backward": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [
        {"seqlen_q": 192, "seqlen_k": 192, **SHIFTED},
        {"seqlen_q": 1, "seqlen_k": 128, **SHIFTED},
        {"seqlen_q": 128, "seqlen_k": 128, "causal": True, "scale": 0.0},
        {"seqlen_q": 128, "seqlen_k": 128, "causal": True, "scale": -0.1},
    ],
)
def test_where_cudnn_gives_nan_the_right_answer_is_finite(fields, tmp_path):
    saved = casefile.CaseFile(
        format=1, case={"op": "attention", "dtype": "bfloat16", "heads": 2, "kv_heads": 2, **fields}
    )
    assert replay(saved, tmp_path, Target("sdpa.math"), Settings(device="cpu")).result.status == "passed"
    if torch.cuda.is_available() and torch.backends.cudnn.version() // 100 == 919:
        [failure] = replay(saved, tmp_path, Target("sdpa.cudnn"), Settings(device="cuda")).result.failures
        assert "nan" in failure.message


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_saved_case_meets_the_conditions_of_its_entry(name):
    known, saved = BUILT_IN[name], casefile.load(Path(BUILT_IN[name].case))
    space = space_of(saved.case["op"])
    assert saved.target == known.backend and matches(space, parse(space, known.where), saved.cases()[-1])


def test_a_write_that_may_land_anywhere_explains_anything_and_is_not_run():
    wild, near = BUILT_IN["fa2-paged-empty-keys"], BUILT_IN["fa2-lse-overrun"]
    [first], [second] = (casefile.load(Path(each.case)).cases() for each in (wild, near))
    assert wild.is_fatal_for(first) and wild.explains(first, Problem("input_changed", "", "v_cache"))
    assert not near.is_fatal_for(second) and not near.explains(second, Problem("mismatch", "", "lse"))


ANY_VALUE = {
    "it reads memory that is not its own, or leaves some unwritten": [
        *("flex-cpu-key-tail", "flashinfer-causal-long-queries", "flashinfer-*window-split", "max-*"),
        *("tilelang-*-tail", "tilelang-empty-sequence", "tilelang-page-*", "tilelang-race"),
    ],
    "its errors grow until they overflow": ["*-correlated-keys", "helion-*narrow-keys", "*-scale-negative"],
}
"""The entries whose cause can put any value in any result, so that only their conditions narrow them."""


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_entry_ends_at_a_release_and_names_its_symptom(name):
    known, saved = BUILT_IN[name], casefile.load(Path(BUILT_IN[name].case))
    assert {each.operator for each in SpecifierSet(known.versions)} & {"<=", "=="}
    if seen := saved.environment.get("backend"):
        assert known.concerns(known.backend, seen, "cpu" if known.device == "cpu" else "cuda")
    if known.kind == "exception":
        assert known.message
    elif known.kind in ("mismatch", "nan_padding"):
        any_value = any(fnmatch(name, pattern) for patterns in ANY_VALUE.values() for pattern in patterns)
        assert bool(known.outputs or known.nonfinite or known.finite) != any_value


@pytest.mark.parametrize(
    ("symptom", "excused"),
    [
        ({"finite": ("out",)}, [True, False, False]),
        ({"nonfinite": ("out",)}, [False, False, True]),
        ({"nonfinite": ("dq",), "finite": ("dk",)}, [True, True, True]),
    ],
)
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_an_entry_tells_wrong_numbers_from_nan_in_the_tensors_that_it_names(symptom, excused, special):
    [case] = casefile.CaseFile(format=1, case={"op": "attention"}).cases()
    expected = Expected(torch.ones(2, dtype=torch.float64), torch.full((2,), 0.01, dtype=torch.float64))
    results = [[2.0, 1.0], [2.0, special], [1.0, special]]
    problems = [mismatch("out", torch.tensor(found), expected, (Axis("channel"),)) for found in results]
    assert [Known("kernel", "wrong", (), **symptom).explains(case, problem) for problem in problems] == excused
