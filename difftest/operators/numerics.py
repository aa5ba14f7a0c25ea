"""The part of an operator that needs torch. Only the plain reference is required; all else has a default."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ..references.expected import U32, Expected, output_dtype, roundoff, underflow
from ..references.measured import Kind, Measured
from ..strategies.captured import Captured
from ..strategies.case import Case
from ..strategies.noise import Noise, narrowed
from .conventions import Conventions
from .record import Operator

Arguments = dict[str, Any]
"""The reference's arguments by name: tensors in the standard layout, and options."""
Copies = Sequence[Mapping[str, Tensor]]
"""The results of one call, made once or several times."""

_FLOAT32_STEPS = 64
_SPARE_TOKENS = (5, 131, 1, 64)
_TYPICAL = 0.1
"""A typical error, as a share of the tolerance, where nothing more is known."""


@dataclass(frozen=True)
class Probe:
    """What a kernel did on an input made to show one rounding."""

    errors: Mapping[str, float]
    """The root mean square error of each result."""
    passes: Callable[[Collection[str]], bool]
    """Whether the results are within bounds, given these roundings."""
    shares: Callable[[Collection[str]], Mapping[str, float]]
    """Each result's largest error over its tolerance, given these roundings."""
    excess: Callable[[str], float]
    """A result's RMS error beyond that of rounding the exact one, as a share of its RMS."""


RunProbe = Callable[[Case], Probe | None]


