"""Resolve the `store` option to a store."""

import os
import stat
import threading
from pathlib import Path
from weakref import WeakValueDictionary

from dalsegno.errors import ValidationError
from dalsegno.extras import require
from dalsegno.journal.postgres_url import is_postgres, without_secrets
from dalsegno.journal.sqlite import MEMORY, SQLiteStore
from dalsegno.journal.store import Store
from dalsegno.journal.working_folder import working_folder

_FOLDER, _FILE = ".dalsegno", "runs.db"
_PROJECT_MARKS = (".git", "pyproject.toml")

_CHOICES = f'Give a path, a postgresql:// URL or "{MEMORY}".'

Location = str | os.PathLike[str] | Store | None

_mutex = threading.Lock()
_in_use: WeakValueDictionary[str, Store] = WeakValueDictionary()


def _renew_mutex() -> None:
    global _mutex
    _mutex = threading.Lock()  # another thread may have held it at the fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_mutex)


class StoreHandle:
    """Resolves a location at each use, so `$DALSEGNO_STORE` and the working folder are not read at import.

    All handles on one file or URL share one store, so that their commits are grouped.
    """

    def __init__(self, location: Location) -> None:
        if not isinstance(location, str | os.PathLike | Store | None) or location == "":
            raise ValidationError(f"store is {location!r}. {_CHOICES}")
        self._location = location
        self._store: Store | None = None

    def get(self) -> Store:
        location = self._location or os.environ.get("DALSEGNO_STORE") or _default_path()
        if isinstance(location, Store):
            return location
        with _mutex:
            if location != MEMORY:
                self._store = _shared(os.fspath(location))
            elif self._store is None or self._store.location != MEMORY:
                self._store = SQLiteStore(MEMORY)
            return self._store


def printable_location(location: str) -> str:
    """Return the location without its password, for a message or a command to copy."""
    return without_secrets(location) if is_postgres(location) else location


def _default_path() -> Path:
    """Return the store's path in this project's nearest `.dalsegno` folder, or else in a new one."""
    start = working_folder.get()
    home = Path(os.path.expanduser("~")).resolve()  # noqa: PTH111, since Path.home raises if there is none
    for folder in (start, *start.parents):
        if folder == home:
            break
        if os.path.isdir(folder / _FOLDER):  # noqa: PTH112, since Path.is_dir raises in a forbidden folder
            if folder != start:
                _refuse_other_users_store(folder / _FOLDER)
            return folder / _FOLDER / _FILE
        if any(os.path.lexists(folder / mark) for mark in _PROJECT_MARKS):
            break
    return start / _FOLDER / _FILE


def _refuse_other_users_store(found: Path) -> None:
    """Refuse another user's store in a world-writable folder.

    Anybody could make `/tmp/.dalsegno`, and read the runs of all who work below `/tmp`.
    """
    is_public = found.parent.stat().st_mode & stat.S_IWOTH
    if is_public and hasattr(os, "geteuid") and found.lstat().st_uid != os.geteuid():
        raise ValidationError(
            f"The nearest store, {found}, is another user's, in a folder that anybody can write to. "
            f"Make a folder {_FOLDER} of your own, or set $DALSEGNO_STORE."
        )


def _absolute(path: Path) -> Path:
    return path if path.is_absolute() else working_folder.get() / path


def _shared(location: str) -> Store:
    scheme, is_url, _ = location.partition("://")
    if is_url and not is_postgres(location):
        raise ValidationError(f"There is no store for {scheme}:// URLs. {_CHOICES}")
    key = location if is_url else str(_absolute(Path(location).expanduser()).resolve())
    store = _in_use.get(key)
    if store is None or not store.is_usable():
        store = _in_use[key] = _postgres(key) if is_url else SQLiteStore(key)
    return store


def _postgres(url: str) -> Store:
    require("psycopg", extra="postgres")
    require("psycopg_pool", extra="postgres")
    from dalsegno.journal.postgres import PostgresStore

    return PostgresStore(url)
