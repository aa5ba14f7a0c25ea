"""Real models' heads and widths with long sequences, and shapes with offsets past 2^31. The most telling come first."""

from typing import Any

from ..common import far_layouts
from ..space import Shape

_HEADS = ("v_heads", "heads")
_LONG, _WIDE = (_HEADS, ("batch",), ("seqlen",)), (("batch",), ("seqlen",), _HEADS)
"""Where a shape costs too much, the first keeps its sequences long, and the second keeps its heads."""
_FREE = ("dtype", "varlen", "initial_state", "lower_bound")


def _heads(heads: int, v_heads: int, head_dim: int, head_dim_v: int = 0) -> dict[str, Any]:
    return {"head_dim": head_dim, "head_dim_v": head_dim_v or head_dim, "v_heads": v_heads, "heads": heads}


_KIMI, _QWEN, _QWEN_LARGE = _heads(32, 32, 128), _heads(16, 32, 128), _heads(16, 64, 128)
_NARROW, _BROAD, _EXPANDED = _heads(16, 16, 64), _heads(4, 4, 256), _heads(8, 8, 128, 256)


def _model(heads: dict[str, Any], tokens: int, cut: Any = _LONG, dearer: float = 1, **others: Any) -> Shape:
    return Shape(heads | {"seqlen": tokens, "gates": "slow", "output_final_state": True} | others, _FREE, cut, dearer)


MODELS = (
    _model(_KIMI, 4163),
    _model(_KIMI, 1024, backward=True),
    _model(_KIMI, 4096, _WIDE),
    _model(_NARROW, 8209),
    _model(_QWEN, 2048, keys="needle"),
    _model(_NARROW, 4163, backward=True),
    _model(_QWEN, 1089, varlen=True, batch=2),
    _model(_QWEN, 1040, _WIDE, backward=True),
    _model(_BROAD, 1089),
    _model(_KIMI, 2113, dearer=2, backward=True),
    _model(_EXPANDED, 2048),
    _model(_QWEN_LARGE, 1040, _WIDE),
    _model(_NARROW, 16411, dearer=2),
    _model(_KIMI, 1024, varlen=False, batch=2),
)

_FILLED = _heads(16, 16, 128) | {"gates": "slow"}
_SHORT = _FILLED | {"seqlen": 129, "backward": True}
"""A kernel keeps a state for each chunk, so with three chunks to 129 tokens its buffers outgrow the inputs."""

FAR = (
    Shape(_FILLED | {"seqlen": 2113}, ("dtype",), needs=("seqlen",), fill=1.02, label="dense tensors"),
    Shape(
        {"varlen": True} | _FILLED | {"seqlen": 2113},
        ("dtype",),
        needs=("varlen", "seqlen"),
        fill=1.02,
        label="packed tensors",
    ),
    Shape(_SHORT, ("dtype",), needs=("seqlen", "head_dim", "backward"), fill=0.35, label="states of chunks"),
    Shape(
        {"varlen": True, "output_final_state": True, "initial_state": True} | _SHORT | {"seqlen": 3},
        ("dtype",),
        needs=("varlen", "seqlen"),
        fill=1.02,
        filled=lambda case: case.batch * case.v_heads * case.head_dim * case.head_dim_v,
        label="states of packed sequences",
    ),
    Shape(
        {"varlen": True, "batch": 1} | _FILLED | {"seqlen": 2048, "gates": "strong"},
        ("dtype",),
        needs=("batch", "seqlen", "gates"),
        fill=1.02,
        copied="sequence_copies",
        variants=2,
        label="one sequence",
    ),
    Shape(  # narrow keys save memory: with keys of 128 channels, FLA's backward pass takes 132 GB
        {"backward": True} | _heads(16, 16, 16, 128) | {"varlen": True, "seqlen": 2113, "gates": "slow"},
        ("dtype",),
        needs=("seqlen", "backward"),
        fill=1.02,
        label="tokens of a backward pass",
    ),
    *far_layouts(
        _heads(4, 4, 128) | {"seqlen": 77, "batch": 3, "gates": "slow"},
        dict.fromkeys(("q", "k", "v", "g", "do", "out"), "seqlen"),
        (_HEADS,),
    ),
)

_SERVED = {"seqlen": 1, "slot_order": "shuffled"}

DECODING = tuple(
    Shape(heads | _SERVED | {"batch": batch}, _FREE, cut)
    for heads, batch, cut in ((_KIMI, 64, _WIDE), (_QWEN, 256, _LONG), (_QWEN_LARGE, 32, _WIDE))
)
_FEW = _heads(4, 4, 128) | {"seqlen": 1, "batch": 3}
FAR_POOLS = (
    Shape({"layout_state_pool": "far"} | _FEW, ("dtype",), needs=("layout_state_pool",), label="layout_state_pool=far"),
    *far_layouts(_FEW, dict.fromkeys(("q", "k", "v", "g", "out"), ""), (_HEADS,)),
)
