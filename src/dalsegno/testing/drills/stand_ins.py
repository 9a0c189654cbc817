"""A twin of the pipeline that has its shape and its policies, and none of its code.

The twin is built from nothing, not copied, so whatever is not named here can't be called: guardrails,
conditions, validators, reviews, undos, verify functions, listeners and deps.
"""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dalsegno.engine.meters import Stopwatch
from dalsegno.engine.signals import Ended
from dalsegno.ensemble import Ensemble
from dalsegno.failures import Failure, Kind
from dalsegno.journal import endings
from dalsegno.journal.codec import EventRow
from dalsegno.journal.sqlite import MEMORY
from dalsegno.models import Model, Reply, Request, ToolCall
from dalsegno.runtime.clock import current_clock, seconds
from dalsegno.runtime.threads import Overdue
from dalsegno.spec.agent import Agent
from dalsegno.spec.budget import Budget
from dalsegno.spec.context import Context
from dalsegno.spec.plan import PlannedTask, ResolvedAgent
from dalsegno.spec.signatures import Arguments, Signature
from dalsegno.spec.task import Task
from dalsegno.spec.tools import AnyTool, Tool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.spec.verification import Done, NotDone
from dalsegno.testing.drills.faults import Crash, Fault
from dalsegno.testing.drills.recording import PLACEHOLDER, Recording, Take
from dalsegno.testing.drills.refusals import ListedError, is_listed
from dalsegno.testing.drills.stores import ScratchStore
from dalsegno.testing.model import ScriptedModel

_INSTANT = 1e-6  # seconds; enough to be past a limit, whatever the rounding
_VERIFY_WORKS = (
    "The verify function of {} answers truly, and the attempt has ended by then. It was not called."
)


@dataclass
class Scene:
    """One trial as the stand-ins see it: what is to go wrong, and what they had to make up."""

    scripts: Mapping[str, list[Take]]
    target: Take | None = None
    fault: Fault | None = None
    store: ScratchStore = field(default_factory=ScratchStore)
    has_struck: bool = False
    has_acted: bool = False  # the fault came after the side effect
    began: dict[str, float] = field(default_factory=dict)  # by task, on a clock that starts at 0
    rows_at_crash: list[EventRow] = field(default_factory=list)
    assumed: dict[str, None] = field(default_factory=dict)

    def trouble(self, take: Take) -> BaseException | None:
        """What the first choice of model or tool raises at this step."""
        if not (self.fault and self.target):
            return None
        is_due = take is self.target
        if self.has_struck:
            is_due = self.fault.lasts and take.performer == self.target.performer
        make = self.fault.in_model if take.performer.kind == "model" else self.fault.in_tool
        if not (is_due and make):
            return None
        self.has_struck = True
        self.has_acted = isinstance(error := make(), SchemaError)
        if isinstance(error, Crash):
            self.rows_at_crash = list(self.store.rows)
        return error


