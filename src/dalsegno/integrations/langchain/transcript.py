"""What an agent has done since the last human message, read from its state.

The middleware leaves a label in each message's `response_metadata`, so all that it counts is in the
checkpoint and survives an interrupt.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from pydantic_core import to_jsonable_python

from dalsegno.engine.prompts import repeated
from dalsegno.engine.verification import has_twin
from dalsegno.errors import OutputParsingError, TaskExecutionError
from dalsegno.failures import Kind, redact, redact_data
from dalsegno.journal.state import TaskState
from dalsegno.outputs import Effect
from dalsegno.recovery.progress import LoopDetector, MistakeStreaks, no_progress, too_many_mistakes
from dalsegno.recovery.repeats import RepeatKind
from dalsegno.recovery.tool_failures import UnmetCall, remedy_for_mistake, still_unmet
from dalsegno.spec.langchain_tools import parse_arguments
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool

_M = TypeVar("_M", bound=BaseMessage)

FORMAT_MISTAKE = "response_format"  # the kind of a mistake in the call that gives the typed answer
_MARKS = ("fallback", "partial", "repeat", "degraded", "needs_human_review")


def label(message: BaseMessage) -> dict[str, Any]:
    entries: dict[str, Any] = message.response_metadata.get("dalsegno") or {}
    return entries


def labelled(message: _M, **entries: object) -> _M:
    metadata = {**message.response_metadata, "dalsegno": label(message) | entries}
    return message.model_copy(update={"response_metadata": metadata})


def error_message(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(redact(text), tool_call_id=call["id"], name=call["name"], status="error")


def mistake_message(call: ToolCall, kind: str, text: str) -> ToolMessage:
    """Tell the model of an invalid call. A corrected typed answer is complete, so it needs no remedy."""
    remedy = None if kind == FORMAT_MISTAKE else remedy_for_mistake(kind)
    return labelled(error_message(call, text), mistake=kind, remedy=remedy)


def format_error(problem: str, raw_output: str) -> OutputParsingError:
    error = OutputParsingError(problem, raw_output=raw_output)
    error.advice = "Describe the output more exactly, relax response_format, or use a stronger model"
    return error


def effect_of(call: ToolCall, result: ToolMessage | None) -> Effect:
    arguments, text = redact_data(
        [to_jsonable_python(call["args"], fallback=str), result and _result_text(result)]
    )
    return Effect("", call["name"], arguments, text)


def messages_of(state: Any) -> Sequence[BaseMessage]:
    return state.get("messages", ()) if isinstance(state, Mapping) else getattr(state, "messages", ())


def request_id(messages: Sequence[object]) -> str | None:
    """Return the id of the last human message. A summary of the history is none."""
    for each in reversed(messages):
        if isinstance(each, HumanMessage) and not _is_summary(each):
            return each.id
    return None


def left_calls(messages: Sequence[BaseMessage]) -> tuple[list[ToolCall], HumanMessage] | None:
    """Find the first reply's calls that have no results, and the human message that came in their place."""
    unanswered: list[ToolCall] = []
    for each in messages:
        if isinstance(each, AIMessage):
            unanswered = each.tool_calls
        elif isinstance(each, ToolMessage):
            unanswered = [call for call in unanswered if call["id"] != each.tool_call_id]
        elif isinstance(each, HumanMessage) and unanswered:
            return unanswered, each
    return None


