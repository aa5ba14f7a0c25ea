"""Tells the engine whether the worker is in the kernel, compiling it, or judging: compiling is not a hang."""

import gc
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from traceback import walk_stack
from typing import Any

TUNING = "tuning"
"""The place of a compile that also runs kernels."""

_COMPILING = frozenset(
    {"compile", "_compile", "_do_compile", "compile_module_from_src", "_find_and_load", "build_and_load"}
    | {"compile_fx", "compile_fx_inner", "precompile", "_run_ninja_build", "run_ninja"}
)
"""Functions in which Triton, torch.compile, extension builders and imports spend their time."""
_TUNING = frozenset({"_bench", "benchmark_all_configs"})


class Phases:
    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock, self._in_kernel = pipe, threading.Lock(), False
        threading.Thread(target=self._sample, daemon=True).start()

    @contextmanager
    def kernel(self) -> Iterator[None]:
        self._enter("kernel")
        try:
            yield
        finally:
            self._enter("judging")

    def reply(self, body: Any) -> None:
        with self._lock:
            send(self._pipe, ("reply", body))

    def _enter(self, phase: str) -> None:
        with self._lock:
            self._in_kernel = phase == "kernel"
            send(self._pipe, (phase, ""))

    def _sample(self) -> None:
        while True:
            time.sleep(0.1)
            with self._lock:
                if self._in_kernel:
                    send(self._pipe, _look())


def send(pipe: Connection, message: Any) -> None:
    """`Connection.send` takes longer to set up its pickler than to send."""
    pipe.send_bytes(pickle.dumps(message))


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
