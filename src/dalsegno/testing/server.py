"""A real HTTP server that answers from a script."""

from __future__ import annotations

import asyncio
from typing import Any, Self
from urllib.parse import urlsplit

from dalsegno.failures import Failure
from dalsegno.models import AnthropicModel, Model, OpenAIModel
from dalsegno.testing.chat_wire import ChatFormat
from dalsegno.testing.delivery import deliver, raw
from dalsegno.testing.listener import Cut, ReceivedRequest, SocketServer, Transmission
from dalsegno.testing.messages_wire import MessagesFormat
from dalsegno.testing.responses_wire import ResponsesFormat
from dalsegno.testing.script import Responder, Script, Step, http
from dalsegno.testing.wire import InvalidRequestError, ServerFormat

_addresses: set[str] = set()


def is_served(model: Model) -> bool:
    """Whether a `ScriptedServer` of this process has had the model's address. It may have stopped since."""
    match model.endpoint:
        case (str(url), _, _):  # loopback alone proves nothing: a local proxy may pass requests on
            return urlsplit(url).netloc.replace("localhost:", "127.0.0.1:") in _addresses
    return False


class ScriptedServer:
    """Serves the steps of a `ScriptedModel` on a loopback port, as OpenAI and as Anthropic.

    A request that the real provider would refuse gets a 400 and uses no step. An error in the script
    itself, such as a request too many, gets a 400 too and is raised when the `with` block ends.

    A request is checked for these rules:

    - Always: each call has its result straight after it, ids are unique, tool names are valid, arguments are
      JSON objects, and a file has the format's shape, valid Base64 and the type of its label.
    - Responses: there are no unknown fields, items or parts. A strict schema requires every property and
      allows no others. A reasoning model's reasoning item comes back unchanged, before its calls.
    - Messages: no text is blank, `max_tokens` is set, there are at most four `cache_control` marks, and
      signed thinking comes back with its history unchanged. A `thread` goes on from a reply of this server.
    - By the start of the model's name: "gemini" needs thought signatures. "deepseek" needs
      `reasoning_content`, and has no JSON-schema mode. "mistral" needs ids of nine letters or digits, no
      unknown fields, and no user turn straight after a tool result.

    A `Failure` step is sent as the provider's status and error body, with any `Retry-After`, except for
    these:

    - `content_filter` and `truncated` are a 200 with that finish reason, and `malformed_output` is broken
      JSON.
    - `timeout` hangs, as a `stalled` step does, so give the adapter a short `timeout`.
    - `connection_lost` and `connection` reset the socket. For a real `connection`, call a stopped server.

    It streams when the request asks. Each connection has its own thread, so a function may block.

    Attributes:
        requests: Every request so far, in order.
        rejections: Why each refused request was refused.
    """

    def __init__(self, *steps: Step, respond: Responder | None = None) -> None:
        self.requests: list[ReceivedRequest] = []
        self.rejections: list[str] = []
        self._script = Script(steps, respond)
        self._script_errors: list[BaseException] = []
        self._listener: SocketServer | None = None
        self._formats: dict[str, ServerFormat] = {
            "/chat/completions": ChatFormat(),
            "/responses": ResponsesFormat(),
            "/v1/messages": MessagesFormat(),
        }

    @property
    def url(self) -> str:
        """The address, without `/v1`."""
        if self._listener is None:
            raise RuntimeError("The server has not started. Write `with ScriptedServer(...) as server:`.")
        return f"http://127.0.0.1:{self._listener.server_address[1]}"

    @property
    def unused(self) -> list[Step]:
        """The steps that no request has reached."""
        return self._script.unused

    def openai(self, name: str = "scripted", **options: Any) -> OpenAIModel:
        """Return an `OpenAIModel` that calls this server."""
        return OpenAIModel(name, **{"base_url": f"{self.url}/v1", "api_key": "scripted-api-key", **options})

    def anthropic(self, name: str = "scripted", **options: Any) -> AnthropicModel:
        """Return an `AnthropicModel` that calls this server."""
        return AnthropicModel(name, **{"base_url": self.url, "api_key": "scripted-api-key", **options})

    def __enter__(self) -> Self:
        self._listener = SocketServer(self._answer)
        _addresses.add(self.url.removeprefix("http://"))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._listener:
            self._listener.stop()
        if self._script_errors and (error is None or isinstance(error, Exception)):
            raise self._script_errors[0]

    def _answer(self, received: ReceivedRequest) -> Transmission | Cut:
        self.requests.append(received)
        path = received.path.partition("?")[0]
        wire = next((wire for ending, wire in self._formats.items() if path.endswith(ending)), None)
        if wire is None:
            return raw(http(404, {"error": {"type": "not_found_error", "message": f"No route for {path}."}}))
        try:
            request = wire.accept(received.body)
        except InvalidRequestError as error:
            self.rejections.append(str(error))
            return raw(wire.bad_request(str(error)))
        try:
            try:
                response = asyncio.run(self._script.next_response(request))
            except Failure as failure:
                response = failure
            return deliver(response, wire, received.body)
        except BaseException as error:  # pytest's own failures are not Exceptions
            self._script_errors.append(error)
            return raw(wire.bad_request(f"{type(error).__name__}: {error}"))
