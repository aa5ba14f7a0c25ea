"""Poisons the memory that a kernel allocates, and puts a guard zone after each allocation.

It works in torch's dispatcher, so it reaches `at::empty` in C++ extensions as well as `torch.empty` in Python.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_ZONE = 4096  # elements
_MOST = 96  # allocations in one pass: enough for any fused kernel, and a cap on the cost for a loop over tokens
_ZONE_FILL = -1232.0
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class FreshMemory:
    def __init__(self, device: str) -> None:
        self._key = "CPU" if device == "cpu" else "CUDA"
        self._plain = {
            op: torch.library.get_kernel(f"aten::{op}", self._key) for op in ("empty.memory_format", "empty_strided")
        }
        self._zones: dict[int, Tensor] = {}
        self._left, self._poison = 0, 0.0

    @contextmanager
    def poisoned(self, poison: float) -> Iterator[None]:
        self._left, self._poison = _MOST, poison
        library = torch._C._dispatch_library("IMPL", "aten", "")  # `torch.library` would read the stack's source files
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for op in self._plain:
                library.impl(op, self._key, partial(self._allocate, op), True)  # type: ignore[call-arg]
        try:
            yield
        finally:
            library.reset()

    def overrun(self, tensor: Tensor) -> Tensor:
        """Whether anything was written just past the allocation that holds `tensor`."""
        zone = self._zones.get(tensor.untyped_storage().data_ptr())
        if zone is None or zone.dtype != tensor.dtype or _reach(tensor) > zone.storage_offset():
            return tensor.new_zeros((), dtype=torch.bool)
        return (zone != _ZONE_FILL).any()

    def forget(self) -> None:
        self._zones.clear()

    def _allocate(self, op: str, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        tensor: Tensor = self._plain[op].call_boxed(keys, *args, **kwargs)
        if self._left <= 0 or tensor.dtype not in _FLOATS or tensor.numel() < 2 or kwargs.get("pin_memory"):
            return tensor
        self._left -= 1
        size = _reach(tensor)
        whole = self._plain["empty.memory_format"].call_boxed(
            keys, [size + _ZONE], dtype=tensor.dtype, device=tensor.device
        )
        zone = whole.fill_(self._poison)[size:].fill_(_ZONE_FILL)
        if size <= 2**24:  # holding on to larger ones could run the kernel out of memory
            self._zones[whole.data_ptr()] = zone
        return tensor.set_(whole.untyped_storage(), 0, tensor.shape, tensor.stride())


def _reach(tensor: Tensor) -> int:
    return (
        int(tensor.storage_offset()) + 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    )
