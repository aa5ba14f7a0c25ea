"""Under `seqused_q` and `seqused_k`, tokens of poison follow each sequence. Saved cases depend on every bit."""

from itertools import accumulate

import torch
from torch import Tensor

from ..case import Case
from ..layouts import bits, poison_bits

_GAPS = (3, 64, 0, 17, 1)
_TOKEN_AXES = {"q": {"q": 0, "do": 0, "dlse": 1, "query_mask": 0}, "k": {"k": 0, "v": 0}}


def allotted(case: Case, side: str) -> list[int]:
    """The tokens of each sequence, used or not. The case's own lengths count those that are used."""
    return [n + (_GAPS[n % len(_GAPS)] if case.get(f"seqused_{side}") else 0) for n in case[f"seqlen_{side}"]]


def broadcasts_poison(case: Case) -> bool:
    """Whether the first token is unused, and the element of the incoming gradient that stands for all is poison."""
    starts_unused = case.get("seqused_q") and not case.seqlen_q[0]
    return bool(starts_unused) and case.get("layout_do") == "broadcast" and case.poison != "zeros"


def with_unused_tokens(case: Case, values: dict[str, Tensor]) -> dict[str, Tensor]:
    values = dict(values)
    for side in (side for side in "qk" if case.get(f"seqused_{side}")):
        offsets = values[f"cu_seqlens_{side}"]
        used, starts = offsets.diff(), offsets.new_tensor([*accumulate(allotted(case, side), initial=0)])
        moved = (starts - offsets)[:-1].repeat_interleave(used)
        place = moved + torch.arange(len(moved), device=moved.device)
        for name in _TOKEN_AXES[side].keys() & values.keys():
            x, axis = values[name], _TOKEN_AXES[side][name]
            shape = (*x.shape[:axis], sum(allotted(case, side)), *x.shape[axis + 1 :])
            filled = bits(x).new_full(shape, poison_bits(case.poison, x.dtype) if x.is_floating_point() else 0)
            values[name] = filled.index_copy_(axis, place, bits(x)).view(x.dtype)
        values |= {f"cu_seqlens_{side}": starts, f"seqused_{side}": used}
    return values
