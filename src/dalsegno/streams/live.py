"""Stream a run that this process executes."""

import asyncio
import warnings
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import Future
from functools import partial

from dalsegno.journal.log import Journal
from dalsegno.outputs import EnsembleOutput, Status
from dalsegno.runtime.threads import BackgroundCall, result_of, wait_for
from dalsegno.streams.buffer import StreamBuffer
from dalsegno.streams.events import StreamEvent
from dalsegno.streams.translator import Translator, is_outdated


class LiveStream:
    """Carries one run's events to its reader, beginning with those that the journal already has."""

    def __init__(self) -> None:
        self.buffer = StreamBuffer()
        self.translator: Translator | None = None  # until `attach`
        self._replayed: list[StreamEvent] | None = None

    def attach(self, journal: Journal) -> None:
        """Translate each event that the journal reads or writes. The reader gets none until `open`."""
        self._run, self._replayed = journal.state, []
        self.translator = Translator(journal.state, self._emit)
        journal.on_applied.append(self.translator.add_event)

    def open(self) -> None:
        """Release the events, now that the run is known to be the caller's."""
        replayed, self._replayed = self._replayed or [], None
        for event in replayed:
            if not is_outdated(event, self._run):
                self.buffer.put(event)

    async def serve(self, run: Callable[["LiveStream"], Awaitable[EnsembleOutput]]) -> None:
        try:
            output = await run(self)
        except BaseException:
            if self.translator:
                self.translator.take_back_unrecorded()
            raise
        else:
            self.buffer.put(StreamEvent("output", output.run_id, self._run.seq, output=output))
        finally:
            self.buffer.close()

    def warn_if_unfinished(self) -> None:
        """Say that the run was cancelled with its event loop, since no reader is left to raise that to."""
        if not (self.translator and self._run.started):
            fate = "before its run had begun. Start it again"
        elif self._run.status in (Status.RUNNING, Status.INTERRUPTED):
            fate = f"and interrupted run {self._run.run_id!r}. Resume it"
        else:
            return
        problem = (
            f"The event loop of an astream ended {fate}. To let a run finish, read its stream to the end."
        )
        warnings.warn(problem, RuntimeWarning, stacklevel=1)

    def _emit(self, event: StreamEvent) -> None:
        if self._replayed is None:
            self.buffer.put(event)
        else:
            self._replayed.append(event)


RunWith = Callable[[LiveStream], Awaitable[EnsembleOutput]]

_unfinished: set[asyncio.Task[None]] = set()  # an event loop keeps no task alive


async def read_async(run: RunWith) -> AsyncGenerator[StreamEvent, None]:
    """Start the run in a task of its own, which outlives its reader but not its event loop."""
    stream = LiveStream()
    task = asyncio.create_task(stream.serve(run))
    _unfinished.add(task)
    task.add_done_callback(partial(_forget, stream))
    try:
        while (taken := stream.buffer.take()) is not None:
            if isinstance(taken, Future):
                await result_of(taken)
            else:
                yield taken
        await asyncio.shield(task)
    finally:
        stream.buffer.close()


def _forget(stream: LiveStream, task: asyncio.Task[None]) -> None:
    _unfinished.discard(task)
    stream.buffer.close()
    if task.cancelled():
        stream.warn_if_unfinished()
    else:
        task.exception()  # if the reader has left, the journal and the log have the ending


def read_sync(run: RunWith) -> Generator[StreamEvent, None, None]:
    """Start the run in another thread, which goes on if the reader leaves. Ctrl-C interrupts it."""
    stream = LiveStream()
    call = BackgroundCall(partial(stream.serve, run))
    try:
        while (taken := stream.buffer.take()) is not None:
            if isinstance(taken, Future):
                with call.cancelled_on_interrupt():
                    wait_for(taken)
            else:
                if taken.type == "output":  # the reader may leave here, and start the next run at once
                    call.result()
                yield taken
        call.result()
    finally:
        stream.buffer.close()
