"""KDA a chunk of tokens at a time, forward and backward: the same numbers as the recurrence, in far fewer steps.

With G the gates summed from the start of a chunk, S the state there, and <x, y>[t, s] = sum(x_t y_s exp(G_t - G_s)):

    reads   = <q, k> for s <= t
    inverse = (I + beta <k, k> for s < t)^-1
    writes  = inverse @ (beta v) - inverse @ (beta k exp(G)) @ S
    out     = (q exp(G)) @ S + reads @ writes
    next S  = exp(G_last) S + (k exp(G_last - G)).T @ writes

Token tensors are `[runs, chunks, heads, tokens, channels]` and states `[runs, sequences, heads, K, V]`. The exact pass
has one run; a `Rounding` turns the same code into several imitations of a low-precision kernel at once.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..gpu import switch

WORTH_COMPILING = 2**21  # elements
_UNFIT: set[torch.device] = set()


def _by_triton(name: str, largest: Tensor, *arguments: Any) -> Any:
    """What this function of `scan_gpu` returns, or None where the plain form is to be used."""
    if not switch.enabled() or largest.numel() < WORTH_COMPILING or largest.device in _UNFIT:
        return None
    try:
        from . import scan_gpu

        return getattr(scan_gpu, name)(*arguments) if scan_gpu.runs_on(largest.device) else None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # no Triton, or one that cannot multiply float64 matrices on this GPU
        _UNFIT.add(largest.device)
        warnings.warn(
            f"the KDA reference is slower here, since its Triton kernels failed: {error!r:.200}", stacklevel=1
        )
        return None


class Packing:
    """Cuts sequences into chunks: all first chunks, longest sequence first, then all second chunks, and so on."""

    def __init__(self, lengths: Sequence[int], size: int, device: torch.device) -> None:
        longest = max(lengths, default=0)
        self.size = size = min(size, 1 << max(longest - 1, 1).bit_length())
        order = sorted(range(len(lengths)), key=lambda n: -lengths[n])
        counts = [sum(length > start for length in lengths) for start in range(0, longest, size)]
        starts = [0, *accumulate(counts)]
        self.chunks, self.counts = starts[-1], [-(-lengths[n] // size) for n in order]
        self.steps = [slice(start, start + count) for start, count in zip(starts, counts, strict=False)]
        rank = torch.tensor(order, dtype=torch.int64).argsort()
        sequence = torch.repeat_interleave(torch.tensor(list(lengths), dtype=torch.int64))
        position = torch.arange(len(sequence)) - torch.tensor([0, *accumulate(lengths)])[sequence]
        self.sequence = sequence.to(device, non_blocking=True)
        halves = [(starts[i - 1] + n, starts[i] + n) for i in range(1, len(counts), 2) for n in range(counts[i])]
        # The pairs of chunks that are one chunk to a kernel whose chunks are twice as long.
        self.first_halves, self.second_halves = (
            torch.tensor(halves, dtype=torch.int64).to(device, non_blocking=True).view(-1, 2).T
        )
        self._chunk = (torch.tensor(starts)[position // size] + rank[sequence]).to(device, non_blocking=True)
        self._row = (position % size).to(device, non_blocking=True)
        self.order, self.rank = rank.argsort().to(device, non_blocking=True), rank.to(device, non_blocking=True)

    def pack(self, x: Tensor) -> Tensor:
        """`[tokens, heads, channels]` to `[1, chunks, heads, size, channels]`. A token of zeros changes nothing."""
        packed = x.new_zeros(self.chunks, x.shape[1], self.size, x.shape[2])
        packed[self._chunk, :, self._row] = x
        return packed[None]

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`, for any number of runs: `[runs, tokens, heads, channels]`."""
        return x.transpose(2, 3)[:, self._chunk, self._row]

    def scan(self, state: Tensor, step: Callable[[slice, Tensor], Tensor], reverse: bool) -> tuple[Tensor, Tensor]:
        """Carries `state` through each sequence. Returns the state that each chunk receives, and the last ones."""
        state = state[:, self.order]
        received = state.new_empty(len(state), self.chunks, *state.shape[2:])
        for chunks in reversed(self.steps) if reverse else self.steps:
            live = slice(chunks.stop - chunks.start)
            received[:, chunks] = state[:, live]
            state[:, live] = step(chunks, received[:, chunks])
        return received, state[:, self.rank]


