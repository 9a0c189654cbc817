"""A pipeline with every name resolved: what the engine runs. `planning` makes one."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dalsegno.errors import PromptTemplateError
from dalsegno.files import File
from dalsegno.files.references import current_files, reference_to
from dalsegno.journal.codec import dumps
from dalsegno.journal.events import TaskStarted
from dalsegno.models import Model
from dalsegno.spec.agent import Agent
from dalsegno.spec.definition import Definition, definition_of_plan
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.task import Task
from dalsegno.spec.templates import variables
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError, TypeCodec
from dalsegno.validation import Validator

UNNAMED = "pipeline"  # the name of an ensemble that was given none


@dataclass(frozen=True, eq=False)
class ResolvedAgent:
    """An agent, with what its model may call, by the names that the model uses."""

    agent: Agent
    tools: dict[str, AnyTool] = field(default_factory=dict)
    delegates: dict[str, ResolvedAgent] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PlannedTask:
    name: str
    task: Task
    after: tuple[str, ...] = ()
    resolved_agent: ResolvedAgent | None = None
    handler: AnyTool | None = None
    fallback: AnyTool | None = None
    output: TypeCodec | None = None
    review_before: Review | None = None
    review_after: Review | None = None
    arguments: Arguments | None = None  # a workflow gives its handler these, in place of the run's inputs
    prefix: str = ""  # of its name, in an ensemble that a workflow runs

    # Of a step of another framework's agent:
    external_role: str | None = None
    is_held: bool = False  # the framework has yet to check the text
    goes_on_if_rejected: bool = False  # the model is told

    @property
    def local_name(self) -> str:
        return self.name.removeprefix(self.prefix)

    @property
    def role(self) -> str | None:
        return self.resolved_agent.agent.role if self.resolved_agent else self.external_role

    @property
    def files(self) -> tuple[str | dict[str, Any], ...]:
        """The task's `files` as JSON data."""
        return tuple(each if isinstance(each, str) else reference_to(each) for each in self.task.files)

    def start(self) -> TaskStarted:
        return TaskStarted(
            task=self.name,
            description=self.task.description,
            expected_output=self.task.expected_output,
            after=self.after,
            agent_role=self.role,
            files=self.files if self.task.files else (),
        )

    def handler_arguments(self, inputs: Mapping[str, Any]) -> Arguments:
        """Fill the handler's parameters, except the `Context`, from the inputs. Raises `SchemaError`."""
        assert self.handler
        if self.arguments:
            return self.arguments
        signature = self.handler.signature
        return signature.bind(dumps({name: inputs[name] for name in signature.names if name in inputs}))

    def input_problems(self, inputs: Mapping[str, Any]) -> Iterator[str]:
        """Yield the reasons why the task can't take these inputs."""
        for name in (each for each in self.task.files if isinstance(each, str)):
            given = current_files().with_files(inputs.get(name))
            if not all(isinstance(each, File) for each in (given if isinstance(given, list) else [given])):
                fault = "is not a File or a list of them" if name in inputs else "is missing"
                yield (
                    f"Task {self.name!r} takes its files from the input {name!r}, which {fault}. "
                    "Give a path as File(path)."
                )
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
        except SchemaError as error:
            yield f"The inputs don't fit the handler of task {self.name!r}: {error}. Correct them."


@dataclass(frozen=True)
class Plan:
    name: str
    tasks: dict[str, PlannedTask]
    resolved_agents: list[ResolvedAgent]
    is_parallel: bool
    max_concurrency: int | None = None
    keep_going: bool = False

    def nested(self, prefix: str) -> Plan:
        """Return the plan with `prefix` before each task's name, to be run inside another run."""
        renamed = (
            replace(each, name=prefix + name, after=tuple(prefix + n for n in each.after), prefix=prefix)
            for name, each in self.tasks.items()
        )
        return replace(self, tasks={planned.name: planned for planned in renamed})

    @property
    def models(self) -> list[Model]:
        models = (model for each in self.resolved_agents for model in each.agent.models)
        return list({id(model): model for model in models}.values())

    @cached_property
    def definition(self) -> Definition:
        return definition_of_plan(self)

    @property
    def inputs(self) -> list[str]:
        files = (each for planned in self.tasks.values() for each in planned.task.files)
        names = [*(name for _, name in self._wanted()), *(each for each in files if isinstance(each, str))]
        return list(dict.fromkeys(names))

    def downstream(self, name: str) -> set[str]:
        """Return a task and all that may have used its output. In a sequence that is every later task."""
        names = list(self.tasks)
        if not self.is_parallel:
            return set(names[names.index(name) :])
        found = {name}
        while more := {s.name for s in self.tasks.values() if found.intersection(s.after)} - found:
            found |= more
        return found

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
        with Validator() as problems:
            for planned in self.tasks.values():
                problems.add(*planned.input_problems(inputs))

    def _wanted(self, kept: Collection[str] = ()) -> list[tuple[str, str]]:
        wanted = []
        for planned in self.tasks.values():
            prompt = f"{planned.task.description} {planned.task.expected_output or ''}"
            names = [] if planned.name in kept else variables(prompt)
            names += planned.handler.signature.required if planned.handler else []
            wanted += [(f"task {planned.name!r}", name) for name in names]
            asked = _inputs_in(planned.review_before, planned.handler)
            asked += _inputs_in(planned.review_after, None)
            wanted += [(f"the review of task {planned.name!r}", name) for name in asked]
        for tool in (tool for each in self.resolved_agents for tool in each.tools.values()):
            wanted += [(f"the review of {tool.name!r}", name) for name in _inputs_in(tool.review, tool)]
        for agent in (each.agent for each in self.resolved_agents):
            names = variables(f"{agent.goal or ''} {agent.background or ''}")
            wanted += [(f"agent {agent.role!r}", name) for name in names]
        return wanted


def _inputs_in(review: Review | None, tool: AnyTool | None) -> list[str]:
    """Return the names in a review's prompt, except those that the call's arguments fill."""
    names = variables(review.prompt) if review and review.prompt else []
    return [name for name in names if not (tool and name in tool.signature.names)]
