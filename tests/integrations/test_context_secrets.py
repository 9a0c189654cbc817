"""A key in an agent's own deps or context is hidden like one in the run's."""

from dataclasses import dataclass

import agents
import pytest
from integrations.openai_agents_support import model
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_openai import ChatOpenAI
from pydantic_ai import RunContext
from support.pydantic_agents import agent_at

from dalsegno import OutcomeUnknownError, Runs, WorkflowError, workflow
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.integrations.openai_agents import durable
from dalsegno.testing import ScriptedServer, call


@dataclass
class Account:
    api_key: str


def refuse(account):
    raise RuntimeError(f"401 for /v1/{account.api_key}/geo")


def with_pydantic_ai(server, account):
    def look(ctx: RunContext) -> str:
        return refuse(ctx.deps)

    return agent_at(server, look).run_sync("Go", deps=account).output


def with_openai_agents(server, account):
    @agents.function_tool
    def look(ctx: agents.RunContextWrapper) -> str:
        return refuse(ctx.context)

    agent = durable(agents.Agent("Clerk", model=model(server), tools=[look]))
    return agents.Runner.run_sync(agent, "Go", context=account).final_output


def with_langchain(server, account):
    def look(runtime: ToolRuntime[Account]) -> str:
        """Look a place up."""
        return refuse(runtime.context)

    chat = ChatOpenAI(model="gpt-4o-mini", base_url=f"{server.url}/v1", api_key="test-key")
    agent = create_agent(chat, [look], context_schema=Account, middleware=[RecoveryMiddleware()])
    return agent.invoke({"messages": "Go"}, context=account)["messages"][-1].text


frameworks = pytest.mark.parametrize("run", [with_pydantic_ai, with_openai_agents, with_langchain])


@frameworks
def test_it_is_not_in_a_tools_error(run):
    with ScriptedServer(call("look")) as server, pytest.raises(OutcomeUnknownError) as raised:
        workflow(lambda: run(server, Account("plum-orchard")), name="w").run(run_id="r")
    assert "/v1/[redacted]/geo" in str(raised.value)
    assert "plum-orchard" not in str(Runs().store.read("r"))


@frameworks
def test_it_is_not_in_a_later_error_of_the_function(run):
    def job():
        run(server, account := Account("pear-orchard"))
        refuse(account)

    with ScriptedServer("Done.") as server, pytest.raises(WorkflowError, match=r"/v1/\[redacted\]/geo"):
        workflow(job).run()


@frameworks
def test_it_is_not_shown_in_an_output(run):
    key = f"orchard-{run.__name__}"
    with ScriptedServer(f"It is {key}.") as server:
        output = workflow(lambda: run(server, Account(key)), name="w").run()
    assert (key in output.raw, key in str(output.to_dict())) == (True, False)


def test_the_middleware_hides_it_outside_a_workflow():
    with ScriptedServer(call("look")) as server, pytest.raises(OutcomeUnknownError) as raised:
        with_langchain(server, Account("lime-orchard"))
    assert "/v1/[redacted]/geo" in str(raised.value)
