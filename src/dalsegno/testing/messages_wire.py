"""The server's side of Anthropic's Messages API. It signs thinking blocks, and checks those sent back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from dalsegno.failures import Kind
from dalsegno.models import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.testing.script import HttpReply
from dalsegno.testing.wire import JsonBody, WireFormat, check_rule, sign

_ERRORS = {
    Kind.RATE_LIMIT: (429, "rate_limit_error", "This request would exceed your rate limit."),
    Kind.OVERLOADED: (529, "overloaded_error", "Overloaded."),
    Kind.QUOTA: (400, "invalid_request_error", "Your credit balance is too low to access the API."),
    Kind.AUTH: (401, "authentication_error", "Invalid API key."),
    Kind.UNAVAILABLE: (501, "not_implemented", "This server does not offer the service."),
    Kind.NOT_FOUND: (404, "not_found_error", "No such model."),
    Kind.BAD_REQUEST: (400, "invalid_request_error", ""),
    Kind.CONTEXT_OVERFLOW: (400, "invalid_request_error", "prompt is too long: 200001 tokens > 200000."),
}
_FINISHES = {
    Finish.TRUNCATED: "max_tokens",
    Finish.FILTERED: "refusal",
    Finish.MALFORMED: "schema_enforcement_failed",
    Finish.OVERLOADED: "error",
}
_NON_SETTINGS = ("model", "system", "messages", "tools", "tool_choice", "output_config")
_THOUGHT = "Let me think."
_SIGNED = "scripted-"


class MessagesFormat(WireFormat):
    errors = _ERRORS

    def read(self, body: JsonBody) -> Request:
        check_rule(isinstance(body.get("max_tokens"), int), "max_tokens: Field required.")
        check_rule(body.get("tools") or "tool_choice" not in body, "tool_choice: only allowed with tools.")
        for index, turn in enumerate(body["messages"]):
            _check_turn(turn, f"messages.{index}")
        _check_thinking(body)
        tools = tuple(
            ToolSchema(tool["name"], tool.get("description", ""), tool["input_schema"])
            for tool in body.get("tools", ())
        )
        withheld = body.get("tool_choice", {}).get("type") == "none"
        request = Request(
            system=_text(body.get("system", "")),
            messages=tuple(message for turn in body["messages"] for message in _messages(turn)),
            tools=() if withheld else tools,
            withheld_tools=tools if withheld else (),
            output_schema=body.get("output_config", {}).get("format", {}).get("schema"),
            settings={name: value for name, value in body.items() if name not in _NON_SETTINGS},
        )
        has_calls = any(message.tool_calls for message in request.messages)
        check_rule(tools or not has_calls, "A request with `tool_use` blocks must define `tools`.")
        return request

    def reply(self, reply: Reply, body: JsonBody) -> HttpReply:
        content: list[JsonBody] = []
        if body.get("thinking", {}).get("type") in ("enabled", "adaptive"):
            signature = _signature(_THOUGHT, body, len(body["messages"]))
            content.append({"type": "thinking", "thinking": _THOUGHT, "signature": signature})
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        for call in reply.tool_calls:
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": _input(call)})
        reason = _FINISHES.get(reply.finish, "tool_use" if reply.tool_calls else "end_turn")
        answer: JsonBody = {
            "id": "msg_scripted",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
        }
        answer |= {"content": content, "stop_reason": reason, "stop_sequence": None}
        if (usage := reply.usage).total_tokens is not None:
            answer["usage"] = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        return HttpReply(200, answer)

    def error_body(self, code: str, message: str) -> JsonBody:
        return {"type": "error", "error": {"type": code, "message": message}}


def _input(call: ToolCall) -> object:
    try:
        return json.loads(call.arguments)
    except ValueError:
        return call.arguments


def _blocks(content: Any) -> list[JsonBody]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _text(content: Any) -> str:
    return "".join(block["text"] for block in _blocks(content) if block["type"] == "text")


def _messages(turn: JsonBody) -> Iterator[Message]:
    blocks = _blocks(turn["content"])
    if turn["role"] == "assistant":
        uses = [block for block in blocks if block["type"] == "tool_use"]
        calls = [ToolCall(u["id"], u["name"], json.dumps(u["input"], ensure_ascii=False)) for u in uses]
        yield Message("assistant", _text(blocks), tuple(calls))
        return
    for block in blocks:
        if block["type"] == "tool_result":
            text = _text(block.get("content", ""))
            yield Message("tool", text, (), block["tool_use_id"], block.get("is_error", False))
        else:
            yield Message("user", block["text"])


def _check_turn(turn: JsonBody, where: str) -> None:
    check_rule(turn["role"] in ("user", "assistant"), f"{where}: unexpected role {turn['role']!r}.")
    check_rule(turn["content"], f"{where}: all messages must have non-empty content.")
    for block in _blocks(turn["content"]):
        if block["type"] == "text":
            check_rule(block["text"].strip(), f"{where}: text content blocks must be non-empty.")
        elif block["type"] == "tool_use":
            check_rule(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"{where}: invalid `tool_use` id.")
            check_rule(isinstance(block["input"], dict), f"{where}: `input` must be an object.")
        elif block["type"] == "tool_result" and block.get("is_error"):
            check_rule(block.get("content"), f"{where}: content cannot be empty if `is_error` is true.")


def _signature(thought: str, body: JsonBody, turns_before: int) -> str:
    return _SIGNED + sign(thought, body.get("system"), body.get("tools"), body["messages"][:turns_before])


def _check_thinking(body: JsonBody) -> None:
    loop: list[list[JsonBody]] = []  # the assistant's turns since the user last spoke
    for index, turn in enumerate(body["messages"]):
        blocks = _blocks(turn["content"])
        if turn["role"] == "assistant":
            loop.append(blocks)
        elif blocks[0]["type"] != "tool_result":
            loop.clear()
        for block in blocks:
            # Only this server's own signatures are checked, not one from an http(...) step.
            if block["type"] == "thinking" and block["signature"].startswith(_SIGNED):
                check_rule(
                    block["signature"] == _signature(block["thinking"], body, index),
                    f"messages.{index}: the `thinking` block, or what came before it, has been changed.",
                )
    thinking = body.get("thinking", {})
    if thinking.get("type") == "enabled":
        check_rule(
            body["max_tokens"] > thinking["budget_tokens"], "`max_tokens` must exceed `budget_tokens`."
        )
        check_rule(
            not loop or loop[0][0]["type"] in ("thinking", "redacted_thinking"),
            "When `thinking` is enabled, the final assistant turn must start with a thinking block.",
        )
