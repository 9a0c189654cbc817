"""The commands that change runs without the pipeline's code: review, settle and prune."""

from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.endings import Commands
from dalsegno.cli.terminal import print_json, say
from dalsegno.errors import ReviewClosedError, ValidationError
from dalsegno.formatting import counted
from dalsegno.outputs import Action, EnsembleOutput
from dalsegno.redacted_runs import RedactedRun
from dalsegno.runs import Runs
from dalsegno.spec.review import Decision


def review(
    run: options.RunId,
    approve: Annotated[bool, Option("--approve", help="Go on as it is.")] = False,
    edit: Annotated[
        str | None, Option("--edit", "--answer", metavar="TEXT", help="Use this output, arguments or answer.")
    ] = None,
    revise: Annotated[str | None, Option(metavar="TEXT", help="Have the agent try again.")] = None,
    reject: Annotated[str | None, Option(metavar="TEXT", help="Decline it, for this reason.")] = None,
    stop: Annotated[bool, Option("--stop", help="End the run.")] = False,
    request: Annotated[str | None, Option(metavar="ID", help="Which request, if there are several.")] = None,
    by: options.By = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Answer a run's review request. `show` says what it asks."""
    texts = {Action.EDIT: edit, Action.REVISE: revise, Action.REJECT: reject}
    texts |= {Action.APPROVE: "" if approve else None, Action.STOP: "" if stop else None}
    chosen = [Decision(action, text) for action, text in texts.items() if text is not None]
    if len(chosen) != 1:
        raise ValidationError("Give exactly one of --approve, --edit, --revise, --reject and --stop.")
    runs = Runs(store)
    shown = RedactedRun.read(runs, runs.find(run))
    request_id = _request_id(shown.run, request)
    runs.decide(request_id, shown.with_secrets(request_id, chosen[0]), by=by)
    _report(f"Recorded: {chosen[0].action}.", RedactedRun.read(runs, shown.run.run_id), store, as_json)


def _request_id(run: EnsembleOutput, chosen: str | None) -> str:
    if chosen:
        return f"{run.run_id}:{chosen.removeprefix(f'{run.run_id}:')}"
    if len(run.pending_reviews) > 1:
        listed = ", ".join(f"{each.id} ({each.task_name})" for each in run.pending_reviews)
        raise ValidationError(f"Run {run.run_id!r} has several reviews. Name one with --request: {listed}.")
    if not run.pending_reviews:
        state = f"{run.cause} {run.next_step}" if run.cause else f"It is {run.exit_reason or run.status}."
        raise ReviewClosedError(f"Run {run.run_id!r} has no open review. {state}")
    return run.pending_reviews[0].id


def settle(
    run: options.RunId,
    done: Annotated[bool, Option("--done", help="The call took effect.")] = False,
    result: Annotated[
        str | None, Option(metavar="TEXT", help="With --done: its result; JSON for a typed one.")
    ] = None,
    retry: Annotated[bool, Option("--retry", help="It did not, so make it again.")] = False,
    call: Annotated[str | None, Option(metavar="ID", help="Which call, if there are several.")] = None,
    by: options.By = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Record whether a call with an unknown outcome took effect."""
    if done == retry:
        raise ValidationError("Give either --done, if the call took effect, or --retry, if it did not.")
    runs = Runs(store)
    run_id = runs.find(run)
    runs.settle(run_id, done=done, retry=retry, result=result, call_id=call, by=by)
    _report(
        f"Settled as {'done' if done else 'to be retried'}.", RedactedRun.read(runs, run_id), store, as_json
    )


def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 30d, 12h or 2w.", show_default=False)],
    resumable: Annotated[bool, Option("--resumable", help="Also runs that could still go on.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say how many.")] = False,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Delete completed and rolled-back runs that are old enough."""
    pruned = Runs(store).prune(options.age(older_than, "--older-than"), resumable=resumable, dry_run=dry_run)
    if as_json:
        print_json(pruned)
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(pruned), 'run')}.")


def _report(what: str, shown: RedactedRun, store: str | None, as_json: bool) -> None:
    if as_json:
        print_json(shown.to_dict())
        return
    commands = Commands(store).next_for(shown.run, shown.resume_choices)
    say(f"{what} If no worker is running, go on with:" if commands else what)
    for command in commands:
        say(f"  {command}")
