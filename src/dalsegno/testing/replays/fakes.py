"""A task with all of the original's code but its models and functions, which the player answers for.

A drill's fakes follow the recording whatever they are sent. These keep the real prompts, schemas, types and
checks, since those are what a replay tests.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.models import Model, Reply, Request
from dalsegno.runtime.threads import in_thread
from dalsegno.spec.interception import interceptor
from dalsegno.spec.plan import PlannedTask, ResolvedAgent
from dalsegno.spec.tools import AnyTool
from dalsegno.testing.drills.recording import reply_of
from dalsegno.testing.replays.functions import FakeFunction
from dalsegno.testing.replays.guardrails import blocking_again, passing_blocked
from dalsegno.testing.replays.player import Asker, FindAsker, Player
from dalsegno.testing.sandbox import live_model
from dalsegno.workflows.external import ExternalModel, ModelCall
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.steps import StepRequest


class ReplayFakes:
    """`tools` are a test's own functions, for the calls that the recording lacks."""

    def __init__(self, player: Player, tools: Mapping[str, Callable[..., Any]]) -> None:
        self._player, self._tools = player, tools

    def step(self, step: StepRequest) -> PlannedTask:
        if step.run_with and step.kind == "call":
            self._player.external_tools.add(step.subject)
        return self.task(step.planned, partial(_asker_in_step, step.subject))

    def child_task(self, planned: PlannedTask) -> PlannedTask:
        return self.task(planned, partial(_asker_in_step, planned.name, f"/{planned.name}"))

    def model_call(self, call: ModelCall) -> ModelCall:
        inside = interceptor.get()
        find: FindAsker = partial(_asker_in_step, call.agent)
        if isinstance(inside, InsideStep) and inside.scope:  # a guardrail is running an agent
            find = partial(Asker, inside.name, inside.scope.run.steps[inside.name].started.subject)
        return replace(call, models=self._models(call.models, find))

    def task(self, planned: PlannedTask, find: FindAsker) -> PlannedTask:
        guardrails = [*map(blocking_again, planned.task.output_guardrails)]
        given = planned.arguments.data if planned.arguments else {}
        return replace(
            planned,
            task=replace(planned.task, output_guardrails=guardrails),
            resolved_agent=planned.resolved_agent and self._agent(planned.resolved_agent, find, {}),
            handler=planned.handler and self._tool(planned.handler, find, given),
            fallback=planned.fallback and self._tool(planned.fallback, find, {}),
            output=planned.output and passing_blocked(planned.output),
        )

    def _agent(
        self, original: ResolvedAgent, find: FindAsker, made: dict[ResolvedAgent, ResolvedAgent]
    ) -> ResolvedAgent:
        if original not in made:
            model, *fallbacks = self._models(original.agent.models, find)
            tools = {name: self._tool(each, find, None) for name, each in original.tools.items()}
            fake = ResolvedAgent(replace(original.agent, model=model, fallback_models=fallbacks), tools)
            made[original] = fake
            fake.delegates.update(
                {n: self._agent(each, find, made) for n, each in original.delegates.items()}
            )
        return made[original]

    def _tool(self, tool: AnyTool, find: FindAsker, given: dict[str, Any] | None) -> AnyTool:
        return FakeFunction(self._player, tool, find, given, self._tools.get(tool.name)).tool()

    def _models(self, models: Sequence[Model], find: FindAsker) -> list[Any]:
        return [
            _Model(self._player, each, find, has_fallback=n == 0 and len(models) > 1)
            for n, each in enumerate(models)
        ]


def _asker_in_step(subject: str, suffix: str = "") -> Asker:
    inside = interceptor.get()
    assert isinstance(inside, InsideStep)
    assert inside.scope
    return Asker(inside.name + suffix, subject, inside.scope.run.steps[inside.name].started.signature)


class _Model(Model):
    """Answers from the recording, or passes a live task's request on to the real model."""

    own_messages = 0  # as in `ExternalModel`

    def __init__(self, player: Player, real: Model, find: FindAsker, *, has_fallback: bool) -> None:
        self._player, self._real, self._find, self._has_fallback = player, real, find, has_fallback
        self.name, self.timeout, self.takes_files = real.name, real.timeout, real.takes_files

    @property
    def has_price(self) -> bool:
        return True

    async def complete(self, request: Request) -> Reply:
        asker, player = self._find(), self._player
        if player.is_live(asker.task, asker.subject):
            return await self._ask_real(request)
        exchange = await player.find_request(
            asker, request, is_external=isinstance(self._real, ExternalModel)
        )
        await player.attempt(exchange, asker, has_fallback=self._has_fallback)
        assert exchange.reply
        return reply_of(exchange.reply)

    async def _ask_real(self, request: Request) -> Reply:
        self._player.has_gone_live = True
        try:
            await in_thread(self._real.prepare)
        except ValidationError as error:
            self._player.stop(error)
        if isinstance(self._real, ExternalModel):
            self._real.own_messages = self.own_messages
        token = live_model.set(self._real)
        try:
            return await self._real.complete(request)
        finally:
            live_model.reset(token)
