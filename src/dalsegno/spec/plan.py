"""A pipeline with every name resolved: what the engine runs. `planning` makes one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dalsegno.errors import PromptTemplateError
from dalsegno.journal.codec import dumps
from dalsegno.journal.facts import TaskStarted
from dalsegno.models import Model
from dalsegno.problems import Problems
from dalsegno.spec.agent import Agent
from dalsegno.spec.data import json_data
from dalsegno.spec.definition import Definition, definition_of_plan
from dalsegno.spec.review import Review
from dalsegno.spec.shapes import Misfit, Shape
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.task import Task
from dalsegno.spec.templates import variables
from dalsegno.spec.tools import AnyTool

UNNAMED = "pipeline"  # the name of an ensemble that was given none


@dataclass(frozen=True, eq=False)
class Player:
    """An agent, with what its model may call, by the names that the model uses."""

    agent: Agent
    tools: dict[str, AnyTool] = field(default_factory=dict)
    delegates: dict[str, Player] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Step:
    name: str
    task: Task
    after: tuple[str, ...]
    player: Player | None
    handler: AnyTool | None
    fallback: AnyTool | None
    output: Shape | None
    review_before: Review | None
    review_after: Review | None

    @property
    def role(self) -> str | None:
        return self.player.agent.role if self.player else None

    def start(self) -> TaskStarted:
        return TaskStarted(
            task=self.name,
            description=self.task.description,
            expected_output=self.task.expected_output,
            after=self.after,
            agent_role=self.role,
        )

    def handler_arguments(self, inputs: Mapping[str, Any]) -> Arguments:
        """A handler's parameters, other than the `Context`, are inputs by name. Raises `Misfit`."""
        assert self.handler
        signature = self.handler.signature
        return signature.bind(dumps({name: inputs[name] for name in signature.names if name in inputs}))

    def misfits(self, inputs: Mapping[str, Any]) -> Iterator[str]:
        """Why the handler, if there is one, can't take these inputs."""
        if not self.handler:
            return
        for name in self.handler.signature.presumed_contexts.intersection(inputs):
            yield (
                f"The handler of task {self.name!r} would get the Context as {name!r}, which is also an "
                f"input. Annotate the parameter, as in `{name}: str` or `{name}: Context`."
            )
        try:
            if self.handler.signature.names:
                self.handler_arguments(inputs)
        except Misfit as misfit:
            yield f"The inputs don't fit the handler of task {self.name!r}: {misfit}. Correct them."


@dataclass(frozen=True)
class Plan:
    name: str
    steps: dict[str, Step]
    players: list[Player]
    is_parallel: bool

    @property
    def models(self) -> list[Model]:
        return list({id(model): model for player in self.players for model in player.agent.models}.values())

    @cached_property
    def definition(self) -> Definition:
        return definition_of_plan(self)

    @property
    def inputs(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self._wanted()))

    def downstream(self, name: str) -> set[str]:
        """A task and all that may have used its output. In a sequence that is every later task."""
        names = list(self.steps)
        if not self.is_parallel:
            return set(names[names.index(name) :])
        found = {name}
        while more := {s.name for s in self.steps.values() if found.intersection(s.after)} - found:
            found |= more
        return found

    def accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A new run's inputs as they are stored, once they are known to be JSON data and enough."""
        with Problems() as problems:
            problems.instance("inputs", inputs, Mapping, "a dict of names and values", optional=False)
        data: dict[str, Any] = json_data(dict(inputs), "inputs")
        self.check_inputs(data)
        return data

    def check_inputs(self, inputs: Mapping[str, Any], kept: Collection[str] = ()) -> None:
        """Report every name that any task lacks, before the first call is paid for.

        Args:
            kept: The tasks that go on with a recorded prompt, and not with the plan's.
        """
        missing: dict[str, list[str]] = {}
        for user, name in self._wanted(kept):
            if name not in inputs and user not in missing.setdefault(name, []):
                missing[name].append(user)
        if missing:
            lacks = [
                f"The input {name!r} is missing; it is used by {' and '.join(users)}. "
                f"Give it, or write {{{{{name}}}}} for literal braces."
                for name, users in missing.items()
            ]
            raise PromptTemplateError(*lacks, missing_variables=list(missing))
        with Problems() as problems:
            for step in self.steps.values():
                problems.add(*step.misfits(inputs))

    def _wanted(self, kept: Collection[str] = ()) -> list[tuple[str, str]]:
        wanted = []
        for step in self.steps.values():
            prompt = f"{step.task.description} {step.task.expected_output or ''}"
            names = [] if step.name in kept else variables(prompt)
            names += step.handler.signature.required if step.handler else []
            wanted += [(f"task {step.name!r}", name) for name in names]
            asked = _inputs_in(step.review_before, step.handler) + _inputs_in(step.review_after, None)
            wanted += [(f"the review of task {step.name!r}", name) for name in asked]
        for tool in (tool for player in self.players for tool in player.tools.values()):
            wanted += [(f"the review of {tool.name!r}", name) for name in _inputs_in(tool.review, tool)]
        for agent in (player.agent for player in self.players):
            names = variables(f"{agent.goal or ''} {agent.background or ''}")
            wanted += [(f"agent {agent.role!r}", name) for name in names]
        return wanted


def _inputs_in(review: Review | None, tool: AnyTool | None) -> list[str]:
    """The names in a review's prompt, less those that the call's arguments fill."""
    names = variables(review.prompt) if review and review.prompt else []
    return [name for name in names if not (tool and name in tool.signature.names)]
