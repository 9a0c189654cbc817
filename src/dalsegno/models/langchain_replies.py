"""Read what a LangChain chat model returns: a message, or an error that means a broken reply."""

from __future__ import annotations

import json
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dalsegno.failures import Failure, Kind, classify_response
from dalsegno.failures.lineage import raised_in
from dalsegno.models.base import UNREPORTED, Finish, Reply, ToolCall, with_failure
from dalsegno.models.finishes import NO_REASON, known_finish, read_finish
from dalsegno.models.history import with_distinct_ids
from dalsegno.models.sdk_clients import lost_with_its_loop
from dalsegno.models.streams import unfinished
from dalsegno.outputs import Usage

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage

as_json = json.JSONEncoder(ensure_ascii=False, default=str).encode

_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_REPEATED_REASON = re.compile(r"\A(\w{3,40}?)\1+\Z")  # LangChain joins a stream's chunks: "stopstop"
_ALWAYS_GIVE_REASON = ("openai", "anthropic")
# Where the integrations take a reply apart, and where LangChain picks the first of its choices.
_PARSERS = {"_create_chat_result", "_construct_lc_result_from_responses_api", "_format_output"}
_EVENT_PARSER = "langchain_openai._convert_responses_chunk_to_generation_chunk"
_PICKERS = {"langchain_core.invoke", "langchain_core.ainvoke"}


def reply_from_message(message: AIMessage, usage: Usage = UNREPORTED) -> Reply:
    calls = calls_in(message)
    reply = Reply(
        str(message.text), with_distinct_ids(calls), usage, *_finish(message, has_calls=bool(calls))
    )
    if reply.detail == NO_REASON and message.response_metadata.keys().isdisjoint(_REASON_KEYS):
        return with_failure(reply, unfinished())
    return reply


def calls_in(message: AIMessage) -> list[ToolCall]:
    """Calls with unparsable arguments come last."""
    calls = [ToolCall(c["id"] or "", c["name"], as_json(c["args"])) for c in message.tool_calls]
    return calls + [
        ToolCall(c["id"] or "", c["name"] or "", c["args"] or "") for c in message.invalid_tool_calls
    ]


def with_text(content: str | list[Any], text: str) -> str | list[Any]:
    """Return a message's content with `text` in place of its own. Blocks of other kinds stay."""
    if isinstance(content, str):
        return text
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in content]
    first = next((block for block in blocks if block.get("type") == "text"), {})
    kept = [block for block in blocks if block.get("type") != "text" or (block is first and text)]
    return [{**block, "text": text} if block is first else block for block in kept]


def _finish(message: AIMessage, *, has_calls: bool) -> tuple[Finish, str]:
    metadata = message.response_metadata
    if refusal := _refusal(message):
        return Finish.FILTERED, f"refusal: {refusal}"
    reasons = [
        (metadata.get("incomplete_details") or {}).get("reason"),
        metadata.get("native_finish_reason"),
        *(metadata.get(key) for key in (*_REASON_KEYS, "normalized_finish_reason")),
    ]
    reasons = [_REPEATED_REASON.sub(r"\1", each) if isinstance(each, str) else each for each in reasons]
    known = [reason for reason in reasons if known_finish(reason)]
    if known:
        flawed = (reason for reason in known if known_finish(reason) is not Finish.COMPLETE)
        return read_finish(next(flawed, known[0]), has_calls=has_calls)
    # A stream that breaks off leaves no trace but the missing reason.
    owes_reason = (
        metadata.get("model_provider") in _ALWAYS_GIVE_REASON and metadata.get("status") != "completed"
    )
    if (message.content or has_calls) and (owes_reason or any(key in metadata for key in _REASON_KEYS)):
        return read_finish(next(filter(None, reasons), None), has_calls=has_calls)
    return Finish.COMPLETE, ""  # it is empty, or this integration never says how a reply ended


def _refusal(message: AIMessage) -> object:
    parts = message.content if isinstance(message.content, list) else []
    blocks = [block for block in parts if isinstance(block, dict)]
    blocks += [block["value"] for block in blocks if block.get("type") == "non_standard"]
    refusals = (
        block.get("refusal") or "no reason given" for block in blocks if block.get("type") == "refusal"
    )
    return message.additional_kwargs.get("refusal") or next(refusals, None)


def broken_reply(error: BaseException) -> Failure | None:
    """The fault behind a builtin error that LangChain raised on a 200 with no answer in it."""
    if lost := lost_with_its_loop(error):
        return lost
    if not isinstance(error, ValueError | LookupError | TypeError | AttributeError):
        return None
    if type(error) is ValueError and raised_in(error) == _EVENT_PARSER:  # the provider's error event
        code, _, message = str(error).partition(": ")
        body: object = {"code": code, "message": message} if code.isidentifier() else str(error)
        return classify_response(200, {}, {"error": body})
    in_parser = any(frame.f_code.co_name in _PARSERS for frame, _ in traceback.walk_tb(error.__traceback__))
    if in_parser and type(error) is ValueError and error.args:
        body = error.args[0]
        if not str(body).startswith("Unexpected response type"):
            return classify_response(200, {}, {"error": body if isinstance(body, dict) else str(body)})
    is_empty_stream = str(error).startswith("No generation") and raised_in(error).startswith("langchain_core")
    if in_parser or is_empty_stream or (isinstance(error, IndexError) and raised_in(error) in _PICKERS):
        return Failure(Kind.MALFORMED_OUTPUT, "The reply holds no answer.")
    return None


@contextmanager
def classifying_broken_replies() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if failure := broken_reply(error):
            raise failure from None
        raise
