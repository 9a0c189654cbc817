"""What the runner needs for a turn: how it starts, and what its agent sees first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from dalsegno.engine.context_window import EarlierTurns
from dalsegno.engine.program import Program, ResumeOptions
from dalsegno.engine.runner import NewRun
from dalsegno.engine.task_list import TaskList
from dalsegno.engine.task_scope import Execution
from dalsegno.engine.turns import ChatTurn, TurnReader, keys_in_doubt
from dalsegno.errors import RunBusyError, RunMismatchError, TaskExecutionError
from dalsegno.failures.secrets import collect_values
from dalsegno.journal import decisions, endings, threads, view
from dalsegno.journal.codec import leaf_texts
from dalsegno.journal.events import JournalEvent, RunStarted, TurnClosed
from dalsegno.journal.log import Journal
from dalsegno.journal.state import RunState
from dalsegno.outputs import ExitReason, Status
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import in_thread
from dalsegno.spec.data import digest
from dalsegno.spec.plan import Plan
from dalsegno.validation import Validator


@dataclass(frozen=True, kw_only=True)
class NewTurn(NewRun):
    earlier: Sequence[ChatTurn] = ()
    keeps_cancel: ClassVar[bool] = True

    def event(self, program: Program, owner: str | None) -> RunStarted:
        """The index sees one run at a time, so a turn records the earlier secrets that it quotes."""
        texts = [*leaf_texts(self.inputs), *self.labels, *self.labels.values()]
        known = {secret for turn in self.earlier for secret in turn.secrets}
        quoted = sorted(secret for secret in known if any(secret in text for text in texts))
        return replace(super().event(program, owner), is_turn=True, quoted_secrets=tuple(quoted))

    def check(self, run: RunState, program: Program) -> None:
        if run.start.labels.get("message_id") != self.labels["message_id"]:
            raise RunBusyError(
                f"Another message has just taken the turn {run.run_id!r}. Send this one after its reply."
            )
        if digest(self.inputs) != digest(run.start.inputs):
            raise RunMismatchError(
                f"The message_id {self.labels['message_id']!r} was used for another text or other files in "
                "this thread. Give each message an id of its own."
            )


class ChatProgram(TaskList):
    """One task, whose agent sees the earlier turns of the thread."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        tools = plan.resolved_agents[0].tools
        self.turns = TurnReader(
            {name for name, each in tools.items() if each.review and each.review.when == "after"}
        )

    def accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return super().accept({"files": [], **inputs})

    def check_options(self, options: ResumeOptions, problems: Validator) -> None:
        super().check_options(options, problems)
        if options.from_task or options.on_change == "redo":
            problems.add("A chat's turn can't be redone, since later turns build on it. Send a new message.")

    async def execute(self, execution: Execution) -> TaskExecutionError | None:
        journal = execution.owner.journal
        if journal.state.start.is_turn:
            run_id = journal.state.run_id
            turns = await in_thread(self.turns.read, journal.store, threads.thread_of(run_id))
            collect_values(secret for turn in turns for secret in turn.secrets)
            execution = replace(execution, earlier=self._earlier(turns, threads.turn_number(run_id)))
        error = await super().execute(execution)
        if error and journal.state.start.is_turn:
            thread = journal.state.start.labels["thread"]
            error.then = f"go on with chat.resume({thread!r})"
            if not journal.state.unsettled:  # a settled turn waits for its resume
                error.then += ", or send the next message"
        return error

    def _earlier(self, turns: Sequence[ChatTurn], number: int) -> EarlierTurns:
        """A thread only grows, so what did not fit this model at the last turn is not tried again."""
        before = [turn for turn in turns if threads.turn_number(turn.run_id) < number]
        deleted = number - 1 - len(before)
        is_same_model = bool(before) and before[-1].model == self.definition["agents"][0]["model"]
        too_old = max(before[-1].dropped_turns - deleted, 0) if is_same_model else 0
        earlier = self.turns.earlier(before[too_old:], left_out=deleted + too_old)
        return replace(earlier, keys_in_doubt=keys_in_doubt(before))


async def close_turn(journal: Journal) -> None:
    """Make sure that a turn can never go on, so that the next may begin. Raises `RunBusyError`."""

    def decide(run: RunState) -> Sequence[JournalEvent]:
        if run.is_complete or run.is_closed:
            return []
        if run.unsettled:
            raise _busy(run, "has a call with an unknown outcome. Settle it, resume the turn")
        now = current_clock().now()
        ending = None if run.ending else endings.implied_ending(run, now)
        if not (run.ending or ending):
            if run.status is Status.WAITING:
                raise _busy(run, "waits for a review or a resume. Decide and resume it, or cancel it")
            ending = endings.finished(run, ExitReason.ERROR, view.why_interrupted(run), escalate=True)
        last = ending or run.ending
        events: list[JournalEvent] = [*decisions.expiries(run, now)]
        if ending:
            events.append(ending)
        may_have_effects = any(call.intent for call in run.calls.values())
        if last and not may_have_effects:  # a turn with side effects stays escalated
            events += endings.dismissal(run, last, "the thread's next message")
        return [*events, TurnClosed()]

    await journal.write_unowned(decide)


def _busy(run: RunState, reason: str) -> RunBusyError:
    return RunBusyError(f"The thread's last turn, run {run.run_id!r}, {reason}, and then send the message.")
