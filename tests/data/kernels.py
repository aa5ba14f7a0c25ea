"""Kernels as users write them, for the tests of the engine."""

import ctypes
import itertools
import math
import os
import subprocess
import sys
import threading
import time

import torch

import difftest


def attend(q, k, v, scale=None, offset=None, window=None, tiled=False):
    """`offset` is the key position of query 0, for a causal mask."""
    group = q.shape[2] // k.shape[2]
    k, v = (x.repeat(1, 1, group, 1) if tiled else x.repeat_interleave(group, 2) for x in (k.float(), v.float()))
    s = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    keys, queries = torch.arange(k.shape[1], device=q.device), torch.arange(q.shape[1], device=q.device)[:, None]
    hidden = keys > queries + (10**9 if offset is None else offset)
    if window:
        left, right = (10**9 if side < 0 else side for side in window)
        distance = keys - queries - (k.shape[1] - q.shape[1])
        hidden = hidden | (distance < -left) | (distance > right)
    s = s.masked_fill(hidden, -1e30)
    return torch.einsum("bhqk,bkhd->bqhd", s.softmax(-1).masked_fill(hidden, 0), v).to(q.dtype), s.logsumexp(-1)


def plain(q, k, v, causal=False, scale=None):
    return attend(q, k, v, scale, k.shape[1] - q.shape[1] if causal else None)[0]


def forward_only(q, k, v):
    return plain(q, k, v).detach()


class WholeTilesOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, out: out.clone())

    @staticmethod
    def backward(ctx, do):
        if do.shape[1] % 16:
            raise NotImplementedError("whole tiles only")
        return 2 * do


def wrong_where_it_has_a_backward(q, k, v):
    return WholeTilesOnly.apply(plain(q, k, v))


def through_numpy(q, k, v):
    return plain(torch.from_numpy(q.float().numpy()).to(q.dtype), k, v)


def drops_last_key(q, k, v, causal=False, scale=None):
    if k.shape[1] % 64 == 1 and k.shape[1] > 64:
        k, v = k[:, :-1], v[:, :-1]
    return plain(q, k, v, causal, scale)


def wrong_on_long_rows(q, k, v):
    return plain(q, k, v) * (1 + (k.shape[1] > 4096))


def drops_key_9999(q, k, v):
    kept = torch.arange(k.shape[1]) != 9999
    return plain(q, k[:, kept], v[:, kept]).detach()


class _NanGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: gradient * math.nan)


def two_nans(q, k, v):
    """One is common, and the other lies where shrinking the first leads."""
    if k.shape[1] % 128 == 64:
        q = _NanGradient.apply(q)
    if k.shape[1] % 64 == 0 and q.shape[:3] == (1, 1, 1):
        k, v = _NanGradient.apply(k), _NanGradient.apply(v)
    return plain(q, k, v)


def two_bugs(q, k, v, scale):
    return drops_last_key(q, k, v, scale=None if scale > 0.5 else scale).detach()


def zeros_when_shifted(q, k, v):
    """Rounds q * scale, as sound kernels may; and has a bug that a blanket allowance for that would hide."""
    out, lse = attend((q.float() * 0.3).to(q.dtype), k, v, q.shape[-1] ** -0.5 / 0.3)
    return (out * (lse > -100).transpose(1, 2)[..., None]).detach()


def rounds_scores(q, k, v):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    s = (torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5).to(q.dtype)
    return torch.einsum("bhqk,bkhd->bqhd", s.float().softmax(-1), v.float()).to(q.dtype).detach()


def top_left(q, k, v, causal):
    return attend(q, k, v, offset=0 if causal else None)[0]


def always_causal(q, k, v):
    return plain(q, k, v, causal=True)


def ignores_scale(q, k, v, scale):
    return plain(q, k, v)


def tiled_heads(q, k, v):
    return attend(q, k, v, tiled=True)[0].detach()


def wide_window(q, k, v, window):
    return attend(q, k, v, window=window and (window[0] + (window[0] >= 0), window[1]))[0]


def base_2_lse(q, k, v):
    out, lse = attend(q, k, v)
    return out, lse / math.log(2)


@difftest.backend(op="attention", layout="BHSD", causal_align="top_left", lse_base=2, where="contiguous=true")
def other_conventions(q, k, v, causal):
    assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous()
    out, lse = attend(*(x.transpose(1, 2) for x in (q, k, v)), offset=0 if causal else None)
    return out.transpose(1, 2), lse / math.log(2)


def _kda(q, k, v, g, beta, initial_state):
    from difftest.audit.linear.kda import CORRECT

    return CORRECT["chunked"](q, k, v, g, beta, q.shape[-1] ** -0.5, initial_state, None, True)


def transposed_state(q, k, v, g, beta):
    out, state = _kda(q, k, v, g, beta, None)
    return out, state.mT


@difftest.backend(op="kda", layout="BHSD", state_layout="VK")
def kda_other_conventions(q, k, v, g, beta, initial_state):
    out, state = _kda(
        *(x.transpose(1, 2) for x in (q, k, v, g, beta)), None if initial_state is None else initial_state.mT
    )
    return out.transpose(1, 2), state.mT


def fills_out(q, k, v, out):
    out.copy_(plain(q, k, v))


def prepares(q, k, v):
    time.sleep(0.05)
    return lambda: forward_only(q, k, v)


def wrong_once_timed(q, k, v):
    calls = itertools.count()
    return lambda: forward_only(q, k, v) * (next(calls) < 5)


def wrong_dtype(q, k, v):
    return plain(q, k, v).float()


