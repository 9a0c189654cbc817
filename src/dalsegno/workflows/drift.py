"""The errors of a workflow whose code no longer fits its journal."""

from collections.abc import Sequence
from dataclasses import replace

from dalsegno.call_texts import call_text
from dalsegno.engine.invocations import Invocation
from dalsegno.errors import RunMismatchError
from dalsegno.failures import redact_data
from dalsegno.journal import endings
from dalsegno.journal.events import RunFinished
from dalsegno.journal.state import Call, RunState
from dalsegno.journal.view import arguments_of
from dalsegno.outputs import ExitReason
from dalsegno.workflows.steps import StepRequest

_SHOWN = 5
_WIDTH = 400
_SAME_CALL = (
    "If the two are meant to be the same call, give it the same arguments on every replay: make ids in a "
    "step, read the time with flow.now(), and loop over a set with sorted()."
)
_OTHER_BRANCH = (
    "An equal call was recorded for another task or job. Start each with the same arguments and in the same "
    "order on every replay, or give such calls a key."
)
_AFTER_RETRY = (
    "The recorded call came after a failure that is being retried. A plain resume keeps that failure."
)


def ending_for(run: RunState, error: RunMismatchError) -> RunFinished:
    """The last line of each of these errors is its advice."""
    cause, _, advice = error.args[0].rpartition("\n")
    ending = endings.finished(run, ExitReason.ERROR, cause or advice, advice, escalate=True)
    return replace(ending, unreached_calls=error.unreached_calls)


def unreached_effects_error(
    run: RunState, recorded: Sequence[Call], held: Sequence[Invocation], *, is_after_retry: bool
) -> RunMismatchError:
    new = [
        f"  new:      {call_text(each.tool.name, redact_data(each.shown), _WIDTH)}" for each in held[:_SHOWN]
    ]
    signatures = {run.steps[call.task].started.signature for call in recorded if call.task in run.steps}
    asked = (run.steps[each.call.task].started for each in held if each.call.task in run.steps)
    advice = _OTHER_BRANCH if any(step.signature in signatures for step in asked) else _SAME_CALL
    lines = [
        f"Run {run.run_id!r} has a side effect that its code no longer reaches, so it "
        f"{'starts no new one' if held else 'does not complete'}.",
        *map(_recorded, recorded[:_SHOWN]),
        *new,
        f"{_AFTER_RETRY if is_after_retry else advice} To go on without the recorded call, resume with "
        f"waive={[call.id for call in recorded]!r} (--waive){' and retry_failed=True' * is_after_retry}.",
    ]
    error = RunMismatchError("\n".join(lines))
    error.unreached_calls = tuple(call.id for call in recorded)
    return error


def changed_effect_error(
    run: RunState, name: str, step: StepRequest, *, is_after_retry: bool
) -> RunMismatchError:
    was = run.steps[name].started
    lines = [
        f"The step with the key {step.key!r} of run {run.run_id!r} is a side effect, and it has changed.",
        f"  recorded: {call_text(was.subject, redact_data(was.arguments or {}), _WIDTH)}",
        f"  new:      {call_text(step.subject, redact_data(step.arguments or {}), _WIDTH)}",
        _AFTER_RETRY
        if is_after_retry
        else "Give it the recorded arguments, or give the new call another key.",
    ]
    return RunMismatchError("\n".join(lines))


def other_receiver_error(run: RunState, step: StepRequest) -> RunMismatchError:
    return RunMismatchError(
        f"Run {run.run_id!r} has taken equal steps of {step.subject} on several objects, in another order "
        "than before.\nTake them in the recorded order, such as a sorted one. In new runs, give each a key."
    )


def changed_type_error(run: RunState, name: str, problem: object) -> RunMismatchError:
    return RunMismatchError(
        f"The recorded result of step {name!r} of run {run.run_id!r} does not fit its type as it is now "
        f"({problem}).\nRestore the type, or give the step a new key so that it is taken again."
    )


def _recorded(call: Call) -> str:
    assert call.intent
    text = call_text(call.intent.tool, redact_data(arguments_of(call)), _WIDTH)
    return f"  recorded: {text}, call {call.id} of step {call.task!r}"
