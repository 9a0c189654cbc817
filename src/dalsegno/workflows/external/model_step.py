"""One model call of another framework's agent, as a step."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dalsegno.engine.model_calls import call_model
from dalsegno.engine.task import TaskRun
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import TaskExecutionError
from dalsegno.journal.events import ROOT, JournalEvent, TaskDrafted, TaskFinished
from dalsegno.models import Message, Reply, Request
from dalsegno.models.addresses import AddressedModel
from dalsegno.models.base import OnText
from dalsegno.models.corrections import without_correction
from dalsegno.recovery import Recovery
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.external.rejections import TakenReply, note_rejection
from dalsegno.workflows.step_run import StepRun
from dalsegno.workflows.steps import StepRequest

if TYPE_CHECKING:
    from dalsegno.workflows.external.conduct import Conduct
    from dalsegno.workflows.external.side_effects import SideEffects
    from dalsegno.workflows.function_run import FunctionRun


class ExternalModel(AddressedModel):
    """Makes one particular request through a framework or an SDK, with their own retries turned off.

    A subclass sets `name`.
    """

    own_messages = 0  # how many of the request's messages are the framework's

    @abstractmethod
    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        """Make the request once, and put the framework's own reply in `provider_data` as JSON data.

        Args:
            correction: A user's message to add to this attempt, after a reply that was no answer.
            on_text: Is given if the run is streamed. Call it on the event loop, or not at all.
        """

    async def complete(self, request: Request) -> Reply:
        return await self.send(self._correction(request), None)

    async def stream(self, request: Request, on_text: OnText) -> Reply:
        return await self.send(self._correction(request), on_text)

    def _correction(self, request: Request) -> str | None:
        return request.messages[-1].text if len(request.messages) > self.own_messages else None


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """What an adapter says about a model call.

    Attributes:
        agent: The name of the step.
        request: The request as the checks on replies read it: its text, calls, tools and token limit.
        models: The model, and then its fallbacks.
        key: JSON data that is equal for equal requests, without the ids and times that are made locally.
            Give the history as its `fingerprint`.
        step_tools: The offered tools whose calls become steps. A call of one that never does is a mistake.
        system_messages: How many of the request's first messages are instructions.
        is_held: The framework has yet to check the text, so the workflow's stream does not show it.
        max_iterations: The turns since the user last spoke, for an agent whose framework sets no limit.
    """

    agent: str
    request: Request
    models: Sequence[ExternalModel]
    key: object
    step_tools: Collection[str] = ()
    system_messages: int = 0
    is_held: bool = False
    max_iterations: int | None = None
    recovery: Recovery | None = None

    async def make(self, scope: TaskScope, conversation_id: str, *extra: JournalEvent) -> None:
        scope.execution.check_models(self.models, scope.execution.meters)
        request = self.request if self.request.messages else replace(self.request, messages=(_NO_MESSAGE,))
        for model in self.models:
            model.own_messages = len(request.messages)
        recovery = self.recovery or scope.execution.recovery
        note = scope.execution.external_notes.note(scope.run, request)
        await call_model(
            scope, conversation_id, self.agent, self.models, recovery, request, note, *extra, may_shrink=False
        )


_NO_MESSAGE = Message("user", "")


def recorded_reply(scope: TaskScope, conversation_id: str) -> Message:
    """The reply's text, without any thinking that led it, its calls, and the adapter's `provider_data`."""
    return without_correction(scope.state.conversations[conversation_id].messages[-1])


class ModelStepRun(StepRun):
    def __init__(
        self,
        call: ModelCall,
        conduct: Conduct,
        effects: SideEffects,
        function: FunctionRun,
        step: StepRequest,
        branch: Branch,
    ) -> None:
        super().__init__(function, step, branch)
        self._call, self._conduct, self._effects = call, conduct, effects

    async def take(self) -> Message:
        self._conduct.check_turns(self._call)
        try:
            self._conduct.before_request(self._call)
        except TaskExecutionError as error:
            note_rejection(self.function, self._conduct.reply, error)
            raise
        try:
            reply: Message = await super().take()
        except TaskExecutionError:
            self._effects.attempt.note_failed_request()
            raise
        self._conduct.after_reply(self._call, reply)
        calls, moment = self._effects.calls, self.branch.branches.tick()
        self._conduct.reply = TakenReply(self.name, calls, len(calls), self.branch, moment)
        return reply

    def on_found(self) -> None:
        if not self._effects.attempt.opening:
            messages = self._call.request.messages[self._call.system_messages :] or [_NO_MESSAGE]
            self._effects.attempt.begin(tuple(message.text for message in messages), self.branch)

    async def run_task(self) -> None:
        with self.replay.busy:
            await _ModelTask(self.scope, self._call).run()

    def result(self) -> Message:
        return recorded_reply(self.scope, ROOT)


class _ModelTask(TaskRun):
    def __init__(self, scope: TaskScope, call: ModelCall) -> None:
        super().__init__(scope)
        self._model_call = call

    async def _produce(self) -> None:
        name, call = self.scope.name, self._model_call
        drafted = TaskDrafted(task=name, text="" if call.is_held else None)
        await call.make(self.scope, ROOT, drafted, TaskFinished(task=name))
