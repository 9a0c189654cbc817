"""Track which owners are alive on any machine, with PostgreSQL's advisory locks.

An owner is an advisory lock. A process holds all of its own in one session, which the server ends when the
process dies and keeps while it is merely frozen. A lost session is replaced at once, with its locks.
"""

import os
import re
import secrets
import selectors
import socket
import threading
import time
from contextlib import suppress

import psycopg

from dalsegno.journal.postgres_client import PostgresClient, PostgresSession

RESTART_GRACE = 10  # seconds that owners get, after the server starts, to take their locks again
SILENT_AFTER = 5  # seconds

_PING_EVERY = 1.0
_LINGER = 30.0  # how long the session is kept with no owner

# In microseconds, since a server can restart within a second.
_STARTED = "(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint"
_HOLDERS = """FROM pg_locks l WHERE l.locktype = 'advisory' AND l.objsubid = 1 AND l.granted
    AND (l.classid::bigint << 32 | l.objid::bigint) = %s"""
_IS_ALIVE = f"""SELECT EXISTS (SELECT {_HOLDERS})
    OR (%s <> {_STARTED} AND now() < pg_postmaster_start_time() + interval '{RESTART_GRACE} s')"""
_IS_SILENT = f"""SELECT coalesce(max(state_change) < now() - interval '{SILENT_AFTER} s', false)
    FROM pg_stat_activity WHERE pid IN (SELECT l.pid {_HOLDERS})"""


class AdvisoryLockOwners:
    def __init__(self, client: PostgresClient) -> None:
        self._client = client
        self._changed = threading.Condition()
        self._wanted: set[int] = set()
        self._locked: set[int] = set()
        self._server_started = 0
        self._fault: psycopg.Error | None = None
        self._session: PostgresSession | None = None  # only the lock thread uses it
        self._wake_writer: socket.socket | None = None  # wakes the lock thread, while there is one

    def hold(self) -> str:
        key = secrets.randbits(62)
        with self._changed:
            self._wanted.add(key)
            self._wake_thread()
            if self._changed.wait_for(lambda: key in self._locked, max(self._client.patience, 1)):
                return f"{os.getpid()} on {socket.gethostname()}:{key}.{self._server_started}"
            self._wanted.discard(key)
            raise self._client.store_error(self._fault or psycopg.OperationalError("no reply"))

    def release(self, owner: str) -> None:
        with self._changed:
            self._wanted.discard(_parse(owner)[0])
            self._wake_thread()

    def is_alive(self, owner: str) -> bool:
        key, server_started = _parse(owner)
        with self._changed:
            if key in self._wanted or key in self._locked:
                return key in self._wanted
        return self._query(_IS_ALIVE, key, server_started)

    def is_silent(self, owner: str) -> bool:
        """Whether the owner has its lock, but its process has stopped sending to the server."""
        key = _parse(owner)[0]
        return key not in self._wanted and self._query(_IS_SILENT, key)

    def leave_to_parent(self) -> None:
        """Drop a forked child's socket, which would keep its parent's runs owned after the parent died."""
        if self._session and not self._session.closed:
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, self._session.fileno(), inheritable=False)
            os.close(nothing)

    def _query(self, question: str, *values: int) -> bool:
        def attempt() -> bool:
            with self._client.transaction() as session:
                return bool(session.execute(question, values).fetchall()[0][0])

        return self._client.with_retries(attempt)

    def _wake_thread(self) -> None:
        if self._wake_writer is None:
            self._wake_writer, wake_reader = socket.socketpair()
            self._wake_writer.setblocking(False)
            threading.Thread(
                target=self._maintain_locks, args=[wake_reader], name="dalsegno-owners", daemon=True
            ).start()
        with suppress(BlockingIOError):
            self._wake_writer.send(b".")

    def _maintain_locks(self, wake_reader: socket.socket) -> None:
        needed_at = time.monotonic()
        with wake_reader:
            while True:
                with self._changed:
                    wanted = set(self._wanted)
                    if wanted:
                        needed_at = time.monotonic()
                    elif self._wake_writer and time.monotonic() > needed_at + _LINGER:
                        self._wake_writer.close()
                        self._wake_writer = None
                        self._disconnect()
                        return
                had_session = self._session is not None
                try:
                    _wait_for_change(self._lock_only(wanted), wake_reader)
                except psycopg.Error as error:
                    with self._changed:
                        self._fault = error
                        self._disconnect()
                    time.sleep(0 if had_session else 0.2)

    def _lock_only(self, wanted: set[int]) -> PostgresSession:
        """Hold exactly the `wanted` locks. They are shared, so a lost session never blocks its successor."""
        session = self._session = self._session or self._client.connect()
        [(started, *_)] = session.execute(
            f"""SELECT {_STARTED},
                (SELECT count(pg_advisory_lock_shared(key)) FROM unnest(%s::bigint[]) key),
                (SELECT count(pg_advisory_unlock_shared(key)) FROM unnest(%s::bigint[]) key)""",
            [list(wanted - self._locked), list(self._locked - wanted)],
        ).fetchall()
        with self._changed:
            self._locked, self._server_started, self._fault = wanted, started, None
            self._changed.notify_all()
        return session

    def _disconnect(self) -> None:
        if self._session:
            self._session.close()
        self._session, self._locked = None, set()


def _wait_for_change(session: PostgresSession, wake_reader: socket.socket) -> None:
    """Wait until the owners change, the server disconnects, or the next ping is due."""
    with selectors.DefaultSelector() as selector:
        selector.register(session.fileno(), selectors.EVENT_READ)
        selector.register(wake_reader, selectors.EVENT_READ)
        if any(key.fileobj is wake_reader for key, _ in selector.select(_PING_EVERY)):
            wake_reader.recv(4096)


def _parse(owner: str) -> tuple[int, int]:
    """Return the owner's lock key, and the start time of the server that granted it."""
    match = re.search(r":(\d+)\.(\d+)$", owner)
    return (int(match[1]), int(match[2])) if match else (-1, 0)
