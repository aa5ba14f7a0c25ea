"""KDA from raw inputs: its activations, their gradients, and the errors that they add. docs/tolerances.md has more."""

from collections.abc import Collection, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..expected import U32, Expected, underflow
from .bounds import CHUNK, Estimate, InputError, Model, Tokens
from .gpu.entry import estimates
from .kda import ROUNDINGS as CORE_ROUNDINGS
from .kda import Call, check_roundings, check_shape

EPSILON = 1e-6

ROUNDINGS = CORE_ROUNDINGS | {
    "activations": "scale, and q, k, g and beta after their activations, are rounded to the input dtype",
    "tanh": "sigmoids come from a tanh, and are off by up to 2^-16",
    "coarse_tanh": "sigmoids come from a tanh, and are off by up to 2^-12",
}
SIGMOID_ERRORS = {"tanh": 2.0**-16, "coarse_tanh": 2.0**-12}
_STRETCHES = (1.0, 0.8409, 0.6484)  # of the grid that each sample is rounded on


def unit(x: Tensor) -> Tensor:
    return x * _inverse_norm(x)


def gate(g: Tensor, A_log: Tensor, dt_bias: Tensor, lower_bound: float | None) -> Tensor:
    """The log decay."""
    rate, x = A_log.exp().view(-1, *[1] * (dt_bias.ndim - 1)), g + dt_bias
    return -rate * x.logaddexp(x.new_zeros(())) if lower_bound is None else lower_bound * (rate * x).sigmoid()


@torch.no_grad()
def kda_fused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    *,
    lower_bound: float | None = None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    do: Tensor | None = None,
    dfinal_state: Tensor | None = None,
    roundings: Collection[str] = (),
    independent: bool = False,
) -> dict[str, Expected]:
    """`kda` of `unit(q)`, `unit(k)`, `v`, `gate(g, ...)` and `sigmoid(beta)`; given `do`, also `dA_log` and `ddt_bias`.

    `A_log` is `[Hv]` and `dt_bias` is `[Hv, K]`; or, with one gate for each head, `[Hv]`. `beta_scale` multiplies the
    sigmoid. Gradients are those of the raw inputs.
    """
    check_roundings(roundings, ROUNDINGS)
    one_gate = g.ndim == 3
    check_shape("g", g, *v.shape[:3], *(() if one_gate else k.shape[-1:]))
    check_shape("A_log", A_log, v.shape[2])
    check_shape("dt_bias", dt_bias, *g.shape[2:])
    if lower_bound is not None and not lower_bound < 0:
        raise ValueError(f"lower_bound must be negative, or None for the softplus gate, not {lower_bound}")
    model = Model(v.dtype, set(roundings) - set(SIGMOID_ERRORS), independent, one_gate)

    def some_heads(raw: Tokens, heads: slice) -> dict[str, Estimate]:
        rate, bias = A_log[heads].double(), dt_bias[heads].double()
        if one_gate:
            raw, bias = raw._replace(g=raw.g[..., None]), bias[:, None]
        return _Activated(raw, rate, bias, lower_bound, beta_scale, model, roundings).results()

    call = Call(q, k, v, g, beta, scale, initial_state, cu_seqlens, do, dfinal_state)
    return call.results(model, some_heads, A_log=A_log, dt_bias=dt_bias)


