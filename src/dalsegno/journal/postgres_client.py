"""Connect to PostgreSQL with a limit on every wait, and with retries that outlast a restart."""

import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolTimeout

from dalsegno.errors import StoreError
from dalsegno.journal.postgres_url import unreadable, without_secrets

T = TypeVar("T")

SCHEMA = "dalsegno"
POOL_SIZE = 4
_REPLY_TIMEOUT = 20.0  # a frozen server keeps its sockets open, so the kernel's timeouts never fire

_CLIENT_DEFAULTS = {
    "connect_timeout": "5",
    "fallback_application_name": "dalsegno",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
# Every setting ends with its transaction, so none reaches a pooler's next client.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL search_path = {SCHEMA};
    SET LOCAL statement_timeout = '15s';
    -- A write whose reply was lost is recognised by its rows, so their times must come back unrounded.
    SET LOCAL extra_float_digits = 3;
    -- A client that freezes in mid-write must not keep rows from the others.
    SET LOCAL idle_in_transaction_session_timeout = '5s';
    -- An intent has to be on disk before its side effect.
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""
# With these, a machine that vanishes releases its runs. They are set only on a direct connection, where the
# session ends with our socket.
_KEEPALIVES = """
    SET tcp_keepalives_idle = 5;
    SET tcp_keepalives_interval = 2;
    SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 10000
"""
_POOLER_ROUNDS = 6
_NO_SESSION = "the login was accepted, but no session became free"
_TOO_FEW = re.compile(  # PostgreSQL's words, then PgBouncer's
    rf"too many (clients|connections)|connection slots|no more connections|query_wait_timeout|{_NO_SESSION}"
)

logging.getLogger("psycopg").addHandler(logging.NullHandler())  # or its pool prints each failed reconnection


class NoReplyError(psycopg.OperationalError):
    pass


class PostgresSession(psycopg.Connection[tuple[Any, ...]]):
    reply_timeout = _REPLY_TIMEOUT
    extra_time = 0.0
    is_direct = False

    def wait(self, gen: PQGen[T], interval: float = 0.1, timeout: float | None = None) -> T:
        began, limit = time.monotonic(), timeout or self.reply_timeout + self.extra_time
        try:
            return super().wait(gen, interval, limit)
        except Exception:
            if time.monotonic() - began < limit:
                raise
        self.pgconn.finish()
        raise NoReplyError(f"no reply within {limit:g} s")

    def server_pid(self) -> int:
        """Return the id of the server process that answers now. The query leaves no state in it."""
        return int(self.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])


def _configure(session: PostgresSession) -> None:
    try:
        session.is_direct = session.server_pid() == session.info.backend_pid  # a pooler makes one up
    except NoReplyError:
        raise psycopg.OperationalError(_NO_SESSION) from None
    if session.is_direct:
        session.execute(_KEEPALIVES)


