"""The base of both adapters: their options, their preparation and the steps of one call."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from dalsegno.failures import classify_response, register_secret
from dalsegno.failures.non_answers import error_inside
from dalsegno.models import transport
from dalsegno.models.base import Model, Reply, Request
from dalsegno.models.connection import Provider, ProviderConfig, key_digest
from dalsegno.models.pricing import Price, Tariff, Tokens, is_rate, listed_tariff
from dalsegno.models.settings import extra_headers
from dalsegno.outputs import Usage
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.validation import Validator, is_url

JsonObject = dict[str, Any]


class Written(NamedTuple):
    body: bytes
    digest: str = ""  # of everything that the signature of the reply's thinking will cover
    max_tokens: int | None = None
    has_alternatives: bool = False  # the request asks for several choices


class NotAReplyError(Exception):
    """A 200 response holds no reply. `body` is the part that says why."""

    def __init__(self, body: object) -> None:
        self.body = body


class Adapter(Model):
    """A model behind an official SDK. A subclass supplies the wire format."""

    provider: ClassVar[Provider]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: Duration = 600,
        requests_per_minute: float | None = None,
        price: Price | tuple[float, float] | None = None,
    ) -> None:
        with Validator(type(self).__name__) as problems:
            problems.text("name", name)
            if base_url is not None and not is_url(base_url):  # not quoted, since it may hold a password
                problems.add("base_url is no address. Give one that begins with http:// or https://.")
            problems.instance("api_key", api_key, str, "some text")
            problems.duration("timeout", timeout)
            problems.amount("requests_per_minute", requests_per_minute, optional=True)
            is_price = isinstance(price, Price | None) or _is_pair_of_rates(price)
            problems.expect(is_price, "price", price, "(input, output) in US dollars per million tokens")
        self.model_id = name
        self.name = f"{self.provider.id}:{name}"
        self.timeout = seconds(timeout)
        self.requests_per_minute = requests_per_minute
        self.price = price if price is None or isinstance(price, Price) else Price(*price)
        self._base_url = base_url
        self._api_key = api_key
        self._prepared: ProviderConfig | None = None

    def prepare(self) -> None:
        connection = self.provider.connect(self._base_url, self._api_key)
        if connection.key:
            register_secret(connection.key)
        transport.load_sdk(self.provider)
        connection.check(self.name)
        self._tariff(connection)
        self._prepared = connection

    async def complete(self, request: Request) -> Reply:
        if self._prepared is None:
            await asyncio.to_thread(self.prepare)
        connection = self._connection
        sent, headers = self._write(request, connection), extra_headers(request.settings)
        response = await transport.post(connection, sent.body, headers=headers, timeout=self.timeout)
        body = transport.decode_body(response.content)
        try:
            if not isinstance(body, dict) or error_inside(body):
                raise NotAReplyError(body)
            reply = self._read(body, sent, connection)
        except NotAReplyError as error:
            raise classify_response(response.status_code, response.headers, error.body) from None
        tokens, tariff = self._count(as_object(body.get("usage"))), self._tariff(connection)
        usage = Usage(1, tokens.input, tokens.output, tariff(tokens) if tariff else None)
        return replace(reply, usage=usage, max_tokens=sent.max_tokens)

    @property
    def endpoint(self) -> Hashable:
        connection = self._connection
        return connection.url, self.model_id, key_digest(connection.key)

    @property
    def server(self) -> tuple[str | None, str, int]:
        """OpenTelemetry's name for the provider (`None` for an unknown host), the host and the port."""
        connection = self._connection
        return connection.provider_name, connection.host, connection.port

    @property
    def has_price(self) -> bool:
        return self._tariff(self._connection) is not None

    def __repr__(self) -> str:
        at = f" at {self._connection.address}" if self._base_url else ""
        return f"<{type(self).__name__} {self.model_id}{at}>"

    @abstractmethod
    def _write(self, request: Request, connection: ProviderConfig) -> Written:
        """Encode the request in this provider's format."""

    @abstractmethod
    def _read(self, body: JsonObject, sent: Written, connection: ProviderConfig) -> Reply:
        """Read the reply in `body`, without its usage."""

    @abstractmethod
    def _count(self, usage: JsonObject) -> Tokens:
        """Read the token counts in a reply's usage block."""

    @property
    def _connection(self) -> ProviderConfig:
        return self._prepared or self.provider.connect(self._base_url, self._api_key)

    def _origin(self, connection: ProviderConfig) -> str:
        """The tag on this model's `provider_data`, which is sent to no other model."""
        return f"{self.name}@{connection.address}"

    def _tariff(self, connection: ProviderConfig) -> Tariff | None:
        if self.price:
            return self.price.cost
        return listed_tariff(self.model_id, connection.url, self.provider.id)


def _is_pair_of_rates(price: object) -> bool:
    return isinstance(price, tuple | list) and len(price) == 2 and all(map(is_rate, price))


def as_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_string(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**53 else None
