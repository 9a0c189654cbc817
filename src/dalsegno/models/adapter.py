"""What the two adapters share: their options, their preparation and the course of one call."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, ClassVar

from dalsegno.errors import ValidationError
from dalsegno.failures import classify_response, register_secret
from dalsegno.models import transport
from dalsegno.models.base import Model, Reply, Request
from dalsegno.models.connection import Connection, Provider, is_url, key_digest
from dalsegno.models.pricing import Price, Tariff, Tokens, is_number, listed_tariff
from dalsegno.models.settings import extra_headers
from dalsegno.models.transcripts import Transcript
from dalsegno.outputs import Usage
from dalsegno.runtime.clock import Duration, seconds

Json = dict[str, Any]


class NotAReplyError(Exception):
    """A 200 holds no reply. `body` is the part that says why."""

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
        if problems := list(_problems(name, base_url, api_key, timeout, requests_per_minute, price)):
            raise ValidationError(*(f"{type(self).__name__}: {problem}" for problem in problems))
        self.model_id = name
        self.name = f"{self.provider.id}:{name}"
        self.timeout = seconds(timeout)
        self.requests_per_minute = requests_per_minute
        self.price = price if price is None or isinstance(price, Price) else Price(*price)
        self._base_url = base_url
        self._api_key = api_key
        self._prepared: Connection | None = None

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
        fields, sent = self._write(request, connection)
        content, headers = transport.request_body(fields, sent.encoded), extra_headers(request.settings)
        response = await transport.post(connection, content, headers=headers, timeout=self.timeout)
        body = transport.decode(response.content)
        try:
            if not isinstance(body, dict) or body.get("error"):
                raise NotAReplyError(body)
            reply = self._read(body, sent, connection)
        except NotAReplyError as error:
            raise classify_response(response.status_code, response.headers, error.body) from None
        tokens, tariff = self._count(as_object(body.get("usage"))), self._tariff(connection)
        return replace(reply, usage=Usage(1, tokens.input, tokens.output, tariff(tokens) if tariff else None))

    @property
    def endpoint(self) -> Hashable:
        connection = self._connection
        return connection.url, self.model_id, key_digest(connection.key)

    @property
    def has_price(self) -> bool:
        return self._tariff(self._connection) is not None

    def __repr__(self) -> str:
        at = f" at {self._connection.address}" if self._base_url else ""
        return f"<{type(self).__name__} {self.model_id}{at}>"

    @abstractmethod
    def _write(self, request: Request, connection: Connection) -> tuple[Json, Transcript]:
        """The body of the request: its other fields, and its `messages`."""

    @abstractmethod
    def _read(self, body: Json, sent: Transcript, connection: Connection) -> Reply:
        """The reply in `body`, less its usage."""

    @abstractmethod
    def _count(self, usage: Json) -> Tokens:
        """The tokens in a reply's usage block."""

    @property
    def _connection(self) -> Connection:
        return self._prepared or self.provider.connect(self._base_url, self._api_key)

    def _origin(self, connection: Connection) -> str:
        """The mark on this model's `provider_data`, which no other model is sent."""
        return f"{self.name}@{connection.address}"

    def _tariff(self, connection: Connection) -> Tariff | None:
        if self.price:
            return self.price.cost
        return listed_tariff(self.model_id, connection.url, self.provider.id)


def _problems(
    name: object, base_url: object, api_key: object, timeout: object, pace: Any, price: Any
) -> Iterator[str]:
    if not isinstance(name, str) or not name.strip():
        yield f"name must be the provider's name for the model, not {name!r}."
    if base_url is not None and not is_url(base_url):
        yield f"base_url must be an http:// or https:// address, not {base_url!r}."
    if api_key is not None and not isinstance(api_key, str):
        yield f"api_key must be a str, not {type(api_key).__name__}."
    limit: Any = seconds(timeout) if isinstance(timeout, timedelta) else timeout
    if not (is_number(limit) and limit > 0):
        yield f"timeout must be a number of seconds above 0, not {timeout!r}."
    if pace is not None and not (is_number(pace) and pace > 0):
        yield f"requests_per_minute must be a number above 0, not {pace!r}."
    match price:
        case None | Price():
            pass
        case (first, second) if all(is_number(rate) and rate >= 0 for rate in (first, second)):
            pass
        case _:
            yield f"price must be (input, output) in US dollars per million tokens, not {price!r}."


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**53 else None
