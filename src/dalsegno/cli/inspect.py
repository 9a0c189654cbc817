"""The commands that look at many runs: runs and stats."""

from datetime import datetime
from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.filters import with_filters
from dalsegno.cli.terminal import console, preview, print_json, say, status_text, styled
from dalsegno.formatting import NEEDS, counted, dollars, progress, total_spent
from dalsegno.journal.filters import Filters, age
from dalsegno.outputs import FailureCount, Need, RunSummary, Stats, Status
from dalsegno.redacted_records import redacted
from dalsegno.runs import Runs

PAGE = 30
_LONGEST_NAME = 24


@with_filters
def runs(
    filters: Filters,
    limit: Annotated[int | None, Option(min=1, help=f"By default {PAGE}, or all with --json.")] = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """List runs, newest first."""
    stored, page = Runs(store), limit or PAGE
    found = stored.list(**filters, limit=limit if as_json else page + 1)
    if as_json:
        print_json([run.to_dict() for run in found])
        return
    if not found:
        say(f"No {'such ' if filters else ''}runs in {stored.store.location}.")
        return
    _print_table(redacted(found[:page]))
    if filters:
        _print_totals(stored.stats(**filters), filters)
    if len(found) > page:
        say("There are more. Raise --limit, or filter.")


def _print_table(found: list[RunSummary]) -> None:
    """Print the runs. A narrow terminal cuts the cause, but never an id, which people copy."""
    screen, pipelines = console(), [preview(run.pipeline, _LONGEST_NAME) for run in found]
    ids, names = max(len(run.run_id) for run in found), max(8, *map(len, pipelines))
    header = f"{'RUN':{ids}}  {'PIPELINE':{names}}  {'STARTED':16}  {'COST':>9}  STATE"
    screen.print(styled(header, "bold"), soft_wrap=True)
    for run, pipeline in zip(found, pipelines, strict=True):
        cost = "unknown" if run.usage.cost is None else dollars(run.usage.cost)
        row = styled(f"{run.run_id:{ids}}  {pipeline:{names}}  {_minute(run.started_at)}  {cost:>9}  ")
        row += status_text(run)
        if run.labels:
            row += styled(f"  {preview(' '.join(map('='.join, run.labels.items())))}", "cyan")
        why = " ".join(filter(None, [run.cause, run.degraded_by and f"Degraded at {run.degraded_by}"]))
        room = screen.width - row.cell_len - 2 if screen.is_terminal else 200
        if why and room >= 40:
            row += styled(f"  {preview(why, room)}", "dim")
        elif why:
            row += styled(f"\n  {preview(why, screen.width - 2)}", "dim")
        screen.print(row, soft_wrap=True)


def _minute(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def _print_totals(totals: Stats, filters: Filters) -> None:
    say(f"{counted(totals.runs, 'run')} · {total_spent(totals)}")
    if totals.runs and ("batch" in filters or "batch" in (filters.get("labels") or ())):
        say(progress(totals))


@with_filters
def stats(
    filters: Filters,
    last: Annotated[
        str | None, Option(metavar="AGE", help="Only what started or failed in 1h, 24h, 7d and so on.")
    ] = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Count the runs by state, their failures by kind and source, and what they spent."""
    totals = Runs(store).stats(age(last, "--last") if last else None, **filters)
    if as_json:
        print_json(totals.to_dict())
        return
    _print_totals(totals, filters)
    unfinished = {status: count for status, count in totals.by_status.items() if status != Status.FINISHED}
    _print_counts(totals.by_exit_reason | unfinished)
    held_up = {NEEDS[Need(need)]: count for need, count in totals.by_need.items()}
    retrying = {f"retrying after a failure of {source}": n for source, n in totals.retrying.items()}
    _print_counts({"degraded": totals.degraded} | held_up | retrying, "Of these")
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
    sources = [f"{each.origin} {each.source}" for each in shown]
    room = max(map(len, sources))
    say(f"\n{'FAILURE':{width}}  NOT RECOVERED  RECOVERED  {'OF':{room}}  {'FIRST':16}  LAST")
    for each, source in zip(shown, sources, strict=True):
        counts = f"{each.unrecovered:13,}  {each.recovered:9,}"
        times = f"{_minute(each.first_at)}  {_minute(each.last_at)}"
        say(f"{each.kind:{width}}  {counts}  {source:{room}}  {times}")
    if failures[PAGE:]:
        say("There are more. --json has them all.")
