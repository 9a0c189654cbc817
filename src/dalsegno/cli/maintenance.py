"""The commands that look after the store: prune and reindex."""

from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.terminal import print_json, say
from dalsegno.formatting import counted
from dalsegno.journal.filters import age
from dalsegno.runs import Runs


def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 30d, 12h or 2w.", show_default=False)],
    resumable: Annotated[bool, Option("--resumable", help="Also runs that could still go on.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how many.")] = False,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Delete completed and rolled-back runs that are old enough."""
    pruned = Runs(store).prune(age(older_than, "--older-than"), resumable=resumable, dry_run=dry_run)
    if as_json:
        print_json(pruned)
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(pruned), 'run')}.")


def reindex(store: options.StoreOption = None, as_json: options.JsonOption = False) -> None:
    """Rebuild the index behind runs, stats and the dashboard from the journals."""
    stored = Runs(store)
    stored.reindex()
    if as_json:
        print_json({"runs": stored.stats().runs})
    else:
        say(f"Indexed {counted(stored.stats().runs, 'run')}.")
