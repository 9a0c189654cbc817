"""A task with the policies of the original and none of its code. Its models and tools replay the recording.

A fake is built from nothing, not copied, so whatever is not named here can't be called: guardrails,
conditions, reviews, undos and verify functions.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from dalsegno.failures import Failure, Kind
from dalsegno.journal.state import Result
from dalsegno.models import Reply, Request, ToolCall
from dalsegno.models.base import OnText
from dalsegno.runtime.clock import seconds
from dalsegno.spec.agent import Agent
from dalsegno.spec.context import Context
from dalsegno.spec.plan import PlannedTask, ResolvedAgent
from dalsegno.spec.signatures import Arguments, Signature
from dalsegno.spec.task import Task
from dalsegno.spec.tools import AnyTool, Tool
from dalsegno.spec.type_codecs import SchemaError, TypeCodec
from dalsegno.spec.verification import Done, NotDone
from dalsegno.testing.drills.injection import current_trial
from dalsegno.testing.drills.recording import PLACEHOLDER, RecordedCall, script_id
from dalsegno.testing.drills.refusals import ListedError, is_listed
from dalsegno.testing.model import ScriptedModel
from dalsegno.workflows.external import ExternalModel, ModelCall

FindTask = Callable[[], str]  # gives the name of the recorded task that a fake is replaying

_VERIFY_WORKS = (
    "The verify function of {} answers truly, and the attempt has ended by then. It was not called."
)


class Fakes:
    """Makes the fake tasks of one pipeline. They serve whichever trial is current.

    Args:
        keeps_types: Whether results have their own types, which a workflow's function needs.
    """

    def __init__(self, *, keeps_types: bool) -> None:
        self._keeps_types = keeps_types
        self._agents: dict[tuple[Agent, FindTask | None], ResolvedAgent] = {}
        self._tools: dict[Agent, dict[str, AnyTool]] = {}

    def task(self, planned: PlannedTask, find: FindTask) -> PlannedTask:
        task, handler, given = planned.task, planned.handler, planned.arguments
        returns = _ResultCodec((handler.chain if handler else ()) if self._keeps_types else ())
        return PlannedTask(
            name=planned.name,
            task=Task(
                task.description if self._keeps_types else "A drill.",  # an ensemble may have new inputs
                expected_output=task.expected_output if self._keeps_types else None,
                files=task.files,
                optional=task.optional,
                timeout=task.timeout,
            ),
            after=planned.after,
            resolved_agent=planned.resolved_agent and self._agent(planned.resolved_agent, find),
            handler=handler and _tool(handler.chain, find, returns),
            fallback=planned.fallback and self._task_fallback(planned.fallback, find, returns),
            output=planned.output if self._keeps_types else None,
            arguments=Arguments({}, given.data, given.chosen) if given else Arguments({}, {}, {}),
            external_role=planned.external_role,
            is_held=planned.is_held,
            goes_on_if_rejected=planned.goes_on_if_rejected,
        )

    def model_call(self, call: ModelCall, find: FindTask) -> ModelCall:
        models = [_FakeExternalModel(call, n, find) for n in range(len(call.models))]
        return replace(call, models=models)

    def _agent(self, original: ResolvedAgent, find: FindTask | None) -> ResolvedAgent:
        """A delegate has no `find`, since its prompt is the id of its script."""
        agent = original.agent
        if (agent, find) not in self._agents:
            if agent not in self._tools:
                self._tools[agent] = {name: _tool(each.chain) for name, each in original.tools.items()}
            model, *fallbacks = (_FakeModel(agent, n, find) for n in range(len(agent.models)))
            copy = Agent(
                agent.role,
                model=model,
                fallback_models=fallbacks,
                max_iterations=1_000_000,  # each resume of the recorded run renewed the limit
                recovery=agent.recovery,
            )
            fake = self._agents[agent, find] = ResolvedAgent(copy, self._tools[agent])
            fake.delegates.update(
                {name: self._agent(each, None) for name, each in original.delegates.items()}
            )
        return self._agents[agent, find]

    def _task_fallback(self, fallback: AnyTool, find: FindTask, returns: TypeCodec) -> AnyTool:
        async def fake() -> Any:
            trial, task = current_trial.get(), find()
            trial.assume_fallback_works(task, fallback.name)
            return trial.recording.output_of(task) if self._keeps_types else PLACEHOLDER

        return _FakeTool(fake, **_policies(fallback)).returning(returns)


def _tool(
    chain: Sequence[AnyTool],
    find: FindTask | None = None,
    returns: TypeCodec | None = None,
    *,
    is_fallback: bool = False,
) -> AnyTool:
    """A handler has `find`. A model passes the id of the script as `task`, as it does to a delegate."""
    tool, *rest = chain

    async def fake(task: str = "", signature: str = "") -> Any:
        call = _recorded_call(task, find)
        try:
            await current_trial.get().replay(call, tool.name, seconds(tool.timeout), is_fallback=is_fallback)
        except Exception as error:
            if is_listed(error, tool):
                raise ListedError from error
            raise
        return Result(call.result, details=call.details)

    async def with_context(ctx: Context, task: str = "", signature: str = "") -> Any:
        if is_fallback or _recorded_call(task, find).read_key:
            _ = ctx.idempotency_key
        return await fake(task)

    return _FakeTool(
        with_context if tool.signature.takes_context else fake,
        **_policies(tool),
        verify=tool.verifier and _verifier(tool, find),
        fallback=_tool(rest, find, returns, is_fallback=True) if rest else None,
    ).returning(returns)


def _recorded_call(script: str, find: FindTask | None) -> RecordedCall:
    return current_trial.get().script(script_id(find()) if find else script)[0]


def _verifier(tool: AnyTool, find: FindTask | None) -> Callable[..., Awaitable[Done | NotDone]]:
    """It takes the `Context`, since a trial may replay too little for the engine to see an identical call."""

    async def verify(ctx: Context, task: str = "", signature: str = "") -> Done | NotDone:
        trial, call = current_trial.get(), _recorded_call(task, find)
        if call.is_repeat and tool.verifier and not tool.verifier.signature.takes_context:
            raise Failure(Kind.BAD_REQUEST, "It can't tell this call from an identical one.")
        trial.assumed[_VERIFY_WORKS.format(tool.name)] = None
        return Done(Result(call.result, details=call.details)) if trial.has_acted else NotDone()

    return verify


def _policies(tool: AnyTool) -> dict[str, Any]:
    """The timeout is not copied, since it would run on real time. `TrialState.replay` simulates it.

    A recording has only the repeats that were allowed or approved, so a fake allows them all.
    """
    return {
        "name": tool.name,
        "idempotent": tool.idempotent,
        "idempotent_for": tool.idempotent_for,
        "refusals": [ListedError],
        "verify_after": tool.verify_after,
        "allow_repeats": True,
        "undo": tool.undo and (lambda result: None),  # having one shows that the tool has a side effect
        "recovery": tool.recovery,
    }


class _FakeTool(Tool[..., Any]):
    @cached_property
    def signature(self) -> Signature:
        return _RecordedSignature(self.function, context_first=False)

    def returning(self, codec: TypeCodec | None) -> AnyTool:
        vars(self.signature)["returns"] = codec or _ResultCodec(())
        return self


class _RecordedSignature(Signature):
    """Calls that were identical in the run are identical here, though each has a script of its own."""

    def bind(self, text: str) -> Arguments:
        arguments = super().bind(text)
        return replace(arguments, chosen={"signature": arguments.values["signature"]})


class _ResultCodec(TypeCodec):
    """A recorded result is JSON data already. It loads as the first type of a tool's chain that it fits."""

    def __init__(self, chain: Sequence[AnyTool]) -> None:
        super().__init__(Any)
        self._codecs = [each.signature.returns for each in chain]

    def dump(self, value: object) -> Any:
        return value

    def load(self, data: Any) -> Any:
        for codec in self._codecs:
            with suppress(SchemaError):
                return codec.load(data)
        return self._codecs[0].load(data) if self._codecs else data


