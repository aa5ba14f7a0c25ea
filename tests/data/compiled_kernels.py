"""Triton kernels that are compiled, not interpreted. Without a GPU a stand-in driver loads them and launches nothing.

A comment of the form `# is: WORD` lets a test find a line.
"""

import os
from types import SimpleNamespace

import torch
import triton
import triton.experimental.gluon.language  # the compiler needs it, and it cannot be imported once the knob is turned
import triton.language as tl
from triton.backends.compiler import GPUTarget

import difftest

triton.knobs.runtime.interpret = False
if not torch.cuda.is_available():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            launcher_cls=lambda *_: lambda *_: None,
            utils=SimpleNamespace(
                get_device_properties=lambda _: {"max_shared_mem": 2**17},
                load_binary=lambda *_: (1, 1, 0, 0, 1024),
                unload_module=lambda _: None,
            ),
        )
    )


@triton.jit
def doubled(x, EARLY: tl.constexpr):
    if EARLY:
        return x + x  # is: early
    return x * 2  # is: late


@triton.jit
def marks(pointer, length, WIDE: tl.constexpr, CAUSAL: tl.constexpr, GROUPED: tl.constexpr = False):
    """Stores a number that depends on every flag."""
    ONE: tl.constexpr = 1  # is: constant
    value = tl.load(  # is: several lines
        pointer,
    )
    unused = value + ONE  # noqa: F841  # is: dead
    other = doubled(value, CAUSAL)
    if WIDE:
        value = other  # is: alias
        if CAUSAL and GROUPED:
            value += 3  # is: rare
    if length < 0:
        return  # is: never run
    else:
        value += 1  # is: other arm
    tl.store(pointer, value)  # is: last


@difftest.backend(
    op="attention",
    dtypes="float16",
    where=["seqlen_q<=9", "seqlen_k<=9", "batch=1", "heads<=2", "contiguous", "calls=once"],
    specializes=["head_dim>192", "causal", "heads==kv_heads", "head_dim%16==0", "scale=default"],
    max_compiles=2,
)
def attend(q, k, v, causal, scale):
    group = q.shape[2] // k.shape[2]
    launched = marks[(1,)](q.new_zeros(1, dtype=torch.int32), 5, q.shape[3] > 192, causal, group > 1)
    if "NEEDS_ITS_LAUNCH" in os.environ:
        assert launched.name == "marks"
    k, v = (x.repeat_interleave(group, 2).float() for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * scale
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(k.shape[1] - q.shape[1] + 1) & causal
    weights = scores.masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v * float(os.environ.get("GAIN", "1"))).to(q.dtype)
