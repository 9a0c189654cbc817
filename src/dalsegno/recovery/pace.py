"""Keep the tokens that are sent to one endpoint within an allowance for any 60 seconds."""

import asyncio
import math
import threading
from dataclasses import dataclass

from dalsegno.runtime.clock import Clock

WINDOW = 60.0  # seconds
_LOOK_AGAIN = 1.0  # seconds, since a reply may have used less than was set aside for it


@dataclass(eq=False)
class Share:
    """One request's part of the allowance. It lapses a minute after the request was sent."""

    estimate: int
    used: int | None = None
    lapses_at: float = math.inf

    def mark_sent(self, clock: Clock) -> None:
        """The request leaves in the loop's next turn, which is a while later on a busy loop."""

        def stamp() -> None:
            self.lapses_at = clock.monotonic() + WINDOW

        stamp()
        asyncio.get_running_loop().call_soon(stamp)


class TokenPace:
    """Gives requests their turns in order. It holds only the last minute's and those that wait.

    A request counts at its estimate until its reply says what it used. Replies also show how far the
    estimates fall short, so requests go one at a time until there has been one.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shares: list[Share] = []
        self._shortfall = math.inf

    async def wait_for_room(self, share: Share, per_minute: float, clock: Clock) -> None:
        """Wait until the request fits. One that is larger than the allowance gets a minute to itself."""
        with self._lock:
            self._shares.append(share)
        while wait := self._wait(share, per_minute, clock.monotonic()):
            await clock.sleep(wait)

    def settle(self, share: Share, used: int | None) -> None:
        """End a request's turn. `used` is 0 if no reply came, and `None` if the reply did not say."""
        with self._lock:
            if share.lapses_at == math.inf:  # it was never sent
                self._shares = [each for each in self._shares if each is not share]
                return
            share.used = used or share.estimate
            if used != 0:
                latest = max(0, share.used - share.estimate)
                earlier = latest if self._shortfall == math.inf else self._shortfall
                self._shortfall = max(latest, (earlier + latest) // 2)

    def _wait(self, share: Share, per_minute: float, now: float) -> float:
        with self._lock:
            self._shares = [each for each in self._shares if each.lapses_at > now]
            place = self._shares.index(share)
            sent_first = (each for each in self._shares[place + 1 :] if each.lapses_at < math.inf)
            others = [*self._shares[:place], *sent_first]
            if not others or sum(map(self._size, [share, *others])) <= per_minute:
                return 0
            return min(_LOOK_AGAIN, *(each.lapses_at - now for each in others))

    def _size(self, share: Share) -> float:
        return share.estimate + self._shortfall if share.used is None else share.used
