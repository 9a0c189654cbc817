"""Watch the chunks of a model's attempts, and what a reader of `messages` or `astream_events` has of them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, ToolCall
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables.config import (
    ensure_config,
    get_async_callback_manager_for_config,
    merge_configs,
    var_child_runnable_config,
)
from langgraph.constants import TAG_NOSTREAM

from dalsegno.context_vars import Setting
from dalsegno.failures.lineage import names
from dalsegno.models.base import OnText
from dalsegno.models.langchain_replies import with_text
from dalsegno.models.langchain_streams import parsed_arguments
from dalsegno.workflows.branches import running_branch
from dalsegno.workflows.external import DeliveredText, Host, PendingStep

T = TypeVar("T")

_MESSAGES, _EVENTS = "langgraph.StreamMessagesHandler", "langchain_core._AstreamEventsCallbackHandler"


def handlers() -> list[Any]:
    """The callback handlers of the node that is running."""
    return getattr((var_child_runnable_config.get() or {}).get("callbacks"), "handlers", [])


def readers(*kinds: str) -> list[Any]:
    return [each for each in handlers() if any(kind in names(each) for kind in kinds)]


def mark_as_shown(reply: AIMessage) -> None:
    """Keep the graph from streaming a reply whole, whose text the reader has had under another id."""
    for reader in readers(_MESSAGES):
        reader.seen.add(reply.id)


async def repeat_tool_events(call: ToolCall, result: object) -> None:
    """Give a reader of `astream_events` the events of a call that a replay does not make."""
    if found := readers(_EVENTS):
        parent = get_async_callback_manager_for_config(ensure_config())
        parent.set_handlers(found)
        name, arguments = call["name"], call["args"]
        run = await parent.on_tool_start(
            {"name": name}, str(arguments), name=name, inputs=arguments, tool_call_id=call["id"]
        )
        await run.on_tool_end(result, name=name)


class Chunks(BaseCallbackHandler):
    """Listens to one attempt."""

    run_inline = ignore_chat_model = True

    def __init__(self, on_chunk: OnText | None = None, *, is_quiet: bool = False) -> None:
        self._on_chunk, self._is_quiet = on_chunk, is_quiet
        self._ids: dict[int | None, str | None] = {}
        self._arguments: defaultdict[tuple[str | None, int | None], str] = defaultdict(str)

    @contextmanager
    def listening(self) -> Iterator[None]:
        added: Any = {"callbacks": [self], "tags": [TAG_NOSTREAM] * self._is_quiet}
        config: Any = merge_configs(var_child_runnable_config.get(), added)  # which copies the callbacks
        for reader in readers(_EVENTS) if self._is_quiet else ():  # it ignores the tag
            config["callbacks"].remove_handler(reader)
        try:
            with Setting(var_child_runnable_config, config):
                yield
        finally:
            self._on_chunk = None  # an attempt may go on after its timeout

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **_: Any) -> None:
        for part in vars(chunk.message).get("tool_call_chunks", ()) if chunk else ():
            call_id = self._ids[part["index"]] = part["id"] or self._ids.get(part["index"])
            self._arguments[call_id, part["index"]] += part["args"] or ""
        if self._on_chunk:
            self._on_chunk(str(chunk.text if chunk else token))

    def unmended(self, reply: AIMessage) -> AIMessage:
        """LangChain completes arguments that are cut off, so `{"amount": 10` would pass for a call."""
        sent = self._arguments.items()
        broken = {call_id: text for (call_id, _), text in sent if text and parsed_arguments(text) is text}
        if not broken:
            return reply
        valid = [call for call in reply.tool_calls if call["id"] not in broken]
        invalid = [{**call, "args": broken[call["id"]]} for call in reply.tool_calls if call["id"] in broken]
        return reply.model_copy(
            update={"tool_calls": valid, "invalid_tool_calls": [*reply.invalid_tool_calls, *invalid]}
        )


class StreamedText:
    """The text of one model step. After an attempt has shown some, the later ones are kept quiet.

    Attributes:
        pieces: The length of the text of each chunk that the reader got. A replay cuts the text alike, so
            that a reader who stopped halfway stops at the same place.
    """

    def __init__(self, *, is_async: bool) -> None:
        self.delivered, self._is_async = DeliveredText(), is_async
        self._has_reader = bool(readers(_MESSAGES, _EVENTS))
        self.pieces: list[int] = []
        self._is_whole = False  # the reader has all of the latest attempt

    def attempt(self, on_text: OnText | None) -> Chunks:
        self._is_whole = is_shown = self._has_reader and not self.delivered.text
        follow, loop = self.delivered.follow(), asyncio.get_running_loop()

        def on_chunk(text: str) -> None:
            if is_shown:
                self.pieces.append(len(follow(text)))
            if on_text and text:
                loop.call_soon_threadsafe(on_text, text)

        return Chunks(on_chunk, is_quiet=self._has_reader and not is_shown)

    async def recorded(self, host: Host, asking: PendingStep[T]) -> T:
        """Take the step. It is finished even if the reader leaves halfway, since a replay needs its text."""
        if not self._is_async:  # LangGraph waits for its threads
            return asking.wait()
        if not self._has_reader or host.inside:
            return await asking
        step = asyncio.ensure_future(asking)
        try:
            await asyncio.wait([step])
        except asyncio.CancelledError:
            if self.delivered.text and _was_cancelled_by_the_graph():
                host.finish_anyway(step)
            else:
                step.cancel()
            await asyncio.gather(step, return_exceptions=True)
            raise
        return step.result()

    async def finish(self, reply: AIMessage, pieces: list[int], agent: str) -> None:
        """Show what the reader lacks of the reply, or raise if that does not go on from what was shown."""
        if self._has_reader and not self._is_whole:
            rest = self.delivered.rest_of(str(reply.text), agent)
            content = with_text(reply.content, rest)
            unbilled = reply.model_copy(update={"content": content, "usage_metadata": None})
            due = pieces[len(self.pieces) :]
            if self.pieces and not due and readers(_EVENTS):  # which has text only in chunks
                due = [0]
            saying = _Saying(message=unbilled, pieces=due, disable_streaming=not due)
            await saying.ainvoke([]) if self._is_async else saying.invoke([])
            mark_as_shown(reply)


def _was_cancelled_by_the_graph() -> bool:
    """Closing a stream cancels the graph's nodes, or `astream_events`' task. A timeout cancels one above."""
    branch, first = running_branch(), ""
    while branch:
        if branch.task and branch.task.cancelling():
            frame = getattr(branch.task.get_coro(), "cr_frame", None)
            first = frame.f_globals["__name__"] if frame else first
        branch = branch.parent
    return first.startswith(("langgraph.", "langchain_core.tracers."))


class _Saying(BaseChatModel):
    """Puts a message in the stream."""

    message: AIMessage
    pieces: list[int]

    @property
    def _llm_type(self) -> str:
        return "dalsegno"

    def _generate(self, *args: Any, **options: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self.message)])

    async def _astream(self, *args: Any, **options: Any) -> AsyncIterator[ChatGenerationChunk]:
        for chunk in self._stream():
            yield chunk

    def _stream(self, *args: Any, **options: Any) -> Iterator[ChatGenerationChunk]:
        message, text = self.message, str(self.message.text)
        cuts = [0, *accumulate(self.pieces if self.pieces[-1] else self.pieces[:-1])]
        for start, end in pairwise(cuts):
            yield ChatGenerationChunk(message=AIMessageChunk(content=text[start:end], id=message.id))
        last = {
            **vars(message),
            "content": with_text(message.content, text[cuts[-1] :]),
            "type": "AIMessageChunk",
        }
        yield ChatGenerationChunk(message=AIMessageChunk(**last, chunk_position="last"))
