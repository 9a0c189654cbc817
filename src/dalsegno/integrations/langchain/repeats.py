"""A model gets the same side effect once since the last human message."""

from __future__ import annotations

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, ToolCall, ToolMessage

from dalsegno.engine import prompts
from dalsegno.integrations.langchain.parallel_calls import ParallelCalls
from dalsegno.integrations.langchain.transcript import Transcript, labelled
from dalsegno.recovery.repeats import RepeatKind, classify_repeat

_HELD = (
    "Not run: this very call has already taken effect, and another side effect has followed it. "
    "Only a person can ask for it again."
)
_SAME_REPLY = "Not run again: this very call is in this turn twice, and the other one's result counts."


def answer_repeat(
    request: ToolCallRequest, transcript: Transcript, parallel: ParallelCalls
) -> ToolMessage | None:
    """Return what the model is told in place of a result, if the call is not to be made."""
    call, keys = request.tool_call, transcript.keys(request.tool_call)
    earlier = [*transcript.effect_exchanges, *((each, None) for each in _ahead_of(request, transcript))]
    matches = [not keys.isdisjoint(transcript.keys(each)) for each, _ in earlier]
    if not any(matches):
        # The claim covers calls whose arguments another middleware rewrites, which the state does not show.
        first = parallel.claim(keys, call["id"])
        return (
            None if first == call["id"] else _not_run(call, _SAME_REPLY, RepeatKind.REPEATED, same_as=first)
        )
    position = matches.index(True)
    twin, result = earlier[position]
    kind = classify_repeat(
        is_resent=result is None and transcript.had_one_id(twin["id"], call["id"]),
        is_latest_effect=all(matches[position:]),
    )
    if kind is RepeatKind.HELD:
        return _not_run(call, _HELD, kind)
    if result is not None:
        return _not_run(call, prompts.repeated(result.text), kind)
    return _not_run(call, _SAME_REPLY, kind, same_as=twin["id"])


def with_duplicates_marked(reply: AIMessage) -> AIMessage:
    """Note which call each one is a copy of, by position, before each gets an id of its own."""
    calls = reply.tool_calls
    originals = [calls.index(call) if call["id"] else n for n, call in enumerate(calls)]
    return labelled(reply, copy_of=originals) if len(set(originals)) < len(calls) else reply


def _ahead_of(request: ToolCallRequest, transcript: Transcript) -> list[ToolCall]:
    """Return the reply's side effects that count as earlier. With `return_direct`, the last call runs."""
    pending = transcript.pending_effects
    if request.tool and request.tool.return_direct:
        pending.reverse()
    ids = [each["id"] for each in pending]
    return pending[: ids.index(request.tool_call["id"])] if request.tool_call["id"] in ids else []


def _not_run(call: ToolCall, text: str, repeat: RepeatKind, **entries: object) -> ToolMessage:
    status = "error" if repeat is RepeatKind.HELD else "success"
    message = ToolMessage(text, tool_call_id=call["id"], name=call["name"], status=status)
    return labelled(message, repeat=repeat.value, **entries)
