"""Puts each shape to every backend that computes its operator."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..core import files
from ..core.errors import Stopped, UsageError, unknown
from ..core.record import Record, Row
from ..core.settings import Settings
from ..operators import space_of
from ..project.targets import Target
from ..shapes.suites import SUITES, Shape
from ..strategies.common import CPU_WORK
from ..worker.parallel import together
from .backend_run import BackendRun
from .checkpoint import Journal, fingerprint
from .measure import SECONDS, measure
from .rows import compare, empty_row

_CPU_SECONDS_PER_WORK = 0.2 / CPU_WORK  # a shape is judged four times
_MOST_CPU_SECONDS = 600


@dataclass(frozen=True)
class Request:
    shapes: Sequence[Shape]
    where: tuple[str, ...] = ()
    asked_for: bool = True
    """Whether the user named the targets. Others are skipped if they cannot run."""
    baseline: str | None = None
    graphs: bool = False
    seconds: float = SECONDS
    resume: bool = False
    json: Path | None = None
    command: str = ""
    notes: tuple[str, ...] = ()


def bench(targets: Sequence[Target], settings: Settings, request: Request, say: Callable[[str], None]) -> Record:
    """Ctrl-C, or the end of the budget, ends the run early with an incomplete record."""
    files.check_writable(settings.out / "bench" / "run.json")
    stop = threading.Event()
    settings = replace(settings, op=settings.op or request.shapes[0].case.op, dtype=(), mode="both")
    backend_runs = [BackendRun(target, settings, request.where, stop) for target in targets]
    try:
        together(backend_runs, lambda each: each.load(request.asked_for), stop)
        return _Run(backend_runs, settings, request, say).run()
    finally:
        for each in backend_runs:
            each.worker.close()


class _Run:
    def __init__(
        self, every: list[BackendRun], settings: Settings, request: Request, say: Callable[[str], None]
    ) -> None:
        self.settings, self.request, self.say = settings, request, say
        ops = list(dict.fromkeys(shape.case.op for shape in request.shapes))
        for each in every:
            if each.ready and each.result.op not in ops:
                each.result.status, each.ready = "skipped", False
                each.result.reason = f"it computes {each.result.op}, and the shapes are of {' and '.join(ops)}"
                if request.asked_for:
                    advice = f"For shapes of your own, pass --op {each.result.op}."
                    raise UsageError(f"{each.result.backend} cannot be measured: {each.result.reason}. {advice}")
        self.backend_runs = [each for each in every if each.ready]
        names = [each.result.backend for each in self.backend_runs]
        if request.baseline and request.baseline not in names:
            raise UsageError(
                f"--baseline must be one of the backends that run: {unknown('name', request.baseline, names)}"
            )
        self.shapes = [shape for shape in request.shapes if self._takers(shape)]
        workers = [each.worker for each in self.backend_runs]
        if request.graphs and any(worker.backend.device == "cpu" for worker in workers):
            raise UsageError("--graphs needs a GPU, and these kernels run on the CPU.")
        plan = fingerprint(workers, self.shapes, settings, request.graphs, request.seconds)
        self.record = Record(command=request.command, results=[each.result for each in every], plan=plan)
        by_name = {each.result.backend: each.worker for each in self.backend_runs}
        self.journal = Journal(self.record, settings, request.json, by_name)
        for each in self.backend_runs:
            each.result.notes += request.notes
        untaken = [op for op in ops if all(each.result.op != op for each in self.backend_runs)]
        if self.backend_runs and untaken:
            count = len(request.shapes) - len(self.shapes)
            note = f"{count} shapes are left out: no backend here computes {' or '.join(untaken)}"
            self.backend_runs[0].result.notes.append(note)

    def run(self) -> Record:
        left = self._resumed()
        started, interrupted = time.monotonic(), False
        try:
            while left and time.monotonic() - started < (self.settings.budget or float("inf")):
                rows = self._rows(left[0])
                for each in rows:
                    self.journal.note_imports(each.worker)
                for each, row in rows.items():
                    each.add(row)
                shape = left.pop(0)
                outcomes = ", ".join(f"{each.result.backend} {_outcome(row)}" for each, row in rows.items())
                self.say(f"[{len(self.shapes) - len(left)}/{len(self.shapes)}] {shape.name}: {outcomes}")
                self._save(finished=False)
            for each in self.backend_runs:
                each.shrink()
        except (KeyboardInterrupt, Stopped):
            interrupted = True
        for each in self.backend_runs:
            each.conclude(self.request.asked_for)
            each.result.seconds += time.monotonic() - started
            if interrupted:
                each.result.status = "interrupted"
            elif left and each.result.status == "passed":
                each.result.status, each.result.reason = "unverified", "the budget ended the run early"
        self._save(finished=not left, last=True)
        return self.record

    def _save(self, finished: bool, last: bool = False) -> None:
        done = len({(row.suite, row.name) for each in self.backend_runs for row in each.result.rows})
        unfinished = f"the run stopped after {done} of {len(self.shapes)} shapes; --resume goes on from there"
        self.record.incomplete = [] if finished else [unfinished]
        if self.backend_runs or last:
            self.journal.write(last)

    def _resumed(self) -> list[Shape]:
        """The shapes still to run. One that could not be judged, or did not fit, is run again on every backend."""
        resume = self.request.resume
        earlier = {result.backend: result for result in (self.journal.earlier() if resume else ())}
        if not earlier and (kept := self.journal.set_aside()):
            advice = "" if resume else "; --resume would have gone on from it"
            self.say(f"an unfinished run is kept as {kept}{advice}")
        if not resume:
            return list(self.shapes)
        rows = {(name, row.suite, row.name): row for name, result in earlier.items() for row in result.rows}
        left = []
        for shape in self.shapes:
            found = {each: rows.get((each.result.backend, shape.suite, shape.name)) for each in self._takers(shape)}
            done = {each: row for each, row in found.items() if row and row.status not in ("unverified", "too_large")}
            if len(done) < len(found):
                left.append(shape)
                continue
            for each, row in done.items():
                each.add(row)
        for each in self.backend_runs:
            if old := earlier.get(each.result.backend):
                for name in ("roundings", "largest_share", "notes", "seconds", "failures"):
                    setattr(each.result, name, getattr(old, name))
        done_text = f"going on after {len(self.shapes) - len(left)} of {len(self.shapes)} shapes"
        self.say(done_text if earlier else "no earlier run has these shapes, settings and code; starting anew")
        return left

    def _takers(self, shape: Shape) -> list[BackendRun]:
        return [each for each in self.backend_runs if each.result.op == shape.case.op]

    def _rows(self, shape: Shape) -> dict[BackendRun, Row]:
        takers, request = self._takers(shape), self.request
        on_cpu = self.settings.judge_on_cpu or takers[0].worker.backend.device == "cpu"
        seconds = space_of(shape.case.op).cost(shape.case) * _CPU_SECONDS_PER_WORK
        if on_cpu and seconds > _MOST_CPU_SECONDS:
            rows = {each: empty_row(shape) for each in takers}
            for row in rows.values():
                row.status, row.reason = "too_large", f"a CPU would take about {seconds / 60:.0f} minutes to verify it"
            return rows
        measurements = measure(
            [each.worker for each in takers], shape.case, request.seconds, request.graphs, backward_alone=True
        )
        rows = {each: each.row(shape, measured) for each, measured in zip(takers, measurements, strict=True)}
        by_name = {each.result.backend: row for each, row in rows.items()}
        wanted = request.baseline or (SUITES[shape.suite].baseline if shape.suite in SUITES else "")
        if len(by_name) > 1:
            compare(by_name, wanted if wanted in by_name else next(iter(by_name)))
        return rows


def _outcome(row: Row) -> str:
    return f"{row.ms:.4g} ms" if row.ms else row.status.replace("_", " ").replace("failed", "FAILED")
