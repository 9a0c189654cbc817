"""The command that turns a run into a recording."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from dalsegno.cli import options
from dalsegno.cli.terminal import print_json, say
from dalsegno.runs import Runs


def export(
    run: options.RunId,
    file: Annotated[Path, Argument(help="Where to write the recording, as JSON.", show_default=False)],
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write a redacted recording of a run, for a test to replay."""
    runs = Runs(store)
    run_id = runs.find(run)
    runs.export(run_id, file)
    if as_json:
        print_json({"run_id": run_id, "file": str(file)})
    else:
        say(f"Wrote run {run_id} to {file}. Secrets are redacted, and personal data is not.")
        say(f"Play it with dalsegno.testing.replay({str(file)!r}, pipeline).")
