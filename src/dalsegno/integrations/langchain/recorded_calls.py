"""Record the side effects of an agent that has a checkpointer. Each is a run of one step.

The run's id comes from the turn and the call, so going on from any checkpoint of the turn finds it again.
"""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import count
from os import PathLike, fspath
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall

from dalsegno.engine.program import ResumeOptions
from dalsegno.engine.run_options import checked_labels
from dalsegno.engine.runner import NewRun
from dalsegno.engine.unknown_outcomes import CURES, SETTLE_THE_REST, outcome_unknown
from dalsegno.errors import OutcomeUnknownError, RunBusyError, TaskExecutionError, ToolExecutionError
from dalsegno.failures import Failure, Kind, redact
from dalsegno.integrations.langchain.checkpoints import Thread
from dalsegno.integrations.langchain.ladder import HAS_TWIN, NO_PERSON_NEXT_TIME, advice
from dalsegno.integrations.langchain.tool_attempts import PendingCall
from dalsegno.integrations.langchain.tool_results import add_label
from dalsegno.integrations.langchain.tool_steps import ToolStep
from dalsegno.integrations.langchain.transcript import left_calls
from dalsegno.journal import view
from dalsegno.journal.locations import Location, printable_location
from dalsegno.journal.log import Journal
from dalsegno.outputs import EnsembleOutput, Need
from dalsegno.runtime.threads import in_thread
from dalsegno.spec.data import digest
from dalsegno.spec.interception import interceptor
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows.external import NoEffect, Session, ToolOutcome, current_host
from dalsegno.workflows.workflow import Workflow

PIPELINE = "langchain"

_GO_ON = "go on from the checkpoint with agent.invoke(None, config)"
_PAUSED = {"$paused": True}  # the result of a call that LangGraph interrupted
_POLL_EVERY = 0.1  # seconds, while another process makes the call


class _RecordedStep(ToolStep):
    """If the call is made here, the graph gets the very objects that it gave, or its interrupt."""

    made: Any = None
    signal: Exception | None = None

    @property
    def has_twin(self) -> bool:
        pending, verifier = self.pending, self.pending.options.verifier
        if verifier is None or verifier.signature.takes_context:
            return False
        return pending.transcript.has_twin(pending.call, verifier)

    def options(self) -> AnyTool:
        return replace(super().options(), verify=None) if self.has_twin else super().options()

    def begin(self) -> None:
        interceptor.set(None)  # the tool's own code is outside any workflow

    def stored(self, result: object, returned: object) -> Any:
        self.made = result
        return super().stored(result, returned)

    def paused(self, signal: Exception) -> Any:
        self.signal = signal
        return NoEffect(_PAUSED)


_step: ContextVar[_RecordedStep] = ContextVar("dalsegno_langchain_step")


async def _one_call() -> dict[str, Any]:
    outcome = await _step.get().of(Session(current_host("The call")))
    return {**vars(outcome), "failure": outcome.failure and outcome.failure.to_dict()}


