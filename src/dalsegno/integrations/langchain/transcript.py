"""What an agent has done since the last human message, read from its state.

The middleware leaves a label in each message's `response_metadata`, so all that it counts is in the
checkpoint and survives an interrupt.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from pydantic_core import to_jsonable_python

from dalsegno.engine.agent import GIVE_UP_AFTER, WARN_AFTER, kept_making_mistakes
from dalsegno.engine.prompts import LOOP_WARNING, repeated
from dalsegno.errors import MaxIterationsExceededError
from dalsegno.failures import Kind, redact_data
from dalsegno.journal.state import TaskState
from dalsegno.outputs import Effect
from dalsegno.recovery import Recovery
from dalsegno.recovery.tool_failures import UnmetCall, still_unmet
from dalsegno.spec.langchain_tools import parse_arguments
from dalsegno.spec.signatures import Arguments

_M = TypeVar("_M", bound=BaseMessage)

_WARNING = f"\n\n{LOOP_WARNING}"
_WARNING_BLOCK = {"type": "text", "text": LOOP_WARNING}


class Repeat(StrEnum):
    """Why a side effect was not made again."""

    DUPLICATE = "duplicate"  # the provider sent one call twice
    REPEATED = "repeated"
    HELD = "held"  # another side effect came between, so it may be meant, and is for a person to ask for


def label(message: BaseMessage) -> dict[str, Any]:
    return dict(message.response_metadata.get("dalsegno", {}))


def labelled(message: _M, **facts: object) -> _M:
    metadata = {**message.response_metadata, "dalsegno": label(message) | facts}
    return message.model_copy(update={"response_metadata": metadata})


def effect_of(call: ToolCall, result: ToolMessage | None) -> Effect:
    arguments, said = redact_data([to_jsonable_python(call["args"], fallback=str), result and _said(result)])
    return Effect("", call["name"], arguments, said)


def messages_of(state: Any) -> Sequence[BaseMessage]:
    return state.get("messages", ()) if isinstance(state, Mapping) else getattr(state, "messages", ())


@dataclass
class _Round:
    """One model turn, and the results of its calls."""

    reply: AIMessage
    results: dict[str | None, ToolMessage] = field(default_factory=dict)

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
    def calls(self) -> Counter[str]:
        return Counter(map(_identity, self.reply.tool_calls))

    @property
    def exchanges(self) -> Counter[tuple[str, str]]:
        return Counter((_identity(call), _said(result)) for call, result in self.answered)

    def has(self, mistake: str) -> bool:
        return any(label(result).get("mistake") == mistake for result in self.results.values())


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
        recent = list(takewhile(lambda message: not isinstance(message, HumanMessage), reversed(messages)))
        self._rounds = _rounds_of(reversed(recent))

    def check(self, recovery: Recovery, max_iterations: int) -> None:
        """Raise if the model should not be asked again."""
        if not self._rounds:
            return
        last, turns = self._rounds[-1], len(self._rounds)
        for call, result in last.answered:
            mistake = label(result).get("mistake")
            if mistake and _streak([each.has(mistake) for each in self._rounds]) > recovery.corrections:
                raise kept_making_mistakes(call["name"][:64], call["args"], str(result.text))
        if (repeats := _repeats(self._rounds)) >= GIVE_UP_AFTER:
            names = ", ".join(dict.fromkeys(call["name"] for call in last.reply.tool_calls))
            problem = f"The agent is in a loop: it called {names} the same way {repeats} times."
        elif turns >= max_iterations:
            problem = f"The agent used its {turns} turns without giving an answer."
        else:
            return
        raise MaxIterationsExceededError(problem, max_iterations=max_iterations, actual_iterations=turns)

    def with_loop_warning(self, result: Any) -> Any:
        """A result of the latest turn, with a warning if that turn is going the way of those before it."""
        earlier = self._rounds[:-1]
        if not isinstance(result, ToolMessage) or _repeats(earlier) != WARN_AFTER - 1:
            return result
        now, before = self._rounds[-1], earlier[-1]
        exchanges = [
            (_identity(c), _said(result)) for c in now.reply.tool_calls if c["id"] == result.tool_call_id
        ]
        if now.calls != before.calls or before.exchanges.keys().isdisjoint(exchanges):
            return result
        content = result.content
        warned = content + _WARNING if isinstance(content, str) else [*content, _WARNING_BLOCK]
        return result.model_copy(update={"content": warned})

    @property
    def latest_reply(self) -> AIMessage:
        return self._rounds[-1].reply if self._rounds else AIMessage("")

    @property
    def effect_exchanges(self) -> list[tuple[ToolCall, ToolMessage]]:
        """Each call whose side effect took place, with its result."""
        return [
            (call, result)
            for call, result in self._exchanges
            if self._has_effect(call["name"]) and result.status != "error" and "repeat" not in label(result)
        ]

    @property
    def effects(self) -> list[Effect]:
        return [effect_of(*exchange) for exchange in self.effect_exchanges]

    @property
    def pending_effects(self) -> list[ToolCall]:
        """The calls of the latest reply that are about to have a side effect."""
        answered = self._rounds[-1].results if self._rounds else {}
        calls = (call for call in self.latest_reply.tool_calls if call["id"] not in answered)
        return [call for call in calls if call["name"] in self._tools and self._has_effect(call["name"])]

    def arguments(self, call: ToolCall) -> Arguments:
        if tool := self._tools.get(call["name"]):
            return parse_arguments(tool, call["args"])
        data = to_jsonable_python(call["args"], fallback=str)
        return Arguments(call["args"], data, data)

    def signature(self, call: ToolCall) -> str:
        """Equal for identical calls, however the model spelled them."""
        return self.arguments(call).signature(call["name"])

    def had_one_id(self, *call_ids: str | None) -> bool:
        """Whether the provider sent these calls of the latest reply under the same id."""
        reply = self.latest_reply
        sent = zip(reply.tool_calls, label(reply).get("copy_of", ()), strict=False)
        return len({original for call, original in sent if call["id"] in call_ids}) == 1

    def has_twin(self, call: ToolCall) -> bool:
        """Whether an identical call may have taken effect, also before the last human message."""
        signature = self.signature(call)
        rounds = _rounds_of(self._messages)
        earlier = [call for each in rounds for call, result in each.made if result.status != "error"]
        beside = [each for each in self.pending_effects if each["id"] != call["id"]]
        return signature in map(self.signature, [*earlier, *beside])

    @property
    def is_degraded(self) -> bool:
        return self._state.degraded

    @property
    def needs_human_review(self) -> bool:
        return self._state.needs_a_person

    @cached_property
    def _state(self) -> TaskState:
        """What a task of an ensemble would have recorded of these turns."""
        state = TaskState(marked_degraded=any(label(each.reply).get("fallback") for each in self._rounds))
        for n, (call, result) in enumerate(self._exchanges):
            facts, name, signature = label(result), call["name"], self.signature(call)
            if repeat := facts.get("repeat"):
                state.marked_degraded |= repeat != Repeat.DUPLICATE
                state.unreviewed |= repeat == Repeat.HELD
            elif result.status == "error":
                remedy = facts.get("remedy", "same_tool" if name in self._tools else "any_tool")
                kinds = [Kind[facts["failure"].upper()]] if "failure" in facts else []
                state.unmet[str(n)] = UnmetCall(name, signature, remedy, kinds)
            else:
                state.unmet = still_unmet(state.unmet, name, signature, ())
        return state

    @cached_property
    def _exchanges(self) -> list[tuple[ToolCall, ToolMessage]]:
        """The answered calls, less those that only give the `response_format`."""
        return [
            (call, result)
            for each in self._rounds
            for call, result in each.made
            if call["name"] in self._tools or label(result) or "invalid_arguments" in call["args"]
        ]


def _rounds_of(messages: Iterable[BaseMessage]) -> list[_Round]:
    rounds: list[_Round] = []
    for message in messages:
        if isinstance(message, AIMessage):
            rounds.append(_Round(message))
        elif isinstance(message, ToolMessage) and rounds:
            rounds[-1].results[message.tool_call_id] = message
    return rounds


def _repeats(rounds: list[_Round]) -> int:
    latest = rounds[-1].exchanges if rounds else None
    return _streak([each.exchanges == latest for each in rounds[-GIVE_UP_AFTER:]]) if latest else 0


def _streak(flags: list[bool]) -> int:
    return sum(takewhile(bool, reversed(flags)))


def _identity(call: ToolCall) -> str:
    return json.dumps([call["name"], call["args"]], sort_keys=True, default=str)


def _said(result: ToolMessage) -> str:
    """The tool's own words, without what the middleware has put around them."""
    if isinstance(result.content, str):
        return result.content.removeprefix(repeated("")).removesuffix(_WARNING)
    return repr([block for block in result.content if block != _WARNING_BLOCK])
