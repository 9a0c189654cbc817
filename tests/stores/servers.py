"""Real servers for the live tests: the shared ones that variables name, and private ones to restart."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest
from support.processes import PATIENCE, wait_until


def setting(name, what):
    return os.environ.get(name) or pytest.skip(f"Set {name} to {what}.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def new_database(options=""):
    server = setting("DALSEGNO_LIVE_POSTGRES", "the URL of a PostgreSQL role that may create databases")
    name = f"dalsegno_test_{secrets.token_hex(4)}"
    sql(server, f"CREATE DATABASE {name} {options}")
    try:
        yield urlsplit(server)._replace(path=f"/{name}").geturl()
    finally:
        sql(server, f"DROP DATABASE {name} WITH (FORCE)")


class _Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.bin = Path(setting("DALSEGNO_LIVE_FLEET_BIN", "a folder with initdb, postgres and temporal"))
        self.port = free_port()
        self.home = Path(tempfile.mkdtemp(prefix="dalsegno-server-"))
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.home)

    def start(self):
        with (self.home / "log").open("a") as log:
            self.process = self.launch(cwd=self.home, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or self.is_ready())
        assert self.process.poll() is None, (self.home / "log").read_text()

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait(PATIENCE)

    def without_root(self):
        """The options of `Popen` for a server that refuses to run as root."""
        if os.getuid() != 0:
            return {}
        shutil.chown(self.home, "nobody")
        return {"user": "nobody"}

    def succeeds(self, program, *arguments):
        return subprocess.run([self.bin / program, *arguments], capture_output=True).returncode == 0


class Postgres(_Server):
    stop_signal = signal.SIGQUIT  # as a crash: no checkpoint, and no goodbye to its clients

    def __init__(self, *arguments):
        super().__init__()
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        self._arguments, self._user = arguments, self.without_root()
        initdb = [self.bin / "initdb", "-A", "trust", "-U", "test", "-E", "UTF8", "--no-sync", "data"]
        subprocess.run(initdb, cwd=self.home, check=True, capture_output=True, **self._user)

    def launch(self, **options):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.home, *self._arguments]
        return subprocess.Popen([self.bin / "postgres", "-D", "data", *where], **options, **self._user)

    def is_ready(self):
        return self.succeeds("pg_isready", "-d", self.url)


class PgBouncer(_Server):
    """A pooler in front of the database at `url`."""

    def __init__(self, url, **settings):
        self._program = setting("DALSEGNO_LIVE_PGBOUNCER", "the path of pgbouncer")
        super().__init__()
        server = urlsplit(url)
        self.url = f"postgresql://test@127.0.0.1:{self.port}/pooled"
        login = f"user={server.username}" + (f" password={server.password}" if server.password else "")
        own = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
        }
        lines = [
            "[databases]",
            f"pooled = host={server.hostname} port={server.port or 5432} dbname={server.path[1:]} {login}",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in (own | settings).items()),
        ]
        (self.home / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def launch(self, **options):
        return subprocess.Popen([self._program, "pgbouncer.ini"], **options, **self.without_root())

    def is_ready(self):
        return "process up" in (self.home / "log").read_text()


class TemporalServer(_Server):
    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def launch(self, **options):
        where = ["--ip", "127.0.0.1", "--port", str(self.port), "--db-filename", "temporal.db"]
        pragmas = ["--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=OFF"]
        command = [self.bin / "temporal", "server", "start-dev", "--headless", *where, *pragmas]
        return subprocess.Popen(command, **options)

    def is_ready(self):
        return self.succeeds(
            "temporal", "operator", "namespace", "describe", "-n", "default", "--address", self.address
        )
