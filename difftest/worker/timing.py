"""Times a call that has passed, and keeps what every timed call returned for the judge."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.verdict import Cost, Timing, Verdict
from ..operators.numerics import Arguments
from ..operators.tensors import broadcast
from . import set_up
from .call import Call
from .clocks import Step, clock_for, top_rates
from .sign_flips import SignFlips

_SECONDS = 0.04
_REPEATS = (7, 200)
_WARM_UP_SECONDS = 0.05
"""A call that takes longer than this gains nothing from another before it."""
_BACKWARD_FLOPS = 2.5
_BEYOND_THE_DEVICE = 4
_REMEMBERED = 1.05
_AGAINST, _CLEARED, _PROVEN = 2, -4, 24
"""A pair of calls scores 1 if the second is `_REMEMBERED` times faster, and else loses `_AGAINST`. Even if noise alone
did that to half of the pairs, the score would reach `_PROVEN` before `_CLEARED` once in 100,000 times."""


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
    def __init__(self, verified: Verified, backward_alone: bool = False, graphs: bool = False) -> None:
        self.verified, self.call = verified, verified.call
        call, self._on_gpu = self.call, self.call.backend.device != "cpu"
        self._alone = backward_alone and call.differentiable
        self._clock, self._signs = clock_for(call.backend.device), SignFlips(call)
        self._low, self._high = ({name: x.clone() for name, x in verified.found.items()} for _ in range(2))
        flips = bool(call.operator.sign_flips) and not broadcast(call.case)
        self._fresh = flips and (not call.has_set_up or set_up.sees_new_inputs(call, self._signs, verified.found))
        self.takes_new_inputs = self._fresh or not (call.has_set_up and call.operator.sign_flips)
        """Whether what is timed must answer for other inputs in the same buffers."""
        whole = call.has_set_up and set_up.does_the_work(call, self.takes_new_inputs)
        self.takes_new_inputs |= whole
        self._fresh |= whole and flips
        self._forward: Step = call.set_up_and_forward if whole else call.forward
        self._backward: Step = call.backward
        self._fastest = math.inf
        memory = self._peak_memory()
        if graphs:
            self._capture()
        flops = call.numerics.flops(call.case) * ((not self._alone) + _BACKWARD_FLOPS * call.differentiable)
        clock = "CUDA graph" if graphs else self._clock.name
        self.cost = Cost(flops, self._traffic(), memory, clock, self._fresh, whole)
        self._seconds = 0.0
        self._run(1)
        self._run(1)

    def lap(self, seconds: float, least: int = 1) -> list[float]:
        """The milliseconds of as many calls as fit."""
        repeats = min(max(int(seconds / self._seconds), least), _REPEATS[1])
        warm_up = self._seconds < _WARM_UP_SECONDS
        return self._run(repeats + warm_up)[warm_up:]

    def timing(self) -> Timing:
        ms = self.lap(_SECONDS, _REPEATS[0])
        low, median, high = statistics.quantiles(ms, n=4)
        case = dict(self.call.case.replace(backward=self.call.differentiable))
        return Timing(case, median, low, high, len(ms), self.cost.flops / median / 1e9, self.cost.clock)

    def finish(self) -> list[dict[str, Tensor]]:
        """The least and the greatest that each element was in any call; nothing, if no call gave other values."""
        self._signs.restore()
        found, ends = self.verified.found, (self._low, self._high)
        return [] if all(end[name].equal(found[name]) for end in ends for name in found) else list(ends)

    def with_other_weights(self) -> tuple[Arguments, dict[str, Tensor]]:
        """After `finish`: the arguments and results of one more call. Signs leave the weights alone; this does not."""
        with self.call.reweighted():
            self._both()
            return self.call.arguments(), self.call.found()

    def remembers(self, one_call: Callable[[], AbstractContextManager[object]]) -> bool:
        """After `finish`, for an operator with no sign flips: whether inputs are faster the second time."""

        def ms(turn: int) -> float:
            with self.call.reweighted(turn), one_call():
                self._clock.time(self._before, self._backward if self._alone else self._both)
                return self._clock.read()[0]

        score, turns = 0, itertools.count(1)
        while not self.call.operator.sign_flips and _CLEARED < score < _PROVEN:
            turn = next(turns)
            score += 1 if ms(turn) > _REMEMBERED * ms(turn) else -_AGAINST
        return score >= _PROVEN

    def impossibly_fast(self) -> bool:
        """Where the inputs could not be changed, only its speed gives away a callable with a stored answer."""
        if self._fresh:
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

    def _before(self) -> None:
        if self._fresh:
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
        """Reads the results at once, before work on another stream could end; then spoils them against reuse."""
        for name, result in self.call.found().items():
            if name in self._low:
                result = self._signs.undo(name, result)
                torch.minimum(self._low[name], result, out=self._low[name])
                torch.maximum(self._high[name], result, out=self._high[name])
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
