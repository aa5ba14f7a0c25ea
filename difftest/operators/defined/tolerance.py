"""A tolerance that is measured from a plain reference. docs/tolerances.md has the method."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...references.expected import U_TF32, Expected, error_summaries, roundoff, underflow
from ...references.gain import with_gain_test
from ...references.perturbed import Perturbation, Trace
from ...references.pooling import nearby, pooled, row_level
from ..record import Operator
from .definition import Definition
from .outline import COUNT

OPERANDS = "operands"

_FLOAT32, _WITH_EXPONENTIALS = 2.0**-20, 2.0**-15
"""The error of one step in float32. A chunk's running sum of log-gates is far larger than the exponent it gives."""
_ROW_UNITS, _SPREADS, _GAIN_UNITS = 8.0, 8.0, 3.0
_GATE_UNITS, _GRADIENT_UNITS = 6.0, 4.0
_STAGES = ((None, 0.7, math.inf), (0, 0.7, math.inf), (2, 0.8, 30.0), (8, math.inf, math.inf))
"""So many perturbed runs; and the ratios of error to tolerance between which more could change the verdict. The first
stage also leaves out what gradients may lose to cancellation."""
_WITH_EQUAL_ROWS = 16
_HEADROOM = 8
"""A kernel's intermediate values may be this much larger than its results."""


@dataclass
class _Errors:
    """Of the perturbed runs so far."""

    runs: int = 0
    squares: dict[str, Tensor] = field(default_factory=dict)
    gains: dict[str, Tensor] = field(default_factory=dict)
    """The sum of the squares of each run's common factor of error."""


