"""vLLM's Triton kernels for softmax attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.declare import backend
from .support import FP8_CACHES, HALF_DTYPES, SERVED, STALE_PAGES, Kernel, require_vllm, version_of

_GRID, _SEGMENTS = 128, 16  # as vLLM's Triton backend sizes the split path
_OWN_SPLITS = 4
_DECODING = ("seqlen_q=1", "seqlen_k>0", "kv_scales=none,tensor", *FP8_CACHES)
"""A sequence with no key is padding to vLLM, which never reads its result."""
_COMPILED = ("dtype", "kv_dtype", "heads", "kv_heads", "head_dim", "head_dim_v", "page_size")


def unified(device: str) -> Kernel:
    require_vllm()
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    trees = "none" if device == "cpu" else "none,shared"  # the interpreter gets `and` between its tensors wrong
    vary: dict[str, list[Any]] = {"per_sequence": [False, True], "prefix_ranges": ["none", "empty", "clamped"]}

    @_declared(
        "attention_paged",
        device,
        where=[
            *(*SERVED["attention_paged"], *FP8_CACHES, "kv_scales=none,tensor,token", "head_dim_v==head_dim"),
            *("seqlen_q<=seqlen_k", "window_right==window_left if causal=false", "causal if alibi"),
            *("causal if attention_chunk>0", "window=false if attention_chunk>0", f"query_mask={trees}"),
            "causal if prefix_ranges!=none",  # they are exceptions to a causal mask
        ],
        specializes=[
            "kv_scales",
            "causal",
            "window_left",
            "softcap>0",
            "sinks",
            "alibi",
            "attention_chunk",
            "query_mask",
            *vary,
        ],
        vary=vary,
    )
    def attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        cu_seqlens_q: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        causal: bool,
        scale: float,
        window: tuple[int, int] | None,
        softcap: float | None,
        sinks: Tensor | None,
        alibi_slopes: Tensor | None,
        attention_chunk: int | None,
        query_mask: Tensor | None,
        k_descale: Tensor | None,
        v_descale: Tensor | None,
        out: Tensor,
        per_sequence: bool,
        prefix_ranges: str,
    ) -> Kernel:
        keywords: dict[str, Any] = {"q_descale": None, "k_descale": None, "v_descale": None}
        if k_descale is not None and k_descale.ndim == 3:
            keywords |= {"k_scale_cache": k_descale, "v_scale_cache": v_descale}
            keywords["kv_quant_mode"] = KVQuantMode.FP8_PER_TOKEN_HEAD
        elif k_descale is not None:
            keywords |= {"k_descale": k_descale, "v_descale": v_descale, "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}
        if attention_chunk:
            window, keywords["chunk_lookback"] = (attention_chunk - 1, 0), 0
        if query_mask is not None:  # one tree serves every sequence, and the longest has all of it
            rows = cu_seqlens_q[cu_seqlens_q.diff().argmax()] + torch.arange(query_mask.shape[1], device=q.device)
            keywords["qq_bias"] = torch.where(query_mask[rows], 0.0, -torch.inf)
        if prefix_ranges != "none":  # each starts where it ends, and elsewhere than any other
            ends = 3 * torch.arange(2 * len(cache_seqlens), dtype=torch.int32, device=q.device).flip(0)
            keywords["mm_prefix_range"] = ends.view(-1, 2, 1).repeat(1, 1, 2)
            keywords["mm_prefix_clamp_sliding_window"] = prefix_ranges == "clamped"
        is_causal = torch.full_like(cache_seqlens, causal, dtype=torch.bool) if per_sequence else causal
        threshold = _GRID // k_cache.shape[2]
        scratch, width = (min(len(q), 8 * threshold), q.shape[1], _SEGMENTS), 1 << (q.shape[2] - 1).bit_length()
        return lambda: unified_attention(
            *(q, k_cache, v_cache, out, cu_seqlens_q, max_seqlen_q, cache_seqlens, max_seqlen_k),
            *(scale, is_causal, window or (-1, -1), block_table, softcap or 0.0),
            seq_threshold_3D=threshold,
            num_par_softmax_segments=_SEGMENTS,
            softmax_segm_output=q.new_empty(*scratch, width, dtype=torch.float32),
            softmax_segm_max=q.new_empty(scratch, dtype=torch.float32),
            softmax_segm_expsum=q.new_empty(scratch, dtype=torch.float32),
            sinks=sinks,
            alibi_slopes=alibi_slopes,
            **keywords,
        )

    return attention


def decode(device: str) -> Kernel:
    attend = _decoder(device)

    @_declared(
        "attention_decode",
        device,
        where=[*_DECODING, *STALE_PAGES, "head_dim_v>=16"],
        specializes=["num_splits", "window_left", "softcap"],
    )
    def attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        causal: bool,  # unused: it changes nothing for one query
        scale: float,
        window: tuple[int, int] | None,
        softcap: float | None,
        num_splits: int | None,
        k_descale: Tensor | None,
        v_descale: Tensor | None,
    ) -> Any:
        keywords = {"logit_cap": softcap or 0.0, "k_scale": k_descale, "v_scale": v_descale}
        keywords |= {"sliding_window": window[0] + 1} if window and window[0] >= 0 else {}
        return attend(q, k_cache, v_cache, cache_seqlens, block_table, scale, num_splits, **keywords)

    return attention


def mla(device: str) -> Kernel:
    attend = _decoder(device)

    @_declared("mla_decode", device, where=_DECODING, specializes=["num_splits"])
    def attention(
        q: Tensor,
        kv_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        head_dim_v: int,
        causal: bool,  # unused: it changes nothing for one query
        scale: float,
        num_splits: int | None,
        kv_descale: Tensor | None,
    ) -> Any:
        caches, factors = (kv_cache, kv_cache[..., :head_dim_v]), {"k_scale": kv_descale, "v_scale": kv_descale}
        return attend(q, *caches, cache_seqlens, block_table, scale, num_splits, is_mla=True, **factors)

    return attention


def sparse(device: str) -> Kernel:
    require_vllm()
    from vllm.v1.attention.ops.xpu_mla_sparse import triton_bf16_mla_sparse_interface

    @backend(
        op="mla_sparse",
        version=version_of("vllm"),
        dtypes=["bfloat16"],
        where=["backward=false", "head_dim_v=512", "topk%16==0"],
        lse_layout="BSH",
        specializes=["heads", "head_dim", "topk", "sinks"] if device != "cpu" else [],
    )
    def attention(q: Tensor, kv: Tensor, indices: Tensor, head_dim_v: int, scale: float, sinks: Tensor | None) -> Any:
        out, _, lse = triton_bf16_mla_sparse_interface(
            q, kv, indices, scale, head_dim_v, q.shape[2] - head_dim_v, sinks
        )
        return out, lse if sinks is None else None  # its lse leaves the sink out

    return attention


def _decoder(device: str) -> Kernel:
    require_vllm()
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    one = torch.ones((), device=device)  # as a layer passes it; given None, each call waits to make its own

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Tensor,
        table: Tensor,
        scale: float,
        splits: int | None,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor]:
        (batch, _, heads, _), width, splits = q.shape, v.shape[3], splits or _OWN_SPLITS
        out, lse = q.new_empty(batch, heads, width), q.new_empty(batch, heads, dtype=torch.float32)
        scratch = q.new_empty(batch, heads, splits, width + 1, dtype=torch.float32)
        keywords |= {name: one for name in ("k_scale", "v_scale") if keywords[name] is None}
        decode_attention_fwd(q[:, 0], k, v, out, lse, table, lengths, scratch, splits, scale, k.shape[1], **keywords)
        return out[:, None], lse[..., None]

    return attend


def _declared(op: str, device: str, where: Sequence[str], specializes: Sequence[str], **declared: Any) -> Kernel:
    compiled = [*_COMPILED, *specializes] if device != "cpu" else []
    return backend(op=op, version=version_of("vllm"), dtypes=HALF_DTYPES, where=where, specializes=compiled, **declared)
