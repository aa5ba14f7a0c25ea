"""The tighter tolerances that hold on the inputs of `strategies.softmax.gentle`. See docs/tolerances.md."""

import math
from collections.abc import Collection

import torch

from ..expected import U_TF32, Expected, roundoff, underflow
from ..gain import with_gain_test

_SHARE_OF_ROW = 1 / 6
_ROUNDINGS_OF_ROW = 1.5
"""A value's rounding deviates by about 1.3 roundoffs, and a row's largest sum is about 5. This is 6 deviations."""
_FP8_BIAS = 2.0**-6
_CUT = 2.0**-13


def on_gentle(
    expected: dict[str, Expected], dtype: torch.dtype, roundings: Collection[str], keys: int, sinks: bool
) -> dict[str, Expected]:
    """Logits are small and differ between rows, so no rounding moves a whole result by more than a few roundoffs.

    `dtype` is that of `out`, and `keys` the length of the longest row.
    """
    u = 2 * U_TF32 if "tf32" in roundings else roundoff(dtype)
    shared = u * (20 if sinks else 4)  # a sink is not small, and all rows round it alike
    if "fp8_weights" in roundings or "fp8_denominator" in roundings:
        shared += _FP8_BIAS
    if "fp8_sums" in roundings:  # every term of a growing sum is cut toward zero
        shared += _CUT * (keys + keys / 16 + 4)
    result = dict(expected)
    for name in {"out", "dq", "dk", "dv", "dkv"} & expected.keys():
        value, bound = expected[name].value, expected[name].bound
        if "split_lse" in roundings:  # a row's terms have one sign here, so its lse moves it in full
            u_lse = max(roundoff(torch.float16), u if "scores" in roundings else 0.0)
            bound = bound + value.abs() * (u_lse * (math.log(keys + 1) + 2))
        result[name] = Expected(value, bound)
        if dtype != torch.float32 or "tf32" in roundings:
            result[name] = with_gain_test(result[name], shared, value.new_zeros(()))
    return result


def on_every_key(expected: dict[str, Expected], dtype: torch.dtype, rounded_values: int) -> dict[str, Expected]:
    """Equal weights round alike and every partial sum is as small as one value, so errors do not grow with the row.

    They do if values are rounded after a descale. `rounded_values` is then the length of the longest row.
    """
    out = expected["out"]
    share = _SHARE_OF_ROW + _ROUNDINGS_OF_ROW * roundoff(dtype) * math.sqrt(rounded_values)
    tolerance = out.value.abs().amax(-1, keepdim=True) * share + 4 * underflow(dtype)
    return expected | {"out": Expected(out.value, out.bound.minimum(tolerance).where(out.bound.isfinite(), out.bound))}
