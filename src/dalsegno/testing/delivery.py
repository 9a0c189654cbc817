"""The bytes and pauses that a script's response becomes on the wire, streamed or whole."""

from __future__ import annotations

import json
from dataclasses import replace

from dalsegno.failures import Failure, Kind, classify
from dalsegno.models import Finish, Reply
from dalsegno.testing.listener import Cut, Transmission
from dalsegno.testing.script import (
    USAGE,
    Break,
    EventStream,
    HttpReply,
    Playback,
    ScriptedResponse,
    pieces,
    truncated,
)
from dalsegno.testing.wire import JsonBody, ServerFormat

_CUTS = {Break.DROPPED: Cut.CLOSE, Break.STALLED: Cut.HANG}
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


def deliver(response: ScriptedResponse, wire: ServerFormat, body: JsonBody) -> Transmission | Cut:
    """Encode `response` as the provider's answer to the request `body`."""
    if isinstance(response, BaseException):
        return _failure(classify(response), wire, body)
    if isinstance(response, HttpReply):
        return raw(response)
    return _streamed(response, wire, body) if body.get("stream") else _whole(response, wire, body)


def raw(reply: HttpReply) -> Transmission:
    if isinstance(reply.body, EventStream):
        return Transmission(reply.status, _STREAM_HEADERS, reply.body.chunks, is_chunked=True)
    if isinstance(reply.body, bytes | str):
        content = reply.body if isinstance(reply.body, bytes) else reply.body.encode()
        content_type = "text/plain; charset=utf-8"
    else:
        content, content_type = json.dumps(reply.body).encode(), "application/json"
    headers = {"content-type": content_type, "content-length": str(len(content))}
    return Transmission(reply.status, headers | {k.lower(): v for k, v in reply.headers.items()}, [content])


def _failure(failure: Failure, wire: ServerFormat, body: JsonBody) -> Transmission | Cut:
    match failure.kind:
        case Kind.CONNECTION | Kind.CONNECTION_LOST:
            return Cut.RESET
        case Kind.TIMEOUT:
            return Cut.HANG
        case Kind.TRUNCATED:
            return deliver(Playback(truncated(failure.partial_text or "")), wire, body)
        case Kind.CONTENT_FILTER:
            return deliver(Playback(Reply(usage=USAGE, finish=Finish.FILTERED)), wire, body)
        case Kind.MALFORMED_OUTPUT:
            return raw(HttpReply(200, '{"id": "', {"content-type": "application/json"}))
    return raw(wire.error(failure))


def _whole(playback: Playback, wire: ServerFormat, body: JsonBody) -> Transmission:
    wait = playback.delay * len(pieces(playback.reply.text)[1:])
    if playback.fault is Break.OVERLOADED:
        response = raw(wire.error(Failure(Kind.OVERLOADED, "")))
        return replace(response, parts=[wait, *response.parts])
    content = json.dumps(wire.reply(playback.reply, body)).encode()
    sent = content[: len(content) // 2] if playback.fault else content
    cut = _CUTS.get(playback.fault) if playback.fault else None
    headers = {"content-type": "application/json", "content-length": str(len(content if cut else sent))}
    return Transmission(200, headers, [wait, sent], cut=cut)


def _streamed(playback: Playback, wire: ServerFormat, body: JsonBody) -> Transmission:
    events = list(wire.events(playback.reply, body))
    if playback.fault:
        last_piece = max((n for n, event in enumerate(events) if event.carries), default=0)
        del events[last_piece + 1 :]
    if playback.fault is Break.OVERLOADED:
        events.append(wire.overloaded_event(len(events)))
    parts: list[bytes | float] = []
    has_text = False
    for event in events:
        if event.carries == "text":
            parts += [playback.delay] if has_text and playback.delay else []
            has_text = True
        parts.append(event.encoded)
    cut = _CUTS.get(playback.fault) if playback.fault else None
    return Transmission(200, _STREAM_HEADERS, parts, is_chunked=True, cut=cut)
