"""A benchmark's record, written after every shape so that the run can go on from it."""

import contextlib
import hashlib
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from .. import files
from ..errors import Unavailable
from ..record import Record, Result
from ..settings import Settings
from ..targets import is_installed
from ..worker.client import Worker
from .suites import Shape

T = TypeVar("T")


def fingerprint(workers: Sequence[Worker], shapes: Sequence[Shape], settings: Settings, *options: object) -> str:
    """Changes with anything that would make an earlier row untrue, the code that a kernel has imported included."""
    facts: list[object] = [[(shape.suite, shape.name, dict(shape.case)) for shape in shapes], *options]
    facts += [os.environ.get("OMP_NUM_THREADS")]
    facts += [settings.precision, settings.skip_guards, settings.autotune, settings.where]
    for worker in workers:
        facts += [worker.target.text, worker.target.python, worker.backend.environment, worker.backend.declared.version]
        facts += [(file, _stamp(file)) for file in sorted(_imported(worker))]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _imported(worker: Worker) -> set[str]:
    own = (file for name, file in worker.sources().items() if name.partition(".")[0] not in ("torch", "difftest"))
    return {file for file in own if is_installed(file) or not file.startswith(sysconfig.get_path("stdlib"))}


def _stamp(file: str) -> str:
    """The contents of a source file, which a fresh checkout keeps; the size and date of a large binary."""
    try:
        status = os.stat(file)
        if status.st_size > 2**22:
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:
        return ""


class Journal:
    def __init__(self, record: Record, settings: Settings, json: Path | None) -> None:
        self.record, self.path = record, settings.out / "bench" / f"{record.plan}.json"
        self._paths = [self.path, *([json] if json and (json.is_file() or not json.exists()) else [])]
        self._last = [json] if json and json not in self._paths else []  # a pipe takes just one record
        self._stamps: dict[str, str] = {}
        """Of each file that was imported on the way to the rows. The plan knows only those imported before a call."""
        self._stamps_path = self.path.with_suffix(".imports")

    def earlier(self) -> list[Result]:
        """Those of the last run of this plan, if no file that it imported has changed."""
        record, stamps = _read(self.path, Record), _read(self._stamps_path, dict[str, str])
        if record is None or stamps is None or any(_stamp(file) != stamp for file, stamp in stamps.items()):
            return []
        self._stamps = stamps
        return record.results

    def note_imports(self, worker: Worker) -> None:
        with contextlib.suppress(Unavailable):
            for file in _imported(worker) - self._stamps.keys() if worker.history else ():
                self._stamps[file] = _stamp(file)

    def set_aside(self) -> Path | None:
        """Keeps an unfinished run that this one would overwrite."""
        record = _read(self.path, Record)
        return self.path.replace(self.path.with_suffix(".earlier.json")) if record and record.incomplete else None

    def write(self, last: bool = False) -> None:
        for path in self._paths + self._last * last:
            self.record.write(path)
        files.write(self._stamps_path, msgspec.json.encode(self._stamps))


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None
