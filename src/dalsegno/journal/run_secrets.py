"""Find the values that a run holds under names such as `password`, to hide them where it repeats them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from dalsegno.failures import REDACTED
from dalsegno.failures.json_text import json_in
from dalsegno.failures.secrets import field_secrets
from dalsegno.journal import events
from dalsegno.journal.codec import dumps
from dalsegno.journal.state import Call, RunState

if TYPE_CHECKING:
    from dalsegno.journal.entries import Entry


def secrets_in_events(
    entries: Sequence[Entry], earlier: Iterable[Sequence[Entry]], result: object = None
) -> frozenset[str]:
    """Return the secrets of a run, and of the `earlier` turns of its chat. `result` is a workflow's."""
    starts = (entry.event for entry in entries[:1] if isinstance(entry.event, events.RunStarted))
    return secrets_in(_sources(entries, result)).union(
        *(start.quoted_secrets for start in starts), *(secrets_in(_sources(turn, None)) for turn in earlier)
    )


def secrets_in(sources: Iterable[object]) -> frozenset[str]:
    """Repeats are left out, since the search stops at a limit and a loop could use that up."""
    return field_secrets([*{dumps(each): each for each in sources}.values()])


def secrets_in_state(run: RunState) -> frozenset[str]:
    """Return the secrets of a run's inputs and calls, for a caller that does not have its events."""
    own = field_secrets([run.start.inputs, *map(_data_of, run.calls.values())])
    return own.union(run.start.quoted_secrets)


def without_secrets(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return text


def labels_without(labels: Mapping[str, str], secrets: Collection[str]) -> dict[str, str]:
    return {without_secrets(k, secrets): without_secrets(v, secrets) for k, v in labels.items()}


def _data_of(call: Call) -> list[object]:
    return [
        call.given,
        call.intent and call.intent.arguments,
        call.request and call.request.arguments,
        call.result and call.result.value,
    ]


def _sources(entries: Sequence[Entry], result: object) -> Iterator[object]:
    """Yield the run's inputs, labels, arguments and tool results.

    An ensemble's outputs and a workflow's result declare no secret. A step's result does, since the
    workflow may pass it on.
    """
    found = [entry.event for entry in entries]
    is_workflow = any(isinstance(event, events.RunStarted) and event.is_workflow for event in found[:1])
    outputs = set() if is_workflow else {e.call for e in found if isinstance(e, events.TaskDrafted)}
    about_calls = {e.id for e in found if isinstance(e, events.ReviewRequested) and e.call}
    for event in found:
        match event:
            case events.RunStarted():
                yield from (event.inputs, event.labels)
            case events.CallStarted() | events.ReviewRequested() | events.StepStarted():
                yield event.arguments
            case events.ReviewDecided() if event.id in about_calls:
                yield json_in(event.text)
            case events.ModelReplied():
                yield from (json_in(call.arguments) for call in event.tool_calls)
            case events.CallFinished() | events.CallSettled() | events.CallVerified():
                if event.call not in outputs and not (is_workflow and event.result == result):
                    yield json_in(event.result) or event.result
