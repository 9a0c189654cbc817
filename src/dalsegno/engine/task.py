"""One task, from its condition to its approved output."""

from functools import cached_property, partial
from typing import Literal

from dalsegno.engine import checks, prompts
from dalsegno.engine.agent import AgentLoop
from dalsegno.engine.call_reviews import as_recorded, review_call
from dalsegno.engine.gates import Question, ask, consult
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.job import Job
from dalsegno.engine.meters import Stopwatch
from dalsegno.engine.signals import Ended, Parked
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
from dalsegno.journal.facts import (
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
    def __init__(self, job: Job) -> None:
        self.job = job
        self._step = job.step
        self._has_reminded = False

    async def run(self) -> None:
        """Work until the task is over. Raises a `TaskExecutionError`, `Parked` or `Ended` if it can't be."""
        job = self.job
        while not job.state.is_over:
            try:
                await self._work()
            except Parked as parked:
                if not await consult(job, parked.gate):
                    raise
            except TaskExecutionError as error:
                if not await self.fail(error):
                    raise

    async def _work(self) -> None:
        job = self.job
        if job.state.fallback_call:
            job.stopwatch = Stopwatch(None)  # the task's timeout may be the very thing to make up for
        try:
            async with job.working():
                await self._advance()
        except (Ended, Parked, TaskExecutionError) as reason:
            if not isinstance(reason, OutcomeUnknownError):
                await self._check_settled(may_verify=isinstance(reason, TaskExecutionError))
            raise

    async def _check_settled(self, *, may_verify: bool) -> None:
        """Time may have run out inside a side effect."""
        if may_verify and self.job.verify_latest:
            await self.job.verify_latest()
        for call in self.job.state.calls:
            if call.is_unsettled:
                raise outcome_unknown(call)

    async def _advance(self) -> None:
        """Take the next step that the journal does not have yet."""
        job, state = self.job, self.job.state
        if state.phase is Phase.UNSTARTED:
            await self._start()
        elif state.draft:
            await self._review(state.draft)
        elif isinstance(product := await self._produce(), TaskDrafted) and not self._step.review_after:
            await job.record(product, TaskFinished(task=job.name))
        else:
            await job.record(product)

    async def _start(self) -> None:
        job = self.job
        if await checks.is_wanted(job):
            await checks.guard_input(job)
            await job.record(self._step.start())
        else:
            await job.record(self._step.start(), TaskSkipped(task=job.name))

    async def _produce(self) -> TaskDrafted | TaskDeclined:
        job, step, state = self.job, self._step, self.job.state
        if state.fallback_call and step.fallback:
            failure = Arguments({"failure": state.last_failure}, {}, {})
            return await self._call(state.fallback_call, step.fallback, failure)
        if step.handler and (call := state.handler_call):
            arguments = step.handler_arguments(job.run.start.inputs)
            ruling = await review_call(
                job, step.review_before, call, step.handler, arguments, can_revise=False
            )
            arguments = as_recorded(job, call, step.handler, ruling.edited or arguments)
            work = partial(self._call, call, step.handler, arguments)
        else:
            ruling = await ask(
                job, step.review_before, Question(gate="before", prompt=f"Run task {job.name!r}?")
            )
            work = partial(self._converse)
        if ruling.action is Action.REJECT:
            return self._declined(step.review_before, ruling.text)
        return await work()

    def _declined(self, review: Review | None, reason: str) -> TaskDeclined:
        return TaskDeclined(task=self.job.name, reason=reason, stops=(review or Review()).on_reject == "stop")

    async def _call(self, call: Call, tool: AnyTool, arguments: Arguments) -> TaskDrafted:
        job = self.job
        role = "handler" if call is job.state.handler_call else "fallback"
        invocation = Invocation(
            call=call,
            tool=tool,
            values=arguments.values,
            shown=arguments.data,
            signature=role,
            key=job.key() if role == "handler" else job.key(role),
        )
        await perform(job, invocation, job.execution.recovery)
        return await checks.vet_result(job, call)

    @cached_property
    def _loop(self) -> AgentLoop:
        assert self._step.player
        return AgentLoop(self.job, self._step.player, prompts.opening(self.job))

    async def _converse(self) -> TaskDrafted:
        while True:
            text = await self._loop.answer()
            if await self._remind():
                continue
            try:
                drafted = await checks.vet_reply(self.job, text)
            except (OutputParsingError, GuardrailViolationError) as error:
                await self._loop.correct(error)
            else:
                self._loop.forgive()
                return drafted

    async def _remind(self) -> bool:
        """Hold the agent to its required delegates: once with a reminder, then with an error."""
        player, constraints = self._step.player, self._step.task.constraints
        if not (player and constraints):
            return False
        uncalled = {
            name: delegate.agent.role
            for name, delegate in player.delegates.items()
            if delegate.agent.role in constraints.required and not self._loop.talk.delegated[name]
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
        job = self.job
        question = Question(
            gate=f"draft-{draft.id}",
            prompt=f"Accept the output of task {job.name!r}?",
            can_revise=draft.call is None,
            read_edit=partial(checks.vet_edit, job, draft.call),
        )
        ruling = await ask(job, self._step.review_after, question)
        if ruling.action is Action.REVISE:
            await self._loop.tell(Purpose.REVISION, prompts.revision(ruling.text))
        elif ruling.action is Action.REJECT:
            await job.record(self._declined(self._step.review_after, ruling.text))
        else:
            await job.record(*([ruling.edited] if ruling.edited else []), TaskFinished(task=job.name))

    def _may_call_again(self, call: Call) -> bool:
        """Whether calling the handler again is harmless: it only read, or it passed on its key."""
        handler = self._step.handler
        return not call.intent or (call.intent.repeatable and handler is not None and not handler.has_effect)

    async def fail(self, error: TaskExecutionError) -> bool:
        """Record the error, and return whether the task's `fallback` or `optional` covers it."""
        job, step, state = self.job, self._step, self.job.state
        then: Literal["stop", "fall_back", "go_on"] = "stop"
        is_reviewed = state.draft or any(gate.is_open for gate in state.gates.values())
        has_acted = state.handler_call and state.handler_call.took_effect
        lacks_only_time = has_acted and error.failure.kind is Kind.TIMEOUT  # a resume accepts its result
        if error.can_degrade and state.phase is Phase.STARTED and not (is_reviewed or lacks_only_time):
            if step.fallback and not state.fallback_call:
                then = "fall_back"
            elif step.task.optional:
                then = "go_on"
        if state.fallback_call and state.last_failure and error.failure is not state.last_failure:
            error.problem = f"{state.last_failure}\nThen its fallback failed too: {error.problem}"
        is_refused = isinstance(error, OutputParsingError | GuardrailViolationError) and not state.draft
        call = state.handler_call if is_refused and not state.fallback_call else None
        is_harmless = call is not None and self._may_call_again(call)
        if call and call.result and not call.result.by_hand:
            error.advice = "Mend the handler or the check" if is_harmless else _REDO_HANDLER.format(job.name)
        failed = TaskFailed(
            task=job.name,
            error=type(error).__name__,
            failure=error.failure,
            then=then,
            blocked=isinstance(error, GuardrailViolationError | GuardrailExecutionError),
            call_again=bool(call and call.result and is_harmless),  # or it would fail every resume
        )
        await job.record(failed)
        error.task_name = job.name
        error.task_description = redact(render(step.task.description, job.run.start.inputs))
        error.agent_role = error.agent_role or step.role
        return then != "stop"
