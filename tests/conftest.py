import gc

import pytest
from hypothesis import settings
from support.processes import Child

from dalsegno.failures import secrets
from dalsegno.journal import sqlite
from dalsegno.journal.working_folder import working_folder
from dalsegno.testing import FakeClock

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports every SDK. Keep the garbage collector from searching them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """No test touches the checkout's store, or reaches a provider by default."""
    monkeypatch.setenv("DALSEGNO_STORE", str(tmp_path / "store" / "runs.db"))
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "MODEL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    """Forget what earlier tests have left for the life of the process, such as a tool that still hangs."""
    monkeypatch.setattr(secrets, "_leaked", set())
    monkeypatch.setattr(working_folder, "_owners", set())
    monkeypatch.setattr(working_folder, "_after_runs", None)


@pytest.fixture(autouse=True)
def _no_fsync(monkeypatch):
    """Commits of this process do not wait for the disk. tests/durability overrides this."""
    monkeypatch.setattr(sqlite, "_SETTINGS", (*sqlite._SETTINGS, "PRAGMA synchronous = OFF"))


@pytest.fixture
def caplog(caplog):
    """asyncio logs some of what earlier tests have left only when that is collected, so collect it first."""
    gc.collect()
    return caplog


@pytest.fixture
def clock():
    with FakeClock() as fake:
        yield fake


@pytest.fixture
def fork():
    """Starts a `Child`. None outlives its test."""
    children = []

    def start(function, *arguments):
        children.append(Child(function, *arguments))
        return children[-1]

    yield start
    for child in children:
        child.end()