class CallRecorder:
    def __init__(self, store: Location) -> None:
        self._workflow = Workflow(_one_call, name=PIPELINE, store=store)

    async def perform(self, thread: Thread, pending: PendingCall) -> Any:
        transcript, call = pending.transcript, pending.call
        turn = _turn_of(thread, await thread.origin(transcript.request_id, is_async=pending.is_async))

        def run_id_of(each: ToolCall) -> str:
            may_repeat = pending.options.allow_repeats
            number = transcript.times_asked_before(each, in_its_reply=may_repeat)
            since = [summary] if may_repeat and (summary := transcript.summary_id) else []
            return f"{turn}-{digest(transcript.signature(each), number, *since)[:12]}"

        step = _RecordedStep(pending, transcript.arguments(call).chosen)
        labels = {"thread_id": thread.id, "turn": turn, "tool": call["name"]}
        try:
            own = tuple(map(run_id_of, [call, *transcript.pending_effects]))
            await in_thread(self._check_settled, turn, own)
            for pauses in count():
                run_id = run_id_of(call) + f"-{pauses}" * bool(pauses)
                output = await self._run(run_id, step, labels)
                if step.signal:
                    raise step.signal
                if not output.is_complete:
                    raise _cancelled(output, call)
                if (data := output.parsed)["data"] != _PAUSED:
                    break
        except TaskExecutionError as error:
            raise _reworded(error, self._workflow.store, has_twin=step.has_twin) from None
        outcome = ToolOutcome(**{**data, "failure": data["failure"] and Failure.from_dict(data["failure"])})
        return add_label(step.made or step.for_the_graph(outcome), call, run_id=run_id)

    async def check_left_calls(
        self, error: TaskExecutionError, messages: Sequence[BaseMessage], is_async: bool
    ) -> None:
        """Explain a request that was refused since a new message has followed calls with no results."""
        thread = Thread.current()
        if not (thread and error.failure.kind is Kind.BAD_REQUEST and (left := left_calls(messages))):
            return
        calls, message = left
        names = ", ".join(dict.fromkeys(repr(redact(call["name"])[:64]) for call in calls))
        problem = f"A new message came while the model's call of {names} had no result."
        found = await thread.before(message.id, is_async=is_async)
        where = f"the checkpoint_id {found[0]!r}" if found else "the last checkpoint before that message"
        way_on = f"finish that turn with agent.invoke(None, config) from {where}, and send the message again"
        try:
            if found:
                await in_thread(self._check_settled, _turn_of(thread, found[1]), ())
        except OutcomeUnknownError as unknown:
            _reworded(unknown, self._workflow.store, has_twin=False)
            unknown.problem, unknown.then = f"{problem} {unknown.problem}", way_on
            raise unknown from None
        error.problem, error.advice = f"{problem} {error.problem}", way_on[0].upper() + way_on[1:]

    async def _run(self, run_id: str, step: _RecordedStep, labels: dict[str, str]) -> EnsembleOutput:
        """If another process is making the call, wait for its result."""
        _step.set(step)
        runner = await in_thread(self._workflow.runner)
        start = NewRun.accepted(runner.program, {}, labels=checked_labels(labels), goes_on_by=_GO_ON)
        while True:
            try:
                return await runner.run(run_id, start, ResumeOptions())
            except RunBusyError:
                await asyncio.sleep(_POLL_EVERY)

    def _check_settled(self, turn: str, own: tuple[str, ...]) -> None:
        """A model that is asked again may word the call differently, so an unknown outcome holds the turn."""
        runs = self._workflow.runs
        for run in runs.list(labels={"turn": turn}, need=Need.SETTLING):
            if not run.run_id.startswith(own):
                state = Journal.load(runs.store, run.run_id).state
                for call in state.unsettled:
                    error = outcome_unknown(call)
                    error.run_id, error.task_name = run.run_id, call.task
                    error.output = view.whole_output(state, is_owned=False)
                    raise error


def _turn_of(thread: Thread, origin: Sequence[str | None]) -> str:
    return f"lc-{digest(thread.id, *origin)[:16]}"


def _cancelled(output: EnsembleOutput, call: ToolCall) -> ToolExecutionError:
    failure = Failure(Kind.SEVERE, output.cause or "")
    error = ToolExecutionError(failure, output.cause, tool_name=call["name"], tool_input=call["args"])
    error.run_id, error.task_name, error.output = output.run_id, call["name"], output
    return error


def _reworded(error: TaskExecutionError, store: Location, *, has_twin: bool) -> TaskExecutionError:
    """Nobody resumes such a run but the agent."""
    error.then = _GO_ON
    if isinstance(error, OutcomeUnknownError):
        error.problem = error.problem.replace(CURES, HAS_TWIN if has_twin else f"{NO_PERSON_NEXT_TIME}.")
        location = printable_location(fspath(store)) if isinstance(store, str | PathLike) else ""
        option = location and f" --store {shlex.quote(location)}"
        first = (
            error.advice
            if error.advice == SETTLE_THE_REST
            else "Find out whether the call took effect, and say so"
        )
        error.advice = (
            f"{first} in the dashboard or with `dalsegno settle {error.run_id}{option} --done` or `--retry`"
        )
    else:
        error.advice = advice(error.failure) or error.advice
    return error
