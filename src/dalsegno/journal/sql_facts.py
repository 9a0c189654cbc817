"""The tables and statements that search runs, and that count those which a query selects.

`facts` has one narrow row for each run, and `failures` one for each failure. `failure_totals` sums the
failures by the period in which they happened.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from dalsegno.journal.store import CURRENT_SUMMARY, Facts, FailureRow, PeriodLength, Query

if TYPE_CHECKING:
    from dalsegno.journal.sql import SQLConnection

FailureChanges = dict[tuple[int, int, str, str, str, int], int]  # by span, start of the period and `_SORT`
Statement = tuple[str, list[Any]]

# An index on this condition finds each record that an older release wrote, before the upgrade or since.
OUTDATED = f"substr(summary, 1, {len(CURRENT_SUMMARY)}) <> '{CURRENT_SUMMARY}'"

_SORT = "kind, origin, source, recovered"
_AMOUNTS = ("model_calls", "input_tokens", "output_tokens", "cost")
_COLUMNS = ("started_at", "started_second", "state", *_AMOUNTS, "failures", "words")
_UPSERT = (
    f"INSERT INTO facts VALUES (?{', ?' * len(_COLUMNS)}) ON CONFLICT (number) DO UPDATE SET "
    + ", ".join(f"{column} = excluded.{column}" for column in _COLUMNS)
)


def fact_schema(*, number: str, compact: str = "") -> list[str]:
    sort = "kind TEXT NOT NULL, origin TEXT NOT NULL, source TEXT NOT NULL, recovered INTEGER NOT NULL"
    return [
        f"""CREATE TABLE IF NOT EXISTS facts (
            number {number} PRIMARY KEY, started_at DOUBLE PRECISION NOT NULL, started_second BIGINT NOT NULL,
            state TEXT NOT NULL, model_calls BIGINT, input_tokens BIGINT, output_tokens BIGINT, cost BIGINT,
            failures INTEGER NOT NULL, words TEXT NOT NULL)""",
        "CREATE INDEX IF NOT EXISTS facts_by_start ON facts (started_at)",
        f"""CREATE TABLE IF NOT EXISTS failures (
            number BIGINT NOT NULL, place INTEGER NOT NULL, {sort}, at DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (number, place)) {compact}""",
        f"CREATE INDEX IF NOT EXISTS failures_by_sort ON failures ({_SORT}, at)",
        f"""CREATE TABLE IF NOT EXISTS failure_totals (
            span INTEGER NOT NULL, start BIGINT NOT NULL, {sort}, amount BIGINT NOT NULL,
            PRIMARY KEY (span, start, {_SORT})) {compact}""",
        f"CREATE INDEX IF NOT EXISTS runs_outdated ON runs (number) WHERE {OUTDATED}",
    ]


# Writing


def put_facts(
    db: SQLConnection, number: int, started_at: float, new: Facts, earlier_words: str | None
) -> None:
    """A word that one writer left out as a secret stays out, since the next may not know that it is one."""
    words = new.words
    if earlier_words not in (None, words):
        words = re.sub(r"\S+", lambda word: word[0] if word[0] in new.words else "", earlier_words or "")
    db.execute(
        _UPSERT, [number, started_at, int(started_at), new.state, *new.amounts, len(new.failures), words]
    )


def replace_failures(
    db: SQLConnection, number: int, new: Sequence[FailureRow], changes: FailureChanges
) -> None:
    found = db.execute(f"SELECT place, {_SORT}, at FROM failures WHERE number = ?", [number]).fetchall()
    had = {tuple(row) for row in found}
    has = {(n, f.kind, f.origin, f.source, int(f.recovered), f.at) for n, f in enumerate(new)}
    gone, added = had - has, has - had
    db.executemany("DELETE FROM failures WHERE number = ? AND place = ?", [(number, row[0]) for row in gone])
    db.executemany("INSERT INTO failures VALUES (?, ?, ?, ?, ?, ?, ?)", [(number, *row) for row in added])
    _count(gone, -1, changes)
    _count(added, 1, changes)


def drop_orphans(db: SQLConnection, changes: FailureChanges) -> None:
    """Remove the rows of the runs that an older release has deleted."""
    orphans = "DELETE FROM {0} WHERE NOT EXISTS (SELECT 1 FROM runs r WHERE r.number = {0}.number)"
    db.execute(orphans.format("facts"), [])
    _count(
        db.execute(f"{orphans.format('failures')} RETURNING place, {_SORT}, at", []).fetchall(), -1, changes
    )


def _count(rows: Iterable[Sequence[Any]], amount: int, changes: FailureChanges) -> None:
    for _, kind, origin, source, recovered, at in rows:
        for span in PeriodLength:
            changes[span.value, span.floor(at), kind, origin, source, recovered] += amount


# Reading


def selection(query: Query) -> tuple[str, list[str], list[Any]]:
    """Return the tables, conditions and values that select a query's runs. They all have a `number`."""
    tables = ["tags t"] if query.tags else []
    terms: list[Statement] = [("t.tag = ?", [tag]) for tag in query.tags[:1]]
    terms += [
        ("EXISTS (SELECT 1 FROM tags o WHERE o.tag = ? AND o.number = t.number)", [tag])
        for tag in query.tags[1:]
    ]
    tables.append("facts f")
    terms += _fact_terms(query)
    source = " JOIN ".join(tables) + " USING (number)" * (len(tables) - 1)
    return source, [text for text, _ in terms], [value for _, values in terms for value in values]


