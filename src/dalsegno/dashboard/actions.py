"""Turn a submitted form into a call of `Runs`, or into a question to confirm first."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dalsegno.dashboard.run_detail import RunDetail
from dalsegno.errors import RunMismatchError, ValidationError
from dalsegno.formatting import plain
from dalsegno.journal import events
from dalsegno.outputs import Action, Status
from dalsegno.redacted_runs import decide, editable_result
from dalsegno.runs import Runs
from dalsegno.spec.review import Decision
from dalsegno.timeline.changes import Change
from dalsegno.timeline.edits import Editable

Form = Mapping[str, str]

FIELD = "field:"


@dataclass(frozen=True)
class Confirmation:
    """What a person sees before an edit is recorded, or before something that they typed is dropped.

    Attributes:
        unsent: The typed texts that the action leaves out, by the action that they were typed for.
    """

    subject: str
    unsent: dict[str, str]
    changes: list[Change] = field(default_factory=list)


def apply_action(runs: Runs, run_id: str, form: Form) -> Confirmation | None:
    detail, by = RunDetail.read(runs, run_id), form.get("by", "").strip() or None
    match action := form.get("action", ""):
        case "approve" | "edit" | "revise" | "reject" | "stop":
            return _decide(runs, detail, Action(action), form, by)
        case "done" | "retry":
            return _settle(runs, detail, form, by)
        case "cancel":
            _check_cancel(detail, form)
            if runs.cancel(run_id, by=by).is_complete:
                _check_cancel(RunDetail.read(runs, run_id), form)
        case "dismiss":
            if _unseen(detail, form) or not detail.run.needs_human_review:
                raise RunMismatchError(f"The run has moved on since you looked. {detail.standing}")
            runs.cancel(run_id, by=by)
        case "resume":
            if detail.run.status in (Status.RUNNING, Status.WAITING):
                raise RunMismatchError(f"The run needs no resume any more. {detail.standing}")
            runs.request_resume(run_id, by=by)
        case _:
            raise ValidationError(f"There is no action {action!r}. Reload the page, and try again.")
    return None


def _decide(runs: Runs, detail: RunDetail, action: Action, form: Form, by: str | None) -> Confirmation | None:
    """A script sends its `text`, and is never asked to confirm. A card has inputs for each action."""
    if not form.get("review"):
        raise incomplete_form()
    request_id = f"{detail.run.run_id}:{form['review']}"
    detail.check_open(request_id)
    request, editable = detail.review(request_id).request, detail.editable(request_id)
    typed = {"edit": _changed(editable, form, "edit")} | {n: form.get(n, "") for n in ("revise", "reject")}
    text = _text(editable, form, "edit") if action is Action.EDIT else form.get("text", typed.get(action, ""))
    if action in (Action.EDIT, Action.REVISE) and not text.strip():
        raise ValidationError("The box is empty. Write in it, and send it again.")

    unsent = {name: each for name, each in typed.items() if name != action and each.strip()}
    needs_preview = action is Action.EDIT and request.tool_name != "ask_human" and "text" not in form
    if (unsent or needs_preview) and "confirmed" not in form:
        changes = detail.changes(request_id, text) if needs_preview else []
        return Confirmation(request.prompt, detail.redacted(unsent), changes)
    decide(runs, request_id, Decision(action, text), by)
    return None


def _settle(runs: Runs, detail: RunDetail, form: Form, by: str | None) -> Confirmation | None:
    call_id, is_done = form.get("call", ""), form["action"] == "done"
    # A call keeps its id when it is retried, so a form sent twice could settle the next attempt.
    is_stale = any(
        isinstance(event, events.CallEvent) and event.call == call_id for event in _unseen(detail, form)
    )
    if is_stale or not (call := detail.call(call_id)):
        raise RunMismatchError(f"The call has moved on since you looked. {detail.history_of(call_id)}")
    editable = editable_result(call)
    typed = form.get("text") or _changed(editable, form, "result")
    if typed and not is_done and "confirmed" not in form:
        return Confirmation(f"Did {call.tool_name} take effect?", detail.redacted({"done": typed}))
    result = editable.data_in(_text(editable, form, "result")) if typed and is_done else None
    runs.settle(detail.run.run_id, done=is_done, retry=not is_done, result=result, call_id=call_id, by=by)
    return None


def _check_cancel(detail: RunDetail, form: Form) -> None:
    """A late cancel must neither dismiss an ending that nobody has seen, nor stop the resume after it."""
    has_ended = "seen" in form and any(isinstance(e, events.RunFinished) for e in _unseen(detail, form))
    if has_ended or not detail.can_cancel:
        raise RunMismatchError(f"The run had ended before your cancel came. {detail.standing}")


def _text(editable: Editable, form: Form, box: str) -> str:
    if "text" in form or not editable.fields:
        return editable.from_text(form.get("text", form.get(box, "")))
    return editable.from_fields(_fields(form))


def _changed(editable: Editable, form: Form, box: str) -> str:
    """What the person has typed over the form's own values, or nothing."""
    shown = {each.name: plain(each.text) for each in editable.fields}
    changed = [f"{name}: {text}" for name, text in _fields(form).items() if text != shown.get(name)]
    return "\n".join(changed) or (form[box] if box in form and form[box] != plain(editable.text) else "")


def _fields(form: Form) -> dict[str, str]:
    return {name.removeprefix(FIELD): text for name, text in form.items() if name.startswith(FIELD)}


def typed_in(form: Form) -> str:
    """All that a form held, to hand back when its card is gone."""
    boxes = (form.get(name) for name in ("text", "edit", "revise", "reject", "result"))
    return "\n".join(filter(None, [*(f"{name}: {v}" for name, v in _fields(form).items() if v), *boxes]))


def _unseen(detail: RunDetail, form: Form) -> list[events.JournalEvent]:
    """The events that came after the form's page was rendered."""
    seen = form.get("seen", "")
    if not (seen.isascii() and seen.isdigit() and len(seen) < 10):
        raise incomplete_form()
    return [entry.event for entry in detail.entries if entry.seq > int(seen)]


def incomplete_form() -> ValidationError:
    return ValidationError("The form is incomplete. Reload the page, and try again.")
