"""A copy of a pipeline with other models and functions in it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, TypeVar, cast

from dalsegno.chat import Chat
from dalsegno.ensemble import Ensemble
from dalsegno.models import Model
from dalsegno.pipeline import Pipeline
from dalsegno.spec.agent import Agent
from dalsegno.spec.plan import PlannedTask
from dalsegno.spec.signatures import underlying_function
from dalsegno.spec.task import Task
from dalsegno.spec.tools import Tool, as_tool
from dalsegno.testing.external_swaps import RefusedModel, names_in_agent, with_fake
from dalsegno.testing.fake_functions import with_signature_of
from dalsegno.testing.references import references_of
from dalsegno.testing.server import is_served
from dalsegno.validation import Validator
from dalsegno.workflows.external import ExternalTool, ModelCall
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.workflow import Workflow

P = TypeVar("P", bound=Pipeline | Chat)


def swap(
    pipeline: P,
    *,
    model: Model | str | None = None,
    models: Mapping[Any, Model | str | Sequence[Model | str]] | None = None,
    tools: Mapping[Any, Callable[..., Any]] | None = None,
) -> P:
    """Copy an ensemble, a workflow or a chat with these replacements, also in delegates and children.

    A copy can be swapped again, and a workflow's copy can resume the original's runs. A fake function gets
    the arguments that it names, or else the first ones in order.

    A workflow's steps are known only as it takes them, so each name is looked for in its code. The name of an
    agent, a `@tool` or a child that it refers to is accepted, and so is a key that is the object itself. Any
    other name in its code, such as a plain function's, must be used by a step before the run completes.

    Args:
        model: Replaces every model and fallback model that `models` does not name.
        models: By an agent or its role, else by a model's name. A list is the agent's model and fallbacks.
        tools: By a tool, handler, fallback, undo or verify function or its name, or by a handler's task.
            A plain function keeps the original's options, parameters and types. A `tool(...)` brings its own.

    Raises:
        ValidationError: A name matches nothing, or a function can't take the original's arguments. If only
            a run of the workflow can show that a name matches nothing, that run raises it.
    """
    if isinstance(pipeline, Chat):
        chat = shallow_copy(pipeline)
        chat.pipeline = swap(pipeline.pipeline, model=model, models=models, tools=tools)
        return cast(P, chat)
    with Validator("swap") as problems:
        problems.instance("the pipeline", pipeline, Pipeline, "an Ensemble or a workflow", optional=False)
        problems.instance("models", models, Mapping, "a dict by role or model name, or use model=")
        problems.instance("tools", tools, Mapping, "a dict by name")
    with Validator("swap") as problems:
        for key in models or {}:
            problems.expect(isinstance(key, str | Agent), "a key of models", key, "a name or an Agent")
        for key, function in (tools or {}).items():
            problems.function(f"tools[{key!r}]", function)
    swapper = _Swapper(model, models or {}, tools or {})
    # The store is passed on as an object so that the two share it, also where it is ":memory:".
    store = pipeline.runs.store if pipeline.store == ":memory:" else pipeline.store
    copy = replace(swapper.substitute(pipeline), store=store)
    if isinstance(pipeline, Workflow):
        return cast(P, _with_names_checked(copy, pipeline, swapper))
    with Validator("swap") as problems:
        for each in (swapper.models, swapper.tools):
            problems.add(*(each.unknown(name, each.known) for name in each.unmatched()))
    return cast(P, copy)


class _Replacements:
    """Replacements by name. `known` has the names of all that the pipeline is known to use."""

    def __init__(self, what: str, given: Mapping[Any, Any]) -> None:
        self.what = what
        self.known: dict[str, None] = {}
        self._given = {key_name(key): value for key, value in given.items()}
        self._given_as_objects = {key_name(key) for key in given if not isinstance(key, str)}

    def get(self, *names: str) -> Any:
        self.known.update(dict.fromkeys(names))
        return next((self._given[name] for name in names if name in self._given), None)

    def unmatched(self, *, trust_objects: bool = False) -> list[str]:
        """A key that is the agent or the function itself can't be misspelt."""
        trusted = self._given_as_objects if trust_objects else ()
        return [name for name in self._given if name not in self.known and name not in trusted]

    def unknown(self, name: str, candidates: Collection[str]) -> str:
        close = get_close_matches(name, candidates, n=1)
        choices = f"Use one of: {', '.join(self.known)}." if self.known else "The pipeline names none."
        return f"no {self.what} is named {name!r}. {f'Did you mean {close[0]!r}?' if close else choices}"


def key_name(key: Any) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, Agent):
        return key.role
    return next(names_in_agent(key), None) or as_tool(key).name