def _fact_terms(query: Query) -> Iterable[Statement]:
    if query.search:
        literal = re.sub(r"[!%_]", r"!\g<0>", query.search)
        yield "f.words LIKE ? ESCAPE '!'", [f"%{literal}%"]
    if query.started_after is not None:
        yield "f.started_at >= ?", [query.started_after]
    if query.started_before is not None:
        yield "f.started_at < ?", [query.started_before]
    traits: dict[str, object] = {f"{name} =": value for name, value in query.failure.items()}
    if query.since is not None:
        traits["at >="] = query.since
    # `IS TRUE` makes SQLite look among the run's few failures, and not among all of that kind.
    is_such = f"({' AND '.join(f'y.{trait} ?' for trait in traits)}) IS TRUE"
    has_failure = (
        f"f.failures > 0 AND EXISTS (SELECT 1 FROM failures y WHERE y.number = f.number AND {is_such})"
    )
    if query.failure:
        yield has_failure, [*traits.values()]
    elif query.since is not None:
        yield f"(f.started_at >= ? OR ({has_failure}))", [query.since, query.since]


def groups(query: Query, span: int) -> Statement:
    source, conditions, values = selection(query)
    start = f"f.started_second / {span:d} * {span:d}" if span else "0"
    sums = ", ".join(f"coalesce(sum(f.{name}), 0), count(f.{name})" for name in _AMOUNTS)
    where = " AND ".join(conditions) or "1 = 1"
    by = "1, 2" if span else "2"
    return f"SELECT {start}, f.state, count(*), {sums} FROM {source} WHERE {where} GROUP BY {by}", values


def failure_sums(query: Query, since: float) -> Statement:
    source, conditions, values = selection(query)
    where = " AND ".join([*conditions, "f.failures > 0", "x.at >= ?"])
    return (
        f"SELECT {_SORT}, count(*), min(x.at), max(x.at) FROM {source} JOIN failures x USING (number) "
        f"WHERE {where} GROUP BY {_SORT}",
        [*values, since],
    )


def failure_totals(span: PeriodLength, since: float) -> Statement:
    """Like `failure_sums` of all runs, but the time that it takes does not grow with their number."""
    same = " AND ".join(f"x.{name} = t.{name}" for name in _SORT.split(", "))
    first, last = (f"(SELECT {f}(at) FROM failures x WHERE {same} AND x.at >= ?)" for f in ("min", "max"))
    return (
        f"SELECT {_SORT}, sum(amount), {first}, {last} FROM failure_totals t "
        f"WHERE span = ? AND start >= ? GROUP BY {_SORT}",
        [since, since, span.value, span.floor(since)],
    )