class _FakeModel(ScriptedModel):
    """Finds its turn from the request alone, so it goes on correctly after a fallback or a resume."""

    def __init__(self, agent: Agent, position: int, find: FindTask | None) -> None:
        super().__init__(name=agent.models[position].name)
        self._agent, self._position, self._find = agent, position, find
        self.takes_files = agent.models[position].takes_files

    @property
    def endpoint(self) -> str:
        return f"{id(self._agent)}:{self._position}"

    async def complete(self, request: Request) -> Reply:
        trial, timeout = current_trial.get(), self._agent.models[self._position].timeout
        script = script_id(self._find()) if self._find else request.messages[0].text.partition("\n")[0]
        turn = trial.script(script)[sum(message.role == "assistant" for message in request.messages)]
        await trial.replay(turn, self.name, timeout, is_fallback=self._position > 0)
        calls = tuple(ToolCall(each, name, _arguments(each)) for name, each in turn.tool_calls)
        return Reply(turn.result, calls, turn.usage)


class _FakeExternalModel(ExternalModel):
    """Gives another framework its own recorded reply, from which it goes on to the next steps."""

    def __init__(self, call: ModelCall, position: int, find: FindTask) -> None:
        self._agent, self._position, self._find = call.agent, position, find
        self.name, self._timeout = call.models[position].name, call.models[position].timeout

    @property
    def endpoint(self) -> str:
        return f"{self._agent}:{self._position}"

    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        trial = current_trial.get()
        (turn,) = trial.script(script_id(self._find()))
        await trial.replay(turn, self.name, self._timeout, is_fallback=self._position > 0)
        reply: Reply = turn.result
        return reply


def _arguments(script: str) -> str:
    signature = current_trial.get().script(script)[0].signature  # a delegate has none
    return json.dumps({"task": script, "signature": signature} if signature else {"task": script})
