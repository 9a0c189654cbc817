"""The server's side of Anthropic's Messages API. It signs thinking blocks, and checks those sent back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from dalsegno.failures import Kind
from dalsegno.files import File
from dalsegno.models import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.testing.script import pieces
from dalsegno.testing.wire import (
    IMAGE_TYPES,
    PDF_TYPES,
    JsonBody,
    ServerEvent,
    ServerFormat,
    check_rule,
    decoded_file,
    fragments,
    sign,
)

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
_NON_SETTINGS = (
    "model",
    "system",
    "messages",
    "tools",
    "tool_choice",
    "output_config",
    "stream",
    "cache_control",
)
_BLOCKS = {
    "user": ("text", "image", "document", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "tool_result": ("text", "image", "document"),
}
_THOUGHT = "Let me think."
_SIGNED = "scripted-"


class MessagesFormat(ServerFormat):
    errors = _ERRORS

    def __init__(self) -> None:
        self._threads: dict[str, JsonBody] = {}  # what the server keeps of each, by the id of its last reply
        self._numbers = count(1)

    def _whole(self, body: JsonBody) -> JsonBody:
        """Add the tools, the system prompt and the turns of the thread that the request goes on with."""
        if not (previous := (body.get("thread") or {}).get("previous_message_id")):
            return body
        check_rule(previous in self._threads, "thread.previous_message_id: no such message.")
        kept = self._threads[previous]
        return kept | body | {"messages": [*kept["messages"], *body["messages"]]}

    def read(self, body: JsonBody) -> Request:
        body = self._whole(body)
        check_rule(isinstance(body.get("max_tokens"), int), "max_tokens: Field required.")
        check_rule(body.get("tools") or "tool_choice" not in body, "tool_choice: only allowed with tools.")
        for index, turn in enumerate(body["messages"]):
            _check_turn(turn, f"messages.{index}")
        check_rule("stream_options" not in body, "stream_options: Extra inputs are not permitted.")
        _check_thinking(body)
        _check_cache_marks(body)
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

    def reply(self, reply: Reply, body: JsonBody) -> JsonBody:
        body = self._whole(body)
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
        if body.get("thread"):
            answer["id"] += f"_{next(self._numbers)}"
            turns = [*body["messages"], {"role": "assistant", "content": content}]
            kept = {name: body[name] for name in ("system", "tools") if name in body}
            self._threads[answer["id"]] = kept | {"messages": turns}
        return answer

    def events(self, reply: Reply, body: JsonBody) -> Iterator[ServerEvent]:
        answer = self.reply(reply, body)
        begun: JsonBody = answer | {"content": [], "stop_reason": None}
        ended: JsonBody = {"delta": {"stop_reason": answer["stop_reason"], "stop_sequence": None}}
        if usage := answer.get("usage"):
            begun["usage"], ended["usage"] = (
                usage | {"output_tokens": 1},
                {"output_tokens": usage["output_tokens"]},
            )
        yield ServerEvent.of({"type": "message_start", "message": begun})
        yield ServerEvent.of({"type": "ping"})
        arguments = (call.arguments for call in reply.tool_calls)
        for index, block in enumerate(answer["content"]):
            yield from _block_events(index, block, arguments)
        yield ServerEvent.of({"type": "message_delta", **ended})
        yield ServerEvent.of({"type": "message_stop"})

    def error_body(self, code: str, message: str) -> JsonBody:
        return {"type": "error", "error": {"type": code, "message": message}}


def _block_events(index: int, block: JsonBody, arguments: Iterator[str]) -> Iterator[ServerEvent]:
    def start(**empty: object) -> ServerEvent:
        return ServerEvent.of({"type": "content_block_start", "index": index, "content_block": block | empty})

    def delta(kind: str, **fields: str) -> JsonBody:
        return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", **fields}}

    if block["type"] == "text":
        yield start(text="")
        yield from (ServerEvent.of(delta("text", text=piece), "text") for piece in pieces(block["text"]))
    elif block["type"] == "thinking":
        yield start(thinking="", signature="")
        yield from (ServerEvent.of(delta("thinking", thinking=piece)) for piece in pieces(block["thinking"]))
        yield ServerEvent.of(delta("signature", signature=block["signature"]))
    else:
        yield start(input={})
        text = next(arguments)
        for fragment in ["", *fragments("" if text == "{}" else text)]:  # no arguments come as no JSON
            yield ServerEvent.of(delta("input_json", partial_json=fragment), "arguments")
    yield ServerEvent.of({"type": "content_block_stop", "index": index})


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
    said: list[Message] = []
    files: list[File] = []  # they go with the next text, or else with the last
    for block in blocks:
        if block["type"] == "tool_result":
            check_rule(not said and not files, "`tool_result` blocks must come first in their turn.")
            content = _blocks(block.get("content", ""))
            returned = tuple(file for each in content for file in _files(each))
            is_error = block.get("is_error", False)
            yield Message("tool", _text(content), (), block["tool_use_id"], is_error, files=returned)
        elif block["type"] == "text":
            said.append(Message("user", block["text"], files=tuple(files)))
            files.clear()
        else:
            files += _files(block)
    if files:
        last = said.pop() if said else Message("user", "")
        said.append(replace(last, files=(*last.files, *files)))
    yield from said


def _files(block: JsonBody) -> list[File]:
    """A file that is given by its address or its id is accepted, and is not fetched."""
    if block["type"] == "text":
        return []
    is_image, source = block["type"] == "image", block["source"]
    known = {"transformations"} if is_image else {"title", "context", "citations"}
    extra = block.keys() - {"type", "source", "cache_control", *known}
    check_rule(not extra, f"{block['type']}: Extra inputs are not permitted: {sorted(extra)}.")
    if source["type"] in ("url", "file") or (not is_image and source["type"] in ("text", "content")):
        return []
    check_rule(source["type"] == "base64", f"{block['type']}: unexpected source type {source['type']!r}.")
    allowed = IMAGE_TYPES if is_image else PDF_TYPES
    return [decoded_file(source["media_type"], source["data"], allowed, block.get("title"))]


def _check_turn(turn: JsonBody, where: str) -> None:
    check_rule(turn["role"] in ("user", "assistant"), f"{where}: unexpected role {turn['role']!r}.")
    check_rule(turn["content"], f"{where}: all messages must have non-empty content.")
    _check_blocks(turn["content"], turn["role"], where)


def _check_blocks(content: Any, parent: str, where: str) -> None:
    for block in _blocks(content):
        check_rule(block["type"] in _BLOCKS[parent], f"{where}: no `{block['type']}` block may be here.")
        if block["type"] == "text":
            check_rule(block["text"].strip(), f"{where}: text content blocks must be non-empty.")
        elif block["type"] == "tool_use":
            check_rule(re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]), f"{where}: invalid `tool_use` id.")
            check_rule(isinstance(block["input"], dict), f"{where}: `input` must be an object.")
        elif block["type"] == "tool_result":
            inner = block.get("content")
            check_rule(
                inner or not block.get("is_error"), f"{where}: content cannot be empty if `is_error` is true."
            )
            if isinstance(inner, list):
                _check_blocks(inner, "tool_result", where)


def _check_cache_marks(body: JsonBody) -> None:
    blocks = [block for turn in body["messages"] for block in _blocks(turn["content"])]
    inner = [each for block in blocks for each in _blocks(block.get("content", ()))]
    places = [body, *body.get("tools", ()), *_blocks(body.get("system", ())), *blocks, *inner]
    marked = [place for place in places if place.get("cache_control")]
    check_rule(
        len(marked) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(marked)}."
    )
    for place in marked:
        check_rule(
            place["cache_control"].get("type") == "ephemeral", "cache_control: the type must be 'ephemeral'."
        )
        check_rule(
            "thinking" not in place.get("type", ""), "cache_control: not permitted on a thinking block."
        )


def _unmarked(content: Any) -> list[JsonBody]:
    """Blocks as the model reads them. A cache mark may move, and text may be a string or a block."""
    return [
        {k: _unmarked(v) if k == "content" else v for k, v in block.items() if k != "cache_control"}
        for block in _blocks(content)
    ]


def _signature(thought: str, body: JsonBody, turns_before: int) -> str:
    before = body.get("system", ()), body.get("tools", ()), body["messages"][:turns_before]
    return _SIGNED + sign(thought, *map(_unmarked, before))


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
