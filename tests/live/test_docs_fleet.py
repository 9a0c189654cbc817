"""The examples for several machines in docs/workers.md, on a real PostgreSQL and a real Temporal."""

import os
from urllib.parse import unquote, urlsplit

import pytest
from docs.pages import block, commands, filled_in
from docs.reader import Reader
from stores.servers import free_port, new_database, setting
from support.processes import wait_until

pytestmark = pytest.mark.live


@pytest.fixture
def reader(tmp_path):
    """One who has taken the first step, with a new database in place of the page's."""
    with new_database() as url:
        reader, parts = Reader(tmp_path), urlsplit(url)
        reader.store = url
        (tmp_path / "temporal.toml").touch()
        reader.variables["TEMPORAL_CONFIG_FILE"] = str(tmp_path / "temporal.toml")
        ours = {
            "postgresql://dalsegno@db.internal/pipelines": url.replace(f":{parts.password}@", "@"),
            "PGPASSWORD=...": f"PGPASSWORD={unquote(parts.password or '')}",
        }
        reader.paste(filled_in(block("workers.md", "sh", 3), ours))
        yield reader


@pytest.fixture
def address(reader):
    """The development server, started as the page says, but on a free port and without its web pages."""
    folder = setting("DALSEGNO_LIVE_FLEET_BIN", "a folder with temporal")
    reader.variables["PATH"] += os.pathsep + folder
    (server,) = commands(block("workers.md", "sh", 4))
    port = free_port()
    with reader.serving(f"{server} --headless --port {port}", once_it_says=f"localhost:{port}"):
        yield {"localhost:7233": f"localhost:{port}"}


def test_the_page_works_from_top_to_bottom(reader, address):
    install, worker = commands(filled_in(block("workers.md", "sh", 5), address))
    reader.enter(install)
    (reader.home / "example.py").write_text(filled_in(block("workers.md", "py"), address))

    with reader.serving(worker), reader.serving("python example.py"):
        reader.paste_beside_a_worker(filled_in(block("workers.md", "sh", 6), address))
        wait_until(lambda: len(reader.runs.list(status="finished")) == 4)

    results = "\n".join(reader.runs.get(run.run_id).raw for run in reader.runs.list(exit_reason="completed"))
    assert all(said in results for said in ("paid back 45.00", "paid back 480.00", "Hello, Ada"))
    assert reader.runs.get("second").exit_reason == "user_exit_early"
    assert not (reader.home / ".dalsegno/runs.db").exists()