class PostgresClient:
    """One process's connections to one database.

    Args:
        patience: Seconds to keep retrying a server that has answered before. One that never has fails at
            once.
    """

    def __init__(self, url: str, patience: float) -> None:
        self.location, self.patience = without_secrets(url), patience
        self._url, self._options = url, _options(url)
        self._has_answered = False
        self._pool = ConnectionPool(
            connection_class=PostgresSession,
            kwargs=self._options,
            configure=_configure,
            min_size=0,
            max_size=POOL_SIZE,
            timeout=2,
            reconnect_timeout=0.2,  # its own backoff would go on sleeping once the server is back
            num_workers=1,
            open=False,
        )
        weakref.finalize(self, _close, self._pool, os.getpid())

    def clone(self) -> "PostgresClient":
        """Return a client for the same database that shares no session with this one."""
        return PostgresClient(self._url, self.patience)

    def connect(self) -> PostgresSession:
        """Open a session outside the pool. It raises the driver's errors."""
        session = PostgresSession.connect(**self._options)
        try:
            _configure(session)
        except BaseException:
            session.close()
            raise
        return session

    @contextmanager
    def transaction(self) -> Iterator[PostgresSession]:
        """Lend a session of the pool, and commit at the end. It raises the driver's errors."""
        if not self._has_answered:
            with closing(self.connect()) as first:  # the pool would say that it has none, and not why
                if not first.is_direct:
                    self._refuse_transaction_pooler(first)
            self._pool.open()
            self._has_answered = True
        with self._pool.connection() as session:
            session.extra_time = 0
            session.execute(_BEGIN, prepare=False)
            yield session

    def _refuse_transaction_pooler(self, first: PostgresSession) -> None:
        """Raise unless each of two clients keeps a server process of its own.

        A transaction pooler gives both the same process when it is idle, and switches processes when it is
        busy. Each client asks twice in a row, which also detects a pooler that alternates between two
        processes.
        """
        with closing(self.connect()) as second:
            pids = [each.server_pid() for each in (first, first, second, second) * _POOLER_ROUNDS]
        ours, theirs = pids[0], pids[2]
        if ours == theirs or pids != [ours, ours, theirs, theirs] * _POOLER_ROUNDS:
            raise StoreError(
                f"The store {self.location} is behind a pooler in transaction or statement mode, where a "
                "dead process would keep its runs locked. Connect to PostgreSQL directly, or use the "
                "pooler's session mode (in PgBouncer, pool_mode = session)."
            )

    def with_retries(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and retry it after a connection failure. It must be harmless to repeat."""
        give_up, pause = time.monotonic() + self.patience, 0.02
        while True:
            try:
                return attempt()
            except psycopg.Error as error:
                fault = error
            if not (self._has_answered and _is_transient(fault)) or time.monotonic() >= give_up:
                raise self.store_error(self._reason_for(fault))
            time.sleep(pause := min(2 * pause, 0.5))

    def _reason_for(self, fault: psycopg.Error) -> psycopg.Error:
        if isinstance(fault, PoolTimeout):
            try:
                self.connect().close()
            except psycopg.Error as error:
                return error
        return fault

    def store_error(self, fault: psycopg.Error) -> StoreError:
        line = str(fault.diag.message_primary or fault).partition("\n")[0]
        reason = " ".join(line.rpartition("failed: ")[2].removeprefix("FATAL:").split())
        return StoreError(f"The store {self.location} failed: {reason.rstrip('.')}. {_advice(fault, reason)}")


def _options(url: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        given = None  # the error quotes the URL
    if given is None:
        raise unreadable()
    return {**_CLIENT_DEFAULTS, **given, "client_encoding": "UTF8", "autocommit": True}


def _is_transient(fault: psycopg.Error) -> bool:
    return isinstance(fault, psycopg.OperationalError | errors.IdleInTransactionSessionTimeout)


def _advice(fault: psycopg.Error, reason: str) -> str:
    if isinstance(fault, errors.InsufficientPrivilege):
        return f"Let this role create the schema {SCHEMA!r}, or use the tables in it."
    if isinstance(fault, errors.ReadOnlySqlTransaction):
        return "Name the primary server, not a standby."
    if isinstance(fault, errors.DiskFull):
        return "Free some space, then resume."
    if _TOO_FEW.search(reason):
        return (
            f"There are too few connections: each process uses up to {POOL_SIZE + 1}. Run fewer processes, "
            "or raise the limit (max_connections, the role's or the database's, or the pooler's)."
        )
    if "password" in reason or "role " in reason:
        return "Check the user, and the password in the URL, $PGPASSWORD or ~/.pgpass."
    if "database " in reason and "does not exist" in reason:
        return "Create the database, or name another."
    return "Check the server and the URL, then try again."


def _close(pool: ConnectionPool[PostgresSession], pid: int) -> None:
    if os.getpid() != pid:  # a forked child would close its parent's sessions
        return
    if threading.current_thread() is threading.main_thread():
        pool.close(timeout=0.5)
    else:  # the garbage collector may be in the pool's own thread, which can't wait for itself
        threading.Thread(target=pool.close, daemon=True).start()
