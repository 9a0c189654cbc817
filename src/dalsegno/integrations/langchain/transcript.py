"""What an agent has done since the last human message, read from its state.

The middleware leaves a label in each message's `response_metadata`, so all that it counts is in the
checkpoint and survives an interrupt.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage

from dalsegno.engine.agent import GIVE_UP_AFTER, WARN_AFTER, kept_making_mistakes
from dalsegno.engine.prompts import LOOP_WARNING
from dalsegno.errors import MaxIterationsExceededError
from dalsegno.recovery import Recovery

_M = TypeVar("_M", bound=BaseMessage)

_WARNING = f"\n\n{LOOP_WARNING}"
_WARNING_BLOCK = {"type": "text", "text": LOOP_WARNING}


def label(message: BaseMessage) -> dict[str, Any]:
    return dict(message.response_metadata.get("dalsegno", {}))


def labelled(message: _M, **facts: object) -> _M:
    metadata = {**message.response_metadata, "dalsegno": label(message) | facts}
    return message.model_copy(update={"response_metadata": metadata})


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
    def calls(self) -> Counter[str]:
        return Counter(map(_identity, self.reply.tool_calls))

    @property
    def exchanges(self) -> Counter[tuple[str, str]]:
        return Counter((_identity(call), _said(result)) for call, result in self.answered)

    def has(self, mistake: str) -> bool:
        return any(label(result).get("mistake") == mistake for result in self.results.values())


class Transcript:
    def __init__(self, state: Any) -> None:
        messages = state.get("messages", ()) if isinstance(state, Mapping) else getattr(state, "messages", ())
        recent = list(takewhile(lambda message: not isinstance(message, HumanMessage), reversed(messages)))
        self._rounds: list[_Round] = []
        for message in reversed(recent):
            if isinstance(message, AIMessage):
                self._rounds.append(_Round(message))
            elif isinstance(message, ToolMessage) and self._rounds:
                self._rounds[-1].results[message.tool_call_id] = message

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
    def is_degraded(self) -> bool:
        """Whether a fallback has answered, or a tool has failed and no later call has made that good."""
        open_failures: set[str] = set()
        for call, result in (pair for each in self._rounds for pair in each.answered):
            if result.status != "error":
                open_failures -= {call["name"], _identity(call)}
            elif "failure" in (facts := label(result)):
                open_failures.add(call["name"] if facts["idempotent"] else _identity(call))
        return bool(open_failures) or any(label(each.reply).get("fallback") for each in self._rounds)


def _repeats(rounds: list[_Round]) -> int:
    latest = rounds[-1].exchanges if rounds else None
    return _streak([each.exchanges == latest for each in rounds[-GIVE_UP_AFTER:]]) if latest else 0


def _streak(flags: list[bool]) -> int:
    return sum(takewhile(bool, reversed(flags)))


def _identity(call: ToolCall) -> str:
    return json.dumps([call["name"], call["args"]], sort_keys=True, default=str)


def _said(result: ToolMessage) -> str:
    if isinstance(result.content, str):
        return result.content.removesuffix(_WARNING)
    return repr([block for block in result.content if block != _WARNING_BLOCK])
