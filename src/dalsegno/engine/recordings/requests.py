"""A request as a recording has it. A replay describes its own requests in the same way, to compare them."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from dalsegno.engine.requests.sent import schema_data
from dalsegno.failures import redact_data
from dalsegno.models import Message, Request
from dalsegno.spec.definition import recorded_settings

RequestData = dict[str, Any]


class RequestDescriber:
    """Redacts each message once, however many requests repeat it.

    Args:
        shown: Gives what to record in place of a message's text.
    """

    def __init__(self, shown: Callable[[str], str] = str) -> None:
        self._shown = shown
        self._messages: dict[Message, dict[str, Any]] = {}

    def describe(self, request: Request) -> RequestData:
        """The ids of calls are left out, since a framework may make its own."""
        return {
            "system": as_lines(redact_data(request.system)),
            "tools": [schema_data(vars(tool)) for tool in request.tools],
            "output_schema": schema_data(request.output_schema),
            "settings": redact_data(recorded_settings(request.settings)),
            "messages": [self.message(each) for each in request.messages],
        }

    def message(self, message: Message) -> dict[str, Any]:
        message = replace(message, provider_data=None)
        if message not in self._messages:
            rest = {
                "calls": [
                    {"name": c.name, "arguments": redact_data(c.arguments)} for c in message.tool_calls
                ],
                "is_error": message.is_error,
                "files": [redact_data(file.reference) for file in message.files],
            }
            text = as_lines(redact_data(self._shown(message.text)))
            self._messages[message] = {
                "role": message.role,
                "text": text,
                **{k: v for k, v in rest.items() if v},
            }
        return self._messages[message]


def as_lines(text: str) -> str | list[str]:
    """A text of several lines is written as a list, so that a diff of two recordings shows the line."""
    return text.split("\n") if "\n" in text else text


def from_lines(lines: str | list[str]) -> str:
    return lines if isinstance(lines, str) else "\n".join(lines)


def shortened(request: RequestData, previous: RequestData) -> RequestData:
    """Leave out what the previous request had too, so that a recording grows only with what is new."""
    pairs = zip(request["messages"], previous.get("messages", ()), strict=False)
    same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    changed = {
        name: value for name, value in request.items() if name not in previous or value != previous[name]
    }
    changed.pop("messages", None)
    return {**changed, **({"same_messages": same} if same else {}), "messages": request["messages"][same:]}


def expanded(short: RequestData, previous: RequestData) -> RequestData:
    request = previous | short
    same = request.pop("same_messages", 0)
    return request | {"messages": [*previous.get("messages", [])[:same], *short["messages"]]}
