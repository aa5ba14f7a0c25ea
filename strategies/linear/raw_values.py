"""The raw inputs of the fused operators, made so that their activations give what each recipe's name says.

With every recipe plain, q, k, g and beta are normal noise and `A_log` and `dt_bias` are uniform in [0, 1).
"""

import torch
from torch import Tensor

from ..case import Case
from ..noise import Noise

_SHUT = -40.0  # its sigmoid and its softplus vanish beside 1, in float64 too
_LEVELS = (_SHUT, -9.0, -7.0, -5.0, -3.0, -1.0, 1.0, 24.0)


def parameters(case: Case, channels: int) -> dict[str, Tensor]:
    """On the CPU, for gates of this many channels."""
    noise = Noise(case.seed, [1])
    rate, bias = (
        noise.uniform("A_log", case.v_heads, 1)[0, :, 0],
        noise.uniform("dt_bias", case.v_heads, channels)[0],
    )
    match case.gate_params:
        case "zero":
            rate, bias = 0.0 * rate, 0.0 * bias
        case "model":  # as layers are initialised: rates of 1 to 16, and steps of 0.001 to 0.1
            rate, bias = 2.75 * rate, 4.625 * bias - 6.875
        case "wide":
            rate, bias = 5.0 * rate - 3.0, 8.0 * bias - 4.0
        case "low":  # the lowest of those rates, at which a gate of -5 gives softplus an input past the range of `exp`
            rate, bias = 0.0625 * rate - 3.0, 8.0 * bias - 4.0
    return {"A_log": rate.float(), "dt_bias": bias.float()}


def lengths(case: Case, noise: Noise, name: str) -> Tensor | float:
    """The factor for each row of q or k. A small row's squares add up to about the norm's epsilon."""
    large = 2.0**9 if case.dtype == "float16" else 2.0**20
    if case.norms == "mixed":
        table = torch.tensor((0.0, 2.0**-20, 2.0**-15, 2.0**-12, 2.0**-6, 1.0, 16.0, large), dtype=torch.float64)
        return table.to(noise.device, non_blocking=True)[noise.integers(f"{name} length", case.heads, 1, len(table))]
    return {"small": 2.0**-12, "large": large}.get(case.norms, 1.0)


def gates(case: Case, noise: Noise, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    shape, log_rate = (case.v_heads, dt_bias.shape[1]), A_log.double()[:, None]
    slowness = _coarse((-log_rate).exp())
    # Where the softplus gate reaches `gate_min`.
    reach = -case.gate_min * slowness * (1 - 2.0**-10)
    highest = _coarse(reach + (-(-reach).expm1()).log()) - 2.0**-16 - dt_bias
    highest -= highest.abs() * 2.0**-7  # so that rounding to 16 bits cannot pass it
    log_rate, slowness, highest, bias = (
        x.to(noise.device, non_blocking=True) for x in (log_rate, slowness, highest, dt_bias)
    )
    g = noise.normal("g", *shape)
    if case.gates != "normal":
        # A level well below 0 gives a gate of about -exp(level), times the size of any lower bound.
        if case.gates == "mixed":
            levels = torch.tensor(_LEVELS, dtype=torch.float64).to(noise.device, non_blocking=True)
            level = g + levels[noise.integers("rate", *shape, len(levels), 1)]
        elif case.gates == "strong":
            level = g + (5.0 if case.lower_bound else max(6.0, -case.gate_min))
        else:
            level = g + (_SHUT if case.gates == "none" else -7.0 if case.lower_bound else -6.0)
        if case.gates == "resets":
            level = level.masked_fill(noise.integers("reset", case.v_heads, 1, 48) == 0, max(24.0, -case.gate_min))
        g = (
            level * slowness if case.lower_bound else torch.where(level > 2, level * slowness, level - log_rate)
        ) - bias
    return g if case.lower_bound else g.minimum(highest)


def _coarse(x: Tensor) -> Tensor:
    """Without the last bits, in which one library's exponentials and logarithms differ from another's."""
    return (x * 2.0**16).round() * 2.0**-16


def betas(case: Case, noise: Noise) -> Tensor:
    x = noise.normal("beta", case.v_heads, 1)[..., 0]
    if case.betas == "binary":
        return x + 12.0 * noise.signs("beta sign", case.v_heads, 1)[..., 0]
    for_probes = {"small": -8.0, "tiny": -12.0 if case.dtype == "float16" else -20.0, "zero": _SHUT}
    return x + {"normal": 0.0, "high": 3.0, "low": -4.5, "one": 12.0, **for_probes}[case.betas]
