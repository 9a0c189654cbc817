"""Copy an SDK's client, with an HTTP client that journals its model requests.

Every helper of both SDKs ends in one `send` of a JSON request, and builds its own types from the response.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

from dalsegno.errors import ValidationError
from dalsegno.integrations.clients.gateway import APIS, Gateway
from dalsegno.integrations.clients.offers import DeclaredTools
from dalsegno.integrations.clients.shortcut import Shortcut
from dalsegno.models.surrogates import clean_data
from dalsegno.validation import Validator

Client = TypeVar("Client")

_CLIENTS = {"openai": ("OpenAI", "AsyncOpenAI"), "anthropic": ("Anthropic", "AsyncAnthropic")}


def wrap(
    client: Client,
    *,
    tools: Iterable[object] = (),
    idempotent: Iterable[object] = (),
    max_iterations: int = 1_000,
) -> Client:
    """Return a copy of an OpenAI or Anthropic client whose model requests are steps of the calling workflow.

    That covers Chat Completions, Responses and Messages. Other endpoints pass through. A request that offers
    a tool which is in neither list is refused unsent.

    The steps are named `model`. They are `create`, `parse` and `stream`, also under `beta`,
    `with_raw_response`, `with_options` and the tool runner. `previous_response_id=` and Anthropic's `thread=`
    work for as long as the provider keeps that reply. Closing a stream early waits until its reply is
    recorded, and so does a side effect that starts while the stream is open.

    Model requests go by dalsegno's own connections, with the client's cookies. If the client has an
    `http_client=`, as for a mock of httpx, every request goes through the SDK and that client.

    Args:
        tools: The `@tool`s that the loop calls for the model.
        idempotent: Other tools, or their names, that are harmless to run again. A provider's own tool is
            named by its `name`, or by its `type` if it has none.
        max_iterations: Model turns of one loop since the last user's message. The default leaves room for
            any limit of the loop's own.
    """
    with Validator("wrap") as problems:
        sdk = _sdk_of(client)
        if sdk is None:
            problems.add(
                f"the client is a {type(client).__name__}. Pass an OpenAI, AzureOpenAI or Anthropic client, "
                "or its async twin."
            )
        problems.count("max_iterations", max_iterations)
        declared = DeclaredTools.read(tools, idempotent, max_iterations, problems)
    assert sdk
    wrapped: Client = _wrapped(client, sdk, declared)
    return wrapped


def _sdk_of(client: object) -> str | None:
    for sdk, names in _CLIENTS.items():
        if sdk in sys.modules and isinstance(client, tuple(getattr(sys.modules[sdk], n) for n in names)):
            return sdk
    return None


def _wrapped(client: Any, sdk: str, declared: DeclaredTools) -> Any:
    gateway, copy = Gateway(client._client, sdk, declared), type(client).copy
    wrapped = copy(client, http_client=gateway.http_client())
    wrapped.request = gateway.around(wrapped.request)
    wrapped._build_request = _without_surrogates(wrapped._build_request)
    for api in APIS[sdk]:
        resource = attrgetter(api.resource)(wrapped)
        resource.create = Shortcut(wrapped, resource, api, gateway).create()
    # A copy is wrapped again, since it may have been given another HTTP client.
    wrapped.copy = wrapped.with_options = lambda **changes: _wrapped(copy(wrapped, **changes), sdk, declared)
    if sdk == "openai":
        wrapped.responses.connect = wrapped.beta.responses.connect = _refuse_websocket
    return wrapped


def _without_surrogates(build: Callable[..., Any]) -> Callable[..., Any]:
    """The SDKs can't encode a lone surrogate, which a tool's result may hold."""

    def build_request(options: Any, **more: Any) -> Any:
        try:
            return build(options, **more)
        except UnicodeEncodeError:
            options.json_data, options.extra_json = clean_data((options.json_data, options.extra_json))
            return build(options, **more)

    return build_request


def _refuse_websocket(*args: object, **options: object) -> NoReturn:
    raise ValidationError(
        "responses.connect opens a WebSocket, whose replies the journal would not see. "
        "Use responses.create(stream=True)."
    )
