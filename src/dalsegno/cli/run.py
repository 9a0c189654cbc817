"""The commands that need the pipeline's code: run, rollback and check."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from dalsegno.cli import options
from dalsegno.cli.each import BatchOptions, run_batch_file
from dalsegno.cli.endings import Commands, exit_code, print_ending
from dalsegno.cli.progress import ProgressPrinter
from dalsegno.cli.reviewer import TerminalReviewer, has_terminal
from dalsegno.cli.targets import load, store_of
from dalsegno.cli.terminal import console, print_json, say, stdout_reserved, tell
from dalsegno.engine.signals import GRACE
from dalsegno.ensemble import Ensemble
from dalsegno.errors import (
    RunMismatchError,
    RunNotFoundError,
    StoreError,
    TaskExecutionError,
    ValidationError,
    saved_tasks,
)
from dalsegno.failures import redact_output
from dalsegno.formatting import counted
from dalsegno.outputs import EnsembleOutput, TaskOutput
from dalsegno.pipeline import DEFAULT_CONCURRENCY, Pipeline
from dalsegno.redacted_runs import RedactedRun


def run(
    target: options.TargetArgument,
    inputs: options.Inputs = None,
    run_id: Annotated[str | None, Option(metavar="ID", help="Name the run. A known id is resumed.")] = None,
    labels: options.Labels = None,
    strict: options.Strict = False,
    each: Annotated[
        Path | None, Option(metavar="FILE", help="One run for each item: JSON Lines, a JSON array or CSV.")
    ] = None,
    key: Annotated[
        str | None, Option(metavar="FIELD", help="With --each: the field that names a run.")
    ] = None,
    concurrency: Annotated[int, Option(min=1, help="With --each: runs at once.")] = DEFAULT_CONCURRENCY,
    batch: Annotated[
        str | None, Option(metavar="NAME", help="With --each: keeps this job's runs apart from others'.")
    ] = None,
    max_cost: Annotated[
        float | None, Option(metavar="DOLLARS", help="With --each: a cap, on all reruns of a named --batch.")
    ] = None,
    failed: Annotated[
        Path | None, Option(metavar="FILE", help="With --each: write the failed items here, to feed back in.")
    ] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="With --each: the file's encoding.")] = "utf-8",
    on_change: options.OnChangeOption = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Run a pipeline. Exit: 0 completed, 1 error, 2 bad usage, 3 stopped, 4 timeout, 5 waiting."""
    given, tags = options.pairs(inputs, "-i"), options.pairs(labels, "--label")
    if (each and run_id) or (key and not each):
        raise ValidationError(
            "--run-id names a single run, and --key the runs of --each. Use the one that fits."
        )
    if not each and (batch is not None or on_change):
        raise ValidationError("--batch and --on-change go with --each. For one run, use resume --on-change.")
    if not each and (max_cost is not None or failed):
        raise ValidationError(
            "--max-cost and --failed go with --each. To cap one run, give the pipeline a Budget."
        )
    pipeline = load(target, store)
    commands = Commands(store_of(pipeline, store), target)
    if each:
        chosen = BatchOptions(
            path=each,
            encoding=encoding,
            shared=given,
            labels=tags,
            key=key,
            batch=batch,
            concurrency=concurrency,
            on_change=on_change,
            max_cost=max_cost,
            failed=failed,
            strict=strict,
            commands=commands,
        )
        raise Exit(run_batch_file(pipeline, chosen))
    name = secrets.token_hex(6) if run_id is None else run_id

    def advance(watched: Pipeline) -> EnsembleOutput:
        return watched.run(given, run_id=name, labels=tags)

    run_and_report(pipeline, name, advance, commands, strict, as_json)


