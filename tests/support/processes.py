"""Real processes for tests to kill, freeze and race. Each is forked from one warm, single-threaded driver."""

import multiprocessing
import os
import runpy
import signal
import time
import traceback
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

PATIENCE = 60  # seconds; only a failing test waits this long
TESTS = Path(__file__).parents[1]


def environment():
    """For a process that imports the helper modules."""
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(TESTS)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@cache
def _driver():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.warm_driver"])
    with mock.patch.dict(os.environ, environment()):
        forkserver.ensure_running()
    return context


def _serve(file, name, arguments, pipe):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        pipe.send((runpy.run_path(file)[name](*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


class Child:
    """Calls a top-level function of a test file in a process of its own."""

    def __init__(self, function, *arguments):
        self._pipe, theirs = _driver().Pipe(duplex=False)
        where = function.__code__.co_filename, function.__name__
        self._process = _driver().Process(target=_serve, args=[*where, arguments, theirs])
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    @property
    def has_answered(self):
        return self._pipe.poll()

    def send(self, number):
        with suppress(ProcessLookupError):
            if self._process.is_alive():
                os.kill(self.pid, number)

    def result(self):
        assert self._pipe.poll(PATIENCE), "The child neither answered nor ended."
        value, error = self._pipe.recv()
        assert error is None, error
        assert self.exit_code() == 0
        return value

    def exit_code(self):
        self._process.join(PATIENCE)
        return self._process.exitcode

    def end(self):
        self._process.kill()
        self._process.join()
        self._process.close()
        self._pipe.close()


def die():
    os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(PATIENCE)


def wait_until(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "What the test waits for never came about."
        time.sleep(0.01)


def wait_for(world, line):
    wait_until(lambda: line in world.lines())
