"""Translate pydantic-ai's response to the reply that is checked and recorded, and back."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import replace
from itertools import accumulate
from typing import Any
from urllib.parse import urlsplit

from pydantic_ai import messages as ai

from dalsegno.models import Finish, Message, Reply, ToolCall
from dalsegno.models.finishes import known_finish, read_finish
from dalsegno.models.surrogates import clean_data
from dalsegno.models.thinking import split_thinking
from dalsegno.outputs import Usage
from dalsegno.runtime.records import with_fields

_REUSED = "_again"


def text_of(response: ai.ModelResponse) -> str:
    return "".join(part.content for part in response.parts if isinstance(part, ai.TextPart))


def calls_of(response: ai.ModelResponse) -> tuple[ToolCall, ...]:
    return tuple(map(_as_call, response.tool_calls))


def _as_call(part: ai.ToolCallPart) -> ToolCall:
    text = part.args if isinstance(part.args, str) else part.args_as_json_str()
    return ToolCall(part.tool_call_id, part.tool_name, text)


def as_sent(part: ai.ToolCallPart) -> ToolCall:
    """The call with the provider's own id, by which the engine knows a duplicate."""
    return replace(_as_call(part), id=part.tool_call_id.partition(_REUSED)[0])


def as_reply(response: ai.ModelResponse, usage: Usage, reason: str | None, max_tokens: int | None) -> Reply:
    """`reason` is why the reply ended, in the provider's or the framework's word."""
    text, calls = text_of(response), calls_of(response)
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
        max_tokens=max_tokens,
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
            part = with_fields(part, content="")
        elif isinstance(part, ai.ToolCallPart) and part.tool_kind is None and part.args:
            blank: Any = "" if isinstance(part.args, str) else {}
            part = with_fields(part, args=blank)
        parts.append(part)
    url = response.provider_url and _without_credentials(response.provider_url)
    outline = with_fields(response, parts=parts, provider_url=url)
    [data] = ai.ModelMessagesTypeAdapter.dump_python([outline], mode="json", fallback=str)
    data = {name: value for name, value in data.items() if value is not None}
    return {"response": clean_data(data), "text_ends": _text_ends(response)}


def _text_ends(response: ai.ModelResponse) -> list[int]:
    """Where each text part but the last ends, in the text without its leading thinking."""
    texts = [part.content for part in response.parts if isinstance(part, ai.TextPart)]
    if len(texts) < 2:
        return []
    whole = "".join(texts)
    thinking = len(whole) - len(split_thinking(whole)[1])
    return [max(0, end - thinking) for end in accumulate(map(len, texts[:-1]))]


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
