"""Group commit: appends that arrive during one commit share the next."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from dalsegno.errors import StoreError
from dalsegno.journal.store import Append
from dalsegno.recovery.daemons import start_daemon


class Batcher:
    """Commits in a thread that it holds only while there is something to write."""

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._queue: list[tuple[Append, Future[bool]]] = []
        self._writing = False

    def submit(self, append: Append, commit: Callable[[Sequence[Append]], list[bool]]) -> Future[bool]:
        future: Future[bool] = Future()
        with self._mutex:
            self._queue.append((append, future))
            if not self._writing:
                start_daemon(lambda: self._drain(commit))
                self._writing = True
        return future

    def _drain(self, commit: Callable[[Sequence[Append]], list[bool]]) -> None:
        while batch := self._take():
            try:
                results = commit([append for append, _ in batch])
            except Exception as error:
                for _, future in batch:  # each run adds its own outputs to its error
                    future.set_exception(StoreError(str(error)))
            else:
                for (_, future), result in zip(batch, results, strict=True):
                    future.set_result(result)

    def _take(self) -> list[tuple[Append, Future[bool]]]:
        with self._mutex:
            batch, self._queue = self._queue, []
            self._writing = bool(batch)
            return batch
