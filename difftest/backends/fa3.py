"""FlashAttention-3."""

from collections.abc import Sequence
from importlib import import_module, util
from typing import Any

import torch
from torch import Tensor

from ..core.declare import backend
from ..core.errors import Unavailable
from .support import HALF_DTYPES, SERVED, Kernel, declining, keywords_of, require_module, require_nvidia, version_of
from .tables import unless_contiguous

_LEFT_OUT = r"This flash attention build does not support .*"
_SAME_DTYPES = "kv_dtype=same"
_TILES = (64, 96, 128, 192, 256)
_UNLESS_BUILT = {
    "BACKWARD": "backward=false",
    "LOCAL": "window=false and attention_chunk=0",
    "SOFTCAP": "softcap=0",
    "FP16": "dtype!=float16",
    "FP8": "dtype!=fp8",
    "SPLIT": "num_splits<=1",
    "PACKGQA": "pack_gqa!=true",
}
# v may have any width if q and k have at most 64, and 104 to 128 if they have 136 to 192.
_UNEQUAL_WIDTHS = (
    "head_dim_v<=512",
    f"head_dim_v==head_dim if head_dim={','.join(map(str, range(72, 129, 8)))}",
    *(f"head_dim_v=104,112,120,128,{width} if head_dim={width}" for width in range(136, 193, 8)),
    "head_dim_v==head_dim if head_dim>192",
    "head_dim_v<=256 if backward",
)


def dense(device: str) -> Kernel:
    library, hopper = _library(device)

    @_declared("attention", hopper, fp8=hopper)
    def attention(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, **options: Any) -> Any:
        with declining(_LEFT_OUT):
            return library.flash_attn_func(q, k, v, return_attn_probs=return_lse, **_options(**options))

    return attention


def varlen(device: str) -> Kernel:
    library, hopper = _library(device)

    @_declared("attention_varlen", hopper, fp8=hopper)
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        seqused_q: Tensor | None,
        seqused_k: Tensor | None,
        return_lse: bool,
        **options: Any,
    ) -> Any:
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
        with declining(_LEFT_OUT):
            return library.flash_attn_varlen_func(
                q, k, v, *lengths, return_attn_probs=return_lse, **_options(**options)
            )

    return attention


