"""A check pins configurations of Triton's autotuner, and never one that tuning would have ruled out."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from difftest.cli import app
from difftest.core.configurations import Offer
from difftest.core.verdict import Verdict
from difftest.engine.tuning import Tuning
from difftest.strategies import Case
from difftest.worker.choice import OTHER_THAN, Choice
from difftest.worker.triton_hooks import TritonHooks

triton = pytest.importorskip("triton")


TUNE, FIRST = Choice(tune=True), Choice()


def tile_kernel(length, TILE):
    raise AssertionError("it is never launched")


class Launcher:
    """Stands where a compiled kernel would, and returns the tile that it was given."""

    fn, arg_names = staticmethod(tile_kernel), ("length", "TILE")

    def run(self, length, TILE, **_):
        if TILE > 256:
            raise triton.OutOfResources(TILE, 256, "shared memory")
        if TILE < 16:
            raise triton.compiler.errors.CompileTimeAssertionFailure(None, None, "too small")
        return TILE


def text(tile):
    return str(triton.Config({"TILE": tile}))


@pytest.fixture
def tile(monkeypatch):
    """The tile that a kernel gets, of 512, 128, 64 and 32. None may exceed its length, and 512 does not fit."""
    tuner_kind = triton.runtime.autotuner.Autotuner
    monkeypatch.setattr(tuner_kind, "run", tuner_kind.run)
    monkeypatch.setattr(tuner_kind, "_bench", lambda _, *args, config, **kwargs: [config.kwargs["TILE"]])

    def launch(length, choice, pinned=None, tiles=(512, 128, 64, 32)):
        def prune(configs, arguments, **_):
            return [config for config in configs if config.kwargs["TILE"] <= arguments["length"]]

        hooks = TritonHooks()
        hooks.begin({"tile_kernel": pinned} if pinned else {}, choice)
        configs = [triton.Config({"TILE": each}) for each in tiles]
        tuner = triton.autotune(configs, ["length"], prune_configs_by={"early_config_prune": prune})(Launcher())
        used = tuner.run(length)
        assert hooks.chosen == {"tile_kernel": text(used)} and tuner.configs == configs
        return used

    return launch


@pytest.mark.parametrize(
    ("length", "choice", "pinned", "expected"),
    [
        (128, TUNE, None, 32),
        (128, FIRST, None, 128),
        (100, FIRST, None, 64),
        (1000, FIRST, None, 128),
        (128, TUNE, text(64), 64),
        (128, FIRST, text(64), 64),
        (128, Choice(seed=3), text(64), 64),
        (100, TUNE, text(128), 32),
        (100, FIRST, text(128), 64),
        (1000, TUNE, text(512), 32),
        (128, FIRST, OTHER_THAN + text(128), 64),
        (64, TUNE, OTHER_THAN + text(32), 64),
    ],
)
def test_the_configuration_is_one_that_the_kernel_allows(tile, length, choice, pinned, expected):
    assert tile(length, choice, pinned) == expected


def test_variants_take_every_configuration_in_turn_and_seeds_start_elsewhere(tile):
    assert {tile(128, Choice(seed=1, rank=rank)) for rank in range(3)} == {128, 64, 32}
    assert {tile(128, Choice(seed=seed)) for seed in range(12)} == {128, 64, 32}


def test_the_order_of_the_list_does_not_change_the_choice(tile):
    assert tile(128, Choice(seed=1), tiles=(32, 64, 128)) == tile(128, Choice(seed=1), tiles=(64, 128, 32))


def test_a_configuration_that_a_static_assert_rules_out_is_passed_over(tile):
    assert tile(128, FIRST, tiles=(8, 64)) == 64


def test_earlier_hooks_in_the_process_have_no_say(tile):
    TritonHooks()
    assert tile(128, TUNE) == 32


def test_kernels_of_one_name_have_their_own_configurations(tile):
    def tile_kernel(length, TILE):
        raise AssertionError("it is never launched")

    namesake, hooks = Launcher(), TritonHooks()
    namesake.fn = tile_kernel
    hooks.begin({"tile_kernel": text(64), "tile_kernel (2)": text(16)}, FIRST)
    for launcher, tiles in ((Launcher(), (32, 64)), (namesake, (128, 16, 64))):
        assert triton.autotune([triton.Config({"TILE": each}) for each in tiles], [])(launcher).run(1) == tiles[1]
    assert [len(offer.configurations) for offer in hooks.offers.values()] == [2, 3]


def test_a_configuration_that_one_width_refuses_is_tried_at_the_others():
    tuning = Tuning()

    def passes(head_dim, *unfit):
        offers = {"kernel": Offer("", ("small", "large"), frozenset(unfit))}
        case = Case({"op": "attention", "head_dim": head_dim})
        tuning.add(case, Verdict("passed", tuning={"kernel": "small"}, offers=offers), is_far=False)
        return [trial.cases[-1].head_dim for trial in tuning.singly(0)]

    passes(32), passes(128)
    assert [passes(64, "large"), passes(32, "large"), passes(128, "large")] == [[32], [128], []]
    assert tuning.summary()["kernel"].usable == ["small"]


def test_a_case_past_2_to_the_31_tries_only_what_no_other_case_offers():
    tuning = Tuning()
    for head_dim, offered, is_far in ((32, ("any", "rare"), True), (64, ("any",), False), (64, ("any",), True)):
        case = Case({"op": "attention", "head_dim": head_dim, "batch_copies": 1 + is_far})
        tuning.add(case, Verdict("passed", offers={"kernel": Offer("", offered)}), is_far)
    copies = {trial.tuning["kernel"]: [case.batch_copies for case in trial.cases] for trial in tuning.singly(0)}
    assert copies == {"any": [1], "rare": [2]}


def test_a_pinned_configuration_that_does_not_fit_gives_way_to_its_tiling_with_fewer_stages(tile):
    class Staged(Launcher):
        def run(self, length, TILE, num_stages, **_):
            return super().run(length, TILE * num_stages)

    hooks, configs = TritonHooks(), [triton.Config({"TILE": n}, num_stages=s) for n in (32, 128) for s in (1, 3)]
    hooks.begin({"tile_kernel": str(configs[-1])}, FIRST)
    assert triton.autotune(configs, [])(Staged()).run(1) == 128


def test_a_kernel_of_which_no_configuration_fits_still_raises(tile):
    with pytest.raises(triton.OutOfResources):
        tile(2000, FIRST, tiles=(1024, 512))


KERNELS = """
import os
import torch, triton
from triton.language import constexpr, int64, load, static_assert, static_range, store
from triton.language.extra import libdevice
from triton.language.math import exp2