class Grid(NamedTuple):
    """The numbers of `dtype`, each run's divided by its own stretch. For float32, those of TF32, by truncation."""

    dtype: torch.dtype
    stretches: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        if (result := _by_triton("rounded", x, x, *self)) is not None:
            return result
        stretch = self.stretches.view(-1, *[1] * (x.dim() - 1))
        y = (x * stretch).float()
        if self.dtype == torch.float32:
            y.view(torch.int32).bitwise_and_(-1 << 13)
        else:
            y = y.to(self.dtype)
        return y.to(x.dtype).div_(stretch)


def _on(grid: Grid | None, x: Tensor) -> Tensor:
    return x if grid is None else grid(x)


class Scan(NamedTuple):
    """The part of a pass that goes from chunk to chunk. The backward pass's has `added`, and runs in reverse."""

    packing: Packing
    whole: Tensor
    reader: Tensor
    writer: Tensor
    writes: Tensor
    added: Tensor | None
    read: Grid | None
    written: Grid | None
    carried: Grid | None

    def run(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state as each chunk reads it, the writes once they allow for it, and each sequence's last state."""
        state = _on(self.carried, state.expand(len(self.writes), -1, -1, -1, -1))
        order, rank, size = self.packing.order, self.packing.rank, self.packing.size
        operands, grids = (self.writes, self.whole, self.reader, self.writer), (self.read, self.written, self.carried)
        tables = [step.start for step in self.packing.steps], self.packing.counts
        if results := _by_triton("scanned", self.writes, state[:, order], operands, self.added, grids, tables, size):
            return results[0], results[1], results[2][:, rank]
        writes, sign = torch.empty_like(self.writes), -1 if self.added is None else 1

        def step(at: slice, state: Tensor) -> Tensor:
            recalled = self.reader[:, at] @ _on(self.read, state)
            writes[:, at] = _on(self.written, self.writes[:, at].add(recalled, alpha=sign))
            state = self.whole[:, at] * state
            if self.added is not None:
                state += self.added[:, at]
            return _on(self.carried, state.sub_(self.writer[:, at].mT @ writes[:, at], alpha=sign))

        states, last = self.packing.scan(state, step, self.added is not None)
        return _on(self.read, states), writes, last


class Rounding:
    """The places where a kernel may round. This base class rounds nothing. Each call of a method is another place."""

    runs = 1

    def stored(self, x: Tensor) -> Tensor:
        """An operand of a low-precision matrix product."""
        return x

    def operand(self, x: Tensor) -> Tensor:
        """An operand of a product that some kernels take in the input dtype and others in TF32."""
        return x

    def inverted(self, x: Tensor) -> Tensor:
        """The matrix to be inverted, which most kernels keep in float32."""
        return x

    def inverse(self, overlaps: Tensor) -> Tensor:
        """The inverse of `I + overlaps`."""
        identity = torch.eye(overlaps.shape[-1], dtype=overlaps.dtype, device=overlaps.device)
        return torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)

    def repeated(self) -> Grid | None:
        """One place like `stored` that is passed once per chunk."""
        return None

    def carried(self) -> Grid | None:
        """The state, or its decay, on the way from one chunk to the next."""
        return None


EXACT = Rounding()


