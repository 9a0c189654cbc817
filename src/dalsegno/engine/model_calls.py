"""Make one model call on the ladder, within the budget, and record the reply."""

from dataclasses import replace
from functools import partial

from dalsegno.engine.attempts import JournaledLadder, MeasuredRung
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import AgentExecutionError
from dalsegno.failures import Category, Failure, Kind
from dalsegno.journal.events import ModelReplied
from dalsegno.journal.state import clipped
from dalsegno.models import Model, Reply, Request
from dalsegno.models.checks import check_model_reply, without_thinking
from dalsegno.models.corrections import corrected, remember_correction, restore_corrections
from dalsegno.outputs import Usage
from dalsegno.recovery import Recovery
from dalsegno.recovery.breaker import CircuitBreaker
from dalsegno.recovery.ladder import Diagnosis
from dalsegno.runtime.threads import call_within
from dalsegno.spec.agent import Agent
from dalsegno.spec.data import exceeded_limit

SHORTEST_CLIP = 400  # characters


class _ModelRung(MeasuredRung[ModelReplied]):
    def __init__(self, scope: TaskScope, conversation_id: str, model: Model, request: Request) -> None:
        self.name = model.name
        self.breaker = CircuitBreaker.of(model, model.endpoint)
        self.per_minute = model.requests_per_minute
        self._scope, self._conversation_id = scope, conversation_id
        self._model, self._request = model, request
        self._correction: str | None = None  # of this model's latest reply that was no answer
        self._is_retry = False

    async def prepare(self) -> None:
        self._scope.checkpoint()
        for meter in self._scope.execution.meters:
            meter.check_room()
        for meter in self._scope.execution.meters:
            meter.count_call()
        self.usage = Usage(model_calls=1)  # replaced by the usage of the reply
        self.begin()

    async def attempt(self) -> ModelReplied:
        request = self._request
        if self._correction:
            request = replace(request, messages=corrected(request.messages, self._correction))
        reply = await call_within(partial(self._model.complete, request), self._model.timeout)
        if not isinstance(reply, Reply):
            raise TypeError(f"complete() returned a {type(reply).__name__}, not a dalsegno.models.Reply")
        self.usage = replace(reply.usage, model_calls=1)
        for meter in self._scope.execution.meters:
            meter.charge(self.usage)
        if too_much := exceeded_limit([reply.text, [call.arguments for call in reply.tool_calls]]):
            raise Failure(Kind.MALFORMED_OUTPUT, f"The reply {too_much}.")
        checked = check_model_reply(reply, request, is_retry=self._is_retry)
        if checked.failure:
            self._correction, self._is_retry = checked.correction or self._correction, True
            raise checked.failure
        return ModelReplied(
            task=self._scope.name,
            scope=self._conversation_id,
            model=self.name,
            text=checked.reply.text,
            reasoning=checked.reply.reasoning,
            tool_calls=tuple(reply.tool_calls),
            provider_data=remember_correction(reply.provider_data, self._correction),
            usage=self.usage,
            seconds=self.seconds,
        )

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        if self._scope.planned.task.output_guardrails:  # no guardrail has checked the partial text
            return Diagnosis(failure.replace(partial_text=None))
        return Diagnosis(without_thinking(failure))


async def call_model(
    scope: TaskScope, conversation_id: str, agent: Agent, recovery: Recovery, request: Request
) -> None:
    """Record the next reply. If no model can fit the context, clip the largest tool results and ask again."""
    request = replace(request, messages=restore_corrections(request.messages))
    limit: int | None = None
    while True:
        ladder: JournaledLadder[ModelReplied] = JournaledLadder(scope, recovery, conversation_id)
        try:
            outcome = await ladder.climb(
                [_ModelRung(scope, conversation_id, model, request) for model in agent.models]
            )
            break
        except Failure as failure:
            overflowed = any(each.kind is Kind.CONTEXT_OVERFLOW for each in ladder.failures)
            longest = max((len(m.text) for m in request.messages if m.role == "tool"), default=0)
            can_clip = recovery.clip and longest > SHORTEST_CLIP and failure.category is not Category.SEVERE
            if not (overflowed and can_clip):
                error = AgentExecutionError(failure, ladder.account())
                error.agent_role = agent.role
                raise error from None
        limit = max(longest // 4, SHORTEST_CLIP)
        request = replace(request, messages=tuple(clipped(list(request.messages), limit)))

    await scope.record(replace(outcome.value, fallback=outcome.degraded, clipped_to=limit))
    for meter in scope.execution.meters:
        meter.check_enforceable()
