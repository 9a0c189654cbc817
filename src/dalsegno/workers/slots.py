"""How many runs a worker has at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Slots:
    """First come, first served. A run that has to be alone takes every seat."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._wanted: dict[object, int] = {}  # by ticket, in order of arrival
        self._changed = asyncio.Event()

    @contextmanager
    def ticket(self, *, alone: bool) -> Iterator[object]:
        ticket = object()
        self._wanted[ticket] = self._count if alone else 1
        try:
            yield ticket
        finally:
            del self._wanted[ticket]
            self._changed.set()

    def is_seated(self, ticket: object) -> bool:
        taken = 0
        for each, wanted in self._wanted.items():
            taken += wanted
            if each is ticket:
                break
        return taken <= self._count

    async def wait(self, ticket: object) -> None:
        while not self.is_seated(ticket):
            self._changed.clear()
            await self._changed.wait()

    def share(self, ticket: object) -> None:
        """Give back every seat but one."""
        if ticket in self._wanted:
            self._wanted[ticket] = 1
            self._changed.set()
