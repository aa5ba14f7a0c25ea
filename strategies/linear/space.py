"""The cases of `kda` and `gated_delta`, and of their fused forms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import common
from ..hints import Hints
from ..space import Derived, Field, Space
from . import shapes


def _work(case: Mapping[str, Any]) -> float:
    tokens = case["batch"] * (case["seqlen"] + 16)
    state = (case["head_dim"] + 48) * (case["head_dim_v"] + 48)
    return float(12 * tokens * case["v_heads"] * state * (3 if case["backward"] else 1))


_RULES = (
    "v_heads%heads==0",
    "seqlen>0 if varlen=false",
    "batch>1 if seqlen=0",
    "layout_do=contiguous if backward=false",
    "layout_initial_state=contiguous if initial_state=false",
    common.COPIES_RULE,
    # Half-way through a copy, the state must have forgotten the copies before it.
    *(
        f"{limit} if sequence_copies>1"
        for limit in (
            *("gates=strong", "gate_min<=-1", "seqlen>=1024"),
            *("batch=1", "batch_copies=1", "backward=false", "calls=once", "spare_tokens=false"),
        )
    ),
)

KDA = Space(
    op="kda",
    field_list=(
        common.DTYPE,
        common.BACKWARD,
        common.flag("varlen", "whether cu_seqlens is passed", option="cu_seqlens"),
        common.length("seqlen", "tokens in each sequence", ragged=True),
        common.head_dim("head_dim", "K, the width of q, k and g"),
        common.head_dim("head_dim_v", "V, the width of v"),
        common.heads("v_heads", "heads of v, g and beta"),
        common.heads("heads", "heads of q and k"),
        common.BATCH,
        common.SCALE,
        common.flag("initial_state", "whether a state is passed"),
        common.flag("output_final_state", "whether the final state is asked for"),
        Field("gates", "recipe for g", ("normal", "slow", "none", "strong", "mixed", "resets")),
        Field("gate_min", "the strongest log decay in one step", (-5.0, -1.0, -20.0), span=(-100.0, -1e-3)),
        Field("keys", "recipe for q and k", ("normal", "correlated", "equal", "needle")),
        Field("betas", "recipe for beta", ("normal", "high", "low", "binary", "one")),
        Field("values", "recipe for v and the state", ("normal", "offset", "large", "tiny", "outliers")),
        *map(common.layout, ("q", "k", "v", "g", "do")),
        Field("layout_beta", "strides of beta", ("contiguous", "offset", "padded")),
        Field(
            "layout_initial_state", "strides of the state", ("contiguous", "offset", "padded"), option="initial_state"
        ),
        common.out_layout(),
        common.spare_tokens("varlen"),
        common.POISON,
        common.FENCE,
        common.CALLS,
        common.SEED,
        common.COPIES,
        common.SEQUENCE_COPIES,
    ),
    derived={
        "group": Derived("value heads to each key head", ("v_heads", "heads"), lambda many, few: many // few),
        "scale": common.SCALE_NUMBER,
    },
    rules=(*common.far_rules("q", "k", "v", "g", "do", "out"), *_RULES),
    classes=common.CLASSES
    | {
        "seqlen": common.length_classes("seqlen", ragged=True),
        "head_dim": common.head_dim_classes("head_dim"),
        "head_dim_v": {
            "same": (1, "head_dim_v==head_dim"),
            "narrower": (1, "head_dim_v<head_dim"),
            "wider": (0.7, "head_dim_v>head_dim"),
        },
        "heads": common.grouping_classes("heads", "v_heads"),
        "gates": common.mostly("gates", "slow", 2, "normal", "none", "strong", "mixed", "resets"),
        "keys": common.mostly("keys", "normal", 1.5, "correlated", "equal", "needle"),
        "values": common.mostly("values", "normal", 3, "offset", "large", "tiny", "outliers"),
    },
    combinations=(
        ("gates", "keys", "betas"),
        ("seqlen", "varlen", "initial_state", "backward"),
        ("gates", "gate_min", "backward"),
        ("heads", "initial_state", "output_final_state", "backward"),
    ),
    work=_work,
    elements=lambda case: common.most_elements(case, ("seqlen",), ("heads", "v_heads"), ("head_dim", "head_dim_v")),
    hints=Hints(
        planned_first=("seqlen",),
        compiled=("head_dim",),
        widths=("head_dim", "head_dim_v"),
        trial={"dtype": "bfloat16", "head_dim": 64, "head_dim_v": 64, "v_heads": 2, "heads": 2},
        reported=("seqlen", "v_heads", "head_dim", "head_dim_v"),
        split={"varlen": ("dense", "ragged")},
        counts=("v_heads", "heads"),
        follows={"head_dim_v": "head_dim"},
        incidental=("values", "gates", "keys", "betas", "norms", "gate_params", "gate_min", "scale"),
        leave_out=lambda case, needs, cures: common.ungrouped(case, needs, "v_heads", "heads"),
        cpu_sizes={"seqlen": (256, 64), "heads": (4, 1), "v_heads": (4, 1), "batch": (1, 1)},
    ),
    sizes=("backward", "batch", "v_heads", "seqlen", "head_dim", "head_dim_v"),
    ragged=lambda case: bool(case["varlen"]),
    together=(("heads", "v_heads"), ("head_dim", "head_dim_v")),
    headline=("dtype", "batch", "seqlen", "heads", "v_heads", "head_dim", "head_dim_v"),
    probe={"seqlen": 80},
    models=shapes.MODELS,
    far=shapes.FAR,
    needles={"keys": "needle", "gates": "slow", "poison": "finite"},
    gentler={"betas": "low"},  # needle keys repeat, which matters little where writes are weak
    realistic=tuple(
        {"seqlen": 2048, "batch": 2, "heads": 16, "v_heads": 16, "head_dim": 128, "head_dim_v": 128}
        | {"dtype": "bfloat16", "backward": backward}
        for backward in (False, True)
    ),
)

_LAYOUTS = list(KDA.fields).index(KDA.layouts[0])
_RESHAPED = {
    "head_dim": common.head_dim("head_dim", "K, the width of q and k"),
    "layout_g": replace(KDA.fields["layout_beta"], name="layout_g", help="strides of g"),
}

GATED_DELTA = replace(
    KDA,
    op="gated_delta",
    field_list=tuple(_RESHAPED.get(field.name, field) for field in KDA.field_list),
    rules=(*common.far_rules("q", "k", "v", "do", "out"), *_RULES),
)

_GATE_RULES = ("lower_bound>=gate_min", "lower_bound<=-0.1 if lower_bound<0 if sequence_copies>1")
_RAW = (
    Field(
        "lower_bound",
        "of the sigmoid gate; 0 is None, the softplus gate",
        (0.0, -5.0, -1.0, -2.5, -0.1),
        span=(-100.0, 0.0),
        option="lower_bound",
        fixable=True,
    ),
    Field("norms", "recipe for the lengths of raw q and k", ("normal", "small", "large", "mixed")),
    Field("gate_params", "recipe for A_log and dt_bias", ("uniform", "zero", "model", "wide", "low")),
)

KDA_FUSED = replace(
    KDA,
    op="kda_fused",
    field_list=(*KDA.field_list[:_LAYOUTS], *_RAW, *KDA.field_list[_LAYOUTS:]),
    rules=(*KDA.rules, *_GATE_RULES, "layout_g!=broadcast"),
    classes={
        **KDA.classes,
        "lower_bound": {
            "off": (1.5, "lower_bound=0"),
            "-5 or less": (1.5, "lower_bound<=-5"),
            "above -5": (1, "lower_bound>-5 and lower_bound<0"),
        },
        "gate_min": {"to -5": (1, "gate_min>=-5"), "below -5": (1, "gate_min<-5")},
        "norms": common.mostly("norms", "normal", 2.5, "small", "large", "mixed"),
    },
    combinations=(*KDA.combinations, ("lower_bound", "gate_params", "backward"), ("norms", "dtype", "backward")),
    realistic=tuple({**shape, "lower_bound": -5.0} for shape in KDA.realistic),
)

GATED_DELTA_FUSED = replace(
    KDA_FUSED,
    op="gated_delta_fused",
    field_list=tuple(_RESHAPED.get(field.name, field) for field in KDA_FUSED.field_list),
    rules=(*GATED_DELTA.rules, *_GATE_RULES),
    realistic=KDA.realistic,
)
