"""Record a reply as the body of a Responses reply, and build the SDK's objects from the record."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from typing import Annotated, Any

from agents import ModelResponse, Usage
from openai.types.responses import (
    Response,
    ResponseFunctionToolCall,
    ResponseOutputItem,
    ResponseOutputMessage,
)
from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from dalsegno.models import Message, ToolCall
from dalsegno.models.surrogates import clean_data

_RECORDED = ("id", "model", "created_at", "output", "usage", "end_turn")
_COUNTS = ("input_tokens", "output_tokens", "total_tokens", "input_tokens_details", "output_tokens_details")
_USUAL_ITEM: TypeAdapter[ResponseOutputItem] = TypeAdapter(
    Annotated[ResponseOutputMessage | ResponseFunctionToolCall, Field(discriminator="type")]
)
_HOSTED = {"mcp_approval_request": "hosted_mcp", "image_generation_call": "image_generation"}


def body_of(response: ModelResponse) -> dict[str, Any]:
    return {
        "id": response.response_id,
        "output": [item.to_dict(mode="json", warnings=False) for item in response.output],
        "usage": to_jsonable_python({name: getattr(response.usage, name) for name in _COUNTS}),
        "end_turn": response.end_turn,
        "status": "completed",
    }


def recordable(body: dict[str, Any]) -> dict[str, Any]:
    """Leave out what the body echoes of the request."""
    return {name: body[name] for name in _RECORDED if body.get(name) is not None}


def blank_text(body: dict[str, Any]) -> None:
    """Take out a text that is in one part. The journal has it beside the body, and `_items` puts it back."""
    contents = (item.get("content") or () for item in body["output"] if item.get("type") == "message")
    parts = [part for content in contents for part in content if part.get("type") == "output_text"]
    if len(parts) == 1:
        parts[0]["text"] = ""


def hosted_calls(body: dict[str, Any]) -> tuple[ToolCall, ...]:
    """These items make a whole reply, with no text and no function call."""
    items = (item for item in body["output"] if item.get("type") in _HOSTED)
    return tuple(ToolCall(item.get("id") or "", _HOSTED[item["type"]], "{}") for item in items)


def with_new_call_ids(reply: Message, used: set[str]) -> Message:
    """Some servers reuse ids, and the SDK would fail on such a call, or skip it, in each replay too."""
    body, output = reply.provider_data or {}, []
    for item in body["output"]:
        if item.get("type") == "function_call":
            spares = (f"call{n:05}" for n in count(len(used)))
            id = next(each for each in chain([item.get("call_id")], spares) if each and each not in used)
            used.add(id)
            item = {**item, "call_id": id}
        output.append(item)
    return replace(reply, provider_data={**body, "output": output})


def response_of(reply: Message) -> Response:
    body: dict[str, Any] = {
        "id": None,
        **recordable(reply.provider_data or {}),
        "output": [],
        "object": "response",
        "status": "completed",
    }
    return Response.construct(**body).model_copy(update={"output": _items(reply)})


def model_response(reply: Message) -> ModelResponse:
    body = reply.provider_data or {}
    counts = {name: n for name, n in body.get("usage", {}).items() if n is not None and name in _COUNTS}
    return ModelResponse(
        _items(reply), Usage(requests=1, **counts), body.get("id"), end_turn=body.get("end_turn")
    )


def _items(reply: Message) -> list[ResponseOutputItem]:
    """The text is the checked one, without any thinking that led it."""
    items = [*map(_item, (reply.provider_data or {})["output"])]
    contents = (part for item in items if item.type == "message" for part in item.content)
    parts = [part for part in contents if part.type == "output_text"]
    if "".join(part.text for part in parts) != reply.text:
        for part in parts:
            part.text = reply.text if part is parts[-1] else ""
    return items


def _item(data: dict[str, Any]) -> ResponseOutputItem:
    data = clean_data(data)  # which copies it
    with suppress(ValidationError):  # `construct` takes any item, with any field missing, but is far slower
        return _USUAL_ITEM.validate_python(data)
    return Response.construct(output=[data]).output[0]
