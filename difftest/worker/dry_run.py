"""Calls a kernel's wrapper with no Triton kernel launched, to learn what a case would compile."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ..core.errors import one_line
from ..core.lines import joined
from ..core.verdict import Verdict, failed
from ..strategies.case import Case
from . import triton_lines
from .caller import Caller, Ended
from .line_meter import LineMeter, real_paths

DRY_JOBS = ("survey", "rehearse", "precompile")
_MOST_SECONDS, _FIRST_SECONDS = 3.0, 12.0
"""Of CPU time, for a wrapper alone. One that takes more is compiling something else, for each variant anew."""


class DryRunner:
    """Outputs are never written, so a process that has made a dry run must judge nothing."""

    def __init__(self, caller: Caller, meter: LineMeter) -> None:
        self._caller, self._meter, self._most = caller, meter, _FIRST_SECONDS
        self._launches: list[triton_lines.Launch] = []
        self._spent = 0.0

    def run(self, case: Case, job: str) -> Verdict:
        """At best `unchecked`; and `unverified` if dry runs do not suit this kernel.

        "survey" finds the case's lines. "rehearse" only notes its launches, which "precompile" then puts in Triton's
        cache. By then a large case has given its memory back.
        """
        if job == "precompile":
            return self._precompile()
        self._caller.around_pass = self._one_pass
        if "torch._dynamo" in sys.modules:
            torch.compiler.set_stance("force_eager")
        try:
            self._call(case)
        except Ended as ended:
            if ended.verdict.status != "declined" or not case.backward:
                raise
            self._call(case := case.replace(backward=False))
        return self._survey(case) if job == "survey" else Verdict("unchecked")

    def _call(self, case: Case) -> None:
        self._launches, self._spent = [], 0.0
        with self._meter.counting(), torch.autograd.set_multithreading_enabled(False):
            self._caller.outcome(case.replace(calls="once", poison="zeros"))

    @contextmanager
    def _one_pass(self) -> Iterator[None]:
        started = _cpu_seconds()
        with triton_lines.dry(self._launches.append), self._meter.one_pass():
            yield
        self._spent += _cpu_seconds() - started

    def _survey(self, case: Case) -> Verdict:
        most, self._most = self._most, _MOST_SECONDS
        if self._spent > most:
            return Verdict("unverified", reason="it compiles or computes too much outside Triton")
        self._call(case)  # lines that only fill a cache would depend on which cases this process had before
        try:
            compiled = [real_paths(launch.lines()) for launch in self._launches]
        except Exception as error:
            return failed("exception", one_line(error))
        return Verdict("unchecked", lines=joined([self._meter.take(), *compiled]) if compiled else {})

    def _precompile(self) -> Verdict:
        os.nice(10)  # it is to use the cores that cases leave idle
        for launch in reversed(self._launches):  # the worker that runs the case starts from the other end
            with suppress(Exception):
                launch.compile()
        return Verdict("unchecked")


def _cpu_seconds() -> float:
    """Of this process and of those that it has waited for."""
    return sum(os.times()[:4])
