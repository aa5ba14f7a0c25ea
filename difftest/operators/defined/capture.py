"""A user's own tensors, as a case of a defined operator."""

import math
from itertools import product
from typing import Any

from ...strategies.space import DomainError
from ..capture import Capture, Tensors
from ..numerics import Arguments
from .axes import length_of, sizes_in

_MOST_TRIED = 10**6


class DefinedCapture(Capture):
    def fields(self, tensors: Tensors, options: Arguments) -> dict[str, Any]:
        """A size that the inputs show only through arithmetic, as in `2*D`, is the least that fits them."""
        found, legal = super().fields(tensors, options), self.operator.outline.sizes
        lengths = {
            axis.field: size
            for name, x in tensors.items()
            for axis, size in zip(self.operator.axes(name), x.shape, strict=False)
            if axis.field not in legal and sizes_in(axis.field)
        }
        known = {name: sum(x) if isinstance(x, tuple) else x for name, x in found.items() if name in legal}
        unseen = sorted({name for axis in lengths for name in sizes_in(axis)} - known.keys())
        if math.prod(len(legal[name]) for name in unseen) > _MOST_TRIED:
            raise DomainError(f"no tensor shows {' or '.join(unseen)} alone, and they have over {_MOST_TRIED:,} values")
        for values in product(*(legal[name] for name in unseen)):
            sizes = dict(zip(unseen, values, strict=True))
            if all(length_of(axis, known | sizes) == size for axis, size in lengths.items()):
                return found | sizes
        raise DomainError(f"no sizes give {', '.join(f'{axis} = {size}' for axis, size in lengths.items())}")
