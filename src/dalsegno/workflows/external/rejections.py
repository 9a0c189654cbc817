"""Tell whether a function has failed on a model's reply, and whether a resume may ask for another."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dalsegno.errors import MaxIterationsExceededError
from dalsegno.failures.json_text import json_in
from dalsegno.journal.events import ROOT
from dalsegno.journal.state import RunState
from dalsegno.models import Message
from dalsegno.models.corrections import without_correction
from dalsegno.workflows.branches import Branch, are_in_line, running_branch
from dalsegno.workflows.history import effects_of

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun

_JSON = (dict, list, str, int, float, type(None))


@dataclass(slots=True)
class TakenReply:
    """A reply that the function has been given.

    Attributes:
        calls: The steps of the calls of its agent and its delegates. The first `earlier` came before it.
        is_acted_on: One of its calls was dealt with by code that took no step, and may have done anything.
    """

    step: str
    calls: Sequence[str]
    earlier: int
    branch: Branch
    moment: int
    is_acted_on: bool = False

    def message(self, run: RunState) -> Message:
        return without_correction(run.tasks[self.step].conversations[ROOT].messages[-1])

    def may_be_asked_again(self, run: RunState, *, is_repeat: bool = False) -> bool:
        """Whether its calls have all failed with no side effect, or else only repeat earlier lookups.

        An idempotent call that was made counts, since its key may be the call's id, which would be new.
        """

        def is_void(step: str) -> bool:
            if step not in run.steps or effects_of(run, step):
                return False
            return bool(run.steps[step].error) or (is_repeat and run.tasks[step].is_over)

        return not self.is_acted_on and all(map(is_void, self.calls[self.earlier :]))

    def has_effect_after(
        self, run: RunState, reader: Branch | None = None, others: Iterable[Branch] = ()
    ) -> bool:
        """Whether a side effect has followed in its reader's line of branches, or in one that has seen it."""
        own = run.steps[self.step]
        path = reader.path if reader else own.started.branch
        seers = {each.path for each in others if each.has_seen(self.branch, self.moment)}
        for name in run.children[own.started.parent]:
            later = run.steps[name]
            is_related = are_in_line(path, later.started.branch) or later.started.branch in seers
            is_after = later.started_seq > own.ended_seq and is_related
            if is_after and any(effects_of(run, each) for each in (name, *run.descendants(name))):
                return True
        return False


def note_rejection(function: FunctionRun, reply: TakenReply | None, error: Exception) -> None:
    """The agent has given up on the reply. If that error ends the function, a resume asks afresh."""
    if reply and not reply.has_effect_after(function.replay.run, running_branch()):  # as a validator may
        run, is_repeat = function.replay.run, isinstance(error, MaxIterationsExceededError)
        function.rejected_replies.append(
            lambda raised: (
                [reply.step] if raised is error and reply.may_be_asked_again(run, is_repeat=is_repeat) else []
            )
        )


def failed_to_parse(error: BaseException, text: str) -> bool:
    """Whether the error is JSON's or pydantic's, and is about this very text."""
    from pydantic import ValidationError
    from pydantic_core import from_json

    if isinstance(error, json.JSONDecodeError):
        return error.doc.strip() == text.strip()
    if type(error) is ValueError:  # an SDK parses a stream's text as it arrives
        try:
            from_json(text.encode(errors="replace"), allow_partial=True)
        except ValueError as same:
            return str(same) == str(error)
    if not isinstance(error, ValidationError):
        return False
    first = error.errors()[0]
    given, data = first["input"], json_in(text.strip())
    if isinstance(given, str) and given.strip() == text.strip():
        return True
    return data is not None and isinstance(given, _JSON) and given in _along(data, first["loc"])


def _along(data: Any, place: Sequence[int | str]) -> list[Any]:
    """Return the values on the way to a place, some of whose parts only name a member of a union."""
    found = [data]
    for part in place:
        if part in (range(len(data)) if isinstance(data, list) else data if isinstance(data, dict) else ()):
            found.append(data := data[part])
    return found
