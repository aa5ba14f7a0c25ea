"""The variance of each element of attention and its gradients, if every permitted rounding erred independently.

It follows `emulation`, which shows what errors that are not independent add.
"""

import math

import torch
from torch import Tensor

from ..expected import U32, roundoff
from .emulation import FP8_CUT, Precision
from .formula import Block, by_group, over_rows

_REACH = 5.0
"""The standard deviations of a logit's error up to which the curvature of exp is allowed for."""


def variances(block: Block, precision: Precision) -> dict[str, Tensor]:
    """Of this block's part of each result. Those of the gradients leave out the roundings of the finished sums."""
    allows, r, t = precision.allows, precision.u**2 / 3, precision.t
    p, squares, v2 = block.p, block.p.square(), block.v.square()
    partials = allows("partials")
    own, alike = _logit_variances(block, precision)
    moved = _weight_variance(block, own)
    moved_sink = torch.zeros_like(block.top)
    if block.sinks is not None:
        sink = r * (allows("partials", "scores") * block.sinks**2 + allows("scores") * (block.sinks - block.top) ** 2)
        moved_sink = (block.p_sink * _curved(sink + alike + _float32(block))).clamp(max=0.5).square().nan_to_num(0.0)
    all_moved = moved.sum(-1, keepdim=True) + moved_sink

    # A weight's own rounding, which normalising does not undo.
    largest = 1.0 if partials else p.amax(-1, keepdim=True)
    rounded = r * (1 + partials + allows("tf32")) * squares + p.clamp(max=t * largest).square()
    if offset := precision.fp8_offset:
        rounded += squares * (2.0**-8 / 3) + p.clamp(max=2.0**-10 / offset * p.amax(-1, keepdim=True)).square()
    all_rounded = rounded.sum(-1, keepdim=True)
    if allows("fp8_sums"):
        keys = (p > 0).sum(-1, keepdim=True)
        rounded = rounded + squares * FP8_CUT**2 * keys / 4
    summed = (8 + 2 * math.sqrt(p.shape[-1]) + p.shape[-1] / 8) * U32
    stored = (r * (1 + partials) + summed**2) * block.out.square() + t**2 * (1 + partials)
    in_total = all_rounded * allows("partials", "fp8_denominator")
    of_rounding = by_group(rounded, v2) + in_total * block.out.square() + stored
    lse = all_moved + alike + in_total + (4 * U32 * (block.lse.abs() + 1) + summed / 2) ** 2
    results = {
        "out": _about(moved, block.v, block.out) + moved_sink * block.out.square() + of_rounding,
        "lse": lse + r * precision.rounds_lse * block.lse.square(),
    }
    if block.do is None:
        return results

    do2, gap2, scale = block.do.square(), (block.dp - block.delta).square_(), block.settings.scale
    # Backward rebuilds the weights from lse, so what it computes differently is not normalised away.
    again = _float32(block, by_group(block.q.abs(), block.k.abs().mT))
    if allows("backward_scores"):
        again = again + 2 * (own + alike)
    loose = _weight_variance(block, again, limit=torch.inf) + r * partials * squares + p.clamp(max=t).square()
    of_dp = r * (partials * block.dp.square() + allows("tf32") * 2 * by_group(do2, v2.mT)) + t**2 * partials
    of_dp = of_dp + (4 * U32) ** 2 * block.v.shape[-1] * by_group(do2, v2.mT)
    of_delta = (do2 * stored).sum(-1, keepdim=True) + ((rounded * block.dp.square()).sum(-1, keepdim=True))
    of_delta += (in_total + r * partials) * block.delta.square() + partials * (squares * of_dp).sum(-1, keepdim=True)
    by_logits = moved * gap2
    delta_by_logits = by_logits.sum(-1, keepdim=True) + moved_sink * block.delta.square()
    of_dlogits = loose * gap2 + squares * of_dp
    on_sink: Tensor | float = 0.0
    if allows("scores"):  # delta is swallowed where it is under a rounding of dp, and rounds like noise elsewhere
        step = (precision.u * block.dp).square_()
        swallowed = (p * step / (step + block.delta.square())).nan_to_num_(0.0).sum(-1, keepdim=True) * block.delta
        squared = block.dlogits.square()
        of_row = swallowed.square() / 4 + (r * squared + squared.clamp(max=t**2)).sum(-1, keepdim=True)
        on_keys, on_sink = (of_row * top for top in block.on_top(_REACH / 2 * own.sqrt(), precision.u))
        of_dlogits += on_keys
    normalising = all_moved * block.dlogits.square()

    slope2: Tensor | float = 1.0
    of_ds, ds_roundings, least = of_dlogits, 1 + partials + allows("scaled_q", "scaled_k"), min(1, abs(scale) or 1)
    if cap := block.settings.softcap:
        slope2 = (1 - block.tanh**2).square()
        of_tanh = (own + alike + again) / cap**2 + (4 * U32) ** 2
        of_slope = 4 * of_tanh * (block.tanh.square() + of_tanh) + r * partials
        of_ds = of_dlogits * slope2 + (block.dlogits.square() + of_dlogits + squares * of_delta) * of_slope
        ds_roundings, least = ds_roundings + partials, least / (max(1, cap) if partials else 1)
    of_ds = of_ds + r * ds_roundings * block.ds.square() + block.ds.abs().clamp(max=t / least * (1 + partials)).square()
    mean_key = by_group(p * (1 - block.tanh**2) if cap else p, block.k)
    dq = by_group(of_ds, block.k.square()) + of_delta * mean_key.square()
    dq += _about(by_logits * slope2, block.k, mean_key) + moved_sink * (block.delta * mean_key).square()
    if cap:
        dq += delta_by_logits * mean_key.square()
    in_dlogits = by_logits * (1 - p).square() + squares * (delta_by_logits - by_logits + of_delta) + normalising
    of_p = moved * (1 - p).square() + squares * (all_moved - moved).clamp_(min=0) + loose + r * squares
    results |= {
        "dq": scale**2 * dq + all_moved * block.dq.square(),
        "dk": scale**2 * over_rows(of_ds + in_dlogits * slope2, block.q.square()),
        "dv": over_rows(of_p + r * allows("tf32") * squares, do2),
    }
    if block.sinks is not None:
        of_sink = moved_sink + block.p_sink.square() * (all_moved + _float32(block) + 2 * r) + t**2 * partials
        results["dsinks"] = of_sink * block.delta.square() + block.p_sink.square() * (of_delta + delta_by_logits)
        results["dsinks"] += t**2 * partials + on_sink
    if block.has_bias:
        results["dbias"] = of_dlogits + in_dlogits
    return results


