"""The KDA kernels that `difftest audit` must pass, and those that it must reject."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .kda_kernels import Kernel, Site, Style, Tap, kernel

FLOAT32 = Style()
HALF = Style(tensor_cores=True)


def described(function: Kernel, doc: str) -> Kernel:
    function.__doc__ = doc
    return function


CORRECT: dict[str, Kernel] = {
    "recurrent": described(kernel(Style(chunk=None)), "Token by token, in float32."),
    "chunked": described(kernel(FLOAT32), "Chunks of 64, in float32."),
    "tensor_cores": described(kernel(HALF), "Chunks of 64 with rounded operands and a written-out backward pass."),
    "tensor_cores_autograd": described(
        kernel(replace(HALF, chunk=32, tiles="half", autograd=True)),
        "Chunks of 32 with every operand in the input dtype, and autograd through the casts.",
    ),
    "through_inverse": described(
        kernel(replace(HALF, through_inverse=True)), "Rounds the gradient of each chunk's inverse, as FLA does."
    ),
    "rounded_heads": described(
        kernel(replace(HALF, chunk=128, tiles="half", half_heads=True)),
        "Chunks of 128; rounds q * scale, and each head's dq and dk before a group is summed.",
    ),
    "half_state": described(
        kernel(replace(HALF, chunk=16, half_state=True)), "Chunks of 16, with the state kept in the input dtype."
    ),
}


def planted(doc: str, style: Style, when: Callable[[Site], object] = lambda s: True, **taps: Tap) -> Kernel:
    """A kernel of this style in which each tap acts wherever `when` holds."""

    def conditional(tap: Tap) -> Tap:
        return lambda x, site: tap(x, site) if when(site) else x

    return described(kernel(replace(style, taps={name: conditional(tap) for name, tap in taps.items()})), doc)


def _wrapped(doc: str, **changes: Callable[[dict], object]) -> Kernel:
    """The tensor-core kernel, with some arguments replaced by a function of them all."""
    inner = kernel(HALF)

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
        arguments = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "scale": scale, "initial_state": initial_state}
        arguments |= {"cu_seqlens": cu_seqlens, "output_final_state": output_final_state}
        return inner(**arguments | {name: change(arguments) for name, change in changes.items()})

    return described(kda, doc)


def _scaled(factor: float, *index: object) -> Tap:
    """Multiplies `x[index]`, or all of `x`."""

    def tap(x: Tensor, site: Site) -> Tensor:
        factors = torch.ones_like(x)
        factors[index] = factor  # type: ignore[index]
        return x * factors

    return tap


def _last_token_dropped(x: Tensor, site: Site) -> Tensor:
    return _scaled(0.0, -1, _ALL, (site.length - 1) % x.shape[2])(x, site)


def _padding_repeats_last(g: Tensor, site: Site) -> Tensor:
    g, used = g.clone(), (site.length - 1) % g.shape[2] + 1
    g[-1, :, used:] = g[-1, :, used - 1 : used]
    return g


def half_neumann(inverse: Tensor, site: Site) -> Tensor:
    """(I + L)^-1 = (I - L)(I + L^2)(I + L^4)(I + L^8), whose terms are far larger than their sum if keys are alike."""
    identity = torch.eye(inverse.shape[-1], device=inverse.device)
    power = (identity - torch.linalg.solve_triangular(inverse, identity, upper=False)).half().float()
    result = identity + power
    for _ in range(3):
        power = (power @ power).half().float()
        result = (result + (result @ power).half().float()).half().float()
    return result


def _factored(decays: Tensor, site: Site) -> Tensor:
    from_start = decays[..., :1, :]
    return torch.where(decays > 0, from_start * from_start.transpose(-2, -3).reciprocal(), 0.0)


def _read_as_dense(x: Tensor) -> Tensor:
    """What a kernel sees if it takes heads to lie side by side. Only the values are wrong, not the gradient's path."""
    strides = (x.stride(0), x.stride(1), min(x.shape[3], x.stride(2)), 1)
    return x + (x.detach().as_strided(x.shape, strides) - x.detach())


def _read_past_rows(g: Tensor) -> Tensor:
    """Adds zero times whatever follows each row in memory, as an unmasked load does."""
    end = int(g.storage_offset()) + sum((size - 1) * stride for size, stride in zip(g.shape, g.stride(), strict=True))
    if g.shape[3] % 32 == 0 or not g.numel() or (end + 2) * g.element_size() > g.untyped_storage().nbytes():
        return g
    return g + 0.0 * g.detach().as_strided(g.shape, g.stride(), int(g.storage_offset()) + 1)[..., -1:].exp()


