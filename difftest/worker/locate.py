"""Finds which tensor a fault went past, and in which launch. A GPU gives no address, so fences go up one at a time."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..core.verdict import Verdict

ENVIRONMENT = {"CUDA_LAUNCH_BLOCKING": "1"}
"""With this, a fault is raised by the launch that made it."""
SECONDS = 10.0
"""After this long, no more fences are tried."""

_FRAME = re.compile(r'File "(.+)", line (\d+) in (\S+)')
_LAUNCH = re.compile(r"\w\[.*\]\(")
_PLUMBING = re.compile(r"-packages/(torch|triton)/|/(ctypes|difftest/worker)/|contextlib\.py$")


class Repeat(NamedTuple):
    verdict: Verdict
    fenced: str
    """The last tensor to get a fence."""
    printed: str


def is_plumbing(file: str) -> bool:
    """Whether this is code that a launch only passes through."""
    return bool(_PLUMBING.search(file))


def located(crash: Verdict, side: str, repeat: Callable[[], Repeat]) -> Verdict:
    """`crash` with its launch. An intermittent fault can strike at any fence, so two repeats must name one tensor."""
    again, tensor, printed = repeat()
    if not _crashed(again):
        return crash
    problem = crash.problems[0]
    # Python prints the stack of a process that faults. A GPU's fault is an exception, whose trace is the detail.
    frames = [(file, line, name) for file, line, name in _FRAME.findall(printed) if not is_plumbing(file)]
    trace = [f"{Path(file).name} line {line}, in {name}" for file, line, name in reversed(frames[:4])]
    trace = trace or again.problems[0].detail.splitlines()
    place = "".join(f", at {line}" for line in (list(filter(_LAUNCH.search, trace)) or trace)[-1:])
    message = problem.message + place
    if tensor and _crashed((second := repeat()).verdict) and second.fenced == tensor:
        way = "past the end" if side == "end" else "before the start"
        message = f"it reads or writes {way} of {tensor}{place} ({problem.message})"
    return replace(crash, problems=[replace(problem, message=message, detail="\n".join(trace))])


def _crashed(verdict: Verdict) -> bool:
    return bool(verdict.problems) and verdict.problems[0].kind == "crash"