def _float32(block: Block, size: Tensor | float = 0.0) -> Tensor:
    """The variance that float32 leaves in a logit. `size` is the sum of the absolute values of its products."""
    products = abs(block.settings.scale) * size * (4 + block.q.shape[-1]) / 16
    return (U32 * (products + 2 * block.top.abs() + 8)) ** 2


def _logit_variances(block: Block, precision: Precision) -> tuple[Tensor, Tensor]:
    """Of each logit's own error, and of a further one that its row shares."""
    allows, r, scale, cap = precision.allows, precision.u**2 / 3, block.settings.scale, block.settings.softcap
    size = by_group(block.q.abs(), block.k.abs().mT)
    own, alike = _float32(block, size), torch.zeros_like(block.top)
    if allows("fp8_sums"):
        own += (FP8_CUT * scale * size).square()
    q2 = r * scale**2 * block.q.square()
    if allows("scaled_q"):  # rounding q moves the logits of a row alike, as far as its keys are alike
        mean = by_group(block.p, block.k) / block.p.sum(-1, keepdim=True).clamp(min=1e-300)
        alike = (q2 * mean.square()).sum(-1, keepdim=True)
        own += (by_group(q2, block.k.square().mT) - 2 * by_group(q2 * mean, block.k.mT) + alike).clamp_(min=0)
    if allows("scaled_k"):
        own += by_group(q2, block.k.square().mT)
    if allows("scores"):
        own += r * (3 if cap else 2) * block.product.square()
    if cap:
        own += alike
        slope = ((1 - block.tanh**2) * (2 * _REACH * own.sqrt() / cap).clamp(max=50).exp()).clamp(max=1)
        of_tanh = 2 * r * allows("scores") + roundoff(torch.float16) ** 2 / 3 * allows("approximate_tanh")
        own, alike = own * slope.square() + cap**2 * (of_tanh * block.tanh.square() + 16 * U32**2), 0 * alike
    s = block.s.nan_to_num(neginf=0.0)
    for term in block.added:
        own += (r * len(block.added) * allows("partials", "scores") + 4 * U32**2) * term.nan_to_num(neginf=0.0).square()
    if allows("scores"):
        own += r * (bool(block.added) * s.square() + (s - block.top).square())
    if allows("split_lse"):
        own += roundoff(precision.lse_dtype) ** 2 / 3 * block.top.abs().maximum(block.lse.nan_to_num(neginf=0.0)) ** 2
    return own, alike


def _curved(variance: Tensor) -> Tensor:
    """The relative standard deviation of exp, given the variance of its argument, stretched to cover its long tail."""
    return (variance.sqrt() * _REACH).clamp_(max=600).expm1_().div_(_REACH)


def _weight_variance(block: Block, logit_variance: Tensor, limit: float = 0.5) -> Tensor:
    """Before normalising. A key may overtake the top one through an error in either's logit."""
    top = (block.p * logit_variance).sum(-1, keepdim=True)
    overtaking = (_REACH * top.sqrt()).clamp(max=50).exp().sub(1).mul(1 - block.p).add(1) if limit < torch.inf else 1
    return (block.p * _curved(logit_variance) * overtaking).clamp_(max=limit).square_()


def _about(weights: Tensor, x: Tensor, centre: Tensor) -> Tensor:
    """For each row, the weighted sum of (x - centre)^2 over the keys."""
    total = weights.sum(-1, keepdim=True)
    return (by_group(weights, x.square()) - 2 * centre * by_group(weights, x) + centre.square() * total).clamp_(min=0)
