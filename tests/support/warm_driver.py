"""Imported by the process that forks the children, so that none of them pays for imports and schemas."""

import tempfile
import threading

import pytest  # noqa: F401

import dalsegno.api
import dalsegno.cli.run  # noqa: F401
from support.trip import World, see_through, trip

with tempfile.TemporaryDirectory() as folder:
    see_through(trip(World(folder), ":memory:"), World(folder))

for thread in threading.enumerate():  # only a process with one thread is safe to fork
    if thread is not threading.current_thread():
        thread.join()
