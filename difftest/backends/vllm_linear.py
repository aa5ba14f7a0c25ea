"""vLLM's Triton kernels for KDA and the gated delta rule. Their states are [V, K], and slot 0 is null."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.declare import backend
from .pools import ANY_POOL, HEADS, ONE_TOKEN, POOL_SHAPE, compiled_by, packed, unit_strides
from .support import ALL_DTYPES, HALF_DTYPES, Kernel, require_vllm, version_of

_DRAFTS = ("seqlen<=1 if speculative=false", "padded=none,last,scattered,tokens")
_COLUMN = "layout_state_indices=contiguous,offset,padded,spaced"  # it passes a column of the block table
_CHUNKED: dict[str, Any] = {"state_layout": "VK", "dtypes": HALF_DTYPES, "max_compiles": 4}
_PREFILL = ("backward=false", "head_dim<=256")


def _operations() -> Any:
    require_vllm()
    from vllm.third_party.flash_linear_attention import ops

    return ops


def _kimi() -> Any:
    require_vllm()
    if torch.version.hip:
        from vllm.models.kimi_k3.amd.ops.third_party import kda
    else:
        from vllm.models.kimi_k3.nvidia.ops.third_party import kda
    return kda


def _on_pool(op: str, device: str, where: Sequence[str], *specializes: str) -> Kernel:
    return backend(
        op=op,
        version=version_of("vllm"),
        dtypes=ALL_DTYPES,
        where=[*ANY_POOL, _COLUMN, *where],
        state_layout="VK",
        null_slot=0,
        specializes=compiled_by(device, *POOL_SHAPE, "layout_state_indices", *specializes),
    )


def _sigmoid_gating(op: str, device: str) -> Kernel:
    update = _operations().fused_sigmoid_gating_delta_rule_update

    @_on_pool(op, device, [*_DRAFTS, "scale>0", "spare_tokens=false,true"], "speculative", "draft_slots", "beta_scale")
    def decode(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        state_pool: Tensor,
        state_indices: Tensor,
        cu_seqlens: Tensor,
        scale: float,
        num_accepted: Tensor | None,
        beta_scale: float,
    ) -> Any:
        return update(
            *(A_log, g, beta, dt_bias, q, k, v),
            scale=scale,
            initial_state=state_pool,
            cu_seqlens=cu_seqlens,
            ssm_state_indices=state_indices,
            num_accepted_tokens=num_accepted,
            use_qk_l2norm_in_kernel=True,
            is_kda=op == "kda_decode",
            beta_scale=beta_scale,
        )[0]

    return decode


def gated_decode(device: str) -> Kernel:
    return _sigmoid_gating("gated_delta_decode", device)


def kda_sigmoid_gating(device: str) -> Kernel:
    return _sigmoid_gating("kda_decode", device)


def gated_packed(device: str) -> Kernel:
    update = _operations().fused_recurrent_gated_delta_rule_packed_decode

    @_on_pool("gated_delta_decode", device, ONE_TOKEN, "layout_g", "layout_beta")
    def decode(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        state_pool: Tensor,
        state_indices: Tensor,
        cu_seqlens: Tensor,
        scale: float,
    ) -> Kernel:
        mixed, out = packed(q, k, v), v.new_empty(v.shape)
        arguments = mixed, g[0], beta[0], A_log, dt_bias, scale, state_pool, out.transpose(0, 1), state_indices
        return lambda: update(*arguments, use_qk_l2norm_in_kernel=True)[0].transpose(0, 1)

    return decode


def kda_decode(device: str) -> Kernel:
    update = _kimi().fused_recurrent_kda
    where = [
        *_DRAFTS,
        "seqlen=1 if speculative=false",
        "heads==v_heads",
        *unit_strides("q", "k", "v", "g"),
        "layout_q==layout_k",
        "layout_q==layout_v",
        "head_dim_v==head_dim",  # q, k and v must have one stride between tokens
    ]

    @_on_pool("kda_decode", device, where, "speculative", "draft_slots", "lower_bound=0", "layout_q", "layout_g")
    def decode(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        state_pool: Tensor,
        state_indices: Tensor,
        cu_seqlens: Tensor,
        lower_bound: float | None,
        num_accepted: Tensor | None,
    ) -> Any:
        tables = cu_seqlens, state_indices, num_accepted
        return update(q, k, v, g, beta, A_log, dt_bias, lower_bound, state_pool, *tables)[0]

    return decode


def kda_packed(device: str) -> Kernel:
    update, where = _kimi().fused_recurrent_kda_packed_decode, [*ONE_TOKEN, "heads==v_heads", *unit_strides("g")]

    @_on_pool("kda_decode", device, where, "lower_bound=0", "scale", "layout_g")
    def decode(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        state_pool: Tensor,
        state_indices: Tensor,
        cu_seqlens: Tensor,
        scale: float,
        lower_bound: float | None,
    ) -> Kernel:
        mixed = packed(q, k, v)
        return lambda: update(mixed, g, beta, A_log, dt_bias, lower_bound, state_pool, state_indices, scale)[0]

    return decode


def gated_chunk(device: str) -> Kernel:
    chunk = _operations().chunk_gated_delta_rule
    specializes = compiled_by(device, *HEADS, "varlen", "initial_state", "output_final_state")

    @backend(op="gated_delta", version=version_of("vllm"), where=_PREFILL, specializes=specializes, **_CHUNKED)
    def prefill(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
    ) -> Any:
        return chunk(q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens)

    return prefill


def kda_chunk(device: str) -> Kernel:
    chunk, where = _kimi().chunk_kda_with_fused_gate, [*_PREFILL, "heads==v_heads", "lower_bound>=-5"]
    specializes = compiled_by(device, *HEADS, "varlen", "initial_state", "output_final_state", "lower_bound=0")

    @backend(op="kda_fused", version=version_of("vllm"), where=where, specializes=specializes, **_CHUNKED)
    def prefill(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        lower_bound: float | None,
        scale: float,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
    ) -> Any:
        return chunk(
            *(q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state, lower_bound),
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=cu_seqlens,
            out=v.new_empty(v.shape),  # or it writes over `v`
        )

    return prefill
