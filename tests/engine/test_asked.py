"""A pass never covers less than was asked for."""

from pathlib import Path

import pytest

from difftest.core import casefile

KERNELS = Path(__file__).parents[1] / "data" / "partial_kernels.py"
BOTH = {"dtype": ("float16", "bfloat16")}


@pytest.fixture
def small(checked):
    def run(name, where=(), **settings):
        return checked(f"{KERNELS}:{name}", where=("seqlen_q<=8", "seqlen_k<=8", *where), **{"cases": 16} | settings)

    return run


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("no_bfloat16", BOTH, "dtype=bfloat16 was asked for, but all"),
        ("no_bfloat16", {"where": ["dtype=float16,bfloat16"]}, "dtype=bfloat16 was asked for, but all"),
        ("no_bfloat16", BOTH | {"shard": "1/2", "cases": 80}, "dtype=bfloat16 was"),
        ("claims_bfloat16", {}, "dtype=bfloat16 was declared, but all"),
        ("declares_float16", BOTH, "dtype=bfloat16 was asked for, but this kernel cannot"),
        ("no_128", {"where": ["head_dim=64,128"]}, "head_dim=128 was asked for, but all"),
        ("forward_only", {"where": ["backward=false,true"]}, "backward=true was asked for"),
        ("plain", BOTH | {"specializes": ("dtype",), "max_compiles": 1}, "no case of it was run"),
    ],
)
def test_a_value_that_was_asked_for_and_never_passed_is_no_pass(small, name, settings, reason):
    result = small(name, **settings)
    assert result.status == "unverified" and reason in result.reason


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("no_bfloat16", {}),
        ("no_128", {"where": ["head_dim=64,128", "head_dim<=64"]}),
        ("plain", {"where": ["contiguous", "head_dim=16,32,64,96,128"], "cases": 2}),
    ],
    ids=["not asked for", "taken back by another limit", "missed by a short search"],
)
def test_what_was_not_asked_for_or_can_still_be_reached_does_not_stop_a_pass(small, name, settings):
    assert small(name, **settings).status == "passed"


def test_a_case_killed_once_is_counted_once_and_saved(small, monkeypatch, tmp_path):
    monkeypatch.setenv("KILLED_MARK", str(tmp_path / "killed"))
    result = small("killed_once", cases=4)
    assert (result.status, result.cases, result.passed, result.failed, result.unverified) == ("unverified", 4, 3, 0, 1)
    [reason] = result.reasons
    assert casefile.load(Path(reason.split("difftest replay ")[1].split()[0])).kind == "crash"
