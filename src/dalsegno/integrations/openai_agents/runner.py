"""Start a durable agent's run. Only the SDK's runner sees a run's `RunConfig`, session and nested runs."""

from __future__ import annotations

import copy
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

from agents import (
    Agent,
    Model,
    ModelRetrySettings,
    ModelSettings,
    RunConfig,
    RunResult,
    RunResultStreaming,
    RunState,
    UserError,
)
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from dalsegno.errors import ValidationError
from dalsegno.failures import EnsembleError
from dalsegno.integrations.openai_agents.agent import DurableAgent, durable_copy
from dalsegno.integrations.openai_agents.agent_run import AgentRun, active_run
from dalsegno.integrations.openai_agents.model import DurableModel, DurableProvider
from dalsegno.integrations.openai_agents.refusals import check_run
from dalsegno.validation import Validator
from dalsegno.workflows.external import Session, current_host, find_host, tool_names

A = TypeVar("A", bound=Agent[Any])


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
        with _started(starting_agent, input, options) as agent:
            return await self._inner.run(agent, input, **options)

    def run_sync(self, starting_agent: Any, input: Any, **options: Any) -> RunResult:
        with _started(starting_agent, input, options) as agent:
            return self._inner.run_sync(agent, input, **options)

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> RunResultStreaming:
        with _started(starting_agent, input, options) as agent:
            result = self._inner.run_streamed(agent, input, **options)
        if isinstance(agent, DurableAgent):
            vars(result)["stream_events"] = partial(_events, result.stream_events)
        return result


@contextmanager
def _started(agent: Any, input: object, options: dict[str, Any]) -> Iterator[Any]:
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
        yield agent
        return
    host = current_host("A durable agent")
    config = options.get("run_config") or RunConfig()
    config = RunConfig(**config) if isinstance(config, dict) else config
    if caller and isinstance(config.model_provider, DurableProvider):  # an agent tool inherits it
        config = caller.config
    check_run(first, config, options, is_inside_step=bool(host.inside))
    has_guardrails = config.input_guardrails or config.output_guardrails or first.input_guardrails
    run = AgentRun(
        Session(host, caller.session if caller else None),
        first,
        config,
        is_guarded=bool(has_guardrails or (caller and (caller.is_guarded or caller.agent.output_guardrails))),
        restored=caller.restored if caller else {},
    )
    options["run_config"] = _durable_config(config)
    token = active_run.set(run)
    try:
        with _own_errors():
            yield first.family.view(agent)
    finally:
        active_run.reset(token)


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


async def _events(stream_events: Callable[..., Any], *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    with _own_errors():
        async with aclosing(stream_events(*args, **kwargs)) as events:
            async for event in events:
                yield event
