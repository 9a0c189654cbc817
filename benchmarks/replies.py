"""The server's replies in the Chat Completions format: good replies, and each fault."""

import json
from dataclasses import dataclass, field
from typing import Any

from benchmarks.workload import MODEL

RETRY_AFTER = 2
GAPS = {"paced": 0.001}  # seconds between the events of a stream, by the name of its run


@dataclass(frozen=True)
class Reply:
    status: int
    body: dict[str, Any] | str
    headers: dict[str, str] = field(default_factory=dict)

    def encode(self) -> bytes:
        body = (self.body if isinstance(self.body, str) else json.dumps(self.body)).encode()
        headers = {"content-type": "application/json", "content-length": len(body), **self.headers}
        lines = [f"HTTP/1.1 {self.status} Status", *(f"{name}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + body


@dataclass(frozen=True)
class Stream:
    """Server-sent events. With a `gap`, each is a write of its own, and that many seconds follow it."""

    tokens: list[str]
    gap: float

    def packets(self) -> list[bytes]:
        deltas = [{"role": "assistant", "content": ""}, *({"content": token} for token in self.tokens)]
        bodies = [
            *({"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas),
            {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
            {"choices": [], "usage": completion().body["usage"]},
        ]
        envelope = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
        events = [*(f"data: {json.dumps(envelope | body)}\n\n" for body in bodies), "data: [DONE]\n\n", ""]
        head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
        packets = [head, *(f"{len(event):x}\r\n{event}\r\n".encode() for event in events)]
        return packets if self.gap else [b"".join(packets)]


def completion(*choices: dict[str, Any]) -> Reply:
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    envelope = {"object": "chat.completion", "created": 1_700_000_000, "model": MODEL, "usage": usage}
    return Reply(200, {"id": "chatcmpl-0", **envelope, "choices": choices})


def say(text: str | None, finish: str = "stop", **fields: object) -> Reply:
    message = {"role": "assistant", "content": text, **fields}
    return completion({"index": 0, "message": message, "finish_reason": finish})


def call(name: str, text: str | None = None, copies: int = 1, **arguments: object) -> Reply:
    function = {"name": name, "arguments": json.dumps(arguments)}
    calls = [{"id": "call_0" + "x" * n, "type": "function", "function": function} for n in range(copies)]
    return say(text, "tool_calls", tool_calls=calls)


def error(status: int, code: str, message: str, headers: dict[str, str] | None = None) -> Reply:
    body = {"error": {"message": message, "type": code, "param": None, "code": code}}
    return Reply(status, body, headers or {})


RESET = Reply(0, "")  # the socket is reset instead
RATE_LIMIT = error(429, "rate_limit_exceeded", "Rate limit reached.", {"retry-after": str(RETRY_AFTER)})
BUSY = error(503, "server_error", "The server is overloaded.")
HTML_502 = Reply(502, "<html><title>502 Bad Gateway</title></html>", {"content-type": "text/html"})
ERROR_IN_200 = Reply(200, {"error": {"message": "Provider returned error", "code": 502}})
EMPTY = say("")
NO_CHOICES = completion()
INVALID_ARGUMENTS = call("read", book="index", page="the first")
UNKNOWN_TOOL = call("teleport")

RECOVERABLE = (
    RATE_LIMIT,
    BUSY,
    HTML_502,
    RESET,
    ERROR_IN_200,
    EMPTY,
    NO_CHOICES,
    INVALID_ARGUMENTS,
    UNKNOWN_TOOL,
)

QUOTA = error(429, "insufficient_quota", "You exceeded your current quota, please check your plan.")
OVERFLOW = error(
    400,
    "context_length_exceeded",
    "This model's maximum context length is 8192 tokens. However, your messages resulted in 9000 tokens. "
    "Please reduce the length of the messages.",
)
TRUNCATED = say("The checksum is", "length")
FILTERED = say("The checksum", "content_filter")
REFUSAL = say(None, refusal="I can't help with that.")
BROKEN = error(500, "server_error", "The server had an error while processing your request.")
