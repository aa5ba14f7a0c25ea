"""Workers that make dry runs: first to find the lines that variants would compile, then to compile them early."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cache
from queue import SimpleQueue
from typing import Self

from ..core.verdict import Verdict
from ..strategies.case import Case
from ..worker.client import Worker
from ..worker.gpus import default_jobs

_MOST = 8
_PRECOMPILE = ("rehearse", "precompile")
_CACHED_SECONDS = 1.0
"""The most that it takes to find a case's kernels in Triton's cache."""


class Abandoned(Exception):
    """The search no longer needs a survey."""


class Scouts:
    """They have processes of their own, since a dry run may leave anything in a wrapper's caches."""

    def __init__(self, worker: Worker, lanes: int, is_over: Callable[[], bool]) -> None:
        settings, self._is_over = worker.settings, is_over
        jobs = settings.jobs or default_jobs(worker.backend.memory)
        self._started = False
        self._compiles = jobs > 1 and not settings.autotune
        pinned = replace(settings, autotune=False) if settings.autotune else settings
        self._workers = [Worker(worker.target, pinned, worker.stop) for _ in range(min(_MOST, max(lanes, jobs // 3)))]
        self._pool = ThreadPoolExecutor(len(self._workers))
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for each in self._workers:
            each.ranks, each.tried = worker.ranks, worker.tried
            self._idle.put(each)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        ended = threading.Event()
        ended.set()
        for each in self._workers:
            each.stop = ended
        self._pool.shutdown(cancel_futures=True)
        self._close()

    def survey(self, cases: Sequence[Case]) -> list[Verdict]:
        """After a verdict of `unverified`, the remaining cases get that one and are not run."""
        if not self._started and not self._is_over():
            self._started = True
            list(self._pool.map(Worker.warm_up, self._workers))
        unsuited: list[Verdict] = []

        def one(case: Case) -> Verdict:
            if self._is_over():
                raise Abandoned
            verdict = unsuited[0] if unsuited else self._run(case, "survey")
            if verdict.status == "unverified":
                unsuited.append(verdict)
            return verdict

        return list(self._pool.map(one, cases))

    def precompile(self, cases: Sequence[Case], large: Sequence[Case]) -> None:
        """Returns at once. Dry runs of `large` cases slow the whole GPU, so they are skipped if `cases` were cached."""
        small = [self._pool.submit(self._run, case, *_PRECOMPILE) for case in cases if self._compiles]

        @cache
        def is_cold() -> bool:
            done, busy = wait(small, 2 * _CACHED_SECONDS)
            return bool(busy) or any(job.result().compile_seconds > _CACHED_SECONDS for job in done)

        def if_cold(case: Case) -> Verdict:
            return self._run(case, *_PRECOMPILE) if is_cold() else Verdict("unchecked")

        later = [self._pool.submit(if_cold, case) for case in large]

        def close_when_done() -> None:
            for job in (*small, *later):
                job.exception()
            self._close()

        self._pool.submit(close_when_done)

    def _run(self, case: Case, *jobs: str) -> Verdict:
        worker = self._idle.get()
        try:
            return [worker.run(case, job, steer=False) for job in jobs][-1]
        finally:
            self._idle.put(worker)

    def _close(self) -> None:
        for each in self._workers:
            each.close()
