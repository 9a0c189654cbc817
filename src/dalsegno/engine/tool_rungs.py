"""Make one attempt at a tool: record its intent, call it, and diagnose its failure."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from inspect import isawaitable
from typing import Any

from dalsegno.context_vars import Setting
from dalsegno.engine.attempts import MeasuredRung
from dalsegno.engine.call_reviews import is_approved
from dalsegno.engine.invocations import Invocation, NoEffect
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import StoreError
from dalsegno.failures import Failure, Kind
from dalsegno.files.file import FileChangedError
from dalsegno.files.references import using_files
from dalsegno.journal.codec import dumps
from dalsegno.journal.decisions import follow_up
from dalsegno.journal.events import (
    AttemptFailed,
    CallFinished,
    CallSettled,
    CallStarted,
    JournalEvent,
    KeyExpired,
)
from dalsegno.journal.log import Journal
from dalsegno.journal.state import Call, RunState
from dalsegno.recovery import Recovery
from dalsegno.recovery.ladder import Diagnosis, Move, diagnose_tool
from dalsegno.runtime.clock import current_clock, seconds
from dalsegno.runtime.daemons import start_daemon
from dalsegno.runtime.futures import Promise
from dalsegno.runtime.threads import Overdue, call_within, in_thread, run_sync
from dalsegno.spec.content import is_partial
from dalsegno.spec.context import Context, WatchedContext
from dalsegno.spec.inner_effects import InnerEffect, done_and_begun, effects_inside, refused_too_late
from dalsegno.spec.interception import RunningTool, running_call
from dalsegno.spec.nested_effects import NestedEffects, enclosing_attempt
from dalsegno.spec.recorded_schemas import schema_to_record
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError

_NOTHING = nullcontext()
_STALL = 0.02  # seconds. An owner is replaced only after it has been silent for far longer
_MAY_HAVE_ACTED = (Kind.TIMEOUT, Kind.CONNECTION_LOST, Kind.OVERLOADED, Kind.MALFORMED_OUTPUT)


class AttemptWithheld(BaseException):
    """The attempt is not made: an earlier one's result has arrived, or its outcome has become unknown."""


class ToolRung(MeasuredRung[CallFinished]):
    """Attempts a tool that can have no side effect of its own."""

    _nested: NestedEffects | None = None

    def __init__(self, scope: TaskScope, invocation: Invocation, tool: AnyTool, recovery: Recovery) -> None:
        self.name = tool.name
        self._scope, self._invocation, self._tool, self._call = scope, invocation, tool, invocation.call
        self._recovery = recovery
        self._contexts: list[WatchedContext] = []
        self._about: dict[str, Any] = {
            "task": scope.name,
            "call": invocation.call.id,
            "tool": invocation.tool.name,
            "fallback": None if tool is invocation.tool else tool.name,
            "signature": invocation.signature,
        }

    async def prepare(self) -> None:
        self._scope.checkpoint()
        self._function = self._invocation.applied(self._tool, self._context)
        self.begin()

    async def attempt(self) -> CallFinished:
        self._scope.start_call(self._call)
        running_call.set(self._call.id)
        function = self._function
        del self._function  # it may refer to this rung, and a cycle would keep its arguments
        self._nested = NestedEffects(self._intend_nested) if self._tool.idempotent else None
        with RunningTool(self._tool, is_approved=is_approved(self._scope, self._call)):
            async with self._nested or _NOTHING:
                value = await call_within(function, seconds(self._tool.timeout), on_abandon=self._on_abandon)
        finished = self._finished(value)
        if self._scope.files.new:
            await in_thread(self._load_files, finished.result)
        return finished

    @property
    def _has_nested_effect(self) -> bool:
        return bool(self._nested and self._nested.names)

    async def _intend_nested(self) -> None:
        def intend(_: RunState) -> Sequence[JournalEvent]:
            return [] if self._call.is_unsettled else [self._intent(repeatable=False)]

        await self._scope.execution.owner.write(intend)

    def _intent(self, *, repeatable: bool) -> CallStarted:
        return CallStarted(
            **self._about,
            key=self._invocation.key,
            identity=self._invocation.identity,
            repeatable=repeatable,
            verifiable=self._tool.verify is not None,
            arguments=None if self._invocation.is_on_record else self._invocation.shown,
            result_schema=self._new_result_schema(),
        )

    def _new_result_schema(self) -> dict[str, Any] | None:
        """The schema by which a person would settle the call, unless the run has it from an earlier call."""
        output_type = None if self._call.request else self._scope.planned.output
        schema = schema_to_record(output_type or self._tool.signature.returns) or {}
        return None if schema == self._scope.run.result_schemas.get(self.name, {}) else schema

    def _load_files(self, result: Any) -> None:
        """Read a result's files now, so that one which is gone is this tool's failure."""
        table = self._scope.files
        try:
            for file in table.new_in(dumps(result)):
                table.add(file.loaded())
        except FileChangedError as error:
            raise SchemaError(str(error)) from None

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        tool = self._tool
        if isinstance(error, SchemaError):
            failure = Failure(
                Kind.MALFORMED_OUTPUT, f"Its result {tool.signature.returns.fault(error)}.", source=self.name
            )
        if self._nested and self._has_nested_effect:
            self.refused = False
            return Diagnosis(self._nested.unknown_outcome(failure))
        self.refused = self._call.is_unsettled  # by nested side effects, whose tools have all refused
        refusals = () if isinstance(error, SchemaError) else tool.refusal_types
        return diagnose_tool(error, failure, idempotent=tool.idempotent, refusals=refusals)

    def _context(self) -> Context:
        self._contexts.append(self._scope.context(self._invocation.key, self._call.attempts + 1))
        return self._contexts[-1]

    def _finished(self, value: object) -> CallFinished:
        result = self._invocation.stored(self._tool, value.result if isinstance(value, NoEffect) else value)
        about = {**self._about, "result": result.value, "details": result.details}
        finished = CallFinished(**about, seconds=self.seconds, partial=is_partial(value))
        has_intent = self._call.intent or self._tool.needs_intent
        is_read_only = has_intent and (isinstance(value, NoEffect) or self._has_only_read())
        return replace(finished, read_only=True) if is_read_only else finished

    def _has_only_read(self) -> bool:
        if self._tool.has_effect or self._call.used_key or self._has_nested_effect:
            return False
        return not any(context.key_was_read for context in self._contexts)

    def _on_abandon(self, outcome: Promise[Any]) -> None:
        self._scope.abandoned = outcome


