"""The cases of `attention` and `attention_varlen`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .. import common
from ..case import Case
from ..hints import Hints
from ..space import Derived, Field, Space
from . import features, shapes

_REACH = (0, 1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 50, 63, 64, 65, 100, 127, 128, 129, 255, 256, 300, 1024, 4096)


def _window_side(name: str, help: str) -> Field:
    return Field(name, help, (-1, *_REACH), span=(-1, 2**30), steps=(-1, *_REACH), option="window", fixable=True)


def _fields(ragged: bool) -> tuple[Field, ...]:
    dense_only = (
        Field(
            "bias",
            "added to the scores",
            ("none", "normal", "shared", "mask"),
            extreme=("float32",),
            option="bias",
        ),
        Field("layout_bias", "strides of bias", ("contiguous", "offset", "padded"), option="bias"),
    )
    return (
        replace(common.DTYPE, opt_in=(*common.DTYPE.opt_in, common.FP8)),
        common.BACKWARD,
        common.flag("causal", "keep keys up to the query's position", fixable=True),
        Field("alignment", "where query 0 sits; set by the backend", ("bottom_right",), opt_in=("top_left",)),
        common.length("seqlen_q", "queries in each sequence", ragged),
        common.length("seqlen_k", "keys in each sequence", ragged),
        common.head_dim("head_dim", "width of q and k"),
        common.head_dim("head_dim_v", "width of v; equals head_dim until a limit names it"),
        common.heads("heads", "query heads"),
        common.heads("kv_heads", "key and value heads"),
        common.BATCH,
        common.SCALE,
        common.flag("window", "whether a window is passed", fixable=True),
        _window_side("window_left", "keys kept before the query; -1 is all"),
        _window_side("window_right", "keys kept after the query; -1 is all"),
        Field("softcap", "0 is off", (0.0, 30.0, 5.0, 1.5, 50.0), span=(0.0, 1e4), option="softcap", fixable=True),
        common.flag("sinks", "one more logit for each head"),
        common.flag("alibi", "a slope for each head", option="alibi_slopes"),
        *(() if ragged else dense_only),
        *features.fields(features.CHUNK, features.USED if ragged else features.BLOCKS),
        *(Field(name, "whether it is passed; fp8 only", (False, True)) for name in common.DESCALES),
        common.flag("return_lse", "whether lse is asked for"),
        Field(
            "logits",
            "recipe for q and k",
            ("normal", "needle", "peaked", "flat", "growing", "late_max", "sink_key", "repeated"),
            extreme=("huge",),
            opt_in=("gentle", "every_key", "tail"),
        ),
        Field(
            "shift",
            "added to every logit",
            (0, -128, 128, -24, 24, -384, 384),
            extreme=(-20000, 20000),
            span=(-50000, 50000),
        ),
        Field(
            "values",
            "recipe for v",
            ("normal", "sparse", "offset", "large", "tiny", "outliers"),
            extreme=("nan",),
        ),
        common.layout("q"),
        common.layout("k"),
        common.layout("v"),
        common.layout("do"),
        common.out_layout(),
        *((common.spare_tokens(),) if ragged else ()),
        common.POISON,
        common.FENCE,
        common.CALLS,
        common.SEED,
        common.COPIES,
    )


def _work(case: Mapping[str, Any]) -> float:
    pairs = (case["seqlen_q"] + 24) * (case["seqlen_k"] + 24)
    return float(case["batch"] * case["heads"] * pairs * (case["head_dim"] + 128) * (3 if case["backward"] else 1))


def _leave_out(case: Case, needs: Sequence[str], cures: Mapping[str, Case]) -> str:
    one_length = list(needs) in (["seqlen_q"], ["seqlen_k"]) and case.batch == 1
    return "seqlen_q==seqlen_k" if one_length else common.ungrouped(case, needs, "heads", "kv_heads")


_HINTS = Hints(
    planned_first=("seqlen_k", "seqlen_q", "lengths", "queries", "key tiles"),
    compiled=("head_dim",),
    widths=("head_dim", "head_dim_v"),
    trial={"dtype": "bfloat16", "head_dim": 64, "head_dim_v": 64},
    reported=("seqlen_q", "seqlen_k", "heads", "head_dim"),
    split={"causal": ("full", "causal")},
    counts=("heads", "kv_heads"),
    follows={"head_dim_v": "head_dim"},
    incidental=("logits", "values", "scale"),
    signed=("shift", "softcap"),
    leave_out=_leave_out,
    cpu_sizes={"seqlen_q": (256, 64), "seqlen_k": (256, 64), "heads": (4, 1), "kv_heads": (4, 1), "batch": (1, 1)},
    named=("causal", *features.TIMED),
)


def _space(op: str, ragged: bool) -> Space:
    classes: dict[str, Any] = common.CLASSES | {
        "seqlen_q": common.length_classes("seqlen_q", ragged),
        "seqlen_k": common.length_classes("seqlen_k", ragged),
        # Kernels keep separate paths for decoding, and for keys that need no mask.
        "queries": {"1": (1, "seqlen_q=1"), "2 to 8": (0.6, "seqlen_q>1 and seqlen_q<=8"), "more": (7, "seqlen_q>8")},
        "key tiles": {"whole": (1, "seqlen_k%64==0 and seqlen_k>0"), "partial": (2.8, "seqlen_k%64>0")},
        "sequences": {"one": (1, "batch=1"), "several": (1.8, "batch>1")},
        "logit level": {"far below 0": (1.3, "shift<-24"), "other": (4.7, "shift>=-24")},
        "head count": {"up to 8": (10, "heads<=8"), "more": (1, "heads>8")},
        "lengths": {
            "q = k": (0.8, "seqlen_q==seqlen_k"),
            "q < k": (1.2, "seqlen_q<seqlen_k"),
            "q > k": (1, "seqlen_q>seqlen_k"),
        },
        "head_dim": common.head_dim_classes("head_dim"),
        "head_dim_v": {
            "same": (1, "head_dim_v==head_dim"),
            "narrower": (1, "head_dim_v<head_dim"),
            "wider": (1, "head_dim_v>head_dim"),
        },
        "heads": common.grouping_classes("kv_heads", "heads"),
        "window": {
            "none": (5, "window=false"),
            "left 0": (0.7, "window_left=0"),
            "left": (1.3, "window_left>0 and window_left<=129 and window_right=-1"),
            "right": (0.7, "window and window_left=-1"),
            "both": (1.3, "window_left>0 and window_left<=129 and window_right>=0"),
            "wide": (0.5, "window_left>129"),
        },
        "softcap": {"off": (2.5, "softcap=0"), "on": (1, "softcap>0")},
        "sinks": common.mostly("sinks", "false", 2, "true"),
        "alibi": common.mostly("alibi", "false", 2.5, "true"),
        "logits": common.mostly("logits", "normal", 2, "peaked", "flat", "growing", "late_max", "sink_key", "repeated")
        | {"needle": (3, "logits=needle"), "huge": (1, "logits=huge")},
        "shift": {"none": (3.5, "shift=0"), "down": (1.3, "shift<-24"), "up": (0.7, "shift>24")}
        | {"slight": (0.5, "shift!=0 and shift>=-24 and shift<=24")},
        "values": common.mostly("values", "normal", 3, "sparse", "offset", "large", "tiny", "outliers", "nan"),
    }
    rules = ["heads%kv_heads==0", "window_left=-1 if window=false", "window_right=-1 if window=false"]
    rules += ["layout_do=contiguous if backward=false", "backward=false if values=nan"]
    rules += [*common.far_rules("q", "k", "v", "do", "out"), common.COPIES_RULE]
    rules += [f"{limit} if dtype={common.FP8}" for limit in ("backward=false", "head_dim%16==0", "head_dim_v%16==0")]
    rules += [f"{name}=false if dtype!={common.FP8}" for name in common.DESCALES]
    rules += [f"layout_{name}!=broadcast if dtype={common.FP8}" for name in "qkv"]  # each head has its own descale
    if ragged:
        rules += ["batch>1 if seqlen_q=0", "batch>1 if seqlen_k=0"]
    else:
        rules += ["layout_bias=contiguous if bias=none"]
        classes["bias"] = common.mostly("bias", "none", 6, "normal", "shared", "mask", "float32")
    added = (features.CHUNK, features.USED if ragged else features.BLOCKS)
    classes |= features.classes(*added)
    sparse = {} if ragged else {"block_mask": "random", "block_size": 128}
    return Space(
        op=op,
        field_list=_fields(ragged),
        derived={
            "group": Derived("query heads to each KV head", ("heads", "kv_heads"), lambda many, few: many // few),
            "group_rows": Derived(
                "queries of one sequence that read each KV head",
                ("seqlen_q", "heads", "kv_heads"),
                lambda queries, many, few: queries * (many // few),
            ),
            "value_percent": Derived("Dv as a percentage of D", ("head_dim_v", "head_dim"), lambda dv, d: 100 * dv / d),
            "unaligned": common.unaligned("q", "k", "v", "do"),
            "scale": common.SCALE_NUMBER,
        },
        rules=(*rules, *features.rules(*added)),
        unless_named={"head_dim_v": "head_dim_v==head_dim"},
        classes=classes,
        combinations=(
            ("shift", "seqlen_k", "backward", "causal"),
            ("logit level", "queries", "key tiles", "sequences", "backward", "causal"),
            ("queries", "heads", "causal"),
            ("lengths", "causal", "window", "backward"),
            ("lengths", "causal", "heads"),
            ("seqlen_k", "causal", "head_dim"),
            ("seqlen_k", "poison", "backward"),
            ("logits", "dtype", "backward"),
            ("attention_chunk", "lengths", "causal"),
            ("block_mask", "block_size", "causal", "backward"),
        ),
        work=_work,
        elements=lambda case: common.most_elements(
            case, ("seqlen_q", "seqlen_k"), ("heads", "kv_heads"), ("head_dim", "head_dim_v")
        ),
        hints=_HINTS,
        sizes=("backward", "batch", "heads", "seqlen_q", "seqlen_k", "head_dim"),
        ragged=lambda case: ragged,
        together=(("seqlen_q", "seqlen_k"), ("heads", "kv_heads"), ("head_dim", "head_dim_v")),
        headline=("dtype", "batch", "seqlen_q", "seqlen_k", "heads", "kv_heads", "head_dim"),
        probe={"seqlen_q": 40, "seqlen_k": 40, "heads": 2, "kv_heads": 2},
        models=shapes.MODELS,
        far=shapes.FAR,
        needles={"logits": "needle", "poison": "finite"},
        realistic=tuple(
            {"seqlen_q": 2048, "seqlen_k": 2048, "batch": 4, "heads": 16, "kv_heads": 16, "head_dim": 128}
            | {"head_dim_v": 128, "dtype": "bfloat16", "causal": True, "backward": backward}
            | feature
            for feature in (sparse | {"attention_chunk": 1024}, {})
            for backward in (False, True)
        ),
    )


DENSE = _space("attention", ragged=False)
VARLEN = _space("attention_varlen", ragged=True)
