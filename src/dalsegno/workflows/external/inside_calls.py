"""The calls of an agent that runs inside a step. They are no steps, but loops and repeats are watched."""

from __future__ import annotations

import asyncio
import inspect
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dalsegno.engine.invocations import NoEffect
from dalsegno.engine.prompts import call_failed, repeated
from dalsegno.engine.tool_calls import may_have_effect
from dalsegno.failures import Failure, classify
from dalsegno.journal.codec import as_text
from dalsegno.journal.envelopes import own_result
from dalsegno.models import Message, ToolCall
from dalsegno.recovery.ladder import Diagnosis, diagnose_tool
from dalsegno.recovery.tool_failures import UnmetCall, remedy_for
from dalsegno.runtime.clock import seconds
from dalsegno.runtime.threads import call_within
from dalsegno.spec.content import is_partial
from dalsegno.spec.interception import as_running_tool
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows.external.conduct import Conduct
from dalsegno.workflows.external.model_step import ModelCall, recorded_reply
from dalsegno.workflows.external.tool_step import ToolOutcome
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.step_run import left_undone
from dalsegno.workflows.steps import StepRequest

_REPEAT = "The model asked again for the same call of {!r}, which was not made again."


class InsideCalls:
    """Nobody can review a repeat inside a step, so none is made."""

    def __init__(self, conduct: Conduct) -> None:
        self._conduct, self._lock = conduct, asyncio.Lock()
        self._made: dict[str, tuple[ToolOutcome, tuple[str, int]]] = {}

    async def ask(self, call: ModelCall, inside: InsideStep) -> Message:
        assert inside.scope
        self._conduct.before_request(call)
        conversation_id = f"inside-{secrets.token_hex(4)}"
        await call.make(inside.scope, conversation_id)
        reply = recorded_reply(inside.scope, conversation_id)
        self._conduct.after_reply(call, reply)
        return reply

    async def call(self, call: ToolCall, step: StepRequest, inside: InsideStep) -> ToolOutcome:
        tool, arguments, scope = step.planned.handler, step.planned.arguments, inside.scope
        assert tool
        assert arguments
        assert scope
        self._conduct.claim(call)
        if tool.allow_repeats or not may_have_effect(tool):
            return await self._call(tool, step, inside)
        identity, asked = arguments.identity(tool.name), (call.id, self._conduct.turns)
        async with self._lock:
            if identity not in self._made:
                outcome = await self._call(tool, step, inside)
                if not outcome.is_error:
                    self._made[identity] = outcome, asked
                return outcome
        earlier, first_asked = self._made[identity]
        if not (call.id and asked == first_asked):
            await scope.record(left_undone(scope.name, _REPEAT.format(tool.name)))
        return replace(earlier, text=repeated(as_text(own_result(earlier.data))))

    async def _call(self, tool: AnyTool, step: StepRequest, inside: InsideStep) -> ToolOutcome:
        outcome = await _plain_call(tool, step, inside)
        if outcome.failure:
            self._conduct.note_refusal(_unmet(tool, step.signature, outcome.failure))
        else:
            self._conduct.note_success(step.subject, step.signature)
        return outcome


class OwnCalls:
    """The calls that a loop of the user's own makes inside a step. It gets each result or error as it is."""

    def __init__(self, conduct: Conduct) -> None:
        self._conduct = conduct
        self._thread_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._results: dict[str, Any] = {}
        self._doubts: dict[str, Exception] = {}

    def call(self, tool: AnyTool, identity: str, make: Callable[[], Any], inside: InsideStep) -> Any:
        async def call_async() -> Any:
            async with self._locks[identity]:
                if not self._is_repeat(tool, identity, inside):
                    with self._noting(tool, identity, inside):
                        self._results[identity] = await make()
                return self._results[identity]

        if inspect.iscoroutinefunction(tool.function):
            return call_async()
        with self._thread_locks[identity]:
            if not self._is_repeat(tool, identity, inside):
                with self._noting(tool, identity, inside):
                    self._results[identity] = make()
            return self._results[identity]

    def _is_repeat(self, tool: AnyTool, identity: str, inside: InsideStep) -> bool:
        """The repeat of a side effect that is in doubt raises that call's error."""
        if identity in self._doubts:
            raise self._doubts[identity]
        is_repeat = tool.has_effect and not tool.allow_repeats and identity in self._results
        if is_repeat:
            inside.reports_of_undone_work.append(lambda: [_REPEAT.format(tool.name)])
        return is_repeat

    @contextmanager
    def _noting(self, tool: AnyTool, identity: str, inside: InsideStep) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            diagnosis = _diagnosed(error, tool)
            if tool.idempotent or diagnosis.is_refusal:
                self._conduct.note_refusal(_unmet(tool, identity, diagnosis.failure))
            else:
                self._doubts[identity] = error
                doubt = f"A call of {tool.name!r} failed, and may or may not have taken effect."
                inside.reports_of_undone_work.append(lambda: [doubt])
            raise
        self._conduct.note_success(tool.name, identity)


def _diagnosed(error: Exception, tool: AnyTool) -> Diagnosis:
    return diagnose_tool(error, classify(error), idempotent=tool.idempotent, refusals=tool.refusal_types)


def _unmet(tool: AnyTool, signature: str, failure: Failure) -> UnmetCall:
    remedy = remedy_for([failure.kind], is_read_only=not may_have_effect(tool))
    return UnmetCall(tool.name, signature, remedy, ())


async def _plain_call(tool: AnyTool, step: StepRequest, inside: InsideStep) -> ToolOutcome:
    """Make a plain call. Only a refusal is told to the model: any other error is the outer step's."""
    arguments, scope = step.planned.arguments, inside.scope
    assert arguments
    assert scope
    inside.check_call(tool)
    try:
        with as_running_tool(tool):
            value = await call_within(
                tool.signature.applied(arguments.values, scope.context), seconds(tool.timeout)
            )
    except Exception as error:
        diagnosis = _diagnosed(error, tool)
        if not diagnosis.is_refusal:
            raise
        return ToolOutcome(text=call_failed(diagnosis.failure), is_error=True, failure=diagnosis.failure)
    if is_partial(value):
        inside.reports_of_undone_work.append(lambda: [f"The result of {tool.name!r} was left out."])
    return ToolOutcome(tool.signature.returns.dump(value.result if isinstance(value, NoEffect) else value))
