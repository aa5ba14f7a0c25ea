"""Lays out a problem for the fused KDA kernels, and launches them."""

from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import fused_kda_errors as errors
from . import fused_kda_pass as passes
from .kda_bounds import CHUNK, LOWEST_GATE, Imitation, Tokens
from .kda_chunks import Grid
from .kda_errors import DROPPED, Dither
from .kda_triton import KINDS

ALIGNMENT = 2 * CHUNK


class Tile(NamedTuple):
    columns: int
    warps: int
    stages: int
    inner: int = 16


TILES = {
    "pairs": Tile(16, 1, 2),
    "inverses": Tile(16, 1, 1),
    "operands": Tile(32, 4, 1),
    "scan": Tile(32, 4, 3),
    "exact scan": Tile(16, 4, 3),
    "outputs": Tile(64, 4, 2),
    "key_energies": Tile(32, 4, 1),
    "write_energies": Tile(32, 4, 2),
    "steps": Tile(32, 4, 2),
    "carry": Tile(32, 4, 3),
    "state_reads": Tile(32, 4, 2),
    "out_energies": Tile(64, 4, 2),
    "pool": Tile(16, 4, 1),
}
RUNS_AT_ONCE = 2


class Results(NamedTuple):
    out: Tensor
    """Padded: see `Batch.unpacked`."""
    state: Tensor


