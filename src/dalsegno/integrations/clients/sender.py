"""One request of a wrapped client, as a model on the ladder."""

from __future__ import annotations

import asyncio
import json
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from dalsegno.failures import Failure, classify_response, register_secret
from dalsegno.integrations.clients.api import Api, without
from dalsegno.integrations.clients.relay import Relay
from dalsegno.integrations.clients.upstream import Upstream
from dalsegno.models import AnthropicModel, Message, OpenAIModel, Reply, transport
from dalsegno.models.adapter import REQUEST_TIMEOUT
from dalsegno.models.addresses import model_address
from dalsegno.models.anthropic import CLAUDE_TIMEOUT
from dalsegno.models.base import OnText, with_failure
from dalsegno.models.connection import ProviderConfig
from dalsegno.models.dialects import dialect_of
from dalsegno.models.formats.base import Sent, usage_of
from dalsegno.models.formats.chat import CHAT
from dalsegno.models.formats.values import JsonObject, as_object, as_string
from dalsegno.models.settings import token_limit
from dalsegno.models.streams import StreamReader, estimated
from dalsegno.workflows.external import ExternalModel

if TYPE_CHECKING:
    import httpx2

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class Sender(ExternalModel):
    """Sends what the SDK has built.

    Attributes:
        relay: Is set if the caller reads a stream.
        broke_with: Why the first stream that broke did so.
    """

    def __init__(
        self, sdk: str, api: Api, upstream: Upstream, request: Any, body: JsonObject, options: dict[str, Any]
    ) -> None:
        self._api, self._upstream, self._request, self._body, self._options = (
            api,
            upstream,
            request,
            body,
            options,
        )
        self._model = as_string(body.get("model"))
        url = str(request.url).partition("?")[0].removesuffix(api.wire.path)
        keys = [request.headers[name].rpartition(" ")[2] for name in _KEY_HEADERS if name in request.headers]
        for key in keys:
            register_secret(key)
        self.address, self._server = model_address(sdk, self._model, url, "".join(keys)), _server(sdk, url)
        self._patience = request.extensions.get("timeout", {}).get("read") or REQUEST_TIMEOUT
        self.name = f"{sdk}:{self._model}"
        self.timeout = max(self._patience, CLAUDE_TIMEOUT if body.get("stream") else REQUEST_TIMEOUT)
        self.relay: Relay | None = None
        self.broke_with: Failure | None = None

    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        body = self._api.mended(self._body)
        body = self._api.corrected(body, correction) if correction else body
        if (
            self.relay
            and self._api.wire is CHAT
            and dialect_of(self._server, self._model).takes_stream_options
        ):
            with_usage = as_object(body.get("stream_options")) | {"include_usage": True}
            try:
                return await self._post(body | {"stream_options": with_usage}, on_text)
            except Failure as failure:
                if "stream_options" in body or "stream_options" not in failure.message:
                    raise
        return await self._post(body, on_text)

    def recorded_body(self, reply: Message) -> JsonObject:
        """The response's body, with the checked text."""
        body: JsonObject = json.loads(as_object(reply.provider_data)["body"])
        self._api.set_text(body, reply.text)
        return body | {
            name: self._body.get(name, [] if name == "tools" else None) for name in self._api.echoed
        }

    async def _post(self, body: JsonObject, on_text: OnText | None) -> Reply:
        content = None if body is self._body else transport.encode_turn(body)
        async with self._upstream.post(self._request, content, self._options) as response:
            if not response.is_success:
                raise classify_response(response.status_code, response.headers, await response.aread())
            if transport.is_stream(response):
                return await self._read_stream(response, on_text)
            return self._reply(transport.decode_body(await response.aread()), response)

    async def _read_stream(self, response: httpx2.Response, on_text: OnText | None) -> Reply:
        joiner, wire = self._api.joiner(Sent()), self._api.wire
        readers = [each for each in (self.relay and self.relay.follow(joiner), on_text) if each]

        def show(piece: str) -> None:
            for reader in readers:
                reader(piece)

        deadline = asyncio.get_running_loop().time() + self.timeout - 1  # so that what it used is counted
        failure = await StreamReader(joiner, show, deadline, self._patience).read(response)
        body = joiner.body()
        if failure is None:
            return self._reply(body, response)
        self.broke_with = self.broke_with or failure
        if not (joiner.size or wire.count(body).input):
            raise failure
        usage = usage_of(
            estimated(wire.count(body), len(self._request.content), joiner.size), self.address.tariff
        )
        return with_failure(Reply(usage=usage), failure)

    def _reply(self, body: object, response: httpx2.Response) -> Reply:
        """The body is kept as text, so that no store reorders it, and without what is stored beside it."""
        sent = Sent(max_tokens=token_limit(self._body))
        reply = self._api.wire.reply(body, sent, self.address.tariff, response.headers)
        kept = without(as_object(body), *self._api.echoed)
        if len(self._api.text_fields(kept)) == 1:
            self._api.set_text(kept, "")
        data: JsonObject = {"body": transport.encode_turn(kept).decode()}
        if self.relay:
            data["pieces"] = [*self.relay.pieces]
        return replace(reply, provider_data=data)


@lru_cache(maxsize=256)
def _server(sdk: str, url: str) -> ProviderConfig:
    return ProviderConfig((OpenAIModel if sdk == "openai" else AnthropicModel).provider, url, "", True, ())
