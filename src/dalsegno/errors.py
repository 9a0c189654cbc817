"""The exception tree.

EnsembleError
├── ValidationError                  bad configuration; nothing ran
│   └── PromptTemplateError
├── TaskExecutionError               a task failed for good; holds what was finished
│   ├── AgentExecutionError
│   ├── ToolExecutionError
│   │   └── OutcomeUnknownError
│   ├── MaxIterationsExceededError
│   ├── OutputParsingError
│   ├── GuardrailViolationError
│   ├── GuardrailExecutionError
│   ├── ConstraintViolationError
│   ├── BudgetExceededError
│   ├── ReviewTimeoutError
│   ├── ParallelExecutionError
│   └── WorkflowError                a workflow's function raised an exception of its own
│       └── WorkflowUsageError       it is a ValidationError too
├── StoreError
│   └── RunNotFoundError, RunBusyError, RunMismatchError, ReviewClosedError
└── Failure                          one classified fault
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from dalsegno.failures import Category, EnsembleError, Failure, Kind, redact, redact_data
from dalsegno.outputs import Effect, EnsembleOutput, TaskOutput, effects_text


class ValidationError(EnsembleError):
    """The configuration or the arguments are wrong, and nothing ran. `problems` lists every fault."""

    def __init__(self, *problems: str) -> None:
        self.problems = [redact(problem) for problem in problems]
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        listed = "".join(f"\n  - {problem}" for problem in self.problems)
        return f"{len(self.problems)} problems:{listed}\nNothing ran. Fix them and try again."


class PromptTemplateError(ValidationError):
    """The inputs lack names that tasks use."""

    def __init__(self, *problems: str, missing_variables: Sequence[str]) -> None:
        super().__init__(*problems)
        self.missing_variables = list(missing_variables)


_ADVICE = {
    Kind.RATE_LIMIT: "Wait for the limit to lift, or lower the request rate",
    Kind.OVERLOADED: "Wait for the service to recover, or add a fallback",
    Kind.CONNECTION: "Check the address and the network",
    Kind.CONNECTION_LOST: "Check the service and the network",
    Kind.TIMEOUT: "Check the service, or raise the timeout",
    Kind.QUOTA: "Add credit, wait for the quota to renew, or add a fallback",
    Kind.AUTH: "Check the credentials and their permissions",
    Kind.UNAVAILABLE: "Bring the service back, or add a fallback",
    Kind.NOT_FOUND: "Check the name of what was asked for",
    Kind.BAD_REQUEST: "Correct the request or its settings",
    Kind.CONTEXT_OVERFLOW: "Shorten the prompt, or use a model with a larger context",
    Kind.CONTENT_FILTER: "Reword the task, or use another model",
    Kind.MALFORMED_OUTPUT: "Check what it returns, or add a fallback",
    Kind.TRUNCATED: "Raise max_tokens in the agent's settings, or ask for a shorter answer",
    Kind.UNEXPECTED: "Fix the bug (`dalsegno show --verbose` has its traceback)",
    Kind.OUTCOME_UNKNOWN: "Find out whether the call took effect, and settle it as done or to be retried",
    Kind.SEVERE: "Deal with the cause",
}

# The last line of an error that a tool has let out. The quoting error has the next step.
_INNER_ADVICE = re.compile(r"\nNext: (?:.* (\S*)\.resume\(('[^']*'))?.*")


def _only_its_run(advice: re.Match[str]) -> str:
    place = "thread" if advice[1] == "chat" else "run"
    return f"\nThat was in the {place} {advice[2]}." if advice[2] else ""


class TaskExecutionError(EnsembleError):
    """A task failed for good. `output` is the run as it ended, with everything that was finished.

    Attributes:
        failure: The fault that ended the task.
        problem: What failed, in a sentence.
        advice: What to do before resuming.
        effects: The side effects that took place before it.
    """

    _advice: ClassVar[str | None] = None

    task_name: str = ""
    task_description: str = ""
    agent_role: str | None = None
    run_id: str = ""
    then: str = ""  # the next step, if it is not a resume
    output: EnsembleOutput
    effects: Sequence[Effect] = ()

    def __init__(self, failure: Failure, problem: str | None = None, advice: str | None = None) -> None:
        self.failure = failure
        self.problem = _INNER_ADVICE.sub(_only_its_run, redact(problem) if problem else str(failure))
        self.advice = advice or self._advice or _ADVICE[failure.kind]
        super().__init__(self.problem)

    @property
    def completed_outputs(self) -> list[TaskOutput]:
        """The outputs of the tasks that had finished. A resume uses them again."""
        return self.output.completed_outputs if self.run_id else []

    @property
    def cause(self) -> str:
        """A sentence that names the task and says why it failed."""
        return f"Task {self.task_name!r} failed: {self.problem}"

    @property
    def can_degrade(self) -> bool:
        """Whether a task's `fallback` or `optional` may cover this error."""
        return self.failure.category is not Category.SEVERE

    def __str__(self) -> str:
        if not self.run_id:
            return f"{self.problem}{_effects_line(self.effects)}\nNext: {self.advice}."
        saved = saved_tasks(self.completed_outputs)
        then = self.then or f"resume the run: ensemble.resume({self.run_id!r})"
        return (
            f"{self.cause}\nSaved: {saved}.{_effects_line(self.effects)}\nNext: {self.advice}, then {then}."
        )


