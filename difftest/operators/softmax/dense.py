"""The numerics of `attention` and `attention_varlen`."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...references import Expected, attention, attention_varlen
from ...references.expected import output_dtype
from ...references.softmax.bounds import ROUNDINGS
from ...references.softmax.bounds_fp8 import FP8_ROUNDINGS
from ...references.softmax.gentle import on_every_key, on_gentle
from ...references.softmax.plain import plain_attention, plain_varlen
from ...strategies.case import Case
from ...strategies.common import DESCALES, FP8, lengths_of, scale_of
from ...strategies.softmax import masks, values
from ...strategies.softmax.distributions import window_of
from ...strategies.softmax.unused_tokens import allotted, broadcasts_poison
from ..conventions import Conventions
from ..numerics import Arguments, Probe, RunProbe
from ..query_key import QueryKey
from .misread import Misreadings, misread_masks
from .tolerance import MeasuredSoftmax

_HARMLESS = frozenset({"partials", "gradient_sums", "approximate_tanh"})
"""These loosen a bound by a small factor whatever the logits are, so they need no probe."""
_FP8_WEIGHTS = frozenset({"fp8_weights", "fp8_denominator"})
_PLAIN_VALUES = {"shift": 0, "values": "normal"}
_FEW_KEYS = 32
"""In a row no longer than this, one key shows on the gentle inputs too."""
_STRONG_PROBES: dict[str, dict[str, object]] = {
    "scaled_q": {"logits": "probe_q_strong"},
    "scaled_k": {"logits": "probe_k_strong"},
    "split_lse": {"shift": 768},
}
"""A rounding to float16 or TF32 can hide in the error of a bfloat16 result, unless the terms are 16 times as large."""


def _jumped(probe: Probe, control: Probe) -> set[str]:
    return {name for name in ("out", "dv", "dkv") if probe.errors.get(name, 0) > 3 * control.errors.get(name, math.inf)}


def _reaches(case: Case) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each pair of lengths: how many sequences have it, and where the keys of each query start and stop."""
    shapes = Counter(zip(lengths_of(case, "seqlen_q"), lengths_of(case, "seqlen_k"), strict=True))
    left, right = window_of(case)
    for (queries, keys), count in shapes.items():
        position = torch.arange(queries) + (keys - queries if case.alignment == "bottom_right" else 0)
        first = (position - left).clamp(min=0) if left >= 0 else 0 * position
        stop = (position + right + 1).clamp(max=keys) if right >= 0 else torch.full_like(position, keys)
        if chunk := case.get("attention_chunk"):
            first, stop = first.maximum(position // chunk * chunk), stop.minimum((position // chunk + 1) * chunk)
        yield count, first, stop


def _pairs_in_blocks(case: Case) -> int:
    """Of a query and a key that it sees, in all heads."""
    [(_, first, stop)], size = _reaches(case), case.block_size
    kept = masks.block_mask(case, torch.device("cpu")).sum((0, 1))[torch.arange(case.seqlen_q) // size]
    starts = torch.arange(kept.shape[1]) * size
    return int((kept * (stop[:, None].minimum(starts + size) - first[:, None].maximum(starts)).clamp(min=0)).sum())


def _lse_unit(declared: Conventions) -> float:
    return 1 / math.log(2) if declared.lse_base == 2 else 1.0


def misread_scale(case: Case, scale: float) -> Misreadings:
    if case.scale != "default":
        yield "`scale` ignored, and head_dim ** -0.5 used", {"scale": case.head_dim**-0.5}
    yield "no scale applied", {"scale": 1.0}
    yield "the scale applied twice", {"scale": scale * scale}
    yield "exp2 in place of exp", {"scale": scale * math.log(2)}


def keys_seen(case: Case) -> int:
    """By any query, in all sequences."""
    return sum(count * max(0, int(stop[-1] - first[0])) for count, first, stop in _reaches(case) if len(first))


class Attention(QueryKey, MeasuredSoftmax):
    plain: Callable[..., Any] = staticmethod(plain_attention)
    hints = ("max_seqlen_q", "max_seqlen_k", "num_splits")
    roundings = ROUNDINGS | FP8_ROUNDINGS
    probe_overrides = MappingProxyType(
        {"softcap": 0.0, "sinks": False, "alibi": False, "layout_bias": "contiguous", "bias": "none"}
        | {"window_left": -1, "window_right": -1, "attention_chunk": 0, "block_mask": "none", "query_mask": "none"}
    )
    capture_class = f"{__package__}.capture:DenseCapture"
    recipes = ("logits", "shift", "values")
    _packed: ClassVar[bool] = False
    _exact: Callable[..., dict[str, Expected]] = staticmethod(attention)

    def values(self, case: Case, device: torch.device | str, declared: Conventions | None) -> dict[str, Tensor]:
        return values.inputs(case, device, declared is None or "lse" in declared.grads)

    def options(self, case: Case) -> Arguments:
        options = self._longest(case) if self._packed else {}
        options |= {"attention_chunk": case.attention_chunk} if case.get("attention_chunk") else {}
        options |= {"block_size": case.block_size} if case.get("block_mask", "none") != "none" else {}
        return options | {
            "causal": case.causal,
            "scale": scale_of(case),
            "window": (case.window_left, case.window_right) if case.get("window") else None,
            "softcap": float(case.get("softcap", 0)) or None,
            "return_lse": case.return_lse,
        }

    def flaw(self, case: Case) -> str:
        return "its incoming gradient is broadcast from an unused token's poison" if broadcasts_poison(case) else ""

    def _longest(self, case: Case) -> Arguments:
        spare = self.spare_tokens(case)
        return {f"max_seqlen_{side}": max(allotted(case, side)) + spare for side in "qk"}

    def longest_row(self, case: Case) -> int:
        return max(lengths_of(case, "seqlen_k"))

    def dtype(self, name: str, case: Case) -> torch.dtype:
        in_fp8 = name in ("k_cache", "v_cache", "kv_cache", "kv") and case.kv_dtype == FP8
        return torch.float8_e4m3fn if in_fp8 else super().dtype(name, case)

    def plain_options(self, declared: Conventions) -> Arguments:
        return {"top_left": declared.causal_align == "top_left", "lse_unit": _lse_unit(declared)}

    def reference(self, arguments: Arguments, roundings: Collection[str], declared: Conventions) -> dict[str, Expected]:
        arguments = {name: value for name, value in arguments.items() if name not in ("return_lse", *self.hints)}
        arguments.setdefault("top_left", declared.causal_align == "top_left")
        unit = _lse_unit(declared)
        if "dlse" in arguments:
            arguments["dlse"] = arguments["dlse"].double() * unit
        expected = self._exact(**arguments, roundings=roundings)
        value, bound = (x if unit == 1 else x * unit for x in (expected["lse"].value, expected["lse"].bound))
        if declared.empty_lse is not None:
            empty = value == -torch.inf
            value, bound = value.masked_fill(empty, declared.empty_lse), bound.masked_fill(empty, 0.0)
        return expected | {"lse": Expected(value, bound)}

    def independent(self, case: Case) -> bool:
        return values.independent(case)

    def possible(self, dtype: str) -> frozenset[str]:
        if dtype == "float32":
            return _HARMLESS | {"tf32"}
        # Weights that are flushed to zero are a bug, which scaling them up mends at no cost.
        return frozenset(self.roundings if dtype == FP8 else ROUNDINGS) - {"tf32", "fp8_small_weights"}

    def twins(self, case: Case, roundings: Collection[str], timed: bool) -> Iterator[Mapping[str, Any]]:
        loosened = not _HARMLESS.issuperset(roundings)
        if loosened:
            yield {"logits": "gentle", **_PLAIN_VALUES}
        if timed or (loosened and self.longest_row(case) > _FEW_KEYS):
            yield {"logits": "every_key", **_PLAIN_VALUES}
            if case.get("v_descale"):  # without it, one key shows in a row of any length
                yield {"logits": "every_key", "v_descale": False, **_PLAIN_VALUES}
        if not _FP8_WEIGHTS.isdisjoint(roundings):
            yield {"logits": "tail", **_PLAIN_VALUES}

    def sharpened(self, case: Case, expected: dict[str, Expected], roundings: Collection[str]) -> dict[str, Expected]:
        if case.logits not in ("gentle", "every_key") or any(case[name] != x for name, x in _PLAIN_VALUES.items()):
            return expected
        dtype = output_dtype(getattr(torch, case.dtype))
        if case.logits == "every_key":
            return on_every_key(expected, dtype, self.longest_row(case) if case.get("v_descale") else 0)
        return on_gentle(expected, dtype, roundings, self.longest_row(case), bool(case.get("sinks")))

    def allowed_roundings(self, case: Case, run: RunProbe, allows: Callable[[Case], bool]) -> frozenset[str]:
        # Each probe adds large terms that leave the exact answer as the control has it. A fault of logic spoils the
        # control just as much, so only a rounding makes the error jump.
        plain = case.replace(logits="probe_control", shift=0, values="normal")
        control = run(plain)
        if control is None:
            return _HARMLESS
        if case.dtype == "float32":
            return _HARMLESS | ({"tf32"} if not control.passes(_HARMLESS) and control.passes({"tf32"}) else set())
        seen: set[str] = set()
        probes: dict[str, dict[str, object]] = {
            "scaled_q": {"logits": "probe_q"},
            "scaled_k": {"logits": "probe_k"},
            "scores": {"shift": 48},
        }
        if case.dtype == FP8:
            probes["fp8_sums"] = {"shift": 1536}  # enough to stand out from the error of e4m3 weights
            if not control.passes(_HARMLESS) and control.passes(self.possible(FP8)):
                seen |= _FP8_WEIGHTS
        for rounding, changes in probes.items():
            probe = run(plain.replace(**changes))
            if probe is None or not probe.passes(self.possible(case.dtype)):
                continue
            jumped = _jumped(probe, control)
            if "out" in jumped:
                # Over many keys, bfloat16 scores can hide in the bound for a float16 lse, but they jump further.
                finer = rounding == "scores" and case.dtype != "float16" and probe.passes(_HARMLESS | {"split_lse"})
                finer &= probe.errors["out"] < 12 * control.errors["out"]
                seen |= set() if finer else {rounding, "backward_scores"}
                seen |= {"split_lse"} if rounding == "scores" else set()
            elif jumped and rounding != "scores":
                seen.add("backward_scores")
        for rounding, changes in _STRONG_PROBES.items() if case.dtype == "bfloat16" else ():
            probe = None if rounding in seen else run(plain.replace(**changes))
            allowed_roundings = {rounding} if rounding == "split_lse" else {rounding, "backward_scores"}
            if probe and "out" in _jumped(probe, control) and probe.passes(_HARMLESS | seen | allowed_roundings):
                seen |= allowed_roundings
        if case.dtype != FP8 and "scaled_k" not in seen:  # rounding each product costs what rounding k would
            probe = run(plain.replace(logits="probe_k_products"))
            if probe and "out" in _jumped(probe, control) and probe.passes(_HARMLESS | seen | {"scaled_k"}):
                seen.add("scaled_k")
        return _HARMLESS | seen

    def common_bugs(self, case: Case, arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
        window = arguments["window"]
        for name in ("causal", "window", "softcap", "sinks", "alibi_slopes", "bias"):
            if arguments.get(name) is not None and arguments[name] is not False:
                yield f"`{name}` ignored", {name: None}
        yield from misread_masks(case, arguments)
        yield from self._misread_factors(case, arguments)
        yield from misread_scale(case, arguments["scale"])
        other = "bottom-right" if case.alignment == "top_left" else "top-left"
        yield f"the mask aligned {other} (declare it with causal_align)", {"top_left": other == "top-left"}
        left, right = window or (-1, -1)
        for step, word in ((1, "wide"), (-1, "narrow")):
            if left + step >= 0 <= left:
                yield f"the window one key too {word} on the left", {"window": (left + step, right)}
            if right + step >= 0 <= right:
                yield f"the window one key too {word} on the right", {"window": (left, right + step)}
        if case.causal:
            yield "the causal mask one key too wide", {"causal": False, "window": (left, 1)}
        if 1 < case.kv_heads < case.heads and arguments.keys().isdisjoint({"do", "k_new"}):
            tiled = torch.arange(case.heads, device=arguments["q"].device) % case.kv_heads
            regrouped = {name: arguments[name][..., tiled, :] for name in self.operator.positional[1:3]}
            given = {name: arguments[name] for name in DESCALES if name in arguments}
            regrouped |= {name: factors[..., tiled % factors.shape[-1]] for name, factors in given.items()}
            yield "query head h reading KV head h % kv_heads", regrouped
        yield from self._misread_keys(case, arguments)

    def _misread_factors(self, case: Case, arguments: Arguments) -> Misreadings:
        given = {name: arguments[name] for name in DESCALES if name in arguments}
        if len(given) > 1:
            yield "every descale ignored", dict.fromkeys(given)
        for name, factors in given.items():
            yield f"`{name}` ignored", {name: None}
            yield f"`{name}` dividing in place of multiplying", {name: 1 / factors}
            if case.batch > 1:
                yield f"every sequence taking the first one's `{name}`", {name: factors[:1].expand_as(factors)}
            if case.kv_heads > 1:
                yield f"every head taking the first one's `{name}`", {name: factors[:, :1].expand_as(factors)}

    def _misread_keys(self, case: Case, arguments: Arguments) -> Misreadings:
        if not self._packed or (case.batch == 1 and not case.seqused_k):
            keys = arguments["k"].shape[-3]
            for index, word in ((-1, "last"), (0, "first")):
                hidden = torch.zeros(keys, device=arguments["k"].device)
                hidden[index] = -torch.inf
                bias = arguments.get("bias")
                yield f"the {word} key left out", {"bias": hidden if bias is None else bias + hidden}

    def output_conventions(self, name: str, found: Tensor) -> Iterator[tuple[str, Tensor]]:
        if name == "lse":
            yield "lse in base 2 (declare it with lse_base=2)", found * math.log(2)
            yield "lse in base e", found / math.log(2)
        elif name in ("dq", "dk"):
            yield f"{name} of the opposite sign", -found

    def flops(self, case: Case) -> float:
        pairs = sum(count * int((stop - first).clamp(min=0).sum()) for count, first, stop in _reaches(case))
        if case.get("block_mask", "none") != "none":
            return 2.0 * _pairs_in_blocks(case) * (case.head_dim + case.head_dim_v)
        return 2.0 * pairs * case.heads * (case.head_dim + case.head_dim_v)


class AttentionVarlen(Attention):
    plain = staticmethod(plain_varlen)
    _exact = staticmethod(attention_varlen)
    _packed = True
