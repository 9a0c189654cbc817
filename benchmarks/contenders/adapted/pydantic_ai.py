"""pydantic-ai with `Durability`."""

from benchmarks.contenders import pydantic_ai
from benchmarks.contenders.adapted import InWorkflow
from dalsegno.integrations.pydantic_ai import Durability


class Adapted(InWorkflow, pydantic_ai.Defaults):
    def options(self) -> dict[str, object]:
        return {"capabilities": [Durability()]}