def decode(device: str) -> Kernel:
    library, hopper = _library(device)

    appending = ["k_new=false"] if "APPENDKV" in _disabled() else []

    @_declared("attention_decode", hopper, where=["num_splits<=256", *appending, _SAME_DTYPES])
    def attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        num_splits: int | None,
        return_lse: bool,
        k_new: Tensor | None,
        v_new: Tensor | None,
        rotary_cos: Tensor | None,
        rotary_sin: Tensor | None,
        rotary_interleaved: bool,
        **options: Any,
    ) -> Kernel:
        keywords = _options(**options) | {"num_splits": num_splits or 0}
        keywords |= {"k": k_new, "v": v_new, "rotary_interleaved": rotary_interleaved}
        keywords |= {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
        return _cached(library, q, k_cache, v_cache, cache_seqlens, block_table, return_lse, keywords)

    return attention


def paged(device: str) -> Kernel:
    library, hopper = _library(device)

    @_declared("attention_paged", hopper, where=[_SAME_DTYPES])
    def attention(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        cu_seqlens_q: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        max_seqlen_q: int,
        return_lse: bool,
        **options: Any,
    ) -> Kernel:
        keywords = _options(**options) | {"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
        return _cached(library, q, k_cache, v_cache, cache_seqlens, block_table, return_lse, keywords)

    return attention


def mla(device: str) -> Kernel:
    library, _ = _library(device, oldest=9)
    if _disabled() & {"HDIM64", "HDIMDIFF64"}:
        raise Unavailable("this build leaves out the kernels for a head dim of 64 with wider values")

    @backend(
        op="mla_decode",
        version=version_of("flash_attn_3"),
        dtypes=["bfloat16"] if "FP16" in _disabled() else HALF_DTYPES,
        where=["head_dim_v>=256", "head_dim_v<=512", "rope_dim>0", "rope_dim<=64", "num_splits<=256"],
        empty_lse=-torch.inf,
    )
    def attention(
        q: Tensor,
        kv_cache: Tensor,
        cache_seqlens: Tensor,
        block_table: Tensor,
        head_dim_v: int,
        causal: bool,
        scale: float,
        num_splits: int | None,
        return_lse: bool,
    ) -> Kernel:
        (q_latent, q_rope), (latent, rope) = (x.tensor_split([head_dim_v], -1) for x in (q, kv_cache))
        keywords = {"qv": q_latent, "causal": causal, "softmax_scale": scale, "num_splits": num_splits or 0}
        return _cached(library, q_rope, rope, latent, cache_seqlens, block_table, return_lse, keywords)

    return attention


def _library(device: str, oldest: int = 8) -> tuple[Any, bool]:
    """The interface, and whether the GPU is a Hopper."""
    require_module("flash_attn_interface")
    major = require_nvidia(device, oldest, 9)
    library = import_module("flash_attn_interface")
    if getattr(library, "USE_TRITON_ROCM", False):
        raise Unavailable("it would run a Triton copy for AMD; unset FLASH_ATTENTION_TRITON_AMD_ENABLE")
    return library, major == 9


def _disabled() -> set[str]:
    """What was left out of this build. A full one takes hours, so most are partial."""
    flags = import_module("flash_attn_config").CONFIG["build_flags"] if util.find_spec("flash_attn_config") else {}
    return {name.partition("_DISABLE_")[2] for name, chosen in flags.items() if chosen and "_DISABLE_" in name}


def _declared(op: str, hopper: bool, fp8: bool = False, where: Sequence[str] = ()) -> Kernel:
    disabled = _disabled()
    if op != "attention" and "VARLEN" in disabled:
        raise Unavailable("this build was made with FLASH_ATTENTION_DISABLE_VARLEN")
    limits = [limit for name, limit in _UNLESS_BUILT.items() if name in disabled and (fp8 or name != "FP8")]
    limits.append(f"head_dim<={max(tile for tile in _TILES if f'HDIM{tile}' not in disabled)}")
    if op in ("attention", "attention_varlen"):
        limits.append("attention_chunk=0 if backward")
    if hopper and not any(name.startswith("HDIM") for name in disabled):
        limits += _UNEQUAL_WIDTHS
    vary: dict[str, list[Any]] = {"pack_gqa": [None, False, True]}
    if op == "attention_paged":
        vary["num_splits"] = [0, 1, 3]
    elif op != "attention_decode":
        vary |= {"num_splits": [1, 0, 3], "deterministic": [False, True]}
        limits += [f"deterministic=false if {width}>192" for width in ("head_dim", "head_dim_v")]
    declare = backend(
        op=op,
        version=version_of("flash_attn_3"),
        dtypes=[*HALF_DTYPES, *["fp8"] * fp8],
        where=[*limits, *SERVED[op], *where],
        empty_lse=-torch.inf,
        vary=vary,
    )
    return lambda kernel: declare(keywords_of(_options, vary)(kernel))


def _options(
    causal: bool,
    scale: float,
    window: tuple[int, int] | None,
    softcap: float | None,
    attention_chunk: int | None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    **varied: Any,
) -> dict[str, Any]:
    return varied | {
        "causal": causal,
        "softmax_scale": scale,
        "window_size": window or (-1, -1),
        "softcap": softcap or 0.0,
        "attention_chunk": attention_chunk or 0,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
    }


def _cached(
    library: Any,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    block_table: Tensor,
    return_lse: bool,
    keywords: dict[str, Any],
) -> Kernel:
    paging = {"cache_seqlens": cache_seqlens, "page_table": unless_contiguous(block_table, k_cache)}

    @declining(_LEFT_OUT)
    def attend() -> Any:
        result = library.flash_attn_with_kvcache(
            q, k_cache, v_cache, return_softmax_lse=return_lse, **paging, **keywords
        )
        return result[:2] if return_lse else result

    return attend
