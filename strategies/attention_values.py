"""The input values of softmax attention. Saved cases depend on every bit: add recipes, never change one.

Each recipe gives float64 rows for any piece of a batch's tokens, so that no tensor is ever whole in float64.
"""

import copy
import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..references import fused
from .case import Case
from .common import DESCALES, FP8, lengths_of, scale_of
from .fp8 import quantised
from .layouts import bits
from .noise import Noise, narrowed

_SHIFT, _TREND = 0, 1  # the channels of q and k that carry a row's common offset, and its shape along the keys
_TRENDS = ("growing", "late_max", "sink_key")
_NEEDLE_LOGIT = 14  # ln(seqlen_k) + 4, up to 22,000 keys


class Batch:
    """A case's sequences packed end to end, and the recipes for their rows."""

    def __init__(self, case: Case, device: torch.device | str) -> None:
        self.case, self.device = case, device
        self.dtype = torch.bfloat16 if case.dtype == FP8 else getattr(torch, case.dtype)
        self.scale = abs(scale_of(case)) or 1.0
        queries, keys = lengths_of(case, "seqlen_q"), lengths_of(case, "seqlen_k")
        self.queries = Noise(case.seed, queries, device)
        self.keys = copy.copy(self.queries) if keys == queries else Noise(case.seed, keys, device)
        self._spread = self.scale * math.sqrt(case.head_dim)  # of the logits of normal q and k
        self._period = 3 if case.logits == "repeated" else None

    def q(self, rows: Noise) -> Tensor:
        case = self.case
        q = self._scaled_needles(rows) if case.logits == "needle" else rows.normal("q", case.heads, case.head_dim)
        if case.logits == "flat":
            q = torch.zeros_like(q)
        elif case.logits in _TRENDS:
            q *= _power_of_two(0.6 / self._spread)
            q[..., _TREND] = self._weight(64)
        elif case.logits.startswith("probe"):
            self._cancel("probe_q", q)
            q[..., 3:] *= _power_of_two(0.4 / self._spread)
        q = _times(q, self._gain)
        if case.shift:
            q[..., _SHIFT] = self._weight(abs(case.shift))
        return q

    def k(self, rows: Noise) -> Tensor:
        case, shape = self.case, (self.case.kv_heads, self.case.head_dim)
        k = rows.signs("k", *shape) if case.logits == "needle" else rows.normal("k", *shape, self._period)
        if case.logits in _TRENDS:
            k[..., _TREND] = self._trend(rows) * (1 / (self._weight(64) * self.scale))
        elif case.logits.startswith("probe"):
            self._cancel("probe_k", k)
        k = _times(k, self._gain)
        if case.shift:
            k[..., _SHIFT] = case.shift * (1 / (self._weight(abs(case.shift)) * self.scale))
        return k

    def v(self, rows: Noise) -> Tensor:
        case = self.case
        recipe, shape = case["values"], (case.kv_heads, case.head_dim_v)
        if recipe == "sparse":  # each key owns one channel, so that one key among thousands still shows
            owned = rows.position[:, None, None] % case.head_dim_v == torch.arange(case.head_dim_v, device=self.device)
            return rows.signs("v", *shape) * owned
        v = rows.normal("v", *shape, self._period)
        if recipe == "offset":
            return v * 0.5 + 2
        if recipe == "outliers":
            return v * (1 + 31 * (rows.integers("outliers", *shape, 64) == 0))
        return _times(v, self.value_size)

    def do(self, rows: Noise) -> Tensor:
        """Of a size that keeps a sound backward pass in range."""
        size = {"large": 1 / self.value_size, "outliers": 0.25}.get(self.case["values"], 1.0)
        return _times(rows.normal("do", self.case.heads, self.case.head_dim_v), size)

    def bias(self, rows: Noise) -> Tensor:
        case = self.case
        bias = rows.normal("bias", case.heads, case.seqlen_k) * 2
        if case.bias != "mask":
            return bias
        # Hides scattered keys and whole tiles, but never the last key that a row can see.
        key = torch.arange(case.seqlen_k, device=self.device)
        tiles = rows.integers("tiles", case.heads, case.seqlen_k // 64 + 1, 3)[..., key // 64] == 0
        hidden = ((bias < -1) | tiles) & (key != self.reach(rows)[1][:, None, None])
        return torch.zeros_like(bias).masked_fill(hidden, -math.inf)

    def by_head(self) -> dict[str, Tensor]:
        case, tensors = self.case, {}
        if case.get("sinks"):
            # Most sinks follow the shifted logits, where they matter; every fourth is left far above or below them.
            follows = (torch.arange(case.heads, device=self.device) % 4 != 1) * (0 if case.softcap else case.shift)
            sinks = Noise(case.seed, [1], self.device).normal("sinks", case.heads, 1).flatten()
            tensors["sinks"] = (sinks * 2 + 2 + follows).float()
        if case.get("alibi"):
            slopes = [(1, 0.75, 0.875)[head // 8 % 3] * 2.0 ** -(1 + (3 * head + 2) % 8) for head in range(case.heads)]
            tensors["alibi_slopes"] = torch.tensor(slopes, dtype=torch.float32).to(self.device, non_blocking=True)
        return tensors

    def packed(
        self, recipe: Callable[[Noise], Tensor], rows: Noise, *shape: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        dtype, pieces = dtype or self.dtype, list(rows.pieces(math.prod(shape)))
        if len(pieces) == 1:
            return narrowed(recipe(rows), dtype)
        result = torch.empty(len(rows), *shape, dtype=dtype, device=self.device)
        for span, piece in pieces:
            result[span] = narrowed(recipe(piece), dtype)
        return result

    def reach(self, rows: Noise) -> tuple[Tensor, Tensor]:
        """The first and the last key that each of these queries sees."""
        case, position = self.case, rows.position
        count = self.keys.lengths[rows.sequence]
        if case.alignment == "bottom_right":
            position = position + count - self.queries.lengths[rows.sequence]
        left, right = case.get("window_left", -1), 0 if case.causal else case.get("window_right", -1)
        first = position - left if left >= 0 else torch.zeros_like(position)
        last = position + right if right >= 0 else count - 1
        return first.clamp(min=0), last.minimum(count - 1)

    @property
    def value_size(self) -> float:
        case = self.case
        if case.dtype == FP8 and not case.v_descale:
            sizes = 2.0**7, 2.0**-6
        else:
            sizes = (2.0**8, 2.0**-9) if case.dtype == "float16" else (2.0**17, 2.0**-30)
        return dict(zip(("large", "tiny"), sizes, strict=True)).get(case["values"], 1.0)

    @property
    def _gain(self) -> float:
        spread = {"peaked": 4, "huge": 4000}.get(self.case.logits)
        return _power_of_two(math.sqrt(spread / self._spread)) if spread else 1.0

    def _weight(self, size: float) -> float:
        """For the channel of q that adds logits of about this size."""
        return _power_of_two(math.sqrt(size / self.scale) * 0.7)

    def _trend(self, rows: Noise) -> Tensor:
        position = rows.position[:, None]
        if self.case.logits == "growing":  # a new maximum in every tile: steep, then slow enough to stay in range
            return position.clamp(max=256).double() * 0.5 + position.clamp(max=4096).double() * 0.0625
        if self.case.logits == "sink_key":
            return (position == 0).double() * 9
        return (position >= self.keys.lengths[rows.sequence][:, None] - 2).double() * 100

    def _scaled_needles(self, rows: Noise) -> Tensor:
        fuses = "page_size" not in self.case and rows.fuses() and needles_proven(rows.device)
        sums = self._fused_needles(rows) if fuses else self._needles(rows)
        return _times(sums, _power_of_two(_NEEDLE_LOGIT / (self.scale * self.case.head_dim)))

    def _fused_needles(self, rows: Noise) -> Tensor:
        from .needles_fused import needles  # needs Triton

        return needles(rows, self.keys, self.reach(rows), self.case.heads, self.case.kv_heads, self.case.head_dim)

    def _needles(self, rows: Noise) -> Tensor:
        """Keys are random signs. Each query is the sum of a key that it should just see, and one that it should not.

        The keys just outside a sequence belong to its neighbours in the batch, so those edges are aimed at too.
        """
        case = self.case
        first, last = (end[:, None].expand(-1, case.heads) for end in self.reach(rows))
        anywhere = first + rows.integers("needle", case.heads, 1, (last - first + 1).clamp(min=1)[..., None])[..., 0]
        tile = 16 << rows.integers("tile", case.heads, 1, 4)[..., 0]
        edge, last_edge = anywhere & -tile, last & -tile
        places = [last, first, anywhere, edge - 1, edge, last_edge, last_edge - 1]
        if "page_size" in case:
            starts = [key - key % case.page_size for key in (anywhere, last)]
            starts.append(anywhere - anywhere % self._split(rows, tile))
            places += [start - back for start in starts for back in (0, 1)]
        aim = rows.integers("aim", case.heads, 1, len(places) + 3) % len(places)
        seen = torch.stack(places, dim=-1).gather(-1, aim)[..., 0].clamp(first, last.maximum(first))
        unseen = torch.where(aim[..., 0] % 2 == 0, last + 1, first - 1)
        token = self.keys.offsets[rows.sequence][:, None] + torch.stack([seen, anywhere, unseen])
        inside = token.clamp(0, len(self.keys) - 1)
        kv_head = (torch.arange(case.heads, device=self.device) // (case.heads // case.kv_heads)).expand_as(token)
        keys = self.keys.part(inside.flatten()).signs("k", kv_head.reshape(-1, 1), case.head_dim)
        own, second, other = keys.view(*token.shape, -1).masked_fill_((token != inside)[..., None], 0.0).unbind()
        # A second seen key shares the weight, so that the gradients of q and k do not vanish.
        second *= rows.integers("second", case.heads, 1, 2) * (anywhere != seen)[..., None]
        return own + second + other

    def _split(self, rows: Noise, tile: Tensor) -> Tensor:
        """How many keys a split might hold: an even share, or that rounded up to whole tiles."""
        splits = self.case.get("num_splits") or 2 << rows.integers("splits", self.case.heads, 1, 3)[..., 0]
        unit = torch.where(rows.integers("whole tiles", self.case.heads, 1, 2)[..., 0] == 0, 1, tile)
        return (-(-self.keys.lengths[rows.sequence][:, None] // (splits * unit))).clamp(min=1) * unit

    def _cancel(self, own: str, x: Tensor) -> None:
        """Large terms in three channels that cancel exactly, unless the kernel rounds one operand after scaling it."""
        size, steps = _power_of_two(math.sqrt(12 / self.scale)), 2 if self.case.dtype == FP8 else 32
        size *= 4 if self.case.logits.endswith("strong") else 1
        if self.case.logits.startswith(own):
            a, b = ((x[..., channel : channel + 1] * steps).round() * (1 / steps) for channel in (4, 5))
            x[..., :3] = torch.cat([a, b, -(a + b)], dim=-1) * size
        elif self.case.logits == "probe_control":
            x[..., :3] = 0
        else:
            x[..., :3] = x[..., 6:7].sign() * size


@cache
def needles_proven(device: torch.device) -> bool:
    """Whether the fused kernel compiles here and aims at the same keys. If not, it warns."""

    def proof() -> None:
        shape = {"seqlen_q": (9, 0, 40), "seqlen_k": (3, 2, 200), "heads": 4, "kv_heads": 2, "head_dim": 72}
        mask = {"causal": True, "window_left": 150, "alignment": "bottom_right"}
        batch = Batch(Case(shape | mask | {"dtype": "float16", "scale": 1.0, "logits": "needle", "seed": 1}), device)
        if not batch._fused_needles(batch.queries).equal(batch._needles(batch.queries)):
            raise ArithmeticError("their queries differ from the plain ones.")

    return fused.proves("needles", device, proof)


def inputs(case: Case, device: torch.device | str, dlse: bool = True) -> dict[str, Tensor]:
    batch = Batch(case, device)
    queries, keys = batch.queries, batch.keys
    rows = {
        "q": batch.packed(batch.q, queries, case.heads, case.head_dim),
        "k": batch.packed(batch.k, keys, case.kv_heads, case.head_dim),
        "v": batch.packed(batch.v, keys, case.kv_heads, case.head_dim_v),
    }
    tensors: dict[str, Tensor] = {}
    if case.dtype == FP8:
        for name, descale in zip("qkv", DESCALES, strict=True):
            rows[name], factors = quantised(rows[name], queries if name == "q" else keys, descale, case)
            tensors |= {descale: factors} if case[descale] else {}
    if case["values"] == "nan":
        spoil(rows["v"])
    if case.backward:
        rows["do"] = batch.packed(batch.do, queries, case.heads, case.head_dim_v)
    if case.backward and dlse:
        first, last = batch.reach(queries)
        by_row = queries.normal("dlse", case.heads, 1)[..., 0] * (first <= last)[:, None]
        tensors["dlse"] = by_row.float().T.contiguous()
    if case.op == "attention":
        rows = {name: tensor.unflatten(0, (case.batch, -1)) for name, tensor in rows.items()}
        if "dlse" in tensors:
            tensors["dlse"] = tensors["dlse"].unflatten(1, (case.batch, -1)).transpose(0, 1).contiguous()
        if case.bias != "none":
            tensors["bias"] = _bias(batch)
    else:
        tensors |= {"cu_seqlens_q": queries.offsets.int(), "cu_seqlens_k": keys.offsets.int()}
    return rows | tensors | batch.by_head()


def independent(case: Case) -> bool:
    """Whether rounding errors on different keys are unrelated, so that they add in quadrature."""
    return bool(case.logits != "repeated" and case["values"] != "offset")


def spoil(v: Tensor) -> None:
    """NaN in the last channel of every value, so that no mask decides which rows it reaches.

    It is written as bits, because devices cast NaN differently.
    """
    bits(v)[..., -1] = -1


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)


def _power_of_two(x: float) -> float:
    """The smallest one above `x`."""
    return math.ldexp(1.0, math.frexp(x)[1])


def _bias(batch: Batch) -> Tensor:
    case = batch.case
    dtype = torch.float32 if case.bias == "float32" else None
    bias = batch.packed(batch.bias, batch.queries, case.heads, case.seqlen_k, dtype=dtype)
    bias = bias.unflatten(0, (case.batch, -1)).transpose(1, 2).contiguous()
    return bias[:1, :1].expand_as(bias) if case.bias == "shared" else bias
