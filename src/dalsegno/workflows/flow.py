"""What a workflow's function takes its steps with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from dalsegno.files import File
from dalsegno.outputs import EnsembleOutput, TaskOutput
from dalsegno.pipeline import Pipeline
from dalsegno.runtime.clock import Duration
from dalsegno.runtime.threads import call_within, run_sync
from dalsegno.spec.agent import Agent
from dalsegno.spec.context import Context
from dalsegno.spec.interception import interceptor
from dalsegno.spec.review import Review
from dalsegno.spec.task import Constraints
from dalsegno.workflows.function import BaseFlow
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.steps import StepKey

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun

T = TypeVar("T")
_Awaited = Coroutine[Any, Any, T]


class AskOptions(TypedDict, total=False):
    """The step's `key`, and those options of `Task` that apply."""

    key: StepKey
    name: str
    expected_output: str
    files: Sequence[File]
    only_if: Callable[[Context], object]
    input_guardrails: Sequence[Callable[[Context], object]]
    output_guardrails: Sequence[Callable[[TaskOutput], object]]
    review: Review
    constraints: Constraints
    fallback: Callable[..., Any]
    optional: bool
    timeout: Duration


class RecordedTime(datetime):
    """A `datetime`. It may be awaited, as the flow's other methods are, and need not be."""

    def __await__(self) -> Generator[None, None, datetime]:
        yield from ()
        return self


class _Flow(BaseFlow):
    def __init__(self, function: FunctionRun) -> None:
        self._function, self._steps, self._entry = function, function.steps, function.entry

    @property
    def deps(self) -> Any:
        """What was given to `run`. It is never stored."""
        return self._function.execution.deps

    @property
    def run_id(self) -> str:
        """The id of the run that the workflow is in."""
        return self._function.replay.run.run_id

    def now(self) -> RecordedTime:
        """The time in UTC at which the run first came here."""
        return RecordedTime.fromtimestamp(self._entry.now(), UTC)


class Flow(_Flow):
    """Takes a workflow's steps. Await each one: it is journaled, and a resume gets its recorded result.

    A step that fails for good raises its `TaskExecutionError`. `key` names a step in place of its arguments.
    """

    @overload
    def ask(self, agent: Agent | str, prompt: str, **options: Unpack[AskOptions]) -> _Awaited[str]: ...
    @overload
    def ask(
        self, agent: Agent | str, prompt: str, *, output_type: type[T], **options: Unpack[AskOptions]
    ) -> _Awaited[T]: ...
    @overload
    def ask(
        self, agent: Agent | str, prompt: str, *, output_type: Any, **options: Unpack[AskOptions]
    ) -> _Awaited[Any]: ...
    def ask(self, agent: Agent | str, prompt: str, **options: Any) -> _Awaited[Any]:
        """Give an agent a task, and return its text or its typed value. The prompt is no template."""
        return self._entry.request(partial(self._steps.ask, agent, prompt, options.pop("key", None), options))

    @overload
    def call(
        self, function: Callable[..., Awaitable[T]], /, *args: Any, key: StepKey = None, **kwargs: Any
    ) -> _Awaited[T]: ...
    @overload
    def call(
        self, function: Callable[..., T], /, *args: Any, key: StepKey = None, **kwargs: Any
    ) -> _Awaited[T]: ...
    def call(
        self, function: Callable[..., Any], /, *args: Any, key: StepKey = None, **kwargs: Any
    ) -> _Awaited[Any]:
        """Call a tool or a plain function. A plain one is taken to have a side effect."""
        if isinstance(inside := interceptor.get(), InsideStep):
            return call_within(partial(inside.substitute(function), *args, **kwargs), None)
        return self._entry.request(partial(self._steps.call, function, args, kwargs, key))

    @overload
    def review(
        self, prompt: str, text: str, *, timeout: Duration | None = None, key: StepKey = None
    ) -> _Awaited[str]: ...
    @overload
    def review(
        self, prompt: str, text: None = None, *, timeout: Duration | None = None, key: StepKey = None
    ) -> _Awaited[str | None]: ...
    def review(
        self, prompt: str, text: str | None = None, *, timeout: Duration | None = None, key: StepKey = None
    ) -> _Awaited[Any]:
        """Ask a person, and return the text as they approved or edited it. A rejection ends the run."""
        return self._entry.request(partial(self._steps.review, prompt, text, timeout, key))

    def run(
        self, child: Pipeline, inputs: Mapping[str, Any] | None = None, *, key: StepKey = None
    ) -> _Awaited[EnsembleOutput]:
        """Run an ensemble or a workflow as part of this run."""
        return self._entry.request(partial(self._steps.run, child, inputs, key))


class SyncFlow(_Flow):
    """The `Flow` of a plain `def`, whose methods block."""

    @overload
    def ask(self, agent: Agent | str, prompt: str, **options: Unpack[AskOptions]) -> str: ...
    @overload
    def ask(
        self, agent: Agent | str, prompt: str, *, output_type: type[T], **options: Unpack[AskOptions]
    ) -> T: ...
    @overload
    def ask(
        self, agent: Agent | str, prompt: str, *, output_type: Any, **options: Unpack[AskOptions]
    ) -> Any: ...
    def ask(self, agent: Agent | str, prompt: str, **options: Any) -> Any:
        """Like `Flow.ask`, but block until the agent has answered."""
        return self._entry.take_blocking(
            partial(self._steps.ask, agent, prompt, options.pop("key", None), options)
        )

    @overload
    def call(
        self, function: Callable[..., Awaitable[T]], /, *args: Any, key: StepKey = None, **kwargs: Any
    ) -> T: ...
    @overload
    def call(self, function: Callable[..., T], /, *args: Any, key: StepKey = None, **kwargs: Any) -> T: ...
    def call(self, function: Callable[..., Any], /, *args: Any, key: StepKey = None, **kwargs: Any) -> Any:
        """Like `Flow.call`, but block until the function has returned."""
        if isinstance(inside := interceptor.get(), InsideStep):
            return run_sync(call_within(partial(inside.substitute(function), *args, **kwargs), None))
        return self._entry.take_blocking(partial(self._steps.call, function, args, kwargs, key))

    @overload
    def review(
        self, prompt: str, text: str, *, timeout: Duration | None = None, key: StepKey = None
    ) -> str: ...
    @overload
    def review(
        self, prompt: str, text: None = None, *, timeout: Duration | None = None, key: StepKey = None
    ) -> str | None: ...
    def review(
        self, prompt: str, text: str | None = None, *, timeout: Duration | None = None, key: StepKey = None
    ) -> Any:
        """Like `Flow.review`, with no `await`."""
        return self._entry.take_blocking(partial(self._steps.review, prompt, text, timeout, key))

    def run(
        self, child: Pipeline, inputs: Mapping[str, Any] | None = None, *, key: StepKey = None
    ) -> EnsembleOutput:
        """Like `Flow.run`, but block until the child has ended."""
        output: EnsembleOutput = self._entry.take_blocking(partial(self._steps.run, child, inputs, key))
        return output
