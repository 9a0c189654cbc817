"""The OpenAI Agents SDK with `durable`."""

from benchmarks.contenders import openai_agents
from benchmarks.contenders.adapted import InWorkflow
from benchmarks.contenders.pipeline import Setup
from dalsegno.integrations.openai_agents import durable


class Adapted(InWorkflow, openai_agents.Defaults):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.agent = durable(self.agent)
