"""The interface between the runner and what it runs: a list of tasks, or a workflow's function."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.errors import RunMismatchError, TaskExecutionError
from dalsegno.journal.events import JournalEvent
from dalsegno.journal.state import RunState
from dalsegno.models import Model
from dalsegno.outputs import EnsembleOutput
from dalsegno.spec.data import digest, json_data
from dalsegno.spec.definition import Definition
from dalsegno.validation import Validator

OnChange = Literal["keep", "redo"] | None


@dataclass(frozen=True, kw_only=True)
class ResumeOptions:
    """What the caller of `resume` has allowed. `Pipeline.resume` explains the others.

    Attributes:
        only_if_due: Leave the run as it is unless it is due. Workers set this.
        take_over: Replace the owner, which the caller knows to be lost though it may still seem alive.
    """

    from_task: str | None = None
    repeat_effects: bool = False
    retry_unknown: bool = False
    retry_failed: bool = False
    waive: Sequence[str] = ()
    on_change: OnChange = None
    only_if_due: bool = False
    take_over: bool = False


@dataclass(frozen=True)
class Reconciliation:
    """The events that make a journal fit the code, and the tasks that keep the prompt they began with."""

    events: Sequence[JournalEvent] = ()
    kept: tuple[str, ...] = ()


class Program(ABC):
    """Decides which tasks a run has. Each of them is run by a `TaskRun`, whatever the program."""

    is_workflow: ClassVar[bool] = False
    name: str

    @property
    @abstractmethod
    def task_names(self) -> tuple[str, ...]:
        """The tasks that are known before a run starts."""

    @property
    @abstractmethod
    def input_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def models(self) -> list[Model]:
        """The models that are known before a run starts."""

    @property
    @abstractmethod
    def definition(self) -> Definition: ...

    @abstractmethod
    def check_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Raise a `ValidationError` if a run can't be made with these."""

    @abstractmethod
    def check_options(self, options: ResumeOptions, problems: Validator) -> None: ...

    @abstractmethod
    def changed_parts(self, run: RunState) -> list[str]:
        """List how this program differs from the run's definition, as in "the prompt of task 'a'"."""

    @abstractmethod
    def mismatch_reason(self, run: RunState) -> str | None:
        """Return why a run of the same name seems to be another pipeline's, which a worker must skip."""

    @abstractmethod
    def reconcile(self, run: RunState, options: ResumeOptions) -> Reconciliation | None:
        """Return what to record before the run resumes, or `None` if it has nothing left to do.

        Raises:
            RunMismatchError: The program has changed in a way that the caller has not allowed for.
        """

    @abstractmethod
    async def execute(self, execution: Execution) -> TaskExecutionError | None:
        """Run as far as possible, and record the ending. Return the error, if the run ended with one."""

    @abstractmethod
    def run_output(self, run: RunState) -> EnsembleOutput:
        """Build the output of a run that its owner has finished with, using the program's types."""

    @abstractmethod
    def check_rollback(self, run: RunState) -> None:
        """Raise if a rollback would have to skip a side effect."""

    @abstractmethod
    async def find_tasks(self, execution: Execution) -> Mapping[str, TaskScope]:
        """Return a scope for each recorded task that the code still has. Nothing is called or recorded."""

    def accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Check that a new run's inputs are JSON data and complete, and return them as they are stored.

        Their files go into the current table.
        """
        with Validator() as problems:
            problems.instance("inputs", inputs, Mapping, "a dict of names and values", optional=False)
        data: dict[str, Any] = json_data(dict(inputs), "inputs")
        self.check_inputs(data)
        return data

    def identity(self, inputs: Mapping[str, Any], accepted: dict[str, Any]) -> Any:
        """Return the accepted inputs in the form that names a batch's item or a child's step."""
        return accepted

    def are_same_inputs(self, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        return digest(one) == digest(other)

    def check_owns(self, run: RunState) -> None:
        theirs, ours = (run.start.is_workflow, run.start.pipeline), (self.is_workflow, self.name)
        if theirs != ours:
            kind = "workflow" if run.start.is_workflow else "pipeline"
            other = repr(self.name) if self.name != run.start.pipeline else "to another kind of that name"
            raise RunMismatchError(
                f"Run {run.run_id!r} belongs to the {kind} {run.start.pipeline!r}, not {other}. "
                f"Use that {kind}, or another run id."
            )
