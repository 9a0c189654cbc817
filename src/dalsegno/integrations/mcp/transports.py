"""The two ways to reach a server."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from dalsegno.engine.dispatcher import log
from dalsegno.failures import redact
from dalsegno.files.file import MAX_FILE_SIZE
from dalsegno.integrations.mcp.faults import keep_http_errors
from dalsegno.runtime.threads import in_thread, spawn

_LARGEST_EVENT = 8 * MAX_FILE_SIZE  # room for several files in Base64, and for one that is over the limit
_LONGEST_LINE = 10_000

# The SDK's check of a result can make a request, whose failure would pass for that of the call.
_client = partial(Client, validate_tool_results=False)


@dataclass(frozen=True, repr=False)
class Stdio:
    command: Sequence[str]
    env: Mapping[str, str]
    cwd: str | Path | None
    _output: deque[str] = field(default_factory=lambda: deque(maxlen=3))
    _options: dict[str, str] = field(default_factory=dict)  # where `hiding` finds "--api-key VALUE"

    def __post_init__(self) -> None:
        self._options.update(pair for pair in pairwise(self.command) if pair[0].startswith("-"))

    @property
    def name(self) -> str:
        return Path(self.command[0]).name  # its arguments may hold a key

    @property
    def last_output(self) -> str:
        return " | ".join(self._output.copy())

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        program, *args = self.command
        parameters = StdioServerParameters(command=program, args=args, env=dict(self.env), cwd=self.cwd)
        self._output.clear()
        source, sink = os.pipe()
        reader = spawn(partial(self._read_errors, source))
        try:
            with os.fdopen(sink, "w") as errors:
                async with _client(stdio_client(parameters, errors)) as client:
                    yield client
        finally:
            await in_thread(partial(wait, [reader], timeout=1))

    def _read_errors(self, descriptor: int) -> None:
        with os.fdopen(descriptor, errors="replace") as stream:
            while line := stream.readline(_LONGEST_LINE):
                if text := redact(line.strip()):
                    self._output.append(text)
                    log.debug("MCP server %s: %s", self.name, text)


@dataclass(frozen=True, repr=False)
class Http:
    url: str
    headers: Mapping[str, str]
    last_output = ""

    @property
    def name(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]  # its path and query may hold a key

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        async with httpx2.AsyncClient(
            headers=dict(self.headers),
            timeout=httpx2.Timeout(30, read=None),  # each tool has a timeout of its own
            event_hooks={"response": [keep_http_errors]},
            trust_env=urlsplit(self.url).hostname not in ("localhost", "127.0.0.1", "::1"),
        ) as http:
            transport = streamable_http_client(
                self.url,
                http_client=http,
                keep_open_on_network_error=True,
                max_sse_event_size=_LARGEST_EVENT,  # the default would lose a result over 1 MiB
            )
            async with _client(transport) as client:
                yield client
