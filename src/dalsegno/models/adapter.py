"""The base of both adapters: their options, their preparation and the steps of one call."""

from __future__ import annotations

import asyncio
from abc import abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import replace
from types import EllipsisType
from typing import TYPE_CHECKING, ClassVar

from dalsegno.failures import Failure, Kind, classify, register_secret
from dalsegno.models import transport
from dalsegno.models.base import Finish, Model, OnText, Reply, Request, with_failure
from dalsegno.models.connection import Provider, ProviderConfig, key_digest
from dalsegno.models.extras import Extra, Extras
from dalsegno.models.formats.attachments import files_of, refuse_pdfs
from dalsegno.models.formats.base import Sent, Target, WireFormat
from dalsegno.models.pricing import Price, Tariff, is_rate, listed_tariff
from dalsegno.models.settings import extra_headers
from dalsegno.models.streams import StreamReader, broken_off
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.validation import Validator, is_url

if TYPE_CHECKING:
    import httpx2

REQUEST_TIMEOUT = 600

_OLLAMA_PORT = 11434


class Adapter(Model):
    """A model behind an official SDK. A subclass supplies the wire format."""

    provider: ClassVar[Provider]
    takes_files = True

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: Duration | EllipsisType = ...,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        price: Price | tuple[float, float] | None = None,
    ) -> None:
        with Validator(type(self).__name__) as problems:
            problems.text("name", name)
            if base_url is not None and not is_url(base_url):  # not quoted, since it may hold a password
                problems.add("base_url is no address. Give one that begins with http:// or https://.")
            problems.instance("api_key", api_key, str, "some text")
            if timeout is not ...:
                problems.duration("timeout", timeout)
            problems.amount("requests_per_minute", requests_per_minute, optional=True)
            problems.amount("tokens_per_minute", tokens_per_minute, optional=True)
            is_price = isinstance(price, Price | None) or _is_pair_of_rates(price)
            problems.expect(is_price, "price", price, "(input, output) in US dollars per million tokens")
        self.model_id = name
        self.name = f"{self.provider.id}:{name}"
        self.timeout = self._default_timeout() if timeout is ... else seconds(timeout)
        self._patience = REQUEST_TIMEOUT if timeout is ... else self.timeout  # with a silent server
        self.requests_per_minute = requests_per_minute
        self.tokens_per_minute = tokens_per_minute
        self.price = price if price is None or isinstance(price, Price) else Price(*price)
        self._base_url = base_url
        self._api_key = api_key
        self._prepared: ProviderConfig | None = None
        self._refused: dict[str, frozenset[Extra]] = {}  # by output schema

    def prepare(self) -> None:
        connection = self.provider.connect(self._base_url, self._api_key)
        if connection.key:
            register_secret(connection.key)
        transport.load_sdk(self.provider)
        connection.check(self.name)
        self._tariff(connection)
        self._prepared = connection

    async def complete(self, request: Request) -> Reply:
        return await self._call(request, None)

    async def stream(self, request: Request, on_text: OnText) -> Reply:
        return await self._call(request, on_text)

    @property
    def endpoint(self) -> Hashable:
        connection = self._connection
        return connection.url, self.model_id, key_digest(connection.key)

    @property
    def served_by(self) -> tuple[str | None, str, int]:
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
    def _format(self, request: Request) -> WireFormat:
        """Choose the API for this request."""

    def _default_timeout(self) -> float:
        return REQUEST_TIMEOUT

    def _check_server(self, request: Request, headers: Mapping[str, str]) -> None:
        """Refuse a request of which this server would drop a part. Before it answers, `headers` are empty."""
        if self._connection.port == _OLLAMA_PORT or self._connection.is_at("ollama.com"):
            refuse_pdfs(request, "Ollama")

    async def _call(self, request: Request, on_text: OnText | None) -> Reply:
        """Send the request. If the server refuses a part that only we added, send it again without."""
        # A stream is given up just before the caller's own timer, so that what it used can be counted.
        deadline = asyncio.get_running_loop().time() + self.timeout - min(1, self.timeout / 20)
        if self._prepared is None:
            await asyncio.to_thread(self.prepare)
        self._check_server(request, {})
        wire, target = self._format(request), Target(self.model_id, self._connection)
        refused = self._refused.get(repr(request.output_schema)) if self._refused else None
        extras, headers = Extras(on_text is not None, refused or frozenset()), extra_headers(request.settings)
        body, sent = wire.write(request, target, extras)
        while True:
            try:
                async with transport.post(
                    target.connection, wire.path, body, headers, self._patience
                ) as response:
                    if lasting := extras.refused - {Extra.EARLIER_REASONING}:
                        self._refused[repr(request.output_schema)] = lasting
                    self._check_server(request, response.headers)
                    size = len(body) - sum(file.size for file in files_of(request)) * 4 // 3
                    return await self._receive(response, wire, sent, on_text, deadline, size)
            except transport.load_sdk(self.provider).APIStatusError as error:
                if (fewer := extras.without(classify(error), sent.max_tokens)) == extras:
                    raise
                extras, before = fewer, body
                body, sent = wire.write(request, target, extras)
                if body == before:  # the part was the user's own
                    raise

    async def _receive(
        self,
        response: httpx2.Response,
        wire: WireFormat,
        sent: Sent,
        on_text: OnText | None,
        deadline: float,
        prompt_size: int,
    ) -> Reply:
        """Read a reply by its content type, whichever was asked for."""
        tariff, pieces = self._tariff(self._connection), list[str]()

        def show(text: str) -> None:
            if on_text:
                pieces.append(text)
                on_text(text)

        if transport.is_stream(response):
            accumulator = wire.accumulator(sent)
            if failure := await StreamReader(accumulator, show, deadline, self._patience).read(response):
                reply = broken_off(failure, wire, accumulator, prompt_size, tariff)
                return replace(reply, text="".join(pieces))
            body: object = accumulator.body()
        else:
            body = transport.decode_body(await response.aread())
        reply = wire.reply(body, sent, tariff, response.headers)
        return _as_shown(reply, "".join(pieces), on_text) if on_text else reply

    @property
    def _connection(self) -> ProviderConfig:
        return self._prepared or self.provider.connect(self._base_url, self._api_key)

    def _tariff(self, connection: ProviderConfig) -> Tariff | None:
        if self.price:
            return self.price.cost
        return listed_tariff(self.model_id, connection.url, self.provider.id)


def _is_pair_of_rates(price: object) -> bool:
    return isinstance(price, tuple | list) and len(price) == 2 and all(map(is_rate, price))


def _as_shown(reply: Reply, shown: str, on_text: OnText) -> Reply:
    """Pass on the text that did not come in pieces, so that the pieces add up to the reply's text."""
    if reply.text.startswith(shown):
        if rest := reply.text[len(shown) :]:
            on_text(rest)
        return reply
    reply, text = replace(reply, text=shown), reply.text
    if reply.finish is not Finish.COMPLETE or text.split() == shown.split():
        return reply
    failure = Failure(Kind.MALFORMED_OUTPUT, "The streamed text differs from the finished reply.")
    return with_failure(reply, failure)
