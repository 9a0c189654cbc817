"""Limit how many runs a worker has at once."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Slots:
    """Grants slots in order of arrival. A run that has to be alone takes every slot."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._wanted: dict[object, int] = {}  # by reservation, in order of arrival
        self._changed = asyncio.Event()

    @contextmanager
    def reserve(self, *, alone: bool) -> Iterator[object]:
        reservation = object()
        self._wanted[reservation] = self._count if alone else 1
        try:
            yield reservation
        finally:
            del self._wanted[reservation]
            self._changed.set()

    def is_granted(self, reservation: object) -> bool:
        taken = 0
        for each, wanted in self._wanted.items():
            taken += wanted
            if each is reservation:
                break
        return taken <= self._count

    async def wait(self, reservation: object) -> None:
        while not self.is_granted(reservation):
            self._changed.clear()
            await self._changed.wait()

    def share(self, reservation: object) -> None:
        """Release every slot of the reservation but one."""
        if reservation in self._wanted:
            self._wanted[reservation] = 1
            self._changed.set()