@triton.autotune([triton.Config({"TILE": tile}) for tile in (8, 16, 32)], [])
@triton.jit
def factor(p, BUG: constexpr, TILE: constexpr):
    static_assert(TILE > 8)
    for _ in static_range(1):
        for step in range(1):
            p += step.to(int64)
        store(p, exp2(load(p)) * (2 if BUG and TILE == 32 else 1))

@triton.autotune([triton.Config({"TILE": tile}) for tile in range(12)], [])
@triton.jit
def tiled(p, TILE: constexpr):
    store(p, 1.0)

def many(q, k, v):
    return one_key(q, v, tiled[(1,)])[0]

@triton.autotune([triton.Config({}, num_warps=w, num_stages=s) for w in (2, 4, 8) for s in (1, 2)], [])
@triton.jit
def warped(p):
    store(p, 1.0)

def logged(q, k, v):
    out, _ = one_key(q, v, warped[(1,)])
    with open("launches", "a") as log:
        print(warped.best_config.num_warps, q.shape[3], v.shape[3], file=log)
    return out

@triton.jit
def on_a_gpu_only(p):
    store(p, libdevice.exp2(load(p)))

def one_key(q, v, launch):
    launch(x := torch.zeros(1))
    return (v * x.to(v.dtype)).expand(-1, q.shape[1], -1, -1).contiguous(), x

def correct(q, k, v):
    return one_key(q, v, lambda x: factor[(1,)](x, False))[0]

def wrong(q, k, v):
    return one_key(q, v, lambda x: factor[(1,)](x, True))[0]

def crashes(q, k, v):
    out, x = one_key(q, v, lambda x: factor[(1,)](x, True))
    return out if x == 1 else os.abort()

def needs_a_gpu(q, k, v):
    return one_key(q, v, on_a_gpu_only[(1,)])[0]
