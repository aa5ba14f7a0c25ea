"""The KDA and gated delta rule kernels of FLA (flash-linear-attention)."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.declare import backend
from .pools import ANY_POOL, POOL_SHAPE, compiled_by
from .support import ALL_DTYPES, Kernel, naming, require_gpu

_SHAPE = ("dtype", "heads", "v_heads", "head_dim", "head_dim_v", "varlen", "initial_state", "output_final_state")
_GATE = ("lower_bound=0", "lower_bound<-5")
_FUSED = {"norm": "use_qk_l2norm_in_kernel", "gate": "use_gate_in_kernel", "beta": "use_beta_sigmoid_in_kernel"}


def chunk(device: str) -> Kernel:
    _pin()
    require_gpu(device)
    from fla.ops.kda import chunk_kda

    vary = _offered(chunk_kda, chunk_size=[64, 32], disable_recompute=[False, True], safe_gate=[False, True])
    where = ["safe_gate=false if gate_min<-5"] if "safe_gate" in vary else []
    return _chunked("kda", chunk_kda, vary, where)


def chunk_fused(device: str) -> Kernel:
    _pin()
    return dispatched(device)


def dispatched(device: str) -> Kernel:
    require_gpu(device)
    from fla.ops.kda import chunk_kda

    vary = _offered(chunk_kda, chunk_size=[64, 32], disable_recompute=[False, True], safe_gate=["auto", False])
    return _chunked("kda_fused", chunk_kda, vary | _one_at_a_time(chunk_kda), [], _GATE)


def gated_chunk_fused(device: str) -> Kernel:
    return gated_chunk(device, "gated_delta_fused")


def gated_chunk(device: str, op: str = "gated_delta") -> Kernel:
    _pin()
    require_gpu(device)
    from fla import utils
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # FLA refuses its backward pass there, because Triton miscompiles it.
    refused = utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not getattr(utils, "TRITON_ABOVE_3_7_1", False)
    where = ["backward=false"] if refused else ["head_dim%2==0 if backward", "head_dim_v%2==0 if backward"]
    vary = _offered(chunk_gated_delta_rule, chunk_size=[64, 32, 16], disable_recompute=[False, True])
    return _chunked(op, chunk_gated_delta_rule, vary, where)


def recurrent(device: str) -> Kernel:
    _pin()
    from fla.ops.kda import fused_recurrent_kda as kernel

    return _declared("kda", kernel, _offered(kernel), () if device == "cpu" else (*_SHAPE, "scale"))


def recurrent_fused(device: str) -> Kernel:
    _pin()
    from fla.ops.kda import fused_recurrent_kda as kernel

    specializes = () if device == "cpu" else (*_SHAPE, "scale", "lower_bound=0")
    return _declared("kda_fused", kernel, _offered(kernel) | _one_at_a_time(kernel), specializes)


def gated_recurrent_fused(device: str) -> Kernel:
    return gated_recurrent(device, "gated_delta_fused")


def gated_recurrent(device: str, op: str = "gated_delta") -> Kernel:
    _pin()
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule as kernel

    specializes = () if device == "cpu" else _SHAPE
    return _declared(op, kernel, _offered(kernel), specializes, where=["backward=false"])


def kda_decode(device: str) -> Kernel:
    _pin()
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    def decode(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        state_pool: Tensor,
        state_indices: Tensor,
        cu_seqlens: Tensor,
        scale: float,
        lower_bound: float | None,
        num_accepted: Tensor | None,
        beta_scale: float,
    ) -> Any:
        return fused_recurrent_kda_fwd(
            *(q, k, v, g, beta, A_log, dt_bias, state_pool, scale),
            cu_seqlens=cu_seqlens,
            ssm_state_indices=state_indices,
            num_accepted_tokens=num_accepted,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=beta_scale == 2,
            lower_bound=lower_bound,
        )[0]

    where = [*ANY_POOL, "padded=none", "seqlen<=1 if speculative=false", "beta_scale=1,2"]
    where += [f"layout_{name}=contiguous,offset" for name in ("q", "k", "v", "g", "beta")]
    fields = *POOL_SHAPE, "speculative", "draft_slots", "layout_state_indices", "scale", "lower_bound=0", "beta_scale"
    return _backend("kda_decode", where=where, specializes=compiled_by(device, *fields))(decode)


def _pin() -> None:
    """Otherwise the chunked functions hand some calls to FlashKDA or TileLang. FLA reads this on import."""
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"


def _takes(kernel: Kernel, name: str) -> bool:
    """FLA's functions ignore a keyword that they do not know, and read some that they know from `**kwargs`."""
    read = re.search(rf"""kwargs\.(pop|get)\(["']{name}["']""", inspect.getsource(kernel))
    return bool(read) or name in inspect.signature(kernel).parameters


