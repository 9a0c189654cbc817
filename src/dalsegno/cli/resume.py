"""The commands that deal with runs which have ended, one or all that match: resume and dismiss."""

from collections import Counter
from typing import Annotated

from typer import Argument, Exit, Option

from dalsegno.cli import options
from dalsegno.cli.endings import Commands, exit_code, worst_exit_code
from dalsegno.cli.filters import with_filters
from dalsegno.cli.run import run_and_report
from dalsegno.cli.targets import load, store_of
from dalsegno.cli.terminal import (
    preview,
    print_json,
    say,
    status_text,
    stdout_reserved,
    tell,
)
from dalsegno.engine.batch_budget import RAISE_THE_BUDGET
from dalsegno.engine.program import OnChange
from dalsegno.errors import ValidationError
from dalsegno.formatting import RESTART, counted, left_out_text
from dalsegno.journal.filters import Filters
from dalsegno.outputs import EnsembleOutput
from dalsegno.pipeline import DEFAULT_CONCURRENCY, Pipeline
from dalsegno.redacted_runs import RedactedRun
from dalsegno.runs import Runs

DryRun = Annotated[bool, Option("--dry-run", help="With --all: only say which runs it would take.")]


@with_filters
def resume(
    filters: Filters,
    target: options.TargetArgument,
    run: Annotated[str | None, Argument(metavar="RUN", help="A run's id, or a unique prefix.")] = None,
    every: Annotated[
        bool, Option("--all", help="Each matching run that has ended and needs no decision.")
    ] = False,
    concurrency: Annotated[int, Option(min=1, help="With --all: runs at once.")] = DEFAULT_CONCURRENCY,
    dry_run: DryRun = False,
    from_task: Annotated[
        str | None, Option("--from", metavar="TASK", help="Redo it and its dependants.")
    ] = None,
    repeat_effects: Annotated[bool, Option("--repeat-effects", help="Let --from redo side effects.")] = False,
    retry_unknown: Annotated[bool, Option("--retry-unknown", help="Make the unsettled calls again.")] = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Try a workflow's failed and rejected steps again.")
    ] = False,
    waive: Annotated[
        list[str] | None,
        Option(metavar="CALL", help="Pass over a side effect that a workflow no longer has."),
    ] = None,
    on_change: options.OnChangeOption = None,
    strict: options.Strict = False,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Go on from where a run stopped. Nothing that is recorded is done again."""
    if every == (run is not None) or (not every and (filters or dry_run)):
        raise ValidationError("Name one run, or give --all with any filters and --dry-run.")
    if every and (from_task or repeat_effects or retry_unknown or waive):
        raise ValidationError(
            "--from, --repeat-effects, --retry-unknown and --waive can repeat a side effect, so each is a "
            "decision about one run. Leave them out of --all."
        )
    pipeline = load(target, store)
    if run is None:
        outputs = _resume_all(pipeline, filters, dry_run, concurrency, on_change, retry_failed, as_json)
        codes = {exit_code(output, strict=strict) for output in outputs}
        raise Exit(worst_exit_code(codes))
    run_id = pipeline.runs.find(run)

    def advance(watched: Pipeline) -> EnsembleOutput:
        return watched.resume(
            run_id,
            from_task=from_task,
            repeat_effects=repeat_effects,
            retry_unknown=retry_unknown,
            retry_failed=retry_failed,
            waive=waive or (),
            on_change=on_change,
        )

    run_and_report(pipeline, run_id, advance, Commands(store_of(pipeline, store), target), strict, as_json)


def _resume_all(
    pipeline: Pipeline,
    filters: Filters,
    dry_run: bool,
    concurrency: int,
    on_change: OnChange,
    retry_failed: bool,
    as_json: bool,
) -> list[EnsembleOutput]:
    selection = pipeline.resumable(**filters)
    count = f"{'Would resume' if dry_run else 'Resuming'} {counted(len(selection.runs), 'run')}."
    tell("\n".join(filter(None, [count, left_out_text(selection), RESTART * selection.has_bad_key])))
    if dry_run:
        _print_ids([*selection.runs], as_json)
        return []
    with stdout_reserved():
        outputs = pipeline.resume_all(
            selection, concurrency=concurrency, on_change=on_change, retry_failed=retry_failed
        )
    _report(pipeline.runs, outputs, len(selection.runs), as_json)
    return outputs


def _report(runs: Runs, outputs: list[EnsembleOutput], selected: int, as_json: bool) -> None:
    shown = [RedactedRun.of(runs.store, output) for output in outputs]
    if as_json:
        print_json([each.to_dict() for each in shown])
    else:
        for run in (each.run for each in shown):
            say(f"{run.run_id}  {status_text(run).plain}  {preview(run.cause or '', 300)}".strip())
    endings = Counter[str](output.exit_reason or output.status for output in outputs)
    endings["left alone, since they had changed"] = selected - len(outputs)
    if selected:
        tell(", ".join(f"{count:,} {ending}" for ending, count in endings.items() if count))
    if capped := sum(output.next_step == RAISE_THE_BUDGET for output in outputs):
        tell(f"A batch's cap held back {counted(capped, 'run')}. Give `run --each` a higher --max-cost.")


@with_filters
def dismiss(
    filters: Filters,
    every: Annotated[bool, Option("--all", help="Each matching run that is escalated.")] = False,
    dry_run: DryRun = False,
    by: options.By = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Dismiss the escalation of all runs that match. They stay resumable."""
    if not every:
        raise ValidationError("Give --all, with any filters. `dalsegno cancel RUN` dismisses one run.")
    runs = Runs(store)
    selection = runs.escalated(**filters)
    ids = [*selection.runs] if dry_run else runs.dismiss_all(selection, by=by)
    _print_ids(ids, as_json)
    tell(f"{'Would dismiss' if dry_run else 'Dismissed'} {counted(len(ids), 'run')}.")


def _print_ids(ids: list[str], as_json: bool) -> None:
    if as_json:
        print_json(ids)
    elif ids:
        say("\n".join(ids))