class EffectRung(ToolRung):
    """Attempts a tool that may have a side effect. Its intent is written first. A refusal withdraws it."""

    def __init__(self, scope: TaskScope, invocation: Invocation, tool: AnyTool, recovery: Recovery) -> None:
        super().__init__(scope, invocation, tool, recovery)
        self._may_have_acted = bool(self._call.intent)
        self._effects_inside: list[InnerEffect] = []

    async def prepare(self) -> None:
        await self._scope.execution.guard.admit(self._invocation)
        await super().prepare()
        if not self._tool.idempotent and (enclosing := enclosing_attempt.get()):
            await enclosing.announce(self.name)
        owner, self._scope.has_only_read = self._scope.execution.owner, self._has_only_read
        try:
            began = time.time()  # which, unlike the monotonic clock, also counts a machine's sleep
            await owner.write(self._intend)
            if not 0 <= time.time() - began < _STALL:  # this process may have been replaced meanwhile
                await owner.journal.refresh()
        except asyncio.CancelledError:  # the write goes through, but we know that the tool never ran
            await owner.write(self._withdraw)
            raise
        owner.check_epoch()
        if self._call.result or (self._tool.idempotent and self._call.is_unsettled):
            raise AttemptWithheld

    async def attempt(self) -> CallFinished:
        self._effects_inside, outer = [], effects_inside.get()  # this run may be inside another's tool
        with (
            InnerEffect(self._tool, (), self._invocation.shown) if outer else _NOTHING,
            Setting(effects_inside, (*outer, self._effects_inside)),
        ):
            try:
                return await super().attempt()
            except asyncio.CancelledError:
                if self._effects_inside and self._call.is_unsettled:
                    with suppress(StoreError):
                        await self._scope.execution.owner.write(self._cut_off)
                raise
            except Exception:
                if self._tool.idempotent and self._call.is_unsettled and not self._has_nested_effect:
                    await self._scope.record(self._intent(repeatable=True))  # the nested tools all refused
                raise

    def _cut_off(self, _: RunState) -> Sequence[JournalEvent]:
        """No ladder reports an attempt that is cancelled, as by its task's timeout."""
        done, begun = done_and_begun(self._effects_inside)
        failed = AttemptFailed(
            task=self._scope.name,
            scope=self._call.conversation_id,
            call=self._call.id,
            failure=Failure(Kind.OUTCOME_UNKNOWN, "It was cut off before its end.", source=self.name),
            move=Move.GIVE_UP,
            seconds=self.seconds,
            done_inside=done,
            begun_inside=begun,
        )
        return [] if self._call.result else [failed]

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        diagnosis = super().diagnose(error, failure)
        self.done_inside, self.begun_inside = done_and_begun(self._effects_inside)
        if diagnosis.is_refusal and self._effects_inside and not self._tool.idempotent:
            diagnosis = Diagnosis(refused_too_late(failure, self._effects_inside))
        if diagnosis.is_refusal and not self._tool.idempotent and (enclosing := enclosing_attempt.get()):
            enclosing.withdraw(self.name)
        self.used_key = self._tool.idempotent and not self._has_only_read()
        self.refused = diagnosis.is_refusal or (self._has_only_read() and not isinstance(error, Overdue))
        if self._tool.verify and self._call.recent_attempts.get(self.name, 0) >= self._recovery.attempts:
            diagnosis = replace(diagnosis, may_retry=False)  # it has made some of them on earlier climbs
        self._may_have_acted |= not self.refused and diagnosis.failure.kind in _MAY_HAVE_ACTED
        self._may_have_acted |= self._has_doubt_among(self._scope.state.earlier_calls)
        # Only this tool's provider knows the key, so a fallback could have the effect a second time.
        return (
            replace(diagnosis, may_fall_back=False) if self.used_key and self._may_have_acted else diagnosis
        )

    def _intend(self, _: RunState) -> Sequence[JournalEvent]:
        if self._call.result:
            return []
        self._scope.checkpoint()
        intent = self._intent(repeatable=self._tool.idempotent)
        if not self._has_key_expired():
            return [intent]
        return [*([] if self._call.intent else [intent]), KeyExpired(task=intent.task, call=intent.call)]

    def _has_key_expired(self) -> bool:
        """Whether the key is past its lifetime while an attempt with it has no result.

        That attempt may belong to an earlier call, which the model is trying again.
        """
        task, key, lifetime = self._scope.state, self._invocation.key, self._tool.idempotent_for
        if lifetime is None or key not in task.key_first_used:
            return False
        is_in_doubt = self._has_doubt_among([*task.earlier_calls, *task.calls])
        return is_in_doubt and current_clock().now() - task.key_first_used[key] >= seconds(lifetime)

    def _has_doubt_among(self, calls: Sequence[Call]) -> bool:
        """Whether one of these calls may have reached the provider with this key, and left no result."""
        return any(c.intent and c.intent.key == self._invocation.key and not c.result for c in calls)

    def _withdraw(self, _: RunState) -> Sequence[JournalEvent]:
        withdrawal = CallSettled(task=self._scope.name, call=self._call.id, done=False, by="dalsegno")
        is_only_attempt = self._call.tries_in_doubt == 1 and not self._call.last_failure
        is_ours = self._call.intent_owner == self._scope.execution.owner.token
        return [withdrawal] if is_ours and is_only_attempt and not self._call.result else []

    def _on_abandon(self, outcome: Promise[Any]) -> None:
        super()._on_abandon(outcome)
        if self._tool.idempotent:  # a late result would change the key of the model's next try
            return
        ended: Future[None] = Future()
        self._scope.execution.owner.keep_alive_until(self._call.id, ended)
        record = partial(self._record_late, self._call.attempts, outcome, ended)
        in_context = partial(copy_context().run, record)
        outcome.add_done_callback(
            lambda _: ended.set_result(None) if outcome.exception() is not None else start_daemon(in_context)
        )

    def _record_late(self, attempt: int, outcome: Promise[Any], ended: Future[None]) -> None:
        """Settle the call with a late result. This runs in a thread, perhaps long after the run has ended."""
        undone = self._scope.undone_by(self._call)

        def settle(run: RunState) -> Sequence[JournalEvent]:
            call = run.calls[self._call.id]
            if call.result or call.attempts != attempt:
                return []
            finished = replace(self._finished(outcome.result()), late=True)
            return [finished, *follow_up(run, call, by="a late result"), *undone]

        try:
            with suppress(StoreError, SchemaError):  # then the call stays unsettled
                if not isawaitable(outcome.result()):
                    journal = Journal.load(self._scope.execution.owner.journal.store, self._scope.run.run_id)
                    with using_files(journal.files):
                        run_sync(journal.write(settle))
        finally:
            ended.set_result(None)
