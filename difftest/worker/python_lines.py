"""The lines that Python runs, from coverage.py. It reads no settings and writes no file."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import FrameType
from typing import Any

from coverage import Coverage

from ..core.lines import Lines, by_file

_real_path = cache(os.path.realpath)


class PythonLines(Coverage):
    """Traces between `start` and `stop`. A measurement of the user's own pauses meanwhile."""

    def __init__(self, is_own: Callable[[str, str], bool]) -> None:
        """`is_own` is given a file and the name of its module."""
        super().__init__(data_file=None, config_file=False, include=["*"])
        self.set_option("run:disable_warnings", ["trace-changed", "already-imported", "no-ctracer"])
        self._is_own = is_own

    def take(self) -> Lines:
        """Those run since the last call. `get_data` would pass them through SQLite, which costs more than a case."""
        data: dict[str, Any] = self._collector.data if self._collector else {}
        lines = {file: frozenset(numbers) for file, numbers in data.items() if numbers}
        for numbers in data.values():
            numbers.clear()
        rewritten = by_file(_rewritten())
        return {file: numbers | rewritten.get(file, frozenset()) for file, numbers in lines.items()}

    def _should_trace(self, filename: str, frame: FrameType) -> Any:
        decision = super()._should_trace(filename, frame)
        if decision.trace:
            decision.trace = self._is_own(decision.source_filename or "", str(frame.f_globals.get("__name__")))
        return decision


def _rewritten() -> Iterator[tuple[str, int]]:
    """The marks of the functions for which torch.compile runs code of its own."""
    dynamo = sys.modules.get("torch._dynamo.convert_frame")
    for held in dynamo.output_codes.seen if dynamo else ():
        if code := held():
            yield _real_path(code.co_filename), -code.co_firstlineno
