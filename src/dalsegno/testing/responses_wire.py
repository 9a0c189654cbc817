"""The server's side of OpenAI's Responses API. It seals reasoning items, and checks those sent back."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from dalsegno.failures import Kind
from dalsegno.files import File
from dalsegno.models import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.testing.chat_wire import OpenAIFormat
from dalsegno.testing.script import pieces
from dalsegno.testing.wire import (
    IMAGE_TYPES,
    PDF_TYPES,
    JsonBody,
    ServerEvent,
    check_rule,
    file_at_url,
    fragments,
    sign,
)

_NON_SETTINGS = {"model", "input", "instructions", "tools", "tool_choice", "text"}
_NON_SETTINGS |= {"stream", "stream_options", "store", "include"}
_SETTINGS = """access_programs background background_options context_management conversation frequency_penalty
    image max_output_tokens max_tool_calls metadata moderation parallel_tool_calls presence_penalty
    previous_response_id prompt prompt_cache_key prompt_cache_options prompt_cache_retention reasoning
    safety_identifier service_tier storage_routing temperature top_logprobs top_p truncation user"""
# For each type of item, the prefix of its id, its required fields and its other fields.
_ITEMS = {
    "message": ("msg", "role content", "phase"),
    "function_call": ("fc", "call_id name arguments", "namespace caller"),
    "function_call_output": ("fc", "call_id output", "name namespace caller"),
    "reasoning": ("rs", "summary", "encrypted_content content"),
}
_PARTS = {
    "input_text": "text prompt_cache_breakpoint",
    "input_image": "image_url file_id detail prompt_cache_breakpoint",
    "input_file": "file_data file_id file_url filename detail prompt_cache_breakpoint",
    "output_text": "text annotations logprobs",
    "refusal": "refusal",
}
_INCOMPLETE = {
    Finish.TRUNCATED: "max_output_tokens",
    Finish.FILTERED: "content_filter",
    Finish.MALFORMED: "malformed_function_call",  # a gateway's word: OpenAI has none
}
_REASONING_MODEL = re.compile(r"o\d|gpt-[5-9](?!.*chat)")
# An item that was made after a reasoning item has that item's tag in its id.
_REASONED_ID = re.compile(r"(?:msg|fc)_(reasoned[0-9a-f]+)_\d+")
_SEALED = "scripted-"


class ResponsesFormat(OpenAIFormat):
    def read(self, body: JsonBody) -> Request:
        _check_fields(body, "", "model input", [*_NON_SETTINGS, *_SETTINGS.split()])
        items = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        for index, item in enumerate(items):
            _check_item(item, f"input[{index}].")
        _check_reasoning(items, is_stored=body.get("store") is not False)
        tools = tuple(_tool(tool, f"tools[{n}].") for n, tool in enumerate(body.get("tools") or ()))
        withheld = body.get("tool_choice") == "none"
        settings = {name: value for name, value in body.items() if name not in _NON_SETTINGS}
        if (limit := settings.pop("max_output_tokens", None)) is not None:
            check_rule(limit >= 16, "Invalid 'max_output_tokens': expected a value >= 16.")
            settings["max_tokens"] = limit
        system = [item for item in items if item.get("role") in ("system", "developer")]
        instructions = [body.get("instructions"), *(_text(item["content"]) for item in system)]
        return Request(
            system="\n\n".join(filter(None, instructions)),
            messages=_messages([item for item in items if item not in system]),
            tools=() if withheld else tools,
            withheld_tools=tools if withheld else (),
            output_schema=_output_schema(body.get("text") or {}),
            settings=settings,
        )

    def reply(self, reply: Reply, body: JsonBody) -> JsonBody:
        answer = _begun(body) | {"status": "completed", "output": list(_output(reply, body))}
        if reason := _INCOMPLETE.get(reply.finish):
            answer |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        elif reply.finish is Finish.OVERLOADED:
            error = {"code": "server_error", "message": self.errors[Kind.OVERLOADED][2]}
            answer |= {"status": "failed", "error": error}
        if (usage := reply.usage).total_tokens is not None:
            answer["usage"] = {
                "input_tokens": usage.input_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.total_tokens,
            }
        return answer

    def events(self, reply: Reply, body: JsonBody) -> Iterator[ServerEvent]:
        answer = self.reply(reply, body)
        begun: JsonBody = {"response": _begun(body)}
        events = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(answer["output"]):
            events += [(kind, {"output_index": index, **fields}) for kind, fields in _item_events(item)]
        events.append((answer["status"], {"response": answer}))
        for number, (kind, fields) in enumerate(events):
            event = ServerEvent.of({"type": f"response.{kind}", "sequence_number": number, **fields})
            if "delta" in fields:
                event = replace(event, carries="text" if kind == "output_text.delta" else "arguments")
            yield event

    def overloaded_event(self, number: int) -> ServerEvent:
        _, code, message = self.errors[Kind.OVERLOADED]
        return ServerEvent.of(
            {"type": "error", "code": code, "message": message, "param": None, "sequence_number": number}
        )


# Replies


def _begun(body: JsonBody) -> JsonBody:
    return {
        "id": "resp_scripted",
        "object": "response",
        "created_at": 0,
        "model": body["model"],
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "parallel_tool_calls": body.get("parallel_tool_calls", True),
        "tool_choice": body.get("tool_choice", "auto"),
        "tools": body.get("tools") or [],
        "usage": None,
    }


def _output(reply: Reply, body: JsonBody) -> Iterator[JsonBody]:
    tag = sign(body["input"], reply.text, [call.id for call in reply.tool_calls])
    effort = (body.get("reasoning") or {}).get("effort")
    if effort != "none" and (effort or _REASONING_MODEL.match(body["model"])):
        tag = f"reasoned{tag}"
        yield {"type": "reasoning", "id": f"rs_{tag}", "summary": [], "encrypted_content": _seal(f"rs_{tag}")}
    status = "completed" if reply.finish is Finish.COMPLETE else "incomplete"
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
        yield {
            "type": "message",
            "id": f"msg_{tag}_0",
            "role": "assistant",
            "status": status,
            "content": [part],
        }
    for n, call in enumerate(reply.tool_calls):
        made = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        yield {"type": "function_call", "id": f"fc_{tag}_{n}", "status": status, **made}


def _seal(id: str) -> str:
    return _SEALED + sign(id)


def _item_events(item: JsonBody) -> Iterator[tuple[str, JsonBody]]:
    at: JsonBody = {"item_id": item["id"]}
    if item["type"] == "message":
        at["content_index"], part = 0, item["content"][0]
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", at | {"part": part | {"text": ""}}
        for piece in pieces(part["text"]):
            yield "output_text.delta", at | {"delta": piece, "logprobs": []}
        yield "output_text.done", at | {"text": part["text"], "logprobs": []}
        yield "content_part.done", at | {"part": part}
    elif item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        for fragment in fragments(item["arguments"]):
            yield "function_call_arguments.delta", at | {"delta": fragment}
        yield "function_call_arguments.done", at | {"arguments": item["arguments"]}
    else:
        yield "output_item.added", {"item": item | {"encrypted_content": None}}
    yield "output_item.done", {"item": item}


# Requests


def _messages(items: list[JsonBody]) -> tuple[Message, ...]:
    """The items of one reply make one message."""
    messages: list[Message] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            output = item["output"]
            messages.append(Message("tool", _text(output), (), item["call_id"], files=_files(output)))
        elif item.get("role") == "user":
            messages.append(Message("user", _text(item["content"]), files=_files(item["content"])))
        elif kind != "reasoning":
            is_same_reply = messages and messages[-1].role == "assistant"
            said = messages.pop() if is_same_reply else Message("assistant", "")
            if kind == "message":
                messages.append(replace(said, text=said.text + _text(item["content"])))
            else:
                call = ToolCall(item["call_id"], item["name"], item["arguments"])
                messages.append(replace(said, tool_calls=(*said.tool_calls, call)))
    return tuple(messages)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"].endswith("_text"))


def _files(content: Any) -> tuple[File, ...]:
    files = []
    for part in () if isinstance(content, str) else content:
        if part["type"] == "input_image" and not part.get("file_id"):
            check_rule(isinstance(part["image_url"], str), "Invalid 'image_url': expected a string.")
            files += file_at_url(part["image_url"], IMAGE_TYPES)
        elif part["type"] == "input_file" and not (part.get("file_id") or part.get("file_url")):
            check_rule(part.get("filename"), "Missing required parameter: 'filename'.")
            files += file_at_url(part["file_data"], PDF_TYPES, part["filename"])
    return tuple(files)


def _tool(tool: JsonBody, where: str) -> ToolSchema:
    optional = "description parameters strict allowed_callers async defer_loading output_schema"
    _check_fields(tool, where, "type name", optional.split())
    if tool.get("strict"):
        _check_strict(tool["parameters"])
    return ToolSchema(tool["name"], tool.get("description") or "", tool.get("parameters") or {})


def _output_schema(text: JsonBody) -> JsonBody | None:
    _check_fields(text, "text.", "", ("format", "verbosity"))
    mode = text.get("format") or {}
    if mode.get("type") != "json_schema":
        return None
    _check_fields(mode, "text.format.", "type name schema", ("strict", "description"))
    if mode.get("strict"):
        _check_strict(mode["schema"])
    return dict(mode["schema"])


def _check_fields(value: JsonBody, where: str, required: str, optional: Collection[str]) -> None:
    for name in required.split():
        check_rule(value.get(name) is not None, f"Missing required parameter: '{where}{name}'.")
    for name in value:
        check_rule(name in optional or name in required.split(), f"Unknown parameter: '{where}{name}'.")


def _check_strict(schema: JsonBody) -> None:
    properties = schema.get("properties", {})
    if schema.get("type") == "object":
        check_rule(
            schema.get("additionalProperties") is False
            and set(schema.get("required", ())) == set(properties),
            "Invalid strict schema: an object must require every property, and allow no others.",
        )
    inner = [*properties.values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    for each in (*inner, schema.get("items")):
        if isinstance(each, dict):
            _check_strict(each)


def _check_item(item: JsonBody, where: str) -> None:
    kind = item.get("type", "message")
    check_rule(kind in _ITEMS, f"Invalid value for '{where}type': {kind!r}.")
    prefix, required, optional = _ITEMS[kind]
    _check_fields(item, where, required, ["type", "id", "status", *optional.split()])
    check_rule((item.get("id") or prefix).startswith(prefix), f"'{where}id' must begin with {prefix!r}.")
    if "call_id" in item:
        check_rule(0 < len(item["call_id"]) <= 64, f"'{where}call_id' must have 1 to 64 characters.")
    if kind == "function_call":
        check_rule(isinstance(json.loads(item["arguments"]), dict), f"Invalid '{where}arguments'.")
    elif kind == "function_call_output":
        _check_parts(item["output"], f"{where}output", "input_text input_image input_file")
    elif kind == "message":
        role = item["role"]
        check_rule(role in ("user", "assistant", "system", "developer"), f"Invalid role {role!r}.")
        kinds = "output_text refusal" if role == "assistant" else "input_text input_image input_file"
        _check_parts(item["content"], f"{where}content", kinds)


def _check_parts(content: Any, where: str, kinds: str) -> None:
    for n, part in enumerate(() if isinstance(content, str) else content):
        check_rule(part["type"] in kinds.split(), f"Invalid value for '{where}[{n}].type': {part['type']!r}.")
        _check_fields(part, f"{where}[{n}].", "type", _PARTS[part["type"]].split())


def _check_reasoning(items: list[JsonBody], *, is_stored: bool) -> None:
    seen: set[str] = set()
    for item, following in zip(items, [*items[1:], {}], strict=False):
        id = item.get("id") or ""
        check_rule(not id or id not in seen, f"Duplicate item found with id {id}.")
        seen.add(id)
        if made_after := _REASONED_ID.fullmatch(id):
            check_rule(
                f"rs_{made_after[1]}" in seen, f"Item {id!r} came without its required 'reasoning' item."
            )
        if item.get("type") != "reasoning":
            continue
        sealed = item.get("encrypted_content") or ""
        check_rule(sealed or is_stored, f"Item {id!r} not found. Items are not kept when `store` is false.")
        # Only this server's own seals are checked, not one from an http(...) step.
        check_rule(
            not sealed.startswith(_SEALED) or sealed == _seal(id),
            f"The encrypted content for item {id!r} could not be verified.",
        )
        check_rule(
            following.get("type") in ("function_call", "reasoning") or following.get("role") == "assistant",
            f"Item {id!r} of type 'reasoning' came without its required following item.",
        )
