"""One model request of a wrapped client: its step, and the response that the SDK gets."""

from __future__ import annotations

import json
from collections.abc import Callable
from itertools import takewhile

from dalsegno.integrations.clients.api import Api, plain_text, without
from dalsegno.integrations.clients.offers import DeclaredTools
from dalsegno.integrations.clients.relay import Relay
from dalsegno.integrations.clients.sender import Sender
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.models.formats.values import JsonObject, as_object, as_string
from dalsegno.workflows.external import ModelCall, current_host, diverged, fingerprint
from dalsegno.workflows.external.own_loops import Turn, begin_turn

_STEP_NAME = "model"
_SHAPES_NO_REPLY = ("stream", "stream_options", "metadata", "user", "safety_identifier", "prompt_cache_key")


class Exchange:
    """Raises a `ValidationError` for a request with which the promises can't be kept."""

    def __init__(self, api: Api, body: JsonObject, sender: Sender, declared: DeclaredTools) -> None:
        host, offers = current_host("A wrapped client"), list(dict.fromkeys(api.offers(body)))
        if objections := [*api.objections(body), *declared.objections(offers)]:
            (host.inside or host.function.entry).refuse(" ".join(objections))
        names = [offer.name for offer in offers if offer.kind == "function"]
        if api.previous_id(body):  # the provider may have kept the tools too
            names = sorted({*names, *declared.tools, *declared.idempotent})
        described = {offer.name: offer.description for offer in offers}
        request = _as_checked(api, body, [ToolSchema(name, described.get(name, ""), {}) for name in names])
        tools = {name: tool for name, tool in declared.tools.items() if name not in declared.idempotent}
        key = [
            api.wire.path,
            without(body, api.history, *_SHAPES_NO_REPLY),
            fingerprint(body.get(api.history)),
        ]
        call = ModelCall(agent=_STEP_NAME, request=request, models=[sender], key=key, step_tools=tools)
        self._api, self._body, self._sender = api, body, sender
        self.is_streamed = bool(body.get("stream"))
        self.turn: Turn = begin_turn(host, call, tools, api.previous_id(body))

    def content(self, reply: Message) -> bytes:
        return json.dumps(self._received(reply)).encode()

    def relay_to(self, put: Callable[[bytes], None]) -> None:
        self._sender.relay = Relay(self._api, self._body, put)

    def finish_stream(self, reply: Message) -> None:
        assert self._sender.relay
        if self._sender.relay.finish(self._received(reply), as_object(reply.provider_data).get("pieces", [])):
            return
        self.turn.withdraw()
        raise diverged(self._sender.broke_with, _STEP_NAME)

    def _received(self, reply: Message) -> JsonObject:
        body = self._sender.recorded_body(reply)
        self.turn.receive(reply, as_string(body.get("id")))
        return body


def _as_checked(api: Api, body: JsonObject, tools: list[ToolSchema]) -> Request:
    """The parts of a request that the checks on replies read, and that the journal notes."""
    output = as_object(body.get("text") or body.get("output_config")).get("format")
    output = output or as_object(body.get("response_format")).get("json_schema")
    opening = takewhile(lambda turn: turn.get("role") in ("system", "developer"), api.turns(body))
    system = [body.get("system") or body.get("instructions"), *(turn.get("content") for turn in opening)]
    return Request(
        "\n\n".join(filter(None, map(plain_text, system))),
        tuple(api.messages(body)),
        tuple(tools),
        output_schema=as_object(as_object(output).get("schema")) or None,
        settings={"context_management": body.get("context_management") or body.get("truncation") == "auto"},
    )
