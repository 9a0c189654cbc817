"""One tool call that another framework's model has asked for, as a step."""

from __future__ import annotations

import asyncio
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dalsegno.engine import prompts
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.repeats import review_of_repeat
from dalsegno.engine.tool_calls import has_only_read, may_have_effect
from dalsegno.errors import ToolExecutionError
from dalsegno.failures import Failure
from dalsegno.journal.codec import as_text
from dalsegno.journal.envelopes import own_result
from dalsegno.journal.events import (
    CallAnswered,
    CallReused,
    CallVerdict,
    StepMadeGood,
    TaskDrafted,
    TaskFinished,
)
from dalsegno.journal.state import Call, Phase
from dalsegno.models import ToolCall
from dalsegno.outputs import Action
from dalsegno.recovery.repeats import RepeatKind
from dalsegno.recovery.tool_failures import UnmetCall, is_out_of_service, remedy_for
from dalsegno.runtime.records import with_fields
from dalsegno.spec.arguments import load_arguments
from dalsegno.spec.data import digest
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.external.conduct import Conduct
from dalsegno.workflows.external.side_effects import Effect, SideEffects
from dalsegno.workflows.step_run import StepRun
from dalsegno.workflows.steps import StepRequest

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun


@dataclass(frozen=True)
class ToolOutcome:
    """What the framework is to give its model.

    Attributes:
        data: The tool's result as JSON data, if there is one.
        text: If it is set, the model gets this in place of the result.
        is_error: The text says why the call has no result.
        is_partial: A note stands for some of the result.
        is_settled: A person or `verify` gave the result, so the tool's own was never recorded.
    """

    data: Any = None
    text: str | None = None
    is_error: bool = False
    failure: Failure | None = None
    used_fallback: bool = False
    is_partial: bool = False
    is_settled: bool = False
    call_id: str = ""

    @property
    def is_repeat(self) -> bool:
        """Whether the call was not made, and the data is an earlier call's."""
        return bool(self.text and self.text.startswith(prompts.repeated("")))


