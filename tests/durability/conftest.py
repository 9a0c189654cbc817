import subprocess
import sys

import pytest
from support.processes import environment
from support.trip import World


@pytest.fixture
def _no_fsync():
    """These tests keep the store's own settings."""


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def python(tmp_path):
    """Starts a fresh interpreter, for tests of how a whole program starts and exits."""
    processes = []

    def start(*arguments, stdout=subprocess.PIPE):
        options = {"cwd": tmp_path, "env": environment(), "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, *arguments], stdout=stdout, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
