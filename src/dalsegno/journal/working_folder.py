"""Track the folder against which a relative path, or the default store, is resolved."""

import os
import threading
from contextlib import suppress
from pathlib import Path

from dalsegno.errors import StoreError


class WorkingFolder:
    """The process's working folder, apart from changes that are made while a run is live.

    Otherwise a tool's `os.chdir` would send later runs, and its own run's resume, to an empty store.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._owners: set[str] = set()
        self._before_runs: Path | None = None
        self._after_runs: Path | None = None

    def get(self) -> Path:
        with self._mutex:
            if folder := self._folder():
                return folder
        raise StoreError("The working folder no longer exists. Change to another, or give the store's path.")

    def run_started(self, owner: str) -> None:
        with self._mutex:
            self._before_runs = self._folder()
            self._owners.add(owner)

    def run_ended(self, owner: str) -> None:
        with self._mutex:
            self._owners.discard(owner)
            self._after_runs = _actual()

    def after_fork(self) -> None:
        """End the parent's runs in a forked child, and replace the mutex, which a thread may have held."""
        self._mutex = threading.Lock()
        for owner in list(self._owners):
            self.run_ended(owner)

    def _folder(self) -> Path | None:
        actual = _actual()
        return self._before_runs if self._owners or actual == self._after_runs else actual


def _actual() -> Path | None:
    with suppress(OSError):
        return Path.cwd()
    return None


working_folder = WorkingFolder()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=working_folder.after_fork)