class Batch:
    """Some heads of a problem. `tensors` holds the kernels' arguments by name."""

    def __init__(self, tokens: Tokens, width: int) -> None:
        self.tokens, self.width, self.device = tokens, width, tokens.v.device
        lengths, self.heads = tokens.lengths, tokens.v.shape[1]
        *starts, self.rows = accumulate((-(-n // ALIGNMENT) * ALIGNMENT for n in lengths), initial=0)
        spans = [(start, start + n) for start, n in zip(starts, lengths, strict=True)]
        counts = [min(max(n - at, 0), CHUNK) for n in lengths for at in range(0, n + -n % ALIGNMENT, CHUNK)]
        self._rows = None if self.rows == sum(lengths) else self._sent(torch.cat([torch.arange(*x) for x in spans]))
        self._gates = self._packed(tokens.g.clamp_min(LOWEST_GATE), width)
        state = tokens.initial_state
        self.tensors: dict[str, Any] = {
            "q": self._packed(tokens.scale * tokens.q, width),
            "k": self._packed(tokens.k, width),
            "v": self._packed(tokens.v, width),
            "beta": self._packed(tokens.beta, 1),
            "sums": self._sums(CHUNK),
            "initial": F.pad(state, (0, width - state.shape[3], 0, width - state.shape[2])).contiguous(),
            "spans": self._sent(torch.tensor(spans)),
            "counts": self._sent(torch.tensor(counts, dtype=torch.int32)),
            "lines": self.rows * self.heads,
            "heads": self.heads,
            "sequences": len(lengths),
            "depth": tokens.k.shape[2],
            "width": tokens.v.shape[2],
            "WIDTH": width,
        }

    def exact(self) -> Results:
        return Results(*(x[0] for x in self._results(self._exact_pass())))

    def imitated(self, dtype: torch.dtype, imitation: Imitation) -> Results:
        """With a first axis for the runs."""
        own = {} if imitation.size == CHUNK else {"sums": self._sums(imitation.size)}
        own |= {"read_energies": None, "states": None} | _rounding(dtype, imitation, self.device)
        return self._results(self._pass(own))

    def with_energies(self, tiny: float, tiny_decay: float) -> tuple[Results, Results]:
        """The exact results, and their energies."""
        exact = self._exact_pass()
        values = Results(*(x[0] for x in self._results(exact)))
        given = exact | {"floors": self._sent(torch.tensor([tiny**2, tiny_decay**2], dtype=torch.float64))}
        given |= {name: self._per_token() for name in ("erase_energy", "solver", "write_energy", "overlapped")}
        given |= {name: self._per_chunk() for name in ("transition", "added", "carried")}
        given |= {"out_energy": self._per_token(), "final": torch.empty_like(given["initial"])}
        chunks = self.rows // CHUNK * self.heads
        self._launch(errors.key_energies, given, chunks)
        self._launch(errors.write_energies, given, chunks)
        self._launch(errors.steps, given, chunks * self.width // CHUNK)
        self._launch(errors.carry, given, given["sequences"] * self.heads)
        self._launch(errors.state_reads, given, chunks)
        self._launch(errors.out_energies, given, chunks)
        return values, Results(given["out_energy"], self._results(given).state + values.state.square())

    def typical(self, found: Tensor, value: Tensor, energy: Tensor, independent: bool, by_column: bool) -> Tensor:
        given = self.tensors | {"found": found, "value": value, "energy": energy, "typical": self._per_token()}
        given |= {"runs": len(found), "independent": int(independent), "by_column": int(by_column)}
        self._launch(errors.pool, given, self.rows // CHUNK * self.heads, blocks=1)
        return given["typical"]

    def gate_sums(self) -> Tensor:
        """`[chunks, heads, channels]`."""
        return self.tensors["sums"][CHUNK - 1 :: CHUNK]

    def unpacked(self, out: Tensor) -> Tensor:
        out = out[..., : self.tensors["width"]]
        return out if self._rows is None else out.index_select(0, self._rows)

    def by_token(self, by_sequence: Tensor) -> Tensor:
        lengths = self.tokens.lengths
        return by_sequence.repeat_interleave(self._sent(torch.tensor(list(lengths))), 0, output_size=sum(lengths))

    def _results(self, given: dict[str, Any]) -> Results:
        return Results(given["out"], given["final"][..., : given["depth"], : given["width"]])

    def _exact_pass(self) -> dict[str, Any]:
        own = {"read_energies": self._new(self.rows, self.heads, CHUNK), "states": self._per_chunk()}
        return self._pass(own | _rounding(None, Imitation(CHUNK, False, False, 1), self.device))

    def _pass(self, own: dict[str, Any]) -> dict[str, Any]:
        given = self.tensors | own
        runs, size, tiles = given["runs"], given["size"], self.rows // CHUNK * self.heads
        given |= {name: self._new(runs, self.rows, self.heads, size) for name in ("reads", "overlaps", "inverse")}
        given |= {name: self._per_token(runs) for name in ("q_head", "k_tail", "erase", "writes", "out")}
        given |= {"targets": given["writes"], "final": self._new(runs, *given["initial"].shape)}
        together = min(runs, RUNS_AT_ONCE)
        given |= {"RUNS": together, "groups": runs // together, "tasks": 4 + size // 16, "TOKENS": min(size, CHUNK)}
        self._launch(passes.pairs, given, 2 * tiles, blocks=given["groups"] * given["tasks"])
        self._launch(passes.inverses, given, self.rows // size * self.heads, runs, blocks=1)
        self._launch(passes.operands, given, tiles * runs)
        self._launch(passes.scan, given, given["sequences"] * self.heads, runs)
        self._launch(passes.outputs, given, tiles, runs)
        return given

    def _launch(self, kernel: Any, given: dict[str, Any], count: int, runs: int = 1, blocks: int = 0) -> None:
        """Unless `blocks` says otherwise, each of `count` things has a program for each block of columns."""
        name = kernel.fn.__name__
        tile = TILES.get(f"exact {name}", TILES[name]) if given.get("STORED") == 0 else TILES[name]
        given = given | {"COLUMNS": tile.columns, "SLICE": tile.inner}
        grid = count * (blocks or self.width // tile.columns), runs
        with torch.cuda.device_of(self.tokens.v):
            kernel[grid](*(given[each] for each in kernel.arg_names), num_warps=tile.warps, num_stages=tile.stages)

    def _sums(self, size: int) -> Tensor:
        return self._gates.unflatten(0, (-1, size)).cumsum(1).flatten(0, 1)

    def _packed(self, x: Tensor, width: int) -> Tensor:
        x = x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2]))
        if self._rows is None:
            return x.contiguous()
        return x.new_zeros(self.rows, *x.shape[1:]).index_copy_(0, self._rows, x)

    def _sent(self, x: Tensor) -> Tensor:
        return x.to(self.device, non_blocking=True)

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float64, device=self.device)

    def _per_token(self, *runs: int) -> Tensor:
        return self._new(*runs, self.rows, self.heads, self.width)

    def _per_chunk(self) -> Tensor:
        return self._new(self.rows // CHUNK, self.heads, self.width, self.width)


@lru_cache(64)
def _rounding(dtype: torch.dtype | None, imitation: Imitation, device: torch.device) -> dict[str, Any]:
    """The kernels' arguments that say how to round. The places are drawn in the order in which `Pass` comes to them."""
    size, carry, merge, runs = imitation
    stretches = torch.ones(runs, passes.PLACES.value, dtype=torch.float64, device="cpu")
    given = {
        "size": size,
        "runs": runs,
        "carries": int(carry),
        "merges": 0,
        "negligible": 0.0,
        "STORED": 0,
        "OPERAND": 0,
    }

    def draw(grid: Grid, place: Any, offset: int = 0) -> int:
        stretches[:, place.value + offset] = grid.stretches
        return KINDS[grid.dtype]

    if dtype is not None:
        dither, sides = Dither(dtype, carry, merge, runs, stretches), range(2 * (size.bit_length() - 1))
        for place, offset in (*((passes.QK, n) for n in sides), (passes.DIAGONAL, 0), (passes.DIAGONAL, 1)):
            given["OPERAND"] = draw(dither.operands(), place, offset)
        given["STORED"] = draw(dither.repeated(), passes.READS)
        for offset in sides:
            draw(dither.operands(), passes.KK, offset)
        draw(dither.repeated(), passes.OVERLAPS)
        if cut := dither.merging(size):
            draw(cut, passes.MERGED)
        for offset in range(passes.WHOLE.value + 1 - passes.INVERSE.value):
            draw(dither.repeated(), passes.INVERSE, offset)
        given |= {"merges": int(cut is not None), "negligible": DROPPED}
    return given | {"grids": torch.stack([stretches, 1 / stretches], -1).to(device)}
