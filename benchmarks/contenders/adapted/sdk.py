"""The loop of one's own with `wrap`."""

from benchmarks.contenders import sdk
from benchmarks.contenders.adapted import InWorkflow
from benchmarks.contenders.pipeline import Setup
from dalsegno.integrations.clients import wrap


class Adapted(InWorkflow, sdk.Loop):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.client = wrap(self.client, tools=[self.setup.tool])
