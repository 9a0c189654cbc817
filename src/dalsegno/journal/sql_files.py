"""The statements that keep each file once, for as long as any run uses it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dalsegno.journal.store import Append

if TYPE_CHECKING:
    from dalsegno.journal.sql import SQLConnection

SINCE_FORMAT = 2  # an older store gets these tables with its first new event


def file_schema(*, blob: str) -> list[str]:
    return [
        f"""CREATE TABLE IF NOT EXISTS files (
            sha256 TEXT PRIMARY KEY, uses BIGINT NOT NULL, data {blob} NOT NULL)""",
        "CREATE TABLE IF NOT EXISTS run_files (run_id TEXT, sha256 TEXT, PRIMARY KEY (run_id, sha256))",
    ]


def add_files(db: SQLConnection, appends: Iterable[Append]) -> None:
    """Counting a use locks the file's row, so no other transaction can delete it meanwhile."""
    uses = [(sha256, append.run_id, data) for append in appends for sha256, data in append.files.items()]
    for sha256, run_id, data in sorted(uses):
        db.execute("INSERT INTO run_files VALUES (?, ?)", [run_id, sha256])
        if not db.execute("UPDATE files SET uses = uses + 1 WHERE sha256 = ?", [sha256]).rowcount:
            db.execute(
                "INSERT INTO files VALUES (?, 1, ?) ON CONFLICT (sha256) DO UPDATE SET uses = files.uses + 1",
                [sha256, data],
            )


def release_files(db: SQLConnection, run_ids: Iterable[str]) -> None:
    hashes = []
    for run_id in run_ids:
        hashes += db.execute("DELETE FROM run_files WHERE run_id = ? RETURNING sha256", [run_id]).fetchall()
    db.executemany("UPDATE files SET uses = uses - 1 WHERE sha256 = ?", sorted(hashes))
    db.executemany("DELETE FROM files WHERE sha256 = ? AND uses = 0", hashes)
