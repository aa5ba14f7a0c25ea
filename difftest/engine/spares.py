"""Workers that start while variants are being surveyed, since each takes seconds to import a library and open a GPU."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from ..worker.client import Worker


class Spares:
    def __init__(self, worker: Worker, count: int) -> None:
        self._worker, self._count = worker, count
        self._pool = ThreadPoolExecutor(max(count, 1))
        self._started: list[tuple[Worker, Future[None]]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()
        for worker, _start in self._started:
            worker.close()

    def start(self) -> None:
        """Returns at once. Only the first call starts any."""
        workers, self._count = [self._worker.sibling() for _ in range(self._count)], 0
        self._started += [(each, self._pool.submit(each.warm_up)) for each in workers]

    def take(self) -> Worker:
        """One of them, or else a new one. The taker closes it."""
        try:
            worker, start = self._started.pop(0)
        except IndexError:
            return self._worker.sibling()
        start.result()
        return worker
