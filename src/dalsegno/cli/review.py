"""The commands that record a person's decision, and need no pipeline code: review and settle."""

from typing import Annotated

from typer import Option

from dalsegno.cli import options
from dalsegno.cli.cards import change_lines, review_panel
from dalsegno.cli.endings import Commands
from dalsegno.cli.terminal import console, preview, print_json, say, styled
from dalsegno.errors import ReviewClosedError, RunMismatchError, ValidationError
from dalsegno.formatting import MODEL_IS_TOLD
from dalsegno.journal.codec import as_text
from dalsegno.outputs import Action, UnsettledCall
from dalsegno.redacted_runs import RedactedRun, decide, editable_result
from dalsegno.runs import Runs
from dalsegno.spec.review import Decision


def review(
    run: options.RunId,
    approve: Annotated[bool, Option("--approve", help="Go on as it is.")] = False,
    edit: Annotated[
        str | None, Option("--edit", "--answer", metavar="TEXT", help="Use this output, arguments or answer.")
    ] = None,
    fields: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Edit one field, and keep the others.")
    ] = None,
    revise: Annotated[
        str | None, Option(metavar="TEXT", help=f"Have the agent try again. {MODEL_IS_TOLD}")
    ] = None,
    reject: Annotated[
        str | None, Option(metavar="TEXT", help=f"Decline it, for this reason. {MODEL_IS_TOLD}")
    ] = None,
    stop: Annotated[bool, Option("--stop", help="End the run.")] = False,
    request: Annotated[str | None, Option(metavar="ID", help="Which request, if it has had several.")] = None,
    by: options.By = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Answer a run's review request. With no answer, show what it asks."""
    texts = {Action.EDIT: "" if fields else edit, Action.REVISE: revise, Action.REJECT: reject}
    texts |= {Action.APPROVE: "" if approve else None, Action.STOP: "" if stop else None}
    chosen = [(action, text) for action, text in texts.items() if text is not None]
    if len(chosen) > 1 or (fields and edit is not None) or (as_json and not chosen):
        raise ValidationError("Give exactly one of --approve, --edit, --set, --revise, --reject and --stop.")
    runs = Runs(store)
    shown = RedactedRun.read(runs, runs.find(run))
    request_ids = _open_requests(shown, request)
    if not chosen:
        _print_requests(shown, request_ids, store, stderr=False)
        return
    if not request and (doubt := _why_ambiguous(shown, request_ids, by)):
        _print_requests(shown, request_ids, store, stderr=True)
        raise ValidationError(f"{doubt} Name the one that you mean with --request: {', '.join(request_ids)}.")

    (request_id,), ((action, text),) = request_ids, chosen
    report = f"Recorded: {action}."
    if action is Action.EDIT:
        editable = shown.editable(request_id)
        text = editable.from_fields(options.pairs(fields, "--set")) if fields else editable.from_text(text)
        report += f"\n{change_lines(shown.changes(request_id, text))}" if editable.text else ""
    decide(runs, request_id, Decision(action, text), by)
    _report(report, RedactedRun.read(runs, shown.run.run_id), store, as_json)


def _open_requests(shown: RedactedRun, chosen: str | None) -> list[str]:
    run = shown.run
    if chosen:
        request_id = f"{run.run_id}:{chosen.removeprefix(f'{run.run_id}:')}"
        shown.check_open(request_id)
        return [request_id]
    if request_ids := [each.id for each in run.pending_reviews if each.id in shown.reviews]:
        return request_ids
    state = f"{run.cause} {run.next_step}" if run.cause else f"It is {run.exit_reason or run.status}."
    last = f" The last one: {shown.outcome([*shown.reviews][-1])}" if shown.reviews else ""
    raise ReviewClosedError(f"Run {run.run_id!r} has no open review.{last} {state}")


def _why_ambiguous(shown: RedactedRun, request_ids: list[str], by: str | None) -> str | None:
    """An answer that names no request may have been meant for any other question that the run has asked."""
    if len(request_ids) > 1:
        return f"Run {shown.run.run_id!r} has several reviews."
    if shown.is_driven_by(by):
        return None
    asked = shown.reviews[request_ids[0]]
    for earlier in reversed(shown.reviews.values()):
        if earlier.question != asked.question:
            prompt = shown.review(earlier.request.id).request.prompt
            outcome = shown.outcome(earlier.request.id)
            return f'Nothing was recorded, since you may mean the earlier review "{prompt}". {outcome}'
    return None


