"""The commands that look at runs: runs, show, stats and reindex."""

from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.endings import Commands, print_ending
from dalsegno.cli.terminal import console, preview, print_json, say, status_text, styled
from dalsegno.cli.tree import run_tree
from dalsegno.formatting import NEEDS, counted, spent
from dalsegno.outputs import ExitReason, FailureCount, Need, RunSummary, Status
from dalsegno.redacted_runs import RedactedRun, redacted
from dalsegno.runs import Runs

PAGE = 30


def runs(
    status: Annotated[Status | None, Option(case_sensitive=False, show_default=False)] = None,
    exit_reason: Annotated[ExitReason | None, Option(case_sensitive=False, show_default=False)] = None,
    need: Annotated[Need | None, Option(case_sensitive=False, help="What holds them up.")] = None,
    labels: options.Labels = None,
    limit: Annotated[int | None, Option(min=1, help=f"By default {PAGE}, or all with --json.")] = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List runs, newest first."""
    stored, page = Runs(store), limit or PAGE
    found = stored.list(
        status=status,
        exit_reason=exit_reason,
        need=need,
        labels=options.pairs(labels, "--label"),
        limit=limit if as_json else page + 1,
    )
    if as_json:
        print_json([run.to_dict() for run in found])
        return
    if not found:
        say(
            f"No {'such ' if status or exit_reason or need or labels else ''}runs in {stored.store.location}."
        )
        return
    _print_table(redacted(found[:page]))
    if len(found) > page:
        say("There are more. Raise --limit, or filter.")


def _print_table(found: list[RunSummary]) -> None:
    """Print the runs. A narrow terminal cuts the cause, but never an id, which people copy."""
    screen = console()
    ids, names = max(len(run.run_id) for run in found), max(8, *(len(run.pipeline) for run in found))
    screen.print(
        styled(f"{'RUN':{ids}}  {'PIPELINE':{names}}  {'STARTED':16}  STATE", "bold"), soft_wrap=True
    )
    for run in found:
        row = styled(
            f"{run.run_id:{ids}}  {run.pipeline:{names}}  {run.started_at.astimezone():%Y-%m-%d %H:%M}  "
        )
        row += status_text(run)
        room = screen.width - row.cell_len - 2 if screen.is_terminal else 100
        if run.cause and room >= 20:
            row += styled(f"  {preview(run.cause, room)}", "dim")
        screen.print(row, soft_wrap=True)


def show(
    run: options.RunId,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Add arguments, results and tracebacks.")
    ] = False,
    all_steps: Annotated[bool, Option("--all", help="Show every step of a long workflow.")] = False,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Draw a run as a tree: tasks or steps, attempts, waits, fallbacks, tokens, cost and the ending."""
    stored = Runs(store)
    shown = RedactedRun.read(stored, stored.find(run))
    if as_json:
        print_json(shown.to_dict())
        return
    screen = console()
    screen.print(run_tree(shown, verbose=verbose, all_steps=all_steps))
    if not shown.run.is_complete:
        print_ending(screen, shown, Commands(store))


def stats(
    last: Annotated[
        str | None, Option(metavar="AGE", help="Only the runs started in this time, such as 24h or 7d.")
    ] = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Count the runs by state, their failures by kind and source, and what they spent."""
    totals = Runs(store).stats(options.age(last, "--last") if last else None)
    if as_json:
        print_json(totals.to_dict())
        return
    floor = "" if totals.usage == totals.known_usage else "at least "
    say(f"{counted(totals.runs, 'run')} · {floor}{spent(totals.known_usage)}")
    unfinished = {status: count for status, count in totals.by_status.items() if status != Status.FINISHED}
    _print_counts(totals.by_exit_reason | unfinished)
    held_up = {NEEDS[Need(need)]: count for need, count in totals.by_need.items()}
    _print_counts({"degraded": totals.degraded} | held_up, "Of these")
    if totals.failures:
        _print_failures(totals.failures)


def _print_counts(counts: dict[str, int], title: str = "") -> None:
    if title and any(counts.values()):
        say(f"\n{title}")
    for name, count in counts.items():
        if count:
            say(f"{count:>9,}  {name}")


def _print_failures(failures: list[FailureCount]) -> None:
    shown = failures[:PAGE]
    width = max(len("FAILURE"), *(len(each.kind) for each in shown))
    say(f"\n{'FAILURE':{width}}  NOT RECOVERED  RECOVERED  OF")
    for each in shown:
        say(f"{each.kind:{width}}  {each.unrecovered:13,}  {each.recovered:9,}  {each.origin} {each.source}")
    if failures[PAGE:]:
        say("There are more. --json has them all.")


def reindex(store: options.StoreOption = None, as_json: options.JsonOption = False) -> None:
    """Rebuild the index behind runs, stats and the dashboard from the journals."""
    stored = Runs(store)
    stored.reindex()
    if as_json:
        print_json({"runs": stored.stats().runs})
    else:
        say(f"Indexed {counted(stored.stats().runs, 'run')}.")
