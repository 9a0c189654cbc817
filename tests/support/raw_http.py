"""A server that answers with whole HTTP messages, which may be broken at any byte."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from support.model_calls import completion

BODY = json.dumps(completion().body).encode()


def response(body=BODY, *headers, status=200):
    lines = [f"HTTP/1.1 {status} Status", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


@asynccontextmanager
async def serving(*replies, tls=None):
    """Yield a port and the heads of its requests. It closes after the last reply, and `None` is a hang.

    A reply that is a list is sent in those pieces.
    """
    heads, left, writers = [], list(replies), []

    async def serve(reader, writer):
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while left:
                heads.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
                await reader.readexactly(int(heads[-1].partition("content-length: ")[2].split()[0]))
                reply = await reader.read() if left[0] is None else left[0]
                for piece in reply if isinstance(reply, list) else [reply]:
                    writer.write(piece)
                    await asyncio.sleep(0.02 if isinstance(reply, list) else 0)
                del left[0]
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1], heads
    finally:
        server.close()
        for writer in writers:
            writer.close()
