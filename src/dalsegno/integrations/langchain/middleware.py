"""What a LangChain or LangGraph user imports."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool

from dalsegno.errors import TaskExecutionError
from dalsegno.failures import classify, is_control_signal
from dalsegno.integrations.langchain.model_calls import take_turn
from dalsegno.integrations.langchain.tool_calls import answer_call
from dalsegno.integrations.langchain.transcript import Transcript
from dalsegno.models.langchain_clients import TIMEOUT, alternatives, is_chat_model
from dalsegno.models.langchain_replies import broken_reply
from dalsegno.problems import Problems
from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.runtime.threads import run_sync


class RecoveryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Puts an agent's model and tool calls on the ladder. List it last, so that it sees the real model.

    It keeps nothing between calls, so one instance serves any number of agents and threads.

    Args:
        fallback_models: LangChain chat models, or names for `init_chat_model`, to try in order.
        idempotent: The tools, or their names, that are harmless to repeat. Any other is never run again
            after a failure that leaves its outcome unknown.
        max_iterations: Model turns since the last human message.
        model_timeout, tool_timeout: For each attempt.
    """

    def __init__(
        self,
        recovery: Recovery | None = None,
        fallback_models: Sequence[str | BaseChatModel] = (),
        *,
        idempotent: Sequence[str | BaseTool | Callable[..., Any]] = (),
        max_iterations: int = 25,
        model_timeout: Duration = TIMEOUT,
        tool_timeout: Duration = DEFAULT_TIMEOUT,
    ) -> None:
        with Problems("RecoveryMiddleware") as problems:
            problems.instance("recovery", recovery, Recovery)
            for model in problems.items("fallback_models", fallback_models):
                is_model = isinstance(model, str) or is_chat_model(model)
                problems.expect(
                    is_model, "one of fallback_models", model, "a LangChain chat model or its name"
                )
            for tool in problems.items("idempotent", idempotent):
                problems.expect(bool(_name(tool)), "one of idempotent", tool, "a tool or its name")
            problems.count("max_iterations", max_iterations)
            problems.duration("model_timeout", model_timeout)
            problems.duration("tool_timeout", tool_timeout)
        self.recovery = recovery or Recovery()
        self.fallback_models = [init_chat_model(m) if isinstance(m, str) else m for m in fallback_models]
        self.idempotent = frozenset(map(_name, idempotent))
        self.max_iterations = max_iterations
        self.model_timeout, self.tool_timeout = seconds(model_timeout), seconds(tool_timeout)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return run_sync(self._turn(request, handler))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        return await self._turn(request, partial(_awaiting, handler))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return run_sync(self._answer(request, handler))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return await self._answer(request, partial(_awaiting, handler))

    async def _turn(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> ModelResponse[Any]:
        transcript = Transcript(request.state)
        transcript.check(self.recovery, self.max_iterations)
        models = [*alternatives(request.model), *self.fallback_models]
        return await take_turn(request, handler, models, self.recovery, self.model_timeout, transcript)

    async def _answer(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        idempotent = request.tool_call["name"] in self.idempotent
        result = await answer_call(request, handler, self.recovery, self.tool_timeout, idempotent=idempotent)
        return Transcript(request.state).with_loop_warning(result)


def retry_on(error: BaseException) -> bool:
    """Whether trying again can help: for the `RetryPolicy` of a node that is harmless to repeat.

    An agent or a pipeline that has given up is not retried: it has had its retries, and may have had effects.
    """
    if is_control_signal(error) or isinstance(error, TaskExecutionError):
        return False
    return (broken_reply(error) or classify(error)).retryable


async def _awaiting(handler: Callable[[Any], Awaitable[Any]], request: object) -> Any:
    """Shows that the handler is async, whatever LangChain has wrapped it in."""
    return await handler(request)


def _name(tool: object) -> str:
    return tool if isinstance(tool, str) else getattr(tool, "name", None) or getattr(tool, "__name__", "")
