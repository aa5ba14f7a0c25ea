"""Times a call that has passed, and keeps what every timed call returned for the judge."""

import gc
import math
import secrets
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.verdict import Cost, Timing, Verdict
from ..operators.tensors import broadcast, values
from . import set_up
from .call import Call, FinishedCall
from .clocks import Step, clock_for, top_rates
from .sign_flips import SignFlips

_SECONDS = 0.04
_REPEATS = (7, 200)
_WARM_UP_SECONDS = 0.05
"""A call that takes longer than this gains nothing from another before it."""
_BACKWARD_FLOPS = 2.5
_BEYOND_THE_DEVICE = 4


class NotCapturable(Exception):
    """The kernel cannot be recorded in a CUDA graph."""


@dataclass(frozen=True)
class Verified:
    """The only thing that can be timed: a call whose results, on these very tensors, were within bounds."""

    call: Call
    verdict: Verdict
    found: dict[str, Tensor]

    def __post_init__(self) -> None:
        if self.verdict.status != "passed":
            raise ValueError(f"a case that is {self.verdict.status} cannot be timed")


class Stopwatch:
    def __init__(
        self,
        verified: Verified,
        as_kernel: Callable[[], AbstractContextManager[object]],
        backward_alone: bool = False,
        graphs: bool = False,
    ) -> None:
        """`as_kernel` blames the kernel for what goes wrong. Enter it around this; the methods do so themselves."""
        self.verified, self.call, self._as_kernel = verified, verified.call, as_kernel
        call, self._on_gpu = self.call, self.call.backend.device != "cpu"
        self._alone = backward_alone and call.differentiable
        self._clock, self._signs = clock_for(call.backend.device), SignFlips(call)
        self._low, self._high = ({name: x.clone() for name, x in verified.found.items()} for _ in range(2))
        flips = bool(call.operator.sign_flips) and not broadcast(call.case)
        self._flips_signs = flips and (not call.has_set_up or set_up.sees_new_inputs(call, self._signs, verified.found))
        self.takes_new_inputs = self._flips_signs or not (call.has_set_up and call.operator.sign_flips)
        """Whether what is timed must answer for other inputs in the same buffers."""
        whole = call.has_set_up and set_up.does_the_work(call, self.takes_new_inputs)
        self.takes_new_inputs |= whole
        self._flips_signs |= whole and flips
        self._forward: Step = call.set_up_and_forward if whole else call.forward
        self._backward: Step = call.backward
        self._fastest = math.inf
        self._reseeds = self.takes_new_inputs and not self._flips_signs
        self._fastest_reseeded: tuple[float, FinishedCall] | None = None
        memory = self._peak_memory()
        if graphs:
            self._capture()
        flops = call.numerics.flops(call.case) * ((not self._alone) + _BACKWARD_FLOPS * call.differentiable)
        clock = "CUDA graph" if graphs else self._clock.name
        self.cost = Cost(flops, self._traffic(), memory, clock, self.takes_new_inputs, whole)
        self._seconds = 0.0
        self._run(1)
        self._run(1)

    def lap(self, seconds: float, least: int = 1) -> list[float]:
        """The milliseconds of as many calls as fit.

        Without sign flips, half the time goes to calls that each get a new seed. The slower series counts.
        """
        seconds /= 1 + self._reseeds
        repeats = min(max(int(seconds / self._seconds), least), _REPEATS[1])
        warm_up = self._seconds < _WARM_UP_SECONDS
        with self._as_kernel():
            ms = self._run(repeats + warm_up)[warm_up:]
        if not self._reseeds:
            return ms
        reseeded, deadline = list[float](), time.perf_counter() + seconds
        self.call.note_changed_inputs()
        with self.call.restoring_inputs():
            while len(reseeded) < least or (len(reseeded) < repeats and time.perf_counter() < deadline):
                reseeded.append(self._run_reseeded())
        return max(ms, reseeded, key=statistics.median)

    def timing(self) -> Timing:
        ms = self.lap(_SECONDS, _REPEATS[0])
        low, median, high = statistics.quantiles(ms, n=4)
        case = dict(self.call.case.replace(backward=self.call.differentiable))
        return Timing(case, median, low, high, len(ms), self.cost.flops / median / 1e9, self.cost.clock)

    def finish(self) -> list[dict[str, Tensor]]:
        """The least and the greatest that each element was in any call; nothing, if no call gave other values."""
        if self._flips_signs:
            self._signs.restore()
        found, ends = self.verified.found, (self._low, self._high)
        return [] if all(end[name].equal(found[name]) for end in ends for name in found) else list(ends)

    def on_other_inputs(self) -> FinishedCall:
        """After `finish`: the fastest call that had a new seed, or else one more call with other weights.

        A kernel that saves time by skipping work does so in its fastest call. Sign flips never change the weights.
        """
        if self._fastest_reseeded:
            return self._fastest_reseeded[1]
        with self.call.reweighted(), self._as_kernel():
            self._both()
            return self.call.finished()

    def impossibly_fast(self) -> bool:
        """Where the inputs could not be changed, only its speed gives away a callable with a stored answer."""
        if self.takes_new_inputs:
            return False
        flops, traffic = top_rates(self.call.backend.device)
        return self._fastest * _BEYOND_THE_DEVICE < max(self.cost.flops / flops, self.cost.traffic / traffic)

    def _run(self, repeats: int) -> list[float]:
        started = time.perf_counter()
        for _ in range(repeats):
            self._clock.time(self._before, self._backward if self._alone else self._both)
            self._collect()
        ms = self._clock.read()
        self._seconds = (time.perf_counter() - started) / repeats
        self._fastest = min(self._fastest, statistics.median(ms))
        return ms

    def _run_reseeded(self) -> float:
        call = self.call
        case = call.case.replace(seed=secrets.randbits(32))
        call.rewrite(case, values(case, call.home, call.backend.declared))
        with self._as_kernel():
            self._clock.time(self._before, self._backward if self._alone else self._both)
            finished = call.finished()
            [ms] = self._clock.read()
            self._spoil_results()
        call.note_changed_inputs()
        if not self._fastest_reseeded or ms < self._fastest_reseeded[0]:
            self._fastest_reseeded = ms, finished
        return ms

    def _before(self) -> None:
        if self._flips_signs:
            self._signs.shuffle()
        else:
            self.call.reset()
            if not self.call.has_set_up:  # so that no answer can be kept until an input's version changes
                for placed in self.call.placed.values():
                    if placed.view.is_floating_point():
                        torch.autograd.graph.increment_version(placed.view)
        if self._alone:
            self._forward()

    def _both(self) -> None:
        self._forward()
        self._backward()

    def _collect(self) -> None:
        """Reads the results at once, before work on another stream could end."""
        for name, result in self.call.found().items():
            if name in self._low:
                result = self._signs.undo(name, result)
                torch.minimum(self._low[name], result, out=self._low[name])
                torch.maximum(self._high[name], result, out=self._high[name])
        self._spoil_results()

    def _spoil_results(self) -> None:
        """So that a kernel cannot return them again."""
        inputs = {
            x.buffer.untyped_storage().data_ptr()
            for name, x in self.call.placed.items()
            if name not in self.call.buffers
        }
        for result in self.call.results.values():
            if result.untyped_storage().data_ptr() not in inputs and 0 not in result.stride():
                with torch.inference_mode(result.is_inference()):
                    result.detach().mul_(3)  # zeros and infinities stay, since set-up may have written those

    def _peak_memory(self) -> int | None:
        """What one call allocates, its results included."""
        if not self._on_gpu:
            return None
        self.call.forget_results()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gc.disable()  # an earlier case's tensors, freed meanwhile, would hide this one's
        try:
            self._both()
        finally:
            gc.enable()
        return torch.cuda.max_memory_allocated() - before

    def _traffic(self) -> int:
        """Each input read once and each result written once."""
        call = self.call
        unused = set(call.incoming.values()) - set(call.used_gradients)
        sizes = [call.numerics.bytes_read(call.case, name, x) for name, x in call.values.items() if name not in unused]
        sizes += [call.numerics.bytes_written(call.case, name, x) for name, x in self.verified.found.items()]
        return sum(sizes)

    def _capture(self) -> None:
        stream, forward, backward = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        self.call.forget_results()  # their autograd graph ties the inputs to the stream that they were used on
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._both()
        torch.cuda.current_stream().wait_stream(stream)
        self.call.reset()  # now, or the graph would hold the copy
        try:
            with torch.cuda.graph(forward, stream=stream):
                self._forward()
            if self.call.differentiable:
                with torch.cuda.graph(backward, pool=forward.pool(), stream=stream):
                    self.call.backward()
                self._backward = backward.replay
        except RuntimeError as error:
            raise NotCapturable(str(error).splitlines()[0]) from None
        self._forward = forward.replay