class Decays(NamedTuple):
    """Products of gates within a chunk. No exponent is positive, so none overflows however strong the gates are."""

    head: Tensor
    """From the start of the chunk to each token."""
    tail: Tensor
    """From each token to the end of the chunk."""
    whole: Tensor
    """Over the chunk, as a column."""
    levels: Tensor
    """`levels[n]`: between each token and the middle of its block of 2^(n+1). Two tokens lie in opposite halves of
    exactly one block, and the decay between them is the product of their two entries at that level."""

    @staticmethod
    def of(g: Tensor) -> "Decays":
        total = g.cumsum(-2)
        token = torch.arange(g.shape[-2], device=g.device)
        half = 1 << torch.arange(g.shape[-2].bit_length() - 1, device=g.device)[:, None]
        middle = token // (2 * half) * (2 * half) + half - 1
        levels = (total[..., None, :, :] - total[..., middle, :]) * torch.where(token > middle, 1, -1)[..., None]
        last = total[..., -1:, :]
        exponents = total, last - total, last.mT, levels.movedim(-3, 0)
        # exp(-110) is below the smallest float32. Stopping there keeps float64 off its slow subnormals.
        return Decays(*(x.clamp_min(-110.0).exp() for x in exponents))

    def _blocks(self, *tensors: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
        for n, level in enumerate(self.levels):
            yield 1 << n, [x.unflatten(-2, (-1, 2, 1 << n)) for x in (level, *tensors)]

    def pairs(self, x: Tensor, y: Tensor, rounding: Rounding = EXACT) -> Tensor:
        """<x, y> below the diagonal, and zero elsewhere."""
        size = x.shape[-2]
        result = x.new_zeros(rounding.runs, *x.shape[1:-1], size)
        for half, (decay, later, earlier) in self._blocks(x, y):
            left = rounding.operand(later[..., 1, :, :] * decay[..., 1, :, :])
            right = rounding.operand(earlier[..., 0, :, :] * decay[..., 0, :, :])
            _corners(result, half).copy_(_product(left, right.mT))
        return result

    def spread(self, weights: Tensor, x: Tensor, y: Tensor, rounding: Rounding = EXACT) -> tuple[Tensor, Tensor]:
        """The gradients of `sum(weights * pairs(x, y))` with respect to x and to y."""
        dx, dy = (x.new_zeros(*weights.shape[:-1], x.shape[-1]) for _ in range(2))
        for half, (decay, later, earlier, dlater, dearlier) in self._blocks(x, y, dx, dy):
            block, after, before = _corners(weights, half).contiguous(), decay[..., 1, :, :], decay[..., 0, :, :]
            dlater[..., 1, :, :].addcmul_(after, _product(block, rounding.operand(earlier[..., 0, :, :] * before)))
            dearlier[..., 0, :, :].addcmul_(before, _product(block.mT, rounding.operand(later[..., 1, :, :] * after)))
        return dx, dy


def _corners(matrix: Tensor, half: int) -> Tensor:
    """A view of the lower left quarter of each diagonal block of side `2 * half`."""
    blocks = matrix.unflatten(-1, (-1, 2, half)).unflatten(-4, (-1, 2, half))[..., 1, :, :, 0, :]
    return blocks.diagonal(0, -4, -2).movedim(-1, -3)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return a * b if a.shape[-1] == 1 else a @ b


def diagonal(matrix: Tensor) -> Tensor:
    """A view of the diagonal, as a column."""
    return matrix.diagonal(0, -2, -1)[..., None]


def sum_from(x: Tensor) -> Tensor:
    """The sum over each token and those after it in its chunk."""
    return x.flip(-2).cumsum(-2).flip(-2)


@dataclass(frozen=True)
class Problem:
    """Packed inputs, with `q` already scaled and a head of `q` and `k` for each value head."""

    packing: Packing
    decays: Decays
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    initial_state: Tensor
    do: Tensor | None
    dfinal_state: Tensor


class Pass:
    """One evaluation of a problem. `results` holds what a kernel returns; the other attributes are its workings."""

    def __init__(self, problem: Problem, rounding: Rounding = EXACT) -> None:
        self.results: dict[str, Tensor] = {}
        self._forward(problem, rounding)
        if problem.do is not None:
            self._backward(problem, problem.do, rounding)

    def _forward(self, p: Problem, rounding: Rounding) -> None:
        stored, operand, decays = rounding.stored, rounding.operand, p.decays
        reads = decays.pairs(p.q, p.k, rounding)
        diagonal(reads).copy_((operand(p.q) * operand(p.k)).sum(-1, keepdim=True))
        self.reads = stored(reads)
        self.overlaps = overlaps = rounding.inverted(p.beta * decays.pairs(p.k, p.k, rounding))
        self.inverse = stored(rounding.inverse(overlaps))
        self.q_head, self.k_tail = stored(p.q * decays.head), stored(p.k * decays.tail)
        self.erase = stored(self.inverse @ stored(p.beta * p.k * decays.head))
        targets = stored(self.inverse @ stored(p.beta * p.v))
        grids = rounding.repeated(), rounding.repeated(), rounding.carried()
        scan = Scan(p.packing, _on(rounding.carried(), decays.whole), self.erase, self.k_tail, targets, None, *grids)
        self.states, self.writes, final = scan.run(p.initial_state)
        self.results |= {"out": self.q_head @ self.states + self.reads @ self.writes, "final_state": final}

    def _backward(self, p: Problem, do: Tensor, rounding: Rounding) -> None:
        stored, operand, decays = rounding.stored, rounding.operand, p.decays
        dwrites, from_out = stored(self.reads.mT @ do), stored(self.q_head.mT @ do)
        grids = rounding.repeated(), rounding.repeated(), rounding.carried()
        whole = _on(rounding.carried(), decays.whole)
        scan = Scan(p.packing, whole, self.k_tail, self.erase, dwrites, from_out, *grids)
        self.dstates, self.dwrites, dinitial = scan.run(p.dfinal_state)
        self.dtargets = dtargets = stored(self.inverse.mT @ self.dwrites)  # the gradient of beta * v
        in_overlaps, in_recalled = (0.0, 0.0) if rounding is EXACT else self._errors_through_inverse(p, stored)
        dreads, doverlaps = operand(do @ self.writes.mT), operand(-dtargets @ self.writes.mT - in_overlaps)
        dq, dk_read = decays.spread(dreads, p.q, p.k, rounding)
        dq += decays.head * stored(do @ self.states.mT) + diagonal(dreads) * operand(p.k)
        derase, dk_overlap = decays.spread(doverlaps, p.beta * p.k, p.k, rounding)  # the gradient of beta * k
        derase -= decays.head * stored(dtargets @ self.states.mT + in_recalled)
        dk_tail = decays.tail * stored(self.writes @ self.dstates.mT)
        dk_written = dk_read + diagonal(dreads) * operand(p.q) + dk_overlap + dk_tail
        dwhole = (decays.whole * self.states * self.dstates).sum(-1)[..., None, :] + (p.k * dk_tail).sum(-2, True)
        self.results |= {
            "dq": dq,
            "dk": p.beta * derase + dk_written,
            "dv": p.beta * dtargets,
            "dg": sum_from(p.q * dq + p.k * (p.beta * derase - dk_written)) + dwhole,
            "dbeta": (dtargets * p.v).sum(-1, keepdim=True) + (derase * p.k).sum(-1, keepdim=True),
            "dinitial_state": dinitial,
        }

    def _errors_through_inverse(self, p: Problem, stored: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """A kernel may round the inverse's own gradient. With similar keys, its large terms cancel only afterwards."""
        inverse, keys = self.inverse.mT, p.beta * p.k * p.decays.head
        exact_dw, of_values = self.dwrites @ self.states.mT, self.dwrites @ (p.beta * p.v).mT
        dw, exact = stored(exact_dw), (of_values - exact_dw @ keys.mT).tril(-1)
        rounded = stored(stored((of_values - dw @ stored(keys).mT).tril(-1)) @ inverse)
        return inverse @ (rounded - exact @ inverse), inverse @ (dw - exact_dw)
