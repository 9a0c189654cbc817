"""Translate between pydantic-ai's messages and those that the checks and the journal read."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters

from dalsegno.models import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.models.finishes import known_finish, read_finish
from dalsegno.models.surrogates import clean_data
from dalsegno.models.thinking import split_thinking
from dalsegno.outputs import Usage

_REUSED = "_again"
_SENT_AS_TEXT = (ai.SystemPromptPart, ai.UserPromptPart, ai.RetryPromptPart)


def as_request(
    messages: Sequence[ai.ModelMessage], settings: Mapping[str, Any], wanted: ModelRequestParameters
) -> Request:
    tools = (*wanted.function_tools, *wanted.output_tools)
    return Request(
        system="\n\n".join(part.content for part in wanted.instruction_parts or ()),
        messages=tuple(each for message in _since_compaction(messages) for each in _as_messages(message)),
        tools=tuple(ToolSchema(t.name, t.description or "", t.parameters_json_schema) for t in tools),
        output_schema=wanted.output_object.json_schema if wanted.output_object else None,
        settings={
            "max_tokens": settings.get("max_tokens"),
            "context_management": any(v for k, v in settings.items() if k.endswith("context_management")),
        },
    )


def _since_compaction(messages: Sequence[ai.ModelMessage]) -> Sequence[ai.ModelMessage]:
    """A provider does not read what it has compacted."""
    marked = (n for n, m in enumerate(messages) for part in m.parts if isinstance(part, ai.CompactionPart))
    return messages[max(marked, default=0) :]


def _as_messages(message: ai.ModelMessage) -> Iterator[Message]:
    if isinstance(message, ai.ModelResponse):
        yield Message("assistant", text_of(message), _calls_of(message))
        return
    for part in message.parts:
        if isinstance(part, ai.ToolReturnPart):
            text = part.content if isinstance(part.content, str) else part.model_response_str()
            yield Message("tool", text, tool_call_id=part.tool_call_id)
        elif isinstance(part, ai.RetryPromptPart) and part.tool_name:
            yield Message("tool", part.model_response(), tool_call_id=part.tool_call_id)
        elif isinstance(part, _SENT_AS_TEXT):
            pieces = [part.content] if isinstance(part.content, str) else part.content
            yield Message("user", "\n".join(each for each in pieces if isinstance(each, str)))


def text_of(response: ai.ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, ai.TextPart))


def _calls_of(response: ai.ModelResponse) -> tuple[ToolCall, ...]:
    return tuple(map(_as_call, response.tool_calls))


def _as_call(part: ai.ToolCallPart) -> ToolCall:
    text = part.args if isinstance(part.args, str) else part.args_as_json_str()
    return ToolCall(part.tool_call_id, part.tool_name, text)


def as_sent(part: ai.ToolCallPart) -> ToolCall:
    """The call with the provider's own id, by which the engine knows a duplicate."""
    return replace(_as_call(part), id=part.tool_call_id.partition(_REUSED)[0])


def with_correction(messages: list[ai.ModelMessage], correction: str) -> list[ai.ModelMessage]:
    """Some providers refuse a user's message straight after a tool's, so a turn is put between them."""
    follows_tool = any(each.role == "tool" for each in _as_messages(messages[-1]))
    between = [ai.ModelResponse([ai.TextPart(NO_ANSWER)])] if follows_tool else []
    return [*messages, *between, ai.ModelRequest([ai.UserPromptPart(correction)])]


def as_reply(response: ai.ModelResponse, usage: Usage, reason: str | None) -> Reply:
    """`reason` is why the reply ended, in the provider's or the framework's word."""
    text, calls = text_of(response), _calls_of(response)
    finish, detail = read_finish(reason, has_calls=bool(calls))
    if response.state == "suspended":  # the framework asks for the rest
        finish, detail = Finish.COMPLETE, ""
    thoughts = [part.content for part in response.parts if isinstance(part, ai.ThinkingPart)]
    return Reply(
        text=text or _stand_in_for_text(response),
        tool_calls=calls,
        usage=usage,
        finish=finish,
        detail=detail,
        provider_data=_outline(response),
        reasoning="\n\n".join(filter(None, thoughts)),
    )


def finish_reason(response: ai.ModelResponse, *, is_invented: bool) -> str | None:
    """`is_invented`: the model class says "stop" where the provider gave no reason, or an unknown one."""
    own, mapped = (response.provider_details or {}).get("finish_reason"), response.finish_reason
    if mapped in ("length", "content_filter") and known_finish(own) in (None, Finish.COMPLETE):
        return mapped
    return own if is_invented or known_finish(own) else mapped or own


def _stand_in_for_text(response: ai.ModelResponse) -> str:
    """A reply that is a file, or a pause, is not an empty one."""
    if response.tool_calls:
        return ""
    if response.state == "suspended":
        return "[paused]"
    return "[file]" if any(isinstance(part, ai.FilePart) for part in response.parts) else ""


def _outline(response: ai.ModelResponse) -> dict[str, Any]:
    """The response without its text and arguments, which the journal has beside it."""
    parts: list[ai.ModelResponsePart] = []
    for part in response.parts:
        if isinstance(part, ai.TextPart):
            part = replace(part, content="")
        elif isinstance(part, ai.ToolCallPart) and part.tool_kind is None and part.args:
            blank: Any = "" if isinstance(part.args, str) else {}
            part = replace(part, args=blank)
        parts.append(part)
    url = response.provider_url and _without_credentials(response.provider_url)
    outline = replace(response, parts=parts, provider_url=url)
    [data] = ai.ModelMessagesTypeAdapter.dump_python([outline], mode="json", fallback=str)
    data = {name: value for name, value in data.items() if value is not None}
    text = text_of(response)
    end, ends = len(split_thinking(text)[1]) - len(text), []
    for part in response.parts:
        if isinstance(part, ai.TextPart):
            ends.append(max(0, end := end + len(part.content)))
    return {"response": clean_data(data), "text_ends": ends[:-1]}


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def as_response(reply: Message) -> ai.ModelResponse:
    """Build the framework's response from the record, on a first run as on a replay."""
    assert reply.provider_data
    [response] = ai.ModelMessagesTypeAdapter.validate_python([reply.provider_data["response"]])
    assert isinstance(response, ai.ModelResponse)
    ends, calls = reply.provider_data["text_ends"], iter(reply.tool_calls)
    texts = (reply.text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True))
    ids: Counter[str] = Counter()
    for part in response.parts:
        if isinstance(part, ai.TextPart):
            part.content = next(texts)
        elif isinstance(part, ai.ToolCallPart):
            arguments = next(calls).arguments
            ids[part.tool_call_id] += 1
            if ids[part.tool_call_id] > 1:  # the framework fails on a reused id, and so would each replay
                part.tool_call_id += f"{_REUSED}{ids[part.tool_call_id]}"
            if part.args in ("", {}):
                part.args = arguments if part.args == "" else json.loads(arguments)
    if response.tool_calls:  # a text that was all thinking must not pass for a streamed run's answer
        response.parts = [p for p in response.parts if not isinstance(p, ai.TextPart) or p.content]
    return response
