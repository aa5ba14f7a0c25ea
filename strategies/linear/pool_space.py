"""The cases of `kda_decode` and `gated_delta_decode`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .. import common
from ..case import Case
from ..space import Field, Space
from . import shapes
from .space import GATED_DELTA_FUSED, KDA_FUSED

_TOKENS = (*range(1, 10), 15, 16, 17, 31, 33, 63, 64, 65, 100, 128, 129, 200)
_DRAFTS = (1, 2, 3, 4, 5, 6, 8, 16)
_BATCHES = (*common.BATCH.values, 7, 16, 33, 64)

_POOL = (
    Field("slot_order", "which slots the sequences have", ("ascending", "shuffled", "descending")),
    Field("padded", "which sequences are padding", ("none", "last", "scattered"), opt_in=("tokens",)),
    Field("null_slot", "the index that marks padding", (-1, 0)),
    Field("acceptance", "recipe for num_accepted", ("one", "all", "mixed")),
    Field("state_dtype", "of the pool", ("float32",), opt_in=("bfloat16", "float16")),
    Field("index_dtype", "of the index tensors", ("int32",), opt_in=("int64",)),
    Field("beta_scale", "multiplies beta's sigmoid", (1.0, 2.0), span=(0.5, 2.0), option="beta_scale", fixable=True),
    Field("states", "recipe for the states that sequences start from", ("normal", "prefilled", "zero")),
)
_IN_PLACE_OF = {
    "varlen": (
        Field("varlen", "whether the sequences may differ in length", (False, True)),
        common.flag("speculative", "whether num_accepted is passed", option="num_accepted"),
        Field("draft_slots", "S, the slots of each sequence", _DRAFTS, span=(1, 64), steps=_DRAFTS),
    ),
    "seqlen": (replace(KDA_FUSED.fields["seqlen"], values=(*_TOKENS, 0), large=(2049,), often=1),),
    "batch": (replace(common.BATCH, values=_BATCHES, steps=tuple(sorted(_BATCHES))),),
    "initial_state": _POOL,
    "output_final_state": (),
    "layout_do": (),
    "batch_copies": (),
    "sequence_copies": (),
    "layout_initial_state": (
        Field(
            "layout_state_pool", "strides of the pool", ("contiguous", "offset", "spaced"), large=("far",), far=("far",)
        ),
        Field("layout_state_indices", "strides of the indices", ("contiguous", "offset", "padded"), opt_in=("spaced",)),
    ),
    "calls": (replace(common.CALLS, values=(*common.CALLS.values, "steps")),),
}
_RULES = (
    "backward=false",
    "v_heads%heads==0",
    "lower_bound>=gate_min",
    "seqlen>0 if varlen=false",
    "batch>1 if seqlen=0",
    "batch>1 if padded=last,scattered",
    "seqlen<=draft_slots if speculative",
    "draft_slots=1 if speculative=false",
    "acceptance=one if draft_slots=1",
    "padded!=tokens if draft_slots=1",
    "values!=large,tiny if state_dtype=float16 if dtype!=float16",
    "slot_order=descending if layout_state_pool=far",
)
_CLASSES: dict[str, Any] = {
    "seqlen": {
        "0": (0.5, "seqlen=0"),
        "1": (3, "seqlen=1"),
        "2 to 4": (2, "seqlen>1 and seqlen<=4"),
        "5 to 17": (1, "seqlen>4 and seqlen<=17"),
        "18 to 64": (0.3, "seqlen>17 and seqlen<=64"),
        "past 64": (0.4, "seqlen>64"),
    },
    "batch": {
        "1": (0.6, "batch=1"),
        "2": (1, "batch=2"),
        "3 to 8": (1.5, "batch>2 and batch<=8"),
        "9 to 64": (0.5, "batch>8 and batch<=64"),
        "past 64": (0.1, "batch>64"),
    },
    "draft_slots": {
        "1": (1.5, "draft_slots=1"),
        "2 to 4": (1.5, "draft_slots>1 and draft_slots<=4"),
        "more": (0.7, "draft_slots>4"),
    },
    "drafts": {
        "fill their slots": (1, "speculative and seqlen==draft_slots"),
        "fewer": (1, "speculative and seqlen<draft_slots"),
        "none": (1.5, "speculative=false"),
    },
    "slot_order": common.mostly("slot_order", "shuffled", 2.5, "ascending", "descending"),
    "states": {"normal": (3, "states=normal"), "prefilled": (2, "states=prefilled"), "zero": (0.5, "states=zero")},
    "calls": {**common.CLASSES["calls"], "steps": (1.3, "calls=steps")},
}


def _work(case: Mapping[str, Any]) -> float:
    """The reference takes each state that is stored as a sequence of its own."""
    tokens = case["batch"] * (case["seqlen"] + 4) * (1 + case["draft_slots"]) / 2
    return float(12 * tokens * case["v_heads"] * (case["head_dim"] + 48) * (case["head_dim_v"] + 48))


def _elements(case: Case) -> int:
    pool = 2 * case.batch * case.draft_slots * case.v_heads * case.head_dim * case.head_dim_v
    return max(int(pool), KDA_FUSED.elements(case))


def _implied(given: Mapping[str, Any], filled: Mapping[str, Any]) -> dict[str, Any]:
    lengths = [length for length in filled["seqlen"] if type(length) is int]
    return {"draft_slots": max([1, *lengths]) if filled["speculative"] else 1}


def _with_draft_slots(case: Case, slots: int) -> dict[str, Any]:
    return {"draft_slots": slots, "seqlen": tuple(min(length, slots) for length in case.seqlen)}


def _decode(op: str, fused: Space, key_heads: int) -> Space:
    """`key_heads` are those of the model that made this operator known."""
    strided = [name for name in ("q", "k", "v", "g") if "far" in fused.fields[f"layout_{name}"].large]
    served = {
        "dtype": "bfloat16",
        "batch": 64,
        "seqlen": 1,
        "heads": key_heads,
        "v_heads": 32,
        "slot_order": "shuffled",
    }
    return replace(
        fused,
        op=op,
        field_list=tuple(each for field in fused.field_list for each in _IN_PLACE_OF.get(field.name, (field,))),
        rules=(
            *common.far_rules(*strided, "out", pools=["state_pool"]),
            *_RULES,
            *(rule for rule in fused.rules if "broadcast" in rule),
        ),
        classes={**fused.classes, **_CLASSES},
        combinations=(
            ("padded", "drafts", "poison"),
            ("acceptance", "drafts", "slot_order"),
            ("keys", "betas", "states"),
            ("calls", "drafts", "state_dtype"),
            ("layout_state_pool", "drafts", "slot_order"),
            ("lower_bound", "gate_params", "gates"),
        ),
        work=_work,
        sizes=("batch", "v_heads", "seqlen", "draft_slots", "head_dim", "head_dim_v"),
        elements=_elements,
        implied=_implied,
        hints=replace(
            fused.hints,
            planned_first=("batch", "drafts", "seqlen"),
            split={"speculative": ("plain", "speculative")},
            resized={"draft_slots": _with_draft_slots},
            incidental=(*fused.hints.incidental, "states"),
            cpu_sizes={"batch": (16, 2), "heads": (4, 1), "v_heads": (4, 1)},
        ),
        probe={"seqlen": 20, "batch": 2},
        models=shapes.DECODING,
        far=shapes.FAR_POOLS,
        needles={**fused.needles, "slot_order": "shuffled"},
        realistic=(served | {"head_dim": 128, "head_dim_v": 128},),
    )


KDA_DECODE = _decode("kda_decode", KDA_FUSED, key_heads=32)
GATED_DELTA_DECODE = _decode("gated_delta_decode", GATED_DELTA_FUSED, key_heads=16)
