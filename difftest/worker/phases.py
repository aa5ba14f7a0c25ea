"""Tells the engine whether the worker is in the kernel, compiling it, or judging: compiling is not a hang.

The notes have a pipe of their own, which the engine reads now and then. Waking it for each would slow small cases.
"""

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from traceback import walk_stack

TUNING = "tuning"
"""The place of a compile that also runs kernels."""

_LAUNCHING, _FENCING = "launching", "fencing"
_LONGEST_GAP = 1.0
"""A longer one means that the engine was suspended, which is no fault of the kernel's."""
_COMPILING = frozenset(
    {"compile", "_compile", "_do_compile", "compile_module_from_src", "_find_and_load", "build_and_load"}
    | {"compile_fx", "compile_fx_inner", "precompile", "_run_ninja_build", "run_ninja", "make_ir"}
    | {"_one_compiles"}
)
"""Functions in which Triton, torch.compile, extension builders and imports spend their time, or wait for another's."""
_TUNING = frozenset({"_bench", "benchmark_all_configs"})


class Phases:
    """The worker's side."""

    def __init__(self, notes: int) -> None:
        self._notes, self._lock, self._phase = notes, threading.Lock(), "judging"
        self._launched: dict[str, str] = {}
        threading.Thread(target=self._sample, daemon=True).start()

    @contextmanager
    def kernel(self) -> Iterator[None]:
        self._enter("kernel")
        try:
            yield
        finally:
            self._enter("judging")

    def launching(self, kernel: str, configuration: str) -> None:
        """If the process is lost, this is all that the engine knows of an autotuned kernel's configuration."""
        if self._launched.get(kernel) != configuration:
            self._launched[kernel] = configuration
            self._write(_LAUNCHING, f"{kernel} {configuration}")

    def fencing(self, tensor: str) -> None:
        """If the process is lost now, it is for going past this tensor."""
        self._write(_FENCING, tensor)

    def _enter(self, phase: str) -> None:
        with self._lock:
            self._note(phase, "")

    def _sample(self) -> None:
        while True:
            time.sleep(0.1)
            with self._lock:
                if self._phase in ("kernel", "compiling"):
                    self._note(*_look())
                elif (phase := "preparing" if _look()[0] == "compiling" else "judging") != self._phase:
                    self._note(phase, "")

    def _note(self, phase: str, place: str) -> None:
        self._phase = phase
        self._write(phase, place)

    def _write(self, phase: str, place: str) -> None:
        os.write(self._notes, f"{time.monotonic()} {phase} {' '.join(place.split())}\n".encode(errors="replace"))


class Timeline:
    """The engine's side: where the time of one request has gone. `notes` must not block."""

    def __init__(self, notes: int) -> None:
        self.phase, self.place, self.heard = "judging", "", False
        self.spent = {"kernel": 0.0, "compiling": 0.0, "judging": 0.0, "preparing": 0.0}
        """`preparing` is the compiling of our own references."""
        self.launched: dict[str, str] = {}
        """The autotuned kernels whose configuration changed."""
        self.fenced = ""
        self._notes, self._then, self._returned = notes, time.monotonic(), 0.0

    @property
    def present(self) -> float:
        """The seconds of the present phase. Those of the kernel start again with each call."""
        return self.spent[self.phase] - self._returned * (self.phase == "kernel")

    def catch_up(self) -> None:
        now, text = time.monotonic(), b""
        with suppress(BlockingIOError):
            while part := os.read(self._notes, 2**12):
                text += part
        for line in text.decode().splitlines():
            at, phase, place = line.split(" ", 2)
            if phase == _LAUNCHING:
                self.launched.update([place.partition(" ")[::2]])
                continue
            if phase == _FENCING:
                self.fenced = place
                continue
            self._advance(float(at))
            self.phase, self.place, self.heard = phase, place, True
            self._returned = self.spent["kernel"] if phase == "judging" else self._returned
        self._advance(now)

    def leave_out_pause(self) -> None:
        self._then = time.monotonic()

    def _advance(self, to: float) -> None:
        if to > self._then:
            self.spent[self.phase] += min(to - self._then, _LONGEST_GAP)
            self._then = to


@contextmanager
def _uncollected() -> Iterator[None]:
    """Python 3.11 may collect garbage while it reads a frame. Freeing a tensor then lets the frame's thread run on."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_uncollected()
def _look() -> tuple[str, str]:
    tops = sys._current_frames()  # of all threads: backward passes on a GPU have their own
    names = {frame.f_code.co_name for top in tops.values() for frame, _ in walk_stack(top)}
    main = tops[threading.main_thread().ident or 0]
    tops.clear()  # it holds this very frame, and that cycle would keep every frame's tensors alive
    if names & (_COMPILING | _TUNING):
        return "compiling", TUNING if names & _TUNING else ""
    return "kernel", f"{main.f_code.co_filename.rpartition('/')[2]} line {main.f_lineno}"
