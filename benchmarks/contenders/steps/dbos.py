"""A DBOS workflow on SQLite. It is given a write-ahead log, as the others have, for cheaper commits."""

import sqlite3
from contextlib import asynccontextmanager, closing

from dbos import DBOS, SetWorkflowID


@asynccontextmanager
async def workflow(store, effect, steps):
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{store}", "enable_otlp": False})
    step = DBOS.step()(effect)

    @DBOS.workflow()
    async def pay_all() -> None:
        for number in range(steps):
            await step(number)

    async def start(run: str) -> None:
        with SetWorkflowID(run):
            await pay_all()

    DBOS.launch()
    try:
        yield start
    finally:
        DBOS.destroy(destroy_registry=True)
