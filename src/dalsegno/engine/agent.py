"""The agent loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from dalsegno.engine import prompts
from dalsegno.engine.model_calls import call_model
from dalsegno.engine.requested_calls import answer_call
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import MaxIterationsExceededError, TaskExecutionError, ToolExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.journal.events import ROOT, CallAnswered, ModelTold, Purpose, Verdict
from dalsegno.journal.state import Call, Conversation
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.recovery.tool_failures import Remedy
from dalsegno.spec.plan import ResolvedAgent
from dalsegno.spec.signatures import Arguments, Signature
from dalsegno.spec.type_codecs import SchemaError

MAX_DELEGATION_DEPTH = 3
WARN_AFTER, GIVE_UP_AFTER = 3, 5  # turns with the same calls and the same results


def _delegation(task: str) -> None: ...


_DELEGATION = Signature(_delegation, context_first=False)


class AgentLoop:
    """One conversation. The messages are in the journal; the allowances are here, so a resume renews them."""

    def __init__(
        self,
        scope: TaskScope,
        resolved_agent: ResolvedAgent,
        opening: str,
        conversation_id: str = ROOT,
        depth: int = 0,
    ) -> None:
        self._scope, self._resolved_agent, self._conversation_id, self._depth = (
            scope,
            resolved_agent,
            conversation_id,
            depth,
        )
        self._system = prompts.system(scope, resolved_agent.agent)
        self._opening = Message("user", opening)  # one object, by which an adapter knows the conversation
        self._agent = resolved_agent.agent
        self._recovery = resolved_agent.agent.recovery or scope.execution.recovery
        self._delegates = resolved_agent.delegates if depth < MAX_DELEGATION_DEPTH else {}
        self._turns = 0
        self._streaks: Counter[str] = Counter()  # of each kind of mistake
        self._mistakes: dict[str, TaskExecutionError] = {}  # in this turn
        self._identities: dict[str, object] = {}  # of this turn's calls
        self._last_round: object = None
        self._repeats = 0
        self._refused: TaskExecutionError | None = None
        self._helpers: dict[str, AgentLoop] = {}

    @property
    def conversation(self) -> Conversation:
        return self._scope.state.conversations[self._conversation_id]

    async def answer(self) -> str:
        """Go on from wherever the conversation stands, until the model gives an answer."""
        while self.conversation.answer is None:
            if not self.conversation.unanswered:
                await self._ask_model()
            for call in self.conversation.unanswered:
                answer = await self._answer(call)
                if call.answer is None:  # a plain result is answered in the commit that records it
                    await self._scope.record(answer)
            if self.conversation.calls:
                await self._check_progress()
        self._last_round = None
        return self.conversation.answer

    async def tell(self, purpose: Purpose, text: str, failure: Failure | None = None) -> None:
        told = ModelTold(
            task=self._scope.name, scope=self._conversation_id, purpose=purpose, text=text, failure=failure
        )
        await self._scope.record(told)

    async def correct(self, error: TaskExecutionError) -> None:
        """Send the answer back with the reason, and raise `error` if that has been tried often enough."""
        await self.tell(Purpose.CORRECTION, prompts.correction(error.problem), error.failure)
        self._refused = error
        self._allow({type(error).__name__: error})

    def reset_mistakes(self) -> None:
        self._streaks.clear()

    async def _ask_model(self) -> None:
        if self._turns >= self._agent.max_iterations:
            if self._refused and self.conversation.repairing:
                raise self._refused  # the real reason, and perhaps one that nothing may cover
            raise self._stuck(f"the agent used its {self._turns} turns without giving an acceptable answer")
        output = self._scope.planned.output if self._conversation_id == ROOT else None
        request = Request(
            system=self._system,
            messages=(self._opening, *self.conversation.messages),
            tools=() if self.conversation.repairing else self._tools,
            withheld_tools=self._tools if self.conversation.repairing else (),
            output_schema=output.schema if output else None,
            settings=self._agent.settings,
        )
        await call_model(self._scope, self._conversation_id, self._agent, self._recovery, request)
        self._turns += 1

    @cached_property
    def _tools(self) -> tuple[ToolSchema, ...]:
        delegates = [
            prompts.delegate_schema(name, each.agent, self._scope) for name, each in self._delegates.items()
        ]
        return (*(tool.schema for tool in self._resolved_agent.tools.values()), *delegates)

    async def _answer(self, call: Call) -> CallAnswered:
        assert call.request
        name, tool = call.request.name, self._resolved_agent.tools.get(call.request.name)
        if self.conversation.repairing:
            return self._mistake(call, "tools_off", prompts.TOOLS_ARE_OFF)
        if tool is None and name not in self._delegates:
            return self._mistake(
                call, "unknown_tool", prompts.unknown_tool(name, (t.name for t in self._tools))
            )
        try:
            arguments = (tool.signature if tool else _DELEGATION).bind(call.request.arguments)
        except SchemaError as error:
            return self._mistake(call, "arguments", prompts.invalid_arguments(error))
        self._identities[call.id] = arguments.signature(name)
        if tool:
            return await answer_call(self._scope, call, tool, arguments, self._recovery)
        return await self._delegate(call, name, arguments)

    def _mistake(self, call: Call, kind: str, text: str) -> CallAnswered:
        assert call.request
        name = call.request.name[:64]
        answered = partial(CallAnswered, task=self._scope.name, call=call.id, tool=name)
        if call.result:  # the tool was changed after it ran; saying "not run" would invite a second effect
            return answered(verdict=Verdict.RESULT)
        if call.is_unsettled:
            raise outcome_unknown(call)
        error = self._mistakes[kind] = kept_making_mistakes(name, call.request.arguments, text)
        remedy: Remedy | None = "any_tool" if kind == "unknown_tool" else "same_tool"
        if kind == "tools_off" and not ((tool := self._resolved_agent.tools.get(name)) and tool.has_effect):
            remedy = None  # the corrected answer does not depend on a lookup
        return answered(verdict=Verdict.INVALID, text=text, failure=error.failure, made_good_by=remedy)

    async def _delegate(self, call: Call, name: str, arguments: Arguments) -> CallAnswered:
        scope, delegate, signature = self._scope, self._delegates[name], arguments.signature(name)
        answered = partial(CallAnswered, task=scope.name, call=call.id, tool=name, signature=signature)
        if signature in scope.state.reusable:
            return answered(verdict=Verdict.REUSED)
        constraints = scope.planned.task.constraints if self._conversation_id == ROOT else None
        cap = constraints.max_calls.get(delegate.agent.role) if constraints else None
        if cap is not None and self.conversation.delegated[name] >= cap:
            return answered(verdict=Verdict.OVER_CAP, text=prompts.over_cap(delegate.agent.role, cap))
        if not arguments.values["task"].strip():
            return self._mistake(call, "arguments", prompts.invalid_arguments("task is blank"))
        helper = AgentLoop(scope, delegate, arguments.values["task"], call.id, self._depth + 1)
        await self._helpers.setdefault(call.id, helper).answer()
        return answered(verdict=Verdict.DELEGATED)

    async def _check_progress(self) -> None:
        """After a turn's calls: is the model still making the same mistake, or going round in a circle?"""
        mistakes, identities = self._mistakes, self._identities
        self._mistakes, self._identities, self._helpers = {}, {}, {}
        self._allow(mistakes)
        this_round = Counter((identities.get(call.id), call.answer) for call in self.conversation.calls)
        self._repeats = self._repeats + 1 if this_round == self._last_round else 1
        self._last_round = this_round
        if self._repeats >= GIVE_UP_AFTER:
            names = _names(call.request.name for call in self.conversation.calls if call.request)
            raise self._stuck(f"the agent is in a loop: it called {names} the same way {self._repeats} times")
        if self._repeats == WARN_AFTER:
            await self.tell(Purpose.LOOP_WARNING, prompts.LOOP_WARNING)

    def _allow(self, mistakes: dict[str, TaskExecutionError]) -> None:
        self._streaks = Counter({kind: self._streaks[kind] + 1 for kind in mistakes})
        for kind, error in mistakes.items():
            if self._streaks[kind] > self._recovery.corrections:
                error.agent_role = self._agent.role
                raise error

    def _stuck(self, problem: str) -> MaxIterationsExceededError:
        limit = self._agent.max_iterations
        error = MaxIterationsExceededError(problem, max_iterations=limit, actual_iterations=self._turns)
        error.agent_role = self._agent.role
        return error


def kept_making_mistakes(name: str, arguments: Mapping[str, Any] | str, told: str) -> ToolExecutionError:
    return ToolExecutionError(
        Failure(Kind.MALFORMED_OUTPUT, told, source=name),
        f"the model kept making invalid calls. The last, of {name!r}, was told: {told}",
        "Describe the tools more clearly, or use a stronger model",
        tool_name=name,
        tool_input=arguments,
    )


def _names(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
