"""`difftest.operator`: checks a definition, and registers its record."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ...strategies.constraints import parse
from ...strategies.domain import domain
from ...strategies.space import DomainError, unknown
from .. import ATTRIBUTE, register
from ..record import DefinitionError, TensorSpec
from .axes import sizes_in
from .cost import measured_cost
from .definition import Definition
from .numerics import Defined
from .outline import COUNT, Outline, Work
from .records import record_of
from .values import KINDS, recipes_of

F = TypeVar("F", bound=Callable[..., Any])

_FLOATS = (None, "float16", "bfloat16", "float32")
_WHOLE = ("int32", "int64", "bool")
_TAKEN: tuple[str, ...] = ("op", "contiguous", "independent", "dtype", "backward", "poison", "fence", "calls", "seed")
_TAKEN += ("spare_tokens", "batch_copies", "sequence_copies")
_LARGEST_SIZE = 2**24
_MOST_LISTED = 100


def operator(
    *,
    sizes: Mapping[str, int | Sequence[int]],
    inputs: Mapping[str, str | TensorSpec],
    outputs: Mapping[str, str | TensorSpec] | None = None,
    options: Mapping[str, Sequence[Any]] | None = None,
    where: str | Iterable[str] = (),
    tolerance: Mapping[str, Callable[..., Any]] | None = None,
) -> Callable[[F], F]:
    """Define an operator by its reference, a plain PyTorch function. The function still behaves as it did.

    docs/reference/python.md describes each argument. Mistakes raise `ValueError`.
    """

    def define(reference: F) -> F:
        name = getattr(reference, "__name__", "")
        if not inspect.isfunction(reference) or not name.isidentifier():
            raise DefinitionError("@difftest.operator goes on a function that `def` makes.")
        try:
            tables = {"sizes": sizes, "inputs": inputs, "outputs": outputs, "options": options, "tolerance": tolerance}
            _check_names(tables)
            given = {key: _spec(key, spec, is_input=True) for key, spec in inputs.items()}
            outline = Outline(
                name=name,
                sizes=_sizes(sizes, given),
                inputs={key: replace(spec, values=None) for key, spec in given.items()},
                outputs={key: _spec(key, spec, is_input=False) for key, spec in (outputs or {}).items()},
                options={key: _choices(key, values) for key, values in (options or {}).items()},
                where=(where,) if isinstance(where, str) else tuple(where),
                recipes={},
                derived=tuple(key for key, spec in given.items() if _reads_any(spec.values, given)),
                own_tolerances=tuple(tolerance or ()),
                source=_source(reference),
            )
            recipes = {key: kinds for key, spec in given.items() if (kinds := recipes_of(outline, spec))}
            outline = _with_gradients(replace(outline, recipes=recipes))
            definition = Definition(outline, reference, {key: x.values for key, x in given.items()}, tolerance or {})
            record = record_of(outline, Work(partial(measured_cost, definition)), partial(Defined, definition))
            if problem := next(_problems(definition, {*record.results, *record.gradients.values()}), None):
                raise DomainError(problem)
            _check_names({"fields": [field.name for field in record.space.field_list]}, taken=())
            free = replace(record.space, work=lambda case: 0.0, rules=record.space.rules[: -len(outline.where) or None])
            domain(free, parse(free, outline.where))
            register(record)
        except DomainError as error:
            raise DefinitionError(f"in the definition of {name}: {str(error).rstrip('.')}.") from None
        setattr(reference, ATTRIBUTE, record)
        return reference

    return define


def _check_names(tables: Mapping[str, Any], taken: Sequence[str] = _TAKEN) -> None:
    """Limits ignore case, so the names that they can hold must differ by more."""
    seen: dict[str, str] = {}
    for title, table in tables.items():
        if table is not None and title != "fields" and not isinstance(table, Mapping):
            raise DomainError(f"`{title}` must be a dict, not a {type(table).__name__}")
        for name in () if title == "tolerance" else table or ():
            if not (isinstance(name, str) and name.isidentifier() and name.isascii()) or name in taken:
                raise DomainError(f"{name!r} cannot name one of its {title}")
            key = name.lower() if title == "fields" else name
            if key in seen:
                raise DomainError(f"`{seen[key]}` and `{name}` are one name for two things; rename either")
            seen[key] = name


def _sizes(given: Mapping[str, Any], inputs: Mapping[str, TensorSpec]) -> dict[str, range | tuple[int, ...]]:
    ragged = {spec.offsets for spec in inputs.values() if spec.offsets}
    sizes: dict[str, range | tuple[int, ...]] = {}
    for name, legal in ({COUNT: range(1, 9), **given} if ragged else given).items():
        legal = [legal] if type(legal) is int else legal
        ends = [*legal[:1], *legal[-1:]] if isinstance(legal, range) else legal
        least = 0 if name in ragged else 1
        fits = isinstance(ends, list | tuple) and all(type(n) is int and least <= n <= _LARGEST_SIZE for n in ends)
        if not (fits and any(ends)) or len(ends) > _MOST_LISTED:
            raise DomainError(
                f"the size {name} takes a range, or a list of at most {_MOST_LISTED} whole numbers,"
                f" from {least} to {_LARGEST_SIZE:,}; not {legal!r:.60}"
            )
        if isinstance(legal, range):
            sizes[name] = range(min(ends), max(ends) + 1, abs(legal.step))
        else:
            sizes[name] = tuple(sorted({*ends}))
    return sizes


def _choices(name: str, values: Any) -> tuple[Any, ...]:
    scalars = isinstance(values, list | tuple) and all(type(x) in (bool, int, float, str, type(None)) for x in values)
    if not (scalars and values) or any(x != x or x in (float("inf"), float("-inf")) for x in values):
        raise DomainError(f"the option {name} takes a list of finite numbers, words, True, False or None")
    return tuple(values)


def _spec(name: str, given: Any, is_input: bool) -> TensorSpec:
    """With its role, and with the axes and dtype that its other parts imply."""
    if not isinstance(given, str | TensorSpec):
        raise DomainError(f"`{name}` takes its axes, such as 'T H D', or a TensorSpec; not {given!r:.60}")
    spec = TensorSpec(given) if isinstance(given, str) else given
    dtype = str(spec.dtype).removeprefix("torch.") if spec.dtype else "int32" if spec.offsets or spec.index else None
    allowed = _WHOLE[:2] if spec.offsets or spec.index else (*_FLOATS, *_WHOLE) if is_input else _FLOATS
    if dtype not in allowed:
        raise DomainError(f"for `{name}`, {unknown('dtype', dtype, filter(None, allowed))}")
    if not is_input:
        if spec.values is not None or spec.in_place or spec.offsets or spec.index:
            raise DomainError(f"`{name}` is an output, so it takes no values, in_place, offsets or index")
        return replace(spec, dtype=dtype, role="output", flag=spec.flag or (f"return_{name}" if spec.optional else ""))
    if dtype in _WHOLE and (spec.in_place or spec.gradient):
        raise DomainError(f"`{name}` is {dtype}, so it can neither be updated in place nor have a gradient")
    if dtype in _WHOLE[:2] and spec.values is None and not (spec.offsets or spec.index):
        raise DomainError(f"`{name}` is {dtype}, so it needs `index`, `offsets` or `values`")
    if spec.offsets:
        spec = replace(spec, axes=f"{COUNT}+1")
    return replace(spec, dtype=dtype, role="index" if dtype in _WHOLE else "in_place" if spec.in_place else "input")


def _with_gradients(outline: Outline) -> Outline:
    """Every tensor that can have a gradient has one, unless it says otherwise or nothing would flow through it."""
    sides = outline.inputs, outline.outputs
    flows = all(any(x.role in ("input", "output") and x.gradient in (None, True) for x in y.values()) for y in sides)

    def decided(spec: TensorSpec) -> TensorSpec:
        wanted = spec.role in ("input", "output") if spec.gradient is None else spec.gradient
        return replace(spec, gradient=wanted if flows or spec.in_place else False)

    inputs, outputs = ({name: decided(spec) for name, spec in side.items()} for side in sides)
    return replace(outline, inputs=inputs, outputs=outputs)


def _problems(definition: Definition, results: set[str]) -> Iterator[str]:
    outline = definition.outline
    for name, spec in {**outline.inputs, **outline.outputs}.items():
        for axis in (*(axis.field for axis in spec.axes), *filter(None, (spec.offsets, spec.index))):
            yield from (
                f"in `{name}`, {unknown('size', n, outline.sizes)}" for n in {*sizes_in(axis)} - {*outline.sizes}
            )
    if all(spec.optional for spec in outline.inputs.values()):
        yield "it needs an input that is not optional"
    if outline.outputs and next(iter(outline.outputs.values())).flag:
        yield "its first output cannot be optional"
    offsets = [spec for spec in outline.inputs.values() if spec.offsets]
    if len(offsets) > 1 and (len(offsets) > len(outline.offsets) or any(spec.optional for spec in offsets)):
        yield "where several inputs hold offsets, each must be of another size, and none can be optional"
    if offsets and not {*outline.offsets} <= outline.sizes.keys() - {COUNT}:
        yield "`offsets` takes the name of the size that counts a sequence's tokens"
    yield from _unfit("the reference", definition.reference, 0, [*outline.inputs, *outline.options], takes_all=True)
    known = [*outline.sizes, *outline.options, "dtype"]
    for name, values in definition.values.items():
        for kind, each in values.items() if isinstance(values, Mapping) else [("values", values)]:
            is_range = isinstance(each, tuple | list) and [type(x) in (int, float) for x in each] == [True, True]
            if not re.fullmatch(r"[a-z_][a-z_\d]*", str(kind)):
                yield f"in `{name}`, {kind!r} must be one word in lower case"
            elif each is None and values is not None and kind not in KINDS:
                yield f"in `{name}`, {unknown('kind of values', kind, KINDS)}"
            elif callable(each):
                yield from _unfit(f"the function for the values of `{name}`", each, 1, known)
            elif each is not None and not (is_range and each[0] <= each[1]):
                yield f"`values` of `{name}` takes (low, high), a function, or a dict of those; not {each!r:.60}"
        known.append(name)
    for name, function in definition.tolerances.items():
        if name not in results:
            yield f"in `tolerance`, {unknown('result', name, sorted(results))}"
        elif not callable(function):
            yield f"the tolerance of `{name}` must be a function of (exact, measured)"
        else:
            yield from _unfit(f"the tolerance of `{name}`", function, 2, known)


def _unfit(what: str, function: Any, leading: int, names: Sequence[str], takes_all: bool = False) -> Iterator[str]:
    """After so many `leading` arguments, a function gets those of the `names` that it asks for."""
    parameters = list(inspect.signature(function).parameters.values()) if inspect.isfunction(function) else []
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for each in named[leading:]:
        if each.name not in names and each.default is each.empty:
            yield f"nothing is passed for `{each.name}` of {what}, which can take {', '.join(names)}"
    if takes_all and not any(each.kind is each.VAR_KEYWORD for each in parameters):
        yield from (f"{what} has no parameter `{name}`" for name in names if all(x.name != name for x in named))


def _reads_any(values: Any, inputs: Mapping[str, TensorSpec]) -> bool:
    functions = filter(inspect.isfunction, values.values() if isinstance(values, Mapping) else [values])
    return any(name in inputs for each in functions for name in list(inspect.signature(each).parameters)[1:])


def _source(reference: Any) -> str:
    file = getattr(sys.modules.get(reference.__module__), "__file__", None)
    at_top = reference.__qualname__ == reference.__name__
    return f"{os.path.abspath(file)}:{reference.__name__}" if file and at_top else ""
