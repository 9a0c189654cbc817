"""Stream a run from its journal, whichever process executes it."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator

from dalsegno.errors import ValidationError
from dalsegno.journal import view
from dalsegno.journal.log import Journal
from dalsegno.outputs import Status
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import in_thread
from dalsegno.streams.events import StreamEvent
from dalsegno.streams.translator import Translator, is_outdated

_POLL_INTERVAL = 0.1  # seconds


async def follow(journal: Journal, after: int, wait: float) -> AsyncGenerator[StreamEvent, None]:
    """Yield the events past number `after` until no process is working on the run, and then its output.

    Args:
        journal: One that has read nothing yet.
        wait: Seconds that a worker gets to take the run, each time that it is ready to go on.
    """
    run, events = journal.state, deque[StreamEvent]()
    journal.on_applied.append(Translator(run, events.append, after).add_event)
    await journal.refresh()
    journal.must_exist()
    if after > run.seq:
        raise ValidationError(f"after is {after}, and run {run.run_id!r} has only {run.seq} events.")
    waited = 0.0
    while True:
        is_owned = await in_thread(journal.is_owned)
        while events:
            if not is_outdated(event := events.popleft(), run):
                yield event
        is_queued = run.status is Status.WAITING and run.is_due(current_clock().now())
        if not (is_owned or (is_queued and waited < wait)):
            break
        waited = 0 if is_owned else waited + _POLL_INTERVAL
        await asyncio.sleep(_POLL_INTERVAL)
        await journal.refresh()
    yield StreamEvent("output", run.run_id, run.seq, output=view.whole_output(run, is_owned=False))
