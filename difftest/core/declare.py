"""What a kernel's author declares about it: limits, conventions and guards to skip."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial, wraps
from typing import Any, TypeVar

from ..operators import operator_of
from ..operators.conventions import Conventions, normalized
from ..strategies.common import DTYPE, FP8
from ..strategies.constraints import SPELLINGS, Constraint, parse
from ..strategies.space import Space
from ..strategies.varied import Vary, checked, varied
from .errors import DomainError, UsageError, unknown

F = TypeVar("F", bound=Callable[..., Any])
CompileSettings = tuple[dict[str, tuple[Constraint, ...]], tuple[Constraint, ...]]
"""`specializes`: the fields of which each value compiles anew, each with its `if`; and the conditions of which each
side does."""

ATTRIBUTE = "__difftest__"

GUARDS = {
    "inputs": "inputs are left unchanged",
    "zones": "nothing is written around inputs, outputs or the kernel's own allocations",
    "padding": "whatever lies in unused memory, NaN and new allocations included, does not reach the result",
    "nan_padding": "NaN in unused memory does not reach the result",
    "fresh": "the contents of newly allocated memory do not reach the result",
    "fence": "nothing is read or written past either end of a tensor",
    "repeat": "a repeated call is right too",
    "paired": "a call is unaffected by another of the same shape, and leaves its outputs alone",
    "refill": "a call is right when an earlier one used the same buffers",
    "stream": "the kernel runs on the current GPU stream",
    "graph": "a CUDA graph of a call is right when replayed with other contents and lengths",
}


@dataclass(frozen=True)
class Declaration(Conventions):
    op: str | None = None
    name: str | None = None
    version: str | None = None
    where: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    specializes: tuple[str, ...] = ()
    max_compiles: int | None = None
    skip_guards: tuple[str, ...] = ()
    vary: Vary = field(default_factory=dict, hash=False)


def backend(
    *,
    op: str | Callable[..., Any],
    name: str | None = None,
    version: str | None = None,
    where: str | Iterable[str] = (),
    dtypes: Any = (),
    layout: str = "BSHD",
    causal_align: str = "bottom_right",
    lse_base: str | int = "e",
    lse_layout: str = "BHS",
    empty_lse: float | None = None,
    state_layout: str = "KV",
    null_slot: int = -1,
    grads: str | Iterable[str] = (),
    specializes: str | Iterable[str] = (),
    max_compiles: int | None = None,
    skip_guards: str | Iterable[str] = (),
    vary: Vary | None = None,
) -> Callable[[F], F]:
    """Declare a kernel's operator, limits and conventions. The function still behaves as it did.

    docs/reference/python.md describes each argument. Mistakes raise `ValueError` here, not later in a run.
    """
    given = locals()
    conventions = normalized({name: given[name] for name in Conventions.__annotations__} | {"grads": listed(grads)})
    if max_compiles is not None and (type(max_compiles) is not int or max_compiles < 1):
        raise UsageError(f"max_compiles must be a whole number of at least 1, not {max_compiles!r}.")
    operator = operator_of(op)
    declaration = Declaration(
        op=operator.op,
        name=name,
        version=version,
        where=listed(where),
        dtypes=dtype_names(dtypes),
        specializes=names_or_limits(specializes),
        max_compiles=max_compiles,
        skip_guards=among("guard", names_or_limits(skip_guards), GUARDS),
        vary=checked({} if vary is None else vary),
        **conventions,
    )
    space = varied(operator.space, declaration.vary)
    for key in declaration.changed():
        if key not in operator.conventions:
            why = ", which has no backward pass" if key == "grads" and not operator.gradients else ""
            raise UsageError(f"{key} means nothing for {operator.op}{why}.")
    among("gradient", declaration.grads, operator.optional_gradients)
    parse(space, declaration.where)
    compile_settings(space, declaration.specializes)

    def attach(function: F) -> F:
        if not callable(function):
            raise UsageError(f"@difftest.backend goes on a function, not on {type(function).__name__}.")
        if hasattr(function, ATTRIBUTE) or not hasattr(function, "__dict__") or hasattr(function, "__self__"):
            function = wraps(function)(partial(function))  # type: ignore[assignment]
        setattr(function, ATTRIBUTE, declaration)
        return function

    return attach


def listed(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def names_or_limits(value: Any) -> tuple[str, ...]:
    """Splits "a,b" into two names, but not the limit "a=64,128"."""
    split = (text.split(",") if re.fullmatch(r"[\w, ]+", text) else [text] for text in map(str, listed(value)))
    return tuple(word.strip() for words in split for word in words)


def among(what: str, names: tuple[str, ...], choices: Iterable[str]) -> tuple[str, ...]:
    for name in names:
        if name not in choices:
            raise UsageError(unknown(what, name, choices))
    return names


def dtype_names(dtypes: Any) -> tuple[str, ...]:
    """From torch dtypes, names, or names joined by commas."""
    words = [word.strip().lower().removeprefix("torch.") for each in listed(dtypes) for word in str(each).split(",")]
    return among("dtype", tuple(dict.fromkeys(SPELLINGS.get(word, word) for word in words)), (*DTYPE.listed, FP8))


@lru_cache(256)
def compile_settings(space: Space, specializes: tuple[str, ...]) -> CompileSettings:
    fields: dict[str, tuple[Constraint, ...]] = {}
    conditions: list[Constraint] = []
    for text in specializes:
        name, _, condition = text.partition(" if ")
        # With a flag's name, it is a constraint.
        is_field = name in space.fields and not isinstance(space.fields[name].plain, bool)
        when = parse(space, condition.split(" if ")) if condition and is_field else ()
        names = [each.name for each in space.field_list if each.option == name]
        if not (when or text.isidentifier()):
            when, names = parse(space, [text]), []
        elif name == "contiguous":
            names = [*space.layouts]
        elif name in space.fields:
            names = names or [name]
        elif name in space.derived and not names:
            names = [*space.derived[name].reads]
        elif not names:
            raise DomainError("in specializes: " + unknown(f"{space.op} field", name, space.fields))
        fields |= {each: when if fields.get(each, when) == when else () for each in names}
        conditions += when
    return fields, tuple(conditions)
