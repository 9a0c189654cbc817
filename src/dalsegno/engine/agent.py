"""The agent loop."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from dalsegno.engine import prompts
from dalsegno.engine.model_calls import call_model
from dalsegno.engine.overlap import answer_all
from dalsegno.engine.requested_calls import answer_call, is_lookup
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import MaxIterationsExceededError, TaskExecutionError
from dalsegno.failures import Failure
from dalsegno.journal.events import ROOT, CallAnswered, CallVerdict, ModelTold, Purpose
from dalsegno.journal.state import Call, Conversation
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.recovery.progress import LoopDetector, MistakeStreaks, no_progress, too_many_mistakes
from dalsegno.recovery.tool_failures import Remedy, remedy_for_mistake
from dalsegno.spec.plan import ResolvedAgent
from dalsegno.spec.signatures import Arguments, Signature
from dalsegno.spec.type_codecs import SchemaError

MAX_DELEGATION_DEPTH = 3


def _delegation(task: str) -> None: ...


_DELEGATION = Signature(_delegation, context_first=False)


class AgentLoop:
    """Runs one conversation. Its messages are journaled and its counters are not, so a resume resets them."""

    def __init__(
        self,
        scope: TaskScope,
        resolved_agent: ResolvedAgent,
        opening: Message,
        conversation_id: str = ROOT,
        depth: int = 0,
    ) -> None:
        self._scope, self._resolved_agent = scope, resolved_agent
        self._conversation_id, self._depth = conversation_id, depth
        self._system = prompts.system(scope, resolved_agent.agent)
        files = dict.fromkeys([*opening.files, *prompts.files_in_persona(scope, resolved_agent.agent)])
        self._opening = replace(opening, files=tuple(files))
        self._agent = resolved_agent.agent
        self._recovery = resolved_agent.agent.recovery or scope.execution.recovery
        self._delegates = resolved_agent.delegates if depth < MAX_DELEGATION_DEPTH else {}
        self._turns = 0
        self._streaks = MistakeStreaks(self._recovery.corrections)
        self._mistakes: dict[str, TaskExecutionError] = {}  # in this turn
        self._loop_keys: dict[str, str] = {}  # of this turn's calls
        self._loops = LoopDetector()
        self._last_rejection: TaskExecutionError | None = None
        self._delegated: dict[str, AgentLoop] = {}

    @property
    def conversation(self) -> Conversation:
        return self._scope.state.conversations[self._conversation_id]

    async def answer(self) -> str:
        """Continue the conversation from its recorded state until the model gives an answer."""
        while self.conversation.answer is None:
            if not self.conversation.unanswered:
                await self._ask_model()
            await answer_all(self._scope, self.conversation.unanswered, self._may_overlap, self._answer)
            if self.conversation.calls:
                await self._check_progress()
        self._loops = LoopDetector()
        return self.conversation.answer

    async def tell(self, purpose: Purpose, text: str, failure: Failure | None = None) -> None:
        told = ModelTold(
            task=self._scope.name, scope=self._conversation_id, purpose=purpose, text=text, failure=failure
        )
        await self._scope.record(told)

    async def correct(self, error: TaskExecutionError) -> None:
        """Send the answer back with the reason, and raise `error` if that has been tried often enough."""
        await self.tell(Purpose.CORRECTION, prompts.correction(error.problem), error.failure)
        self._last_rejection = error
        self._count_mistakes({type(error).__name__: error})

    def reset_mistakes(self) -> None:
        self._streaks.reset()

    async def _ask_model(self) -> None:
        if self._turns >= self._agent.max_iterations:
            if self._last_rejection and self.conversation.repairing:
                raise self._last_rejection  # this is the cause, and a fallback may not be allowed to cover it
            raise self._no_progress()
        output = self._scope.planned.output if self._conversation_id == ROOT else None
        request = Request(
            system=self._system,
            messages=(self._opening, *self.conversation.messages),
            tools=() if self.conversation.repairing else self._tools,
            withheld_tools=self._tools if self.conversation.repairing else (),
            output_schema=output.schema if output else None,
            settings=self._agent.settings,
        )
        role, models = self._agent.role, self._agent.models
        await call_model(self._scope, self._conversation_id, role, models, self._recovery, request)
        self._turns += 1

    @cached_property
    def _tools(self) -> tuple[ToolSchema, ...]:
        delegates = [
            prompts.delegate_schema(name, each.agent, self._scope) for name, each in self._delegates.items()
        ]
        return (*(tool.schema for tool in self._resolved_agent.tools.values()), *delegates)

    def _may_overlap(self, call: Call) -> bool:
        tool = self._resolved_agent.tools.get(call.request.name) if call.request else None
        return tool is None or is_lookup(tool)

    async def _answer(self, call: Call) -> None:
        answer = await self._find_answer(call)
        if call.answer is None:  # a plain result is answered in the commit that records it
            await self._scope.record(answer)

    async def _find_answer(self, call: Call) -> CallAnswered:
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
        self._loop_keys[call.id] = arguments.loop_key(name)
        if tool:
            return await answer_call(self._scope, call, tool, arguments, self._recovery)
        return await self._delegate(call, name, arguments)

    def _mistake(self, call: Call, kind: str, text: str) -> CallAnswered:
        assert call.request
        name = call.request.name[:64]
        answered = partial(CallAnswered, task=self._scope.name, call=call.id, tool=name)
        if call.result:  # the tool was changed after it ran; saying "not run" would invite a second effect
            return answered(verdict=CallVerdict.RESULT)
        if call.is_unsettled:
            raise outcome_unknown(call)
        error = self._mistakes[kind] = too_many_mistakes(name, call.request.arguments, text)
        remedy: Remedy | None = remedy_for_mistake(kind)
        if kind == "tools_off" and not ((tool := self._resolved_agent.tools.get(name)) and tool.has_effect):
            remedy = None  # the corrected answer does not depend on a lookup
        return answered(verdict=CallVerdict.INVALID, text=text, failure=error.failure, made_good_by=remedy)

    async def _delegate(self, call: Call, name: str, arguments: Arguments) -> CallAnswered:
        scope, delegate, signature = self._scope, self._delegates[name], arguments.signature(name)
        answered = partial(CallAnswered, task=scope.name, call=call.id, tool=name, signature=signature)
        if signature in scope.state.reusable:
            return answered(verdict=CallVerdict.REUSED)
        constraints = scope.planned.task.constraints if self._conversation_id == ROOT else None
        cap = constraints.max_calls.get(delegate.agent.role) if constraints else None
        if cap is not None and self._times_delegated(name, but=call) >= cap:
            return answered(verdict=CallVerdict.OVER_CAP, text=prompts.over_cap(delegate.agent.role, cap))
        if not arguments.values["task"].strip():
            return self._mistake(call, "arguments", prompts.invalid_arguments("task is blank"))
        loop = AgentLoop(scope, delegate, Message("user", arguments.values["task"]), call.id, self._depth + 1)
        scope.start_call(call)
        await self._delegated.setdefault(call.id, loop).answer()
        return answered(verdict=CallVerdict.DELEGATED)

    def _times_delegated(self, name: str, *, but: Call) -> int:
        """Count the answered calls of a delegate, and the others that are under way."""
        started = (each for each in self.conversation.unanswered if each.id in self._delegated)
        under_way = sum(each is not but and each.request.name == name for each in started if each.request)
        return self.conversation.delegated[name] + under_way

    async def _check_progress(self) -> None:
        """After a turn's calls, stop a model that keeps making one mistake or is in a loop."""
        mistakes, loop_keys = self._mistakes, self._loop_keys
        self._mistakes, self._loop_keys, self._delegated = {}, {}, {}
        self._count_mistakes(mistakes)
        calls = self.conversation.calls
        self._loops.add_turn((loop_keys.get(call.id), call.answer) for call in calls)
        if problem := self._loops.problem(call.request.name for call in calls if call.request):
            raise self._no_progress(problem)
        if self._loops.should_warn:
            await self.tell(Purpose.LOOP_WARNING, prompts.LOOP_WARNING)

    def _count_mistakes(self, mistakes: dict[str, TaskExecutionError]) -> None:
        if kind := self._streaks.add_turn(mistakes):
            mistakes[kind].agent_role = self._agent.role
            raise mistakes[kind]

    def _no_progress(self, problem: str | None = None) -> MaxIterationsExceededError:
        error = no_progress(problem, turns=self._turns, max_iterations=self._agent.max_iterations)
        error.agent_role = self._agent.role
        return error
