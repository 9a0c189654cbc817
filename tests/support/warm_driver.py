"""Imported by the process that forks the children, so that none of them pays for imports and schemas."""

import gc
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import hypothesis.strategies  # noqa: F401
import pytest  # noqa: F401

import dalsegno.api  # noqa: F401
import support.command  # noqa: F401
from dalsegno.cli import build_app
from support.trip import World, see_through, trip

build_app()

with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:  # its event loop ends with it
    pool.submit(see_through, trip(World(folder), ":memory:"), World(folder)).result()

for thread in threading.enumerate():  # only a process with one thread is safe to fork
    if thread is not threading.current_thread():
        thread.join()

gc.freeze()  # or a collection in a child would copy every page of this heap
