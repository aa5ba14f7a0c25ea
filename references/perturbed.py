"""Watches a plain reference run, and reruns it with errors wherever a kernel might round."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

_SUMS = frozenset(
    {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "einsum", "tensordot", "linear", "addmm", "baddbmm"}
    | {"sum", "mean", "logsumexp", "linalg_vecdot", "conv1d", "conv2d", "scaled_dot_product_attention"}
)
_EXPONENTIALS = frozenset({"exp", "exp2"})
_SUMMING_NODES = ("Mm", "Bmm", "Addmm", "Baddbmm", "Mv", "Dot", "Sum", "Mean")
_STEPS_IN_A_TILE = 16
_COARSE = 0.5
"""Past this error in a score, that of its weight is far from linear."""


class Trace:
    """What one run of a reference called, and how many elements each function computed."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.elements: Counter[str] = Counter()
        self.scores: list[Tensor] = []
        """What each softmax was given, if gradients are wanted."""
        self._exponents: list[Any] = []

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        result = function(*args, **kwargs)
        self.calls[function.__name__] += 1
        if function.__name__ == "softmax" and args and args[0].requires_grad:
            self.scores.append(args[0].detach())
        if type(result) is Tensor and result._base is None:
            self.elements[function.__name__] += result.numel()
            if function.__name__ in _EXPONENTIALS:
                self._exponents.append(result.grad_fn)
        return result

    @property
    def has_exponentials(self) -> bool:
        return any("exp" in name.removeprefix("expand") or "softmax" in name for name in self.calls)

    def exponentiated(self, leaves: Iterable[Tensor]) -> list[bool]:
        """Whether each reached an exponential without first entering a sum over channels, as a log-gate does."""
        seen, waiting, self._exponents = set(), self._exponents, []
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen and not node.name().startswith(_SUMMING_NODES):
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
        reached = {id(node.variable) for node in seen if hasattr(node, "variable")}
        return [id(leaf) in reached for leaf in leaves]


class Perturbation:
    """Moves each sum, exponential and softmax, and the gradient of each, by a relative error of up to `unit`.

    In an even run every element has an error of its own. In an odd one equal numbers have equal errors, which add up.
    A `looped` reference takes a token at a time, where a kernel rounds its decays and its state once in a tile.
    A softmax's weights are also rounded to multiples of `step`, the spacing of subnormal numbers.
    """

    def __init__(self, unit: float, step: float, run: int, looped: bool, device: torch.device, exact: Trace) -> None:
        self._scores, self._step, self._is_first = iter(exact.scores), step, run == 0
        self._unit, self._alike = unit, run % 2 == 1
        self._decay_unit = unit / _STEPS_IN_A_TILE**0.5 if looped else unit
        self._generator = torch.Generator(device).manual_seed(run)
        self._multiplier = random.Random(run).getrandbits(63) | 1

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        name = function.__name__
        if name == "softmax" and args:
            axis = kwargs.get("dim", args[1] if len(args) > 1 else -1)
            weights = self._softmax(self._against_largest(self.moved(args[0]), axis), axis)
            return weights + ((weights / self._step).round() * self._step - weights).detach()
        result = function(*args, **kwargs)
        if name in _SUMS and result.is_floating_point():
            return self.moved(result)
        if name in _EXPONENTIALS:
            return result * self._factors(result, self._decay_unit)
        return result

    def moved(self, x: Tensor, unit: float | None = None) -> Tensor:
        unit = unit or self._unit
        if self._alike:
            hashed = (x.detach().view(torch.int64) * self._multiplier).double()
            return self._with_moved_gradient(x * hashed.mul_(unit * 2.0**-63).add_(1.0), unit)
        return self._with_moved_gradient(x * self._factors(x, unit), unit)

    def _against_largest(self, scores: Tensor, axis: int) -> Tensor:
        """Coarse scores can change which is largest, in too few rows for chance to find. The first run tries in all."""
        if not self._is_first or not scores.numel():
            return scores
        errors = 2 * self._unit * scores.detach().abs().nan_to_num(0.0, 0.0, 0.0)
        return scores + errors * (errors > _COARSE) * torch.where(scores == scores.amax(axis, keepdim=True), -1, 1)

    def _softmax(self, scores: Tensor, axis: int) -> Tensor:
        """A backward kernel rounds the scores anew, and keeps the old normaliser, so its weights do not add up to 1."""
        normaliser = scores.logsumexp(axis, keepdim=True)
        logs = scores - normaliser
        exact = next(self._scores, None) if logs.requires_grad else None
        if exact is None or exact.shape != scores.shape or not exact.numel():
            return self.moved(logs.exp())
        errors = (scores.detach() - exact).nan_to_num(0.0, 0.0, 0.0).clamp(-8, 8)
        factors = (errors * (self._factors(errors, 3**0.5) - 1)).exp()
        # Where autograd sees the maximum subtracted, any score that rounds to it may get the error of the row's sum.
        top, sums = exact.amax(axis, keepdim=True), []
        at_top = (exact >= top - 2 * self._unit * top.abs()) * (self._factors(exact, self._unit) - 1)
        normaliser.register_hook(lambda gradient: sums.append(gradient))
        scores.register_hook(lambda gradient: gradient * factors + at_top * sums[0])
        # It gets the normaliser's gradient from the rounded output, so that errs by the size of a weight's.
        weights, levels, noise = (logs + errors).exp(), [], self._factors(normaliser, self._unit) - 1
        weights.register_hook(lambda gradient: levels.append(gradient.square().mean().sqrt()))
        normaliser.register_hook(lambda gradient: gradient + noise * (gradient.abs() + levels[0]))
        return self.moved(weights)

    def _factors(self, like: Tensor, unit: float) -> Tensor:
        return like.new_empty(like.shape).uniform_(1 - unit, 1 + unit, generator=self._generator)

    def _with_moved_gradient(self, x: Tensor, unit: float | None = None) -> Tensor:
        """A backward kernel rounds afresh, so terms that cancel in the exact gradient do not in its own."""
        if x.requires_grad:
            factors = self._factors(x, unit or self._unit)
            x.register_hook(lambda gradient: None if gradient is None else gradient * factors)
        return x
