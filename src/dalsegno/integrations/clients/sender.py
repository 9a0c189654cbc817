"""One request of a wrapped client, as a model on the ladder."""

from __future__ import annotations

import asyncio
import json
from copy import deepcopy
from typing import TYPE_CHECKING

from dalsegno.failures import Failure, classify_response
from dalsegno.integrations.clients.api import without
from dalsegno.integrations.clients.envelope import Envelope
from dalsegno.integrations.clients.history import History
from dalsegno.integrations.clients.relay import Relay
from dalsegno.models import Message, Reply, transport
from dalsegno.models.adapter import REQUEST_TIMEOUT
from dalsegno.models.anthropic import CLAUDE_TIMEOUT
from dalsegno.models.base import OnText
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.models.dialects import dialect_of
from dalsegno.models.formats.base import Sent
from dalsegno.models.formats.chat import CHAT
from dalsegno.models.formats.values import JsonObject, as_object
from dalsegno.models.settings import token_limit
from dalsegno.models.streams import StreamReader, broken_off
from dalsegno.runtime.records import with_fields
from dalsegno.workflows.external import ExternalModel

if TYPE_CHECKING:
    import httpx2


class Sender(ExternalModel):
    """Sends a history in its envelope.

    Args:
        content: The SDK's own encoding of both, which is sent if nothing has to change.

    Attributes:
        relay: Is set if the caller reads a stream.
        broke_with: Why the first stream that broke did so.
    """

    def __init__(self, envelope: Envelope, history: History, content: bytes | None) -> None:
        self._envelope, self._history, self._content = envelope, history, content
        self._api, self._fields = envelope.api, envelope.fields
        self.name, self.address = f"{envelope.api.sdk}:{envelope.model}", envelope.address
        self.timeout = max(
            envelope.patience, CLAUDE_TIMEOUT if self._fields.get("stream") else REQUEST_TIMEOUT
        )
        self.relay: Relay | None = None
        self.broke_with: Failure | None = None

    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        fields, envelope = self._fields, self._envelope
        if (
            self.relay
            and self._api.wire is CHAT
            and dialect_of(envelope.server, envelope.model).takes_stream_options
        ):
            with_usage = {"stream_options": as_object(fields.get("stream_options")) | {"include_usage": True}}
            try:
                return await self._post(self._encoded(fields | with_usage, correction), on_text)
            except Failure as failure:
                if "stream_options" in fields or "stream_options" not in failure.message:
                    raise
        return await self._post(self._encoded(fields, correction), on_text)

    def recorded_body(self, reply: Message) -> JsonObject:
        """The response's body, with the checked text."""
        body: JsonObject = json.loads(as_object(reply.provider_data)["body"])
        self._api.set_text(body, reply.text)
        echoed = {name: self._fields.get(name, [] if name == "tools" else None) for name in self._api.echoed}
        return body | deepcopy(echoed) if echoed else body

    def _encoded(self, fields: JsonObject, correction: str | None) -> bytes:
        history = self._history
        if self._content and fields is self._fields and not (correction or history.is_mended):
            return self._content
        turns = [*history.encoded]
        if correction:  # some providers refuse a user's message straight after a tool's
            if turns and [*history.turns][-1].get("role") == "tool":
                turns.append(transport.encode_turn({"role": "assistant", "content": NO_ANSWER}))
            turns.append(transport.encode_turn({"role": "user", "content": correction}))
        return transport.request_body(fields, turns, self._api.history)

    async def _post(self, content: bytes, on_text: OnText | None) -> Reply:
        async with self._envelope.route.post(content) as response:
            if not response.is_success:
                raise classify_response(response.status_code, response.headers, await response.aread())
            if transport.is_stream(response):
                return await self._read_stream(response, on_text, len(content))
            return self._reply(transport.decode_body(await response.aread()), response)

    async def _read_stream(self, response: httpx2.Response, on_text: OnText | None, sent_size: int) -> Reply:
        joiner = self._api.joiner(Sent())
        readers = [each for each in (self.relay and self.relay.follow(joiner), on_text) if each]

        def show(piece: str) -> None:
            for reader in readers:
                reader(piece)

        deadline = asyncio.get_running_loop().time() + self.timeout - 1  # so that what it used is counted
        failure = await StreamReader(joiner, show, deadline, self._envelope.patience).read(response)
        if failure is None:
            return self._reply(joiner.body(), response)
        self.broke_with = self.broke_with or failure
        return broken_off(failure, self._api.wire, joiner, sent_size, self.address.tariff)

    def _reply(self, body: object, response: httpx2.Response) -> Reply:
        """The body is kept as text, so that no store reorders it, and without what is stored beside it."""
        sent = Sent(max_tokens=token_limit(self._fields))
        reply = self._api.wire.reply(body, sent, self.address.tariff, response.headers)
        kept = without(as_object(body), *self._api.echoed)
        if len(self._api.text_fields(kept)) == 1:
            self._api.set_text(kept, "")
        data: JsonObject = {"body": transport.encode_turn(kept).decode()}
        if self.relay:
            data["pieces"] = [*self.relay.pieces]
        return with_fields(reply, provider_data=data)