def _inverse_norm(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


class _Activated:
    def __init__(
        self,
        raw: Tokens,
        A_log: Tensor,
        dt_bias: Tensor,
        lower_bound: float | None,
        beta_scale: float,
        model: Model,
        roundings: Collection[str],
    ) -> None:
        self.raw, self.dt_bias, self.lower_bound, self.model = raw, dt_bias, lower_bound, model
        self.rate, self.narrow = A_log.exp()[:, None], "activations" in roundings
        self.sigmoid_error = max((SIGMOID_ERRORS.get(name, 0.0) for name in roundings), default=0.0)
        self.beta_scale, self.gates = beta_scale, gate(raw.g, A_log, dt_bias, lower_bound)
        g, beta = self.gates.expand_as(raw.k).contiguous(), beta_scale * raw.beta.sigmoid()
        self.tokens = raw._replace(q=unit(raw.q), k=unit(raw.k), g=g, beta=beta)

    def results(self) -> dict[str, Estimate]:
        raw, tokens, bound = self.raw, self.tokens, self.lower_bound
        # log(1 + exp(x)) has an absolute error, and exp(x) a relative one that grows with x.
        per_step = 4 * self.rate[:, 0] if bound is None else 0.0
        per_term = 32 + 2 * F.pad(-raw.beta[..., 0], (0, 0, 0, 1)).amax(0).clamp_max(100.0)
        doubt = InputError(per_step, per_term, self._rounded(), self._shifted())
        if raw.do is None:
            return estimates(tokens, self.model, doubt)
        x = raw.g + self.dt_bias
        # The gate's derivatives: `slope` by g and by dt_bias, and `by_rate` by A_log.
        if bound is None:
            slope = self._sigmoid(x, slope=False).times(-self.rate)
            by_rate = Estimate(self.gates, U32 * (4 * self.rate - 16 * self.gates), self._rounding(self.gates))
        else:
            slope = self._sigmoid(self.rate * x, slope=True).times(bound * self.rate)
            by_rate = slope.times(x)
        if self.gates.shape == tokens.g.shape:
            results = estimates(tokens, self.model, doubt, weights=by_rate.value)
            total = results.pop("dg_sum")
        else:  # one gate for each head, whose gradient is the sum over the channels
            results = estimates(tokens, self.model, doubt, weights=torch.ones_like(tokens.g))
            results["dg"] = results.pop("dg_sum")
            total = results["dg"].times(by_rate.value)
        dg = _product(self._stored(results["dg"]), slope)
        # `total` has the errors that come with the gate's gradient. These are the ones that are made after it.
        none = torch.zeros_like(x)
        _, margin, variance = _product(self._stored(Estimate(results["dg"].value, none, none)), by_rate)
        total = Estimate(total.value, total.margin + margin.sum(-1, True), total.variance + variance.sum(-1, True))
        dbeta = _product(self._stored(results["dbeta"]), self._sigmoid(raw.beta, slope=True).times(self.beta_scale))
        if self.narrow:  # a 16-bit sigmoid's backward multiplies by 1 - s and then by s, and rounds in between
            dbeta = dbeta._replace(margin=dbeta.margin + self._underflow)
        return results | {
            "dq": self._through_norm(results["dq"], raw.q, tokens.q),
            "dk": self._through_norm(results["dk"], raw.k, tokens.k),
            "dg": dg,
            "dbeta": dbeta,
            "dA_log": self._over_tokens(total),
            "ddt_bias": self._over_tokens(self._stored(dg)),
        }

    def _rounded(self) -> Iterator[Tokens]:
        if not self.narrow:
            return
        for stretch in _STRETCHES[: 3 - self.model.independent]:
            tensors = {name: getattr(self.tokens, name) for name in ("q", "k", "g", "beta")}
            tensors["scale"] = torch.tensor(self.tokens.scale, dtype=torch.float64)
            rounded = {name: (x * stretch).to(self.model.dtype).double() / stretch for name, x in tensors.items()}
            yield self.tokens._replace(scale=float(rounded.pop("scale")), **rounded)

    def _shifted(self) -> Iterator[Tokens]:
        """Every gate errs the same way, which is the worst case. So does every beta, and then every other one.

        The betas err both ways, since in one sample their errors may cancel those of the gates.
        """
        if not self.sigmoid_error:
            return
        g, beta, bound = self.tokens.g, self.tokens.beta, self.lower_bound
        g = g if bound is None else g + bound * self._tanh_error(g / bound)
        shift = self.beta_scale * self._tanh_error(beta / self.beta_scale)
        yield self.tokens._replace(g=g, beta=beta + shift)
        yield self.tokens._replace(g=g, beta=beta - shift)
        shift[::2] *= -1
        yield self.tokens._replace(g=g, beta=beta + shift)

    def _tanh_error(self, sigmoid: Tensor) -> Tensor:
        """Far out, a tanh is exactly 1."""
        return (2.0**10 * sigmoid * (1 - sigmoid)).clamp_max(self.sigmoid_error)

    def _sigmoid(self, x: Tensor, slope: bool) -> Estimate:
        """Or its derivative, which a kernel takes as `s (1 - s)`, and which so keeps the absolute error of `s`."""
        s = x.sigmoid()
        value = s * (-x).sigmoid() if slope else s
        margin = U32 * (8 * s + 8 * x.abs() * value) + self._tanh_error(s) + self._underflow
        return Estimate(value, margin, self._rounding(s) + self._rounding(value))

    @property
    def _underflow(self) -> float:
        return underflow(self.model.dtype if self.model.rounds else torch.float32)

    def _rounding(self, x: Tensor) -> Tensor:
        """The variance from rounding `x` once."""
        return (self.model.u * self.model.rounds / 2 * x).square()

    def _stored(self, x: Estimate) -> Estimate:
        """A gradient on its way from one kernel to the next."""
        return Estimate(x.value, x.margin + self._underflow, x.variance + self._rounding(x.value))

    def _through_norm(self, gradient: Estimate, x: Tensor, y: Tensor) -> Estimate:
        """The part along `y` cancels, and its errors do not."""
        value, margin, variance = self._stored(gradient)
        along, size = (value * y).sum(-1, keepdim=True), y.abs()
        margin = margin + 16 * U32 * value.abs()
        margin += size * (size * margin + self._underflow * value.abs()).sum(-1, True) + self._underflow * along.abs()
        # A row's errors may all point along one key, so those of its part along `y` add up in full.
        variance = variance + y.square() * (size * variance.sqrt()).sum(-1, keepdim=True).square()
        result = Estimate(value - y * along, margin, variance + 2 * self._rounding(y * along)).times(_inverse_norm(x))
        return result._replace(margin=result.margin + 2 * self._underflow)  # the two parts may be rounded apart

    def _over_tokens(self, x: Estimate) -> Estimate:
        """`dg` is a running sum, so the tokens of a chunk share its errors."""
        alike = min(CHUNK, max(self.raw.lengths))
        margin = x.margin + (16 + len(x.value) ** 0.5) * U32 * x.value.abs()
        return Estimate(x.value.sum(0, keepdim=True), margin.sum(0, True), alike * x.variance.sum(0, keepdim=True))


def _product(a: Estimate, b: Estimate) -> Estimate:
    margin = a.margin * (b.value.abs() + b.margin) + a.value.abs() * b.margin
    variance = a.variance * ((b.value.abs() + b.margin).square() + b.variance) + a.value.square() * b.variance
    return Estimate(a.value * b.value, margin, variance)
