"""The agent loop."""

from __future__ import annotations

from functools import partial

from dalsegno.engine import prompts
from dalsegno.engine.model_calls import call_model
from dalsegno.engine.overlap import answer_all
from dalsegno.engine.prompts import AgentSetup, Persona, Prompt, TaskMaterial
from dalsegno.engine.requested_calls import answer_call, is_lookup
from dalsegno.engine.requests.notes import Note
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import MaxIterationsExceededError, TaskExecutionError
from dalsegno.failures import Failure
from dalsegno.journal.events import ROOT, CallAnswered, CallVerdict, ModelTold, Purpose
from dalsegno.journal.state import Call, Conversation
from dalsegno.recovery.progress import LoopDetector, MistakeStreaks, no_progress, too_many_mistakes
from dalsegno.recovery.tool_failures import Remedy, remedy_for_mistake
from dalsegno.spec.agent import Agent
from dalsegno.spec.plan import ResolvedAgent
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.type_codecs import SchemaError

MAX_DELEGATION_DEPTH = 3


class AgentLoop:
    """Runs one conversation. Its messages are journaled and its counters are not, so a resume resets them."""

    def __init__(
        self, scope: TaskScope, resolved_agent: ResolvedAgent, conversation_id: str = ROOT, depth: int = 0
    ) -> None:
        self._scope, self._resolved_agent = scope, resolved_agent
        self._conversation_id, self._depth = conversation_id, depth
        self._agent = resolved_agent.agent
        self._recovery = resolved_agent.agent.recovery or scope.execution.recovery
        self._delegates = resolved_agent.delegates if depth < MAX_DELEGATION_DEPTH else {}
        self._prompt, self._note = self._prepare()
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
        request, note = self._prompt.request(self.conversation), Note() if self._turns else self._note
        role, models = self._agent.role, self._agent.models
        await call_model(self._scope, self._conversation_id, role, models, self._recovery, request, note)
        self._turns += 1

    def _prepare(self) -> tuple[Prompt, Note]:
        """Build the prompt, and the note from which a reader of the journal can build it again."""
        scope, planned, is_root = self._scope, self._scope.planned, self._conversation_id == ROOT
        setup = AgentSetup(
            persona=_persona(self._agent),
            tools=tuple(tool.schema for tool in self._resolved_agent.tools.values()),
            delegates={name: _persona(each.agent) for name, each in self._delegates.items()},
            output_schema=planned.output.schema if planned.output and is_root else None,
            settings=self._agent.settings,
        )
        sources, note = _sources(scope) if is_root else (), Note()
        material = TaskMaterial(scope.run, scope.name, scope.execution.inputs, scope.files, sources)
        note.add_setup(setup)
        if not is_root:
            return Prompt(
                material, setup, prompts.delegated_task(scope.run.calls[self._conversation_id])
            ), note
        if planned.review_after and not planned.task.output_guardrails:
            note.fields["unguarded"] = True  # its text is held for a review alone
        if scope.state.started and sources != scope.state.started.after:
            note.fields["context"] = list(sources)
        if turns := scope.execution.earlier.note:
            note.fields["turns"] = turns
        return Prompt(material, setup, prompts.opening(material, setup.output_schema)), note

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
                call, "unknown_tool", prompts.unknown_tool(name, (t.name for t in self._prompt.tools))
            )
        try:
            arguments = (tool.signature if tool else prompts.DELEGATION).bind(call.request.arguments)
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
            raise outcome_unknown(call, tool=self._resolved_agent.tools.get(call.request.name))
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
        loop = AgentLoop(scope, delegate, call.id, self._depth + 1)
        scope.start_call(call)
        await self._delegated.setdefault(call.id, loop).answer()
        return answered(verdict=CallVerdict.DELEGATED)

    def _times_delegated(self, name: str, *, but: Call) -> int:
        """Count the answered calls of a delegate, and the others that are under way."""
        started = (each for each in self.conversation.unanswered if each.id in self._delegated)
        under_way = sum(each is not but and each.request.name == name for each in started if each.request)
        return self.conversation.delegated.get(name, 0) + under_way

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


def _persona(agent: Agent) -> Persona:
    return Persona(agent.role, agent.goal, agent.background)


def _sources(scope: TaskScope) -> tuple[str, ...]:
    """In a plain sequence, a task with no output passes on its own context."""
    names, tasks = list(scope.planned.after), scope.siblings
    if scope.planned.task.context is None:
        while names and not scope.run.tasks[names[0]].draft and tasks[names[0]].task.context is None:
            if not tasks[names[0]].after:
                break
            names[:0] = tasks[names[0]].after
    return tuple(names)
