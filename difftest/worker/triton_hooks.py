"""Watches Triton, where it is installed: what its autotuner picks, and what its interpreter cannot do."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

NO_BFLOAT16 = "Triton's interpreter computes wrongly in bfloat16"
_UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
"""The errors for which the autotuner passes over a configuration."""


def prepare_interpreter() -> None:
    """Lets kernels that are sound on a GPU run on a CPU."""
    with suppress(ImportError):
        _index_by_item(import_module("triton.runtime.interpreter"))
    _stand_in_driver()


def _index_by_item(interpreter: Any) -> None:
    """Triton 3.6 takes a loop's bounds by a conversion that numpy 2.4 refuses."""
    if patch := getattr(interpreter, "_patch_lang_tensor", None):

        def patched(tensor: Any, *rest: Any) -> None:
            patch(tensor, *rest)
            tensor.__index__ = lambda self: int(self.handle.data.item())

        interpreter._patch_lang_tensor = patched


def _stand_in_driver() -> None:
    """Many kernels ask Triton's driver for their device on import, and without a GPU there is no driver."""
    if triton := sys.modules.get("triton"):
        target = triton.backends.compiler.GPUTarget("cpu", 0, 1)
        driver = SimpleNamespace(
            get_current_target=lambda: target,
            get_active_torch_device=lambda: torch.device("cpu"),
            get_benchmarker=lambda: None,
        )
        triton.runtime.driver.set_active(driver)


class TritonHooks:
    def __init__(self, autotune: bool) -> None:
        self.autotune = autotune
        self.interpreted = False
        self.chosen: dict[str, str] = {}
        self.pinned: Mapping[str, str] = {}
        if interpreter := sys.modules.get("triton.runtime.interpreter"):
            self._watch_interpreter(interpreter.GridExecutor)
        if autotuner := sys.modules.get("triton.runtime.autotuner"):
            self._watch_autotuner(autotuner)

    def _watch_interpreter(self, executor: Any) -> None:
        launch = executor.__call__

        def watched(instance: Any, *args: Any, **kwargs: Any) -> Any:
            self.interpreted = True
            tensors = (getattr(argument, "base", argument) for argument in (*args, *kwargs.values()))
            if any(getattr(tensor, "dtype", None) is torch.bfloat16 for tensor in tensors):
                raise NotImplementedError(NO_BFLOAT16)
            return launch(instance, *args, **kwargs)

        executor.__call__ = watched

    def _watch_autotuner(self, autotuner: Any) -> None:
        run = getattr(autotuner.Autotuner.run, "unwatched", autotuner.Autotuner.run)  # the newest hooks alone apply
        unfit = [getattr(autotuner, name) for name in _UNFIT if hasattr(autotuner, name)]

        def watched(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            name, configs = tuner.base_fn.__name__, tuner.configs
            *earlier, last = self._offers(tuner, args, kwargs)
            try:
                for tuner.configs in earlier:
                    with suppress(*unfit):
                        return run(tuner, *args, **kwargs)
                tuner.configs = last
                return run(tuner, *args, **kwargs)
            finally:
                tuner.configs = configs
                if len(configs) > 1 and hasattr(tuner, "best_config"):
                    self.chosen[name] = str(tuner.best_config)

        vars(watched)["unwatched"] = run
        autotuner.Autotuner.run = watched

    def _offers(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[Any]]:
        """What to let the tuner choose from, in turn. None holds a configuration that tuning would have ruled out."""
        configs, pin = tuner.configs, self.pinned.get(tuner.base_fn.__name__)
        if len(configs) < 2 or (self.autotune and pin is None):
            return [configs]
        allowed = configs
        if tuner.early_config_prune:
            with suppress(Exception):  # without a GPU, it may fail to ask about one
                allowed = list(
                    tuner.early_config_prune(configs, dict(zip(tuner.arg_names, args, strict=False)), **kwargs)
                )
        pinned = [[config] for config in allowed if pin and str(config) == pin]
        return pinned + ([configs] if self.autotune or not allowed else [[config] for config in allowed])