def saved_tasks(outputs: Sequence[TaskOutput]) -> str:
    names = [output.task_name + " (degraded)" * output.degraded for output in outputs]
    shown = names if len(names) <= 12 else [*names[:5], f"{len(names) - 10:,} more", *names[-5:]]
    return ", ".join(shown) or "no finished task yet"


def _effects_line(effects: Sequence[Effect]) -> str:
    return f"\nSide effects that took place: {effects_text(effects)}." if effects else ""


class _FinalError(TaskExecutionError):
    """A limit or a check that someone set on purpose, which no fallback may get around."""

    @property
    def can_degrade(self) -> bool:
        return False


class AgentExecutionError(TaskExecutionError):
    """The model call failed for good."""


class ToolExecutionError(TaskExecutionError):
    """A tool or a handler failed for good, in a way that ends its task."""

    def __init__(
        self,
        failure: Failure,
        problem: str | None = None,
        advice: str | None = None,
        *,
        tool_name: str,
        tool_input: Mapping[str, Any] | str,
    ) -> None:
        super().__init__(failure, problem, advice)
        self.tool_name = tool_name
        self.tool_input: Mapping[str, Any] | str = redact_data(tool_input)


class OutcomeUnknownError(ToolExecutionError):
    """A side effect may or may not have happened. A person has to settle the call."""


class MaxIterationsExceededError(TaskExecutionError):
    """The agent used up its turns, or kept making the same calls."""

    _advice = "Sharpen the task or its tools, or raise max_iterations"

    def __init__(self, problem: str, *, max_iterations: int, actual_iterations: int) -> None:
        super().__init__(Failure(Kind.MALFORMED_OUTPUT, problem), problem)
        self.max_iterations = max_iterations
        self.actual_iterations = actual_iterations


class OutputParsingError(TaskExecutionError):
    """The output does not fit the task's `output_type`."""

    _advice = "Describe the output more exactly, relax output_type, or use a stronger model"

    def __init__(self, problem: str, *, raw_output: str) -> None:
        super().__init__(Failure(Kind.MALFORMED_OUTPUT, problem), problem)
        self.raw_output = redact(raw_output)


class GuardrailViolationError(_FinalError):
    """A guardrail blocked the task's input or output."""

    _advice = "Change the task or the guardrail"

    def __init__(self, violation: str, *, guardrail_type: Literal["input", "output"]) -> None:
        problem = f"an {guardrail_type} guardrail blocked it: {violation}"
        super().__init__(Failure(Kind.CONTENT_FILTER, problem), problem)
        self.guardrail_type = guardrail_type
        self.violation = redact(violation)