class _Swapper:
    def __init__(
        self, model: Model | str | None, models: Mapping[Any, Any], tools: Mapping[Any, Any]
    ) -> None:
        self.models = _Replacements("role or model", models)
        self.tools = _Replacements("tool or handler", tools)
        self._default = model
        self._copies: dict[Agent | Pipeline, Any] = {}

    def substitute(self, part: Any) -> Any:
        """The copy of any part of a pipeline. This is a workflow's `substitute` hook."""
        match part:
            case StepRequest():  # its parts have been here already
                return part
            case ModelCall():
                return self._model_call(part)
            case ExternalTool():
                return with_fake(part, self.tools.get(part.name), self._function)
            case Task():
                return self._task(part)
            case Agent() | Pipeline():
                if part not in self._copies:
                    self._copies[part] = (
                        self._agent(part) if isinstance(part, Agent) else self._pipeline(part)
                    )
                return self._copies[part]
        return self._function(part)

    def _pipeline(self, pipeline: Pipeline) -> Pipeline:
        if isinstance(pipeline, Workflow):
            return replace(pipeline, substitute=lambda part: self.substitute(pipeline.substitute(part)))
        assert isinstance(pipeline, Ensemble)
        tasks = [self._planned_task(planned) for planned in pipeline.plan.tasks.values()]
        return replace(pipeline, tasks=tasks, agents=[*map(self.substitute, pipeline.agents)])

    def _planned_task(self, planned: PlannedTask) -> Task:
        """Its context goes by name, since the original's tasks are not in the copy."""
        context = None if planned.task.context is None else list(planned.after)
        return replace(self._task(planned.task, planned.name), context=context)

    def _task(self, task: Task, *names: str) -> Task:
        return replace(
            task,
            agent=self._agent_or_role(task.agent),
            handler=task.handler and self._function(task.handler, *names),
            fallback=task.fallback and self._function(task.fallback),
        )

    def _agent_or_role(self, agent: Agent | str | None) -> Any:
        return self.substitute(agent) if isinstance(agent, Agent) else agent

    def _agent(self, agent: Agent) -> Agent:
        model, *fallbacks = self._models_of(agent)
        return replace(
            agent,
            model=model,
            fallback_models=fallbacks,
            tools=[*map(self._function, agent.tools)],
            delegates=[*map(self._agent_or_role, agent.delegates)],
        )

    def _models_of(self, agent: Agent) -> Sequence[Any]:
        chain = [self.models.get(agent.role, each.name) or self._default or each for each in agent.models]
        given = self.models.get(agent.role)
        return (given or [None]) if isinstance(given, list | tuple) else chain

    def _model_call(self, call: ModelCall) -> ModelCall:
        """A model that talks to a `ScriptedServer` is no real one, so `model=` leaves it as it is."""
        self.tools.known.update(dict.fromkeys(call.step_tools))

        def is_wanted(model: Model) -> bool:
            return bool(self.models.get(call.agent, model.name) or (self._default and not is_served(model)))

        models = [RefusedModel(each, call.agent) if is_wanted(each) else each for each in call.models]
        return replace(call, models=models)

    def _function(self, function: Any, *other_names: str) -> Any:
        """A plain function stays one, since its options depend on where it is used."""
        original = as_tool(function)
        fake = self.tools.get(*other_names, original.name)
        parts = {name: part for name in ("fallback", "undo", "verify") if (part := getattr(original, name))}
        swapped = {name: self._function(part) for name, part in parts.items()}
        if isinstance(fake, Tool):
            return replace(fake, name=original.name, description=fake.description or original.description)
        if fake is None and all(swapped[name] is part for name, part in parts.items()):
            return function
        replacement = original.function if fake is None else with_signature_of(fake, original)
        if isinstance(function, Tool):
            return replace(function, function=replacement, **swapped)
        return replacement


# A workflow's names


def _with_names_checked(copy: Workflow, original: Workflow, swapper: _Swapper) -> Workflow:
    """Refuse a name that is nowhere in the code. Leave one that may be a step's for the run to confirm."""
    others, words = _Swapper(None, {}, {}), set[str]()
    _survey(original, swapper, others, words, set())
    words.update(others.models.known, others.tools.known)
    both = (swapper.models, swapper.tools)
    with Validator("swap") as problems:
        for each in both:
            for name in (name for name in each.unmatched(trust_objects=True) if name not in words):
                problems.add(
                    f"{each.unknown(name, [*each.known, *words])} If the workflow gets it only while it "
                    "runs, use the agent or the function itself as the key."
                )

    def check_all_matched() -> None:
        with Validator("swap") as problems:
            for each in both:
                for name in each.unmatched(trust_objects=True):
                    problems.add(
                        f"no step used a {each.what} named {name!r}, so nothing was replaced. A function is "
                        "replaced only where it is a step. If this run is not meant to reach it, use the "
                        "agent or the function itself as the key."
                    )

    if any(each.unmatched(trust_objects=True) for each in both):
        return replace(copy, function=_followed_by(check_all_matched, copy))
    return copy


def _survey(workflow: Workflow, sure: _Swapper, unsure: _Swapper, words: set[str], seen: set[object]) -> None:
    """Pass each part that the workflow or a child refers to through a swapper, which notes its names."""
    seen.add((workflow.function, sure))
    references = references_of(workflow)
    words |= references.words
    for swapper, parts in ((sure, references.direct), (unsure, references.indirect)):
        for part in map(workflow.substitute, parts):
            if not isinstance(part, Workflow):
                swapper.substitute(part)
            elif (part.function, swapper) not in seen:
                _survey(part, swapper, unsure, words, seen)


def _followed_by(check: Callable[[], None], workflow: Workflow) -> Callable[..., Any]:
    """The workflow's function, with a call of `check` before it returns."""
    function, definition = workflow.function, underlying_function(workflow.function)

    async def checked_async(*args: Any, **kwargs: Any) -> Any:
        result = await function(*args, **kwargs)
        check()
        return result

    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        check()
        return result

    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(definition)
    wrapper: Callable[..., Any] = checked_async if is_async else checked
    vars(wrapper).update(__wrapped__=definition, __signature__=inspect.signature(function))
    return wrapper
