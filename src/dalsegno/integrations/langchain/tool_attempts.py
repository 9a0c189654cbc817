"""One attempt at a LangChain tool, and what becomes of a call that has failed. Every setting uses these."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import BaseTool, ToolException

from dalsegno.context_vars import Setting
from dalsegno.engine import prompts
from dalsegno.errors import ToolExecutionError
from dalsegno.failures import Category, DoubtfulError, Failure, Kind
from dalsegno.integrations.langchain.ladder import advice
from dalsegno.integrations.langchain.sub_agents import (
    ReplyWatch,
    Statuses,
    inherited,
    reply_watch,
    statuses_inside,
)
from dalsegno.integrations.langchain.tool_options import ToolOptions
from dalsegno.integrations.langchain.tool_results import add_label, answer, message_in
from dalsegno.integrations.langchain.transcript import Transcript, labelled
from dalsegno.recovery.tool_failures import is_out_of_service, remedy_for
from dalsegno.runtime.records import copied
from dalsegno.spec.langchain_tools import MCPReport, unconverted
from dalsegno.workflows.external import note_cut_off


@dataclass
class Attempt:
    """What the graph is to get, and what the tool's function returned."""

    request: ToolCallRequest
    result: Any = None
    returned: Any = None


@dataclass(frozen=True)
class PendingCall:
    """A call of a known tool with valid arguments. `handler` is LangChain's, which makes it."""

    request: ToolCallRequest
    tool: BaseTool
    handler: Callable[..., Any]
    options: ToolOptions
    transcript: Transcript

    @property
    def call(self) -> ToolCall:
        return self.request.tool_call

    @property
    def is_async(self) -> bool:
        return iscoroutinefunction(self.handler)

    def attempt(self, arguments: dict[str, Any]) -> Attempt:
        with self._judged(arguments) as attempt:
            attempt.result = self.handler(attempt.request)
        return attempt

    async def aattempt(self, arguments: dict[str, Any]) -> Attempt:
        with self._judged(arguments) as attempt:
            attempt.result = await self.handler(attempt.request)
        return attempt

    @contextmanager
    def _judged(self, arguments: dict[str, Any]) -> Iterator[Attempt]:
        """Raise what the function raised, and doubt an error that it only returned."""
        attempt, statuses, watch = Attempt(self.request), Statuses(), ReplyWatch()
        try:
            with (
                unconverted(self.tool, partial(setattr, attempt, "returned")) as tool,
                Setting(statuses_inside, statuses),
                Setting(reply_watch, watch),
            ):
                call: ToolCall = {**self.call, "args": copied(arguments)}
                attempt.request = self.request.override(tool_call=call, tool=tool)
                yield attempt
        except MCPReport as report:
            from dalsegno.integrations.mcp.faults import from_report  # which is slow to import

            said = str(report.__context__)
            if ToolException not in self.options.refusals or isinstance(from_report(said), DoubtfulError):
                raise
            raise Failure(Kind.BAD_REQUEST, said) from None
        finally:
            attempt.request = self.request  # the tool's copy refers to the attempt, which would be a cycle
        message = message_in(attempt.result, self.call["id"])
        if message and message.status == "error":
            raise DoubtfulError(Failure(Kind.BAD_REQUEST, str(message.text)))
        if watch.is_cut_off:
            note_cut_off(self.call["name"])
            add_label(attempt.result, self.call, degraded=True)
        if statuses:
            add_label(attempt.result, self.call, **inherited(statuses))

    def failed(self, failure: Failure, account: str | None = None) -> ToolMessage:
        """Tell the model of a failure that had no effect, or raise it if the agent has to stop."""
        call, idempotent = self.call, self.options.idempotent
        is_down = not idempotent and is_out_of_service([failure.kind])
        if failure.category is Category.SEVERE or self.tool.return_direct or is_down:
            raise ToolExecutionError(
                failure, account, advice(failure), tool_name=call["name"], tool_input=call["args"]
            )
        told = answer(call, prompts.call_failed(failure), status="error")
        remedy = remedy_for([failure.kind], is_read_only=idempotent)
        return labelled(told, failure=failure.kind.value, remedy=remedy)
