"""Batch requests to the store. Those that arrive during one round trip share the next (group commit)."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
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
        self._requests: list[Q] = []
        self._promises: list[Promise[A]] = []
        self._serving = False

    def submit(self, request: Q, serve: Callable[[Sequence[Q]], list[A]]) -> Promise[A]:
        promise: Promise[A] = Promise()
        with self._mutex:
            self._requests.append(request)
            self._promises.append(promise)
            if not self._serving:
                start_daemon(partial(self._drain, serve))
                self._serving = True
        return promise

    def _drain(self, serve: Callable[[Sequence[Q]], list[A]]) -> None:
        while True:
            with self._mutex:
                requests, promises = self._requests, self._promises
                if not requests:
                    self._serving = False
                    return
                self._requests, self._promises = [], []
            try:
                answers = serve(requests)
            except Exception as error:
                for promise in promises:  # each run adds its own outputs to its error
                    promise.set_exception(StoreError(str(error)))
            else:
                for promise, answer in zip(promises, answers, strict=True):
                    promise.set_result(answer)
