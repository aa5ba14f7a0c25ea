"""Pinning or skipping Triton's autotuner never runs a configuration that tuning would have ruled out."""

import pytest

from difftest.worker.triton_hooks import TritonHooks

triton = pytest.importorskip("triton")


def tile_kernel(length, TILE):
    raise AssertionError("it is never launched")


class Launcher:
    """Stands where a compiled kernel would, and returns the tile that it was given."""

    fn, arg_names = staticmethod(tile_kernel), ("length", "TILE")

    def run(self, length, TILE, **_):
        if TILE > 256:
            raise triton.OutOfResources(TILE, 256, "shared memory")
        return TILE


@pytest.fixture
def tile(monkeypatch):
    """The tile that a kernel gets, of 512, 128, 64 and 32. None may exceed its length, and 512 does not fit."""
    tuner_kind = triton.runtime.autotuner.Autotuner
    monkeypatch.setattr(tuner_kind, "run", tuner_kind.run)
    monkeypatch.setattr(tuner_kind, "_bench", lambda _, *args, config, **kwargs: [config.kwargs["TILE"]])

    def launch(length, autotune, pinned=None, tiles=(512, 128, 64, 32)):
        def prune(configs, arguments, **_):
            return [config for config in configs if config.kwargs["TILE"] <= arguments["length"]]

        hooks = TritonHooks(autotune)
        hooks.pinned = {"tile_kernel": str(triton.Config({"TILE": pinned}))} if pinned else {}
        configs = [triton.Config({"TILE": each}) for each in tiles]
        tuner = triton.autotune(configs, ["length"], prune_configs_by={"early_config_prune": prune})(Launcher())
        used = tuner.run(length)
        assert hooks.chosen == {"tile_kernel": str(triton.Config({"TILE": used}))} and tuner.configs == configs
        return used

    return launch


@pytest.mark.parametrize(
    ("length", "autotune", "pinned", "expected"),
    [
        (128, True, None, 32),
        (128, False, None, 128),
        (100, False, None, 64),
        (1000, False, None, 128),
        (128, True, 64, 64),
        (128, False, 64, 64),
        (100, True, 128, 32),
        (100, False, 128, 64),
        (1000, True, 512, 32),
    ],
)
def test_the_configuration_is_one_that_the_kernel_allows(tile, length, autotune, pinned, expected):
    assert tile(length, autotune, pinned) == expected


def test_earlier_hooks_in_the_process_have_no_say(tile):
    TritonHooks(autotune=False)
    assert tile(128, True) == 32


def test_a_kernel_of_which_no_configuration_fits_still_raises(tile):
    with pytest.raises(triton.OutOfResources):
        tile(2000, False, tiles=(1024, 512))
