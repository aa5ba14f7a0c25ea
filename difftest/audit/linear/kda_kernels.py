"""A recurrent and a chunked KDA kernel in plain PyTorch, from which the audit's sound and faulty ones are made.

They share no code with the reference. A `Style` says how a kernel rounds. A tap replaces one named intermediate value,
which is how a fault is planted.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Kernel = Callable[..., tuple[Tensor, Tensor | None]]
Tap = Callable[[Tensor, "Site"], Tensor]

_TILE = 16
_LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class Style:
    chunk: int | None = 64
    """Tokens in a chunk, a multiple of 16. None goes token by token."""
    tensor_cores: bool = False
    """Round the operands of matrix products: to the input dtype, or to TF32 if that is float32."""
    tiles: Literal["tf32", "half"] = "tf32"
    """On tensor cores, the precision of the products within a chunk."""
    half_state: bool = False
    """Keep the state and its decay in the input dtype."""
    half_decays: bool = False
    """Round each decay factor to the input dtype before it is used."""
    half_heads: bool = False
    """Round `q * scale`, and each value head's share of dq and dk, to the input dtype."""
    through_inverse: bool = False
    """Round the gradient of a chunk's inverse, and take that of the overlaps from it."""
    autograd: bool = False
    """Differentiate the forward pass, roundings included, in place of the written-out backward pass."""
    taps: Mapping[str, Tap] = field(default_factory=dict)


@dataclass(frozen=True)
class Site:
    """What a kernel knows as it works on one sequence."""

    style: Style
    dtype: torch.dtype
    scale: float
    lengths: list[int]
    varlen: bool
    group: int
    depth: int
    width: int
    has_state: bool
    sequence: int = 0
    chunk: int = 0

    @property
    def length(self) -> int:
        return self.lengths[self.sequence]

    def tap(self, name: str, x: Tensor, chunk: int = 0) -> Tensor:
        return self.style.taps[name](x, replace(self, chunk=chunk)) if name in self.style.taps else x

    def stored(self, x: Tensor) -> Tensor:
        if not self.style.tensor_cores:
            return x
        return _truncated(x) if self.dtype == torch.float32 else x.to(self.dtype).float()

    def operand(self, x: Tensor) -> Tensor:
        return _truncated(x) if self.style.tensor_cores and self.style.tiles == "tf32" else self.stored(x)

    def carried(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).float() if self.style.half_state else x


def _truncated(x: Tensor) -> Tensor:
    """`x` as TF32, with the gradient of the identity."""
    kept = (x.detach().view(torch.int32) & (-1 << 13)).view(torch.float32)
    return x + (kept - x.detach()) if x.requires_grad else kept


def kernel(style: Style) -> Kernel:
    def kda(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
    ) -> tuple[Tensor, Tensor | None]:
        (batch, tokens, heads, width), depth = v.shape, k.shape[3]
        varlen, group = cu_seqlens is not None, heads // k.shape[2]
        lengths = [tokens] * batch if cu_seqlens is None else [b - a for a, b in pairwise(cu_seqlens.tolist())]
        call = Site(style, v.dtype, scale, lengths, varlen, group, depth, width, initial_state is not None)
        if style.half_heads:
            q, k = (x.repeat_interleave(group, 2) for x in (q * scale, k))
            call = replace(call, scale=1.0)
        else:
            q, k = (x.float().repeat_interleave(group, 2) for x in (q, k))
        pieces = [x.float().flatten(0, 1).transpose(0, 1).split(lengths, 1) for x in (q, k, v, g, beta[..., None])]
        states = g.new_zeros(len(lengths), heads, depth, width) if initial_state is None else initial_state
        run: Callable[..., tuple[Tensor, ...]] = _recurrent if style.chunk is None else _chunked
        outs, finals = [], []
        for n, (state, *rows) in enumerate(zip(call.tap("initial_states", states), *pieces, strict=True)):
            site = replace(call, sequence=n)
            rows = [site.tap(name, x) for name, x in zip(("q", "k", "v", "g", "beta"), rows, strict=True)]
            # With no tokens there is nothing to do, but every input still gets a gradient.
            out, final = run(site, *rows, state) if site.length else (rows[2] + sum(x.sum() for x in rows), state)
            outs.append(site.tap("out", out))
            finals.append(site.tap("final_state", final))
        out = torch.cat(outs, 1).transpose(0, 1).reshape(v.shape).to(v.dtype).contiguous()
        return out, torch.stack(finals) if output_final_state else None

    return kda


