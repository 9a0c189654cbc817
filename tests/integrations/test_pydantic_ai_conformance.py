"""pydantic-ai's own suite for durable execution engines, run against ours."""

import re
import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from pydantic_ai import durable_exec
from pydantic_ai.durable_exec.conformance import CONCURRENT_UNITS, DurableEngineSuite, EngineRun

from dalsegno import Runs, workflow
from dalsegno.integrations.pydantic_ai import Durability


class Engine:
    """Recovers a run from a copy of its journal that ends with one of its steps."""

    name = "dalsegno"

    def __init__(self, folder):
        self._folder, self._copies = folder, 0

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        async def host():
            return (await agent.run(prompt)).output

        self._host = host
        store = self._folder / "first.db"
        return self._report(store, await workflow(host, store=store).arun(run_id="r"))

    async def recover(self, run, *, after=None):
        ends = [event.seq for event in Runs(run.id).events("r") if event.type == "task_finished"]
        self._copies += 1
        store = self._folder / f"copy{self._copies}.db"
        with closing(sqlite3.connect(run.id)) as first, closing(sqlite3.connect(store)) as copy:
            first.backup(copy)
            last = ends[(after or len(ends)) - 1]
            copy.execute("DELETE FROM events WHERE seq > ?", [last])
            copy.execute("UPDATE runs SET last = ?", [last])
            copy.commit()
        assert not Runs(store).get("r").is_complete
        return self._report(store, await workflow(self._host, store=store).aresume("r"))

    def _report(self, store, output):
        units = [event.task_name for event in Runs(store).events("r") if event.type == "task_finished"]
        return EngineRun(str(store), output.raw, units)


@pytest.mark.thorough
class TestDalsegno(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, tmp_path):
        return Engine(tmp_path)


def support_under_dbos():
    """Importing the table would import DBOS."""
    file = Path(durable_exec.__file__).parent / "dbos/_conformance.py"
    return runpy.run_path(str(file), run_name="pydantic_ai.durable_exec.dbos._conformance")["SUPPORT"]


def test_the_table_in_the_docs_has_each_cell_with_its_level():
    page = (Path(__file__).parents[2] / "docs/pydantic-ai.md").read_text(encoding="utf-8")
    table = {
        cell: levels for cell, *levels in re.findall(r"^\| `([\w.]+)` \| (\w+) \| (\w+) \|$", page, re.M)
    }
    supports = (TestDalsegno.support, support_under_dbos())
    cells = [*TestDalsegno.cases, *TestDalsegno.scenarios]
    expected = {cell: [s[cell].level if cell in s else "supported" for s in supports] for cell in cells}
    assert table == expected | {CONCURRENT_UNITS: ["supported", "skipped"]}
