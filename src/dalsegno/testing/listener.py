"""The socket side of `ScriptedServer`: it reads requests, and sends or withholds bytes."""

from __future__ import annotations

import json
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler
from typing import Any


@dataclass(frozen=True)
class ReceivedRequest:
    """A request as it arrived. Header names are in lower case, and `body` is `None` unless it was JSON."""

    path: str
    headers: dict[str, str] = field(repr=False)
    body: Any


class Cut(Enum):
    """What happens to the connection in place of a response's proper end."""

    CLOSE = auto()
    RESET = auto()  # the client may lose bytes that it has not read yet
    HANG = auto()


@dataclass(frozen=True)
class Transmission:
    """A response. Each of its `parts` is bytes to send or seconds to wait."""

    status: int
    headers: Mapping[str, str]
    parts: Sequence[bytes | float]
    is_chunked: bool = False
    cut: Cut | None = None


class SocketServer(socketserver.ThreadingTCPServer):
    """A thread for each connection, so that a step may block."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, answer: Callable[[ReceivedRequest], Transmission | Cut]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.stopping = threading.Event()
        self._open: set[Any] = set()
        self._thread = threading.Thread(target=self._accept, name="dalsegno-scripted-server", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self.stopping.is_set():
            return
        self.stopping.set()
        with socket.create_connection(self.socket.getsockname()):  # wakes the thread that accepts
            self._thread.join()
        self.server_close()
        for connection in self._open.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while not self.stopping.is_set():
            self.handle_request()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._open.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._open.discard(request)
        request.close()  # with no orderly shutdown first, which would turn a reset into a plain close


class _Handler(BaseHTTPRequestHandler):
    server: SocketServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):  # the client has gone, or the server is stopping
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
        if isinstance(answer, Cut):
            self._cut(answer)
        else:
            self._send(answer)

    def _send(self, response: Transmission) -> None:
        self.send_response_only(response.status)
        if response.is_chunked:
            self.send_header("transfer-encoding", "chunked")
        for name, value in response.headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        for part in response.parts:
            if not isinstance(part, bytes):
                if self.server.stopping.wait(part):
                    raise ConnectionAbortedError
            elif part:  # an empty chunk would end the body
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part) if response.is_chunked else part)
        if response.cut:
            self._cut(response.cut)
        elif response.is_chunked:
            self.wfile.write(b"0\r\n\r\n")

    def _cut(self, cut: Cut) -> None:
        self.close_connection = True
        if cut is Cut.HANG:
            self.rfile.read()  # until the client gives up or the server stops
        elif cut is Cut.RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def log_message(self, format: str, *args: Any) -> None:
        pass
