"""The cases of `mla_sparse`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import common
from ..hints import Hints
from ..space import Field, Shape, Space
from . import features
from .paged_space import MLA, latent_of
from .space import DENSE

_TOPK = (1, 2, 3, 5, 15, 16, 17, 32, 33, 48, 63, 64, 65, 100, 128, 129, 192, 256, 384, 512, 1024, 2048)
_SELECTIONS = ("sorted", "random", "causal", "shared", "holes", "empty_rows")
_SHAPE = {"dtype": "bfloat16", "heads": 128, "head_dim": 576, "head_dim_v": 512, "topk": 2048, "selection": "random"}
_DECODING = _SHAPE | {"seqlen_q": 64, "seqlen_k": 2113}
_LONG, _WIDE = (("heads",), ("seqlen_q",), ("seqlen_k", "topk")), (("seqlen_q",), ("seqlen_k", "topk"), ("heads",))

_FIELDS = (
    common.DTYPE,
    common.BACKWARD,
    replace(common.length("seqlen_q", "queries", ragged=False), large=(4097,)),
    common.length("seqlen_k", "rows of kv", ragged=False),
    Field("topk", "indices for each query", _TOPK, span=(1, 2**16), steps=_TOPK),
    *(MLA.fields[name] for name in ("head_dim", "head_dim_v", "heads", "kv_heads", "scale")),
    *features.fields(features.FP8_LATENT),
    Field("selection", "how the indices are chosen", _SELECTIONS),
    common.flag("topk_length", "whether only the first few indices count"),
    *(DENSE.fields[name] for name in ("sinks", "return_lse", "logits", "shift")),
    *(MLA.fields[name] for name in ("values", "layout_q", "layout_kv")),
    Field("layout_indices", "strides of indices", ("contiguous", "offset", "padded")),
    *(DENSE.fields[name] for name in ("layout_do", "layout_out", "poison", "fence", "calls", "seed")),
)


def _work(case: Mapping[str, Any]) -> float:
    """Each query gathers its own keys. For gradients, the reference masks all of them."""
    rows, width = case["seqlen_q"] + 2, case["head_dim"] + 128
    gathered = rows * (case["topk"] + 24) * (case["heads"] + 30)
    masked = 3 * (rows * case["heads"] + 40) * (case["seqlen_k"] + 24) if case["backward"] else 0
    return float((gathered + masked + 40 * case["seqlen_k"]) * width + 200 * rows * case["seqlen_k"])


SPARSE = Space(
    op="mla_sparse",
    field_list=_FIELDS,
    derived={
        "unaligned": common.unaligned("q", "kv", "do"),
        **{name: MLA.derived[name] for name in ("scale", "rope_dim")},
    },
    rules=(
        "rope_dim=0,8,16,32,64,128",
        "layout_do=contiguous if backward=false",
        *common.far_rules("q", "kv", "do"),
        *features.rules(features.FP8_LATENT),
    ),
    usual=("rope_dim=0,16,32,64",),
    classes={
        **{name: common.CLASSES[name] for name in ("backward", "scale", "calls", "fence")},
        **{name: MLA.classes[name] for name in ("head_dim", "head count", "values", "logits", "shift", "kv_scales")},
        "sinks": DENSE.classes["sinks"],
        "queries": {
            "1": (1, "seqlen_q=1"),
            "2 to 16": (2, "seqlen_q>1 and seqlen_q<=16"),
            "17 to 64": (1.2, "seqlen_q>16 and seqlen_q<=64"),
            "more": (0.6, "seqlen_q>64"),
        },
        "seqlen_k": {
            "up to 32": (1, "seqlen_k<=32"),
            "33 to 256": (2, "seqlen_k>32 and seqlen_k<=256"),
            "more": (1.5, "seqlen_k>256"),
        },
        "topk": {
            "up to 16": (1, "topk<=16"),
            "64n": (1.5, "topk%64==0 and topk<=256"),
            "off any tile": (1.5, "topk>16 and topk%64>0"),
            "past 256": (0.5, "topk>256"),
        },
        "enough keys": {"yes": (3, "topk<=seqlen_k"), "no": (1, "topk>seqlen_k")},
    },
    combinations=(("selection", "topk", "backward"), ("selection", "topk_length", "poison")),
    work=_work,
    sizes=("backward", "heads", "seqlen_q", "seqlen_k", "topk", "head_dim"),
    elements=lambda case: int(max(case.seqlen_q * case.heads, case.seqlen_k) * case.head_dim),
    implied=lambda given, filled: {"head_dim_v": latent_of(filled["head_dim"])},
    headline=("dtype", "seqlen_q", "seqlen_k", "topk", "heads", "head_dim", "head_dim_v"),
    probe={"seqlen_q": 5, "seqlen_k": 200, "topk": 128, "heads": 4, "head_dim": 96, "head_dim_v": 64},
    needles=DENSE.needles,
    models=tuple(
        Shape(_SHAPE | sizes | {"logits": "needle"}, ("seed",), cut)
        for sizes, cut in (
            ({"seqlen_q": 4, "seqlen_k": 70001}, _LONG),
            ({"seqlen_q": 130, "seqlen_k": 4163, "backward": True}, _LONG),
            ({"seqlen_q": 2, "seqlen_k": 4163}, _WIDE),
        )
    ),
    realistic=(_DECODING | features.FP8_SHAPE, _DECODING | {"backward": True}, _DECODING),
    hints=Hints(
        planned_first=("topk", "queries", "seqlen_k", "enough keys"),
        compiled=("head_dim",),
        widths=("head_dim", "head_dim_v"),
        counts=("heads",),
        incidental=DENSE.hints.incidental,
        signed=("shift",),
        cpu_sizes={"seqlen_q": (16, 2), "seqlen_k": (256, 128), "topk": (128, 64), "heads": (16, 16)},
        named=("kv_dtype", "kv_scales"),
    ),
)
