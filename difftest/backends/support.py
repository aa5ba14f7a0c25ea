"""What adapters share."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata, util
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from ..core.errors import Unavailable

TORCH_VERSION = str(torch.__version__)
ALL_DTYPES = ("float16", "bfloat16", "float32")
HALF_DTYPES = ("float16", "bfloat16")
STALE_PAGES = ("stale_pages=false,true", "poison!=nan if stale_pages")
SPARE_TOKENS = ("spare_tokens=false,true", "poison!=nan if spare_tokens", "backward=false if spare_tokens")
"""A server leaves other requests' values in freed pages and in the padding of a captured batch. Those are finite."""
FP8_CACHES = ("kv_dtype=same,fp8",)
SERVED = {
    "attention": (),
    "attention_varlen": SPARE_TOKENS,
    "attention_decode": STALE_PAGES,
    "attention_paged": STALE_PAGES + SPARE_TOKENS,
}

Kernel = Callable[..., Any]


def require_gpu(device: str) -> None:
    if device == "cpu":
        raise Unavailable("it needs a GPU, and a CUDA or ROCm build of torch")


def require_module(name: str) -> ModuleSpec:
    """Comes before the check for a GPU, so that how to install a library is told on any machine. Imports nothing."""
    if found := util.find_spec(name):
        return found
    raise ModuleNotFoundError(f"No module named {name!r}")


def require_vllm() -> None:
    """vLLM turns Triton off where it finds no GPU, and its interpreter too, unless the GPUs seem to be hidden."""
    require_module("vllm")
    if not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def require_nvidia(device: str, oldest: int, newest: int | None = None) -> int:
    """The major number of the GPU's compute capability."""
    span = f"{oldest}.0 or later" if newest is None else f"{oldest}.x" + f" to {newest}.x" * (newest > oldest)
    needs = f"it needs an NVIDIA GPU of compute capability {span}"
    if device == "cpu" or torch.version.hip:
        raise Unavailable(f"{needs}, and a CUDA build of torch")
    major, minor = torch.cuda.get_device_capability(device)
    if not oldest <= major <= (newest or major):
        raise Unavailable(f"{needs}, and this one has {major}.{minor}")
    return major


def version_of(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


@contextmanager
def declining(refusal: str) -> Iterator[None]:
    """For what a library refuses by name and no limit can express. An error that does not match stays a failure."""
    try:
        yield
    except Exception as error:
        if found := re.search(refusal, str(error)):
            raise NotImplementedError(found[0]) from None
        raise


def keywords_of(translate: Kernel, vary: Iterable[str] = ()) -> Callable[[Kernel], Kernel]:
    """Makes a kernel that hands its `**options` to `translate` name all that `translate` names, and those to vary."""
    return naming(vary, [x for x in inspect.signature(translate).parameters.values() if x.kind is not x.VAR_KEYWORD])


def naming(vary: Iterable[str], others: Iterable[inspect.Parameter] = ()) -> Callable[[Kernel], Kernel]:
    """Puts these names in the place of a kernel's `**options`."""
    by_name = inspect.Parameter.KEYWORD_ONLY
    added = [*(each.replace(kind=by_name) for each in others), *(inspect.Parameter(name, by_name) for name in vary)]

    def attach(kernel: Any) -> Kernel:
        *own, _ = inspect.signature(kernel).parameters.values()
        kernel.__signature__ = inspect.Signature([*own, *added])
        return kernel

    return attach
