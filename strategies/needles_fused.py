# mypy: allow-untyped-defs, allow-incomplete-defs
"""The queries of the recipe `needle`, where there are no pages, in one launch. `Batch._needles` defines them."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..references.fused_variant import Variant
from .noise import Noise, salt
from .noise_fused import channel_bits, row_bits

_ROWS, _CHANNELS = tl.constexpr(16), tl.constexpr(64)
_NEEDLE, _TILE, _AIM, _SECOND, _KEYS = (tl.constexpr(salt(name)) for name in ("needle", "tile", "aim", "second", "k"))


@triton.jit
def _integer(stream, position, head, name: tl.constexpr, below):
    bits = channel_bits(row_bits(stream, position + name, head), tl.zeros_like(head))
    return (bits & (2**62 - 1)).to(tl.int64) % below


@triton.jit
def _signs(streams, positions, count, token, head, channels):
    """Of a key; or zeros, if the batch has no such key."""
    exists = (token >= 0) & (token < count)
    row = row_bits(tl.load(streams + token, exists, 0), tl.load(positions + token, exists, 0) + _KEYS, head)
    return tl.where(exists, (channel_bits(row, channels) & 2).to(tl.int32) - 1, 0)


@triton.jit(do_not_specialize=range(14))
def _aim(
    target,
    streams,
    positions,
    sequences,
    firsts,
    lasts,
    key_streams,
    key_positions,
    key_offsets,
    rows: tl.int64,
    keys: tl.int64,
    heads: tl.int64,
    group: tl.int64,
    width: tl.int64,
):
    row = tl.minimum(tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None], rows - 1)
    token, head = row // heads, row % heads
    stream, position = tl.load(streams + token), tl.load(positions + token)
    first, last = tl.load(firsts + token), tl.load(lasts + token)
    anywhere = first + _integer(stream, position, head, _NEEDLE, tl.maximum(last - first + 1, 1))
    tile = 16 << _integer(stream, position, head, _TILE, 4)
    aim = _integer(stream, position, head, _AIM, 10) % 7
    edge = (tl.where(aim < 5, anywhere, last) & -tile) - ((aim == 3) | (aim == 6)).to(tl.int64)
    seen = tl.where(aim == 0, last, tl.where(aim == 1, first, tl.where(aim == 2, anywhere, edge)))
    seen = tl.maximum(tl.minimum(seen, last), first)
    unseen = tl.where(aim % 2 == 0, last + 1, first - 1)
    shares = (_integer(stream, position, head, _SECOND, 2) == 1) & (anywhere != seen)

    start, kv_head = tl.load(key_offsets + tl.load(sequences + token)), head // group
    channels = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    total = _signs(key_streams, key_positions, keys, start + seen, kv_head, channels)
    total += _signs(key_streams, key_positions, keys, tl.where(shares, start + anywhere, -1), kv_head, channels)
    total += _signs(key_streams, key_positions, keys, start + unseen, kv_head, channels)
    tl.store(target + row * width + channels, total.to(tl.float64), channels < width)


_AIM_NEEDLES = Variant(_aim)


def needles(rows: Noise, keys: Noise, reach: tuple[Tensor, Tensor], heads: int, kv_heads: int, width: int) -> Tensor:
    target = torch.empty(len(rows), heads, width, dtype=torch.float64, device=rows.device)
    tables = (rows.streams, rows.position, rows.sequence, *reach, keys.streams, keys.position, keys.offsets)
    if count := len(rows) * heads:
        grid = math.ceil(count / _ROWS.value), math.ceil(width / _CHANNELS.value)
        _AIM_NEEDLES.launch(rows.device, grid, target, *tables, count, len(keys), heads, heads // kv_heads, width)
    return target
