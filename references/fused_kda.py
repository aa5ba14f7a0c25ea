"""`kda_bounds.estimates` for a forward pass, by fused kernels. docs/oracle-kda.md describes them."""

import warnings
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from . import fused, kda_chunks
from .kda_bounds import CERTAIN, CHUNK, Doubt, Estimate, Model, Tokens, float32_error, mean_square, pooled
from .kda_bounds import estimates as plain_estimates

DEVICES = {"cuda"}
"""Adding "cpu" runs the kernels in Triton's interpreter, which only a test of them should want."""
TOLERANCE = 1e-6
"""How far values and bounds may be from the plain ones, as a share of the bound."""

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDTHS = (64, 128, 256)


def estimates(
    tokens: Tokens, model: Model, doubt: Doubt = CERTAIN, weights: Tensor | None = None
) -> dict[str, Estimate]:
    """From the kernels where they apply, and else from the plain reference."""
    device, width = tokens.v.device, next((n for n in _WIDTHS if n >= max(tokens.k.shape[2], tokens.v.shape[2])), 0)
    wanted = fused.enabled() and device.type in DEVICES and tokens.v.numel() >= kda_chunks.WORTH_COMPILING
    # Shorter sequences get shorter chunks from the plain reference.
    fit = width and tokens.do is None and model.dtype in _DTYPES and max(tokens.lengths) > CHUNK // 2
    roundings = ("chunks",) * model.rounds + ("state",) * model.rounds_state
    if wanted and fit and proven(width, model.dtype, roundings, model.independent, device):
        doubt = doubt._replace(rounded=list(doubt.rounded), shifted=list(doubt.shifted))  # the plain one may need them
        with suppress(torch.OutOfMemoryError):  # padding makes narrow heads larger here
            if results := computed(tokens, model, doubt, width):
                return results
    return plain_estimates(tokens, model, doubt, weights)


def computed(tokens: Tokens, model: Model, doubt: Doubt, width: int) -> dict[str, Estimate] | None:
    """By the kernels for heads of up to `width`, proven or not. None if anything is not finite."""
    from .fused_kda_launch import Batch  # needs Triton

    batch, independent = Batch(tokens, width), model.independent
    values, energy = batch.with_energies(*model.tiny)
    variances = [model.least_variance * x for x in energy]

    def typical(out: Tensor, state: Tensor, by_column: bool = True) -> tuple[Tensor, Tensor]:
        return (
            batch.typical(out, values.out, energy.out, independent, by_column),
            pooled("final_state", mean_square(state - values.state, independent), energy.state, None, by_column),
        )

    for imitation in model.imitations(max(tokens.lengths)):
        variances = list(map(torch.maximum, variances, typical(*batch.imitated(model.dtype, imitation))))
    for samples, relative_errors in ((doubt.rounded, True), (doubt.shifted, False)):
        if runs := [Batch(sample, width).exact() for sample in samples]:
            out, state = map(torch.stack, zip(*runs, strict=True))
            variances = list(map(torch.add, variances, typical(out, state, relative_errors or state.shape[-1] == 1)))
    relative = float32_error(tokens, batch.gate_sums(), doubt)[..., None]
    margin = batch.unpacked(energy.out).sqrt().mul_(batch.by_token(relative))
    results = {
        "out": Estimate(batch.unpacked(values.out), margin, batch.unpacked(variances[0])),
        "final_state": Estimate(values.state, relative[..., None] * energy.state.sqrt(), variances[1]),
    }
    return results if torch.stack([each.variance.sum() for each in results.values()]).isfinite().all() else None


@cache
def proven(width: int, dtype: torch.dtype, roundings: tuple[str, ...], independent: bool, device: torch.device) -> bool:
    """Whether the kernels compile here and agree with the plain reference on a small case. If not, it warns."""
    try:
        _prove(width, Model(dtype, roundings, independent), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[-300:]
        warnings.warn(
            f"The fused KDA kernels for heads of up to {width} are not used on {device}. {reason}", stacklevel=1
        )
        return False
    return True


def _prove(width: int, model: Model, device: torch.device) -> None:
    from .kda_triton import runs_on

    if not runs_on(device):
        raise RuntimeError("TRITON_INTERPRET must be set for a CPU, and only then.")
    tokens = example((150, 0, 20), 2, width - 8, width - 16, device)
    compare(tokens, model, Doubt(rounded=[tokens._replace(beta=1.001 * tokens.beta)]), width)


def example(lengths: tuple[int, ...], heads: int, depth: int, width: int, device: torch.device) -> Tokens:
    """Correlated keys, and gates of many sizes."""
    noise = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=noise, dtype=torch.float64, device="cpu").to(device)

    q, k, g, v, beta = (random(sum(lengths), heads, n) for n in (depth, depth, depth, width, 1))
    state, g = random(len(lengths), heads, depth, width) - 0.5, -g * 2.0 ** (2 - 12 * random(heads, depth))
    return Tokens(lengths, 0.3, q - 0.5, (k - 0.3) * 2 / depth**0.5, v - 0.5, g, beta, state, None, state)


def compare(tokens: Tokens, model: Model, doubt: Doubt, width: int) -> None:
    """Raises unless the kernels' values, margins and typical errors are the plain ones."""
    found = computed(tokens, model, doubt, width)
    if found is None:
        raise ArithmeticError("their results are not finite.")
    with fused.using(False):
        expected = plain_estimates(tokens, model, doubt)
    for name, plain in expected.items():
        own = found[name]
        changes = own.value - plain.value, own.margin - plain.margin, own.variance.sqrt() - plain.variance.sqrt()
        if not (torch.stack(changes).abs() <= TOLERANCE * plain.margin).all():
            raise ArithmeticError(f"their `{name}` differs from the plain reference's.")
