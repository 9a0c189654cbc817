"""Real `dalsegno worker` processes on the pipeline in chores.py, and what they did."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from support.processes import PATIENCE, environment
from workers import chores

EACH_ONCE = ["plan", "charge", "look", "ship"]


@contextmanager
def in_background(worker):
    """Run a worker of this process for the length of the block."""
    with ThreadPoolExecutor() as pool:
        running = pool.submit(worker.run)
        try:
            yield worker
        finally:
            worker.stop()
            running.result(PATIENCE)


class Crew:
    def __init__(self, home, store, *options, module=chores):
        self.home, self._options, self._module = home, options, module
        self.ensemble = replace(module.ensemble, store=store)
        self.runs = self.ensemble.runs
        self.environment = environment() | {"DALSEGNO_STORE": store}
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self.workers:
            worker.kill()
            worker.wait()
            print(f"Worker {worker.pid}:", self.log(worker)[-3_000:], sep="\n")

    def _words(self, *words):
        return [sys.executable, "-m", "dalsegno", *words, *self._options]

    def command(self, *words):
        where = {"cwd": self.home, "env": self.environment}
        return subprocess.run(self._words(*words), **where, capture_output=True, text=True, timeout=PATIENCE)

    def start(self, *options):
        with (self.home / f"{len(self.workers)}.log").open("w") as log:
            words = self._words("worker", self._module.__file__, *options)
            worker = subprocess.Popen(words, cwd=self.home, env=self.environment, stdout=log, stderr=log)
        self.workers.append(worker)
        return worker

    def ready(self, *workers):
        until(lambda: all("Working on" in self.log(worker) for worker in workers))
        return workers

    def log(self, worker):
        return (self.home / f"{self.workers.index(worker)}.log").read_text()

    def submit(self, run_id, **inputs):
        return self.ensemble.submit({"order": run_id, **inputs}, run_id=run_id)

    def let_go(self):
        (self.home / "go").touch()

    def ledger(self):
        """Each call so far, as its run, its name and its process."""
        path = self.home / "ledger"
        return [tuple(line.split()) for line in path.read_text().splitlines()] if path.exists() else []

    def calls(self, run_id):
        return [name for run, name, _ in self.ledger() if run == run_id]

    def inside(self, run_id, name):
        """Wait until the run has made that call, and return the worker that made it."""
        until(lambda: name in self.calls(run_id))
        pid = [pid for *call, pid in self.ledger() if call == [run_id, name]][-1]
        return next(worker for worker in self.workers if worker.pid == int(pid))

    def ending(self, run_id):
        """Wait for an ending that is on record, not one that a reader foresees."""
        until(lambda: self.runs.events(run_id)[-1].type == "run_finished")
        return self.runs.get(run_id)

    def parked(self, run_id):
        until(lambda: self.runs.events(run_id)[-1].type == "run_parked")
        return self.runs.get(run_id).pending_reviews[0]


def until(condition, patience=PATIENCE):
    """Polls gently, since a condition here often reads a store."""
    give_up = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < give_up, "What the test waits for never came about."
        time.sleep(0.1)