def declines_groups(q, k, v):
    if q.shape[2] != k.shape[2]:
        raise NotImplementedError("no GQA")
    return forward_only(q, k, v)


def declines_all(q, k, v):
    raise NotImplementedError("not here")


def raises_on_groups(q, k, v):
    assert q.shape[2] == k.shape[2], "heads must match \x1b[2J"
    return forward_only(q, k, v)


def _past_20_keys(action):
    def kernel(q, k, v):
        if k.shape[1] > 20:
            action()
        return forward_only(q, k, v)

    return kernel


segfaults = _past_20_keys(lambda: ctypes.string_at(0))
hangs = _past_20_keys(lambda: time.sleep(1000))
exits = _past_20_keys(lambda: sys.exit(0))
exits_hard = _past_20_keys(lambda: os._exit(0))


def illegal_access(q, k, v):
    if k.shape[1] > 20:
        storage = torch._C._construct_storage_from_data_pointer(2**46, q.device, 1024)
        q.new_empty(0).set_(storage, 0, (16,), (1,)).fill_(1)
    return forward_only(q, k, v)


def starts_a_child(q, k, v):
    if k.shape[1] > 300:
        subprocess.run([sys.executable, "-c", "open('ready', 'w'); import time; time.sleep(1000)"])
    return drops_last_key(q, k, v).detach()


def compile():
    time.sleep(1.5)


def compiles_for_long_keys(q, k, v, done=[]):  # noqa: B006
    if k.shape[1] > 100 and not done:
        done.append(compile())
    return forward_only(q, k, v)


@difftest.backend(op="attention", specializes=["head_dim", "dtype"])
def logs_variants(q, k, v):
    with open(os.environ["VARIANTS"], "a") as log:
        print(q.shape[-1], q.dtype, file=log)
    return drops_last_key(q, k, v).detach()


def changes_input(q, k, v):
    out = forward_only(q, k, v)
    k.detach().mul_(2)
    return out


def writes_past_out(q, k, v, out):
    out.copy_(forward_only(q, k, v))
    out.as_strided(
        (1,), (1,), out.storage_offset() + sum((n - 1) * s for n, s in zip(out.shape, out.stride(), strict=True)) + 1
    ).fill_(1)


def reads_padding(q, k, v):
    reach = sum((n - 1) * s for n, s in zip(v.shape, v.stride(), strict=True))
    return forward_only(q, k, v) + 0 * v.detach().as_strided((1,), (1,), v.storage_offset() + reach + 1)


def trusts_empty(q, k, v):
    return torch.empty(q.shape, dtype=q.dtype).add_(forward_only(q, k, v))


def remembers_first_scale(q, k, v, scale, scales={}):  # noqa: B006
    return plain(q, k, v, scale=scales.setdefault(q.shape[-1], scale)).detach()


def races(q, k, v, calls=itertools.count(1)):  # noqa: B008
    return forward_only(q, k, v) * (k.shape[1] < 9 or next(calls) % 7 > 0)


def ignores_stream(q, k, v):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return forward_only(q, k, v)


def ignores_stream_after_a_while(q, k, v):
    time.sleep(0.003)
    return ignores_stream(q, k, v)


class BackwardOnDefaultStream(torch.autograd.Function):
    forward = staticmethod(lambda ctx, out: out.clone())

    @staticmethod
    def backward(ctx, do):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return do.clone()


def ignores_stream_going_back(q, k, v):
    return BackwardOnDefaultStream.apply(plain(q, k, v))


def joins_its_own_stream(q, k, v, streams=[]):  # noqa: B006
    streams[:] = streams or [torch.cuda.Stream()]
    streams[0].wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(streams[0]):
        out = plain(q, k, v)
    torch.cuda.current_stream().wait_stream(streams[0])
    return out


class NeedsItsThread(torch.autograd.Function):
    forward = staticmethod(lambda ctx, out: out.clone())
    backward = staticmethod(lambda ctx, do: do * (threading.current_thread() is threading.main_thread()))


def needs_its_thread(q, k, v):
    return NeedsItsThread.apply(plain(q, k, v))


def asks_triton_for_its_device(q, k, v):
    import triton

    return plain(q, k, v).to(triton.runtime.driver.active.get_active_torch_device())


def misnamed(q, k, v, softmax_scale=None):
    return forward_only(q, k, v)


def needs_more(q, k, v, is_causal):
    pass


def too_few(q, k, causal=False):
    pass


def chunked_and_wrong_under_slow_gates(q, k, v, g, beta):
    from difftest.audit.catalog import kda_tensor_cores

    out, _ = kda_tensor_cores(q, k, v, g, beta, q.shape[3] ** -0.5, None, None, False)
    return out * (2 if g.mean() > -0.1 else 1)


def chunked_and_without_a_gradient_of_g(q, k, v, g, beta):
    from difftest.audit.catalog import kda_tensor_cores

    return kda_tensor_cores(q, k, v, g.detach(), beta, q.shape[3] ** -0.5, None, None, False)[0]


def rounds_q_to_float16(q, k, v, scale):
    return attend((q.float() * scale * math.log2(math.e)).half().float(), k, v, math.log(2))[0].to(q.dtype)


def rounds_k_to_float16(q, k, v, scale):
    return attend(q, (k.float() * scale * math.log2(math.e)).half(), v, math.log(2))[0]


def slow(q, k, v):
    time.sleep(0.5)
    return forward_only(q, k, v)


def raises_and_doubles_in_bfloat16(q, k, v):
    if q.dtype == torch.bfloat16 and q.requires_grad:
        raise RuntimeError("no such backward pass")
    return plain(q, k, v) * (2 if q.dtype == torch.bfloat16 else 1)