def _print_requests(shown: RedactedRun, request_ids: list[str], store: str | None, *, stderr: bool) -> None:
    output = console(stderr=stderr)
    for request_id in request_ids:
        request = shown.reviews[request_id].request
        output.print(review_panel(request, shown, f"Review of {request.task_name}", with_deadline=True))
        command = Commands.for_run(store, shown).line(
            "review", shown.run.run_id, "--request", request_id, "--approve"
        )
        output.print(styled(f"  {command}", "bold"), soft_wrap=True)


def settle(
    run: options.RunId,
    done: Annotated[bool, Option("--done", help="The call took effect.")] = False,
    result: Annotated[
        str | None, Option(metavar="TEXT", help="With --done: its result; JSON for a typed one.")
    ] = None,
    fields: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="With --done: a field of its result.")
    ] = None,
    retry: Annotated[bool, Option("--retry", help="It did not, so make it again.")] = False,
    call: Annotated[str | None, Option(metavar="ID", help="Which call, if it has had several.")] = None,
    attempt: Annotated[
        int | None, Option(metavar="N", help="Which attempt, if the call was settled before and made again.")
    ] = None,
    by: options.By = None,
    store: options.StoreOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Record whether a call with an unknown outcome took effect."""
    if done == retry:
        raise ValidationError("Give either --done, if the call took effect, or --retry, if it did not.")
    if fields and result is not None:
        raise ValidationError("Give either --result or --set.")
    runs = Runs(store)
    shown = RedactedRun.read(runs, runs.find(run))
    run_id, data = shown.run.run_id, result
    target = _call_to_settle(shown, call, attempt, by)
    if target and (fields or result):
        editable = editable_result(target)
        text = (
            editable.from_fields(options.pairs(fields, "--set"))
            if fields
            else editable.from_text(result or "")
        )
        data = editable.data_in(text)
    elif fields:
        raise ValidationError("Name the call whose result this is with --call.")
    try:
        runs.settle(run_id, done=done, retry=retry, result=data, call_id=target.id if target else call, by=by)
    except RunMismatchError as error:
        shown = RedactedRun.read(runs, run_id)
        if settled := [each.call.id for each in shown.settlements if call in (None, each.call.id)]:
            raise RunMismatchError(f"{error} {shown.history_of(settled[-1])}") from None
        raise
    _report(
        f"Settled as {'done' if done else 'to be retried'}.", RedactedRun.read(runs, run_id), store, as_json
    )


def _call_to_settle(
    shown: RedactedRun, call_id: str | None, attempt: int | None, by: str | None
) -> UnsettledCall | None:
    """Refuse a command that may have been meant for an earlier call or attempt. `Runs` refuses the rest."""
    unsettled = shown.run.unsettled_calls
    call = shown.call(call_id) if call_id else unsettled[0] if len(unsettled) == 1 else None
    if call is None:
        return None
    latest = shown.attempts(call.id)
    earlier = [each for each in shown.settlements if (each.call.id, each.attempt) != (call.id, latest)]
    is_ambiguous = any(not call_id or (each.call.id == call.id and attempt is None) for each in earlier)
    if (is_ambiguous and not shown.is_driven_by(by)) or attempt not in (None, latest):
        history = shown.history_of(earlier[-1].call.id if earlier else call.id)
        raise ValidationError(
            f"Nothing was recorded, since you may mean an earlier call or attempt. {history} "
            f"What is open now is {call.tool_name} {preview(as_text(call.arguments), 500)}. "
            f"To settle that, add --call {call.id} --attempt {latest}."
        )
    return call


def _report(what: str, shown: RedactedRun, store: str | None, as_json: bool) -> None:
    if as_json:
        print_json(shown.to_dict())
        return
    commands = Commands.for_run(store, shown).next_for(shown.run, shown.resume_choices)
    say(what)
    if not (shown.resume_choices or shown.run.is_complete):
        say(shown.run.next_step or "")
    elif commands:
        say("If no worker is running, go on with:")
    for command in commands:
        say(f"  {command}")
