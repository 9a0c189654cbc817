"""A server on the caller's event loop that sends exactly the bytes that it is given."""

import asyncio
import json
import re
from collections import deque
from contextlib import suppress

from dalsegno.models import AnthropicModel, OpenAIModel

HANG, DROP = object(), object()  # wait for the client to leave; close in the middle of the body


class RawServer:
    def __init__(self):
        self.requests, self.left = [], asyncio.Event()
        self._responses, self._handlers = deque(), []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *error):
        self._server.close()
        for _, writer in self._handlers:
            writer.close()
        await asyncio.gather(*(task for task, _ in self._handlers))

    def model(self, api, name="m", **options):
        if api == "messages":
            return AnthropicModel(name, base_url=self.url, **options)
        return OpenAIModel(name, **{"api": api, "base_url": f"{self.url}/v1", **options})

    def answer(self, body, status=200, headers=""):
        self._responses.append(
            (status, f"Content-Type: application/json\r\n{headers}", [json.dumps(body).encode()])
        )

    def stream(self, *pieces):
        """Each piece is an HTTP chunk: bytes, an event as a dict, seconds to wait, `HANG` or `DROP`."""
        self._responses.append((200, "Content-Type: text/event-stream\r\n", pieces))

    async def _serve(self, reader, writer):
        self._handlers.append((asyncio.current_task(), writer))
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await self._respond(reader, writer):
                pass
        self.left.set()
        writer.close()

    async def _respond(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        self.requests.append(json.loads(await reader.readexactly(int(re.search(r"length: (\d+)", head)[1]))))
        status, headers, pieces = self._responses.popleft()
        writer.write(f"HTTP/1.1 {status} Status\r\n{headers}Transfer-Encoding: chunked\r\n\r\n".encode())
        for piece in pieces:
            if piece is HANG:
                await reader.read()
            if piece is HANG or piece is DROP:
                return False
            if isinstance(piece, float):
                await asyncio.sleep(piece)
            elif piece:
                data = piece if isinstance(piece, bytes) else f"data: {json.dumps(piece)}\n\n".encode()
                writer.write(b"%x\r\n%b\r\n" % (len(data), data))
                await writer.drain()
        writer.write(b"0\r\n\r\n")
        return True
