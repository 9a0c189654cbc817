"""The Chat Completions format."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from dalsegno.files import File
from dalsegno.models.base import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.conversation_cache import EncodedConversation, cached_conversation
from dalsegno.models.dialects import Dialect, dialect_of
from dalsegno.models.extras import Extra, Extras
from dalsegno.models.finishes import known_finish, read_finish
from dalsegno.models.formats.attachments import data_url, pdf_fields, with_files_after_results
from dalsegno.models.formats.base import NotAReplyError, Sent, Target, WireFormat, offer_tools
from dalsegno.models.formats.chat_stream import ChatAccumulator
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
from dalsegno.models.settings import for_chat, token_limit
from dalsegno.models.tool_schemas import plain_object
from dalsegno.models.transport import request_body

# What Google documents for a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_LITELLM = "provider_specific_fields"  # where it keeps Gemini's signatures


def write(request: Request, target: Target, extras: Extras) -> tuple[bytes, Sent]:
    dialect = dialect_of(target.connection, target.model)
    body = for_chat(request.settings, dialect.refused_settings, dialect.max_tokens_field)
    body["model"] = target.model
    offer_tools(body, request, dialect, function_tool)
    if "tools" in body and dialect.tools_need_no_reasoning:
        body.setdefault("reasoning_effort", "none")
    mode = dialect.schema_mode if Extra.SCHEMA_MODE in extras else None
    if output := express(request.output_schema, mode, has_tools="tools" in body):
        # Strict mode has no optional properties, and to require one would override its default.
        schema = {"name": "output", "schema": output.schema, "strict": output.all_required}
        body.setdefault("response_format", {"type": "json_schema", "json_schema": schema})
    if extras.streams:
        body["stream"] = True
        if dialect.takes_stream_options and Extra.STREAM_USAGE in extras:
            body["stream_options"] = {"include_usage": True}
    sent = Sent(
        target.origin,
        token_limit(body),
        has_alternatives=body.get("n", 1) != 1,
        returned_fields=dialect.returned_fields,
        usual_id=dialect.call_id if dialect.takes_own_ids else None,
    )

    def begin() -> EncodedConversation:
        system = [{"role": "system", "content": request.system}] if request.system.strip() else []
        normalizer = HistoryNormalizer(dialect.call_id, target.origin)
        return EncodedConversation(normalizer, partial(_turns, dialect), system)

    with cached_conversation(request, target, request.system, begin) as conversation:
        return request_body(body, conversation.encoded), sent


def function_tool(tool: ToolSchema) -> JsonObject:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": plain_object(tool.parameters),
    }
    return {"type": "function", "function": function}


def _turns(dialect: Dialect, history: list[Message]) -> Iterator[JsonObject]:
    previous = None
    for message in with_files_after_results(history):
        if message.role == "assistant":
            yield _assistant(message, dialect)
        elif message.role == "tool":
            yield {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.text}
        else:
            if previous == "tool" and dialect.answers_tool_results:
                yield {"role": "assistant", "content": "Noted."}
            parts = [{"type": "text", "text": message.text}, *(_file_part(f, dialect) for f in message.files)]
            yield {"role": "user", "content": parts if message.files else message.text}
        previous = message.role


def _file_part(file: File, dialect: Dialect) -> JsonObject:
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": data_url(file)}}
    if dialect.has_document_urls:
        return {"type": "document_url", "document_url": data_url(file)}
    return {"type": "file", "file": pdf_fields(file)}


def _assistant(message: Message, dialect: Dialect) -> JsonObject:
    kept = message.provider_data or {}
    turn: JsonObject = {"role": "assistant", "content": message.text or None, **kept.get("message", {})}
    if dialect.needs_reasoning:
        turn.setdefault("reasoning_content", " ")
    if message.tool_calls:
        calls = turn["tool_calls"] = [_write_call(call) for call in message.tool_calls]
        for call, extra in zip(calls, kept.get("calls", ()), strict=False):
            if extra:
                call["extra_content"] = extra
        for call, fields in zip(calls, kept.get(_LITELLM, ()), strict=False):
            if fields:
                call[_LITELLM] = fields
        if dialect.signs_calls and _LITELLM not in calls[0] and "__thought__" not in calls[0]["id"]:
            calls[0].setdefault("extra_content", _UNSIGNED)
    return turn


def _write_call(call: ToolCall) -> JsonObject:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def read(body: JsonObject, sent: Sent) -> Reply:
    choices = as_objects(body.get("choices")) or [{}]
    choice = choices[0] if sent.has_alternatives else _joined(choices)
    if choice.get("error"):
        raise NotAReplyError({"error": choice["error"]})
    if not isinstance(choice.get("message"), dict) and not choice.get("finish_reason"):
        raise NotAReplyError(body)
    if choice.get("finish_reason") == "" and _stopped_by_itself(count(body).output):
        choice = choice | {"finish_reason": "stop"}
    message = as_object(choice.get("message"))
    given = as_objects(message.get("tool_calls"))
    calls = with_distinct_ids(map(read_call, given))
    finish, detail = _finish(choice, message, has_calls=bool(calls))
    return Reply(
        text=as_string(message.get("content")) or joined_parts(message.get("content"), "text"),
        tool_calls=calls,
        finish=finish,
        detail=detail,
        provider_data=sent.provider_data(_returned(message, given, sent), calls),
    )


def _stopped_by_itself(output_tokens: int | None) -> bool:
    """Snowflake's whole replies have an empty finish reason. Only a round count shows a cut."""
    return bool(output_tokens and output_tokens % 1024 and output_tokens % 1000)


