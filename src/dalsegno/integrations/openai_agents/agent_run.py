"""What the model, the tools and the handoffs of one `Runner.run` share."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agents import RunConfig

from dalsegno.errors import ValidationError
from dalsegno.integrations.openai_agents.context_changes import Watch
from dalsegno.workflows.external import Session

if TYPE_CHECKING:
    from dalsegno.integrations.openai_agents.agent import DurableAgent


@dataclass
class AgentRun:
    """One run, through all its handoffs.

    Attributes:
        agent: The agent whose turn it is.
        config: The `RunConfig` as the user gave it.
        is_guarded: A guardrail may yet reject the run, so the workflow's stream shows none of its text.
        restored: What a replay has put back in the context, for `Watch`.
        call_ids: The ids that the calls so far have had.
    """

    session: Session
    agent: DurableAgent
    config: RunConfig
    is_guarded: bool
    restored: dict[str, str]
    call_ids: set[str] = field(default_factory=set)

    def watch(self, context: object) -> Watch:
        return Watch(context, self.session, self.restored)

    @property
    def model_timeout(self) -> float | None:
        own = vars(self.agent)["model_settings"]
        return (self.config.model_settings and self.config.model_settings.timeout) or own.timeout


active_run: ContextVar[AgentRun | None] = ContextVar("dalsegno_openai_agents_run", default=None)


def current_run() -> AgentRun:
    if run := active_run.get():
        return run
    raise ValidationError(
        "This durable agent was not started by dalsegno's runner, so its calls would not be recorded. "
        "Start it with Runner.run(durable(agent), ...), after any set_default_agent_runner of your own."
    )
