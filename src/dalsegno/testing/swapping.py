"""A copy of an ensemble with other models and functions in it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from dalsegno.ensemble import Ensemble
from dalsegno.errors import ValidationError
from dalsegno.models import Model
from dalsegno.spec.agent import Agent
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.plan import PlannedTask
from dalsegno.spec.task import Task
from dalsegno.spec.tools import AnyTool, Tool, as_tool
from dalsegno.validation import Validator

Function = Callable[..., Any]
Models = Model | str | Sequence[Model | str]


def swap(
    ensemble: Ensemble,
    *,
    model: Model | str | None = None,
    models: Mapping[str, Models] | None = None,
    tools: Mapping[str, Function] | None = None,
) -> Ensemble:
    """A copy of `ensemble` with these replacements, its delegates and fallbacks included.

    Args:
        model: Takes the place of every model and fallback model that `models` does not name.
        models: By an agent's role, else by a model's name. A list for a role is its model and fallbacks.
        tools: By the name of a tool, handler, fallback, undo or verify function, or by a handler's task.
            A plain function keeps the original's options, parameters and types. A `tool(...)` brings its own.

    Raises:
        ValidationError: A name matches nothing, or a function can't take the original's arguments.
    """
    with Validator("swap") as problems:
        problems.instance("models", models, Mapping, "a dict by role or model name, or use model=")
        problems.instance("tools", tools, Mapping, "a dict by name")
    with Validator("swap") as problems:
        for name, function in (tools or {}).items():
            problems.function(f"tools[{name!r}]", function)
    swapper = _Swapper(model, models or {}, tools or {})
    tasks = [swapper.task(planned) for planned in ensemble.plan.tasks.values()]
    agents = [swapper.agent(agent) for agent in ensemble.agents]
    with Validator("swap") as problems:
        problems.add(*swapper.models.unmatched("role or model"), *swapper.tools.unmatched("tool or handler"))
    # The store is passed on as an object so that the two share it, also where it is ":memory:".
    store = ensemble.runs.store if ensemble.store == ":memory:" else ensemble.store
    return replace(ensemble, tasks=tasks, agents=agents, store=store)


class _Replacements:
    """Replacements by name, and all the names that were looked for."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self._known: dict[str, None] = {}

    def get(self, *names: str) -> Any:
        self._known.update(dict.fromkeys(names))
        return next((self._given[name] for name in names if name in self._given), None)

    def unmatched(self, what: str) -> list[str]:
        problems = []
        for name in (name for name in self._given if name not in self._known):
            close = get_close_matches(str(name), self._known, n=1)
            choices = f"Use one of: {', '.join(self._known)}." if self._known else "The pipeline has none."
            hint = f"Did you mean {close[0]!r}?" if close else choices
            problems.append(f"no {what} is named {name!r}. {hint}")
        return problems


class _Swapper:
    def __init__(
        self, model: Model | str | None, models: Mapping[str, Models], tools: Mapping[str, Function]
    ) -> None:
        self.models, self.tools = _Replacements(models), _Replacements(tools)
        self._default = model
        self._agents: dict[Agent, Agent] = {}

    def task(self, planned: PlannedTask) -> Task:
        task = planned.task
        return replace(
            task,
            context=None
            if task.context is None
            else list(planned.after),  # the old tasks are not in the copy
            agent=self.agent(task.agent) if isinstance(task.agent, Agent) else task.agent,
            handler=task.handler and self._function(task.handler, planned.name),
            fallback=task.fallback and self._function(task.fallback),
        )

    def agent(self, agent: Agent) -> Agent:
        if agent not in self._agents:
            model, *fallbacks = self._chain(agent)
            self._agents[agent] = replace(
                agent,
                model=model,
                fallback_models=fallbacks,
                tools=[self._function(each) for each in agent.tools],
                delegates=[self.agent(each) if isinstance(each, Agent) else each for each in agent.delegates],
            )
        return self._agents[agent]

    def _chain(self, agent: Agent) -> Sequence[Any]:
        chain = [self.models.get(agent.role, each.name) or self._default or each for each in agent.models]
        given = self.models.get(agent.role)
        return (given or [None]) if isinstance(given, list | tuple) else chain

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
        stand_in = original.function if fake is None else _disguised(fake, original)
        if isinstance(function, Tool):
            return replace(function, function=stand_in, **swapped)
        return stand_in


def _disguised(fake: Function, original: AnyTool) -> Function:
    """`fake` under the original's name, parameters and types, so that a lambda or a mock will do."""
    if isinstance(original.function, ForeignFunction):
        return _ForeignStandIn(original.function, _adapted(fake, original.name, original.signature.names))
    signature = inspect.signature(original.function)
    call_fake = _adapted(fake, original.name, list(signature.parameters))

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return call_fake(bound.arguments)

    stand_in.__name__, stand_in.__doc__ = original.name, original.description
    stand_in.__annotations__ = original.signature.hints
    vars(stand_in)["__signature__"] = signature
    return stand_in


class _ForeignStandIn(ForeignFunction):
    """In place of a LangChain or MCP tool, with its schema."""

    def __init__(self, original: ForeignFunction, call_fake: Callable[[Mapping[str, Any]], Any]) -> None:
        self.name, self.description, self.parameters = (
            original.name,
            original.description,
            original.parameters,
        )
        self.reported_errors = original.reported_errors
        self._original, self._call_fake = original, call_fake

    def check(self, arguments: dict[str, Any]) -> None:
        self._original.check(arguments)

    def applied(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        properties = self.parameters.get("properties", {}).items()
        defaults = {name: p.get("default") if isinstance(p, dict) else None for name, p in properties}
        return partial(self._call_fake, defaults | arguments)


def _adapted(fake: Function, name: str, offered: list[str]) -> Callable[[Mapping[str, Any]], Any]:
    """Give `fake` the arguments that it names, or else the first ones in order."""
    try:
        parameters = [*inspect.signature(fake).parameters.values()]
    except ValueError:  # a builtin, such as `str`
        parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if [p.kind for p in parameters] == [inspect.Parameter.VAR_POSITIONAL]:
        return lambda arguments: fake(*arguments.values())
    if set(required) <= set(offered) and all(p.kind is not p.POSITIONAL_ONLY for p in named):
        wanted = [each for each in offered if takes_any or any(p.name == each for p in named)]
        return lambda arguments: fake(**{each: arguments[each] for each in wanted})
    if len(required) <= len(offered):
        return lambda arguments: fake(*list(arguments.values())[: len(required)])
    raise ValidationError(
        f"swap: the replacement for {name!r} needs ({', '.join(required)}), and the original has only "
        f"({', '.join(offered)}). Take fewer, or give a tool(...), which brings its own parameters."
    )
