"""The command that serves the dashboard."""

import os
import sys
from contextlib import redirect_stdout, suppress
from typing import Annotated

from typer import Argument, Option

from dalsegno.cli import options
from dalsegno.cli.targets import load
from dalsegno.cli.terminal import print_json, say, tell
from dalsegno.cli.worker import worker_log
from dalsegno.runs import Runs

DEFAULT_PORT = 8347
TOKEN_VARIABLE = "DALSEGNO_UI_TOKEN"
METRICS_TOKEN_VARIABLE = "DALSEGNO_METRICS_TOKEN"


def ui(
    target: Annotated[
        str | None, Argument(help="Also run a worker for this pipeline.", show_default=False)
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = DEFAULT_PORT,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Serve the dashboard, the review inbox and /metrics on 127.0.0.1.

    $DALSEGNO_METRICS_TOKEN is a token for Prometheus, which reads /metrics and nothing else.
    """
    from dalsegno.dashboard import Dashboard
    from dalsegno.workers import Worker

    worker = Worker(load(target, store)) if target else None
    if worker:
        worker.pipeline.check()
    runs = worker.pipeline.runs if worker else Runs(store)
    runs.list(limit=1)  # a store that can't be read is better refused here than on every page
    token = os.environ.get(TOKEN_VARIABLE) or None
    metrics_token = os.environ.get(METRICS_TOKEN_VARIABLE) or None
    dashboard = Dashboard(runs, port=port, token=token, metrics_token=metrics_token, worker=worker)

    with dashboard, suppress(KeyboardInterrupt):
        # A token that outlives this process is kept out of whatever logs its output.
        link = f"{dashboard.url}/?token=${TOKEN_VARIABLE}" if token else dashboard.link
        tell(f"Serving {runs.store.location}. Ctrl-C stops it.")
        if as_json:
            print_json({"link": link})
        else:
            say(link)
        if worker:
            with worker_log(), redirect_stdout(sys.stderr):
                worker.run()
        else:
            dashboard.wait()
