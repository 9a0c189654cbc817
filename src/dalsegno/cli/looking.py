"""The commands that look at runs: runs, show and stats."""

from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.endings import Commands, print_ending
from dalsegno.cli.targets import pairs
from dalsegno.cli.terminal import console, counted, preview, print_json, say, spent, standing, styled
from dalsegno.cli.tree import run_tree
from dalsegno.outputs import ExitReason, RunSummary, Status
from dalsegno.runs import Runs

PAGE = 30


def runs(
    status: Annotated[Status | None, Option(case_sensitive=False, show_default=False)] = None,
    exit_reason: Annotated[ExitReason | None, Option(case_sensitive=False, show_default=False)] = None,
    labels: options.Labels = None,
    limit: Annotated[int | None, Option(min=1, help=f"By default {PAGE}, or all with --json.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List runs, newest first."""
    door, page = Runs(store), limit or PAGE
    found = door.list(
        status=status,
        exit_reason=exit_reason,
        labels=pairs(labels, "--label"),
        limit=limit if as_json else page + 1,
    )
    if as_json:
        print_json([run.to_dict() for run in found])
        return
    if not found:
        say(f"No {'such ' if status or exit_reason or labels else ''}runs in {door.store.location}.")
        return
    _print_table(found[:page])
    if len(found) > page:
        say("There are more. Raise --limit, or filter.")


def _print_table(found: list[RunSummary]) -> None:
    """Ids are never cut or wrapped, since they are there to be copied. A narrow terminal cuts the cause."""
    screen = console()
    ids, names = max(len(run.run_id) for run in found), max(8, *(len(run.pipeline) for run in found))
    screen.print(
        styled(f"{'RUN':{ids}}  {'PIPELINE':{names}}  {'STARTED':16}  STATE", "bold"), soft_wrap=True
    )
    for run in found:
        row = styled(
            f"{run.run_id:{ids}}  {run.pipeline:{names}}  {run.started_at.astimezone():%Y-%m-%d %H:%M}  "
        )
        row += standing(run)
        room = screen.width - row.cell_len - 2 if screen.is_terminal else 100
        if run.cause and room >= 20:
            row += styled(f"  {preview(run.cause, room)}", "dim")
        screen.print(row, soft_wrap=True)


def show(
    run: options.RunId,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Add arguments, results and tracebacks.")
    ] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Draw a run as a tree: tasks, attempts, waits, fallbacks, tokens, cost and the ending."""
    door = Runs(store)
    output = door.get(door.find(run))
    if as_json:
        print_json(output.to_dict())
        return
    screen = console()
    screen.print(run_tree(output, door.events(output.run_id), verbose=verbose))
    if not output.is_complete:
        print_ending(screen, output, Commands(store))


def stats(store: options.Store = None, as_json: options.Json = False) -> None:
    """Count the runs by how they stand, and add up what they spent."""
    totals = Runs(store).stats()
    if as_json:
        print_json(totals.to_dict())
        return
    say(f"{counted(totals.runs, 'run')} · {spent(totals.usage)}")
    unfinished = {status: count for status, count in totals.by_status.items() if status != Status.FINISHED}
    labelled = {"degraded": totals.degraded, "need review": totals.needs_human_review}
    for name, count in (totals.by_exit_reason | unfinished | labelled).items():
        say(f"{count:>9,}  {name}")
