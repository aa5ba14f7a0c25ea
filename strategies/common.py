"""Fields and classes that the operators share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from .case import Case
from .space import Derived, Field, Shape

MAX_LENGTH = 2**20
FAR_OFFSET = 2**31
FAR_LAYOUTS = ("far", "far_heads", "far_tokens")
CPU_WORK = 5e7
"""The cost of a case that one CPU thread judges in about a twentieth of a second."""

EDGES = tuple(
    sorted({1, 2, 3, 4, 5, *(n + d for n in (8, 16, 32, 48, 64, 96, *range(128, 2113, 64)) for d in (-1, 0, 1))})
)
_LENGTHS = tuple(sorted({*range(1, 145), *range(144, 512, 16), *range(150, 2100, 53), *EDGES}))
_HEAD_DIMS = (64, 32, 16, 128, 256, *(d for d in range(16, 257, 8) if d & (d - 1)))
_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 16, 24, 32)

DTYPE = Field("dtype", "of q, k and v", ("float16", "bfloat16"), opt_in=("float32",))
FP8 = "float8_e4m3fn"
DESCALES = ("q_descale", "k_descale", "v_descale")
BACKWARD = Field("backward", "whether gradients are checked", (False, True))
BATCH = Field("batch", "sequences", (1, 2, 3, 4, 5, 8), large=(70000,), span=(1, 2**17), steps=(1, 2, 3, 4, 5, 8))
SCALE = Field(
    "scale",
    "multiplies q.k; default is head_dim ** -0.5",
    ("default", 1.0, 0.3, 0.05, 0.02, 0.7, 2.0),
    extreme=(0.0, -0.1),
    span=(-1e3, 1e3),
    option="scale",
    fixable=True,
)
POISON = Field("poison", "what fills unused memory", ("zeros", "finite", "nan"))
FENCE = Field("fence", "the side of each tensor that touches unmapped memory", ("off", "end", "start"))
CALLS = Field("calls", "what else the kernel is asked to do", ("once", "repeat", "paired", "refill", "stream", "graph"))
SEED = Field("seed", "of the input values", tuple(range(100)), span=(0, 2**32 - 1))
COPIES = Field(
    "batch_copies", "times that the kernel is given the batch, end to end", (1,), span=(1, 2**24), steps=(1,)
)
SEQUENCE_COPIES = replace(
    COPIES, name="sequence_copies", help="times that the one sequence is repeated within itself", span=(1, 2**12)
)
COPIES_RULE = "calls=once if batch_copies>1"

SCALE_NUMBER = Derived("", ("scale", "head_dim"), lambda scale, dim: dim**-0.5 if scale == "default" else scale)


def scale_of(case: Any) -> float:
    return float(SCALE_NUMBER.compute(case["scale"], case["head_dim"]))


def lengths_of(case: Any, name: str) -> tuple[int, ...]:
    """One for each sequence, whether or not the field holds one for each."""
    return case[name] if isinstance(case[name], tuple) else (case[name],) * case["batch"]


def most_elements(case: Case, *axes: tuple[str, ...]) -> int:
    """The batch, times the largest of each of these groups of fields."""
    return int(case.batch * math.prod(max(n for name in names for n in _each(case[name])) for names in axes))


def _each(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def ungrouped(case: Case, needs: Sequence[str], many: str, few: str) -> str:
    """The limit for a kernel that refuses groups of heads."""
    return f"{many}=={few}" if many in needs and case[many] != case[few] else ""


def length(name: str, help: str, ragged: bool) -> Field:
    values = (*_LENGTHS, 0) if ragged else _LENGTHS
    large = (4097, 8192, 16384, 32769)
    return Field(name, help, values, large=large, span=(1 - ragged, MAX_LENGTH), steps=EDGES, per_sequence=ragged)


def heads(name: str, help: str) -> Field:
    return Field(name, help, _COUNTS, large=(64, 128), span=(1, 1024), steps=_COUNTS)


def head_dim(name: str, help: str) -> Field:
    return Field(name, help, _HEAD_DIMS, span=(8, 1024))


def spare_tokens(*under: str) -> Field:
    return Field("spare_tokens", "poison in tokens past the last sequence", (False,), opt_in=(True,), widens=under)


def layout(tensor: str, option: str | None = None, broadcast: bool = True) -> Field:
    values: tuple[str, ...] = ("contiguous", "offset", "padded", "head_major", "token_major", "fused")
    values += ("broadcast",) if broadcast else ()
    extreme = ("misaligned", "odd_rows", "strided")
    return Field(
        f"layout_{tensor}",
        f"strides of {tensor}",
        values,
        extreme=extreme,
        large=("far",),
        opt_in=FAR_LAYOUTS[1:],
        far=FAR_LAYOUTS,
        option=option,
    )


def out_layout() -> Field:
    values = ("contiguous", "offset", "padded", "head_major")
    return Field("layout_out", "strides of out", values, opt_in=FAR_LAYOUTS, far=FAR_LAYOUTS, option="out")


def far_layouts(small: Mapping[str, Any], rows: Mapping[str, str], cut: Any) -> Iterator[Shape]:
    """Each tensor along each axis. `rows` gives a tensor's length, if it may be long.

    Far tokens are many, so that offsets within a tile stay as small as a real call's.
    """
    for turn in range(len(FAR_LAYOUTS)):
        for index, (tensor, length) in enumerate(rows.items()):
            name, value = f"layout_{tensor}", FAR_LAYOUTS[(index + turn) % len(FAR_LAYOUTS)]
            values = {name: value, **small, "backward": tensor == "do"}
            if value != "far_tokens":
                yield Shape(values, ("dtype",), needs=(name,), label=f"{name}={value}")
            elif length:
                values |= {length: 2113, "batch": 1}
                yield Shape(values, ("dtype",), cut, needs=(name, length), label=f"{name}={value}")


def unaligned(*tensors: str) -> Derived:
    return Derived(
        "tensors with a row that does not start on 16 bytes",
        tuple(f"layout_{tensor}" for tensor in tensors),
        lambda *layouts: sum(layout in ("misaligned", "odd_rows") for layout in layouts),
    )


def far_rules(*tensors: str, pools: Sequence[str] = ()) -> list[str]:
    """A tensor that reaches past 2^31 elements takes gigabytes, so a case holds one, once."""
    far = dict.fromkeys(tensors, ",".join(FAR_LAYOUTS)) | dict.fromkeys(pools, "far")
    rules = [f"layout_{second}!={far[second]} if layout_{first}={far[first]}" for first, second in combinations(far, 2)]
    return rules + [f"calls=once if layout_{tensor}={far[tensor]}" for tensor in far]


def flag(name: str, help: str, option: str | None = None, fixable: bool = False) -> Field:
    return Field(name, help, (False, True), option=option or name, fixable=fixable)


def length_classes(name: str, ragged: bool) -> dict[str, tuple[float, str]]:
    tiled = f"{name}>=63 and {name}<=512 and {name}"
    return {
        **({"0": (0.7, f"{name}=0")} if ragged else {}),
        "1": (0.8, f"{name}=1"),
        "2 to 62": (1.3, f"{name}>1 and {name}<63"),
        "64n-1": (0.7, f"{tiled}%64==63"),
        "64n+1": (1, f"{tiled}%64==1"),
        "128n": (1, f"{tiled}%128==0"),
        "128n+64": (1, f"{tiled}%128==64"),
        "off any edge": (1.3, f"{tiled}%64>1 and {name}%64<63"),
        "513 to 1024": (0.5, f"{name}>512 and {name}<=1024"),
        "past 1024": (0.5, f"{name}>1024 and {name}<=4096"),
        "past 4096": (0.3, f"{name}>4096"),
    }


def head_dim_classes(name: str) -> dict[str, tuple[float, str]]:
    return {
        "16, 32": (1.3, f"{name}=16,32"),
        "64": (1.2, f"{name}=64"),
        "128": (0.8, f"{name}=128"),
        "256": (0.4, f"{name}=256"),
        "others below 64": (1.2, f"{name}<64 and {name}!=16,32"),
        "others below 128": (1, f"{name}>64 and {name}<128"),
        "others past 128": (0.5, f"{name}>128 and {name}!=256"),
    }


def grouping_classes(few: str, many: str) -> dict[str, tuple[float, str]]:
    return {
        "one head": (1, f"{many}=1"),
        "no groups": (1, f"{many}>1 and {many}=={few}"),
        "one group": (1, f"{few}=1 and {many}>1"),
        "groups of 2, 4, 8": (1, f"{few}>1 and group=2,4,8"),
        "other groups": (0.8, f"{few}>1 and group!=1,2,4,8"),
    }


def mostly(name: str, plain: str, weight: float, *others: str) -> dict[str, tuple[float, str]]:
    """A class for each value, with the plain one more often, since features can mask each other's faults."""
    return {plain: (weight, f"{name}={plain}"), **{value: (1, f"{name}={value}") for value in others}}


CLASSES: dict[str, dict[str, tuple[float, str]]] = {
    "backward": {"false": (1, "backward=false"), "true": (1.3, "backward")},
    "batch": {
        "1": (1, "batch=1"),
        "2": (1, "batch=2"),
        "3, 4": (0.7, "batch=3,4"),
        "5 to 64": (0.4, "batch>4 and batch<=64"),
        "past 64": (0.1, "batch>64"),
    },
    "scale": {
        "default": (2, "scale=default"),
        "small": (1, "scale!=default and scale>0 and scale<=0.3"),
        "large": (1, "scale!=default and scale>0.3"),
        "0 or less": (0.7, "scale<=0"),
    },
    "calls": mostly("calls", "once", 4, "repeat", "paired", "refill", "stream", "graph"),
    "fence": {"off": (1.5, "fence=off"), "end": (1.5, "fence=end"), "start": (0.7, "fence=start")},
}
