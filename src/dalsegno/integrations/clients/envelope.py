"""All of a model request but its history, as the SDK has built it. A loop's next request may share it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from dalsegno.failures import register_secret
from dalsegno.integrations.clients.api import Api, without
from dalsegno.integrations.clients.upstream import Route, Upstream
from dalsegno.models import AnthropicModel, OpenAIModel
from dalsegno.models.adapter import REQUEST_TIMEOUT
from dalsegno.models.addresses import model_address
from dalsegno.models.connection import ProviderConfig
from dalsegno.models.formats.values import JsonObject, as_string

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")


class Envelope:
    """Is read from one of the SDK's requests, and from the options of its `send`.

    Attributes:
        fields: The body without its history.
        patience: Seconds for which the server may be silent.
    """

    def __init__(
        self, api: Api, upstream: Upstream, request: Any, body: JsonObject, options: JsonObject
    ) -> None:
        self.api, self.request, self.fields = api, request, without(body, api.history)
        self.model, self.offers = as_string(body.get("model")), [*api.offers(body)]
        self.patience: float = request.extensions.get("timeout", {}).get("read") or REQUEST_TIMEOUT
        self.route = Route(upstream, request, options, self.patience)
        url = str(request.url).partition("?")[0].removesuffix(api.wire.path)
        keys = [key.rpartition(" ")[2] for key in map(request.headers.get, _KEY_HEADERS) if key]
        for key in keys:
            register_secret(key)
        self.address, self.server = (
            model_address(api.sdk, self.model, url, "".join(keys)),
            _server(api.sdk, url),
        )


@lru_cache(maxsize=256)
def _server(sdk: str, url: str) -> ProviderConfig:
    return ProviderConfig((OpenAIModel if sdk == "openai" else AnthropicModel).provider, url, "", True, ())
