"""One model request of a wrapped client: its step, and the response that the SDK gets."""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile

from dalsegno.integrations.clients.api import INSTRUCTING, plain_text, without
from dalsegno.integrations.clients.envelope import Envelope
from dalsegno.integrations.clients.history import History
from dalsegno.integrations.clients.offers import DeclaredTools
from dalsegno.integrations.clients.relay import Relay
from dalsegno.integrations.clients.sender import Sender
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.models.formats.values import JsonObject, as_object, as_string
from dalsegno.workflows.external import ModelCall, current_host, diverged
from dalsegno.workflows.external.own_loops import Turn, begin_turn

_STEP_NAME = "model"
_SHAPES_NO_REPLY = ("stream", "stream_options", "metadata", "user", "safety_identifier", "prompt_cache_key")


class Exchange:
    """Raises a `ValidationError` for a request with which the promises can't be kept.

    Args:
        content: The request's body, if the SDK has encoded it.
    """

    def __init__(
        self, envelope: Envelope, history: History, declared: DeclaredTools, content: bytes | None = None
    ) -> None:
        api, fields, host = envelope.api, envelope.fields, current_host("A wrapped client")
        offers = dict.fromkeys([*envelope.offers, *history.offers])
        if objections := [*api.objections(fields), *declared.objections(offers)]:
            (host.inside or host.function.entry).refuse(" ".join(objections))
        names = [offer.name for offer in offers if offer.kind == "function"]
        if previous_id := api.previous_id(fields):  # the provider may have kept the tools too
            names = sorted({*names, *declared.tools, *declared.idempotent})
        described = {offer.name: offer.description for offer in offers}
        request = _as_checked(
            fields, history, [ToolSchema(name, described.get(name, ""), {}) for name in names]
        )
        tools = {name: tool for name, tool in declared.tools.items() if name not in declared.idempotent}
        key = [api.wire.path, without(fields, *_SHAPES_NO_REPLY), history.fingerprint]
        self.envelope, self._sender = envelope, Sender(envelope, history, content)
        call = ModelCall(
            agent=_STEP_NAME,
            request=request,
            models=[self._sender],
            key=key,
            step_tools=tools,
            max_iterations=declared.max_iterations,
        )
        self.is_streamed = bool(fields.get("stream"))
        self.turn: Turn = begin_turn(host, call, tools, previous_id)

    def body(self, reply: Message) -> JsonObject:
        """The response's body, for the loop to act on."""
        body = self._sender.recorded_body(reply)
        self.turn.receive(reply, as_string(body.get("id")))
        if not self.is_streamed:
            self.turn.hand_over()
        return body

    def note_read(self, chunk: bytes) -> None:
        assert self._sender.relay
        if chunk is self._sender.relay.last_event:
            self.turn.hand_over()

    def relay_to(self, put: Callable[[bytes], None]) -> None:
        self._sender.relay = Relay(self.envelope.api, self.envelope.fields, put)

    def finish_stream(self, reply: Message) -> None:
        assert self._sender.relay
        if not self._sender.relay.finish(self.body(reply), as_object(reply.provider_data).get("pieces", [])):
            self.turn.withdraw()
            raise diverged(self._sender.broke_with, _STEP_NAME)


def _as_checked(fields: JsonObject, history: History, tools: list[ToolSchema]) -> Request:
    """The parts of a request that the checks on replies read, and that the journal notes."""
    output = as_object(fields.get("text") or fields.get("output_config")).get("format")
    output = output or as_object(fields.get("response_format")).get("json_schema")
    opening = takewhile(lambda turn: turn.get("role") in INSTRUCTING, history.turns)
    system = [fields.get("system") or fields.get("instructions"), *(turn.get("content") for turn in opening)]
    return Request(
        "\n\n".join(filter(None, map(plain_text, system))),
        tuple(history.messages),
        tuple(tools),
        output_schema=as_object(as_object(output).get("schema")) or None,
        settings={
            "context_management": fields.get("context_management") or fields.get("truncation") == "auto"
        },
    )
