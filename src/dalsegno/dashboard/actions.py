"""Turn a submitted form into a call of `Runs`."""

from collections.abc import Mapping

from dalsegno.errors import RunMismatchError, ValidationError
from dalsegno.journal.entries import Entry, read_entries
from dalsegno.journal.events import CallStarted
from dalsegno.outputs import Action
from dalsegno.redacted_runs import RedactedRun
from dalsegno.runs import Runs
from dalsegno.spec.review import Decision


def apply_action(runs: Runs, run_id: str, form: Mapping[str, str]) -> None:
    action, text = form.get("action", ""), form.get("text", "")
    match action:
        case "approve" | "edit" | "revise" | "reject" | "stop":
            request_id, decision = f"{run_id}:{form.get('review', '')}", Decision(Action(action), text)
            runs.decide(request_id, RedactedRun.read(runs, run_id).with_secrets(request_id, decision))
        case "done" | "retry":
            # A call keeps its id when it is retried, so a form sent twice could settle the next attempt.
            if any(isinstance(entry.event, CallStarted) for entry in _unseen(runs, run_id, form)):
                raise RunMismatchError(
                    "The run has made another call since you looked. Look again, then settle it."
                )
            is_done = action == "done"
            runs.settle(
                run_id, done=is_done, retry=not is_done, result=text or None, call_id=form.get("call")
            )
        case "cancel":
            runs.cancel(run_id)
        case "dismiss":
            if _unseen(runs, run_id, form) or not runs.get(run_id).needs_human_review:
                raise RunMismatchError("The run has moved on since you looked. Look again, then dismiss it.")
            runs.cancel(run_id)
        case "resume":
            runs.request_resume(run_id)
        case _:
            raise ValidationError(f"There is no action {action!r}. Reload the page, and try again.")


def _unseen(runs: Runs, run_id: str, form: Mapping[str, str]) -> list[Entry]:
    """Read the events that came after the form's page was rendered."""
    seen = form.get("seen", "")
    if not (seen.isascii() and seen.isdigit() and len(seen) < 10):
        raise ValidationError("The form is incomplete. Reload the page, and try again.")
    return read_entries(runs.store, run_id, after=int(seen))
