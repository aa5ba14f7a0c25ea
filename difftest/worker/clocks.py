"""How long a step takes on a device, and the fastest that the device can go."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import cache

import torch

Step = Callable[[], object]

_L2_BYTES = 2**30 if torch.version.hip else 2**28  # several times the last level of cache
_CYCLES_PER_SECOND = 2e9
_HEAD_START_SECONDS = (0.0005, 0.004)
"""The least and the most that the device is held up while the host queues a call, so that its launch is not timed."""
_HEAD_START_MARGIN = 1.5


class WallClock:
    name = "wall"

    def __init__(self) -> None:
        self._ms: list[float] = []

    def time(self, before: Step, step: Step) -> None:
        before()
        started = time.perf_counter()
        step()
        self._ms.append((time.perf_counter() - started) * 1e3)

    def read(self) -> list[float]:
        """The milliseconds of each step since the last reading."""
        ms, self._ms = self._ms, []
        return ms


class DeviceClock:
    name = "device events"

    def __init__(self) -> None:
        self._cache = torch.empty(_L2_BYTES, dtype=torch.int8, device="cuda")
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._queueing = deque([0.0], maxlen=3)
        """The seconds that the host took over each of the last calls."""
        self._shortest = 0.0
        """The seconds of the shortest step in the last reading."""

    def time(self, before: Step, step: Step) -> None:
        """`before` runs late, so that work which starts early on another stream does not see what it did."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        (least, most), began = _HEAD_START_SECONDS, time.perf_counter()
        head_start = min(max(_HEAD_START_MARGIN * statistics.median_low(self._queueing), least), most)
        # A step that is still to begin gives a head start too. Idling more would spare a GPU its power limit.
        if self._events and not self._events[-1][0].query():
            head_start -= self._shortest
        if head_start > 0:
            idle(head_start)
        before()
        self._cache.zero_()
        start.record()
        step()
        end.record()
        self._queueing.append(time.perf_counter() - began)
        self._events.append((start, end))

    def read(self) -> list[float]:
        torch.cuda.synchronize()
        events, self._events = self._events, []
        ms = [start.elapsed_time(end) for start, end in events]
        self._shortest = min(ms, default=0.0) / 1e3
        return ms


def idle(seconds: float) -> None:
    """Holds up the current GPU stream, but not the host. The time is rough, since it is counted in cycles."""
    torch.cuda._sleep(round(seconds * _CYCLES_PER_SECOND))


def clock_for(device: str) -> WallClock | DeviceClock:
    return WallClock() if device == "cpu" else DeviceClock()


@cache
def top_rates(device: str) -> tuple[float, float]:
    """The FLOPs of a large matmul, and the bytes of a copy, in a millisecond."""
    clock, (size, length) = clock_for(device), (256, 2**16) if device == "cpu" else (4096, 2**27)

    def fastest(step: Step) -> float:
        for _ in range(10):
            clock.time(lambda: None, step)
        return min(clock.read())

    squares = [torch.ones(size, size, dtype=dtype, device=device) for dtype in (torch.float32, torch.bfloat16)]
    matmul = min(fastest(lambda x=x: x @ x) for x in squares)  # type: ignore[misc]
    source, target = torch.ones(2, length, dtype=torch.int8, device=device)
    return 2 * size**3 / matmul, 2 * length / fastest(lambda: target.copy_(source))
