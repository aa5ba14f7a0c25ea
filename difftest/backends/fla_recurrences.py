"""FLA's chunked and recurrent kernels for GLA, DeltaNet and RWKV-7's recurrence."""

import functools
import inspect
import os
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.declare import backend
from .support import ALL_DTYPES, HALF_DTYPES, Kernel, keywords_of

os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"  # or some calls go to other libraries' kernels

_SHAPE = ("dtype", "heads", "head_dim", "head_dim_v", "cu_seqlens", "initial_state", "output_final_state")


def gla_chunk(device: str) -> Kernel:
    from fla.ops.gla import chunk_gla

    @_declared("gla", device, chunk_gla, ["g"])
    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor, **options: Any) -> Any:
        return chunk_gla(q, k, v, g, **options)

    return kernel


def gla_recurrent(device: str) -> Kernel:
    from fla.ops.gla import fused_recurrent_gla

    @_declared("gla", device, fused_recurrent_gla, specializes=["g"])
    def kernel(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, **options: Any) -> Any:
        return fused_recurrent_gla(q, k, v, gk=g, **options)

    return kernel


def simple_gla_chunk(device: str) -> Kernel:
    from fla import utils
    from fla.ops.simple_gla import chunk_simple_gla

    # FLA refuses its gated backward pass there, because Triton miscompiles it.
    refused = utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not getattr(utils, "TRITON_ABOVE_3_7_1", False)

    @_declared("gla", device, chunk_simple_gla, ["backward=false if g_head"] if refused else [], ["g_head"])
    def kernel(q: Tensor, k: Tensor, v: Tensor, g_head: Tensor | None, **options: Any) -> Any:
        return chunk_simple_gla(q, k, v, g=g_head, **options)

    return kernel


def simple_gla_recurrent(device: str) -> Kernel:
    from fla.ops.simple_gla import fused_recurrent_simple_gla

    @_declared("gla", device, fused_recurrent_simple_gla, specializes=["g_head"])
    def kernel(q: Tensor, k: Tensor, v: Tensor, g_head: Tensor | None, **options: Any) -> Any:
        return fused_recurrent_simple_gla(q, k, v, g=g_head, **options)

    return kernel


def delta_chunk(device: str) -> Kernel:
    from fla.ops.delta_rule import chunk_delta_rule

    @_declared("delta_net", device, chunk_delta_rule, dtypes=HALF_DTYPES)
    def kernel(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **options: Any) -> Any:
        return chunk_delta_rule(q, k, v, beta, **options)

    return kernel


def delta_recurrent(device: str) -> Kernel:
    from fla.ops.delta_rule import fused_recurrent_delta_rule

    @_declared("delta_net", device, fused_recurrent_delta_rule)
    def kernel(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, **options: Any) -> Any:
        return fused_recurrent_delta_rule(q, k, v, beta, **options)

    return kernel


def dplr_chunk(device: str) -> Kernel:
    from fla.ops.generalized_delta_rule import chunk_dplr_delta_rule

    @_declared("dplr", device, chunk_dplr_delta_rule, dtypes=HALF_DTYPES)
    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, g: Tensor, **options: Any) -> Any:
        return chunk_dplr_delta_rule(q, k, v, a, b, g, **options)

    return kernel


def dplr_recurrent(device: str) -> Kernel:
    from fla.ops.generalized_delta_rule import fused_recurrent_dplr_delta_rule

    @_declared("dplr", device, fused_recurrent_dplr_delta_rule, ["backward=false"])
    def kernel(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, g: Tensor, **options: Any) -> Any:
        return fused_recurrent_dplr_delta_rule(q, k, v, a, b, g, **options)

    return kernel


def _options(
    scale: float | None, initial_state: Tensor | None, cu_seqlens: Tensor | None, output_final_state: bool
) -> None:
    """Every one of these kernels takes them under the same names."""


def _declared(
    op: str,
    device: str,
    entry: Kernel,
    where: Sequence[str] = (),
    specializes: Sequence[str] = (),
    dtypes: Sequence[str] = ALL_DTYPES,
) -> Kernel:
    import fla

    vary = {"state_v_first": [False, True]} if "state_v_first" in inspect.signature(entry).parameters else {}
    compiled = () if device == "cpu" else (*_SHAPE, *specializes, *vary)
    declare = backend(
        op=op, version=fla.__version__, dtypes=dtypes, where=where, specializes=compiled, max_compiles=8, vary=vary
    )
    return lambda kernel: declare(keywords_of(_options, vary)(_with_turned_states(kernel)))


def _with_turned_states(kernel: Kernel) -> Kernel:
    @functools.wraps(kernel)
    def adapted(*tensors: Tensor, initial_state: Tensor | None, **options: Any) -> Any:
        def turned(state: Tensor | None) -> Tensor | None:
            return state.mT if state is not None and options.get("state_v_first") else state

        out, final_state = kernel(*tensors, initial_state=turned(initial_state), **options)
        return out, turned(final_state)

    return adapted
