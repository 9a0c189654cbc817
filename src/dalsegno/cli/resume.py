"""The resume command."""

from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.endings import Commands
from dalsegno.cli.run import run_and_report, store_of
from dalsegno.cli.targets import load
from dalsegno.outputs import EnsembleOutput
from dalsegno.pipeline import Pipeline


def resume(
    target: options.Target,
    run: options.RunId,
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
    pipeline = load(target, store)
    run_id = pipeline.runs.find(run)

    def advance(e: Pipeline) -> EnsembleOutput:
        return e.resume(
            run_id,
            from_task=from_task,
            repeat_effects=repeat_effects,
            retry_unknown=retry_unknown,
            retry_failed=retry_failed,
            waive=waive or (),
            on_change=on_change,
        )

    run_and_report(pipeline, run_id, advance, Commands(store_of(pipeline, store), target), strict, as_json)
