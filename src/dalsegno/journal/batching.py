"""Batch requests to the store. Those that arrive during one round trip share the next (group commit)."""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from dalsegno.errors import StoreError
from dalsegno.runtime.daemons import start_daemon
from dalsegno.runtime.futures import Promise

Q = TypeVar("Q")
A = TypeVar("A")


class Batcher(Generic[Q, A]):
    """Serves requests in batches, in a thread that it holds only while there are requests."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._queue: list[tuple[Q, Promise[A]]] = []
        self._serving = False

    def submit(self, request: Q, serve: Callable[[Sequence[Q]], list[A]]) -> Promise[A]:
        promise: Promise[A] = Promise()
        with self._mutex:
            self._queue.append((request, promise))
            if not self._serving:
                start_daemon(lambda: self._drain(serve))
                self._serving = True
        return promise

    def _drain(self, serve: Callable[[Sequence[Q]], list[A]]) -> None:
        while batch := self._take():
            try:
                answers = serve([request for request, _ in batch])
            except Exception as error:
                for _, promise in batch:  # each run adds its own outputs to its error
                    promise.set_exception(StoreError(str(error)))
            else:
                for (_, promise), answer in zip(batch, answers, strict=True):
                    promise.set_result(answer)

    def _take(self) -> list[tuple[Q, Promise[A]]]:
        with self._mutex:
            batch, self._queue = self._queue, []
            self._serving = bool(batch)
            return batch
