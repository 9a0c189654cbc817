import subprocess
import sys

import pytest
from real_processes import Child, environment
from trip_pipeline import World


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def fork():
    """Starts a `Child`. None outlives its test."""
    children = []

    def start(function, *arguments):
        children.append(Child(function, *arguments))
        return children[-1]

    yield start
    for child in children:
        child.end()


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
