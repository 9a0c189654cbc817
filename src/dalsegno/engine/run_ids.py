"""Derive the run id of each item of a batch."""

import sqlite3
from collections.abc import Callable
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.spec.data import digest
from dalsegno.validation import Validator

ItemKey = str | Callable[[Any], object] | None


class RunIds:
    """Gives each item a run id that ignores its position. The ids seen are on disk, to keep memory flat."""

    def __init__(self, pipeline: str, key: ItemKey, batch: str | None) -> None:
        self._prefix, self._key = f"{pipeline}:{batch}:" if batch else f"{pipeline}-", key
        self._seen = sqlite3.connect("", check_same_thread=False)
        self._seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID")

    def close(self) -> None:
        self._seen.close()

    def of(self, item: dict[str, Any]) -> str:
        first_id, occurrence = self.count(item)
        return first_id if occurrence == 1 else f"{first_id}-{occurrence}"

    def count(self, item: dict[str, Any]) -> tuple[str, int]:
        """Return the run id of the first item that is equal to this one, and how many there have been."""
        run_id = f"{self._prefix}{digest(item)[:20] if self._key is None else self._key_of(item)}"
        with Validator() as problems:
            problems.identifier("the run id from its key", run_id)
        (times,) = self._seen.execute(
            "INSERT INTO seen VALUES (?, 1) ON CONFLICT (id) DO UPDATE SET times = times + 1 RETURNING times",
            [run_id],
        ).fetchone()
        if times > 1 and self._key is not None:
            raise ValidationError(
                f"An earlier item has the same key, and so the run {run_id!r}. Make the keys unique."
            )
        return run_id, times

    def _key_of(self, item: dict[str, Any]) -> object:
        try:
            key = self._key(item) if callable(self._key) else item.get(str(self._key))
        except Exception as error:
            raise ValidationError(f"The key function raised {error!r}. Fix it or the item.") from None
        if key is None or key == "":
            what = "key" if callable(self._key) else f"field {self._key!r}"
            raise ValidationError(f"The item's {what} is missing or empty. Give every item one.")
        return key
