"""LangChain with `RecoveryMiddleware`."""

from benchmarks.contenders import langchain
from benchmarks.contenders.adapted import InWorkflow
from benchmarks.contenders.pipeline import given
from dalsegno.integrations.langchain import RecoveryMiddleware


class Adapted(InWorkflow, langchain.Defaults):
    def build(self):
        middleware = RecoveryMiddleware(**given(max_iterations=self.setup.max_turns))
        return langchain.build_agent(self.setup, middleware=[middleware])
