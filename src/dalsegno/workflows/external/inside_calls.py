"""The calls of an agent that runs inside a step. They are no steps, but loops and repeats are watched."""

from __future__ import annotations

import asyncio
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from dalsegno.engine.invocations import NoEffect
from dalsegno.engine.prompts import call_failed, repeated
from dalsegno.engine.tool_calls import may_have_effect
from dalsegno.failures import classify
from dalsegno.journal.codec import as_text
from dalsegno.journal.envelopes import own_result
from dalsegno.journal.events import INSIDE
from dalsegno.models import Message, ToolCall
from dalsegno.recovery.ladder import Diagnosis, diagnose_tool
from dalsegno.recovery.repeats import RepeatKind
from dalsegno.recovery.tool_failures import UnmetCall, remedy_for
from dalsegno.runtime.clock import seconds
from dalsegno.runtime.threads import call_within
from dalsegno.spec.content import is_partial
from dalsegno.spec.inner_effects import InnerEffect
from dalsegno.spec.interception import RunningTool
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows.external.conduct import Conduct
from dalsegno.workflows.external.model_step import ModelCall, recorded_reply
from dalsegno.workflows.external.side_effects import Effect, SideEffects
from dalsegno.workflows.external.tool_step import ToolOutcome
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.steps import StepRequest


class InsideCalls:
    """Nobody can review a repeat inside a step, so none is made."""

    def __init__(self, conduct: Conduct, effects: SideEffects) -> None:
        self._conduct, self._effects = conduct, effects
        self._one_at_a_time = asyncio.Lock()  # not the `Try`'s, since a call may run a delegate
        self._thread_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def ask(self, call: ModelCall, inside: InsideStep) -> Message:
        assert inside.scope
        self._conduct.check_turns(call)
        self._conduct.before_request(call)
        conversation_id = INSIDE + secrets.token_hex(4)
        await call.make(inside.scope, conversation_id)
        reply = recorded_reply(inside.scope, conversation_id)
        self._conduct.after_reply(call, reply)
        return reply

    async def call(self, call: ToolCall, step: StepRequest, inside: InsideStep) -> ToolOutcome:
        """Make a framework's call. Only a refusal is told to the model: any other error is the step's."""
        tool, arguments = step.planned.handler, step.planned.arguments
        assert tool
        assert arguments
        self._conduct.claim(call)
        effect = Effect(arguments.identity(tool.name), call.id, self._conduct.latest_reply)
        async with self._one_at_a_time if _is_made_once(tool) else nullcontext():
            if earlier := self._repeated(tool, effect, inside):
                return ToolOutcome(earlier.result, repeated(as_text(own_result(earlier.result))))
            inside.check_call(tool)
            try:
                with self._making(tool, effect, inside):
                    effect.result = await _plain_call(tool, arguments, inside)
            except Exception as error:
                if not (diagnosis := _diagnosed(error, tool)).is_refusal:
                    raise
                return ToolOutcome(None, call_failed(diagnosis.failure), True, diagnosis.failure)
        return ToolOutcome(effect.result)

    def call_own(self, tool: AnyTool, identity: str, make: Callable[[], Any], inside: InsideStep) -> Any:
        """Make a call for a loop of the user's own, which gets the result or the error as it is."""
        effect = Effect(identity)

        async def call_async() -> Any:
            async with self._locks[identity]:
                if not (earlier := self._repeated(tool, effect, inside)):
                    with self._making(tool, effect, inside):
                        effect.result = await make()
                return (earlier or effect).result

        if tool.is_async:
            return call_async()
        with self._thread_locks[identity]:
            if not (earlier := self._repeated(tool, effect, inside)):
                with self._making(tool, effect, inside):
                    effect.result = make()
            return (earlier or effect).result

    def _repeated(self, tool: AnyTool, effect: Effect, inside: InsideStep) -> Effect | None:
        """Return the effect that this one would repeat. If that is in doubt, raise its error."""
        assert inside.scope
        if (repeat := self._effects.find_repeat(inside.scope.run, effect)) is None:
            return None
        earlier, kind = repeat
        if earlier.error:
            raise earlier.error
        if kind is not RepeatKind.DUPLICATE:
            inside.note_undone(
                f"The model asked again for the same call of {tool.name!r}, which was not made again."
            )
        return earlier

    @contextmanager
    def _making(self, tool: AnyTool, effect: Effect, inside: InsideStep) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            diagnosis = _diagnosed(error, tool)
            if tool.idempotent or diagnosis.is_refusal:
                remedy = remedy_for([diagnosis.failure.kind], is_read_only=not may_have_effect(tool))
                self._conduct.note_refusal(UnmetCall(tool.name, effect.identity, remedy, ()))
            else:
                effect.error = error
                self._effects.add(effect)
                inside.note_undone(f"A call of {tool.name!r} failed, and may or may not have taken effect.")
            raise
        if _is_made_once(tool):
            self._effects.add(effect)
        self._conduct.note_success(tool.name, effect.identity)


def _is_made_once(tool: AnyTool) -> bool:
    return may_have_effect(tool) and not tool.allow_repeats


def _diagnosed(error: Exception, tool: AnyTool) -> Diagnosis:
    return diagnose_tool(error, classify(error), idempotent=tool.idempotent, refusals=tool.refusal_types)


async def _plain_call(tool: AnyTool, arguments: Arguments, inside: InsideStep) -> Any:
    assert inside.scope
    with RunningTool(tool), InnerEffect(tool, (), arguments.data) as noted:
        function = tool.signature.applied(arguments.values, inside.scope.context)
        value = await call_within(function, seconds(tool.timeout))
        if isinstance(value, NoEffect):
            noted.withdraw()
    if is_partial(value):
        inside.note_undone(f"The result of {tool.name!r} was left out.")
    return tool.signature.returns.dump(value.result if isinstance(value, NoEffect) else value)
