"""Make one model call on the ladder, within the budget, and record the reply."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dalsegno.engine.attempts import JournaledLadder, MeasuredRung
from dalsegno.engine.context_window import ContextWindow, EarlierTurns
from dalsegno.engine.meters import ONE_CALL
from dalsegno.engine.requests.notes import Note
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import AgentExecutionError
from dalsegno.failures import Category, Failure, Kind
from dalsegno.journal.events import ROOT, AttemptFailed, JournalEvent, ModelReplied
from dalsegno.journal.state import RunState
from dalsegno.models import Model, Reply, Request
from dalsegno.models.checks import check_model_reply, without_thinking
from dalsegno.models.corrections import corrected, remember_correction
from dalsegno.models.estimates import estimated_tokens
from dalsegno.models.thinking import ThinkingFilter
from dalsegno.recovery import Recovery
from dalsegno.recovery.breaker import CircuitBreaker
from dalsegno.recovery.ladder import Diagnosis, Rung
from dalsegno.runtime.records import with_fields
from dalsegno.runtime.threads import call_within
from dalsegno.spec.data import exceeded_limit

_TAKES_NO_FILES = (
    "The request has an image or a PDF, and this model does not declare that it sends them (`takes_files`)."
)


class _ModelRung(MeasuredRung[ModelReplied]):
    def __init__(self, scope: TaskScope, conversation_id: str, model: Model, request: Request) -> None:
        self.name = model.name
        self.breaker = CircuitBreaker.of(model, model.endpoint)
        self.per_minute, self.tokens_per_minute = model.requests_per_minute, model.tokens_per_minute
        self._scope, self._conversation_id = scope, conversation_id
        self._model, self._request = model, request
        self._correction: str | None = None  # of this model's latest reply that was no answer
        self.sent_correction: str | None = None  # with its latest attempt
        self._is_retry = self.has_replied = False
        planned = scope.planned
        self._is_held = bool(planned.task.output_guardrails or planned.review_after or planned.is_held)
        self._can_take = model.takes_files or not any(message.files for message in request.messages)
        self.server = model.served_by

    def estimated_tokens(self) -> int:
        return estimated_tokens(self._request)

    def used_tokens(self) -> int | None:
        return self.usage.total_tokens

    async def prepare(self) -> None:
        for meter in self._scope.execution.meters:
            await meter.refresh()
        self._scope.checkpoint()
        if not self._can_take:  # no request is made
            self.begin()
            return
        for meter in self._scope.execution.meters:
            meter.check_room()
        for meter in self._scope.execution.meters:
            meter.count_call()
        self.usage = ONE_CALL  # replaced by the usage of the reply
        self.begin()

    async def attempt(self) -> ModelReplied:
        if not self._can_take:
            raise Failure(Kind.BAD_REQUEST, _TAKES_NO_FILES)
        request, self.sent_correction = self._request, self._correction
        if self._correction:
            request = replace(request, messages=corrected(request.messages, self._correction))
        reply = await self._send(request)
        if not isinstance(reply, Reply):
            raise TypeError(f"complete() returned a {type(reply).__name__}, not a dalsegno.models.Reply")
        self.usage = reply.usage if reply.usage.model_calls == 1 else replace(reply.usage, model_calls=1)
        for meter in self._scope.execution.meters:
            meter.charge(self.usage)
        if too_much := exceeded_limit([reply.text, [call.arguments for call in reply.tool_calls]]):
            raise Failure(Kind.MALFORMED_OUTPUT, f"The reply {too_much}.")
        checked = check_model_reply(reply, request, is_retry=self._is_retry)
        if checked.failure:
            self._correction, self._is_retry = checked.correction or self._correction, True
            raise checked.failure
        self.has_replied = True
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
            is_held=self._is_held,
            server=self.server,
        )

    async def _send(self, request: Request) -> object:
        """Stream the reply if someone is reading and may see it."""
        stream, model = self._scope.execution.stream, self._model
        if not stream or self._is_held or self._conversation_id != ROOT:
            return await call_within(partial(model.complete, request), model.timeout)
        thinking, is_current = ThinkingFilter(), True

        def on_text(piece: str) -> None:
            if is_current and (text := thinking.add(piece)):
                stream.add_text(self._scope.name, text)

        try:
            return await call_within(partial(model.stream, request, on_text), model.timeout)
        finally:
            is_current = False  # a model may go on after its timeout

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        if self._scope.planned.task.output_guardrails:  # no guardrail has checked the partial text
            return Diagnosis(failure.replace(partial_text=None))
        return Diagnosis(without_thinking(failure))


class _ModelLadder(JournaledLadder[ModelReplied]):
    """Records each attempt with what the journal lacks of its request."""

    def __init__(
        self, scope: TaskScope, recovery: Recovery, conversation_id: str, note: Note, window: ContextWindow
    ) -> None:
        super().__init__(scope, recovery, conversation_id)
        self._sent, self._window = note, window

    async def record(self, rung: Rung[ModelReplied], failed: AttemptFailed) -> None:
        if not (failed.usage.model_calls and isinstance(rung, _ModelRung)):  # no request was made
            await super().record(rung, failed)
            return
        shrunk = {"clipped_to": self._window.clipped_to, "dropped_turns": self._window.dropped_turns}
        await self.record_sent(failed, correction=rung.sent_correction, **shrunk)

    async def record_sent(
        self, event: ModelReplied | AttemptFailed, *extra: JournalEvent, **attempt: object
    ) -> None:
        def decide(run: RunState) -> list[JournalEvent]:
            sent = self._sent.to_record(run, **attempt)
            return [with_fields(event, sent=sent) if sent else event, *extra]

        await self._scope.execution.owner.write(decide)


async def call_model(
    scope: TaskScope,
    conversation_id: str,
    role: str,
    models: Sequence[Model],
    recovery: Recovery,
    request: Request,
    note: Note,
    *extra: JournalEvent,
    may_shrink: bool = True,
) -> None:
    """Record the next reply together with `extra`. If no model fits the context, shrink it and ask again."""
    earlier = scope.execution.earlier if conversation_id == ROOT else EarlierTurns()
    window = ContextWindow(earlier, request.messages, scope.state.conversations[conversation_id])
    while True:
        request = with_fields(request, messages=await scope.with_bytes(window.messages))
        ladder = _ModelLadder(scope, recovery, conversation_id, note, window)
        rungs = [_ModelRung(scope, conversation_id, model, request) for model in models]
        try:
            outcome = await ladder.climb(rungs)
            break
        except Failure as failure:
            overflowed = any(each.kind is Kind.CONTEXT_OVERFLOW for each in ladder.failures)
            may_help = overflowed and recovery.clip and failure.category is not Category.SEVERE
            if not (may_help and may_shrink and window.shrink()):
                error = AgentExecutionError(failure, ladder.account())
                error.agent_role = role
                raise error from None

    replied, clipped_to, dropped = outcome.value, window.clipped_to, window.dropped_turns
    if outcome.degraded or clipped_to or dropped:
        replied = replace(replied, fallback=outcome.degraded, clipped_to=clipped_to, dropped_turns=dropped)
    correction = next(rung.sent_correction for rung in rungs if rung.has_replied)
    await ladder.record_sent(replied, *extra, correction=correction)
    for meter in scope.execution.meters:
        meter.check_enforceable()
