"""The definition of softmax attention and its gradients, for one block of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Settings:
    scale: float
    left: int
    right: int
    offset: int
    """Query i sits at key position i + offset."""
    softcap: float
    chunk: int = 0
    """A query sees only keys in its own run of this many positions. 0 is off."""
    block_size: int = 1
    """The queries, and the keys, that one entry of a block mask stands for."""

    def reach(self, rows: slice, seqlen_k: int) -> slice:
        """The keys that any of these rows can see."""
        first = rows.start + self.offset - self.left if self.left >= 0 else 0
        stop = rows.stop + self.offset + self.right if self.right >= 0 else seqlen_k
        if self.chunk:
            first = max(first, (rows.start + self.offset) // self.chunk * self.chunk)
            stop = min(stop, -(-(rows.stop + self.offset) // self.chunk) * self.chunk)
        return slice(max(first, 0), min(stop, seqlen_k))


class Block:
    """All tensors are float64, [batch, KV head, group, token, channel]; k and v have a group of 1.

    `block_mask` is boolean, and has every query and key of these sequences and heads.
    """

    def __init__(
        self,
        settings: Settings,
        rows: slice,
        keys: slice,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
        slopes: Tensor | None = None,
        bias: Tensor | None = None,
        do: Tensor | None = None,
        dlse: Tensor | None = None,
        block_mask: Tensor | None = None,
    ) -> None:
        self.settings, self.q, self.k, self.v, self.sinks, self.do = settings, q, k, v, sinks, do
        row, key = (torch.arange(each.start, each.stop, device=q.device) for each in (rows, keys))
        position = row[:, None] + settings.offset
        distance = key - position

        s = self.product = by_group(settings.scale * q, k.mT)
        if settings.softcap:
            self.tanh = torch.tanh(s / settings.softcap)
            s = settings.softcap * self.tanh
        self.added = [] if slopes is None else [-slopes * distance.abs()]
        self.added += [] if bias is None else [bias]
        s = sum(self.added, s)
        if settings.left >= 0:
            s = s.masked_fill(distance < -settings.left, -torch.inf)
        if settings.right >= 0:
            s = s.masked_fill(distance > settings.right, -torch.inf)
        if settings.chunk:
            s = s.masked_fill(key // settings.chunk != position // settings.chunk, -torch.inf)
        if block_mask is not None:
            s = s.masked_fill(
                ~block_mask[..., row[:, None] // settings.block_size, key // settings.block_size], -torch.inf
            )
        self.s = s

        top = s.amax(-1, keepdim=True)
        self.empty = top == -torch.inf
        self.top = (top if sinks is None else top.maximum(sinks)).nan_to_num(torch.nan, neginf=0.0)
        weights = (s - self.top).exp_()
        sink_weight = torch.zeros_like(top) if sinks is None else (sinks - self.top).exp()
        total = weights.sum(-1, keepdim=True) + sink_weight
        self.lse = self.top + total.log()
        total = total.clamp(min=1.0)  # only a row with no key is below 1
        self.p, self.p_sink = weights.div_(total), sink_weight / total
        self.out = by_group(self.p, v)
        self.has_bias = bias is not None
        if do is None:
            return

        self.dp = by_group(do, v.mT)
        self.delta = (do * self.out).sum(-1, keepdim=True) - (0 if dlse is None else dlse)
        self.dlogits = self.p * (self.dp - self.delta)
        self.ds = self.dlogits * (1 - self.tanh**2) if settings.softcap else self.dlogits
        self.dq = settings.scale * by_group(self.ds, k)

    def results(self) -> dict[str, Tensor]:
        """This block's rows of out, lse, dq, dsinks and dbias, and its part of the sums that are dk and dv."""
        results = {"out": self.out, "lse": self.lse}
        if self.do is not None:
            results["dq"] = self.dq
            results["dk"] = self.settings.scale * over_rows(self.ds, self.q)
            results["dv"] = over_rows(self.p, self.do)
            if self.sinks is not None:
                results["dsinks"] = -self.p_sink * self.delta
            if self.has_bias:
                results["dbias"] = self.dlogits
        return results

    def on_top(self, error: Tensor, u: float) -> tuple[Tensor, Tensor]:
        """Which keys, and whether the sink, may be a row's largest once logits are off by `error` and the sink by `u`.

        Where autograd sees the maximum subtracted, that one logit gets the rounding errors of the whole row's gradient.
        On CUDA these add up: softmax's backward rounds p * dp first, and the next rounding swallows a small p * delta.
        """
        error = error.nan_to_num(0.0, 0.0)
        least = (self.s - error).amax(-1, keepdim=True)
        sinks = torch.full_like(least, -torch.inf) if self.sinks is None else self.sinks
        return (self.s + error >= least) & ~self.empty, sinks + 2 * u * sinks.abs() >= least


def by_group(rows: Tensor, shared: Tensor) -> Tensor:
    """rows @ shared. The operator would copy `shared` for each head of a group, which in MLA is 128 times."""
    return (rows.flatten(2, 3) @ shared.squeeze(2)).unflatten(2, rows.shape[2:4])


def over_rows(pairs: Tensor, rows: Tensor) -> Tensor:
    """pairsᵀ @ rows, summed over the heads of a group too."""
    return (pairs.flatten(2, 3).mT @ rows.flatten(2, 3)).unsqueeze(2)


_BLOCK_ELEMENTS = {"cpu": 2**17}  # small enough to stay in cache
_GPU_BLOCK_ELEMENTS = 2**24


def block_shape(q: Sequence[int], seqlen_k: int, device: torch.device) -> list[int]:
    """How many queries, KV heads and sequences a block has. `q` is a shape."""
    batch, kv_heads, group, seqlen_q, head_dim = q
    elements = _BLOCK_ELEMENTS.get(device.type, _GPU_BLOCK_ELEMENTS)
    room = elements // (group * max(seqlen_k, head_dim))
    room = min(room, max(seqlen_q, 1) * max(1, 4 * elements // max(seqlen_k * head_dim, 1)))  # few queries, many keys
    steps = []
    for size, least in ((seqlen_q, 32), (kv_heads, 1), (batch, 1)):
        steps.append(max(min(room, size), least))
        room //= max(size, 1)
    return steps
