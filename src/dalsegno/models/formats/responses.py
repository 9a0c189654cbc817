"""OpenAI's Responses format. Nothing is stored at the provider, so each request holds the whole history."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dalsegno.models.base import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.conversation_cache import EncodedConversation, cached_conversation
from dalsegno.models.dialects import dialect_of
from dalsegno.models.extras import Extra, Extras
from dalsegno.models.finishes import read_finish
from dalsegno.models.formats.attachments import data_url, pdf_fields
from dalsegno.models.formats.base import NotAReplyError, Sent, Target, WireFormat, offer_tools
from dalsegno.models.formats.responses_stream import ResponsesAccumulator
from dalsegno.models.formats.values import (
    JsonObject,
    as_count,
    as_json,
    as_object,
    as_objects,
    as_string,
    joined_parts,
)
from dalsegno.models.history import HistoryNormalizer, with_distinct_ids
from dalsegno.models.pricing import Tokens
from dalsegno.models.schemas import express
from dalsegno.models.settings import SAMPLING, for_responses, token_limit
from dalsegno.models.tool_schemas import plain_object
from dalsegno.models.transport import request_body

_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_NO_REASONING = re.compile(r"(ft:)?(gpt-[34]|chatgpt)")
_ENCRYPTED = "reasoning.encrypted_content"


def write(request: Request, target: Target, extras: Extras) -> tuple[bytes, Sent]:
    dialect = dialect_of(target.connection, target.model)
    body = {
        "store": False,
        **for_responses(request.settings, dialect.refused_settings),
        "model": target.model,
    }
    offer_tools(body, request, dialect, _tool)
    if "tools" in body and dialect.tools_need_no_reasoning and body.keys() & SAMPLING:
        # These models take a temperature only without reasoning, as they take tools on Chat Completions.
        body["reasoning"] = {"effort": "none"} | as_object(body.get("reasoning"))
    mode = dialect.schema_mode if Extra.SCHEMA_MODE in extras else None
    if output := express(request.output_schema, mode, has_tools="tools" in body):
        schema = {
            "type": "json_schema",
            "name": "output",
            "schema": output.schema,
            "strict": output.all_required,
        }
        body["text"] = {"format": schema} | as_object(body.get("text"))
    if Extra.ENCRYPTED_REASONING in extras and not _NO_REASONING.match(target.model):
        body["include"] = list(dict.fromkeys([*body.get("include", ()), _ENCRYPTED]))
    if extras.streams:
        body["stream"] = True
    opening = []
    if as_object(as_object(body.get("text")).get("format")).get("type") == "json_object":
        # This mode looks for the word "JSON" in the input, and not in the instructions.
        opening = [{"role": "system", "content": request.system}] if request.system.strip() else []
    elif request.system.strip():
        body["instructions"] = request.system
    origin = f"{target.origin}/responses"
    accepted = origin if Extra.EARLIER_REASONING in extras else ""

    def begin() -> EncodedConversation:
        return EncodedConversation(HistoryNormalizer(_CALL_ID, accepted), _items, opening)

    with cached_conversation(request, (target, "responses"), (opening, accepted), begin) as conversation:
        sent = Sent(origin, token_limit(body), usual_id=_CALL_ID if dialect.takes_own_ids else None)
        return request_body(body, conversation.encoded, "input"), sent


def _tool(tool: ToolSchema) -> JsonObject:
    # Strict mode is the default here, and would make every optional argument a required one.
    fields = {"name": tool.name, "description": tool.description, "parameters": plain_object(tool.parameters)}
    return {"type": "function", **fields, "strict": False}


def _items(history: list[Message]) -> Iterator[JsonObject]:
    for message in history:
        if message.role == "assistant":
            yield from _assistant(message)
        elif message.role == "tool":
            yield {
                "type": "function_call_output",
                "call_id": message.tool_call_id,
                "output": _content(message),
            }
        else:
            yield {"role": "user", "content": _content(message)}


def _content(message: Message) -> str | list[JsonObject]:
    files = [
        {"type": "input_image", "image_url": data_url(file), "detail": "auto"}
        if file.is_image
        else {"type": "input_file", **pdf_fields(file)}
        for file in message.files
    ]
    return [{"type": "input_text", "text": message.text}, *files] if files else message.text


def _assistant(message: Message) -> list[JsonObject]:
    """Put the text and the calls back among the reply's other items."""
    layout = (message.provider_data or {}).get("layout", [])
    text, calls = message.text, [_write_call(call) for call in message.tool_calls]
    slots = [slot for slot in layout if slot["type"] == "message"]
    is_edited = sum(slot["length"] for slot in slots) != len(text)  # then the last message takes it all
    items = []
    for slot in layout:
        if slot["type"] == "message":
            end = slot["length"] if not is_edited else len(text) if slot is slots[-1] else 0
            piece, text = text[:end], text[end:]
            items += [_write_message(piece, slot)] if piece else []
        elif slot["type"] != "function_call":
            items.append(slot)
        elif calls:
            items.append(slot | calls.pop(0))
    items += [_write_message(text, {})] if text else []
    items += calls
    while items and items[-1]["type"] == "reasoning":  # it is refused unless something follows it
        items.pop()
    return items


