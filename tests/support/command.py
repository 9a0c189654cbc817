"""Two ways to run the `dalsegno` command as a process. Both return a `CompletedProcess`."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from dalsegno.cli import main
from support.processes import Child

COMMAND = [sys.executable, "-m", "dalsegno"]


def fresh(words):
    """In a new interpreter, which also shows that the command imports what it needs and exits."""
    return subprocess.run([*COMMAND, *words], capture_output=True, text=True, stdin=subprocess.DEVNULL)


def forked(words):
    """In a child of the warm driver, which saves the imports."""
    with TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        child = Child(_main, words, dict(os.environ), streams)
        try:
            return subprocess.CompletedProcess(words, child.result(), *(path.read_text() for path in streams))
        finally:
            child.end()


def _main(words, variables, streams):
    os.environ.clear()
    os.environ.update(variables)
    for number, path in enumerate(streams, start=1):
        with path.open("w") as file:
            os.dup2(file.fileno(), number)
    sys.argv = ["dalsegno", *words]
    try:
        main()
    except SystemExit as ending:
        return ending.code
