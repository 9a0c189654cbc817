"""Let a burst of work into the event loop one item at a time."""

import asyncio
from weakref import WeakValueDictionary

_queues: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


async def wait_to_start() -> None:
    """Return in a turn of the loop that no other caller returns in. This waits for nothing but the loop.

    So what is under way goes on between one start and the next. A thousand runs that began in one turn would
    move in step: all in memory until the end, each on a connection of its own, and none finished early.
    """
    async with _queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)
