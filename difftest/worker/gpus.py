"""The GPUs that a process may use, and how to give it one of them. Asks the drivers, and imports no torch."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path

_GIB_PER_WORKER = 5
_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_RENDER_NODES = Path("/dev/dri")
_NVIDIA_SMI = ("nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits")
_BLOCKING_SYNC = 4
_CUDA, _HIP, _ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "ROCR"))


@dataclass(frozen=True)
class Gpu:
    name: str
    """What selects it in `variables`."""
    memory: int
    """In bytes; 0 where the driver does not say."""
    variables: tuple[str, ...]


@cache
def visible() -> list[Gpu]:
    return _nvidia() or _rocm()


def slots(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Each GPU once for every worker that it has room for, in the order in which workers take them."""
    return [gpu for row in zip_longest(*([gpu] * default_jobs(gpu.memory) for gpu in gpus)) for gpu in row if gpu]


def pinning(slot: int) -> dict[str, str]:
    """The environment variables that leave this machine's worker number `slot` one GPU."""
    if len(visible()) < 2:
        return {}
    every = slots(visible())
    gpu = every[slot % len(every)]
    return dict.fromkeys(gpu.variables, gpu.name)


def sleep_while_waiting(index: int) -> None:
    """By default CUDA spins while it waits for the GPU, which takes a core from the compilers."""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(index, _BLOCKING_SYNC)


def _nvidia() -> list[Gpu]:
    try:
        listing = subprocess.run(_NVIDIA_SMI, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.partition(",") for line in listing.splitlines() if line.startswith("GPU-"))
    found = [Gpu(uuid, int(mib) * 2**20 if mib.strip().isdecimal() else 0, (_CUDA,)) for uuid, _, mib in rows]
    return _among(found, os.environ.get(_CUDA))


def _rocm() -> list[Gpu]:
    """ROCR's list is applied first, and HIP's then counts within what that leaves."""
    found = []
    for node in sorted(_KFD_NODES.glob("[0-9]*"), key=lambda node: int(node.name)):
        with contextlib.suppress(OSError, KeyError, ValueError):  # a container cannot read the GPUs that it lacks
            own = _properties(node)
            if own["simd_count"] and os.access(_RENDER_NODES / f"renderD{own['drm_render_minor']}", os.R_OK | os.W_OK):
                memory = sum(_properties(bank)["size_in_bytes"] for bank in node.glob("mem_banks/*"))
                found.append(Gpu(f"GPU-{own.get('unique_id', 0):016x}", memory, (_HIP, _CUDA)))
    found = _among(found, os.environ.get(_ROCR))
    listed = os.environ.get(_HIP) or os.environ.get(_CUDA, os.environ.get(_HIP))
    return _among(found, ",".join(map(str, range(len(found)))) if listed is None else listed)


def _properties(folder: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, (folder / "properties").read_text().splitlines())}


def _among(gpus: list[Gpu], listed: str | None) -> list[Gpu]:
    """Those that a visible-devices variable lists, under its names for them. A list ends at its first bad entry."""
    if listed is None or not gpus:
        return gpus
    chosen = []
    for name in dict.fromkeys(map(str.strip, listed.split(","))):
        if name.startswith("MIG-"):
            fits = [replace(gpus[0], memory=0)]
        elif name.isdecimal():
            fits = gpus[int(name) : int(name) + 1]
        else:
            fits = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.name.startswith(name)]
        if len(fits) != 1:
            break
        chosen.append(replace(fits[0], name=name))
    return chosen


def default_jobs(device_memory: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if device_memory is None:
        return min(cores, 8)
    return max(1, min(cores - 1, 12, device_memory // (_GIB_PER_WORKER * 2**30)))
