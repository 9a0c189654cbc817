"""Someone who pastes the examples into a terminal, in a new clone."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from docs.pages import ROOT, commands
from support.processes import PATIENCE, wait_until

from dalsegno import Runs


class Reader:
    def __init__(self, home):
        self.home = home
        (home / "examples").symlink_to(ROOT / "examples")
        self.store = home / ".dalsegno/runs.db"
        settings = ("DALSEGNO_", "TEMPORAL_", "BANK_", "PG")
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
        self.variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._exports = []

    @property
    def runs(self):
        return Runs(self.store)

    def _shell(self, command):
        script = "\n".join([*self._exports, command])
        return {"args": ["bash", "-ec", script], "cwd": self.home, "env": self.variables}

    def enter(self, command, *, exit_code=0):
        """Run one line, and return its standard output. An `export` holds for the later lines."""
        if command.startswith("pip install "):  # the tests' environment has every extra
            return ""
        done = subprocess.run(**self._shell(command), capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == exit_code, f"$ {command}\n{done.stdout}{done.stderr}"
        if command.startswith("export "):
            self._exports.append(command)
        return done.stdout

    def paste(self, script):
        return [self.enter(command) for command in commands(script)]

    def paste_beside_a_worker(self, script):
        """After each line, give the worker the time that it needs."""
        for command in commands(script):
            self.enter(command)
            self.wait_for_the_worker()

    def wait_for_the_worker(self):
        def is_at_rest(run_id):
            return self.runs.events(run_id)[-1].type in ("run_parked", "run_finished")

        wait_until(lambda: all(is_at_rest(run.run_id) for run in self.runs.list()))

    def run_python(self, program):
        """Return all that it prints, on either stream."""
        (self.home / "example.py").write_text(program, encoding="utf-8")
        return self.enter("python example.py 2>&1")

    @contextmanager
    def serving(self, command, *, once_it_says=""):
        """Keep a command running in another terminal, and yield its first output."""
        with NamedTemporaryFile() as file:
            log = Path(file.name)
            process = subprocess.Popen(**self._shell(f"exec env {command}"), stdout=file, stderr=file)
            try:
                wait_until(lambda: process.poll() is not None or once_it_says in log.read_text())
                assert process.poll() is None
                yield log.read_text()
                process.terminate()
                process.wait(PATIENCE)
            finally:
                process.kill()
                process.wait()
                print(f"$ {command}\n{log.read_text()}")