class Numerics:
    plain: Callable[..., Any]
    """The operator in plain PyTorch. It takes float64 inputs and options by name, and acts as a kernel would."""
    widens_plain = False
    """Whether `plain` must run under `in_float64`, since it may ask for other dtypes."""
    hints: tuple[str, ...] = ()
    """The keywords that help a kernel and change no result, so that no reference takes them."""
    roundings: Mapping[str, str] = MappingProxyType({})
    """What the standard grade can allow, with a description of each."""
    unusual_roundings: frozenset[str] = frozenset()
    """Those that an ordinary tensor-core kernel does without."""
    stated: tuple[str, ...] = ()
    """The keywords of `assert_close` that say what a backend would declare."""
    probe_overrides: Mapping[str, Any] = MappingProxyType({})
    """The fields that a probe turns off, where the backend lets it."""
    probe_keeps: tuple[str, ...] = ()
    """The fields that a probe at another shape takes from the case, beside its dtype and direction."""
    recipes: tuple[str, ...] = ()
    """The fields that choose only what the inputs hold."""
    capture_class = "difftest.operators.capture:Capture"
    """What reads a user's own tensors as a case, and cuts them down."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    # The arguments of a call.

    def values(self, case: Case, device: torch.device | str, declared: Conventions | None) -> dict[str, Tensor]:
        """The inputs and incoming gradients, by default normal noise. `declared` may have no use for some."""
        operator, made = self.operator, {}
        inputs = [name for name in operator.tensors if name not in operator.outputs]
        for name in [*inputs, *(operator.incoming.values() if case.backward else ())]:
            if operator.specs[name].role == "index":
                raise NotImplementedError(f"{operator.op} must make the values of its index `{name}`")
            sizes = (case[axis.field] for axis in operator.axes(name))
            shape = [sum(size) if isinstance(size, tuple) else size for size in sizes]
            noise = Noise(case.seed, [math.prod(shape[:-2])], device).normal(name, *[1, 1, *shape][-2:])
            made[name] = narrowed(noise, self.dtype(name, case)).view(shape)
        return made

    def flaw(self, case: Case) -> str:
        """Why no kernel can be blamed on this case's inputs, if that is so."""
        return ""

    def in_memory(self, case: Case, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """What a kernel is handed, where that differs from `values` in ways that must not change a result."""
        return values

    def spare_tokens(self, case: Case) -> int:
        """How many tokens of poison follow the last sequence. A case and its companions have as many."""
        space = self.operator.space
        if not (case.get("spare_tokens") and space.ragged(case)):
            return 0
        return _SPARE_TOKENS[sum(case[space.lengths[0]]) % len(_SPARE_TOKENS)]

    def options(self, case: Case) -> Arguments:
        """The value of every argument that is not a tensor."""
        names = (*self.operator.positional, *self.operator.keywords)
        return {name: case[name] for name in names if name in case and name not in self.operator.tensors}

    def dtype(self, name: str, case: Case) -> torch.dtype:
        spec = self.operator.specs[name]
        dtype: torch.dtype = getattr(torch, spec.dtype or case.dtype)
        return output_dtype(dtype) if spec.role == "output" and not spec.dtype else dtype

    def shapes(self, arguments: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """Of each result. The size of an axis is the option named as its field, or that of the first input with it."""
        tensors = self.operator.tensors

        def size(field: str) -> int:
            if field in arguments:
                return int(arguments[field])
            for name, spec in tensors.items():
                if name in arguments and field in (fields := [axis.field for axis in spec.axes]):
                    if arguments[name].ndim != len(fields):
                        raise ValueError(f"`{name}` must have the axes [{', '.join(map(str, spec.axes))}]")
                    return int(arguments[name].shape[fields.index(field)])
            raise ValueError(f"no argument gives {field}")

        outputs = {name: tuple(size(axis.field) for axis in tensors[name].axes) for name in self.operator.outputs}
        return outputs | {name: tuple(arguments[name].shape) for name in self.operator.in_place if name in arguments}

    # What the results should be.

    def plain_options(self, declared: Conventions) -> Arguments:
        """What makes `plain` follow a kernel's conventions."""
        return {}

    def plain_parameters(self, given: Collection[str], declared: Conventions) -> list[str]:
        """The names, among those `given`, that `plain` is called with."""
        operator = self.operator
        names = (*operator.positional, *operator.keywords, *self.plain_options(declared))
        return [name for name in names if name in given and name not in (*operator.result_keywords, *self.hints)]

    def exact(self, arguments: Arguments, declared: Conventions) -> dict[str, Tensor]:
        """Every result of `plain`, with the gradients if any arrive."""
        operator, given = self.operator, arguments | self.plain_options(declared)
        for name in operator.specs.keys() & given.keys():
            given[name] = given[name].detach().to(torch.float64 if given[name].is_floating_point() else None, copy=True)
        through = {name: given[gradient] for name, gradient in operator.incoming.items() if gradient in given}
        leaves = {n: given[n].requires_grad_() for n in operator.differentiated(declared) if through and n in given}
        with torch.enable_grad():
            returned = self.plain(**{name: given[name] for name in self.plain_parameters(given, declared)})
        results = dict(
            zip(operator.outputs, returned if isinstance(returned, tuple | list) else [returned], strict=False)
        )
        if leaves:
            outputs = [results[name] for name in through]
            found = torch.autograd.grad(outputs, [*leaves.values()], [*through.values()], materialize_grads=True)
            results |= {operator.gradients[name]: x for name, x in zip(leaves, found, strict=True)}
        return {
            name: x.detach() for name, x in (results | {n: given[n] for n in operator.in_place if n in given}).items()
        }

    def reference(self, arguments: Arguments, roundings: Collection[str], declared: Conventions) -> dict[str, Expected]:
        """`arguments` also holds `independent`. The default allows a short float32 computation, rounded once."""
        specs, expected = self.operator.specs, {}
        usual = [output_dtype(x.dtype) for name, x in arguments.items() if name in specs and not specs[name].dtype]
        for name, value in self.exact(arguments, declared).items():
            dtype = getattr(torch, own) if (own := specs[name].dtype) else usual[0]
            size = value.abs().nan_to_num(0.0, 0.0)
            arithmetic = _FLOAT32_STEPS * U32 * (size.max() if size.numel() else 0.0)
            expected[name] = Expected(value, roundoff(dtype) * size + arithmetic + underflow(dtype))
        return expected

    def expected(
        self, arguments: Arguments, found: Copies, roundings: Collection[str], declared: Conventions
    ) -> dict[str, Expected]:
        """`reference`, or any tighter tolerance that is cheaper and gives these results the same verdict."""
        return self.reference(arguments, roundings, declared)

    def vet(self, case: Case) -> object:
        """Raises `DefinitionError` if the reference cannot answer this case either."""
        return None

    def fingerprint(self, arguments: Arguments) -> tuple[float, ...]:
        """Where a project can edit the reference: numbers that change if it has."""
        return ()

    def independent(self, case: Case) -> bool:
        """Whether the rounding errors in this case add in quadrature."""
        return False

    def possible(self, dtype: str) -> frozenset[str]:
        """The roundings that a correct kernel might make in this dtype."""
        return frozenset(self.roundings)

    def allowed_roundings(self, case: Case, run: RunProbe, allows: Callable[[Case], bool]) -> frozenset[str]:
        """The roundings that this kernel is allowed: the harmless ones, and those that it shows at this shape."""
        return frozenset()

    def twins(self, case: Case, roundings: Collection[str], timed: bool) -> Iterator[Mapping[str, Any]]:
        """Input recipes on which no bug can hide in these roundings. A case that is to be `timed` may ask for more."""
        return iter(())

    def sharpened(self, case: Case, expected: dict[str, Expected], roundings: Collection[str]) -> dict[str, Expected]:
        """The reference's tolerances, tightened by what is known about the case's recipes."""
        return expected

    def consistent(
        self, arguments: Arguments, copies: Copies, expected: dict[str, Expected], roundings: Collection[str]
    ) -> dict[str, Expected]:
        """`expected`, with tests that the kernel's results agree with each other."""
        return expected

    # Tensors that come from the user, with no kernel to probe.

    def given(self, arguments: Mapping[str, Any]) -> Arguments:
        """Without those that are off."""
        return {name: x for name, x in arguments.items() if x is not None}

    def standardised(self, arguments: Arguments) -> Arguments:
        """The user's arguments, in the form that the reference takes."""
        return arguments

    def kinds(self, possible: frozenset[str], backward: bool) -> list[frozenset[str]]:
        """The roundings of each kind of correct kernel, in the order in which to try them."""
        return [possible, possible - self.unusual_roundings]

    def measured(self, arguments: Arguments, found: Mapping[str, Tensor], kind: Kind) -> dict[str, Measured]:
        """The tolerance of each result in `found` on these very inputs. The default is the reference's."""
        limits = self.reference(arguments, kind.roundings, Conventions())
        limits = self.consistent(arguments, [found], limits, kind.roundings)
        return {name: Measured(each, _TYPICAL * each.bound) for name, each in limits.items()}

    # Diagnoses.

    def common_bugs(self, case: Case, arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
        """Common mistakes, each with the changed arguments for which the reference makes it too."""
        return iter(())

    def output_conventions(self, name: str, found: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Other conventions for a result, each with `found` as it would read under that convention."""
        return iter(())

    # Timing, and calls that come in company.

    def flops(self, case: Case) -> float:
        """Floating-point operations in the forward pass; 0 if unknown."""
        return 0.0

    def bytes_read(self, case: Case, name: str, tensor: Tensor) -> int:
        """How much of an input a kernel has to read."""
        return tensor.nbytes

    def bytes_written(self, case: Case, name: str, tensor: Tensor) -> int:
        """How much of a result a kernel has to write."""
        return tensor.nbytes

    def reweighted(self, case: Case, values: Mapping[str, Tensor], thoroughly: bool) -> dict[str, Tensor]:
        """Legal inputs that differ by more than signs. Unless `thoroughly`, only those that sign flips reach change."""
        return self.values(case.replace(seed=(case.seed + 1) % 2**32), next(iter(values.values())).device, None)

    def companion(self, case: Case) -> Case:
        """A case with tensors of the same shapes, and other contents."""
        if isinstance(case, Captured):
            return case.rolled()
        lengths = {name: value[::-1] for name, value in case.items() if isinstance(value, tuple)}
        return case.replace(seed=(case.seed + 7919) % 2**32, **lengths)

    def companion_changes(self, case: Case) -> Sequence[Mapping[str, Sequence[Any]]]:
        """For each of a paired case's three companions, values to try for fields that a cache's key might leave out."""
        return dict.fromkeys(self.operator.space.layouts, other_layouts(case)), {}, {}

    def earlier_steps(self, case: Case, allows: Callable[[Case], bool]) -> list[Case]:
        """Under `calls=steps`, the calls before this one. Each starts from what the last one updated in place."""
        return [case, case]


def other_layouts(case: Case) -> tuple[str, ...]:
    """What a call before this one tries, in turn."""
    return ("broadcast", "contiguous", "padded") if case.seed % 2 else ("contiguous", "padded")
