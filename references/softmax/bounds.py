"""How far rounding can move softmax attention and its gradients. See docs/reference/error-models.md."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..expected import U32, U_TF32, roundoff, underflow
from .formula import Block, by_group, over_rows

ROUNDINGS = {
    "partials": "partial results, dP or the added terms rounded to the input dtype",
    "gradient_sums": "gradients summed in the input dtype, over blocks or over the heads of a group",
    "approximate_tanh": "softcap by the hardware's approximate tanh",
    "scaled_q": "q * scale rounded to the input dtype",
    "scaled_k": "k * scale, a dequantised k, or each product of q and k rounded to the input dtype",
    "split_lse": "the lse of each split kept in 16 bits",
    "scores": "scores rounded to the input dtype",
    "backward_scores": "scores rounded one way in forward and another way in backward",
    "tf32": "float32 matmuls in TF32",
}

SIGMAS = 4
"""How many root sums of squares of the largest possible errors are allowed: 7 to 9 standard deviations."""

_U_TANH = 2.0**-11
_U_HALF = 2.0**-11
_SMALLEST_BLOCK = 16
_LATE_FACTOR = 1024
"""The largest scale or softcap by which a float32 sum is taken to be multiplied, once it may have been flushed."""


@dataclass(frozen=True)
class ErrorModel:
    """Follows each rounding through to the results.

    With `power` 1, errors add up in full: the worst case. With `power` 2, errors that are independent add in
    quadrature, and only those that a whole row shares add up in full.
    """

    dtype: torch.dtype
    roundings: frozenset[str]
    power: int
    head_dim: int
    seqlen_q: int
    seqlen_k: int
    group: int

    @property
    def u(self) -> float:
        """The relative error of a matmul's operand."""
        return U_TF32 if "tf32" in self.roundings else roundoff(self.dtype)

    def errors(self, block: Block) -> dict[str, Tensor]:
        """For each result, a sum that `finish` turns into its bound."""
        wide, narrow, common = self._logit_errors(block)
        p, t = block.p, underflow(self.dtype)

        # Moving every logit by the same amount changes nothing, so a key's own share of the error cancels.
        moved = self._weight_error(wide + narrow)
        moved_sink = self._weight_error(self._sink_error(block, common))
        own = p * moved
        total = own.sum(-1, keepdim=True) + block.p_sink * moved_sink
        ep = ((1 + moved) * (total - own).clamp_(min=0) + (1 - p) * moved).mul_(p).clamp_(max=1)

        each = self.u * (3 if self._allows("partials", "tf32") else 1) + summation_error(self.seqlen_k)
        # Too-small weights are all rounded the same way, to zero, so a mean in v adds up even with power 2.
        lost = t * (self._total(block.v, -2) + block.v.sum(-2, keepdim=True).abs() * (self.power - 1) / SIGMAS)
        out = self._through(ep + each * p, block.v) + lost * p.amax(-1, keepdim=True).clamp(min=self._normalised)
        lse = total.log1p() + common + 8 * U32 * (block.lse.abs() + 1) + summation_error(self.seqlen_k)
        lse += self.u * self._allows("partials", "tf32") + self.u * block.lse.abs() * self._allows("scores")
        errors = {"out": out.masked_fill(block.empty, 0), "lse": lse.masked_fill(block.empty, torch.inf)}
        if block.do is not None:
            # Backward recomputes p from the stored lse, so here no error cancels that differs between the two passes.
            again = 2 * wide + 8 * U32 * block.top.abs()
            if self._allows("backward_scores"):
                again = again + 2 * self._rounded_product(block, block.k) + 2 * self.u * block.product.abs()
            if self._allows("split_lse"):
                again = again + self._u_lse * (block.top.abs() + math.log(self.seqlen_k + 1))
            ep += p * self._weight_error(again)
            e_sink = block.p_sink * ((1 + moved_sink) * (1 + total) - 1 + 8 * U32 * (block.top.abs() + 1))
            errors |= self._gradient_errors(block, ep, e_sink, out)
        return errors

    def finish(self, name: str, value: Tensor, errors: Tensor) -> Tensor:
        if name == "lse":
            return errors * (SIGMAS if self.power == 2 else 1)
        if name == "dsinks":  # each row's part is still apart
            rows = (0, 3, 4)
            errors, value = self._raised(errors).sum(rows) ** (1 / self.power), value.sum(rows)
        if name in ("dk", "dv"):
            errors = errors ** (1 / self.power)
        # The result's own rounding; with power 2, also the part of each rounding that all its terms have in common.
        relative = roundoff(self.dtype) * (3 if self._allows("partials") else 1)
        if self.power == 2:
            relative += self.u * (3 if self._allows("partials", "tf32") else 1)
            relative += summation_error(self.seqlen_q * self.group if name in ("dk", "dv") else self.seqlen_k)
            errors = errors * SIGMAS
        if name in ("dq", "dk", "dv") and self.power == 2:
            relative += 2 * self._gradient_sums(name)
        floor = self.floor(name)
        return (errors + relative * value.abs() + floor).nan_to_num(floor, torch.inf)

    def floor(self, name: str) -> float:
        """The error that underflow may leave in any element."""
        rounded = underflow(self.dtype) * (1 + self._allows("partials") * 3 + self._gradient_sums(name) / self.u * 2)
        return rounded + underflow(torch.float32) * _LATE_FACTOR * (name in ("dq", "dk"))

    def ds_underflows(self, scale: float, softcap: float) -> float:
        """In units of `underflow`. ds may be rounded before or after the scale; as a partial, also over the cap."""
        partials = self._allows("partials", "tf32")
        return max(1, max(1, softcap * partials) / (abs(scale) or 1)) * (3 if partials else 1)

    def _logit_errors(self, block: Block) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """A logit's error from float32 arithmetic; from narrower roundings; and a further part that its row shares."""
        cap, u = block.settings.softcap, self.u
        size = by_group(abs(block.settings.scale) * block.q.abs(), block.k.abs().mT)
        # The worst case, not its root: after one large product, equal small ones are all rounded the same way.
        wide = size.mul_((4 + self.head_dim) * U32)
        narrow: Tensor | float = 0.0
        common: Tensor | float = 0.0
        if self._allows("scaled_q", "tf32"):
            # Rounding q moves every logit of a row alike, as far as the keys are alike.
            mean = block.k.mean(-2, keepdim=True)
            narrow = narrow + self._rounded_product(block, block.k - mean)
            common = common + self._rounded_product(block, mean)
        if self._allows("scaled_k", "tf32"):
            same = (block.k == block.k[..., :1, :]).all(-2, keepdim=True)
            narrow = narrow + self._rounded_product(block, block.k * ~same)
            common = common + self._rounded_product(block, block.k[..., :1, :] * same)
        if self._allows("scores"):
            narrow = narrow + (3 if cap else 2) * u * block.product.abs()
        if cap:
            reach = ((wide + narrow + common) / cap).clamp(max=50)
            slope = ((1 - block.tanh**2) * (2 * reach).exp()).clamp(max=1)
            wide, narrow, common = wide * slope + 8 * U32 * cap, (narrow + common) * slope, 0.0
            narrow = narrow + cap * block.tanh.abs() * (self._u_tanh + u * self._allows("scores"))
        added = sum(term.abs().nan_to_num(posinf=0.0) for term in block.added)
        wide += 4 * U32 * (added + block.top.abs() + 4)
        if block.added and self._allows("partials", "scores"):
            narrow = narrow + u * len(block.added) * added
        if self._allows("scores"):
            s = block.s.nan_to_num(neginf=0.0)
            narrow = narrow + u * (len(block.added) * s.abs() + (s - block.top).abs())
        if self._allows("split_lse"):  # the lse of a key's split lies between its own logit and the row's lse
            narrow = narrow + self._u_lse * block.s.nan_to_num(neginf=0.0).abs().maximum(block.top.abs())
            narrow = narrow + self._u_lse * math.log(self.seqlen_k + 1)
        return wide, narrow, common

    def _weight_error(self, logit_error: Tensor) -> Tensor:
        """Relative. An error can exceed its root sum of squares, and exp magnifies the excess."""
        if self.power == 2 and self._allows("scaled_q", "scaled_k", "backward_scores", "tf32"):
            return (logit_error * SIGMAS).clamp_(max=100).expm1_().div_(SIGMAS)
        return logit_error.clamp_(max=100).expm1_()

    def _rounded_product(self, block: Block, k: Tensor) -> Tensor:
        """The error in scale * q.k when one operand is rounded. With equal magnitudes, it is one error of scale."""
        q = block.q * (self.u * block.settings.scale)
        error = self._through(q.abs(), k.mT)
        return error if self.power == 1 else error + by_group(q, k.mT).abs()

    def _sink_error(self, block: Block, common: Tensor | float) -> Tensor:
        if block.sinks is None:
            return torch.zeros_like(block.top)
        rounded = self.u * (self._allows("partials", "scores") + self._allows("scores")) + 8 * U32
        return common + rounded * block.sinks.abs() + 8 * U32 * (block.top.abs() + 2)

    def _gradient_errors(self, block: Block, ep: Tensor, e_sink: Tensor, e_out: Tensor) -> dict[str, Tensor]:
        assert block.do is not None
        p, do, t, scale = block.p, block.do, underflow(self.dtype), abs(block.settings.scale)
        partials = self._allows("partials", "tf32")
        gap = (block.dp - block.delta).abs_()
        visible = block.s > -torch.inf

        # Kernels take delta = rowsum(do * out) from the rounded output.
        e_out = e_out + (3 if partials else 1) * self.u * block.out.abs() + t
        e_delta = self._total(do * e_out, -1) + 4 * U32 * block.delta.abs()
        e_dp = by_group(do.abs(), block.v.abs().mT).mul_((4 + math.sqrt(do.shape[-1])) * U32)
        if partials:
            e_dp += self.u * block.dp.abs() + t
        if self._allows("tf32"):
            e_dp += 2 * self.u * self._through(do.abs(), block.v.mT)
        e_delta = e_delta + self._total(p * e_dp, -1) + self.u * block.delta.abs() * partials
        e_logits = (ep + t * visible) * gap + (p + ep) * e_dp + ep * e_delta
        e_logits += block.dlogits.abs() * self.u * (2 if partials else 0)

        slope: Tensor | float = 1.0
        eds = e_logits
        if cap := block.settings.softcap:
            slope = 1 - block.tanh**2
            # tanh moves by the logit's error over the cap; ep / p bounds that, save for the part that a row shares.
            wide, narrow, _ = self._logit_errors(block)
            e_tanh = (wide + narrow) / cap + 4 * U32
            if self._allows("backward_scores"):
                e_tanh += 2 * self._rounded_product(block, block.k) / cap
            e_slope = e_tanh * (2 * block.tanh.abs() + e_tanh) + self.u * partials
            eds = e_logits * (slope + e_slope) + (block.dlogits.abs() + p * e_delta) * e_slope
        eds = eds + t * self.ds_underflows(scale, cap) * visible
        each = self.u * (4 if self._allows("partials", "tf32", "scaled_q", "scaled_k", "backward_scores") else 1)
        size, weights = block.ds.abs(), p * slope

        e_dq = eds + size * (each + summation_error(self.seqlen_k) + self._gradient_sums("dq"))
        rows = summation_error(self.seqlen_q * self.group)
        e_dk = eds + size * (each + rows + self._gradient_sums("dk")) + weights * e_delta
        e_dv = ep + t * visible + p * (self.u * (2 if partials else 1) + rows + self._gradient_sums("dv"))
        errors = {
            "dq": scale * (self._through(e_dq, block.k) + e_delta * by_group(weights, block.k).abs()),
            "dk": over_rows(self._raised(e_dk), self._raised(scale * block.q.abs())),
            "dv": over_rows(self._raised(e_dv), self._raised(do.abs())),
        }
        on_sink: Tensor | float = 0.0
        if self._allows("scores"):
            of_row = torch.minimum(p * block.delta.abs(), self.u * p * block.dp.abs()).sum(-1, keepdim=True)
            of_row /= SIGMAS if self.power == 2 else 1
            of_row += self._total(self.u * block.dlogits.abs() + t * visible, -1)
            wide, narrow, _ = self._logit_errors(block)
            on_keys, on_sink = (of_row * top for top in block.on_top(wide + narrow, self.u))
            e_logits, on_keys = e_logits + on_keys, on_keys * slope
            # Only one of these keys gets it, and a high norm bounds the largest.
            errors["dq"] += scale * by_group(on_keys**4, block.k**4) ** 0.25
            errors["dk"] += over_rows(self._raised(on_keys), self._raised(scale * block.q.abs()))
        if self.power == 2:  # an error in lse scales a whole row of p
            errors["dq"] += ep.sum(-1, keepdim=True) * block.dq.abs() / SIGMAS
        if block.sinks is not None:
            errors["dsinks"] = e_sink * block.delta.abs() + (block.p_sink + e_sink) * e_delta + on_sink
            if self._allows("partials"):  # one softmax over keys and sink stores its weight, and its gradient, too
                errors["dsinks"] += (t + 2 * self.u * block.p_sink) * block.delta.abs() + t
        if block.has_bias:
            errors["dbias"] = e_logits + p * e_delta + self.u * block.dlogits.abs()
        return errors

    def _allows(self, *roundings: str) -> bool:
        return not self.roundings.isdisjoint(roundings)

    @property
    def _normalised(self) -> float:
        """1 if weights may be rounded once normalised, when they are smaller than relative to the top one."""
        return float(self._allows("partials"))

    @property
    def _u_tanh(self) -> float:
        return _U_TANH * self._allows("approximate_tanh")

    @property
    def _u_lse(self) -> float:
        return max(_U_HALF, self.u * self._allows("scores"))

    def _gradient_sums(self, name: str) -> float:
        """The relative error of each term of a gradient whose running sum is rounded after every block."""
        if not self._allows("gradient_sums") or name not in ("dq", "dk", "dv"):
            return 0.0
        length, heads = (self.seqlen_k, 1) if name == "dq" else (self.seqlen_q, self.group)
        return float(self.u * (heads * math.ceil(length / _SMALLEST_BLOCK)) ** (1 / self.power))

    def _raised(self, x: Tensor) -> Tensor:
        return x if self.power == 1 else x * x

    def _through(self, errors: Tensor, operand: Tensor) -> Tensor:
        """The error of a matmul, given that of its left operand."""
        return by_group(self._raised(errors), self._raised(operand.abs())) ** (1 / self.power)

    def _total(self, x: Tensor, dim: int) -> Tensor:
        return self._raised(x.abs()).sum(dim, keepdim=True) ** (1 / self.power)


def summation_error(terms: int) -> float:
    """Relative, for a float32 sum. The linear part is for tensor cores, which truncate at each step."""
    return (8 + 2 * math.sqrt(terms) + terms / 8) * U32
