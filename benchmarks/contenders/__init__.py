"""The frameworks that are compared. A contender's module is imported only in that contender's own process."""

from dataclasses import dataclass
from pkgutil import resolve_name

from benchmarks.contenders.pipeline import Pipeline, Setup


@dataclass(frozen=True)
class Contender:
    title: str
    pipeline: str

    def build(self, setup: Setup) -> Pipeline:
        return resolve_name(f"{__name__}.{self.pipeline}")(setup)


CONTENDERS = {
    "dalsegno": Contender("dalsegno", "dalsegno:Defaults"),
    "dalsegno-idempotent": Contender("dalsegno, idempotent tool", "dalsegno:Idempotent"),
    "floor": Contender("The floor", "floor:Floor"),
    "bare": Contender("The floor, less its commits", "floor:Bare"),
    "langchain": Contender("LangChain", "langchain:Defaults"),
    "langchain-recovery": Contender("LangChain, recovery", "langchain:Recovering"),
    "langchain-checks": Contender("LangChain, recovery and checks", "langchain:Checked"),
    "langgraph": Contender("LangGraph, SQLite", "langgraph:Checkpointed"),
    "langgraph-sync": Contender("LangGraph, SQLite, sync durability", "langgraph:Synchronous"),
    "langgraph-delta": Contender("LangGraph, SQLite, delta channel", "langgraph:Delta"),
    "pydantic": Contender("pydantic-ai", "pydantic_ai:Defaults"),
    "pydantic-recovery": Contender("pydantic-ai, recovery", "pydantic_ai:Recovering"),
    "pydantic-dbos": Contender("pydantic-ai, DBOS on SQLite", "dbos:Durable"),
    "agents": Contender("OpenAI Agents", "openai_agents:Defaults"),
    "agents-recovery": Contender("OpenAI Agents, recovery", "openai_agents:Recovering"),
    "agents-checks": Contender("OpenAI Agents, recovery and checks", "openai_agents:Checked"),
    "agents-session": Contender("OpenAI Agents, SQLite session", "openai_agents:WithSession"),
    "sdk": Contender("An SDK loop", "sdk:Loop"),
    "langchain-dalsegno": Contender("LangChain with dalsegno", "adapted.langchain:Adapted"),
    "pydantic-dalsegno": Contender("pydantic-ai with dalsegno", "adapted.pydantic_ai:Adapted"),
    "agents-dalsegno": Contender("OpenAI Agents with dalsegno", "adapted.openai_agents:Adapted"),
    "sdk-dalsegno": Contender("An SDK loop with dalsegno", "adapted.sdk:Adapted"),
}

PLAIN_PEERS = ("langchain", "pydantic", "agents")
ADAPTED = {f"{name}-dalsegno": name for name in (*PLAIN_PEERS, "sdk")}  # each to its framework alone
ALONE_AND_ADAPTED = tuple(name for adapted, alone in ADAPTED.items() for name in (alone, adapted))
DURABLE_PEERS = ("langgraph", "langgraph-delta", "pydantic-dbos", "agents-session")
RECOVERING_PEERS = (
    "langchain-recovery",
    "langchain-checks",
    "pydantic-recovery",
    "agents-recovery",
    "agents-checks",
)