def _is_summary(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == "summarization"


@dataclass
class _Turn:
    """One model turn, and the results of its calls."""

    reply: AIMessage
    results: dict[str | None, ToolMessage]

    @property
    def answered(self) -> list[tuple[ToolCall, ToolMessage]]:
        return [
            (call, self.results[call["id"]]) for call in self.reply.tool_calls if call["id"] in self.results
        ]

    @property
    def made(self) -> list[tuple[ToolCall, ToolMessage]]:
        """The answered calls as they were made, after any edit by a person or by another middleware."""
        return [(call | label(result).get("edit", {}), result) for call, result in self.answered]

    @property
    def said(self) -> list[str]:
        return sorted(_result_text(result) for _, result in self.answered)

    @property
    def mistakes(self) -> dict[str, tuple[ToolCall, ToolMessage]]:
        """The last invalid call of each kind."""
        return {kind: each for each in self.answered if (kind := label(each[1]).get("mistake"))}


class Transcript:
    """The turns since the last human message.

    Args:
        tools: The agent's tools.
        has_effect: Whether the tool of this name has a side effect.
    """

    def __init__(
        self, messages: Sequence[BaseMessage], tools: Iterable[object], has_effect: Callable[[str], bool]
    ) -> None:
        self._messages, self._has_effect = messages, has_effect
        self._tools = {tool.name: tool for tool in tools if isinstance(tool, BaseTool)}
        self._parsed: dict[tuple[str, int], tuple[object, Arguments]] = {}

    @cached_property
    def _since_request(self) -> Sequence[BaseMessage]:
        messages = self._messages
        start = next((n for n in reversed(range(len(messages))) if isinstance(messages[n], HumanMessage)), 0)
        return messages[start:]

    @cached_property
    def _turns(self) -> list[_Turn]:
        return [*_newest_turns(self._since_request)][::-1]

    def _latest_turns(self, is_alike: Callable[[_Turn], object]) -> list[_Turn]:
        """Streaks and loops lie at the end, so the turns before them are not read at each request."""
        return [*takewhile(is_alike, _newest_turns(self._since_request))][::-1]

    def extended(self, messages: Sequence[BaseMessage]) -> Transcript:
        longer = Transcript([*self._messages, *messages], self._tools.values(), self._has_effect)
        longer._parsed = self._parsed
        return longer

    def check_progress(self, corrections: int, max_iterations: int) -> None:
        """Raise if the model should not be asked again."""
        streaks, exhausted = MistakeStreaks(corrections), None
        turns = [isinstance(each, AIMessage) for each in self._since_request].count(True)
        for each in self._latest_turns(lambda turn: turn.mistakes):
            exhausted = streaks.add_turn(each.mistakes)
        if exhausted:
            raise _uncorrected(exhausted, *self._turns[-1].mistakes[exhausted])
        loop = self._loops.problem(call["name"] for call in self.latest_reply.tool_calls)
        if loop or turns >= max_iterations:
            raise no_progress(loop, turns=turns, max_iterations=max_iterations)

    @property
    def is_in_a_loop(self) -> bool:
        return self._loops.problem(()) is not None

    @property
    def needs_loop_warning(self) -> bool:
        return self._loops.should_warn

    @property
    def request_id(self) -> str | None:
        return request_id(self._messages)

    @property
    def request_text(self) -> str:
        return next(
            (str(each.text) for each in reversed(self._messages) if isinstance(each, HumanMessage)), ""
        )

    @property
    def summary_id(self) -> str | None:
        """The id of the summary that has replaced the earlier turns, and with them their calls."""
        return next((each.id for each in self._messages if _is_summary(each)), None)

    @cached_property
    def latest_reply(self) -> AIMessage:
        latest = next(
            (each for each in reversed(self._messages) if isinstance(each, AIMessage | HumanMessage)), None
        )
        return latest if isinstance(latest, AIMessage) else AIMessage("")

    @property
    def effect_exchanges(self) -> list[tuple[ToolCall, ToolMessage]]:
        """Each call whose side effect took place, with its result."""
        return [
            (call, result)
            for each in self._turns
            for call, result in self._exchanges(each)
            if self._has_effect(call["name"]) and result.status != "error" and "repeat" not in label(result)
        ]

    @property
    def effects(self) -> list[Effect]:
        return [effect_of(*exchange) for exchange in self.effect_exchanges]

    @property
    def pending_effects(self) -> list[ToolCall]:
        """The calls of the latest reply that are about to have a side effect."""
        answered = self._turns[-1].results if self._turns else {}
        calls = (call for call in self.latest_reply.tool_calls if call["id"] not in answered)
        return [call for call in calls if call["name"] in self._tools and self._has_effect(call["name"])]

    def arguments(self, call: ToolCall) -> Arguments:
        if (key := (call["name"], id(call["args"]))) not in self._parsed:
            self._parsed[key] = call["args"], self._parse(call)  # which keeps the id from being reused
        return self._parsed[key][1]

    def _parse(self, call: ToolCall) -> Arguments:
        if tool := self._tools.get(call["name"]):
            return parse_arguments(tool, call["args"])
        data = to_jsonable_python(call["args"], fallback=str)
        return Arguments(call["args"], data, data)

    def signature(self, call: ToolCall) -> str:
        """Equal for identical calls, however the model spelled them."""
        return self.arguments(call).signature(call["name"])

    def keys(self, call: ToolCall) -> frozenset[str]:
        """Two calls are the same side effect if they share a key: their JSON or their values are equal."""
        arguments = self.arguments(call)
        return frozenset((arguments.signature(call["name"]), arguments.identity(call["name"])))

    def had_one_id(self, *call_ids: str | None) -> bool:
        """Whether the provider sent these calls of the latest reply under the same id."""
        reply = self.latest_reply
        sent = zip(reply.tool_calls, label(reply).get("copy_of", ()), strict=False)
        return len({original for call, original in sent if call["id"] in call_ids}) == 1

    def id_as_sent(self, call: ToolCall) -> str:
        """Return an id that the calls of the latest reply share if the provider sent them under one."""
        calls = self.latest_reply.tool_calls
        return next(
            (each["id"] or "" for each in calls if self.had_one_id(each["id"], call["id"])), call["id"] or ""
        )

    def is_duplicate(self, call: ToolCall) -> bool:
        """Whether the provider sent this call twice, and no earlier reply had it."""
        is_sent_twice = any(
            self.had_one_id(each["id"], call["id"])
            for each in self.latest_reply.tool_calls
            if each["id"] != call["id"]
        )
        return is_sent_twice and all(
            self.keys(call).isdisjoint(self.keys(c)) for c, _ in self.effect_exchanges
        )

    def edit_of(self, call: ToolCall) -> dict[str, Any]:
        """Return a label with the call's name and arguments, if a person or a middleware has changed them."""
        is_edited = call not in self.latest_reply.tool_calls
        return {"edit": {"name": call["name"], "args": call["args"]}} if is_edited else {}

    def times_asked_before(self, call: ToolCall, *, in_its_reply: bool) -> int:
        """Count the identical calls that the journal has had, and with `in_its_reply` those ahead of it."""
        made = [each for turn in self._turns for each, result in turn.made if "run_id" in label(result)]
        ahead = takewhile(lambda each: each["id"] != call["id"], self.pending_effects if in_its_reply else ())
        same_tool = [each for each in (*made, *ahead) if each["name"] == call["name"]]
        return [*map(self.signature, same_tool)].count(self.signature(call))

    def has_twin(self, call: ToolCall, verifier: AnyTool) -> bool:
        """Whether `verifier` could take another call for this one, also one before the last human message."""
        turns = _newest_turns(self._messages)
        earlier = [call for each in turns for call, result in each.made if result.status != "error"]
        beside = [each for each in self.pending_effects if each["id"] != call["id"]]
        others = (self.arguments(each).data for each in (*earlier, *beside) if each["name"] == call["name"])
        return has_twin(verifier, self.arguments(call).data, others)

    @property
    def is_degraded(self) -> bool:
        return self._state.degraded

    @property
    def needs_human_review(self) -> bool:
        return self._state.needs_a_person

    @cached_property
    def _state(self) -> TaskState:
        """What a task of an ensemble would have recorded of these turns."""
        state = TaskState()
        if all(map(_is_plain, self._since_request)):
            return state
        for turn, each in enumerate(self._turns):
            state.marked_degraded |= label(each.reply).get("fallback", False)
            exchanges = {f"{turn}.{n}": exchange for n, exchange in enumerate(self._exchanges(each))}
            for call_id, (call, result) in exchanges.items():
                entries, name = label(result), call["name"]
                state.marked_degraded |= any(map(entries.get, ("fallback", "partial", "degraded")))
                state.unreviewed |= entries.get("needs_human_review", False)
                if repeat := entries.get("repeat"):
                    state.marked_degraded |= repeat != RepeatKind.DUPLICATE
                    state.unreviewed |= repeat == RepeatKind.HELD
                elif result.status != "error":
                    if state.unmet:
                        state.unmet = still_unmet(state.unmet, name, self.signature(call), exchanges)
                elif remedy := entries.get("remedy", remedy_for_mistake(entries.get("mistake", ""))):
                    kinds = [Kind[entries["failure"].upper()]] if "failure" in entries else []
                    signature = "" if "mistake" in entries else self.signature(call)
                    state.unmet = {**state.unmet, call_id: UnmetCall(name, signature, remedy, kinds)}
        return state

    @cached_property
    def _loops(self) -> LoopDetector:
        loops = LoopDetector()
        said = next((turn.said for turn in _newest_turns(self._since_request)), None)
        alike = self._latest_turns(lambda turn: turn.said == said)
        for each in alike if len(alike) > 1 else ():
            loops.add_turn(
                (self._loop_key(call, result), _result_text(result)) for call, result in each.answered
            )
        return loops

    def _loop_key(self, call: ToolCall, result: ToolMessage) -> str | None:
        return None if "mistake" in label(result) else self.arguments(call).loop_key(call["name"])

    def _exchanges(self, turn: _Turn) -> list[tuple[ToolCall, ToolMessage]]:
        """The answered calls, less those that only give the `response_format`."""
        return [(call, result) for call, result in turn.made if call["name"] in self._tools or label(result)]


def _newest_turns(messages: Sequence[BaseMessage]) -> Iterator[_Turn]:
    results: dict[str | None, ToolMessage] = {}
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            results.setdefault(message.tool_call_id, message)
        elif isinstance(message, AIMessage):
            yield _Turn(message, results)
            results = {}


def _is_plain(message: BaseMessage) -> bool:
    """Whether it is a reply of the first model, or the whole result of a call that was made as asked."""
    entries = message.response_metadata.get("dalsegno")
    is_marked = entries and any(map(entries.get, _MARKS))
    return not is_marked and message.__dict__.get("status") != "error"


def _uncorrected(kind: str, call: ToolCall, result: ToolMessage) -> TaskExecutionError:
    sent = call["args"].get("invalid_arguments", call["args"])
    if kind != FORMAT_MISTAKE:
        return too_many_mistakes(call["name"], sent, str(result.text))
    problem = f"The model kept missing the response format: {result.text}"
    return format_error(problem, sent if isinstance(sent, str) else json.dumps(sent))


def _result_text(result: ToolMessage) -> str:
    """Return what the tool said, without the note that precedes a repeat's result."""
    content = result.content
    return content.removeprefix(repeated("")) if isinstance(content, str) else repr(content)
