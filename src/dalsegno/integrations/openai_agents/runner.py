"""Start a durable agent's run. Only the SDK's runner sees a run's `RunConfig`, session and nested runs."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from agents import (
    Agent,
    Model,
    ModelResponse,
    ModelRetrySettings,
    ModelSettings,
    RunConfig,
    RunErrorHandlerInput,
    RunResult,
    RunResultStreaming,
    RunState,
    UserError,
)
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from dalsegno.context_vars import Setting
from dalsegno.errors import ValidationError
from dalsegno.failures import EnsembleError
from dalsegno.failures.secrets import hiding_for_the_run
from dalsegno.integrations.openai_agents.agent import DurableAgent, durable_copy
from dalsegno.integrations.openai_agents.agent_run import AgentRun, active_run
from dalsegno.integrations.openai_agents.model import DurableModel, DurableProvider
from dalsegno.integrations.openai_agents.refusals import check_run
from dalsegno.integrations.openai_agents.streams import Reader
from dalsegno.integrations.openai_agents.tools import resolved
from dalsegno.validation import Validator
from dalsegno.workflows.external import Host, Session, current_host, find_host, tool_names
from dalsegno.workflows.task_waits import error_of

A = TypeVar("A", bound=Agent[Any])
R = TypeVar("R", RunResult, RunResultStreaming)


def durable(agent: A, *, idempotent: Iterable[object] = (), refusals: Iterable[str] = ()) -> A:
    """Return a copy of the agent whose model and tool calls are steps of the workflow that runs it.

    So are those of the agents that it hands off to, has as tools, or runs in its guardrails.

    Args:
        idempotent: The tools, or their names, that are harmless to repeat. Any other has a side effect,
            unless it is a `@tool` that says otherwise.
        refusals: The names of the MCP tools that report an error only if they have done nothing.
    """
    with Validator("durable") as problems:
        problems.instance("agent", agent, Agent, "an Agent of the OpenAI Agents SDK", optional=False)
        names = tool_names(idempotent, problems), tool_names(refusals, problems, "refusals")
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))
    return cast(A, durable_copy(agent, *names))


class _Runner(AgentRunner):
    """Passes every run on to the runner that was there before, and changes only the durable ones."""

    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> RunResult:
        with _started(starting_agent, input, options) as (agent, run):
            return _kept(run, await self._inner.run(agent, input, **options))

    def run_sync(self, starting_agent: Any, input: Any, **options: Any) -> RunResult:
        with _started(starting_agent, input, options) as (agent, run):
            return _kept(run, self._inner.run_sync(agent, input, **options))

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> RunResultStreaming:
        with _started(starting_agent, input, options) as (agent, run):
            result = self._inner.run_streamed(agent, input, **options)
        if run and result.run_loop_task:
            result.run_loop_task.add_done_callback(partial(_note_streams_end, run, result))
            run.reader = Reader(result, run.session)
            vars(result).update(
                cancel=run.reader.cancel, stream_events=partial(_events, run.reader, result.stream_events)
            )
        return result


@contextmanager
def _started(agent: Any, input: object, options: dict[str, Any]) -> Iterator[tuple[Any, AgentRun | None]]:
    """Yield the agent to run. If it is durable, put the run's models on the journal in `options`."""
    caller = active_run.get()
    if caller and caller.session.host != find_host():  # the code is inside one of that run's steps
        caller = None
    if caller:
        agent = caller.agent.family.view(agent)
    first = input._current_agent if isinstance(input, RunState) else agent
    if not isinstance(first, DurableAgent):
        if isinstance(agent, DurableAgent):
            raise ValidationError(
                "This RunState belongs to an agent that is not durable, so its calls would not be recorded. "
                "Take it from a run of durable(agent), or load it with that agent."
            )
        yield agent, None
        return
    host = current_host("A durable agent")
    config = options.get("run_config") or RunConfig()
    config = RunConfig(**config) if isinstance(config, dict) else config
    if caller and isinstance(config.model_provider, DurableProvider):  # an agent tool inherits it
        config = caller.config
    check_run(first, config, options, host)
    run = _continued(host, input, caller) if isinstance(input, RunState) else AgentRun(host, caller)
    run.go_on(first, config, caller)
    options["run_config"] = _durable_config(config)
    if handlers := options.get("error_handlers"):
        options["error_handlers"] = {
            kind: each and partial(_handle, run, each) for kind, each in handlers.items()
        }
    with Setting(active_run, run), hiding_for_the_run(options.get("context")), _own_errors():
        try:
            yield first.family.view(agent), run
        except BaseException:
            run.session.note_error()
            raise


def _pause(host: Host, responses: list[ModelResponse]) -> tuple[object, ...]:
    """The key of the runs that await approval after these replies. A stored `RunState` has only its calls."""
    items = (item for response in responses for item in response.output)
    calls = [(item.call_id, item.name, item.arguments) for item in items if item.type == "function_call"]
    return AgentRun, host.inside, *calls


def _continued(host: Host, state: RunState[Any], caller: AgentRun | None) -> AgentRun:
    """A state that has been run before starts a run of its own, which may be a retry."""
    pause = _pause(host, state._model_responses)
    paused: list[AgentRun] = host.shared(pause, list)
    run = paused.pop() if paused else AgentRun(host, caller)
    run.session.open_like(host.shared((Session, pause), lambda: run.session))
    return run


def _kept(run: AgentRun | None, result: R) -> R:
    """Keep a run that may go on from its `RunState`, so that the rules on repeats span both parts."""
    if run and result.interruptions:
        run.is_paused = True
        host = run.session.host
        host.shared(_pause(host, result.raw_responses), list[AgentRun]).append(run)
    return result


def _note_streams_end(run: AgentRun, result: RunResultStreaming, task: asyncio.Task[Any]) -> None:
    _kept(run, result)
    if task.cancelled() or error_of(task):
        run.session.note_error()


async def _handle(run: AgentRun, handler: Callable[..., Any], given: RunErrorHandlerInput[Any]) -> Any:
    if (answer := await resolved(handler(given))) is not None:
        run.session.note_undone(
            f"An error handler answered for the agent, after {type(given.error).__name__}."
        )
    return answer


def _durable_config(given: RunConfig) -> RunConfig:
    """The ladder does the retrying, and times each attempt."""
    config = copy.copy(given)
    config.model_provider = DurableProvider(given.model_provider)
    if isinstance(given.model, Model):
        config.model = DurableModel(given.model)
    no_retries = ModelRetrySettings(max_retries=0)
    config.model_settings = replace(given.model_settings or ModelSettings(), retry=no_retries, timeout=None)
    config.tool_not_found_behavior = "return_error_to_model"  # or each replay would fail on that reply
    return config


@contextmanager
def _own_errors() -> Iterator[None]:
    """The SDK wraps whatever comes out of a tool in a `UserError`."""
    try:
        yield
    except UserError as error:
        if isinstance(own := error.__cause__, EnsembleError):
            raise own from own.__cause__
        raise


async def _events(
    reader: Reader, stream_events: Callable[..., Any], *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    reader.go_on()
    with _own_errors():
        async with aclosing(stream_events(*args, **kwargs)) as events:
            async for event in events:
                yield event
                reader.go_on()
    reader.end()