def _write_message(text: str, slot: JsonObject) -> JsonObject:
    item = {"type": "message", "role": "assistant", "content": text} | _picked(slot, "id", "phase")
    if "id" in item:
        item |= {"status": "completed", "content": [{"type": "output_text", "text": text, "annotations": []}]}
    return item


def _write_call(call: ToolCall) -> JsonObject:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


def read(body: JsonObject, sent: Sent) -> Reply:
    if not isinstance(body.get("output"), list) and not body.get("status"):
        raise NotAReplyError(body)
    items = as_objects(body.get("output"))
    messages = [item for item in items if item.get("type") == "message"]
    calls = with_distinct_ids(read_call(item) for item in items if item.get("type") == "function_call")
    finish, detail = _finish(body, items)
    if refusal := "".join(joined_parts(item.get("content"), "refusal") for item in messages):
        finish, detail = Finish.FILTERED, f"refusal: {refusal}"
    elif finish is Finish.COMPLETE and not calls and messages and messages[-1].get("phase") == "commentary":
        finish, detail = Finish.MALFORMED, "commentary, but no call and no answer"
    layout = _layout(items)
    kept = {"layout": layout} if any(slot.keys() - {"type", "length"} for slot in layout) else {}
    return Reply(
        text="".join(map(_text, messages)),
        tool_calls=calls,
        finish=finish,
        detail=detail,
        provider_data=sent.provider_data(kept, calls),
    )


def _text(message: JsonObject) -> str:
    content = message.get("content")
    return as_string(content) or joined_parts(content, "output_text", "text") or joined_parts(content, "text")


def read_call(item: JsonObject) -> ToolCall:
    id = as_string(item.get("call_id")) or as_string(item.get("id"))
    return ToolCall(id, as_string(item.get("name")), as_json(item.get("arguments")) or "{}")


def _finish(body: JsonObject, items: list[JsonObject]) -> tuple[Finish, str]:
    status, reason = body.get("status"), as_object(body.get("incomplete_details")).get("reason")
    if status in ("failed", "cancelled"):
        return Finish.OVERLOADED, str(status)
    answers = (item for item in items if item.get("type") in ("message", "function_call"))
    if reason or status == "incomplete" or any(item.get("status") == "incomplete" for item in answers):
        finish, detail = read_finish(reason, has_calls=True)
        return (finish, detail) if reason and detail else (Finish.TRUNCATED, "incomplete")
    return read_finish(status, has_calls=True)


def _layout(items: list[JsonObject]) -> list[JsonObject]:
    """Record the items that must go back. The text and the calls are stored elsewhere.

    OpenAI looks up a reasoning item that has no content, and finds none. And it refuses the id of a
    message or a call unless the reasoning that led to it is there.
    """
    reasoning = [item for item in items if item.get("type") == "reasoning"]
    hollow = [item for item in reasoning if not (item.get("encrypted_content") or item.get("content"))]
    ids = ("id",) if reasoning and not hollow else ()
    layout = []
    for item in items:
        if item.get("type") == "message":
            layout.append({"type": "message", "length": len(_text(item)), **_picked(item, *ids, "phase")})
        elif item.get("type") == "function_call":
            layout.append({"type": "function_call", **_picked(item, *ids, "namespace")})
        elif item.get("type") and item not in hollow:
            layout.append({name: value for name, value in item.items() if value is not None})
    return layout


def _picked(item: JsonObject, *names: str) -> JsonObject:
    return {name: item[name] for name in names if item.get(name)}


def count(body: JsonObject) -> Tokens:
    usage = as_object(body.get("usage"))
    prompt, output = as_count(usage.get("input_tokens")), as_count(usage.get("output_tokens"))
    tier = as_string(body.get("service_tier"))
    if not prompt:
        return Tokens(None, output or None, service_tier=tier)
    details = as_object(usage.get("input_tokens_details"))
    cached = as_count(details.get("cached_tokens")) or 0
    if cached > prompt:  # this gateway leaves the cached tokens out of the prompt's count
        prompt += cached
    written = min(as_count(details.get("cache_write_tokens")) or 0, prompt - cached)
    return Tokens(prompt, output, cached, written, service_tier=tier)


RESPONSES = WireFormat("/responses", write, read, count, ResponsesAccumulator)
