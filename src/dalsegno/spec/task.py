"""One piece of a pipeline's work."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from dalsegno.files import File
from dalsegno.outputs import TaskOutput
from dalsegno.runtime.clock import Duration
from dalsegno.spec.agent import Agent
from dalsegno.spec.context import Context
from dalsegno.spec.review import Review
from dalsegno.validation import Validator


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """Says which delegates a task's agent must call, and how often it may call each. Both go by role."""

    required: Sequence[str] = ()
    max_calls: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        with Validator("Constraints") as problems:
            for role in problems.items("required", self.required):
                problems.text("a required role", role)
            if problems.expect(isinstance(self.max_calls, Mapping), "max_calls", self.max_calls, "a dict"):
                for role, cap in self.max_calls.items():
                    problems.count(
                        f"max_calls[{role!r}]", cap, least=0 if problems else int(role in self.required)
                    )


@dataclass(frozen=True, eq=False)
class Task:
    """Work for an `agent`, or for a `handler` function with no model.

    Attributes:
        description: The prompt, with `{name}` for an input.
        name: By default `task_1`, `task_2` and so on. A resume finds its tasks by name.
        files: Images and PDFs for the agent: each a `File`, or the name of an input that holds some.
        context: The tasks whose output it needs. In a sequence the default is the previous task.
        only_if: Skips the task when it returns something false.
        output_type: Anything that pydantic validates. The value is the output's `parsed`.
        input_guardrails, output_guardrails: Return `None` to pass, or a message to block.
        fallback: Supplies a degraded result when the task fails for good. It may take the `Context` and the
            `Failure`. A plain function must have no side effect; make it a `tool` if it has one.
        optional: The run goes on, degraded, when the task fails for good.
        timeout: For the whole task, not counting waits for a person.
    """

    description: str
    _: KW_ONLY
    name: str | None = None
    expected_output: str | None = None
    agent: Agent | str | None = None
    handler: Callable[..., Any] | None = None
    files: Sequence[str | File] = ()
    context: Sequence[Task | str] | None = None
    only_if: Callable[[Context], object] | None = None
    output_type: Any = None
    input_guardrails: Sequence[Callable[[Context], object]] = ()
    output_guardrails: Sequence[Callable[[TaskOutput], object]] = ()
    review: Review | None = None
    constraints: Constraints | None = None
    fallback: Callable[..., Any] | None = None
    optional: bool = False
    timeout: Duration | None = None

    def __post_init__(self) -> None:
        with Validator(f"Task {str(self.name or self.description)[:40]!r}") as problems:
            problems.text("description", self.description)
            problems.identifier("name", self.name, optional=True)
            problems.text("expected_output", self.expected_output, optional=True)
            problems.expect(
                isinstance(self.agent, Agent | str | None), "agent", self.agent, "an Agent or a role"
            )
            for file in problems.items("files", self.files):
                problems.expect(
                    isinstance(file, str | File), "one of files", file, "a File or an input's name"
                )
            if self.files and self.handler:
                problems.add("files is for an agent. A handler takes an input file as a parameter.")
            for needed in problems.items("context", () if self.context is None else self.context):
                problems.expect(
                    isinstance(needed, Task | str), "one of context", needed, "a Task or its name"
                )
            for name in ("handler", "only_if", "fallback"):
                problems.function(name, getattr(self, name), optional=True)
            problems.functions("input_guardrails", self.input_guardrails)
            problems.functions("output_guardrails", self.output_guardrails)
            problems.instance("review", self.review, Review)
            problems.instance("constraints", self.constraints, Constraints)
            problems.duration("timeout", self.timeout, optional=True)
