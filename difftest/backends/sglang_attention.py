"""SGLang's Triton kernels for softmax attention. They take a cache as one run of slots."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.declare import backend
from .support import HALF_DTYPES, STALE_PAGES, Kernel, require_gpu, require_module, version_of
from .tables import offsets, slots

_OWN_SPLITS = 8  # the server's default
_DECODING = ("seqlen_q=1", "seqlen_k>0")
"""The server gives even a padding sequence one key."""
_COMPILED = ("dtype", "heads", "kv_heads", "head_dim", "head_dim_v", "page_size")


def decode(device: str) -> Kernel:
    attend = _decoder()

    @_declared("attention_decode", device, [*_DECODING, "head_dim_v>=16"], ["num_splits", "softcap", "sinks"])
    def attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        causal: bool,  # unused: it changes nothing for one query
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        num_splits: int | None,
    ) -> Any:
        keywords = {"logit_cap": softcap or 0.0, "sinks": sinks}
        return attend(q, k_cache, v_cache, cache_seqlens, block_table, scale, num_splits, **keywords)

    return attention


def mla(device: str) -> Kernel:
    attend = _decoder()
    widths = ["head_dim=288,576", "head_dim_v=256 if head_dim=288", "head_dim_v=512 if head_dim=576"]

    @_declared("mla_decode", device, [*_DECODING, *widths], ["num_splits"])
    def attention(
        q: Tensor,
        kv_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        head_dim_v: int,
        causal: bool,  # unused: it changes nothing for one query
        scale: float,
        num_splits: int | None,
    ) -> Any:
        caches = kv_cache, kv_cache[..., :head_dim_v]
        return attend(q, *caches, cache_seqlens, block_table, scale, num_splits, has_mla=True)

    return attention


def extend(device: str) -> Kernel:
    require_module("sglang")
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    where = [*STALE_PAGES, "head_dim_v>=16", "seqlen_q<=seqlen_k", "query_mask!=random if causal"]
    where += ["window_left!=0", "window_right==window_left if causal=false", "scale!=0"]
    specializes = ["causal", "window_left", "softcap", "sinks", "query_mask!=none"]

    @_declared("attention_paged", device, where, specializes)
    def attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        cu_seqlens_q: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        max_seqlen_q: int,
        causal: bool,
        scale: float,
        window: tuple[int, int] | None,
        softcap: float | None,
        sinks: Tensor | None,
        query_mask: Tensor | None,
        out: Tensor,
    ) -> Kernel:
        queries, page_size = cu_seqlens_q.diff(), k_cache.shape[1]
        cached, k, v = cache_seqlens - queries, k_cache.flatten(0, 1), v_cache.flatten(0, 1)
        prefix, new = (
            slots(block_table, page_size, 0 * cached, cached),
            slots(block_table, page_size, cached, cache_seqlens),
        )
        mask = None if query_mask is None else _flat_mask(query_mask, queries.tolist(), cached.tolist())
        starts = cu_seqlens_q.long()  # as its server's are, so that a token's offset has 64 bits
        arguments = (q, k[new], v[new], out, k, v, starts, offsets(cached), prefix, mask, causal)
        mask_starts, no_offsets = offsets(queries * cache_seqlens), torch.zeros_like(cached)
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)

        def run() -> tuple[Tensor, Tensor]:
            extend_attention_fwd(
                *(*arguments, mask_starts, max_seqlen_q, 1.0, 1.0),
                sm_scale=scale,
                logit_cap=softcap or 0.0,
                sliding_window_size=window[0] if window else -1,
                sinks=sinks,
                window_kv_offsets=no_offsets,
                lse_extend=lse,
                page_size=page_size,
            )
            return out, lse.T

        return run

    return attention


def sparse(device: str) -> Kernel:
    require_module("sglang")
    require_gpu(device)
    from sglang.kernels.ops.attention.dsa.triton_sparse_mla_prefill import sparse_mla_prefill

    @backend(
        op="mla_sparse",
        version=version_of("sglang"),
        dtypes=["bfloat16"],
        where=["backward=false", "rope_dim>0"],
        specializes=["heads", "head_dim", "head_dim_v"],
    )
    def attention(
        q: Tensor, kv: Tensor, indices: Tensor, head_dim_v: int, scale: float, topk_length: Tensor | None
    ) -> Any:
        return sparse_mla_prefill(q, kv, indices, scale, head_dim_v, topk_length=topk_length)

    return attention


def _flat_mask(query_mask: Tensor, queries: Sequence[int], cached: Sequence[int]) -> Tensor:
    """Each sequence's [queries, keys], one after another."""
    rows = zip(query_mask.split(list(queries)), cached, strict=True)
    return torch.cat([torch.cat([x.new_ones(len(x), n), x[:, : len(x)]], 1).flatten() for x, n in rows])


def _decoder() -> Kernel:
    require_module("sglang")
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Tensor,
        table: Tensor,
        scale: float,
        splits: int | None,
        **keywords: Any,
    ) -> Kernel:
        (batch, _, heads, _), (_, page_size, _, width), most = q.shape, v.shape, splits or _OWN_SPLITS
        caches, paging = (
            (k.flatten(0, 1), v.flatten(0, 1)),
            (offsets(lengths), slots(table, page_size, 0 * lengths, lengths)),
        )
        counts = torch.full_like(lengths, most)

        def run() -> tuple[Tensor, Tensor | None]:
            out, lse = q.new_empty(batch, heads, width), q.new_empty(batch, heads, dtype=torch.float32)
            scratch = (lse.new_empty(batch, heads, most, width), lse.new_empty(batch, heads, most))
            decode_attention_fwd(
                *(q[:, 0], *caches, out, *paging, *scratch, counts, most, scale, 1.0, 1.0),
                page_size=page_size,
                lse_out=lse,
                **keywords,
            )
            return out[:, None], lse[..., None] if keywords.get("sinks") is None else None  # it leaves the sink out

        return run

    return attend


def _declared(op: str, device: str, where: Sequence[str], specializes: Sequence[str]) -> Kernel:
    compiled = [*_COMPILED, *specializes] if device != "cpu" else []
    return backend(op=op, version=version_of("sglang"), dtypes=HALF_DTYPES, where=where, specializes=compiled)
