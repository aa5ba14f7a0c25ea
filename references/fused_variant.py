"""Launches a Triton kernel without the search for a compiled variant, which costs more than a small launch does."""

from contextlib import nullcontext
from typing import Any

import torch


class Variant:
    """A kernel with its constants, which come last. Its other arguments must be alike, to Triton, in every call."""

    def __init__(self, kernel: Any, **constants: Any) -> None:
        self._kernel, self._constants = kernel, constants
        self._last = [constants[name] for name in kernel.arg_names if name in constants]
        self._compiled: dict[torch.device, Any] = {}

    def compiled(self, device: torch.device, *arguments: Any) -> Any:
        if device not in self._compiled:
            with torch.cuda.device(device):
                compiled = self._kernel.warmup(*arguments, grid=(1,), **self._constants)
                compiled[1, 1, 1]  # builds its launcher, and loads it
            self._compiled[device] = compiled
        return self._compiled[device]

    def launch(self, device: torch.device, grid: tuple[int, int], *arguments: Any) -> None:
        if device.type == "cpu":  # Triton's interpreter
            self._kernel[grid](*arguments, **self._constants)
            return
        with nullcontext() if device.index == torch.cuda.current_device() else torch.cuda.device(device.index):
            self.compiled(device, *arguments)[(*grid, 1)](*arguments, *self._last)
