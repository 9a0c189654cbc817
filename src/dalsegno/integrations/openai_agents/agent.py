"""The agent that the SDK runs in place of the user's."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agents import Agent, FunctionTool, Model, ModelSettings, RunContextWrapper

from dalsegno.integrations.openai_agents.agent_run import current_run
from dalsegno.integrations.openai_agents.handoffs import DurableHandoff
from dalsegno.integrations.openai_agents.mcp_servers import durable_server
from dalsegno.integrations.openai_agents.model import DurableModel
from dalsegno.integrations.openai_agents.tools import durable_tools
from dalsegno.integrations.openai_agents.views import view_of
from dalsegno.runtime.records import with_fields

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class Family:
    """A durable agent and all that it reaches. Each agent has one view, so handoffs may form cycles."""

    def __init__(self, idempotent: frozenset[str], refusals: frozenset[str]) -> None:
        self.idempotent, self.refusals = idempotent, refusals
        self._views: dict[int, DurableAgent] = {}
        self._agent_tools: dict[int, tuple[FunctionTool, FunctionTool]] = {}

    def view(self, agent: Any) -> DurableAgent:
        if isinstance(agent, DurableAgent):
            return agent
        return self._views.get(id(agent)) or self.add(agent, agent)

    def add(self, original: Agent[Any], attributes: Agent[Any]) -> DurableAgent:
        view = self._views[id(original)] = view_of(attributes, DurableAgent)
        view.original, view.family = original, self
        return view

    def handoff(self, given: Any) -> Any:
        return self.view(given) if isinstance(given, Agent) else DurableHandoff.of(given, self)

    def tool(self, given: Any) -> Any:
        """A `RunState` finds the agent of an agent tool through the tool."""
        agent = getattr(given, "_agent_instance", None)
        if agent is None or isinstance(agent, DurableAgent):
            return given
        if id(given) not in self._agent_tools:
            self._agent_tools[id(given)] = given, with_fields(given, _agent_instance=self.view(agent))
        return self._agent_tools[id(given)][1]


def durable_copy(agent: Any, idempotent: frozenset[str], refusals: frozenset[str]) -> DurableAgent:
    original = agent
    if isinstance(agent, DurableAgent):
        original, idempotent = agent.original, idempotent | agent.family.idempotent
        refusals |= agent.family.refusals
    attributes = {name: [*value] if isinstance(value, list) else value for name, value in vars(agent).items()}
    vars(copy := with_fields(original)).update(attributes)
    return Family(idempotent, refusals).add(original, copy)


class DurableAgent(_Base):  # type: ignore[misc]
    """Is mixed into the class of the user's agent. It holds nothing of a run, so many runs can share it."""

    __slots__ = ()
    original: Agent[Any]
    family: Family

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("model", "model_settings", "tools", "handoffs", "mcp_servers"):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return self.original is (other.original if isinstance(other, DurableAgent) else other)

    @property
    def model(self) -> object:
        """A name is looked up by the run's `DurableProvider`."""
        model = vars(self)["model"]
        return DurableModel(model) if isinstance(model, Model) else model

    @property
    def model_settings(self) -> ModelSettings:
        """The SDK's timeout would span all attempts and the waits between them."""
        settings: ModelSettings = vars(self)["model_settings"]
        return replace(settings, timeout=None) if settings.timeout else settings

    @property
    def tools(self) -> list[Any]:
        return self._translated("tools", self.family.tool)

    @property
    def handoffs(self) -> list[Any]:
        return self._translated("handoffs", self.family.handoff)

    @property
    def mcp_servers(self) -> list[Any]:
        return self._translated("mcp_servers", durable_server)

    def _translated(self, name: str, translate: Any) -> list[Any]:
        given: list[Any] = vars(self)[name]
        if vars(self) is vars(self.original):
            return [*map(translate, given)]
        given[:] = map(translate, given)  # the user may add to the lists of the copy that `durable` returned
        return given

    def clone(self, **changes: Any) -> DurableAgent:
        vars(plain := with_fields(self.original)).update(vars(self))
        return durable_copy(plain.clone(**changes), self.family.idempotent, self.family.refusals)

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Any]:
        return durable_tools(await super().get_all_tools(run_context), self.family)

    async def get_system_prompt(self, run_context: RunContextWrapper[Any]) -> Any:
        """The SDK calls this before each request."""
        current_run().agent = self
        return await super().get_system_prompt(run_context)
