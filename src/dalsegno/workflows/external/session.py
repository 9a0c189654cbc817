"""One run of another framework's agent."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dalsegno.models import Message, ToolCall
from dalsegno.runtime.records import with_fields
from dalsegno.runtime.threads import call_within
from dalsegno.spec.canonical import canonical
from dalsegno.spec.data import digest
from dalsegno.spec.plan import PlannedTask
from dalsegno.spec.task import Task
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.external.conduct import Conduct
from dalsegno.workflows.external.host import Host, PendingStep
from dalsegno.workflows.external.inside_calls import InsideCalls
from dalsegno.workflows.external.model_step import ModelCall, ModelStepRun
from dalsegno.workflows.external.rejections import note_rejection
from dalsegno.workflows.external.side_effects import SharedEffects, SideEffects, unfinished_calls
from dalsegno.workflows.external.tool_step import ToolOutcome, ToolStepRun
from dalsegno.workflows.external.tools import ExternalTool, ToolPlans
from dalsegno.workflows.external.tries import Try
from dalsegno.workflows.steps import StepRequest

_ASK = Task("Ask the model.")


class Session:
    """Takes the steps of one run of an agent, from a user's message to the answer.

    It is what a task is for the engine's own agents: the scope of the rules on repeats, loops and degrading.
    A failure for good is raised as a `TaskExecutionError`, which the adapter must let out of the framework.
    A stop of the run, such as an unknown outcome or a review, never returns: the caller is cancelled.

    Args:
        caller: The session of the agent that has this one as a tool. They share their side effects.
    """

    def __init__(self, host: Host, caller: Session | None = None) -> None:
        self.host, self.conduct = host, Conduct()
        # A step is one effect, whatever it holds.
        is_shared = caller is not None and caller.host.inside is host.inside
        self.effects: SideEffects = caller.effects if caller and is_shared else self._no_effects()
        self._forgotten: list[Try] = []  # they are unfinished for as long as the run is
        self._can_be_retried = not (is_shared or host.inside)
        self.inside_calls = InsideCalls(self.conduct, self.effects)
        host.report_undone(self.conduct.left_undone)

    def forget_effects(self) -> None:
        """A user has spoken again, so the same call is no repeat."""
        self.conduct.earlier_turns = self.conduct.turns
        self._forgotten.append(self.effects.attempt)
        self.effects = self._no_effects()
        self.inside_calls = InsideCalls(self.conduct, self.effects)

    def _no_effects(self) -> SideEffects:
        function = self.host.function
        shared: SharedEffects = self.host.shared(SideEffects, dict)
        function.unfinished_calls = partial(unfinished_calls, function.replay.run, shared)
        return SideEffects(Try(function.replay.branches.tick()), shared)

    def note_undone(self, reason: str) -> None:
        """Degrade the run."""
        self.host.report_undone(lambda: [reason])

    def open_like(self, earlier: Session) -> None:
        """The run starts from a point in the middle of an earlier one, which it may be retrying."""
        if (opening := earlier.effects.attempt.opening) and not self.effects.attempt.opening:
            self.effects.attempt.begin(opening, self.host.branch)

    def note_driven(self, branch: Branch | None = None) -> None:
        """The caller is going on with the run, and may leave it without a sign. So it is unfinished."""
        for each in self._tries():
            each.note_driven(branch or self.host.branch)

    def note_error(self) -> None:
        """The caller gets an error or a cancel, and may try the run again. So it is unfinished."""
        for each in self._tries():
            each.note_error()

    def note_end(self) -> None:
        """The caller has the run's end, so an equal later run is no retry."""
        for each in self._tries():
            each.note_end()
        self._forgotten = []

    def _tries(self) -> list[Try]:
        return [*self._forgotten, self.effects.attempt] if self._can_be_retried else []

    def note_rejection(self, error: Exception) -> None:
        """The framework has given up on the latest reply. If that ends the function, a resume asks afresh."""
        note_rejection(self.host.function, self.conduct.reply, error)

    def ask(self, call: ModelCall) -> PendingStep[Message]:
        """The result has the checked text, the calls, and the `provider_data` that `send` gave."""
        call = self.host.function.steps.substitute(call)
        step = StepRequest(
            kind="model",
            subject=call.agent,
            signature=digest("model", call.agent, call.key),
            planned=PlannedTask(name=call.agent, task=_ASK, external_role=call.agent, is_held=call.is_held),
            run_with=partial(ModelStepRun, call, self.conduct, self.effects),
        )
        return PendingStep(self.host, step, partial(self.inside_calls.ask, call))

    def call(self, call: ToolCall, tool: ExternalTool) -> PendingStep[ToolOutcome]:
        """Make a call that the model asked for. Raises `SchemaError` at once for arguments that don't fit."""
        run_with = partial(ToolStepRun, call, self.conduct, self.effects)
        step = with_fields(self._tool_step(self._substitute(tool), call.arguments), run_with=run_with)
        return PendingStep(self.host, step, partial(self.inside_calls.call, call, step))

    def run(
        self, name: str, key: object, function: Callable[[], Any], *, idempotent: bool
    ) -> PendingStep[Any]:
        """Take any other step of the framework's. `key` is JSON data that is equal for equal steps."""
        invoke = partial(_ignoring_arguments, function)
        tool = self._substitute(ExternalTool(name=name, invoke=invoke, idempotent=idempotent))
        step = with_fields(self._tool_step(tool, "{}"), signature=digest("call", name, key))
        return PendingStep(self.host, step, lambda _: call_within(partial(tool.invoke, {}), None))

    def _tool_step(self, tool: ExternalTool, text: str) -> StepRequest:
        planned = self.host.shared(ToolPlans, ToolPlans).plan(tool)
        assert planned.handler
        arguments = planned.handler.signature.bind(text)
        return StepRequest(
            kind="call",
            subject=tool.name,
            signature=digest("call", tool.name, canonical(arguments.chosen, str)),
            planned=with_fields(planned, arguments=arguments),
            arguments=arguments.data,
        )

    def _substitute(self, tool: ExternalTool) -> ExternalTool:
        substitute: ExternalTool = self.host.function.steps.substitute(tool)
        return substitute


async def _ignoring_arguments(function: Callable[[], Any], arguments: object) -> Any:
    return await call_within(function, None)
