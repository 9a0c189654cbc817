"""Chat Completions: read its requests, and write its streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import MappingProxyType

from dalsegno.integrations.clients.api import Api, Hold, Joiner, Part, Text, plain_text, with_each, without
from dalsegno.integrations.clients.offers import Offer
from dalsegno.models import Message
from dalsegno.models.formats.base import Sent
from dalsegno.models.formats.chat import CHAT, read_call
from dalsegno.models.formats.chat_stream import ChatAccumulator
from dalsegno.models.formats.values import JsonObject, as_object, as_objects, as_string
from dalsegno.workflows.external import is_broken

_THINKING = ("reasoning_content", "reasoning")


class _Joiner(Joiner, ChatAccumulator):
    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._head: JsonObject = {}
        self._logprobs: list[JsonObject] = []
        self._annotations: list[JsonObject] = []

    def _take(self, event: JsonObject) -> str:
        self._head |= {name: value for name, value in event.items() if value}
        for choice in as_objects(event.get("choices")):
            self._logprobs += as_objects(as_object(choice.get("logprobs")).get("content"))
            self._annotations += as_objects(as_object(choice.get("delta")).get("annotations"))
        return super()._take(event)

    def _body(self) -> JsonObject:
        body = without(self._head, "type", "obfuscation") | super()._body()
        body["object"] = "chat.completion"
        (choice,) = body["choices"]
        choice |= {"index": 0, "logprobs": {"content": self._logprobs} if self._logprobs else None}
        if self._annotations:
            choice["message"]["annotations"] = self._annotations
        return body


class Chat(Api):
    resource = "chat.completions"
    wire, joiner, last_line = CHAT, _Joiner, b"data: [DONE]\n\n"
    refused = MappingProxyType(
        {
            "n": "Only one choice would be checked. Make one request for each.",
            "functions": "Offer them in tools=.",
            "audio": "A spoken reply can't be checked. Ask for it inside a @tool, with the plain client.",
        }
    )

    def messages(self, turns: list[JsonObject]) -> Iterator[Sequence[Message]]:
        for turn in turns:
            text = plain_text(turn.get("content"))
            match turn.get("role"):
                case "user":
                    yield [Message("user", text)]
                case "assistant":
                    calls = map(read_call, as_objects(turn.get("tool_calls")))
                    yield [Message("assistant", text, tuple(calls))]
                case "tool":
                    yield [Message("tool", text, tool_call_id=turn.get("tool_call_id"))]
                case _:
                    yield []

    def mended(self, turn: JsonObject) -> JsonObject:
        def mend(call: JsonObject) -> JsonObject:
            function = as_object(call.get("function"))
            is_whole = not is_broken(function.get("arguments"))
            return call if is_whole else call | {"function": function | {"arguments": "{}"}}

        return with_each(turn, "tool_calls", mend)

    def offers(self, request: JsonObject) -> Iterator[Offer]:
        for tool in as_objects(request.get("tools")):
            kind = as_string(tool.get("type")) or "function"
            spec = as_object(tool.get(kind))
            yield Offer(
                as_string(spec.get("name")) or kind,
                "function" if kind == "function" else "freeform" if kind == "custom" else "provider",
                as_string(spec.get("description")),
            )
        if request.get("web_search_options") is not None:
            yield Offer("web_search", "provider")

    def text_fields(self, reply: JsonObject) -> list[tuple[JsonObject, str]]:
        message = as_object(_choice(reply).get("message"))
        if isinstance(message.get("content"), str):
            return [(message, "content")]
        return [(part, "text") for part in as_objects(message.get("content")) if part.get("type") == "text"]

    def stream_of(self, reply: JsonObject, request: JsonObject) -> Iterator[Part]:
        head = without(reply, "choices", "usage") | {"object": "chat.completion.chunk"}
        choice = _choice(reply)
        message = as_object(choice.get("message"))

        def chunk(delta: JsonObject, **ending: object) -> JsonObject:
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None, **ending}]}

        yield chunk({"role": "assistant"} | {name: message[name] for name in _THINKING if message.get(name)})
        yield Text(self.text_of(reply), lambda piece: chunk({"content": piece}))
        yield Hold()
        for n, call in enumerate(as_objects(message.get("tool_calls"))):
            yield chunk({"tool_calls": [call | {"index": n}]})
        rest = without(message, "role", "content", "tool_calls", *_THINKING)
        yield chunk({k: v for k, v in rest.items() if v}, **without(choice, "index", "message"))
        if as_object(request.get("stream_options")).get("include_usage") and reply.get("usage"):
            yield head | {"choices": [], "usage": reply["usage"]}


def _choice(reply: JsonObject) -> JsonObject:
    return next(iter(as_objects(reply.get("choices"))), {})
