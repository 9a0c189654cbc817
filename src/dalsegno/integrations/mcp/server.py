"""An MCP server, and its tools as dalsegno's."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from jsonschema.validators import validator_for
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from referencing import Registry

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, Kind, classify, hiding
from dalsegno.integrations.mcp import faults
from dalsegno.integrations.mcp.connection import ServerConnection
from dalsegno.integrations.mcp.results import read_error, read_result
from dalsegno.integrations.mcp.transports import Http, Stdio
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.runtime.threads import call_within, run_sync
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.tools import AnyTool, tool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.validation import Validator, is_url

MAX_PAGES = 100


class MCPServer:
    """A server whose tools an agent can use. One connection serves every run, and is remade when it breaks.

    The first `tools()` or `tool()` connects and reads the list of tools, once. `close()`, a `with` block or
    the program's exit ends the connection. Secrets in `env`, `headers` and the command are kept out of all
    failure text. Characters in a tool's name that providers refuse become `_`.

    A result with several kinds of part is a list of texts and files. A link gives its name and address, and
    is not fetched. `structuredContent` follows the other parts as JSON, unless they already say it. With no
    other part, that data is the result.

    HTTP 401, 402, 403, 405, 406, 407, 411, 413, 414, 415, 421, 429 and 431 are always refusals. With
    `refusals`, so is any other 4xx but 408 and 499. An error that speaks of a timeout, a lost connection, a
    5xx or a crash, or that gives no reason, is never a refusal.

    Args:
        target: A command as a list, for stdio, or the URL of a streamable HTTP endpoint.
        env, cwd: For a command. It inherits only a few variables, such as `PATH` and `HOME`.
        headers: For a URL.
        trust_hints: Trust the server when it marks a tool as read-only or idempotent.
        refusals: The server reports an error only when its tool has done nothing.
        prefix: Put before each tool's name, to keep two servers' tools apart.
        timeout: For each call.
        connect_timeout: To start the server and hear from it.
    """

    def __init__(
        self,
        target: str | Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        headers: Mapping[str, str] | None = None,
        trust_hints: bool = False,
        refusals: bool = False,
        prefix: str = "",
        timeout: Duration = DEFAULT_TIMEOUT,
        connect_timeout: Duration = 30,
    ) -> None:
        with Validator("MCPServer") as problems:
            is_command = isinstance(target, list | tuple) and bool(target)
            if not is_url(target) and not (is_command and all(isinstance(w, str | Path) for w in target)):
                problems.add('give a command as a list, such as ["python", "server.py"], or an http(s) URL.')
            elif headers if is_command else env or cwd:
                problems.add("env and cwd go with a command, and headers with a URL. Remove the other.")
            for name, pairs in (("env", env or {}), ("headers", headers or {})):
                if not isinstance(pairs, Mapping) or not all(isinstance(v, str) for v in pairs.values()):
                    problems.add(f"{name} must map names to text. Is a variable that it reads unset?")
            for name, flag in (("trust_hints", trust_hints), ("refusals", refusals)):
                problems.instance(name, flag, bool, "True or False", optional=False)
            problems.duration("timeout", timeout)
            problems.duration("connect_timeout", connect_timeout)
        self._transport = (
            Http(target, headers or {})
            if isinstance(target, str)
            else Stdio([os.fspath(word) for word in target], env or {}, cwd)
        )
        self._trust_hints, self._prefix, self._timeout = trust_hints, prefix, timeout
        self._refusals, self._connect_timeout = refusals, seconds(connect_timeout)
        self._lock = threading.Lock()
        self._current: ServerConnection | None = None

    def tools(self, *names: str) -> list[AnyTool]:
        """All of the server's tools, or those that it has under these names. The first call connects."""
        if unknown := [name for name in names if name not in self._listed]:
            raise ValidationError(
                f"The MCP server {self._transport.name} has no tool {unknown[0]!r}. "
                f"Choose from: {', '.join(self._listed)}."
            )
        return [self._tool(self._listed[name]) for name in names or self._listed]

    def tool(self, name: str, **options: Any) -> AnyTool:
        """One tool, with any of the options of `dalsegno.tool`, such as `idempotent` or `refusals`."""
        return tool(self.tools(name)[0], **options)

    def close(self) -> None:
        """Disconnect, and stop a process that was started. A later call connects again."""
        with self._lock:
            connection, self._current = self._current, None
        if connection:
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MCPServer {self._transport.name}>"

    def _connection(self) -> ServerConnection:
        with self._lock:
            if self._current is None or self._current.is_over:
                self._current = ServerConnection(self._transport, self._connect_timeout)
            return self._current

    @cached_property
    def _listed(self) -> dict[str, types.Tool]:
        with hiding(self._transport):
            try:
                listing = partial(self._connection().ask, _list_tools)
                return run_sync(call_within(listing, 2 * self._connect_timeout + 10))  # type: ignore[no-any-return]
            except Exception as error:
                failure = classify(
                    error if isinstance(error, Failure | TimeoutError) else faults.from_call_error(error)
                )
        self.close()
        raise ValidationError(
            f"Could not list the tools of {self._transport.name}. {failure.message}\n"
            "Check the command or the address, and the credentials."
        )

    def _tool(self, listed: types.Tool) -> AnyTool:
        hints = listed.annotations if self._trust_hints else None
        idempotent = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", self._prefix + listed.name)
        function = _Function(listed, partial(self._call, listed.name))
        return tool(
            function, name=name, idempotent=idempotent, refusals=self._refusals, timeout=self._timeout
        )

    async def _call(self, name: str, arguments: dict[str, Any]) -> object:
        with hiding(self._transport):
            connection = self._connection()
            try:
                result = await connection.ask(partial(self._send, name, arguments))
            except Failure as unsent:
                fault: Exception = faults.refusal(unsent)
            except CancelledError:  # of the request alone, as its connection ended
                fault = Failure(Kind.CONNECTION_LOST, "The connection to the MCP server was closed.")
            except Exception as error:
                fault = faults.from_call_error(error)
                if isinstance(error, SessionNotFoundError):
                    connection.end()
            else:
                if not result.is_error:
                    return read_result(result)
                raise faults.from_report(read_error(result))
            is_lost = classify(fault).kind in (Kind.CONNECTION, Kind.CONNECTION_LOST)
            if is_lost and isinstance(self._transport, Stdio):
                connection.end()
            raise fault

    async def _send(self, name: str, arguments: dict[str, Any], client: Client) -> types.CallToolResult:
        if isinstance(self._transport, Stdio):
            # The SDK gives one error for a process that had died before and one that dies in this call.
            try:
                await client.list_tools(cache_mode="bypass")
            except ConnectionClosedError:
                raise Failure(Kind.CONNECTION, "The MCP server had stopped before the call.") from None
        result = await client.call_tool(name, arguments)
        if not result.is_error:
            with suppress(MCPError):  # the tool has run, whether or not its schema can be fetched
                await client.session.validate_tool_result(name, result)
        return result


class _Function(ForeignFunction):
    reported_errors = (faults.ReportedError,)

    def __init__(self, listed: types.Tool, call: Callable[[dict[str, Any]], Any]) -> None:
        self.name, self.description = listed.name, listed.description or listed.title or ""
        self.parameters = listed.input_schema
        self._call = call
        # With a registry of its own, a `$ref` in the server's schema is never fetched.
        self._validator = validator_for(self.parameters)(self.parameters, registry=Registry())

    def check(self, arguments: dict[str, Any]) -> None:
        try:
            errors = list(self._validator.iter_errors(arguments))[:10]
        except Exception:  # a schema that we can't use is the server's to enforce
            return
        if errors:
            said = (f"{'.'.join(map(str, error.path))}: {error.message[:200]}" for error in errors)
            raise SchemaError("; ".join(each.removeprefix(": ") for each in said))

    def applied(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        return partial(self._call, arguments)


async def _list_tools(client: Client) -> dict[str, types.Tool]:
    listed: dict[str, types.Tool] = {}
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        listed |= {each.name: each for each in page.tools}
        if not (cursor := page.next_cursor):
            return listed
    raise Failure(Kind.MALFORMED_OUTPUT, f"Its list of tools goes on for more than {MAX_PAGES} pages.")