def read_call(call: JsonObject) -> ToolCall:
    function = as_object(call.get("function"))
    arguments = as_json(function.get("arguments")) or "{}"
    return ToolCall(as_string(call.get("id")), as_string(function.get("name")), arguments)


def _joined(choices: list[JsonObject]) -> JsonObject:
    """Join a reply that a gateway has split, with its text in one choice and its calls in others."""
    if len(choices) == 1:
        return choices[0]
    messages = [as_object(choice.get("message")) for choice in choices]
    callers = [n for n, message in enumerate(messages) if as_objects(message.get("tool_calls"))]
    if not callers:
        return choices[0]
    calls: list[object] = []
    for n in callers:
        calls += [call for call in messages[n]["tool_calls"] if call not in calls]
    fields = {name: value for message in reversed(messages) for name, value in message.items() if value}
    endings = (
        (choice, _finish(choice, {}, has_calls=True)[0]) for choice in choices if choice.get("finish_reason")
    )
    flawed = (choice for choice, finish in endings if finish is not Finish.COMPLETE)
    return {**next(flawed, choices[callers[-1]]), "message": {**fields, "tool_calls": calls}}


def _finish(choice: JsonObject, message: JsonObject, *, has_calls: bool) -> tuple[Finish, str]:
    if refusal := as_string(message.get("refusal")) or joined_parts(message.get("content"), "refusal"):
        return Finish.FILTERED, f"refusal: {refusal}"
    # OpenRouter reports as "stop" some endings that the provider behind it calls flawed.
    native = choice.get("native_finish_reason")
    reason = choice.get("finish_reason") if known_finish(native) in (None, Finish.COMPLETE) else native
    return read_finish(reason, has_calls=has_calls)


def _returned(message: JsonObject, calls: list[JsonObject], sent: Sent) -> JsonObject:
    """Collect the data that the provider needs back with this turn."""
    fields = {name: message[name] for name in sent.returned_fields if message.get(name) is not None}
    if signatures := as_object(message.get(_LITELLM)).get("thought_signatures"):
        fields[_LITELLM] = {"thought_signatures": signatures}
    kept: JsonObject = {"message": fields} if fields else {}
    for key, name in (("calls", "extra_content"), (_LITELLM, _LITELLM)):
        if any(values := [call.get(name) for call in calls]):
            kept[key] = values
    return kept


def count(body: JsonObject) -> Tokens:
    usage, tier = as_object(body.get("usage")), as_string(body.get("service_tier"))
    prompt, completion = as_count(usage.get("prompt_tokens")), as_count(usage.get("completion_tokens"))
    if not prompt:  # no prompt is empty, so zero means that the gateway does not know
        return Tokens(None, completion or None, service_tier=tier)
    details = as_object(usage.get("prompt_tokens_details"))
    cached = as_count(details.get("cached_tokens")) or as_count(usage.get("prompt_cache_hit_tokens")) or 0
    if cached > prompt:  # this gateway leaves the cached tokens out of the prompt's count
        prompt += cached
    if (total := as_count(usage.get("total_tokens"))) and total > prompt + (completion or 0):
        completion = total - prompt  # Gemini and xAI count reasoning in the total alone
    written = min(as_count(details.get("cache_write_tokens")) or 0, prompt - cached)
    return Tokens(prompt, completion, cached, written, service_tier=tier)


CHAT = WireFormat("/chat/completions", write, read, count, ChatAccumulator)
