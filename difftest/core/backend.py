"""A backend as its worker describes it, and the cases that it is to be given."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ..operators import operator_of
from ..operators.defined.outline import Outline
from ..operators.record import Operator
from ..operators.recorded import as_seen_by
from ..strategies.captured import Captured
from ..strategies.case import Case
from ..strategies.common import CPU_WORK
from ..strategies.constraints import Constraint, equals, matches, parse
from ..strategies.domain import Domain, domain
from ..strategies.space import Space
from ..strategies.varied import Vary, varied
from .declare import CompileSettings, Declaration, compile_settings
from .errors import DomainError, NothingToCheck, UsageError
from .settings import Settings

GPU_WORK = 4e9
GPU_ONLY = "calls!=stream,graph"
_GUARD_LIMITS = {
    "padding": "poison=zeros",
    "nan_padding": "poison!=nan",
    "fence": "fence=off",
    "stream": GPU_ONLY,  # a graph is captured on a side stream
    **{name: f"calls!={name}" for name in ("repeat", "paired", "refill", "graph")},
}


@dataclass(frozen=True)
class Backend:
    name: str
    op: str
    declared: Declaration
    keywords: tuple[str, ...]
    """Those of the operator's that the function names."""
    warnings: tuple[str, ...]
    device: str
    memory: int | None
    """Of the GPU, in bytes."""
    environment: dict[str, str]
    lacking_guards: tuple[str, ...] = ()
    """Those that its version of torch, or its device, cannot support."""
    compiles_triton: bool = False
    outline: Outline | None = None
    """Of its operator, if `difftest.operator` defined that."""
    vary: Vary = dataclasses.field(default_factory=dict, hash=False)
    """The options that it is given, by its declaration and the settings."""
    lacking_options: tuple[str, ...] = ()
    """Those that were to be varied, and that the function does not take."""
    defaulted: tuple[str, ...] = ()
    """The parameters that are never passed."""

    @property
    def operator(self) -> Operator:
        return operator_of(self.op)

    @property
    def space(self) -> Space:
        return varied(self.operator.space, self.vary)

    def with_options(self, case: Case) -> Case:
        """With this backend's options and no others. One that the case lacks gets its plainest value."""
        common = {name: value for name, value in case.items() if name == "op" or name in self.operator.space.fields}
        fields = common | {name: case.get(name, values[0]) for name, values in self.vary.items()}
        return Captured(fields, case.source) if isinstance(case, Captured) else Case(fields)

    @property
    def declared_values(self) -> dict[str, Any]:
        """The fields that its conventions fix."""
        return {name: getattr(self.declared, key) for name, key in self.operator.declared_fields.items()}

    def lacks(self) -> str:
        """A sentence on `lacking_options`, if there are any."""
        names = ", ".join(f"`{name}`" for name in self.lacking_options)
        others = f"; it has {', '.join(self.defaulted)}" if self.defaulted else ""
        return f"{self.name} has no parameter {names} to vary{others}." if names else ""

    def skipped_guards(self, settings: Settings) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.declared.skip_guards + settings.skip_guards + self.lacking_guards))

    def compile_settings(self, settings: Settings) -> CompileSettings:
        return compile_settings(self.space, self.declared.specializes + settings.specializes)

    def max_compiles(self, settings: Settings) -> int:
        return settings.max_compiles or self.declared.max_compiles or (4 if self.device == "cpu" else 12)

    def variant(self, case: Case, settings: Settings) -> tuple[object, ...]:
        """Cases of one variant share their compiled code. Empty for a backend that does not specialize."""
        fields, conditions = self.compile_settings(settings)
        values = (None if when and not matches(self.space, when, case) else case[name] for name, when in fields.items())
        return (*values, *(matches(self.space, [limit], case) for limit in conditions))

    def variant_limits(self, case: Case, settings: Settings) -> list[Constraint]:
        """The limits that keep other cases in this case's variant."""
        fields, conditions = self.compile_settings(settings)
        values = {name: max(case[name]) if name in self.space.lengths else case[name] for name in fields}
        sides = [limit if matches(self.space, [limit], case) else limit.negated() for limit in conditions]
        return [
            *(dataclasses.replace(equals(name, value), when=fields[name]) for name, value in values.items()),
            *sides,
        ]

    def takes(self, within: Domain, settings: Settings, case: Case, like: Case) -> bool:
        """Whether `case` is in the domain, and runs on the code that was compiled for `like`."""
        return self.variant(case, settings) == self.variant(like, settings) and within.allows(case)

    def domain(self, settings: Settings) -> Domain:
        space, declared = self.space, self.declared
        texts = [*declared.where, *settings.where]
        texts += [_GUARD_LIMITS[name] for name in self.skipped_guards(settings) if name in _GUARD_LIMITS]
        texts += [GPU_ONLY] if self.device == "cpu" else []
        texts += {"fwd": ["backward=false"], "bwd": ["backward=true"]}.get(settings.mode, [])
        texts += [f"dtype={','.join(dtypes)}" for dtypes in (declared.dtypes, settings.dtype) if dtypes]
        texts += [f"{name}={value}" for name, value in self.declared_values.items()]
        texts += [f"{name}=false" for name in self.operator.switched_keywords if name not in self.keywords]
        try:
            work = CPU_WORK if self.device == "cpu" or settings.judge_on_cpu else GPU_WORK
            limits = parse(space, texts)
            result = domain(
                space, limits, extreme=settings.extreme, large=settings.large, work=work, keywords=self.keywords
            )
        except DomainError as error:
            raise NothingToCheck(f"{self.name}: {error} {self.lacks()}".strip()) from None
        for each in space.field_list:
            if absent := each.absent(self.keywords):
                result = self._switched_off(result, each.name, absent)
        return result

    def _switched_off(self, whole: Domain, name: str, absent: str) -> Domain:
        field, pool = whole.space.fields[name], whole.pools[name]
        if field.plain not in pool and not (field.fixable and len(pool) == 1):
            advice = ", or fix it to one value" if field.fixable else ""
            raise NothingToCheck(f"{self.name} does not name `{absent}`, which the limits ask for; name it{advice}.")
        limit: Constraint = equals(name, field.plain if field.plain in pool else pool[0])
        narrower = whole.narrowed([limit])
        if narrower is None:
            raise UsageError(f"{self.name} does not name `{absent}`, and without it the limits leave no case.")
        return narrower


def without_guards(case: Case, guards: Container[str]) -> Case:
    """The same call, on the same inputs."""
    fence = "off" if "fence" in guards else case.fence
    return case.replace(fence=fence, calls="once" if case.calls in guards else case.calls)


def fitted(case: Case, backend: Backend) -> Case:
    """A case saved for one backend or device, in the terms of another."""
    case = backend.with_options(case).replace(**backend.declared_values)
    if isinstance(case, Captured):
        case = as_seen_by(case, backend.declared)
    if backend.device == "cpu" and case.calls in ("stream", "graph"):
        case = case.replace(calls="once")
    for field in backend.space.field_list:
        if field.option in backend.operator.result_keywords and field.option not in backend.keywords:
            case = case.replace(**{field.name: field.plain})
    return case
