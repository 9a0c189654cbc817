"""The middleware for LangChain's agents, and the retry predicate for LangGraph's nodes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool

from dalsegno.errors import TaskExecutionError
from dalsegno.failures import classify, is_control_signal
from dalsegno.integrations.langchain.model_calls import run_turn
from dalsegno.integrations.langchain.repeats import with_duplicates_marked, with_shared_results
from dalsegno.integrations.langchain.tool_calls import answer_tool_call
from dalsegno.integrations.langchain.tool_options import ToolOptions, check_declarations
from dalsegno.integrations.langchain.transcript import Transcript, labelled, messages_of
from dalsegno.models.langchain_clients import TIMEOUT, alternatives, is_chat_model
from dalsegno.models.langchain_replies import broken_reply
from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.runtime.threads import run_sync
from dalsegno.spec.tools import AnyTool
from dalsegno.validation import Validator


class RecoveryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Puts an agent's model and tool calls on the ladder. List it last, so that it sees the real model.

    It keeps nothing between turns, so one instance serves any number of agents and threads.

    Args:
        fallback_models: LangChain chat models, or names for `init_chat_model`, to try in order.
        idempotent: The tools, or their names, that are harmless to repeat. Any other is never run again
            after a failure that leaves its outcome unknown.
        tools: Options for the agent's tools, each as `dalsegno.tool(the_tool, refusals=[...])`. This does
            not give the agent a tool.
        max_iterations: Model turns since the last human message.
        model_timeout, tool_timeout: For each attempt.
    """

    def __init__(
        self,
        recovery: Recovery | None = None,
        fallback_models: Sequence[str | BaseChatModel] = (),
        *,
        idempotent: Sequence[str | BaseTool | Callable[..., Any]] = (),
        tools: Sequence[AnyTool] = (),
        max_iterations: int = 25,
        model_timeout: Duration = TIMEOUT,
        tool_timeout: Duration = DEFAULT_TIMEOUT,
    ) -> None:
        with Validator("RecoveryMiddleware") as problems:
            problems.instance("recovery", recovery, Recovery)
            for model in problems.items("fallback_models", fallback_models):
                is_model = isinstance(model, str) or is_chat_model(model)
                problems.expect(
                    is_model, "one of fallback_models", model, "a LangChain chat model or its name"
                )
            for tool in problems.items("idempotent", idempotent):
                problems.expect(bool(_name(tool)), "one of idempotent", tool, "a tool or its name")
            check_declarations(tools, problems)
            problems.count("max_iterations", max_iterations)
            problems.duration("model_timeout", model_timeout)
            problems.duration("tool_timeout", tool_timeout)
        self.recovery = recovery or Recovery()
        self.fallback_models = [init_chat_model(m) if isinstance(m, str) else m for m in fallback_models]
        self.idempotent = frozenset(map(_name, idempotent))
        self.max_iterations = max_iterations
        self.model_timeout, self.tool_timeout = seconds(model_timeout), seconds(tool_timeout)
        self._declared = {tool.name: tool for tool in tools}  # LangChain would register `self.tools`

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return run_sync(self._turn(request, lambda asking: _marked(handler(asking))))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        async def ask(asking: ModelRequest[Any]) -> ModelResponse[Any]:
            return _marked(await handler(asking))

        return await self._turn(request, ask)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return run_sync(self._answer(request, handler))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return await self._answer(request, partial(_awaiting, handler))

    async def _turn(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> ModelResponse[Any]:
        """Return a reply that the graph can act on, after any that were sent back for correction."""
        transcript = Transcript(messages_of(request.state), request.tools, self._has_effect)
        models = [*alternatives(request.model), *self.fallback_models]
        history = with_shared_results(request.messages)
        added: list[Any] = []
        try:
            while True:
                transcript.check_progress(self.recovery.corrections, self.max_iterations)
                asking = request.override(messages=[*history, *added])
                response, sent_back = await run_turn(
                    asking, handler, models, self.recovery, self.model_timeout, transcript
                )
                transcript = transcript.extended([*response.result, *sent_back])
                added += [*(_with_status(each, transcript) for each in response.result), *sent_back]
                if not sent_back:
                    return replace(response, result=added)
        except TaskExecutionError as error:
            error.effects = transcript.effects
            raise

    async def _answer(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        tools = [*request.runtime.tools, request.tool]
        transcript = Transcript(messages_of(request.state), tools, self._has_effect)
        return await answer_tool_call(request, handler, self._options(request.tool_call["name"]), transcript)

    def _options(self, name: str) -> ToolOptions:
        options = ToolOptions(self.recovery, self.tool_timeout, idempotent=name in self.idempotent)
        return options.declared_by(self._declared[name]) if name in self._declared else options

    def _has_effect(self, name: str) -> bool:
        return not self._options(name).idempotent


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


def _marked(response: ModelResponse[Any]) -> ModelResponse[Any]:
    marked = [
        with_duplicates_marked(each) if isinstance(each, AIMessage) else each for each in response.result
    ]
    return replace(response, result=marked)


def _with_status(message: BaseMessage, transcript: Transcript) -> BaseMessage:
    if not isinstance(message, AIMessage):
        return message
    return labelled(
        message, degraded=transcript.is_degraded, needs_human_review=transcript.needs_human_review
    )


def _name(tool: object) -> str:
    return tool if isinstance(tool, str) else getattr(tool, "name", None) or getattr(tool, "__name__", "")
