"""The server's side of Chat Completions. The model's name adds the rules of Gemini, DeepSeek or Mistral."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from dalsegno.failures import Kind
from dalsegno.files import File
from dalsegno.models import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.testing.script import pieces
from dalsegno.testing.wire import (
    IMAGE_TYPES,
    PDF_TYPES,
    Content,
    JsonBody,
    ServerEvent,
    ServerFormat,
    check_rule,
    file_at_url,
    fragments,
    sign,
)

_ERRORS = {
    Kind.RATE_LIMIT: (429, "rate_limit_exceeded", "Rate limit reached for requests."),
    Kind.OVERLOADED: (503, "server_is_overloaded", "The server is overloaded."),
    Kind.QUOTA: (429, "insufficient_quota", "You exceeded your current quota."),
    Kind.AUTH: (401, "invalid_api_key", "Incorrect API key provided."),
    Kind.UNAVAILABLE: (501, "not_implemented", "This server does not offer the service."),
    Kind.NOT_FOUND: (404, "model_not_found", "The model does not exist."),
    Kind.BAD_REQUEST: (400, "invalid_value", ""),
    Kind.CONTEXT_OVERFLOW: (400, "context_length_exceeded", "The maximum context length was exceeded."),
}
_TYPES = {
    "rate_limit_exceeded": "requests",
    "server_is_overloaded": "server_error",
    "insufficient_quota": "insufficient_quota",
    "not_implemented": "server_error",
}
_FINISHES = {
    Finish.TRUNCATED: "length",
    Finish.FILTERED: "content_filter",
    Finish.MALFORMED: "malformed_function_call",
    Finish.OVERLOADED: "insufficient_system_resource",
}
_NON_SETTINGS = ("model", "messages", "tools", "tool_choice", "response_format", "stream", "stream_options")


class OpenAIFormat(ServerFormat):
    """The errors that OpenAI's two formats share."""

    errors = _ERRORS

    def error_body(self, code: str, message: str) -> JsonBody:
        kind = _TYPES.get(code, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class ChatFormat(OpenAIFormat):
    def read(self, body: JsonBody) -> Request:
        system = [turn for turn in body["messages"] if turn["role"] in ("system", "developer")]
        turns = [turn for turn in body["messages"] if turn["role"] not in ("system", "developer")]
        _check(body, turns)
        functions = [tool["function"] for tool in body.get("tools", ())]
        tools = tuple(ToolSchema(f["name"], f.get("description", ""), f["parameters"]) for f in functions)
        withheld = body.get("tool_choice") == "none"
        settings = {name: value for name, value in body.items() if name not in _NON_SETTINGS}
        if "max_completion_tokens" in settings:
            settings["max_tokens"] = settings.pop("max_completion_tokens")
        return Request(
            system="\n\n".join(_text(turn["content"]) for turn in system),
            messages=tuple(map(_message, turns)),
            tools=() if withheld else tools,
            withheld_tools=tools if withheld else (),
            output_schema=body.get("response_format", {}).get("json_schema", {}).get("schema"),
            settings=settings,
        )

    def reply(self, reply: Reply, body: JsonBody) -> JsonBody:
        message: JsonBody = {"role": "assistant", "content": reply.text or None, "refusal": None}
        if reply.tool_calls:
            message["tool_calls"] = [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in reply.tool_calls
            ]
            if body["model"].startswith("gemini"):
                signature = {"thought_signature": sign(body["model"])}
                message["tool_calls"][0]["extra_content"] = {"google": signature}
        if body["model"].startswith("deepseek"):
            message["reasoning_content"] = "Let me think."
        reason = _FINISHES.get(reply.finish, "tool_calls" if reply.tool_calls else "stop")
        answer: JsonBody = {"id": "chatcmpl-scripted", "object": "chat.completion", "created": 0}
        answer |= {
            "model": body["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        }
        if reply.usage.total_tokens is not None:
            answer["usage"] = {
                "prompt_tokens": reply.usage.input_tokens,
                "completion_tokens": reply.usage.output_tokens,
                "total_tokens": reply.usage.total_tokens,
            }
        return answer

    def events(self, reply: Reply, body: JsonBody) -> Iterator[ServerEvent]:
        answer = self.reply(reply, body)
        (choice,), usage = answer.pop("choices"), answer.pop("usage", None)
        wants_usage = (body.get("stream_options") or {}).get("include_usage")
        head = answer | {"object": "chat.completion.chunk"} | ({"usage": None} if wants_usage else {})

        def chunk(delta: JsonBody, carries: Content | None = None, finish: str | None = None) -> ServerEvent:
            return ServerEvent.of(
                head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}, carries
            )

        yield chunk({"role": "assistant", "content": "" if reply.text else None, "refusal": None})
        yield ServerEvent(b": keep-alive\n\n")
        for piece in pieces(choice["message"].get("reasoning_content", "")):
            yield chunk({"reasoning_content": piece})
        for piece in pieces(reply.text):
            yield chunk({"content": piece}, "text")
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            opening = call | {"index": index, "function": call["function"] | {"arguments": ""}}
            yield chunk({"tool_calls": [opening]}, "arguments")
            for fragment in fragments(call["function"]["arguments"]):
                yield chunk(
                    {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}, "arguments"
                )
        yield chunk({}, finish=choice["finish_reason"])
        if usage and wants_usage:
            yield ServerEvent.of(head | {"choices": [], "usage": usage})
        yield ServerEvent(b"data: [DONE]\n\n")


def _parts(content: Any) -> list[JsonBody]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _text(content: Any) -> str:
    return "".join(part["text"] for part in _parts(content) if part["type"] == "text")


def _files(content: Any) -> Iterator[File]:
    for part in _parts(content):
        if part["type"] == "image_url":
            check_rule(isinstance(part["image_url"], dict), "Invalid 'image_url': expected an object.")
            yield from file_at_url(part["image_url"]["url"], IMAGE_TYPES)
        elif part["type"] == "file" and not part["file"].get("file_id"):
            check_rule(part["file"].get("filename"), "Missing required parameter: 'file.filename'.")
            yield from file_at_url(part["file"]["file_data"], PDF_TYPES, part["file"]["filename"])


def _message(turn: JsonBody) -> Message:
    calls = tuple(
        ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in turn.get("tool_calls") or ()
    )
    content = turn.get("content")
    return Message(
        turn["role"], _text(content), calls, turn.get("tool_call_id"), files=tuple(_files(content))
    )


def _check(body: JsonBody, turns: list[JsonBody]) -> None:
    check_rule(body.get("tools") != [], "Invalid 'tools': empty array.")
    for name in ("tool_choice", "parallel_tool_calls"):
        check_rule(
            "tools" in body or name not in body, f"'{name}' is only allowed when 'tools' are specified."
        )
    for turn in body["messages"]:
        kinds = ("text", "image_url", "file") if turn["role"] == "user" else ("text",)
        for part in _parts(turn.get("content")):
            check_rule(part["type"] in kinds, f"A {turn['role']} message can't have a {part['type']!r} part.")
    for turn in turns:
        check_rule(turn["role"] in ("user", "assistant", "tool"), f"Invalid role {turn['role']!r}.")
        check_rule(turn.get("tool_calls") != [], "Invalid 'tool_calls': empty array.")
        check_rule(turn.get("content") is not None or turn.get("tool_calls"), "Invalid 'content': got null.")
        for call in turn.get("tool_calls") or ():
            is_long = len(call["id"]) > 40 and "kimi" not in body["model"].lower()  # Kimi's own ids are long
            check_rule(call["id"] and not is_long, "A tool call id must have 1 to 40 characters.")
            check_rule(isinstance(json.loads(call["function"]["arguments"]), dict), "Invalid 'arguments'.")
    callers = [turn for turn in turns if turn.get("tool_calls")]
    if body["model"].startswith("gemini"):
        _check_gemini(callers, body["model"])
    elif body["model"].startswith("deepseek"):
        check_rule(
            all(t.get("reasoning_content") for t in callers), "`reasoning_content` must be passed back."
        )
        check_rule(body.get("response_format", {}).get("type") != "json_schema", "Invalid 'response_format'.")
    elif body["model"].startswith("mistral"):
        _check_mistral(turns)


def _check_gemini(callers: list[JsonBody], model: str) -> None:
    for turn in callers:
        signature = turn["tool_calls"][0].get("extra_content", {}).get("google", {}).get("thought_signature")
        check_rule(signature, "Function call is missing a thought_signature.")
        check_rule(
            signature in (sign(model), "skip_thought_signature_validator"), "Corrupted thought signature."
        )


def _check_mistral(turns: list[JsonBody]) -> None:
    for before, after in pairwise(turns):
        check_rule(
            (before["role"], after["role"]) != ("tool", "user"), "Unexpected role 'user' after 'tool'."
        )
    for turn in turns:
        extra = turn.keys() - {"role", "content", "tool_calls", "tool_call_id", "name"}
        check_rule(not extra, f"Extra inputs are not permitted: {sorted(extra)}.")
        for call in turn.get("tool_calls") or ():
            check_rule(call.keys() <= {"id", "type", "function"}, "Extra inputs are not permitted in a call.")
            check_rule(re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"]), "A call id must be 9 letters or digits.")
