"""A call whose batch is repeated until its tensors, and so the kernel's own, are too large to judge in full.

The reference computes one copy. Every copy of a result is compared with the first, and three are judged. Copies
within one sequence have the same results only in their second halves, once the state has forgotten the copy before.
"""

from collections.abc import Iterator
from itertools import repeat

import torch
from torch import Tensor

from ..operators.record import Operator
from ..strategies.case import Case
from ..strategies.layouts import Placed, poison_value
from .call import Call

_COMPARED_AT_ONCE = 2**26


def copied_axis(operator: Operator, case: Case, name: str) -> int | None:
    """The one along which this tensor's copies lie."""
    joined = operator.space.joins(case)
    kinds = ["positions"] * (joined or operator.space.ragged(case)) + ["sequences"] * (not joined)
    return next((i for kind in kinds for i, axis in enumerate(operator.axes(name)) if axis.kind == kind), None)


class CopiedCall(Call):
    """Its tensors are dense and have no guards, which would take as much memory again."""

    def _take(self, case: Case, values: dict[str, Tensor]) -> None:
        super()._take(case, values)
        self._copies, self._joined = self.operator.space.copies(case), self.operator.space.joins(case)
        self.values = {name: self._repeated(name, x.to(self._device)) for name, x in values.items()}

    def _axis(self, name: str) -> int | None:
        return copied_axis(self.operator, self.case, name)

    def _repeated(self, name: str, tensor: Tensor) -> Tensor:
        if self.operator.specs[name].role == "index":  # offsets, which each copy continues
            if self._joined:
                return tensor * self._copies
            starts = torch.arange(self._copies, device=tensor.device, dtype=tensor.dtype) * tensor[-1]
            return torch.cat([tensor[:1], (starts[:, None] + tensor[1:]).flatten()])
        if (axis := self._axis(name)) is None:
            return tensor
        own, axis = self._swapped(name, tensor), (self.order(name) or range(tensor.ndim))[axis]
        spread = own.unsqueeze(axis).expand(*own.shape[:axis], self._copies, *repeat(-1, own.ndim - axis))
        return self._swapped(name, spread.contiguous().flatten(axis, axis + 1))

    def _place(self, name: str, tensor: Tensor) -> Placed:
        view = self._swapped(name, tensor).contiguous().detach()
        return Placed(view, view, poison_value(self.case.poison, view.dtype))

    def snapshot(self) -> None:
        pass

    def suspicions(self) -> list[Tensor]:
        return [torch.zeros((), dtype=torch.bool, device=self._device)]

    def changed_inputs(self) -> dict[str, Tensor]:
        return {}

    def overrun(self) -> dict[str, Tensor]:
        return {}

    def samples(self) -> list[dict[str, Tensor]]:
        """The first copy, the last, and the least like the first. A sum over the whole batch is left out."""
        home, found = self.home, {}
        for name, result in self.results.items():
            if (axis := self._axis(name)) is not None:
                copies = self._swapped(name, result.detach()).unflatten(axis, (self._copies, -1)).movedim(axis, 0)
                half = copies.shape[axis + 1] // 2 * self._joined
                start, ends = copies.tensor_split([half], axis + 1)
                odd = int(torch.cat(list(_distances(ends))).argmax())
                found[name] = [torch.cat([start[0], ends[index]], axis).to(home) for index in (0, -1, odd)]
            elif self._joined:
                found[name] = [self._swapped(name, result.detach()).to(home, copy=True)] * 3
        return [{name: each[index] for name, each in found.items()} for index in range(3)]


def _distances(copies: Tensor) -> Iterator[Tensor]:
    first = copies[0].float()
    for part in copies.split(max(1, _COMPARED_AT_ONCE // first.numel())):
        part = part.float()
        yield torch.where(part == first, 0, part - first).abs_().nan_to_num_(torch.inf).flatten(1).amax(1)
