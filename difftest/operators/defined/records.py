"""From an outline to its space of cases and its record."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...strategies import common
from ...strategies.case import Case
from ...strategies.hints import Hints
from ...strategies.space import DomainError, Field, Space
from .. import OPERATORS, imported, installed, register
from ..record import Axis, Operator, TensorSpec
from .outline import COUNT, Outline, Work

_MOST_VALUES = 64
_RARELY = {"513 to 1024": 0.25, "past 1024": 0.1, "past 4096": 0.01}
"""The weights of long lengths. A plain reference is slow on them."""
_PLAIN_WEIGHT = 1.5
"""How much more often an input is plain than it is of any other kind."""


def adopt(outline: Outline) -> None:
    """Lets this process plan, shrink and describe the cases of an operator that a worker has loaded."""
    known, cost = OPERATORS.get(outline.name), outline.cost
    assert cost
    if known is None or known.outline != outline:
        known = register(record_of(outline, Work(lambda: cost), _not_loaded))
    assert isinstance(known.space.work, Work)
    known.space.work.cost = cost


def _not_loaded(operator: Operator) -> Any:
    if operator.op in installed() and (real := imported(operator.op)).outline == operator.outline:
        return real.numerics
    raise DomainError(f"{operator.op} is not defined in this process; import its definition.")


def record_of(outline: Outline, work: Callable[[Any], float], numerics: Callable[[Operator], Any]) -> Operator:
    tensors = {name: _with_kinds(outline, spec) for name, spec in {**outline.inputs, **outline.outputs}.items()}
    optional = [name for name, spec in outline.inputs.items() if spec.optional]
    required = tuple(name for name in outline.inputs if name not in optional)
    return Operator(
        space_for(outline, work),
        tensors,
        positional=required,
        keywords=(*optional, *outline.options, *_flags(outline)),
        numerics_class=numerics,
        conventions=("grads",) if any(spec.gradient == "declared" for spec in tensors.values()) else (),
        witness=next((name for name in required if tensors[name].gradient is True), ""),
        outline=outline,
    )


def space_for(outline: Outline, work: Callable[[Any], float]) -> Space:
    sizes = {name: _size(outline, name) for name in outline.sizes}
    specs = (*outline.inputs.values(), *outline.outputs.values())
    others = tuple(name for name in sizes if name not in outline.positions and name != COUNT)
    listed = tuple(name for name in others if isinstance(outline.sizes[name], tuple))
    last_axes = {spec.axes[-1].field for spec in specs if len(spec.axes) > 1}
    widths = tuple(name for name in others if name in last_axes and sizes[name].values[-1] > 64)

    def elements(case: Case) -> int:
        return max(math.prod(outline.shape(spec, case)) for spec in specs)

    def near(tokens: int, width: int, few: int) -> dict[str, int]:
        wanted = {name: width if sizes[name].values[-1] > 32 else few for name in others}
        return wanted | dict.fromkeys(outline.positions, tokens) | ({COUNT: 2} if COUNT in sizes else {})

    return Space(
        op=outline.name,
        field_list=(
            replace(common.DTYPE, help="of each tensor that has none of its own"),
            common.BACKWARD,
            *(common.flag(name, "whether it is passed") for name, spec in outline.inputs.items() if spec.optional),
            *(sizes[name] for name in sorted(sizes, key=lambda name: (name not in outline.positions, name == COUNT))),
            *(_option(name, values) for name, values in outline.options.items()),
            *(common.flag(flag, "whether an output is asked for") for flag in _flags(outline)),
            *(Field(f"values_{name}", f"what {name} holds", kinds) for name, kinds in outline.recipes.items()),
            *_layouts(outline),
            common.POISON,
            common.FENCE,
            common.CALLS,
            common.SEED,
        ),
        work=work,
        sizes=("backward", *sizes),
        rules=(*_rules(outline), *outline.where),
        classes={
            **{name: common.CLASSES[name] for name in ("backward", "calls", "fence")},
            **{name: _classes(outline, field) for name, field in sizes.items() if len(field.values) > 5},
            **{
                f"values_{name}": common.mostly(f"values_{name}", plain, _PLAIN_WEIGHT * len(hard), *hard)
                for name, (plain, *hard) in outline.recipes.items()
                if hard
            },
        },
        ragged=outline.is_packed,
        elements=elements,
        together=tuple((a, b) for a in sizes for b in sizes if a < b and sizes[a].values == sizes[b].values),
        headline=("dtype", *sizes),
        probe={name: size for name, size in near(80, 32, 2).items() if name != COUNT},
        realistic=tuple(near(512, 128, 8) | {"dtype": "bfloat16", "backward": each} for each in (False, True)),
        hints=Hints(
            planned_first=outline.positions,
            compiled=listed,
            widths=widths,
            trial=dict.fromkeys(widths, 64),
            cpu_sizes={name: (near(128, 64, 2)[name], near(32, 32, 1)[name]) for name in sizes},
        ),
    )


def _flags(outline: Outline) -> list[str]:
    return [spec.flag for spec in outline.outputs.values() if spec.flag]


def _with_kinds(outline: Outline, spec: TensorSpec) -> TensorSpec:
    def kind(index: int, axis: Axis) -> Axis:
        if axis.field in outline.positions:
            return replace(axis, kind="positions")
        return replace(axis, kind="channels") if 0 < index == len(spec.axes) - 1 else axis

    return replace(spec, axes=tuple(kind(index, axis) for index, axis in enumerate(spec.axes)))


def _size(outline: Outline, name: str) -> Field:
    """A long range is drawn at its ends, at tile edges, and at some lengths between."""
    legal, ragged = outline.sizes[name], name in outline.offsets
    values = sorted(legal) if len(legal) <= _MOST_VALUES or isinstance(legal, tuple) else _sampled(legal)
    steps = [size for size in values if size and (len(values) <= _MOST_VALUES or size in (values[0], *common.EDGES))]
    return Field(
        name,
        "tokens in each sequence" if ragged else "a size",
        tuple(sorted(values, key=lambda size: size == 0)),
        span=(values[0], values[-1]),
        steps=tuple(steps),
        per_sequence=ragged,
    )


def _sampled(legal: range) -> list[int]:
    powers = (2**power + step for power in range(12, 21) for step in (-1, 0, 1))
    tried = (*legal[:8], *legal[:: len(legal) // 8], legal[-1], *common.length("", "", False).values, *powers)
    return sorted({size for size in tried if size in legal})


def _option(name: str, values: tuple[Any, ...]) -> Field:
    kinds = {type(value) for value in values}
    span = (min(values), max(values)) if kinds in ({int}, {float}) else None
    return Field(name, "an option", values, span=span, any_number=bool(kinds & {int, float}), option=name, fixable=True)


def _layouts(outline: Outline) -> Iterator[Field]:
    incoming = {_gradient(name, spec): spec for name, spec in outline.outputs.items() if spec.gradient is True}
    for name, spec in {**outline.inputs, **incoming}.items():
        if spec.role != "index" and spec.axes:
            usual = replace(common.layout(name, broadcast=False), large=(), opt_in=(), far=())
            has_heads = outline.token_axis(spec) == len(spec.axes) - 3
            values = usual.values if has_heads else usual.values[:3]
            # All heads then have the first one's values, which might not go with those of another input.
            repeats = name in incoming or (has_heads and not spec.in_place and name not in outline.derived)
            yield replace(usual, values=(*values, "broadcast") if repeats else values)


def _gradient(name: str, spec: TensorSpec) -> str:
    return spec.gradient_name or f"d{name}"


def _rules(outline: Outline) -> Iterator[str]:
    for name, legal in outline.sizes.items():
        if isinstance(legal, tuple):
            yield f"{name}={','.join(map(str, legal))}"
        elif legal.step > 1:
            yield f"{name}%{legal.step}=={legal.start % legal.step}"
    for size, name in outline.offsets.items():
        if 0 in outline.sizes[size]:
            yield f"{COUNT}>1 if {size}=0"
            if outline.inputs[name].optional:
                yield f"{size}>0 if {name}=false"
    for name, spec in outline.inputs.items():
        if spec.optional and name in outline.recipes:
            yield f"values_{name}={outline.recipes[name][0]} if {name}=false"
        if spec.optional and spec.role != "index" and spec.axes:
            yield f"layout_{name}=contiguous if {name}=false"
    through = {name: spec for name, spec in outline.outputs.items() if spec.gradient is True}
    yield from (f"layout_{_gradient(n, spec)}=contiguous if backward=false" for n, spec in through.items() if spec.axes)
    if not through:
        yield "backward=false"


def _classes(outline: Outline, size: Field) -> dict[str, tuple[float, str]]:
    name = size.name
    if name in outline.positions:
        classes = common.length_classes(name, ragged=0 in size.values)
        return {label: (_RARELY.get(label, weight), text) for label, (weight, text) in classes.items()}
    least = size.values[0]
    powers = ",".join(str(2**power) for power in range(21) if size.legal(2**power)) or str(least)
    middle = min(size.values[len(size.values) // 2], max(8, 4 * least))
    return {
        str(least): (1, f"{name}={least}"),
        f"powers of 2 to {middle}": (1.3, f"{name}={powers} and {name}>{least} and {name}<={middle}"),
        f"others to {middle}": (1, f"{name}!={powers} and {name}>{least} and {name}<={middle}"),
        f"powers of 2 past {middle}": (0.4, f"{name}={powers} and {name}>{middle}"),
        f"others past {middle}": (0.3, f"{name}!={powers} and {name}>{middle}"),
    }
