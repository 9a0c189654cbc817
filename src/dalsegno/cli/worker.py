"""The commands of background execution: submit, worker and cancel."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.endings import Commands
from dalsegno.cli.targets import load, store_of
from dalsegno.cli.terminal import print_json, say, tell
from dalsegno.journal.locations import printable_location
from dalsegno.outputs import Status
from dalsegno.pipeline import DEFAULT_CONCURRENCY
from dalsegno.redacted_runs import RedactedRun
from dalsegno.runs import Runs
from dalsegno.workers import Worker
from dalsegno.workers.service import DEFAULT_DRAIN

TemporalAddress = Annotated[
    str | None,
    Option("--temporal", metavar="ADDRESS", help="Temporal's host:port. The store must be PostgreSQL."),
]


def submit(
    target: options.TargetArgument,
    inputs: options.Inputs = None,
    run_id: Annotated[
        str | None, Option(metavar="ID", help="Name the run. Submitting it again changes nothing.")
    ] = None,
    labels: options.Labels = None,
    temporal: TemporalAddress = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Record a run for a worker to take, and print its id."""
    given, tags = options.pairs(inputs, "-i"), options.pairs(labels, "--label")
    pipeline = load(target, store)
    if temporal is None:
        run_id = pipeline.submit(given, run_id=run_id, labels=tags)
    else:
        from dalsegno.workers.temporal import Temporal

        with worker_log():
            run_id = Temporal(temporal).submit(pipeline, given, run_id=run_id, labels=tags)
    run = pipeline.runs.get(run_id)
    if as_json:
        print_json(run.to_dict())
        return
    say(run_id)
    commands = Commands(store_of(pipeline, None), target)
    if run.status is Status.FINISHED:
        tell(f"It has already ended: {run.exit_reason}. To see it:\n  {commands.line('show', run_id)}", "dim")
    else:
        via = ["--temporal", temporal] if temporal else []
        tell(
            f"Submitted. If no worker is running, start one:\n  {commands.line('worker', target, *via)}",
            "dim",
        )


def worker(
    target: options.TargetArgument,
    concurrency: Annotated[int, Option(min=1, help="Runs at once.")] = DEFAULT_CONCURRENCY,
    drain: Annotated[
        float, Option(min=0, metavar="SECONDS", help="How long runs get to end after SIGTERM or Ctrl-C.")
    ] = DEFAULT_DRAIN,
    temporal: TemporalAddress = None,
    store: options.StoreOption = None,
) -> None:
    """Take the pipeline's submitted, interrupted and answered runs, until stopped."""
    pipeline = load(target, store)
    with worker_log() as log, redirect_stdout(sys.stderr):
        if store and printable_location(store) != store:
            log.warning("`ps` shows the password in --store. Give it in $PGPASSWORD or $DALSEGNO_STORE.")
        if temporal is None:
            Worker(pipeline, concurrency=concurrency, drain=drain).run()
        else:
            from dalsegno.workers.temporal import TemporalWorker

            TemporalWorker(pipeline, temporal, concurrency=concurrency, drain=drain).run()
        log.info("Stopped.")


def cancel(
    run: options.RunId,
    by: options.By = None,
    temporal: TemporalAddress = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """End a run early, or dismiss an ended run's escalation. It stays resumable."""
    runs = Runs(store)
    if temporal is None:
        before = runs.get(runs.find(run))
        after = runs.cancel(before.run_id, by=by)
    else:
        from dalsegno.workers.temporal.client import Temporal, require_postgres

        require_postgres(runs.store)
        before = runs.get(runs.find(run))
        with worker_log():
            after = Temporal(temporal).cancel(runs, before.run_id, by=by)
    if as_json:
        print_json(after.to_dict())
        return
    what = "Asked its process to stop." if after.status is Status.RUNNING else "Cancelled."
    if before.status is Status.FINISHED:
        what = f"It had already ended: {before.exit_reason}."
        if before.needs_human_review and not after.needs_human_review:
            what += " Its escalation is dismissed."
    shown = RedactedRun.read(runs, after.run_id)
    commands = Commands.for_run(store, shown).next_for(after, shown.resume_choices)
    say("\n  ".join([f"{what} To go on:" if commands else what, *commands]))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(self.format(record), "yellow" if record.levelno >= logging.WARNING else "")


@contextmanager
def worker_log() -> Iterator[logging.Logger]:
    """Show the worker's log and the webhook's, unless the pipeline's file has set logging up itself."""
    logs = [logging.getLogger(f"dalsegno.{name}") for name in ("worker", "webhook")]
    handler = _ConsoleHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    if not logging.getLogger().handlers:
        for log in logs:
            log.setLevel(logging.INFO)
            log.addHandler(handler)
    try:
        yield logs[0]
    finally:
        logs[0].removeHandler(handler)  # the webhook may still log as the process exits