class RequestedStepRun(StepRun):
    """A `call` step that a model asked for, so the model gets the same side effect once."""

    def __init__(
        self,
        call: ToolCall,
        conduct: Conduct,
        effects: SideEffects,
        function: FunctionRun,
        step: StepRequest,
        branch: Branch,
    ) -> None:
        super().__init__(function, step, branch)
        assert step.planned.handler
        assert step.planned.arguments
        self._request, self._conduct, self._effects = call, conduct, effects
        self._tool, self._arguments = step.planned.handler, step.planned.arguments
        conduct.claim(call, is_step=True)

    @property
    def _call(self) -> Call:
        """A drill's step may end before its task has started, and so have made no call."""
        return self.scope.state.handler_call or Call("", self.name)

    async def take(self) -> Any:
        result = await super().take()
        if self._call.result:
            made_good = self._conduct.note_success(self._tool.name, self.step.signature)
            if new := [name for name in made_good if not self.run.tasks[name].is_made_good]:
                await self.replay.record(*(StepMadeGood(task=name) for name in new if not self.replay.is_dry))
        return result

    def on_found(self) -> None:
        self._effects.calls.append(self.name)
        if may_have_effect(self._tool):
            identity, reply = self._arguments.identity(self._tool.name), self._conduct.latest_reply
            self._asked = Effect(identity, self._request.id, reply, self.name)
            if not self._effects.attempt.opening:  # it goes on from its framework's approval of this call
                self._effects.attempt.begin((identity,), self.branch)
            self._effects.add(self._asked)
            if not self._tool.allow_repeats:
                self._effects.share(self.run, self._asked)
                if self._start:
                    self._start = with_fields(
                        self._start, opening=digest(self._effects.attempt.opening[0])[:16]
                    )

    async def run_task(self) -> None:
        if not may_have_effect(self._tool) or self.scope.state.phase is Phase.UNSTARTED:
            return await super().run_task()
        call = self._call
        is_new = not (call.intent or call.result)
        held: list[asyncio.Lock] = []
        try:
            with self.replay.busy:
                if is_new:  # the call that this one repeats may be one that the replay has yet to reach
                    await self.replay.admit(self._invocation(call))
                for each in self._effects.tries_with(self._asked):
                    await each.lock.acquire()
                    held.append(each.lock)
            if self.replay.is_stopping:
                raise asyncio.CancelledError
            if not (is_new and await self._answer_repeat(call)):
                await super().run_task()
        finally:
            for lock in held:
                lock.release()
        return None

    def _note_failure(self, failure: Failure) -> None:
        remedy = remedy_for([failure.kind], is_read_only=has_only_read(self._tool, self._call))
        self._conduct.note_failure(self.name, UnmetCall(self._tool.name, self.step.signature, remedy, ()))

    def _invocation(self, call: Call) -> Invocation:
        return Invocation(
            call=call, tool=self._tool, values={}, shown=self._arguments.data, signature="", key=""
        )

    async def _answer_repeat(self, call: Call) -> bool:
        """Give a repeat the earlier result. If another side effect came between, a person is to decide."""
        if self._tool.allow_repeats:
            return False
        if (repeat := self._effects.find_repeat(self.run, self._asked)) is None:
            if self._effects.retries_another_function(self.run, self._asked):
                self._hold(is_retry=True)
            return False
        earlier, kind = repeat[0].recorded_call(self.run), repeat[1]
        assert earlier
        if kind is RepeatKind.HELD:
            self._hold(is_retry=not self._effects.is_own(repeat[0]))
            return False
        told, draft = self._told(earlier.task), self.run.tasks[earlier.task].draft
        await self.replay.record(
            CallReused(task=self.name, call=call.id, of=earlier.id),
            CallAnswered(
                task=self.name,
                call=call.id,
                tool=self._tool.name,
                verdict=CallVerdict(kind.value),
                text=prompts.repeated(told.text or as_text(own_result(told.data))),
            ),
            TaskDrafted(task=self.name, call=call.id, no_result=draft is None or draft.no_result),
            TaskFinished(task=self.name),
        )
        return True

    def _hold(self, *, is_retry: bool) -> None:
        review = review_of_repeat(self._tool, is_retry=is_retry)
        self.scope.planned = replace(self.scope.planned, review_before=review)

    def _told(self, step: str) -> ToolOutcome:
        """What the model is told of a step that is over, after any review."""
        task = self.run.tasks[step]
        call = task.handler_call
        assert call
        if task.phase is Phase.DECLINED or not (task.draft and call.result):
            reasons = [gate.decision.text for gate in task.gates.values() if gate.decision]
            return ToolOutcome(
                text=prompts.declined("".join(reasons[-1:]), has_run=bool(call.result)), is_error=True
            )
        data, text = task.draft.parsed, call.answer
        if text is None and call.result.by_hand and data is None:
            text = prompts.DONE_WITHOUT_RESULT
        decision = (gate := task.gates.get(f"before-{call.id}")) and gate.decision
        if decision and decision.action is Action.EDIT:
            text = prompts.edited_call(load_arguments(decision.text), text or as_text(own_result(data)))
        is_partial = f"partial_result:{self._tool.name}" in task.recovery_path
        return ToolOutcome(
            data,
            text,
            used_fallback=bool(call.fallback),
            is_partial=is_partial,
            is_settled=call.result.by_hand or "verified:done" in task.recovery_path,
            call_id=call.id,
        )


class ToolStepRun(RequestedStepRun):
    """Turns what the engine's own agents would be told into a `ToolOutcome`, and raises all else."""

    async def take(self) -> ToolOutcome:
        try:
            outcome: ToolOutcome = await super().take()
        except ToolExecutionError as error:
            failure = error.failure
            is_down = not self._tool.idempotent and is_out_of_service([failure.kind])
            if not error.can_degrade or failure.source is None or is_down:
                raise
            self._note_failure(failure)
            self.replay.setbacks.note_told(self.name)
            text = prompts.call_failed(failure)
            return ToolOutcome(text=text, is_error=True, failure=failure, call_id=self._call.id)
        return outcome

    def result(self) -> ToolOutcome:
        told = self._told(self.name)
        return with_fields(told, data=self.scope.files.with_files(deepcopy(told.data)))
