"""Keep to the usage policy of the public Nominatim server: cached results, and one request a second.

The limits are on a whole application, and each command is a process of its own. So the results and the time
of the last request are in a file, whose write lock lets one request run at a time.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from dalsegno.failures import Failure, Kind
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import run_sync

HOSTS = ("nominatim.openstreetmap.org", "nominatim.osm.org")

_GAP = 1  # seconds from the end of one request to the start of the next
_KEPT = 7 * 24 * 3600  # seconds
_TABLES = """
    CREATE TABLE IF NOT EXISTS results (query TEXT PRIMARY KEY, hits TEXT NOT NULL, at REAL NOT NULL);
    CREATE TABLE IF NOT EXISTS last_request (id INTEGER PRIMARY KEY, at REAL NOT NULL);"""

Search = Callable[[str], list[Any]]


class PublicServer:
    """Wraps `search`, which makes one request. `timeout` is the longest wait for another's request."""

    def __init__(self, search: Search, timeout: float) -> None:
        self._search, self._timeout = search, timeout
        self._path = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dalsegno", "nominatim.db"
        )

    def __call__(self, address: str) -> list[Any]:
        query = hashlib.sha256(ascii(address.casefold().split()).encode()).hexdigest()
        try:
            with closing(self._connect()) as cache:
                hits = _cached(cache, query)
                return self._request(cache, query, address) if hits is None else hits
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Failure(Kind.RATE_LIMIT, "Other lookups are waiting for the public server.") from None
            raise self._unusable(error) from None

    def _connect(self) -> sqlite3.Connection:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not self._path.exists():  # closing the file would drop this process's locks on it
                self._path.touch(0o600)
        except OSError as error:
            raise self._unusable(error) from None
        cache = sqlite3.connect(self._path, timeout=self._timeout, isolation_level=None)
        cache.executescript(_TABLES)
        return cache

    def _request(self, cache: sqlite3.Connection, query: str, address: str) -> list[Any]:
        clock = current_clock()
        cache.execute("BEGIN IMMEDIATE")
        if (hits := _cached(cache, query)) is not None:  # the lock's last holder asked the same
            return hits
        (last,) = cache.execute("SELECT coalesce(max(at), 0) FROM last_request").fetchone()
        if (wait := last + _GAP - clock.now()) > 0:
            run_sync(clock.sleep(min(wait, _GAP)))  # the clock may have been set back
        try:
            hits = self._search(address)
            cache.execute("DELETE FROM results WHERE at <= ?", [clock.now() - _KEPT])
            cache.execute("REPLACE INTO results VALUES (?, ?, ?)", [query, json.dumps(hits), clock.now()])
            return hits
        finally:  # a request that failed counts too
            cache.execute("REPLACE INTO last_request VALUES (1, ?)", [clock.now()])
            cache.execute("COMMIT")

    def _unusable(self, error: Exception) -> Failure:
        return Failure(
            Kind.UNAVAILABLE,
            f"The public server's results must be cached, but {self._path} can't be used ({error}). "
            "Delete it, or set XDG_CACHE_HOME to a folder that you can write to.",
        )


def _cached(cache: sqlite3.Connection, query: str) -> list[Any] | None:
    oldest = current_clock().now() - _KEPT
    rows = cache.execute("SELECT hits FROM results WHERE query = ? AND at > ?", [query, oldest]).fetchall()
    return json.loads(rows[0][0]) if rows else None
