"""One call of a user's function: on the ladder, recorded, and never a side effect twice."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dalsegno.engine.attempts import JournaledLadder, MeasuredRung
from dalsegno.engine.job import Job
from dalsegno.errors import OutcomeUnknownError, StoreError, ToolExecutionError
from dalsegno.failures import Failure, Kind, is_refusal
from dalsegno.journal.decisions import follow_up
from dalsegno.journal.facts import CallFinished, CallSettled, CallStarted, Fact
from dalsegno.journal.log import Journal
from dalsegno.journal.state import Call, RunState
from dalsegno.journal.view import unsettled_call
from dalsegno.recovery import Recovery
from dalsegno.recovery.ladder import Diagnosis, diagnose_tool
from dalsegno.runtime.clock import seconds
from dalsegno.runtime.threads import call_within, run_sync
from dalsegno.spec.shapes import Misfit
from dalsegno.spec.tools import AnyTool


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """A call, ready to be made.

    Attributes:
        values: The arguments as the function takes them.
        shown: The same as JSON data, for people.
        is_on_record: Whether the journal has these arguments already, in the model's reply.
    """

    call: Call
    tool: AnyTool
    values: Mapping[str, Any]
    shown: dict[str, Any]
    signature: str
    key: str
    is_on_record: bool = False
    keeps_result: bool = True


class _AlreadyDone(BaseException):
    """An earlier attempt's result has arrived after all."""


class _ToolRung(MeasuredRung[CallFinished]):
    """A tool with no side effect to keep track of."""

    def __init__(self, job: Job, invocation: Invocation, tool: AnyTool) -> None:
        self.name = tool.name
        self._job, self._invocation, self._tool, self._call = job, invocation, tool, invocation.call
        self._about: dict[str, Any] = {
            "task": job.name,
            "call": invocation.call.id,
            "tool": invocation.tool.name,
            "fallback": None if tool is invocation.tool else tool.name,
            "signature": invocation.signature,
        }

    async def prepare(self) -> None:
        self._job.checkpoint()
        context = partial(self._job.context, self._invocation.key, self._call.attempts + 1)
        self._function = self._tool.signature.applied(self._invocation.values, context)
        self.begin()

    async def attempt(self) -> CallFinished:
        value = await call_within(self._function, seconds(self._tool.timeout), on_late=self._on_late)
        return self._finished(value)

    def _finished(self, value: object) -> CallFinished:
        result = self._tool.signature.returns.dump(value) if self._invocation.keeps_result else None
        return CallFinished(**self._about, result=result, seconds=self.seconds)

    def _on_late(self, value: object) -> None:
        """Nobody is waiting for it, and nothing depends on knowing."""

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        if isinstance(error, Misfit):
            wanted = self._tool.signature.returns.name
            fault = "can't be stored" if wanted == "Any" else f"is not valid as {wanted}"
            failure = Failure(Kind.MALFORMED_OUTPUT, f"Its result {fault} ({error}).", source=self.name)
        self.refused = is_refusal(error, failure)
        return diagnose_tool(error, failure, idempotent=self._tool.idempotent)


class _EffectRung(_ToolRung):
    """A tool with a side effect. Its intent is on disk first, and only a refusal takes it back."""

    async def prepare(self) -> None:
        await super().prepare()
        invocation, owner = self._invocation, self._job.execution.owner
        intent = CallStarted(
            **self._about,
            key=invocation.key,
            repeatable=self._tool.idempotent,
            arguments=None if invocation.is_on_record else invocation.shown,
        )

        def intend(_: RunState) -> Sequence[Fact]:
            if self._call.result:
                raise _AlreadyDone
            self._job.checkpoint()
            return [intent]

        try:
            await owner.write(intend)
            await owner.journal.refresh()  # a process that stalled in that write may have been replaced
        except asyncio.CancelledError:  # the write goes through, but we know that the tool never ran
            await owner.write(self._withdraw)
            raise
        owner.check_epoch()
        self._attempt = self._call.attempts

    def _withdraw(self, _: RunState) -> Sequence[Fact]:
        withdrawal = CallSettled(task=self._job.name, call=self._call.id, done=False, by="dalsegno")
        return [withdrawal] if self._call.is_unsettled else []

    def _on_late(self, value: object) -> None:
        """Runs in a thread, perhaps long after the run has ended. The result settles the call."""

        def settle(run: RunState) -> Sequence[Fact]:
            call = run.calls[self._call.id]
            if call.result or call.attempts != self._attempt:
                return []
            return [replace(self._finished(value), late=True), *follow_up(run, call, by="a late result")]

        if not self._tool.idempotent:  # or it would change the key of the model's next try
            with suppress(StoreError, Misfit):  # then the call stays unsettled, and a person is asked
                store = self._job.execution.owner.journal.store
                run_sync(Journal.load(store, self._job.run.run_id).write(settle))


async def perform(job: Job, invocation: Invocation, recovery: Recovery, *along: Fact) -> None:
    """See to it that the call has a result. If it is made now, `along` shares the result's commit.

    Raises:
        OutcomeUnknownError: It may have had its effect.
        ToolExecutionError: It failed, and had none.
    """
    call, tool = invocation.call, invocation.tool
    if call.result:
        return
    if call.is_unsettled:
        raise outcome_unknown(call)
    rungs = [
        (_EffectRung if each.undo or not each.idempotent else _ToolRung)(job, invocation, each)
        for each in tool.chain
    ]
    ladder: JournaledLadder[CallFinished] = JournaledLadder(
        job, tool.recovery or recovery, call.scope, call.id
    )
    try:
        outcome = await ladder.climb(rungs)
    except _AlreadyDone:
        return
    except Failure as failure:
        if call.result:
            return
        if call.is_unsettled:
            raise outcome_unknown(call, failure) from None
        raise ToolExecutionError(
            failure, ladder.account(), tool_name=tool.name, tool_input=invocation.shown
        ) from None
    await job.record(outcome.value, *along)


def outcome_unknown(call: Call, failure: Failure | None = None) -> OutcomeUnknownError:
    open_call = unsettled_call(call)
    name = open_call.tool_name
    failure = failure or call.last_failure
    if failure is None or failure.kind is not Kind.OUTCOME_UNKNOWN:
        failure = Failure(Kind.OUTCOME_UNKNOWN, "It was started, and no result was recorded.", source=name)
    problem = f"{name!r} (call {call.id}) may or may not have taken effect. {failure.message}"
    return OutcomeUnknownError(failure, problem, tool_name=name, tool_input=open_call.arguments)