def _offered(kernel: Kernel, **own: list[Any]) -> dict[str, list[Any]]:
    """The options that this release has."""
    vary = {name: values for name, values in (own | {"state_v_first": [False, True]}).items() if _takes(kernel, name)}
    return vary | {"offsets": ["int32", "int64"]}


def _one_at_a_time(kernel: Kernel) -> dict[str, list[Any]]:
    return {"in_kernel": ["all", *(name for name, flag in _FUSED.items() if _takes(kernel, flag))]}


def _chunked(
    op: str, kernel: Kernel, vary: dict[str, list[Any]], where: list[str], specializes: Sequence[str] = ()
) -> Kernel:
    groups = [] if "GVA" in (kernel.__doc__ or "") else ["heads==v_heads"]
    where = ["head_dim<=256", *groups, *where]
    more = {"max_compiles": 16} if op.startswith("kda") else {}  # `chunk_kda` chooses among a dozen kernels
    return _declared(op, kernel, vary, (*_SHAPE, "batch if varlen=false", *specializes), where=where, **more)


def _declared(
    op: str, kernel: Kernel, vary: dict[str, list[Any]], specializes: Sequence[str], **declared: Any
) -> Kernel:
    declared |= {"vary": vary, "specializes": (*specializes, *vary) if specializes else ()}
    adapt = {"kda_fused": _fused, "gated_delta_fused": _gated_fused}.get(op, _plain)
    return _backend(op, **declared)(naming(vary)(adapt(kernel)))


def _backend(op: str, **declared: Any) -> Callable[[Kernel], Kernel]:
    import fla

    return backend(op=op, version=fla.__version__, dtypes=ALL_DTYPES, **declared)


def _plain(kernel: Kernel) -> Kernel:
    def adapted(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
        **options: Any,
    ) -> Any:
        if options.pop("offsets", None) == "int64" and cu_seqlens is not None:
            cu_seqlens = cu_seqlens.long()

        def turned(state: Tensor | None) -> Tensor | None:
            return state.mT if state is not None and options.get("state_v_first") else state

        out, final_state = kernel(
            *(q, k, v),
            g=g,
            beta=beta,
            scale=scale,
            initial_state=turned(initial_state),
            output_final_state=output_final_state,
            cu_seqlens=cu_seqlens,
            **options,
        )
        return out, turned(final_state)

    return adapted


def _fused(kernel: Kernel) -> Kernel:
    """What the kernel is not to fuse, or cannot in this release, is done here as a model would do it."""
    fusable = [name for name, flag in _FUSED.items() if _takes(kernel, flag)]
    has_safe_gate, plain = _takes(kernel, "safe_gate"), _plain(kernel)

    def adapted(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        lower_bound: float | None,
        scale: float,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
        **options: Any,
    ) -> Any:
        in_kernel = options.pop("in_kernel", "all")
        inside = [name for name in fusable if in_kernel in ("all", name)]
        options |= {_FUSED[name]: True for name in inside}
        if has_safe_gate and options.get("safe_gate", "auto") == "auto":  # the faster algorithm, where FLA allows it
            options["safe_gate"] = lower_bound is not None and lower_bound >= -5
        if "norm" not in inside:
            q, k = ((x * (x.square().sum(-1, True) + 1e-6).rsqrt()).to(v.dtype) for x in (q.float(), k.float()))
        if "gate" in inside:
            options |= {"A_log": A_log, "dt_bias": dt_bias.view(-1), "lower_bound": lower_bound}
        else:
            rate, g = A_log.exp()[:, None], g.float() + dt_bias
            g = -rate * F.softplus(g) if lower_bound is None else lower_bound * torch.sigmoid(rate * g)
        if "beta" not in inside:
            beta = beta.float().sigmoid()
        return plain(q, k, v, g, beta, scale, initial_state, cu_seqlens, output_final_state, **options)

    return adapted


def _gated_fused(kernel: Kernel) -> Kernel:
    def adapted(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        A_log: Tensor,
        dt_bias: Tensor,
        scale: float,
        initial_state: Tensor | None,
        cu_seqlens: Tensor | None,
        output_final_state: bool,
        **options: Any,
    ) -> Any:
        options |= dict.fromkeys(_FUSED.values(), True) | {"A_log": A_log, "dt_bias": dt_bias}
        return _plain(kernel)(q, k, v, g, beta, scale, initial_state, cu_seqlens, output_final_state, **options)

    return adapted
