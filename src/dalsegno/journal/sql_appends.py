"""The statements that append a run's events, and keep its index record and the totals in step."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dalsegno.errors import StoreError
from dalsegno.journal import sql_facts
from dalsegno.journal.store import CURRENT_SUMMARY, Append, IndexRecord, PeriodLength

if TYPE_CHECKING:
    from dalsegno.journal.sql import SQLConnection


# These also lock the run's row.
_MOVE = "UPDATE runs SET last = last + ?, updated_at = coalesce(?, updated_at) WHERE run_id = ?"
_MOVE_IF_LAST, _MOVE_IF_SUMMARY = f"{_MOVE} AND last = ?", f"{_MOVE} AND summary = ? AND owner = ?"


class TotalChanges:
    """What a transaction adds to the two tables of totals."""

    def __init__(self) -> None:
        self.totals: dict[tuple[int, int, str], int] = defaultdict(int)  # by span, start and name
        self.failures: sql_facts.FailureChanges = defaultdict(int)


def try_append(db: SQLConnection, append: Append, changes: TotalChanges) -> bool:
    if (is_appended := append_rows(db, append)) and append.record:
        _replace_record(db, append.run_id, append.record, changes)
    return is_appended


def append_rows(db: SQLConnection, append: Append) -> bool:
    run_id, rows = append.run_id, append.rows
    if rows and append.after == 0:
        db.execute(
            "INSERT INTO runs (run_id, last, started_at, updated_at) VALUES (?, 0, ?, 0) "
            "ON CONFLICT DO NOTHING",
            [run_id, rows[0].at],
        )
    move = len(rows), rows[-1].at if rows else None, run_id
    if append.refreshes and append.record:
        moved = db.execute(_MOVE_IF_SUMMARY, (*move, append.refreshes, append.record.owner))
    else:
        moved = db.execute(_MOVE_IF_LAST, (*move, append.after))
    if not moved.rowcount:
        return False
    db.executemany(
        "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)",
        [(run_id, *row) for row in rows],
    )
    return True


def _replace_record(db: SQLConnection, run_id: str, new: IndexRecord, changes: TotalChanges) -> None:
    [(number, started_at, summary, tags, counters, failures, words)] = db.execute(
        "SELECT number, r.started_at, summary, tags, tallies, failures, words "
        "FROM runs r LEFT JOIN facts USING (number) WHERE run_id = ?",
        [run_id],
    ).fetchall()
    db.execute(
        "UPDATE runs SET summary = ?, tags = ?, tallies = ?, owner = ?, lapses_at = ? WHERE number = ?",
        [new.summary, json.dumps(new.tags), json.dumps(new.counters), new.owner, new.lapses_at, number],
    )
    had, has = set(_parsed(tags, run_id)), set(new.tags)
    db.executemany("DELETE FROM tags WHERE tag = ? AND number = ?", [(tag, number) for tag in had - has])
    db.executemany("INSERT INTO tags VALUES (?, ?)", [(tag, number) for tag in has - had])
    difference = Counter(new.counters)
    difference.subtract(_parsed(counters, run_id))
    for span in PeriodLength:
        period = span.value, span.floor(started_at)
        for name, amount in difference.items():
            changes.totals[*period, name] += amount
    if new.facts:
        earlier_words = words if summary.startswith(CURRENT_SUMMARY) else None
        sql_facts.put_facts(db, number, started_at, new.facts, earlier_words)
    else:
        db.execute("DELETE FROM facts WHERE number = ?", [number])
    if failures or (new.facts and new.facts.failures):
        sql_facts.replace_failures(db, number, new.facts.failures if new.facts else (), changes.failures)


def _parsed(text: str, run_id: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise StoreError(f"The index entry of run {run_id!r} is damaged. Run `dalsegno reindex`.") from None


def add_totals(db: SQLConnection, changes: TotalChanges) -> None:
    if changes.totals:
        _add_to(db, "totals", ("span", "start", "name"), changes.totals)
    if changes.failures:
        key = "span", "start", "kind", "origin", "source", "recovered"
        _add_to(db, "failure_totals", key, changes.failures)


def _add_to(db: SQLConnection, table: str, key: Sequence[str], changes: dict[Any, int]) -> None:
    changed = sorted((*values, amount) for values, amount in changes.items() if amount)
    if changed:
        db.executemany(
            f"INSERT INTO {table} VALUES ({'?, ' * len(key)}?) "
            f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET amount = {table}.amount + excluded.amount",
            changed,
        )
        db.executemany(
            f"DELETE FROM {table} WHERE {' = ? AND '.join(key)} = ? AND amount = 0",
            [change[:-1] for change in changed if change[-1] < 0],
        )
