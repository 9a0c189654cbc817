"""A model gets the same side effect once since the last human message."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, AnyMessage, ToolCall, ToolMessage

from dalsegno.engine import prompts
from dalsegno.integrations.langchain.parallel_calls import ParallelCalls
from dalsegno.integrations.langchain.transcript import Repeat, Transcript, label, labelled

_HELD = (
    "Not run: this very call has already taken effect, and another side effect has followed it. "
    "Only a person can ask for it again."
)
_SAME_REPLY = "Not run again: this very call is in this turn twice, and the other one's result counts."


def answer_repeat(
    request: ToolCallRequest, transcript: Transcript, parallel: ParallelCalls
) -> ToolMessage | None:
    """What the model is told in place of a result, if the call is not to be made."""
    call, signature = request.tool_call, transcript.signature(request.tool_call)
    done = {transcript.signature(each): result for each, result in transcript.effect_exchanges}
    ahead = {each["id"]: transcript.signature(each) for each in _ahead_of(request, transcript)}
    twin = next((call_id for call_id, each in ahead.items() if each == signature), None)
    if twin and signature not in done and transcript.had_one_id(twin, call["id"]):
        return _told(call, _SAME_REPLY, Repeat.DUPLICATE, same_as=twin)
    order = [*(transcript.signature(each) for each, _ in transcript.effect_exchanges), *ahead.values()]
    if signature in order and set(order[order.index(signature) :]) != {signature}:
        return _told(call, _HELD, Repeat.HELD)
    if signature in done:
        return _told(call, prompts.repeated(done[signature].text), Repeat.REPEATED)
    # The claim covers calls whose arguments another middleware rewrites, which the state does not show.
    first = twin or parallel.claim(signature, call["id"])
    return None if first == call["id"] else _told(call, _SAME_REPLY, Repeat.REPEATED, same_as=first)


def with_shared_results(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Give each call that was in its reply twice the other one's result, which was not known at the time."""
    shared: list[AnyMessage] = []
    for _, group in groupby(messages, key=lambda message: message.type):
        turn = list(group)
        results = {each.tool_call_id: each for each in turn if isinstance(each, ToolMessage)}
        for message in turn:
            if other := results.get(label(message).get("same_as", "")):
                text = str(other.text) if other.status == "error" else prompts.repeated(other.text)
                shared.append(message.model_copy(update={"content": text, "status": other.status}))
            else:
                shared.append(message)
    return shared


def with_duplicates_marked(reply: AIMessage) -> AIMessage:
    """Note which call each one is a copy of, by position, before each gets an id of its own."""
    calls = reply.tool_calls
    originals = [calls.index(call) if call["id"] else n for n, call in enumerate(calls)]
    return labelled(reply, copy_of=originals) if len(set(originals)) < len(calls) else reply


def _ahead_of(request: ToolCallRequest, transcript: Transcript) -> list[ToolCall]:
    """The side effects of the same reply that count as earlier. With `return_direct`, the last call wins."""
    pending = transcript.pending_effects
    if request.tool and request.tool.return_direct:
        pending.reverse()
    ids = [each["id"] for each in pending]
    return pending[: ids.index(request.tool_call["id"])] if request.tool_call["id"] in ids else []


def _told(call: ToolCall, text: str, repeat: Repeat, **facts: object) -> ToolMessage:
    status = "error" if repeat is Repeat.HELD else "success"
    message = ToolMessage(text, tool_call_id=call["id"], name=call["name"], status=status)
    return labelled(message, repeat=repeat.value, **facts)
