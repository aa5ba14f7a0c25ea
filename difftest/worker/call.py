"""One call of a kernel: its arguments in guarded memory, and its results brought back to the standard layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.backend import Backend
from ..core.settings import Settings
from ..core.verdict import Problem
from ..operators.numerics import Arguments, Numerics
from ..operators.tensors import broadcast, in_memory, without_spare_tokens
from ..strategies.captured import Captured
from ..strategies.case import Case
from ..strategies.domain import Domain
from ..strategies.layouts import POISONS, Placed, bits, distinct, place_as, write
from .fence import Fence
from .input_snapshot import InputSnapshot


class BrokenContract(Exception):
    def __init__(self, tensor: str, message: str) -> None:
        self.problem = Problem("contract", message, tensor)


class FinishedCall(NamedTuple):
    case: Case
    arguments: Arguments
    found: dict[str, Tensor]


class Call:
    _prepared: Callable[[], Any] | None
    _updated: bool
    """Whether the kernel has run since the last `reset`."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: Backend,
        case: Case,
        values: dict[str, Tensor],
        fence: Fence | None = None,
    ) -> None:
        """`values` may lie on another device than the kernel's. Results are then brought back to that device."""
        self.function, self.backend, self._fence = function, backend, fence
        self.operator = operator = backend.operator.called_with(values)
        self.numerics: Numerics = operator.numerics
        self._take(case, values)
        self.incoming = operator.incoming
        self.shapes = self.numerics.shapes(self.options | self.values)
        self.placed = {name: self._place(name, tensor) for name, tensor in self.values.items()}
        self.buffers = [name for name in operator.outputs if name in backend.keywords]
        """The outputs that the kernel is given memory for."""
        for name in self.buffers:
            dtype = self.numerics.dtype(name, case)
            blank = torch.full(self.shapes[name], POISONS[case.poison], dtype=dtype, device=self._device)
            self.placed[name] = self._place(name, blank)
        self._constant = [name for name in self.values if name not in self._initial]
        self.wanted = operator.differentiated(backend.declared) if case.backward else ()
        self.leaves = {name: self.placed[name].view.requires_grad_() for name in self.wanted if name in values}
        self.results: dict[str, Tensor] = {}
        self.used_gradients: list[str] = []
        self.steps: list[FinishedCall] = []
        """The calls that this one goes on from."""
        self._snapshot: InputSnapshot | None = None
        self._changed_earlier: dict[str, Tensor] = {}

    def forward(self) -> None:
        """Calls the kernel; or, if that has returned a callable, just the callable."""
        for name in self.buffers:
            self.placed[name].view.detach_()  # from the graph of an earlier call
        if self._updated:
            self.reset()
        self._updated = True
        given = self.options | {name: placed.argument for name, placed in self.placed.items()}
        with torch.set_grad_enabled(self.case.backward):
            if self._prepared:
                returned = self._prepared()
            else:
                keywords = {name: given.get(name) for name in self.backend.keywords}
                keywords |= {name: self.case[name] for name in self.backend.vary}
                returned = self.function(*(given[name] for name in self.operator.positional), **keywords)
                if callable(returned):
                    self._prepared = returned
                    returned = returned()
        self._returned = self._named(returned)
        for name in self.buffers:
            if name in self._returned:
                self._check_form(name, self._returned[name])
        # A buffer is what must be right; a gradient flows through what was returned.
        written = {name: self.placed[name].view for name in (*self.buffers, *self._initial)}
        found = self._returned | written
        optional = (*self.operator.flags, *self.operator.in_place)
        needed = (name for name in self.operator.results if name in found or name not in optional)
        self.results = {name: found.get(name) for name in needed}  # type: ignore[misc]
        for name, result in self.results.items():
            self._check_form(name, result)
        self._returned = written | self._returned

    def _named(self, returned: Any) -> dict[str, Any]:
        names = self.operator.outputs
        parts = list(returned) if isinstance(returned, tuple | list) else [returned]
        if names and not 1 <= len(parts) <= len(names):
            least = max((i + 1 for i, name in enumerate(names) if name not in self.operator.flags), default=1)
            forms = (f"`({', '.join(names[:n])})`" if n > 1 else f"`{names[0]}`" for n in range(least, len(names) + 1))
            raise BrokenContract(names[0], f"it returned {len(parts)} values, not {' or '.join(forms)}")
        return {name: part for name, part in zip(names, parts, strict=False) if part is not None}

    def reset(self) -> None:
        """Gives each input that is updated in place what it held before the call."""
        for name, tensor in self._initial.items():
            write(self.placed[name].view, self._swapped(name, tensor))
        self._updated = False

    def go_on_from(self, earlier: "Call") -> None:
        """Before the first pass: takes over the memory of that call's in-place inputs, with what it left there."""
        self.steps = [*earlier.steps, earlier.finished()]
        left = {name: self.steps[-1].found[name] for name in self._initial}
        self.placed |= {name: earlier.placed[name] for name in left}
        self._take(self.case, self._given | left)

    def source(self, name: str) -> Tensor:
        """An input in the standard layout. The kernel sees a write to it after the next `reset`."""
        return self._initial[name] if name in self._initial else self._swapped(name, self.placed[name].view.detach())

    def forget_results(self) -> None:
        self.results, self._returned = {}, {}

    def backward(self) -> None:
        if not self.differentiable:
            return
        results = self._returned
        through = [name for name in self.incoming if name in self.wanted and name in results]
        for name in through:
            if not results[name].requires_grad:
                raise BrokenContract(
                    name, f"`{through[0]}` has a grad_fn but `{name}` has none, so its gradient would be lost"
                )
        self.used_gradients = [self.incoming[name] for name in through]
        gradients = torch.autograd.grad(
            [results[name] for name in through],
            list(self.leaves.values()),
            [self.placed[name].view for name in self.used_gradients],
            materialize_grads=True,
        )
        self.results |= {self.operator.gradients[name]: x for name, x in zip(self.leaves, gradients, strict=True)}

    @property
    def differentiable(self) -> bool:
        return bool(self.leaves) and self._returned[next(iter(self.incoming))].requires_grad

    @property
    def home(self) -> torch.device:
        """Where its values were made, and its results are judged."""
        return next(iter(self._given.values())).device

    def found(self) -> dict[str, Tensor]:
        """A copy of every result, in the standard layout."""
        whole = {name: self._swapped(name, result.detach()) for name, result in self.results.items()}
        return {name: without_spare_tokens(self.case, name, x).to(self.home, copy=True) for name, x in whole.items()}

    def arguments(self) -> Arguments:
        """What the reference needs to compute this call."""
        unused = set(self.incoming.values()) - set(self.used_gradients)
        tensors = {name: tensor for name, tensor in self._given.items() if name not in unused}
        independent = self.numerics.independent(self.case) and not broadcast(self.case)  # equal heads round alike
        independent &= not isinstance(self.case, Captured)
        return self.options | tensors | {"independent": independent}

    def finished(self) -> FinishedCall:
        return FinishedCall(self.case, self.arguments(), self.found())

    def refill(self, case: Case, values: dict[str, Tensor]) -> None:
        """Become a call with other contents in the same buffers."""
        self.rewrite(case, values)
        self._prepared = None
        self.blank_out()

    @contextmanager
    def restoring_inputs(self) -> Iterator[None]:
        """Whatever is written to its buffers meanwhile, they then hold this case's inputs again."""
        case, original = self.case, self._given
        yield
        self.rewrite(case, original)

    @contextmanager
    def reweighted(self) -> Iterator[None]:
        """Meanwhile the same buffers hold inputs that give other weights."""
        with self.restoring_inputs():
            self.rewrite(self.case, self.numerics.reweighted(self.case, self._given, thoroughly=not self.has_set_up))
            yield

    @property
    def has_set_up(self) -> bool:
        """Whether the kernel has returned a callable."""
        return self._prepared is not None

    def set_up_and_forward(self) -> None:
        self._prepared = None
        self.forward()

    def rewrite(self, case: Case, values: dict[str, Tensor]) -> None:
        """Puts other contents into the same buffers. A callable from set-up is kept."""
        prepared = self._prepared
        self._take(case, values)
        with self._snapshot.opened() if self._snapshot else nullcontext():
            self.restore(self.placed.keys() & self.values.keys())
        self._prepared = prepared

    def withhold(self, names: Iterable[str]) -> None:
        """These inputs hold zeros until they are restored."""
        for name in names:
            self.placed[name].view.detach().zero_()

    def restore(self, names: Iterable[str]) -> None:
        for name in names:
            write(self.placed[name].view, self._swapped(name, self.values[name]))

    def blank_out(self) -> None:
        for name in self.buffers:
            self.placed[name].view.detach().fill_(POISONS[self.case.poison])

    def snapshot(self) -> None:
        """Before the first pass. It lets `suspicions` clear a call in a few operations."""
        self._snapshot = InputSnapshot.of([self.placed[name] for name in self._constant]) if self._constant else None

    def suspicions(self) -> list[Tensor]:
        """Flags, of which one is raised if any of `changed_inputs` or of `overrun` would be."""
        if self._snapshot is None:
            return [*self.changed_inputs().values(), *self.overrun().values()]
        written = (*self.buffers, *self._initial)
        return [self._snapshot.broken(), *(self.placed[name].gaps_written() for name in written)]

    def note_changed_inputs(self) -> None:
        """So that `changed_inputs` still has them after a `rewrite`."""
        self._changed_earlier = self.changed_inputs()

    def changed_inputs(self) -> dict[str, Tensor]:
        changed = {
            name: (bits(self.placed[name].view) != bits(self._swapped(name, tensor))).any()
            if self.placed[name].view.shape == self._swapped(name, tensor).shape
            else tensor.new_ones((), dtype=torch.bool)
            for name, tensor in self.values.items()
            if name in self._constant
        }
        return changed | {name: changed[name] | flag for name, flag in self._changed_earlier.items()}

    def overrun(self) -> dict[str, Tensor]:
        return {name: placed.gaps_written() for name, placed in self.placed.items()}

    def order(self, name: str) -> Sequence[int]:
        return self.operator.order(name, self.backend.declared)

    def _take(self, case: Case, values: dict[str, Tensor]) -> None:
        self.case, self.options, self._given = case, self.numerics.options(case), values
        self.values = {name: _moved(tensor, self.backend.device) for name, tensor in in_memory(case, values).items()}
        self._initial = {name: self.values[name].clone() for name in self.operator.in_place if name in values}
        self._device = next(iter(self.values.values())).device
        self._prepared, self._updated = None, False

    def _swapped(self, name: str, tensor: Tensor) -> Tensor:
        """From the standard layout to the kernel's, or back: every order swaps two axes."""
        return tensor.permute(*order) if (order := self.order(name)) else tensor

    def _place(self, name: str, tensor: Tensor) -> Placed:
        placed = place_as(self.case, name, tensor, self.order(name))
        return self._fence.around(placed, self.case.fence, name) if self._fence else placed

    def _check_form(self, name: str, result: Any) -> None:
        if not isinstance(result, Tensor):
            raise BrokenContract(name, f"`{name}` is {type(result).__name__}, not a tensor")
        shape = [self.shapes[name][axis] for axis in self.order(name) or range(len(self.shapes[name]))]
        for what, found, expected in (
            ("shape", list(result.shape), shape),
            (
                "dtype",
                result.dtype,
                self.numerics.dtype(name, self.case),
            ),
            ("device", result.device, self._device),
        ):
            if found != expected:
                raise BrokenContract(name, f"`{name}` has {what} {found}, expected {expected}")


