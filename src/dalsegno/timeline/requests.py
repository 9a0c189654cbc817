"""A request as people read it: a heading and titled parts."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from dalsegno.engine.requests.sent import SentRequest
from dalsegno.formatting import counted
from dalsegno.timeline.display import Display, with_file_labels

_OFFER = {
    "tools": "tools",
    "withheld_tools": "tools that may not be called now",
    "output_schema": "output schema",
    "settings": "settings",
}


@dataclass(frozen=True)
class RequestView:
    """`same` says what is left out because the request before it had it too."""

    heading: str
    parts: list[tuple[str, str]]
    unknown: tuple[str, ...]
    same: str = ""


def displayed(request: SentRequest, display: Display) -> SentRequest:
    messages = tuple(map(display.message, request.messages))
    return replace(request, system=display.content(request.system), messages=messages)


def request_views(requests: Iterable[SentRequest], display: Display) -> Iterator[RequestView]:
    """Each view is redacted, and has only what differs from the last request of its conversation."""
    latest: dict[object, SentRequest] = {}
    for request in requests:
        # Another framework's conversation spans steps, so one that has none yet is compared with the last.
        before = latest.get((request.task, request.scope)) or latest.get(None)
        latest[None] = latest[request.task, request.scope] = request
        pairs = zip(before.messages if before else (), request.messages, strict=False)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0] is pair[1] or pair[0] == pair[1], pairs))
        if not (before and kept):
            yield _view(request, display)
            continue
        same = {
            n: v for n, v in vars(before).items() if n in ("system", *_OFFER) and v == getattr(request, n)
        }
        empty: dict[str, Any] = {name: type(value)() for name, value in same.items() if value}
        view = _view(replace(request, messages=request.messages[kept:], **empty), display)
        names = [_OFFER.get(name, "system prompt") for name in empty]
        listed = ", ".join([*names, f"first {counted(kept, 'message')}"])
        yield replace(view, same=f"As in the request of event {before.seq}: {listed}.")


def _view(request: SentRequest, display: Display) -> RequestView:
    labelled = tuple(replace(message, text=with_file_labels(message)) for message in request.messages)
    data = displayed(replace(request, messages=labelled), display).to_dict()
    outcome = f"failed: {request.failure.kind}" if request.failure else None
    facts = [request.task, request.delegate, request.model, f"attempt {request.attempt}", outcome]
    heading = f"Event {request.seq}: {' · '.join(filter(None, facts))}"
    return RequestView(heading, [*_parts(data)], request.unknown)


def _parts(data: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if data["system"]:
        yield "system", data["system"]
    for message in data["messages"]:
        calls = [f"{call['name']}({call['arguments']})" for call in message.get("tool_calls", ())]
        role = message["role"] + ", an error" * message.get("is_error", False)
        yield role, "\n".join(filter(None, [message["text"], *calls]))
    for name, title in _OFFER.items():
        if data[name]:
            lines = data[name] if isinstance(data[name], list) else [data[name]]
            yield title, "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
