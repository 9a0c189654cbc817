"""The model: a loopback HTTP server in a process of its own. It prints its port, and ends with its input.

`PUT /TRIAL` sets a trial's conditions, `POST /TRIAL/v1/chat/completions` answers as the model of `workload`,
and `GET /TRIAL` returns the counts. A request for a stream gets a token for each page that it names.
"""

import asyncio
import json
import random
import re
import socket
import struct
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from benchmarks import replies
from benchmarks.faults import CUT_OFF, FAULTS, PASSWORD
from benchmarks.replies import Reply, Stream
from benchmarks.scenes import SCENES
from benchmarks.workload import PROMPT, checksum, note_text, page_text, tokens

_ASKED = re.compile(PROMPT.format(pages=r"(\d+)", book=r"(\S+)"))
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Model:
    """The model of one trial. Given a `scene`, it plays that in place of the workload."""

    def __init__(self, latency: float = 0, fault_rate: float = 0, scene: str | None = None) -> None:
        self.latency, self.fault_rate, self.scene = latency, fault_rate, scene
        self.requests: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.first_asked: dict[str, float] = {}
        self.saw_password = False
        self.cpu_at_start = time.process_time()

    def seen(self) -> dict[str, object]:
        cpu = time.process_time() - self.cpu_at_start
        return {"requests": self.requests, "bytes": self.bytes, "password": self.saw_password, "cpu": cpu}

    async def complete(self, body: bytes) -> Reply | Stream:
        request = json.loads(body)
        messages = request["messages"]
        if self.scene:
            return SCENES[self.scene](messages)
        prompt = next(_text(message) for message in messages if message["role"] == "user")
        pages, book = _ASKED.match(prompt).groups()
        self.requests[book] += 1
        self.bytes[book] += len(body)
        if request.get("stream"):
            return Stream(tokens(int(pages)), replies.GAPS.get(book.removesuffix(".1"), 0))
        self.saw_password |= book.startswith("password") and PASSWORD.encode() in body
        reply = self._fault(book) or _next_reply(book, int(pages), messages)
        if self.latency:
            await asyncio.sleep(self.latency)
        return _with_ids(reply, f"{book}-{self.requests[book]}")

    def _fault(self, book: str) -> Reply | None:
        """Choose a fault by the book and the number of its request, so every contender gets the same ones."""
        number = self.requests[book]
        if self.fault_rate:
            rng = random.Random(f"{book}/{number}")
            return rng.choice(replies.RECOVERABLE) if rng.random() < self.fault_rate else None
        fault = FAULTS.get(book.removesuffix(".2"))
        if fault is None:
            return None
        if number >= CUT_OFF:
            return replies.error(400, "invalid_request_error", "The benchmark has seen enough.")
        elapsed = time.monotonic() - self.first_asked.setdefault(book, time.monotonic())
        return fault.reply if 0 < number - fault.skip <= fault.times and elapsed < fault.seconds else None


def _next_reply(book: str, pages: int, messages: list[dict[str, Any]]) -> Reply:
    """Ask for the first page that the history lacks, or that it holds without its note."""
    history = {_text(message) for message in messages}
    for page in range(1, pages + 1):
        if page_text(book, page) not in history or note_text(book, page) not in history:
            return replies.call("read", note_text(book, page), book=book, page=page)
    return replies.say(checksum(book, pages))


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _with_ids(reply: Reply, unique: str) -> Reply:
    if isinstance(reply.body, str):
        return reply
    body = json.dumps(reply.body).replace("chatcmpl-0", f"chatcmpl-{unique}")
    return Reply(reply.status, body.replace("call_0", f"call_{unique.replace('.', '_')}"), reply.headers)


async def _send(reply: Reply | Stream, writer: asyncio.StreamWriter) -> None:
    if isinstance(reply, Reply):
        writer.write(reply.encode())
        return
    for packet in reply.packets():
        writer.write(packet)
        await asyncio.sleep(reply.gap)


class Server:
    def __init__(self) -> None:
        self.models: dict[str, Model] = {}

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while (reply := await self._answer(reader)) is not replies.RESET:
                await _send(reply, writer)
            no_linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader) -> Reply | Stream:
        head = await reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        body = await reader.readexactly(int(length[1])) if length else b""
        method, path, _ = head.decode().split(" ", 2)
        trial = path.split("/")[1]
        if method == "POST":
            return await self.models[trial].complete(body)
        if method == "PUT":
            self.models[trial] = Model(**json.loads(body))
        return Reply(200, self.models[trial].seen())


async def main() -> None:
    server = await asyncio.start_server(Server().handle_connection, "127.0.0.1", 0, backlog=4096, limit=2**22)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
