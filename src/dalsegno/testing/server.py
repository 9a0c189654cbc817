"""A real HTTP server that answers from a script."""

from __future__ import annotations

import asyncio
import json
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler
from typing import Any, Self
from urllib.parse import urlsplit

from dalsegno.failures import Failure, Kind, classify
from dalsegno.models import AnthropicModel, OpenAIModel, Reply
from dalsegno.testing.chat_wire import ChatFormat
from dalsegno.testing.messages_wire import MessagesFormat
from dalsegno.testing.script import HttpReply, Responder, Script, Step
from dalsegno.testing.wire import InvalidRequestError, WireFormat

_FORMATS: dict[str, WireFormat] = {"/chat/completions": ChatFormat(), "/v1/messages": MessagesFormat()}

_addresses: set[str] = set()


def is_scripted(url: str) -> bool:
    """Whether a `ScriptedServer` of this process has had this host and port. It may have stopped since."""
    return urlsplit(url).netloc.replace("localhost:", "127.0.0.1:") in _addresses


@dataclass(frozen=True)
class ReceivedRequest:
    """A request as it arrived. Header names are in lower case, and `body` is `None` unless it was JSON."""

    path: str
    headers: dict[str, str] = field(repr=False)
    body: Any


class _NoResponse(Enum):
    RESET = auto()
    HANG = auto()


class ScriptedServer:
    """Serves the steps of a `ScriptedModel` on a loopback port, as OpenAI and as Anthropic.

    A request that the real provider would refuse gets a 400 and uses no step. An error in the script
    itself, such as a request too many, gets a 400 too and is raised when the `with` block ends.

    Attributes:
        requests: Every request so far, in order.
        rejections: Why each refused request was refused.
    """

    def __init__(self, *steps: Step, respond: Responder | None = None) -> None:
        self.requests: list[ReceivedRequest] = []
        self.rejections: list[str] = []
        self._script = Script(steps, respond)
        self._script_errors: list[BaseException] = []
        self._listener: _Listener | None = None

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
        return OpenAIModel(name, **{"base_url": f"{self.url}/v1", "api_key": "scripted-api-key", **options})

    def anthropic(self, name: str = "scripted", **options: Any) -> AnthropicModel:
        return AnthropicModel(name, **{"base_url": self.url, "api_key": "scripted-api-key", **options})

    def __enter__(self) -> Self:
        self._listener = _Listener(self._answer)
        _addresses.add(self.url.removeprefix("http://"))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._listener:
            self._listener.stop()
        if self._script_errors and (error is None or isinstance(error, Exception)):
            raise self._script_errors[0]

    def _answer(self, received: ReceivedRequest) -> HttpReply | _NoResponse:
        self.requests.append(received)
        path = received.path.partition("?")[0]
        wire = next((wire for ending, wire in _FORMATS.items() if path.endswith(ending)), None)
        if wire is None:
            return HttpReply(404, {"error": {"type": "not_found_error", "message": f"No route for {path}."}})
        try:
            request = wire.accept(received.body)
        except InvalidRequestError as error:
            self.rejections.append(str(error))
            return wire.bad_request(str(error))
        try:
            try:
                response = asyncio.run(self._script.next_response(request))
            except Failure as failure:
                response = failure
            if isinstance(response, BaseException):
                return _fail(classify(response), wire, received.body)
            return wire.reply(response, received.body) if isinstance(response, Reply) else response
        except BaseException as error:  # pytest's own failures are not Exceptions
            self._script_errors.append(error)
            return wire.bad_request(f"{type(error).__name__}: {error}")


def _fail(failure: Failure, wire: WireFormat, body: dict[str, Any]) -> HttpReply | _NoResponse:
    if failure.kind in (Kind.CONNECTION, Kind.CONNECTION_LOST):
        return _NoResponse.RESET
    return _NoResponse.HANG if failure.kind is Kind.TIMEOUT else wire.failure(failure, body)


class _Listener(socketserver.ThreadingTCPServer):
    """A thread for each connection, so that a step may block."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, answer: Callable[[ReceivedRequest], HttpReply | _NoResponse]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self._open: set[Any] = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._accept, name="dalsegno-scripted-server", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self._stopping:
            return
        self._stopping = True
        with socket.create_connection(self.socket.getsockname()):  # wakes the thread that accepts
            self._thread.join()
        self.server_close()
        for connection in self._open.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while not self._stopping:
            self.handle_request()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._open.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._open.discard(request)
        request.close()  # with no orderly shutdown first, which would turn a reset into a plain close


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):  # the client has gone
            super().handle()

    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        content = self.rfile.read(length)
        if len(content) < length:
            raise ConnectionResetError
        try:
            body = json.loads(content)
        except ValueError:
            body = None
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.answer(ReceivedRequest(self.path, headers, body))
        if isinstance(answer, HttpReply):
            self._send(answer)
            return
        self.close_connection = True
        if answer is _NoResponse.HANG:
            self.rfile.read()  # until the client gives up or the server stops
        else:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def _send(self, reply: HttpReply) -> None:
        if isinstance(reply.body, bytes | str):
            content = reply.body if isinstance(reply.body, bytes) else reply.body.encode()
            content_type = "text/plain; charset=utf-8"
        else:
            content, content_type = json.dumps(reply.body).encode(), "application/json"
        headers = {"content-type": content_type, "content-length": str(len(content))}
        self.send_response_only(reply.status)
        for name, value in (headers | {name.lower(): v for name, v in reply.headers.items()}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        pass