class Tolerance:
    """The exact results of one call, and how far from them a correct kernel can land."""

    def __init__(
        self,
        definition: Definition,
        operator: Operator,
        arguments: Mapping[str, Any],
        dtype: torch.dtype,
        sizes: Mapping[str, int],
    ) -> None:
        self._definition, self._outline, self._operator = definition, definition.outline, operator
        self._given: dict[str, Any] = {
            name: arguments.get(name) for name in (*self._outline.inputs, *self._outline.options)
        }
        self._through = {name: arguments[each] for name, each in operator.incoming.items() if each in arguments}
        self._dtype, self._sizes, self._errors = dtype, sizes, {False: _Errors(), True: _Errors()}
        self.trace = Trace()
        self.exact, leaves = self._run(self.trace)
        broken = torch.stack([(x.isnan() | x.isposinf()).any() for x in self.exact.values()]).tolist()
        if any(broken):
            name = list(self.exact)[broken.index(True)]
            raise definition.mistake(f"the reference's `{name}` is not finite", self._given)
        self._sizable = {name: x.nan_to_num(0.0, 0.0, 0.0) for name, x in self.exact.items()}
        tokens = max((sizes.get(name, 1) for name in self._outline.positions), default=math.inf)
        self._looped = self.trace.calls.total() > tokens / sizes.get(COUNT, 1)
        exponentiated = compress(leaves, self.trace.exponentiated(leaves.values()))
        self._gates = {*exponentiated} if self._looped or "cumsum" in self.trace.calls else set()

    def in_full(self, rounds: bool) -> dict[str, Expected]:
        return self._expected(rounds, _STAGES[-1][0])

    def as_needed(self, found: Sequence[Mapping[str, Tensor]], rounds: bool) -> dict[str, Expected]:
        """Perturbed runs only add to the tolerance, so results that are well within it without them need none."""
        for runs, low, high in _STAGES:
            expected = self._expected(rounds, runs)
            pairs = [(expected[name], x) for copy in found for name, x in copy.items()]
            share = max(each.share for each in error_summaries(pairs))
            if share <= low or share > high:
                break
        return expected

    def fingerprint(self) -> tuple[float, ...]:
        """Numbers that change if the reference, the inputs' values or a tolerance of the user's own does."""
        parts = list(self._sizable.values())
        for name in self._definition.tolerances.keys() & self.exact.keys():
            parts += [self._own(name, torch.full_like(self.exact[name], size)).clamp(max=1e6) for size in (0.0, 1.0)]
        sums = [(x.flatten() + x.flatten().abs() / 2).cumsum(0).abs().sum() for x in parts]
        return zlib.crc32(repr(sorted(self.trace.calls.items())).encode()), *torch.stack(sums).sort()[0].tolist()

    def _run(self, watch: Trace | Perturbation) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Every result, and the inputs that were differentiated."""
        operator, given, leaves = self._operator, dict(self._given), {}
        with torch.enable_grad():
            for name, spec in self._outline.inputs.items():
                if (x := given[name]) is None or not x.is_floating_point():
                    continue
                x = x.detach().double()
                if spec.gradient and self._through:
                    x = leaves[name] = x.requires_grad_()
                moves = isinstance(watch, Perturbation)
                unit = _FLOAT32 if spec.dtype == "float32" else None
                given[name] = watch.moved(x, unit) if moves else x.clone()  # type: ignore[union-attr]
            results = self._definition.results(given, watch)
            if leaves:
                through = {name: x for name, x in self._through.items() if results[name].requires_grad}
                if not through:
                    raise self._definition.mistake("no output has a gradient; say so with gradient=False", given)
                for name, x in through.items():
                    if results[name].shape != x.shape:  # the caller says which axes are wrong
                        return results, leaves
                with self._definition.blamed("the reference's backward pass", given):
                    outputs, incoming = [results[name] for name in through], [x.double() for x in through.values()]
                    found = torch.autograd.grad(outputs, [*leaves.values()], incoming, materialize_grads=True)
                results |= {operator.gradients[name]: x for name, x in zip(leaves, found, strict=True)}
        return {name: x.detach() for name, x in results.items()}, leaves

    def _unit(self, rounds: bool) -> float:
        if rounds:
            return max(roundoff(self._dtype), U_TF32)
        return _WITH_EXPONENTIALS if self.trace.has_exponentials else _FLOAT32

    def _measured(self, rounds: bool, runs: int) -> _Errors:
        errors, device = self._errors[rounds], next(iter(self.exact.values())).device
        step = 2 * underflow(self._dtype if rounds else torch.float32)
        for run in range(errors.runs, runs):
            perturbation = Perturbation(self._unit(rounds), step, run, self._looped, device, self.trace)
            results, _ = self._run(perturbation)
            for name, exact in self._sizable.items():
                error = (
                    (results[name] - exact).masked_fill(self.exact[name].isinf(), 0.0).nan_to_num(1e100, 1e100, 1e100)
                )
                gain = (error * exact).sum() / exact.square().sum().clamp(min=1e-300)
                errors.squares[name] = errors.squares.get(name, 0.0) + error.square()
                errors.gains[name] = errors.gains.get(name, 0.0) + gain.square()
            errors.runs += 1
        return errors

    def _expected(self, rounds: bool, runs: int | None) -> dict[str, Expected]:
        unit, errors, expected = self._unit(rounds), self._measured(rounds, runs or 0), {}
        cancelled = {} if runs is None else self._cancelled
        largest = torch.stack([x.abs().max() for x in self._sizable.values() if x.numel()] or [torch.zeros(())]).max()
        for name, value in self._sizable.items():
            spec = self._operator.specs[name]
            dtype, tokens = getattr(torch, spec.dtype) if spec.dtype else self._dtype, self._outline.token_axis(spec)
            level = row_level(value.square(), tokens)
            slack = _ROW_UNITS * unit * level.sqrt() + (16 * underflow(self._dtype) if rounds else 0.0)
            slack, shared = slack + unit * cancelled.get(name, 0.0), value.new_zeros(())
            if runs:
                spread = _SPREADS * self._uncorrected * pooled(errors.squares[name] / errors.runs, tokens).sqrt()
                if name in self._operator.results:  # errors as large as these are not linear: a softmax changes keys
                    spread = spread * (1 + (spread.square() / level.clamp(min=1e-300)).clamp(max=1))
                slack = slack + spread
                shared = _SPREADS * self._uncorrected * (errors.gains[name] / errors.runs).sqrt()
                if rounds:
                    slack = torch.where(largest * _HEADROOM > torch.finfo(self._dtype).max, torch.inf, slack)
            if spec.in_place:  # what the reference leaves alone, a kernel must too
                slack = torch.where(value == self._given[name], 0.0, slack)
            own = max(roundoff(dtype), unit if rounds else 0.0)  # a float32 state may have been held in 16 bits
            bound = 2 * own * value.abs() + 2 * underflow(dtype) + slack
            if name in self._definition.tolerances:
                expected[name] = Expected(self.exact[name], self._own(name, bound))
            else:
                plain = Expected(self.exact[name], bound)
                gained = with_gain_test(Expected(value, bound), _GAIN_UNITS * unit + roundoff(dtype), shared)
                expected[name] = Expected(plain.value, bound, gained.trends) if value.ndim and value.numel() else plain
        return expected

    @cached_property
    def _cancelled(self) -> dict[str, Tensor]:
        """For each gradient, the size of the terms that a kernel may cancel to get it, though the reference does not.

        `x * dx` is in the loss's units for every input `x`. A chunked kernel gets a log-gate's gradient as a running
        sum of differences of such products, however small the gradient is.
        """
        gradients = {name: each for name, each in self._operator.gradients.items() if each in self.exact}
        inputs = {name: self._given[name].double().nan_to_num(0.0, 0.0, 0.0) for name in gradients}
        energy = sum((x * self._sizable[gradients[name]]).square().sum() for name, x in inputs.items())
        sizes = {}
        for name, x in inputs.items():
            if x.numel():
                tokens = self._outline.token_axis(self._outline.inputs[name])
                share = (energy / x.numel()).sqrt()
                if name in self._gates:
                    sizes[gradients[name]] = _GATE_UNITS * share * math.sqrt(1 if tokens is None else x.shape[tokens])
                else:
                    sizes[gradients[name]] = _GRADIENT_UNITS * share / x.square().mean().sqrt().clamp(min=1)
        return sizes

    @cached_property
    def _uncorrected(self) -> Tensor | float:
        """How much larger a chunked kernel's errors can be than a loop's.

        Where neighbouring tokens are alike, each step of a loop can correct the error of the one before. Within a chunk
        they all add up. Gates, which are never positive, are always alike and correct nothing.
        """
        likeness = []
        for name, spec in self._outline.inputs.items() if self._looped else ():
            x, tokens = self._given[name], self._outline.token_axis(spec)
            if x is None or tokens is None or spec.dtype or x.ndim - tokens < 3 or x.shape[tokens] < 2:
                continue
            rows = F.normalize(x.double().movedim(tokens, 0), dim=-1)
            squares = (rows[1:] * rows[:-1]).sum(-1).square()
            likeness.append(nearby(squares, 0).max() * (x > 0).any())
        return 1 + (_WITH_EQUAL_ROWS - 1) * torch.stack(likeness).max().square() if likeness else 1.0

    def _own(self, name: str, measured: Tensor) -> Tensor:
        wide = {key: x.double() for key, x in self._given.items() if isinstance(x, Tensor) and x.is_floating_point()}
        named = {**self._sizes, **self._given, **wide, "dtype": self._dtype}
        function, what = self._definition.tolerances[name], f"the tolerance of `{name}`"
        bound = self._definition.call(what, function, [self.exact[name].clone(), measured], named)
        if (bound < 0).any():
            raise self._definition.mistake(f"{what} is negative", self._given)
        return bound.contiguous()