"""
ONE_KEY = ["--op", "attention", "--device", "cpu", "--where", "seqlen_k=1", "--where", "heads==kv_heads"]
ONE_KEY += ["--cases", "12", "--seed", "1", "--jobs", "1", "--specializes", "head_dim", "--json", "run.json"]


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.py").write_text(KERNELS)

    def run(name, *flags):
        (tmp_path / "run.json").unlink(missing_ok=True)
        CliRunner().invoke(app, ["check", f"k.py:{name}", *ONE_KEY, *flags])
        return json.loads((tmp_path / "run.json").read_text())["results"][0]

    return run


@pytest.mark.slow
def test_the_interpreter_runs_aliases_and_declines_libdevice(check):
    assert check("correct")["status"] == "passed"
    result = check("needs_a_gpu")
    assert result["status"] == "unverified" and "libdevice.exp2 needs a GPU" in str(result["reasons"])


@pytest.mark.slow
def test_later_runs_go_on_to_other_configurations_and_one_flag_tries_them_all(check):
    def tried(*flags):
        words = ["check", "k.py:many", *ONE_KEY[:8], "--cases", "2", "--jobs", "1", "--json", "run.json", *flags]
        Path("run.json").unlink(missing_ok=True)
        shown = CliRunner().invoke(app, words).output
        return json.loads(Path("run.json").read_text())["results"][0]["configurations"]["tiled"], shown

    (seeded, shown), (second, _), (again, _) = tried("--seed", "1"), tried(), tried("--seed", "1")
    assert f"{len(seeded['tried'])} of 12 configurations tried" in shown and again == seeded
    assert second["earlier"] == seeded["tried"] and not {*second["tried"]} & {*seeded["tried"]}
    whole, shown = tried("--all-configs")
    assert len(whole["tried"]) == 12 and "PASSED" in shown


@pytest.mark.slow
def test_all_configs_tries_each_tiling_at_each_width_and_at_lopsided_ones(check):
    flags = "--where", "head_dim_v>0", "--mode", "fwd"
    assert "autotuner configuration at other widths" in str(check("logged", *flags)["not_checked"])
    Path("launches").unlink()
    whole = check("logged", *flags, "--all-configs")
    assert whole["status"] == "passed" and "autotuner" not in str(whole["not_checked"])
    widths = [(size, size) for size in (16, 32, 64, 128, 256)] + [(16, 64), (32, 64), (64, 16), (64, 32)]
    wanted = {f"{warps} {keys} {values}" for warps in (2, 4, 8) for keys, values in widths}
    assert wanted <= {*Path("launches").read_text().splitlines()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wrong", "crashes"])
def test_a_default_check_finds_the_one_bad_configuration_and_saves_it(check, name):
    [failure] = check(name, "--fail-fast")["failures"]
    assert f"passes if factor has another configuration than {text(32)}" in failure["patterns"]
    assert json.loads(Path(failure["case_file"]).read_text())["tuning"] == {"factor": text(32)}
    assert CliRunner().invoke(app, ["replay", failure["case_file"], f"k.py:{name}", "--device", "cpu"]).exit_code == 1


MOSTLY_UNFIT = """
import runpy, sys, threading, torch, triton, triton.language as tl
runpy.run_path(sys.argv[1])  # without a GPU, it gives Triton a driver that compiles
from difftest.worker.triton_hooks import TritonHooks

@triton.autotune([triton.Config({"TILE": tile}) for tile in range(12)], [])
@triton.jit
def store(pointer, TILE: tl.constexpr):
    tl.static_assert(TILE == 9 or TILE == 11)
    tl.store(pointer, TILE)

plain, aside = triton.compiler.ASTSource.make_ir, set()

def make_ir(source, *given):
    if threading.current_thread() is not threading.main_thread():
        aside.update(source.constants.values())
    return plain(source, *given)

triton.compiler.ASTSource.make_ir = make_ir
hooks = TritonHooks()
store[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu"))
print(hooks.chosen["store"].split(",")[0], len(hooks.offers["store"].unfit), sorted(aside))
"""


@pytest.mark.slow
def test_configurations_compile_side_by_side_once_two_have_not_fitted_and_the_first_to_fit_runs(tmp_path):
    (script := tmp_path / "unfit.py").write_text(MOSTLY_UNFIT)
    driver = Path(__file__).parents[1] / "data" / "compiled_kernels.py"
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "TRITON_INTERPRET": "0"}
    run = subprocess.run([sys.executable, script, driver], env=environment, capture_output=True, text=True)
    assert run.stdout == f"TILE: 9 9 {list(range(2, 12))}\n", run.stderr
