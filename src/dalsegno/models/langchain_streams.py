"""Read a LangChain chat model's stream into one message."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from dalsegno.models.base import OnText
from dalsegno.runtime.threads import in_thread

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage, BaseMessage


def with_stream_usage(model: Any) -> Any:
    """Return a model for one request, whose stream reports the usage that a whole reply would."""
    from langchain_core.runnables import RunnableBinding

    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": with_stream_usage(model.bound)})
    if convert := getattr(model, "_make_message_chunk_from_anthropic_event", None):
        return model.model_copy(update={convert.__name__: _keeping_first_counts(convert)})
    is_unset = getattr(model, "stream_usage", False) is None  # ChatOpenAI asks only OpenAI's own host
    return model.model_copy(update={"stream_usage": True}) if is_unset else model


def _keeping_first_counts(convert: Callable[..., Any]) -> Callable[..., Any]:
    """ChatAnthropic reads usage from the last event only, and a server may give input counts in the first."""
    counts: dict[str, Any] = {}

    def converting(event: Any, **options: Any) -> Any:
        if event.type == "message_start":
            counts.update(event.message.usage or {})
        elif event.type == "message_delta" and event.usage:
            missing = {name: n for name, n in counts.items() if getattr(event.usage, name, None) is None}
            event.usage = event.usage.model_copy(update=missing)
        return convert(event, **options)

    return converting


async def read_in_thread(model: Any, messages: list[BaseMessage], on_text: OnText) -> AIMessage:
    """Read the sync stream. Once the caller has left, no text is passed on and the stream is closed."""
    loop, has_left = asyncio.get_running_loop(), False

    def deliver(text: str) -> None:
        if not has_left:
            on_text(text)

    def read() -> AIMessage | None:
        chunks = []
        with closing(model.stream(messages)) as stream:
            for chunk in stream:
                if has_left:
                    return None
                chunks.append(chunk)
                if text := str(chunk.text):
                    loop.call_soon_threadsafe(deliver, text)
        return _merged(chunks)

    try:
        message = await in_thread(read)
        await asyncio.sleep(0)  # a thread that ended before the wait began has its text still in the queue
    finally:
        has_left = True
    assert message
    return message


async def read_on_loop(model: Any, messages: list[BaseMessage], on_text: OnText) -> AIMessage:
    chunks = []
    async for chunk in model.astream(messages):
        chunks.append(chunk)
        if text := str(chunk.text):
            on_text(text)
    return _merged(chunks)


def _merged(chunks: list[Any]) -> AIMessage:
    """Add up the chunks to the message that `invoke` would have returned."""
    from langchain_core.messages import AIMessage, AIMessageChunk
    from langchain_core.messages.ai import add_ai_message_chunks

    if not isinstance(chunks[0], AIMessageChunk):  # a model that does not stream yields its whole message
        return chunks[0]  # type: ignore[no-any-return]
    whole = add_ai_message_chunks(*chunks)
    usage = whole.usage_metadata
    if whole.response_metadata.get("model_provider") == "openai":  # some servers repeat the running total
        usage = next((chunk.usage_metadata for chunk in reversed(chunks) if chunk.usage_metadata), None)
    # LangChain completes arguments that are cut off, so `{"amount": 10` would pass for a call.
    calls = [
        {"id": call["id"], "name": call["name"] or "", "args": parsed_arguments(call["args"] or "{}")}
        for call in whole.tool_call_chunks
    ]
    return AIMessage(
        whole.content,
        additional_kwargs={k: v for k, v in whole.additional_kwargs.items() if k != "tool_calls"},
        response_metadata=whole.response_metadata,
        usage_metadata=usage,
        tool_calls=[call for call in calls if isinstance(call["args"], dict)],
        invalid_tool_calls=[call for call in calls if isinstance(call["args"], str)],
    )


def parsed_arguments(text: str) -> dict[str, Any] | str:
    """Return the arguments as an object, or as their text if they are none."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, dict) else text
