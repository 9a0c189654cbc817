"""The least that a side effect needs: a synchronous commit before it, and one after it."""

import json
import sqlite3
from contextlib import asynccontextmanager, closing


@asynccontextmanager
async def commits(store, effect, steps):
    def commit(run: str, event: object) -> None:
        with db:
            db.execute("INSERT INTO events VALUES (?, ?)", (run, json.dumps(event)))

    async def pay_all(run: str) -> None:
        for number in range(steps):
            commit(run, {"intent": number})
            commit(run, {"result": await effect(number)})

    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("CREATE TABLE events (run TEXT, data TEXT)")
        yield pay_all