def _moved(tensor: Tensor, device: str) -> Tensor:
    """`Tensor.to`, except that a broadcast tensor stays one."""
    if 0 not in tensor.stride():
        return tensor.to(device, non_blocking=True)
    return tensor[distinct(tensor)].to(device, non_blocking=True).expand(tensor.shape)


def earlier_steps(case: Case, backend: Backend, domain: Domain, settings: Settings) -> list[Case]:
    """The calls of a run of steps that come before the case's own."""
    if case.calls != "steps":
        return []
    steps: list[Case] = backend.operator.numerics.earlier_steps(
        case, lambda step: backend.takes(domain, settings, step, like=case)
    )
    return [step.replace(calls="once") for step in steps]


def companions(case: Case, backend: Backend, domain: Domain, settings: Settings) -> list[Case]:
    """The calls that a paired case comes with: two before it, and one between its passes.

    All have its shapes and other contents. Each also differs in what a cache might leave out of its key.
    """
    result, variant = [], backend.variant(case, settings)
    numerics = backend.operator.numerics
    for changes in numerics.companion_changes(case):
        other = numerics.companion(case).replace(fence="off")
        for name in filter(case.__contains__, changes):
            legal = filter(backend.space.fields[name].legal, changes[name])
            candidates = (other.replace(**{name: value}) for value in legal if value != case[name])
            allowed = (each for each in candidates if domain.allows_its(name, each))
            other = next((each for each in allowed if backend.variant(each, settings) == variant), other)
        result.append(other)
    return result