class GuardrailExecutionError(_FinalError):
    """A guardrail kept raising, so it gave no verdict. The draft stays in the journal, unpublished."""

    def __init__(self, failure: Failure, account: str, *, guardrail_type: Literal["input", "output"]) -> None:
        problem = f"an {guardrail_type} guardrail failed, so nothing was checked: {account}"
        is_bug = failure.kind in (Kind.UNEXPECTED, Kind.BAD_REQUEST)
        super().__init__(
            failure,
            problem,
            "Fix the guardrail (it blocks by returning a message, not by raising)" if is_bug else None,
        )
        self.guardrail_type = guardrail_type


class ConstraintViolationError(TaskExecutionError):
    """The agent answered without calling a required delegate."""

    _advice = "Say in the task when to delegate, or relax its constraints"

    def __init__(self, violations: Sequence[str]) -> None:
        problem = "; ".join(violations)
        super().__init__(Failure(Kind.MALFORMED_OUTPUT, problem), problem)
        self.violations = list(violations)


class BudgetExceededError(_FinalError):
    """The budget is spent, or can't be enforced."""

    _advice = "Raise the budget"

    def __init__(self, problem: str, advice: str | None = None) -> None:
        super().__init__(Failure(Kind.QUOTA, problem, source="budget"), problem, advice)


class ReviewTimeoutError(_FinalError):
    """Nobody answered a review with `on_timeout="fail"` in time."""

    _advice = "Find a reviewer"

    def __init__(self) -> None:
        problem = "nobody answered its review in time"
        super().__init__(Failure(Kind.TIMEOUT, problem, source="review"), problem)


class ParallelExecutionError(TaskExecutionError):
    """Several tasks failed. `errors` holds each; the other fields are those of the first."""

    def __init__(self, errors: Sequence[TaskExecutionError]) -> None:
        first = errors[0]
        advice = "; ".join(dict.fromkeys(error.advice for error in errors))
        super().__init__(first.failure, first.problem, advice)
        self.errors = list(errors)
        self.task_name = first.task_name
        self.task_description = first.task_description
        self.agent_role = first.agent_role

    @property
    def cause(self) -> str:
        return "\n".join(error.cause for error in self.errors)


class WorkflowError(TaskExecutionError):
    """A workflow's function raised an exception of its own. `failure.traceback` shows where."""

    _advice = "Fix the workflow's code"

    @property
    def cause(self) -> str:
        return f"Workflow {self.task_name!r} failed: {self.problem}"


class WorkflowUsageError(WorkflowError, ValidationError):
    """A workflow asked for a step that can't be taken. It did not run, and the earlier ones are saved."""

    def __init__(self, *problems: str) -> None:
        problem = " ".join(problems)
        super().__init__(Failure(Kind.UNEXPECTED, problem), problem)
        self.problems = [redact(each) for each in problems]


class StoreError(EnsembleError):
    """The journal can't be read or written. If a run was under way, this holds what it had recorded."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))
        self.run_id: str | None = None
        self.completed_outputs: list[TaskOutput] = []
        self.effects: Sequence[Effect] = ()

    def __str__(self) -> str:
        return super().__str__() + _effects_line(self.effects)


class RunNotFoundError(StoreError):
    """The store has no such run."""


class RunBusyError(StoreError):
    """Another process or thread is working on the run, or a chat's last turn is not over."""


class RunMismatchError(StoreError):
    """The inputs or the code differ from what the run has recorded, or the run can no longer go on.

    Attributes:
        unreached_calls: The ids to `waive`: calls that a replay no longer reaches, or whose changes it lost.
    """

    unreached_calls: tuple[str, ...] = ()


class ReviewClosedError(StoreError):
    """The review was already decided, has expired, or its run has ended."""
