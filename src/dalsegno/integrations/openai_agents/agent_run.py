"""What the model, the tools and the handoffs of one `Runner.run` share."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from agents import RunConfig

from dalsegno.errors import ValidationError
from dalsegno.integrations.openai_agents.history import History
from dalsegno.workflows.external import Host, Session
from dalsegno.workflows.external.context_changes.watch import Watch

if TYPE_CHECKING:
    from dalsegno.integrations.openai_agents.agent import DurableAgent
    from dalsegno.integrations.openai_agents.streams import Reader


class AgentRun:
    """One run, through all its handoffs and its pauses for approval.

    Attributes:
        agent: The agent whose turn it is.
        config: The `RunConfig` as the user gave it.
        is_guarded: A guardrail may yet reject the run, so the workflow's stream shows none of its text.
        call_ids: The ids that the calls so far have had.
        reader: Is set if the run is streamed.
    """

    def __init__(self, host: Host, caller: AgentRun | None) -> None:
        self.session: Session = Session(host, caller.session if caller else None)
        self.history = History()
        self.call_ids: set[str] = set()
        host.report_undone(self._unmade_calls)

    def go_on(self, agent: DurableAgent, config: RunConfig, caller: AgentRun | None) -> None:
        """Begin the run, or the part of it that follows a pause."""
        self.agent, self.config, self.is_paused = agent, config, False
        self.reader: Reader | None = None
        guardrails = config.input_guardrails or config.output_guardrails or agent.input_guardrails
        self.is_guarded: bool = bool(
            guardrails or (caller and (caller.is_guarded or caller.agent.output_guardrails))
        )

    def _unmade_calls(self) -> Iterator[str]:
        """The SDK may end a run on a call that was invalid, or that awaits approval."""
        if self.is_paused:
            yield "The agent's run stopped for an approval, and was not continued."
        else:
            yield from self.session.conduct.skipped_calls()

    def watch(self, context: object) -> Watch:
        return Watch(context, self.session)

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
