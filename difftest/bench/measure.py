"""Verifies one shape on several backends, and times those that passed against each other."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from time import monotonic

from ..core.known import Known
from ..core.verdict import NO_MEMORY, Cost, Verdict
from ..strategies.case import Case
from ..strategies.constraints import violated
from ..worker.client import Worker
from ..worker.gpu_lock import DeviceLock
from ..worker.parallel import together

ROUNDS = 9
"""Enough that a 95% interval of the median leaves out the best round and the worst."""
SECONDS = 0.2
_AT_ONCE = 4
"""Backends that compile and are verified side by side."""


@dataclass
class Measurement:
    """One backend's part in a timing."""

    case: Case
    """The shape in this backend's terms; or its probe, if that failed."""
    verdict: Verdict
    rounds: list[list[float]] = field(default_factory=list)
    """The milliseconds of each call in each round. Empty unless the verdict is a pass."""
    cost: Cost | None = None
    timed_calls_failed: bool = False
    verify_seconds: float = 0.0
    avoided: str = ""
    """A known failure that the first probe met, and a second kept clear of."""


def measure(
    workers: Sequence[Worker],
    case: Case,
    seconds: float = SECONDS,
    graphs: bool = False,
    backward_alone: bool = False,
    rounds: int = ROUNDS,
) -> list[Measurement]:
    """Each backend is timed for `seconds`. With `backward_alone`, a backward case's forward pass is not timed."""

    def heat(backend_runs: Sequence[Worker]) -> list[Measurement]:
        options = {"graphs": graphs, "backward_alone": backward_alone}
        at_once = backend_runs[0].settings.jobs or min(_AT_ONCE, os.cpu_count() or 1)
        measurements = together(
            backend_runs, lambda worker: _verified(worker, case, options), backend_runs[0].stop, at_once
        )
        running = [
            (worker, measured)
            for worker, measured in zip(backend_runs, measurements, strict=True)
            if measured.verdict.status == "passed"
        ]
        _time(running, seconds / rounds, rounds)
        for worker, measured in running:
            if measured.verdict.status == "passed":
                _note(measured, worker.run(measured.case, "release", steer=False))
        return measurements

    measurements = heat(workers)
    # What did not fit beside the others' tensors may fit alone.
    crowded = sum(measured.verdict.status != "declined" for measured in measurements) > 1
    return [
        heat([worker])[0] if crowded and measured.verdict.reason == NO_MEMORY else measured
        for worker, measured in zip(workers, measurements, strict=True)
    ]


def _verified(worker: Worker, case: Case, options: dict[str, bool]) -> Measurement:
    started = monotonic()
    if not hasattr(worker, "backend"):
        worker.start()
    backend, domain = worker.backend, worker.domain
    case = backend.with_options(case)
    if "causal" not in backend.keywords and case.get("seqlen_q") == 1 and case.get("alignment") == "bottom_right":
        case = case.replace(causal=False)  # the last query sees every key
    realigned = "alignment" in case and case.alignment != backend.declared.causal_align
    if realigned and case.seqlen_q != case.seqlen_k and (case.causal or case.window or case.alibi):
        return Measurement(case, Verdict("declined", reason=f"it aligns its mask {backend.declared.causal_align}"))
    case = case.replace(**backend.declared_values)
    case = case.replace(**{flag: False for flag in backend.operator.flags.values() if flag not in backend.keywords})
    if broken := violated(backend.space, domain.limits, case):
        limited = backend.space.fields.get(broken.left.name)
        unnamed = limited.absent(backend.keywords) if limited else ""
        reason = f"it does not name `{unnamed}`" if unnamed else f"it takes only {broken}"
        return Measurement(case, Verdict("declined", reason=reason))
    worker.for_timing = True
    probe = _probe(case, worker)
    measured = Measurement(probe, worker.run(probe, "probe"))
    if way_out := _way_out(measured, case, worker):
        gentler, known = way_out
        measured = Measurement(gentler, worker.run(gentler, "probe"), avoided=known.reason)
    if measured.verdict.differentiable is False and not measured.verdict.problems:
        return Measurement(case, Verdict("declined", reason="it has no backward pass"))
    if measured.verdict.status in ("passed", "unchecked"):
        on_probe, measured = (
            measured.verdict,
            Measurement(case, worker.run(case, "hold", options=options), avoided=measured.avoided),
        )
        measured.cost = measured.verdict.cost
        measured.verdict.shares = {
            name: max(x, on_probe.shares.get(name, 0)) for name, x in measured.verdict.shares.items()
        }
    if measured.verdict.status == "unchecked":
        measured.verdict = Verdict("unverified", reason=measured.verdict.reason)
    measured.case = measured.verdict.case or measured.case
    measured.verify_seconds = monotonic() - started
    return measured


def _probe(case: Case, worker: Worker) -> Case:
    """The same shape, with as many of its operator's needles as the backend takes."""
    paging = {"pages": "shuffled"} if case.get("pages") == "ordered" else {}  # or the block table need not be read
    for name, value in {**worker.backend.space.needles, **paging}.items():
        if worker.domain.allows(changed := case.replace(**{name: value})):
            case = changed
    return case


def _way_out(measured: Measurement, case: Case, worker: Worker) -> tuple[Case, Known] | None:
    """A gentler probe, if the first met a known failure that neither it nor the shape itself would."""
    gentler = measured.case.replace(
        **worker.backend.space.gentler, **({"pages": case.pages} if "pages" in case else {})
    )
    if not measured.verdict.problems or gentler == measured.case or not worker.domain.allows(gentler):
        return None
    beside = [each for each in worker.known if not (each.covers(case) or each.covers(gentler))]
    met = (
        each for each in beside if all(each.explains(measured.case, problem) for problem in measured.verdict.problems)
    )
    return next(((gentler, each) for each in met if worker.stands(each)), None)


def _time(running: list[tuple[Worker, Measurement]], seconds: float, rounds: int) -> None:
    """Backends take turns, and a different one leads each round, so that drift falls on all alike."""
    with ExitStack() as locks:
        for device_id, stop in sorted({worker.device_id or "": worker.stop for worker, _ in running}.items()):
            locks.enter_context(DeviceLock(device_id, True, stop))
        for number in range(rounds if running else 0):
            first = number % len(running)
            for worker, measured in running[first:] + running[:first]:
                if measured.verdict.status == "passed":
                    verdict = worker.run(measured.case, "lap", steer=False, options={"seconds": seconds})
                    measured.rounds.append(verdict.ms)
                    _note(measured, verdict)


def _note(measured: Measurement, verdict: Verdict) -> None:
    if verdict.status != "passed":
        measured.verdict, measured.rounds, measured.timed_calls_failed = verdict, [], bool(verdict.problems)
        measured.case = verdict.case or measured.case
