"""Run one task, from its condition to its approved output."""

from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import Literal

from dalsegno.engine import checks, prompts
from dalsegno.engine.agent import AgentLoop
from dalsegno.engine.call_reviews import as_recorded, review_call
from dalsegno.engine.gates import ReviewQuestion, ask, ask_reviewer
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.meters import Stopwatch
from dalsegno.engine.results import tool_of
from dalsegno.engine.signals import Ended, Parked
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.tool_calls import perform
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import (
    ConstraintViolationError,
    GuardrailExecutionError,
    GuardrailViolationError,
    OutcomeUnknownError,
    OutputParsingError,
    TaskExecutionError,
)
from dalsegno.failures import Kind, redact
from dalsegno.journal.events import (
    Purpose,
    TaskDeclined,
    TaskDrafted,
    TaskFailed,
    TaskFinished,
    TaskSkipped,
)
from dalsegno.journal.state import Call, Draft, Phase
from dalsegno.outputs import Action
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.templates import render
from dalsegno.spec.tools import AnyTool

_REDO_HANDLER = (
    "The handler may have had a side effect, so it is not called again. Relax the check, or redo it with "
    "from_task={!r} and repeat_effects=True"
)


class TaskRun:
    def __init__(self, scope: TaskScope) -> None:
        self.scope = scope
        self._planned = scope.planned
        self._has_reminded = False

    async def run(self) -> None:
        """Work until the task is over. Raises a `TaskExecutionError`, `Parked` or `Ended` if it can't be."""
        try:
            await self._run_until_over()
        finally:
            self.scope.let_go()

    async def _run_until_over(self) -> None:
        scope = self.scope
        while not scope.state.is_over:
            try:
                await self._work()
            except Parked as parked:
                gates = scope.state.gates.values()  # delegates that overlap may each have opened one
                for gate in [parked.gate, *(g for g in gates if g.is_open and g is not parked.gate)]:
                    if await ask_reviewer(scope, gate):
                        break
                else:
                    raise
            except TaskExecutionError as error:
                if not await self.fail(error):
                    raise

    async def _work(self) -> None:
        scope = self.scope
        if scope.state.fallback_call:
            scope.stopwatch = Stopwatch(None)  # the fallback may be covering for the task's timeout
        try:
            await scope.timed(self._advance)
        except (Ended, Parked, TaskExecutionError) as reason:
            if not isinstance(reason, OutcomeUnknownError):
                await self._check_settled(may_verify=isinstance(reason, TaskExecutionError))
            raise

    async def _check_settled(self, *, may_verify: bool) -> None:
        """Raise if a call has an unknown outcome, as when time ran out inside a side effect."""
        if may_verify and self.scope.verify_latest:
            await self.scope.verify_latest()
        for call in self.scope.state.calls:
            if call.is_unsettled:
                raise outcome_unknown(call, tool=tool_of(self.scope.run, self._planned, call))

    async def _advance(self) -> None:
        """Take the next step that the journal does not have yet."""
        scope, state = self.scope, self.scope.state
        if state.phase is Phase.UNSTARTED:
            await self._start()
        elif state.draft:
            await self._review(state.draft)
        elif (product := await self._produce()) is None:
            return
        elif isinstance(product, TaskDrafted) and not self._planned.review_after:
            await scope.record(product, TaskFinished(task=scope.name))
        else:
            await scope.record(product)

    async def _start(self) -> None:
        scope = self.scope
        if await checks.should_run(scope):
            await checks.guard_input(scope)
            await scope.execution.record_start(self._planned.start())
        else:
            await scope.record(self._planned.start(), TaskSkipped(task=scope.name))

    async def _produce(self) -> TaskDrafted | TaskDeclined | None:
        """Run the agent, the handler or the fallback, and return the event that is still to be recorded."""
        scope, planned, state = self.scope, self._planned, self.scope.state
        work: Callable[[], Awaitable[TaskDrafted | None]]
        if state.fallback_call and planned.fallback:
            failure = Arguments({"failure": state.last_failure}, {}, {})
            return await self._call(state.fallback_call, planned.fallback, failure)
        if planned.handler and (call := state.handler_call):
            arguments = planned.handler_arguments(scope.execution.inputs)
            if not (planned.review_before or state.gates or call.intent):
                return await self._call(call, planned.handler, arguments)
            decision = await review_call(
                scope, planned.review_before, call, planned.handler, arguments, can_revise=False
            )
            arguments = as_recorded(scope, call, planned.handler, decision.edited or arguments)
            work = partial(self._call, call, planned.handler, arguments)
        else:
            decision = await ask(
                scope,
                planned.review_before,
                ReviewQuestion(gate="before", prompt=f"Run task {scope.name!r}?"),
            )
            work = self._run_agent
        if decision.action is Action.REJECT:
            return self._declined(planned.review_before, decision.text)
        return await work()

    def _declined(self, review: Review | None, reason: str) -> TaskDeclined:
        stops = (review or Review()).on_reject == "stop" and not self._planned.goes_on_if_rejected
        return TaskDeclined(task=self.scope.name, reason=reason, stops=stops)

    async def _call(self, call: Call, tool: AnyTool, arguments: Arguments) -> TaskDrafted | None:
        scope, planned = self.scope, self._planned
        role = "handler" if call is scope.state.handler_call else "fallback"
        invocation = Invocation(
            call=call,
            tool=tool,
            values=arguments.values,
            shown=arguments.data,
            signature=role,
            is_on_record=call.given == arguments.data,
            key=scope.key() if role == "handler" else scope.key(role),
        )
        is_checked = planned.output or planned.task.output_guardrails or planned.review_after
        finish = (
            [] if is_checked else [TaskDrafted(task=scope.name, call=call.id), TaskFinished(task=scope.name)]
        )
        await perform(scope, invocation, scope.execution.recovery, *finish)
        return None if scope.state.is_over else await checks.check_result(scope, call)

    @cached_property
    def _loop(self) -> AgentLoop:
        assert self._planned.resolved_agent
        return AgentLoop(self.scope, self._planned.resolved_agent)

    async def _run_agent(self) -> TaskDrafted:
        while True:
            text = await self._loop.answer()
            if await self._remind():
                continue
            try:
                drafted = await checks.check_reply(self.scope, text)
            except (OutputParsingError, GuardrailViolationError) as error:
                await self._loop.correct(error)
            else:
                self._loop.reset_mistakes()
                return drafted

    async def _remind(self) -> bool:
        """Check that the agent called its required delegates. Remind it once, and then raise."""
        resolved_agent, constraints = self._planned.resolved_agent, self._planned.task.constraints
        if not (resolved_agent and constraints):
            return False
        uncalled = {
            name: delegate.agent.role
            for name, delegate in resolved_agent.delegates.items()
            if delegate.agent.role in constraints.required and name not in self._loop.conversation.delegated
        }
        if uncalled:
            await self._loop.tell(Purpose.REMINDER, prompts.reminder(uncalled))
            if self._has_reminded:
                raise ConstraintViolationError(
                    [f"{role} was required, and never called" for role in uncalled.values()]
                )
            self._has_reminded = True
        return bool(uncalled)

    async def _review(self, draft: Draft) -> None:
        scope = self.scope
        question = ReviewQuestion(
            gate=f"draft-{draft.id}",
            prompt=f"Accept the output of task {scope.name!r}?",
            can_revise=draft.call is None and self._planned.resolved_agent is not None,
            read_edit=partial(checks.check_edit, scope, draft.call),
        )
        decision = await ask(scope, self._planned.review_after, question)
        if decision.action is Action.REVISE:
            await self._loop.tell(Purpose.REVISION, prompts.revision(decision.text))
        elif decision.action is Action.REJECT:
            await scope.record(self._declined(self._planned.review_after, decision.text))
        else:
            await scope.record(*([decision.edited] if decision.edited else []), TaskFinished(task=scope.name))

    def _may_call_again(self, call: Call) -> bool:
        """Whether calling the handler again is harmless: it only read, or it passed on its key."""
        handler = self._planned.handler
        return not call.intent or (call.intent.repeatable and handler is not None and not handler.has_effect)

    async def fail(self, error: TaskExecutionError) -> bool:
        """Record the error, and return whether the task's `fallback` or `optional` covers it."""
        scope, planned, state = self.scope, self._planned, self.scope.state
        then: Literal["stop", "fall_back", "go_on"] = "stop"
        is_reviewed = state.draft or any(gate.is_open for gate in state.gates.values())
        has_acted = state.handler_call and state.handler_call.took_effect
        lacks_only_time = has_acted and error.failure.kind is Kind.TIMEOUT  # a resume accepts its result
        if error.can_degrade and state.phase is Phase.STARTED and not (is_reviewed or lacks_only_time):
            if planned.fallback and not state.fallback_call:
                then = "fall_back"
            elif planned.task.optional:
                then = "go_on"
        first = state.last_failure if state.fallback_call else None
        if first and first is not error.failure and first.kind is not Kind.OUTCOME_UNKNOWN:  # the fallback's
            error.problem = f"{first}\nThen its fallback failed too: {error.problem}"
        is_refused = isinstance(error, OutputParsingError | GuardrailViolationError) and not state.draft
        call = state.handler_call if is_refused and not state.fallback_call else None
        is_harmless = call is not None and self._may_call_again(call)
        if call and call.result and not call.result.by_hand:
            error.advice = "Fix the handler or the check" if is_harmless else _REDO_HANDLER.format(scope.name)
        failed = TaskFailed(
            task=scope.name,
            error=type(error).__name__,
            failure=error.failure,
            then=then,
            blocked=isinstance(error, GuardrailViolationError | GuardrailExecutionError),
            call_again=bool(call and call.result and is_harmless),  # or it would fail every resume
        )
        await scope.record(failed)
        error.task_name = scope.name
        error.task_description = redact(render(planned.task.description, scope.execution.inputs))
        error.agent_role = error.agent_role or planned.role
        return then != "stop"
