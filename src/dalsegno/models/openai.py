"""The Chat Completions format."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial

from dalsegno.models.adapter import (
    Adapter,
    JsonObject,
    NotAReplyError,
    Written,
    as_count,
    as_object,
    as_string,
)
from dalsegno.models.base import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.connection import Provider, ProviderConfig
from dalsegno.models.conversation_cache import EncodedConversation, cached_conversation
from dalsegno.models.dialects import Dialect, dialect_of
from dalsegno.models.finishes import known_finish, read_finish
from dalsegno.models.history import HistoryNormalizer, with_distinct_ids
from dalsegno.models.pricing import Tokens
from dalsegno.models.schemas import express
from dalsegno.models.settings import for_chat, token_limit
from dalsegno.models.transport import request_body

# What Google documents for a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIModel(Adapter):
    """A model at OpenAI, or at any server that speaks Chat Completions.

    Args:
        name: The provider's name for the model.
        base_url: The address, with its `/v1`. Default: `$OPENAI_BASE_URL`, else OpenAI's.
        api_key: Default: `$OPENAI_API_KEY`, unless `base_url` is some other address.
        timeout: Seconds after which one request is given up.
        requests_per_minute: A pace that all runs in this process keep together.
        price: US dollars per million input and output tokens. Default: the price in genai-prices.
    """

    provider = Provider(
        id="openai",
        client_class="AsyncOpenAI",
        default_url="https://api.openai.com/v1",
        path="/chat/completions",
        key_variables=("OPENAI_API_KEY",),
        account_headers=("OpenAI-Organization", "OpenAI-Project"),
    )

    def _write(self, request: Request, connection: ProviderConfig) -> Written:
        dialect = dialect_of(connection, self.model_id)
        body = for_chat(request.settings, dialect.refused_settings, dialect.max_tokens_field)
        body["model"] = self.model_id
        if request.tools:
            body["tools"] = [function_tool(tool) for tool in request.tools]
        elif request.withheld_tools and dialect.lists_withheld_tools:
            body |= {"tools": [function_tool(tool) for tool in request.withheld_tools], "tool_choice": "none"}
        else:
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)
        if "tools" in body and dialect.tools_need_no_reasoning:
            body.setdefault("reasoning_effort", "none")
        if output := express(request.output_schema, dialect.schema_mode, has_tools="tools" in body):
            # Strict mode has no optional properties, and to require one would override its default.
            schema = {"name": "output", "schema": output.schema, "strict": output.all_required}
            body.setdefault("response_format", {"type": "json_schema", "json_schema": schema})

        def begin() -> EncodedConversation:
            system = [{"role": "system", "content": request.system}] if request.system.strip() else []
            normalizer = HistoryNormalizer(dialect.call_id, self._origin(connection))
            return EncodedConversation(normalizer, partial(_turns, dialect), system)

        with cached_conversation(request, (connection, self.model_id), request.system, begin) as conversation:
            return Written(
                request_body(body, conversation.encoded),
                max_tokens=token_limit(body),
                has_alternatives=body.get("n", 1) != 1,
            )

    def _read(self, body: JsonObject, sent: Written, connection: ProviderConfig) -> Reply:
        choices = [as_object(choice) for choice in _as_list(body.get("choices"))] or [{}]
        choice = choices[0] if sent.has_alternatives else _joined(choices)
        if choice.get("error"):
            raise NotAReplyError({"error": choice["error"]})
        if not isinstance(choice.get("message"), dict) and not choice.get("finish_reason"):
            raise NotAReplyError(body)
        message = as_object(choice.get("message"))
        calls = [as_object(call) for call in _as_list(message.get("tool_calls"))]
        finish, detail = _finish(choice, message, has_calls=bool(calls))
        kept = _provider_data(message, calls, dialect_of(connection, self.model_id))
        return Reply(
            text=_parts(message.get("content"), "text"),
            tool_calls=with_distinct_ids(map(_read_call, calls)),
            finish=finish,
            detail=detail,
            provider_data={"origin": self._origin(connection), **kept} if kept else None,
        )

    def _count(self, usage: JsonObject) -> Tokens:
        prompt, completion = as_count(usage.get("prompt_tokens")), as_count(usage.get("completion_tokens"))
        if not prompt:  # no prompt is empty, so zero means that the gateway does not know
            return Tokens(None, completion or None)
        details = as_object(usage.get("prompt_tokens_details"))
        read = as_count(details.get("cached_tokens")) or as_count(usage.get("prompt_cache_hit_tokens")) or 0
        if read > prompt:  # this gateway leaves the cached tokens out of the prompt's count
            prompt += read
        if (total := as_count(usage.get("total_tokens"))) and total > prompt + (completion or 0):
            completion = total - prompt  # Gemini and xAI count reasoning in the total alone
        written = min(as_count(details.get("cache_write_tokens")) or 0, prompt - read)
        return Tokens(prompt, completion, read, written)


def function_tool(tool: ToolSchema) -> JsonObject:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _turns(dialect: Dialect, history: list[Message]) -> Iterator[JsonObject]:
    previous = None
    for message in history:
        if message.role == "assistant":
            yield _assistant(message, dialect)
        elif message.role == "tool":
            yield {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.text}
        else:
            if previous == "tool" and dialect.answers_tool_results:
                yield {"role": "assistant", "content": "Noted."}
            yield {"role": "user", "content": message.text}
        previous = message.role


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
        if dialect.signs_calls:
            calls[0].setdefault("extra_content", _UNSIGNED)
    return turn


def _write_call(call: ToolCall) -> JsonObject:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _read_call(call: JsonObject) -> ToolCall:
    function = as_object(call.get("function"))
    arguments = function.get("arguments")
    if arguments is None or arguments == "":
        arguments = "{}"
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(as_string(call.get("id")), as_string(function.get("name")), arguments)


def _joined(choices: list[JsonObject]) -> JsonObject:
    """Join a reply that a gateway has split, with its text in one choice and its calls in others."""
    if len(choices) == 1:
        return choices[0]
    messages = [as_object(choice.get("message")) for choice in choices]
    callers = [n for n, message in enumerate(messages) if _as_list(message.get("tool_calls"))]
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
    if refusal := as_string(message.get("refusal")) or _parts(_as_list(message.get("content")), "refusal"):
        return Finish.FILTERED, f"refusal: {refusal}"
    # OpenRouter reports as "stop" some endings that the provider behind it calls flawed.
    native = choice.get("native_finish_reason")
    reason = choice.get("finish_reason") if known_finish(native) in (None, Finish.COMPLETE) else native
    return read_finish(reason, has_calls=has_calls)


def _provider_data(message: JsonObject, calls: list[JsonObject], dialect: Dialect) -> JsonObject:
    """Collect the data that the provider needs back with this turn."""
    kept: JsonObject = {}
    if fields := {name: message[name] for name in dialect.returned_fields if message.get(name) is not None}:
        kept["message"] = fields
    if any(extras := [call.get("extra_content") for call in calls]):
        kept["calls"] = extras
    return kept


def _parts(content: object, kind: str) -> str:
    """Content is a string, or a list of typed parts among which there may be thinking."""
    parts = [as_object(part) for part in _as_list(content)]
    return as_string(content) or "".join(
        as_string(part.get(kind)) for part in parts if part.get("type") == kind
    )


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