def _recurrent(
    site: Site, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, ...]:
    """Takes `[heads, tokens, channels]`."""
    outs = []
    rows = site.scale * q, k, v, (g * _LOG2_E).exp2(), beta
    for query, key, value, decay, rate in zip(*(x.split(1, 1) for x in rows), strict=True):
        state = decay.mT * state
        state = torch.baddbmm(state, key.mT, rate * (value - key.bmm(state)))
        outs.append(query.bmm(state))
    return torch.cat(outs, 1), state


def _chunked(site: Site, *inputs: Tensor) -> tuple[Tensor, ...]:
    assert site.style.chunk is not None
    *rows, state = inputs
    size = min(site.style.chunk, -(-site.length // _TILE) * _TILE)
    rows = [F.pad(x, (0, 0, 0, -site.length % size)).unflatten(1, (-1, size)).transpose(0, 1) for x in rows]
    if site.style.autograd:
        out, final = _Chunks(site, *rows).forward(state)
    else:
        out, final = _WrittenBackward.apply(site, state, *rows)
    return out.transpose(0, 1).flatten(1, 2)[:, : site.length], final


class _WrittenBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, site: Site, state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.chunks = _Chunks(site, *(x.detach() for x in rows))
        return ctx.chunks.forward(state.detach())

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.chunks.backward(*incoming)


class _Chunks:
    """One sequence as `[chunks, heads, tokens, channels]`. Within a chunk, pairs of tokens are taken in tiles of 16:
    a diagonal tile pair by pair in float32, and the tiles to its left as a matrix product."""

    def __init__(self, site: Site, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
        self.site, self.q, self.k, self.v, self.beta = site, q, k, v, beta
        total = site.tap("gate_sums", site.tap("padded_g", g).cumsum(2) * _LOG2_E)
        self.head, self.tail = total.exp2(), site.tap("tail", (total[:, :, -1:] - total).exp2())
        self.whole = self.head[:, :, -1:].mT
        tiles, token = self._tiled(total), torch.arange(g.shape[2], device=g.device)
        anchors = tiles[..., :1, :]
        left = token[:, None] < token[::_TILE, None, None]
        below = token[:_TILE, None, None] >= token[:_TILE, None]
        self.after = (tiles - anchors).exp2()
        self.before = (anchors - total[:, :, None]).masked_fill(~left, -torch.inf).exp2()
        self.within = (tiles[..., None, :] - tiles[..., None, :, :]).masked_fill(~below, -torch.inf).exp2()
        self.within = site.tap("tile_decays", self.within)
        if site.style.half_decays:
            factors = self.head, self.tail, self.after, self.before, self.within
            self.head, self.tail, self.after, self.before, self.within = (x.to(site.dtype).float() for x in factors)

    @staticmethod
    def _tiled(x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, _TILE))

    @staticmethod
    def _diagonal_tiles(matrix: Tensor) -> Tensor:
        return matrix.unflatten(3, (-1, _TILE)).unflatten(2, (-1, _TILE)).diagonal(0, 2, 4).movedim(-1, 2)

    def _pairs(self, x: Tensor) -> Tensor:
        """`sum(x_t k_s decay(s, t))` for `s <= t`."""
        operand, x = self.site.operand, self._tiled(x)
        matrix = (operand(x * self.after) @ operand(self.k[:, :, None] * self.before).mT).flatten(2, 3).clone()
        near = (self.within * self._tiled(self.k)[..., None, :, :]) @ x[..., None]
        self._diagonal_tiles(matrix).add_(near[..., 0])
        return matrix

    def _dpairs(self, dmatrix: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        operand, x = self.site.operand, self._tiled(x)
        far, near = operand(self._tiled(dmatrix)), self._diagonal_tiles(dmatrix)[..., None] * self.within
        dx = self.after * (far @ operand(self.k[:, :, None] * self.before))
        dx += (near * self._tiled(self.k)[..., None, :, :]).sum(-2)
        dk = (self.before * (far.mT @ operand(x * self.after))).sum(2)
        return dx.flatten(2, 3), dk + (near * x[..., None, :]).sum(-3).flatten(2, 3)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        site, stored, q, k, beta = self.site, self.site.stored, self.q, self.k, self.beta
        self.reads = stored(site.tap("reads", site.scale * self._pairs(q)))
        overlaps = site.tap("overlaps", beta * self._pairs(k).tril(-1))
        identity = torch.eye(q.shape[2], device=q.device)
        inverse = torch.linalg.solve_triangular(overlaps + identity, identity, upper=False)
        self.inverse = stored(site.tap("inverse", inverse))
        self.q_head, self.k_tail = stored(q * self.head), stored(k * self.tail)
        self.erase = stored(site.tap("erase", self.inverse @ stored(beta * k * self.head)))
        targets = stored(self.inverse @ stored(beta * self.v))
        states, writes, state = [], [], site.carried(state)
        for n, (target, erase, whole, keys) in enumerate(
            zip(targets, self.erase, self.whole, self.k_tail, strict=True)
        ):
            states.append(stored(state))
            writes.append(stored(site.tap("writes", target - erase @ states[-1], n)))
            state = site.tap("whole", site.carried(whole), n) * state + keys.mT @ writes[-1]
            state = site.carried(site.tap("state", state, n))
        self.states, self.writes = torch.stack(states), torch.stack(writes)
        return site.tap("recalled", site.scale * (self.q_head @ self.states)) + self.reads @ self.writes, state

    def backward(self, do: Tensor, dstate: Tensor) -> tuple[Tensor, ...]:
        site, stored, q, k, beta = self.site, self.site.stored, self.q, self.k, self.beta
        do, dstate = stored(do), site.tap("dfinal_state", dstate)
        dwrites, dstates = self.reads.mT @ do, torch.empty_like(self.states)
        for n in reversed(range(len(do))):
            dstates[n] = stored(dstate)
            dwrites[n] = stored(dwrites[n] + self.k_tail[n] @ dstates[n])
            dstate = site.tap("backward_whole", self.whole[n], n) * dstate - self.erase[n].mT @ dwrites[n]
            dstate = site.carried(dstate + site.scale * self.q_head[n].mT @ do[n])
        dtargets = self.inverse.mT @ dwrites
        dq, dk_read = self._dpairs(site.tap("dreads", site.scale * (do @ self.writes.mT).tril()), q)
        dq += site.tap("dq_recalled", site.scale * self.head * (do @ self.states.mT))
        doverlaps, recalled = stored(dtargets) @ self.writes.mT, stored(dtargets) @ self.states.mT
        if site.style.through_inverse:
            dw = stored(dwrites @ self.states.mT)
            dinverse = stored((beta.mT * (dwrites @ self.v.mT - dw @ stored(k * self.head).mT)).tril(-1))
            doverlaps, recalled = self.inverse.mT @ stored(dinverse @ self.inverse.mT), self.inverse.mT @ dw
        derase, dk_overlap = self._dpairs(-doverlaps.tril(-1), beta * k)
        derase -= self.head * recalled
        dk_tail = self.tail * (self.writes @ dstates.mT)
        dk = dk_read + site.tap("dk_overlap", dk_overlap) + dk_tail
        dwhole = site.tap("dwhole", (self.whole * self.states * dstates).sum(-1)[:, :, None])
        dtotal = site.tap("dgate_sums", q * dq + k * (beta * derase - dk))
        dg = dtotal.flip(2).cumsum(2).flip(2) + dwhole + (k * dk_tail).sum(2, keepdim=True)
        dbeta = (dtargets * self.v).sum(-1, keepdim=True) + site.tap("dbeta_terms", derase * k).sum(-1, keepdim=True)
        gradients = dstate, dq, dk + beta * derase, beta * dtargets, dg, dbeta
        names = "dinitial_state", "dq", "dk", "dv", "dg", "dbeta"
        return tuple(site.tap(name, x) for name, x in zip(names, gradients, strict=True))
