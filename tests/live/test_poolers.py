"""PostgreSQL behind a real PgBouncer, and with too few connections."""

import secrets
import threading
import time
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psycopg
import pytest
from stores.servers import PgBouncer, Postgres, new_database, sql
from support.processes import PATIENCE, Child, wait_until

from dalsegno import Ensemble, RunBusyError, Runs, StoreError, Task
from dalsegno.journal.postgres import PostgresStore

pytestmark = pytest.mark.live

LEFT_BEHIND = """SELECT
    (SELECT count(*) FROM pg_settings WHERE source = 'session' AND name <> 'application_name'),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""


@pytest.fixture
def url():
    with new_database() as url:
        yield url


def pipeline(store, seconds=0):
    return Ensemble([Task("Wait", name="wait", handler=lambda: time.sleep(seconds))], store=store)


@contextmanager
def clients(url, count):
    """Each is inside a transaction, and so has a server process of its own."""
    with ExitStack() as stack:
        connections = [
            stack.enter_context(psycopg.connect(url, prepare_threshold=None)) for _ in range(count)
        ]
        for each in connections:
            each.execute("SELECT 1")
        yield connections


@contextmanager
def traffic(url, count):
    def ask():
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as db:
            while not done.is_set():
                db.execute("SELECT pg_sleep(random() / 500)")

    done = threading.Event()
    threads = [threading.Thread(target=ask) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("others", [0, 2, 8])
@pytest.mark.parametrize("round_robin", [0, 1])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_transaction_pooler_is_refused_and_left_as_it_was(url, size, round_robin, others):
    with PgBouncer(
        url, pool_mode="transaction", default_pool_size=size, server_round_robin=round_robin
    ) as pooler:
        with clients(pooler.url, size):  # so that all its server processes exist
            pass
        with traffic(pooler.url, others):
            for _ in range(5):
                with pytest.raises(StoreError, match=r"transaction or statement mode.*pool_mode = session"):
                    pipeline(PostgresStore(pooler.url)).run()

        with clients(pooler.url, size) as connections:
            assert [each.execute(LEFT_BEHIND).fetchone() for each in connections] == [(0, 0)] * size
    assert sql(url, "SELECT count(*) FROM pg_tables WHERE schemaname = 'dalsegno'") == [(0,)]


@pytest.mark.parametrize("others", [0, 4])
def test_a_statement_pooler_is_refused(url, others):
    with (
        PgBouncer(url, pool_mode="statement") as pooler,
        traffic(pooler.url, others),
        pytest.raises(StoreError, match="transaction or statement mode"),
    ):
        Runs(pooler.url).list()


def run_stuck(url):
    pipeline(url, PATIENCE).run(run_id="r")


@pytest.mark.parametrize("others", [0, 4])
def test_behind_a_session_pooler_an_owner_lives_and_dies_as_usual(url, others):
    with PgBouncer(url, pool_mode="session") as pooler, traffic(pooler.url, others):
        runs, child = Runs(pooler.url), Child(run_stuck, pooler.url)
        try:
            wait_until(lambda: runs.list() and runs.events("r")[-1].type == "call_started")
            with pytest.raises(RunBusyError):
                pipeline(pooler.url).resume("r", retry_unknown=True)
        finally:
            child.end()

        wait_until(lambda: runs.get("r").status == "interrupted")
        assert pipeline(pooler.url).resume("r", retry_unknown=True).is_complete


def run_and_reindex(url):
    pipeline(url).run()
    Runs(url).reindex()


def test_no_setting_outlives_us_even_where_the_pooler_resets_nothing(url):
    with PgBouncer(url, pool_mode="session", default_pool_size=5, server_reset_query="") as pooler:
        Child(run_and_reindex, pooler.url).result()

        with clients(pooler.url, 5) as connections:
            assert [each.execute(LEFT_BEHIND).fetchone()[0] for each in connections] == [0] * 5


def assert_too_few(url):
    with pytest.raises(StoreError, match="too few connections") as caught:
        pipeline(PostgresStore(url, patience=1)).run()
    assert "password" not in str(caught.value)


@pytest.mark.parametrize("limit", [0, 1])
@pytest.mark.parametrize("limited", ["ROLE", "DATABASE"])
def test_a_roles_or_a_databases_limit_is_named(url, limited, limit):
    parts, role = urlsplit(url), f"dalsegno_test_{secrets.token_hex(4)}"
    names = {"ROLE": role, "DATABASE": parts.path[1:]}
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'few'; GRANT ALL ON DATABASE {names['DATABASE']} TO {role}")
    try:
        sql(url, f"ALTER {limited} {names[limited]} CONNECTION LIMIT {limit}")
        assert_too_few(parts._replace(netloc=f"{role}:few@{parts.netloc.rpartition('@')[2]}").geturl())
    finally:
        sql(url, f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_a_full_server_is_named():
    with (
        Postgres("-c", "max_connections=3", "-c", "superuser_reserved_connections=2") as server,
        psycopg.connect(server.url, autocommit=True) as db,
    ):
        db.execute("CREATE ROLE plain LOGIN")
        assert_too_few(server.url.replace("test@", "plain@"))
        with clients(server.url, 1):
            assert_too_few(server.url)  # it gets the last connection, and needs two


@pytest.mark.parametrize(
    "limit",
    [{"max_client_conn": 1}, {"default_pool_size": 1}, {"default_pool_size": 1, "query_wait_timeout": 0.5}],
)
def test_a_poolers_limit_is_named(url, limit, monkeypatch):
    monkeypatch.setattr("dalsegno.journal.postgres_client.PostgresSession.reply_timeout", 2)
    with PgBouncer(url, pool_mode="session", **limit) as pooler:
        assert_too_few(pooler.url)