def _clobbered(state: Tensor | None) -> Tensor | None:
    if state is None:
        return None
    copy = state.clone()
    state.data.mul_(0.5)
    return copy


def _remembering() -> Callable[[dict], Tensor | None]:
    """Keeps the last call's `cu_seqlens` for as long as the numbers of sequences and tokens stay the same."""
    last: dict[tuple, Tensor] = {}

    def offsets(arguments: dict) -> Tensor | None:
        if (given := arguments["cu_seqlens"]) is None:
            return None
        key = len(given), arguments["q"].shape[1], given.device
        if key not in last:
            last.clear()
            last[key] = given.clone()
        return last[key]

    return offsets


def _cycled(x: Tensor, heads: int) -> Tensor:
    return x.repeat(1, 1, heads // x.shape[2], 1)


_ALL = slice(None)
_zero = _scaled(0.0)

_FORWARD = {
    "last_write_dropped": planted(
        "The last token never reaches the final state when it is alone in a chunk after the first.",
        HALF,
        lambda s: s.length > 64 and s.length % 64 == 1,
        tail=_last_token_dropped,
    ),
    "padding_decays": planted(
        "The padding of a partial last chunk repeats the last gate, so the final state decays too much.",
        FLOAT32,
        padded_g=_padding_repeats_last,
    ),
    "last_channels_dropped": planted(
        "The last 8 key channels are not read from the state when K is above 32 and not a multiple of 16.",
        HALF,
        lambda s: s.depth > 32 and s.depth % 16,
        erase=_scaled(0.0, ..., slice(-8, None)),
    ),
    "long_sequence": planted(
        "The state's decay is skipped in the chunk that starts at token 512.",
        HALF,
        lambda s: s.chunk == 8,
        whole=lambda x, s: torch.ones_like(x),
    ),
    "state_decays_more": planted("The state decays 2% too much in each chunk.", HALF, whole=_scaled(0.98)),
    "one_write_short": planted(
        "The write of token 63 is 10% short.",
        HALF,
        lambda s: s.chunk == 0 and s.length >= 64,
        writes=_scaled(0.9, _ALL, -1),
    ),
    "one_decay_skipped": planted(
        "Token 128 does not decay the state.", HALF, lambda s: s.length > 128, g=_scaled(0.0, _ALL, 128)
    ),
    "half_neumann_inverse": planted(
        "The triangular inverse is a float16 Neumann product, which fails on alike keys, slow decay and high beta.",
        replace(HALF, chunk=16, half_state=True),
        inverse=half_neumann,
    ),
    "factored_decay": planted(
        "exp(a - b) is taken as exp(a) / exp(b) in a tile, which overflows under gates below about -6.",
        HALF,
        tile_decays=_factored,
    ),
    "gates_clamped": planted("Gates below -5 are raised to -5.", FLOAT32, g=lambda x, s: x.clamp_min(-5.0)),
    "slow_gates_lost": planted(
        "Gates above -0.002 are taken as 0.", HALF, g=lambda x, s: x + (torch.where(x > -0.002, -x, 0.0)).detach()
    ),
    "half_gate_sums": planted(
        "The running sum of gates is kept in the input dtype.", HALF, gate_sums=lambda x, s: x.to(s.dtype).float()
    ),
    "state_through_float16": planted(
        "The state passes through float16 in every dtype, so very large and very small values are lost.",
        HALF,
        state=lambda x, s: x.half().float(),
    ),
    "far_overlaps_dropped": planted(
        "A write does not correct for keys more than 48 tokens earlier in its chunk.",
        HALF,
        overlaps=lambda x, s: x.triu(-48),
    ),
    "empty_loses_state": planted(
        "An empty sequence returns zeros, not its initial state.", HALF, lambda s: s.length == 0, final_state=_zero
    ),
    "state_after_empty": planted(
        "Initial states are indexed as if empty sequences were not there.",
        HALF,
        initial_states=lambda x, s: x[[sum(map(bool, s.lengths[:n])) if m else n for n, m in enumerate(s.lengths)]],
    ),
    "state_transposed": planted(
        "The initial state is read as [V, K] when K equals V.",
        HALF,
        lambda s: s.depth == s.width,
        initial_states=lambda x, s: x.mT,
    ),
    "recall_unscaled": planted(
        "What a query reads from the state takes the default scale, whatever scale is given.",
        HALF,
        recalled=lambda x, s: x * (s.depth**-0.5 / s.scale),
    ),
    "scale_slightly_off": _wrapped("The scale is 2% too large.", scale=lambda a: a["scale"] * 1.02),
    "wide_values": planted(
        "Value channels past K are left at zero in the final state of a ragged batch.",
        HALF,
        lambda s: s.varlen,
        final_state=lambda x, s: _scaled(0.0, ..., slice(s.depth, None))(x, s),
    ),
    "heads_cycled": _wrapped(
        "Value head h reads key head h % H, which differs when there are several groups of several heads.",
        q=lambda a: _cycled(a["q"], a["v"].shape[2]),
        k=lambda a: _cycled(a["k"], a["v"].shape[2]),
    ),
    "head_stride_ignored": _wrapped("The head stride of v is taken to be V.", v=lambda a: _read_as_dense(a["v"])),
    "reads_past_gates": _wrapped(
        "Memory past each row of g reaches the result when K is not a multiple of 32.",
        g=lambda a: _read_past_rows(a["g"]),
    ),
    "initial_state_overwritten": _wrapped(
        "The caller's initial state is used as scratch space.", initial_state=lambda a: _clobbered(a["initial_state"])
    ),
    "stale_offsets": _wrapped(
        "The last call's cu_seqlens is reused when the numbers of sequences and tokens match.",
        cu_seqlens=_remembering(),
    ),
}

_BACKWARD = {
    "dfinal_state_ignored": planted(
        "The gradient through the final state is dropped when the length is a multiple of 64.",
        HALF,
        lambda s: s.length % 64 == 0,
        dfinal_state=_zero,
    ),
    "dg_misses_state": planted("dg leaves out the decay of the state that enters a chunk.", HALF, dwhole=_zero),
    "dg_misses_last_token": planted(
        "dg's reverse sum skips the last token of a partial chunk, after the first sequence of a ragged batch.",
        HALF,
        lambda s: s.varlen and s.sequence > 0 and s.length % 64,
        dgate_sums=_last_token_dropped,
    ),
    "dg_slightly_off": planted("dg is 3% too small.", HALF, dg=_scaled(0.97)),
    "dbeta_first_tile": planted(
        "dbeta sums only the first 64 key channels.", HALF, dbeta_terms=lambda x, s: x[..., :64]
    ),
    "dk_misses_overlaps": planted(
        "dk leaves out how the last key of a tile of 16 changes later writes.",
        HALF,
        dk_overlap=_scaled(0.0, _ALL, _ALL, slice(15, None, 16)),
    ),
    "dk_odd_group": planted(
        "The last value head adds nothing to dk when groups have an odd size above 1.",
        HALF,
        lambda s: s.group > 1 and s.group % 2,
        dk=_scaled(0.0, _ALL, -1),
    ),
    "dq_misses_initial_state": planted(
        "dq leaves out the initial state in the first chunk of a sequence that has several.",
        FLOAT32,
        lambda s: s.length > 64,
        dq_recalled=_scaled(0.0, 0),
    ),
    "backward_default_scale": planted(
        "Within a chunk, the backward pass takes the default scale, whatever scale is given.",
        HALF,
        dreads=lambda x, s: x * (s.depth**-0.5 / s.scale),
    ),
    "dstate_decays_more": planted(
        "The state's gradient decays 3% too much in each chunk.", HALF, backward_whole=_scaled(0.97)
    ),
    "dbeta_lost_at_zero": planted(
        "A token whose beta is exactly 0 is skipped, and gets no dbeta.", HALF, beta=lambda x, s: x * (x != 0)
    ),
}

OF_SIZE = {
    "width_128_long": planted(
        "A path for K = V = 128 and at least 1,024 tokens carries only half of the state between chunks.",
        HALF,
        lambda s: s.depth == s.width == 128 and s.length >= 1024,
        whole=_scaled(0.5),
    ),
    "state_lost_past_4096": planted(
        "The table of chunks has 64 entries, and the state is lost after them.",
        HALF,
        lambda s: s.chunk == 63,
        state=_zero,
    ),
}

BUGGY: dict[str, Kernel] = _FORWARD | _BACKWARD | OF_SIZE
