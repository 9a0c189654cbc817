"""The middleware for LangChain's agents, and the retry predicate for LangGraph's nodes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from dalsegno.context_vars import Setting
from dalsegno.engine import prompts
from dalsegno.errors import TaskExecutionError
from dalsegno.failures import classify, is_control_signal
from dalsegno.failures.secrets import hiding_for_the_run
from dalsegno.integrations.langchain.checkpoints import Thread
from dalsegno.integrations.langchain.framework_retries import StoppedTurns, check_other_middleware
from dalsegno.integrations.langchain.history import History
from dalsegno.integrations.langchain.model_calls import (
    KnownModels,
    ModelRung,
    Turn,
    ask_unrecorded,
    for_the_graph,
)
from dalsegno.integrations.langchain.model_steps import agent_name, ask_in_workflow, check_provider_tools
from dalsegno.integrations.langchain.outside_workflows import answer_tool_call
from dalsegno.integrations.langchain.parallel_calls import ParallelCalls
from dalsegno.integrations.langchain.recorded_calls import CallRecorder
from dalsegno.integrations.langchain.sessions import (
    check_loop_is_free,
    letting_stops_out,
    note_stuck,
    run_in_workflow,
    session_of,
)
from dalsegno.integrations.langchain.sub_agents import reply_watch, with_status
from dalsegno.integrations.langchain.tool_attempts import PendingCall
from dalsegno.integrations.langchain.tool_options import (
    ToolOptions,
    check_declarations,
    check_outside_workflow,
    check_sync,
    declaration_in,
)
from dalsegno.integrations.langchain.tool_steps import answer_in_workflow
from dalsegno.integrations.langchain.transcript import Transcript, messages_of, mistake_message
from dalsegno.integrations.langchain.unrecorded_calls import perform_unrecorded
from dalsegno.journal.locations import Location
from dalsegno.models.langchain_clients import TIMEOUT, is_chat_model, wrapped_models
from dalsegno.models.langchain_replies import broken_reply
from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.runtime.threads import run_sync
from dalsegno.spec.langchain_tools import check_arguments
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.validation import Validator
from dalsegno.workflows.external import Host, find_host, tool_names

T = TypeVar("T")


class RecoveryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Puts an agent's model and tool calls on the ladder. List it last, so that it sees the real model.

    In a workflow, each call is a step. Outside one, the side effects of an agent with a checkpointer are
    recorded in `store`, and nothing is written for any other agent. One instance serves any number of agents.

    Each reply's `response_metadata["dalsegno"]` has these keys:

    - `degraded`: since the last human message, a fallback model answered, the model repeated a side effect,
      or a call failed and no later one made up for it. That includes an agent that a tool has run, and a
      cut-off reply that a tool has got from any model.
    - `needs_human_review`: no later call made up for an `auth` or `quota` failure, or the model repeated a
      side effect after another one. That repeat is not made; in a workflow the run parks for a review.
    - `fallback`: a fallback model gave this reply.
    - `recovery_path`: the moves that led to this reply, such as `["retry:rate_limit"]`. In a workflow it is
      empty, and the run's output lists them.
    - `reasoning`: any thinking that was taken out of the text.

    Tools follow dalsegno's usual rules, and also these:

    - A `ToolException` is a refusal, and `handle_tool_error` sets only its text. A returned `ToolMessage`
      with `status="error"` is no refusal. Nor is an MCP server's error, unless the tool has
      `refusals=[ToolException]`.
    - A `return_direct` tool that fails raises `ToolExecutionError`.
    - `review`, `undo`, `fallback` and `idempotent_for` need a workflow. The `Context` needs a workflow or a
      checkpointer.
    - Under `ainvoke`, only a `Done` from `verify` counts after a timeout.

    With a checkpointer, each side effect is a run of the pipeline `langchain`, labelled with its `thread_id`,
    `turn` and `tool`. Such a run needs no resume and no worker, and pruning it lets time travel make the call
    again. The call waits up to 5 s for its checkpoint to be saved. A tool that calls `interrupt()` runs from
    its start on the resume, as always in LangGraph.

    In a workflow, an agent that is a node of your graph takes steps too, and one that a tool calls is part of
    that tool's step. A `Command` or an artifact is rebuilt from the journal with its messages, dataclasses
    and pydantic models. Any other object in it becomes text.

    The middleware calls a copy of each model with the SDK's retries off. That works for a client of the
    openai or anthropic SDK, a botocore client, or a `max_retries` field. For any other model, or one that is
    configurable at run time, turn them off yourself. A model's `with_retry` is dropped, and the models of its
    `with_fallbacks` come before `fallback_models`. An agent that failed after a side effect raises that error
    again under a node's `RetryPolicy`, or the `with_retry` of the agent or of a chain around it.

    Args:
        fallback_models: LangChain chat models, or names for `init_chat_model`, to try in order.
        idempotent: The tools, or their names, that are harmless to repeat. Any other is never run again
            after a failure that leaves its outcome unknown.
        tools: Options for the agent's tools, each as `dalsegno.tool(the_tool, refusals=[...])`. This does
            not give the agent a tool.
        max_iterations: Model turns since the last human message.
        model_timeout, tool_timeout: For each attempt.
        store: Where side effects are recorded if the agent has a checkpointer, as a pipeline's `store`.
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
        store: Location = None,
    ) -> None:
        with Validator("RecoveryMiddleware") as problems:
            problems.instance("recovery", recovery, Recovery)
            for model in problems.items("fallback_models", fallback_models):
                is_model = isinstance(model, str) or is_chat_model(model)
                problems.expect(
                    is_model, "one of fallback_models", model, "a LangChain chat model or its name"
                )
            self.idempotent = tool_names(idempotent, problems)
            check_declarations(tools, problems)
            problems.count("max_iterations", max_iterations)
            problems.duration("model_timeout", model_timeout)
            problems.duration("tool_timeout", tool_timeout)
        self.recovery, self._given_recovery = recovery or Recovery(), recovery
        self._recorder = CallRecorder(store)
        self.fallback_models = [init_chat_model(m) if isinstance(m, str) else m for m in fallback_models]
        self.max_iterations = max_iterations
        self.model_timeout, self.tool_timeout = seconds(model_timeout), seconds(tool_timeout)
        self._declared = {tool.name: tool for tool in tools}  # LangChain would register `self.tools`
        self._stopped, self._models = StoppedTurns(), KnownModels()
        self._known_options: dict[str, tuple[object, ToolOptions]] = {}

    @property
    def name(self) -> str:
        check_other_middleware()  # `create_agent` calls nothing else of ours while it builds the agent
        return super().name

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        check_sync(request.tools)
        return _run_sync(partial(self._turn, request, handler))

    # LangChain traces a hook that is an `async def` from another thread, at four hand-offs a turn even if
    # tracing is off. These two only return their coroutines.

    def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> Coroutine[Any, Any, ModelResponse[Any]]:
        return self._turn(request, partial(_awaiting, handler))

    def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Coroutine[Any, Any, Any]:
        return self._answer(request, partial(_awaiting, handler))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        check_sync([request.tool])
        return _run_sync(partial(self._answer, request, handler))

    async def _turn(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> ModelResponse[Any]:
        """Return a reply that the graph can act on, after any that were sent back for correction."""
        host, transcript = find_host(), self._transcript(request.state, request.tools)
        self._check_setting(request.tools, host)
        with _hiding_context(request), letting_stops_out(host), self._stopped_in(host).guarding(transcript):
            ParallelCalls.check_outcomes(transcript.latest_reply)
            with Setting(reply_watch, None):  # the ladder checks these replies
                return await self._ask(request, handler, host, transcript)

    async def _ask(
        self,
        request: ModelRequest[Any],
        handler: Callable[..., Any],
        host: Host | None,
        transcript: Transcript,
    ) -> ModelResponse[Any]:
        if host:
            check_provider_tools(request, self.idempotent)
        ask = (
            partial(ask_in_workflow, *session_of(host, transcript), recovery=self._given_recovery)
            if host
            else partial(ask_unrecorded, recovery=self.recovery)
        )
        models = [*map(self._models.get, (*wrapped_models(request.model), *self.fallback_models))]
        added: list[Any] = []
        try:
            while True:
                transcript.check_progress(self.recovery.corrections, self.max_iterations)
                history = History([*request.messages, *added])
                turn = Turn(request, history, handler, self.model_timeout, transcript.needs_loop_warning)
                response = await ask([ModelRung(turn, *each) for each in models])
                response, sent_back = for_the_graph(response, turn)
                transcript = transcript.extended([*response.result, *sent_back])
                added += [*(with_status(each, transcript) for each in response.result), *sent_back]
                if not sent_back:
                    return ModelResponse(added, response.structured_response)
        except TaskExecutionError as error:
            error.effects = transcript.effects
            if host and not error.task_name:  # no step has failed, as when the agent is in a loop
                error.task_name = error.agent_role = agent_name()
                note_stuck(host, transcript, error)
            elif not host:
                await self._recorder.check_left_calls(error, request.messages, iscoroutinefunction(handler))
            raise

    async def _answer(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        call, tool, host = request.tool_call, request.tool, find_host()
        if tool is None:
            return await _answer_unknown(request, handler)
        try:
            check_arguments(tool, call["args"])
        except SchemaError as error:
            return mistake_message(call, "arguments", prompts.invalid_arguments(error))
        thread = self._check_setting([tool], host)
        transcript = self._transcript(request.state, [*request.runtime.tools, tool])
        pending = PendingCall(request, tool, handler, self._options(tool, host), transcript)
        with _hiding_context(request), letting_stops_out(host), self._stopped_in(host).guarding(transcript):
            if host:
                return await answer_in_workflow(pending, session_of(host, transcript)[1])
            if thread and pending.options.needs_intent:
                return await answer_tool_call(pending, partial(self._recorder.perform, thread))
            return await answer_tool_call(pending, perform_unrecorded)

    def _stopped_in(self, host: Host | None) -> StoppedTurns:
        """A workflow's errors hold its journal, so they are kept only while its function runs."""
        return host.shared(self._stopped, StoppedTurns) if host else self._stopped

    def _check_setting(self, tools: Iterable[object], host: Host | None) -> Thread | None:
        """Refuse what can't be honoured where the agent is running, and return its checkpointer's thread."""
        thread = Thread.current()
        if thread and not (host and host.inside):  # a step is recorded whole, whatever it keeps
            thread.check_for_workflow(host)
        if not host:
            options = [self._options(tool, None) for tool in tools if isinstance(tool, BaseTool)]
            if thread and not all(each.idempotent for each in options):
                thread.check_durability()
            with Validator("RecoveryMiddleware") as problems:
                for declared in filter(None, (each.declared for each in options)):
                    check_outside_workflow(declared, problems, has_checkpointer=bool(thread))
        return thread

    def _transcript(self, state: object, tools: Iterable[object]) -> Transcript:
        by_name = {tool.name: tool for tool in tools if isinstance(tool, BaseTool)}

        def has_effect(name: str) -> bool:
            declared = self._declaration(by_name[name]) if name in by_name else self._declared.get(name)
            return not (name in self.idempotent or (declared and declared.idempotent))

        return Transcript(messages_of(state), by_name.values(), has_effect)

    def _declaration(self, tool: BaseTool) -> AnyTool | None:
        return self._declared.get(tool.name) or declaration_in(tool)

    def _options(self, tool: BaseTool, host: Host | None) -> ToolOptions:
        recovery = self._given_recovery or (host.function.execution.recovery if host else self.recovery)
        declared = self._declaration(tool)
        basis, options = self._known_options.get(tool.name, (None, None))
        if options is None or basis != (recovery, declared):
            options = ToolOptions(recovery, self.tool_timeout, idempotent=tool.name in self.idempotent)
            options = options.declared_by(declared) if declared else options
            self._known_options[tool.name] = (recovery, declared), options
        return options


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


def _hiding_context(request: ModelRequest[Any] | ToolCallRequest) -> AbstractContextManager[object]:
    return hiding_for_the_run(getattr(request.runtime, "context", None))


def _run_sync(work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    if host := find_host():
        check_loop_is_free(host)
        return run_in_workflow(work())
    return run_sync(work())


async def _answer_unknown(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
    """LangChain tells the model which tools there are."""
    result = await handler(request) if iscoroutinefunction(handler) else handler(request)
    is_error = isinstance(result, ToolMessage) and result.status == "error"
    return mistake_message(request.tool_call, "unknown_tool", str(result.text)) if is_error else result