def rollback(
    target: options.TargetArgument,
    run: options.RunId,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Call the undo of each of a run's finished calls, newest first."""
    pipeline = load(target, store)
    run_id = pipeline.runs.find(run)
    commands = Commands(store_of(pipeline, store), target)
    try:
        with stdout_reserved():
            result = _with_progress(pipeline).rollback(run_id)
    except TaskExecutionError as error:
        failed = replace(error.output, cause=error.cause, next_step=f"{error.advice}, then roll back again.")
        shown = _redacted_run(pipeline, failed)
        print_ending(console(stderr=True), shown, replace(commands, next_command="rollback"))
        if as_json:
            print_json(shown.to_dict())
        raise Exit(1) from None
    print_ending(console(stderr=True), RedactedRun.read(pipeline.runs, run_id), commands)
    if as_json:
        print_json(result.to_dict() | {"is_complete": result.is_complete})
    else:
        say(f"Undone: {', '.join(result.undone) or 'nothing'}")
    raise Exit(0 if result.is_complete else 1)


def check(
    target: options.TargetArgument,
    inputs: options.Inputs = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Validate a pipeline, its keys and any inputs given, without making a call."""
    pipeline = load(target, store)
    pipeline.check(options.pairs(inputs, "-i") if inputs else None)
    program = pipeline.program
    models = list(dict.fromkeys(model.name for model in program.models))
    if as_json:
        print_json(
            {
                "pipeline": program.name,
                "tasks": list(program.task_names),
                "inputs": program.input_names,
                "models": models,
            }
        )
        return
    parts = {"Tasks": list(program.task_names), "Inputs": program.input_names, "Models": models}
    if isinstance(pipeline, Ensemble):
        say(f"{program.name} is valid: {counted(len(program.task_names), 'task')}, {pipeline.workflow}")
    else:
        say(f"{program.name} is valid: a workflow. Each step is checked when the run reaches it.")
        parts = {label: names for label, names in parts.items() if names or label == "Inputs"}
    for label, names in parts.items():
        say(f"  {label + ':':8}{', '.join(names) or 'none'}")


def _with_progress(pipeline: Pipeline) -> Pipeline:
    progress = ProgressPrinter(list(pipeline.program.task_names))
    reviewer = pipeline.reviewer or (TerminalReviewer(progress, pipeline.runs) if has_terminal() else None)
    return replace(
        pipeline, listeners=[*pipeline.listeners, progress], reviewer=reviewer, store=pipeline.runs.store
    )


def run_and_report(
    pipeline: Pipeline,
    run_id: str,
    advance: Callable[[Pipeline], EnsembleOutput],
    commands: Commands,
    strict: bool,
    as_json: bool,
) -> None:
    """Call `advance` with the pipeline and its live progress, print how the run ended, and exit."""
    interruption: BaseException | None = None
    try:
        with stdout_reserved():
            output = advance(_with_progress(pipeline))
    except TaskExecutionError as error:
        output = error.output
    except RunMismatchError as error:
        _report_drift(pipeline, run_id, error, commands, as_json)
        raise
    except StoreError as error:
        if type(error) is StoreError and error.run_id:
            saved = saved_tasks(error.completed_outputs)
            error.add_note(f"Saved: {saved}.\nGo on with: {commands.line('resume', commands.target, run_id)}")
        raise
    except KeyboardInterrupt as signal:
        output, interruption = _after_interruption(pipeline, run_id, signal), signal
    is_flawed = output.degraded or output.needs_human_review or not output.is_complete
    needs_events = is_flawed or (as_json and pipeline.program.is_workflow)
    shown = _redacted_run(pipeline, output) if needs_events else RedactedRun(output, [])
    print_ending(console(stderr=True), shown, commands)
    if as_json:
        print_json(_workflow_json(shown) if shown.is_workflow else output.to_dict())
    elif output.raw:
        say(redact_output(output.raw))
    raise interruption or Exit(exit_code(output, strict=strict))


def _redacted_run(pipeline: Pipeline, output: EnsembleOutput) -> RedactedRun:
    with suppress(StoreError):  # the ending is still worth printing
        return RedactedRun.of(pipeline.runs.store, output)
    return RedactedRun(output, [])


def _workflow_json(shown: RedactedRun) -> dict[str, Any]:
    """The steps lose every secret of the run. The result loses only what is certainly one."""
    result = TaskOutput("", shown.exact.raw or "", shown.exact.parsed).to_dict()
    return shown.to_dict() | {name: result[name] for name in ("raw", "parsed") if shown.exact.is_complete}


def _report_drift(
    pipeline: Pipeline, run_id: str, error: RunMismatchError, commands: Commands, as_json: bool
) -> None:
    """Print the ending and exit, if the mismatch has ended the run. Others are refused before it starts."""
    shown = RedactedRun.read(pipeline.runs, run_id)
    if shown.exact.cause and str(error).startswith(shown.exact.cause):
        print_ending(console(stderr=True), shown, commands)
        if as_json:
            print_json({"error": type(error).__name__, "message": shown.redacted(str(error))})
        raise Exit(2) from None


def _after_interruption(pipeline: Pipeline, run_id: str, signal: BaseException) -> EnsembleOutput:
    """Wait briefly for a side effect in flight, so that it is recorded and nobody has to settle it."""
    try:
        output = pipeline.runs.get(run_id)
    except RunNotFoundError:
        raise signal from None
    if output.unsettled_calls:
        tell(f"Waiting up to {GRACE:g} s for {output.unsettled_calls[0].tool_name} to finish.", "yellow")
    give_up = time.monotonic() + GRACE
    with suppress(KeyboardInterrupt):
        while output.unsettled_calls and time.monotonic() < give_up:
            time.sleep(0.1)
            output = pipeline.runs.get(run_id)
    return output