class Twin:
    """The stand-ins of one pipeline. They play whichever `scene` is set."""

    def __init__(self, original: Ensemble, recording: Recording) -> None:
        self.scene = Scene(recording.scripts)
        self.recording = recording
        self._agents: dict[ResolvedAgent, Agent] = {}
        self._building: set[ResolvedAgent] = set()
        steps = [step for step in original.plan.tasks.values() if step.name in recording.cues]
        self.ensemble = Ensemble(
            [self._task(step) for step in steps],
            name=original.name,
            workflow=original.workflow,
            max_concurrency=original.max_concurrency,
            keep_going=original.keep_going,
            recovery=original.recovery,
            budget=original.budget,
            store=MEMORY,
        )

    async def play(self, take: Take, name: str, timeout: float, *, is_fallback: bool) -> None:
        """Take as long as the step did, or raise the scene's fault."""
        task = take.performer.task
        self.scene.began.setdefault(task, current_clock().now())
        if is_fallback:
            self._vouch_for(task, name)
        elif error := self.scene.trouble(take):
            if isinstance(error, Overdue):
                await self._hang(task, timeout)
            raise error
        await current_clock().sleep(take.seconds)

    async def _hang(self, task: str, timeout: float) -> None:
        """Wait for the first limit that would end a hang. The engine's own timers run on real time."""
        clock, budget = current_clock(), self.ensemble.budget or Budget()
        deadline = Stopwatch(budget.deadline).limit - clock.now()
        task_limit = Stopwatch(self.ensemble.plan.tasks[task].task.timeout).limit
        wait = min(timeout, deadline, self.scene.began[task] + task_limit - clock.now())
        await clock.sleep(wait + _INSTANT)
        if wait == deadline:
            raise Ended(endings.out_of_time)

    def _vouch_for(self, task: str, fallback: str) -> None:
        if fallback not in self.recording.servers[task]:
            self.scene.assumed[f"The fallback {fallback} works. It has no recording."] = None

    def _task(self, step: PlannedTask) -> Task:
        cue = self.recording.cues[step.name]
        return Task(
            cue,
            name=step.name,
            agent=self._agent(step.resolved_agent) if step.resolved_agent else None,
            handler=step.handler and self._tool(step.handler.chain, cue),
            context=[name for name in step.after if name in self.recording.cues],
            fallback=step.fallback and self._task_fallback(step.name, step.fallback),
            optional=step.task.optional,
            timeout=step.task.timeout,
        )

    def _agent(self, resolved_agent: ResolvedAgent) -> Agent | str:
        agent = resolved_agent.agent
        if resolved_agent in self._building:  # delegates that name each other
            return agent.role
        if resolved_agent not in self._agents:
            self._building.add(resolved_agent)
            model, *fallbacks = (_StandInModel(self, each, n > 0) for n, each in enumerate(agent.models))
            self._agents[resolved_agent] = Agent(
                agent.role,
                model=model,
                fallback_models=fallbacks,
                tools=[self._tool(each.chain) for each in resolved_agent.tools.values()],
                delegates=[self._agent(each) for each in resolved_agent.delegates.values()],
                max_iterations=max(agent.max_iterations, len(self.recording.takes)),  # resumes renewed it
                recovery=agent.recovery,
            )
            self._building.remove(resolved_agent)
        return self._agents[resolved_agent]

    def _tool(self, chain: Sequence[AnyTool], cue: str = "", *, is_fallback: bool = False) -> AnyTool:
        """Its first parameter is named as a delegate's is, so that a model passes every cue the same way."""
        tool, *rest = chain

        async def stand_in(task: str = cue, signature: str = "") -> Any:
            (take,) = self.scene.scripts[task]
            try:
                await self.play(take, tool.name, seconds(tool.timeout), is_fallback=is_fallback)
            except Exception as error:
                if is_listed(error, tool):
                    raise ListedError from error
                raise
            return take.result

        async def with_context(ctx: Context, task: str = cue, signature: str = "") -> Any:
            if is_fallback or self.scene.scripts[task][0].read_key:
                _ = ctx.idempotency_key
            return await stand_in(task)

        return _StandInTool(
            with_context if tool.signature.takes_context else stand_in,
            **_policies(tool),
            verify=tool.verifier and self._verifier(tool, cue),
            fallback=self._tool(rest, cue, is_fallback=True) if rest else None,
        )

    def _verifier(self, tool: AnyTool, cue: str) -> Callable[..., Awaitable[Done | NotDone]]:
        """It takes the `Context`, since a trial plays too little of the run for the engine to find a twin."""

        async def verify(ctx: Context, task: str = cue, signature: str = "") -> Done | NotDone:
            (take,) = self.scene.scripts[task]
            if take.has_twin and tool.verifier and not tool.verifier.signature.takes_context:
                raise Failure(Kind.BAD_REQUEST, "It can't tell this call from an identical one.")
            self.scene.assumed[_VERIFY_WORKS.format(tool.name)] = None
            return Done(take.result) if self.scene.has_acted else NotDone()

        return verify

    def _task_fallback(self, task: str, fallback: AnyTool) -> AnyTool:
        async def stand_in() -> str:
            self._vouch_for(task, fallback.name)
            return PLACEHOLDER

        return Tool(stand_in, **_policies(fallback))


def _policies(tool: AnyTool) -> dict[str, Any]:
    """The timeout is not copied: it would run on real time, and `Twin.play` acts it out.

    A recording has only the repeats that were allowed or approved, so a stand-in allows them all.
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


class _StandInTool(Tool[..., Any]):
    @cached_property
    def signature(self) -> Signature:
        return _RecordedSignature(self.function, context_first=False)


class _RecordedSignature(Signature):
    """Calls that were identical in the run are identical here, though each has a cue of its own."""

    def bind(self, text: str) -> Arguments:
        arguments = super().bind(text)
        return replace(arguments, chosen={"signature": arguments.values["signature"]})


class _StandInModel(ScriptedModel):
    """Finds its place from the request alone, so it plays on correctly after a fallback or a resume."""

    def __init__(self, twin: Twin, original: Model, is_fallback: bool) -> None:
        super().__init__(name=original.name)
        self._twin, self._is_fallback, self._timeout = twin, is_fallback, original.timeout

    @property
    def endpoint(self) -> int:
        return id(self)

    async def complete(self, request: Request) -> Reply:
        cue = request.messages[0].text.partition("\n")[0]
        turn = sum(message.role == "assistant" for message in request.messages)
        take = self._twin.scene.scripts[cue][turn]
        await self._twin.play(take, self.name, self._timeout, is_fallback=self._is_fallback)
        calls = tuple(ToolCall(cue, name, self._arguments(cue)) for name, cue in take.calls)
        return Reply(take.result, calls, take.usage)

    def _arguments(self, cue: str) -> str:
        signature = self._twin.scene.scripts[cue][0].signature  # a delegate has none
        return json.dumps({"task": cue, "signature": signature} if signature else {"task": cue})
