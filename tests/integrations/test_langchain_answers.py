"""The checks on replies and arguments, in the middleware and with LangChain's parts in an `Agent`."""

import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import StructuredTool, tool
from langchain_openai import ChatOpenAI
from support.model_calls import completion
from support.pipelines import agent, fails, last_said, solo
from support.sizes import thorough

from dalsegno import Agent, AgentExecutionError, Recovery
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call

pytestmark = pytest.mark.usefixtures("clock")

AS_TEXT = '[TOOL_CALLS]moor[ARGS]{"fee": 4}'
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def openai(server, **options):
    return ChatOpenAI(model="scripted", base_url=f"{server.url}/v1", api_key="harbour-master-7731", **options)


def anthropic(server, **options):
    options = {"max_tokens": 2000, **options}
    return ChatAnthropic(model="scripted", base_url=server.url, api_key="harbour-master-7731", **options)


def in_graph(model, tools=(), prompt="Moor the ship.", recovery=None, **options):
    graph = create_agent(model, tools, middleware=[RecoveryMiddleware(recovery)], **options)
    return graph.invoke({"messages": [("user", prompt)]})


@pytest.fixture(params=["middleware", "agent"])
def answer(request):
    def answer(model, tools=(), prompt="Moor the ship."):
        if request.param == "middleware":
            return in_graph(model, tools, prompt)["messages"][-1].text
        return solo(Agent("Pilot", model=model, tools=tools, background=prompt)).run().raw

    return answer


@pytest.fixture
def moored():
    return []


@pytest.fixture
def moor(moored):
    @tool
    def moor(fee: float = 0, berths: list[int] | None = None) -> str:
        """Moor the ship."""
        moored.append((fee, berths))
        return "Moored \ud835."

    return moor


@pytest.mark.parametrize("bad", [AS_TEXT, "", "<think>Which berth", "berth " * 400], ids=len)
@pytest.mark.parametrize("connect", [openai, thorough(lambda server: anthropic(server, **THINKING))])
def test_a_reply_that_is_no_answer_is_corrected(answer, connect, bad, moor, moored):
    steps = call("moor", fee=1), bad, bad, call("moor", fee=2), "<think>Hm.</think>Done."
    with ScriptedServer(*steps) as server:
        assert answer(connect(server), [moor]) == "Done."
    assert (moored, server.rejections) == ([(1, None), (2, None)], [])
    assert "Your last reply" in str(server.requests[3].body["messages"][-1])


def test_a_correction_stays_out_of_the_state_and_within_the_attempts(moor):
    with ScriptedServer(AS_TEXT, "<think>Hm.</think>Done.", AS_TEXT) as server:
        _, reply = in_graph(openai(server), [moor])["messages"]
        fails(AgentExecutionError, in_graph, openai(server), [moor], recovery=Recovery.none())
    assert reply.response_metadata["dalsegno"]["reasoning"] == "Hm."
    assert len(server.requests) == 3


@pytest.mark.parametrize("limit", [lambda s: openai(s, max_tokens=7), lambda s: openai(s).bind(max_tokens=7)])
def test_a_reply_that_used_the_models_limit_is_cut_off(answer, limit):
    with ScriptedServer(
        completion(role="assistant", usage={"prompt_tokens": 9, "completion_tokens": 7})
    ) as server:
        assert fails(AgentExecutionError, answer, limit(server)).failure.kind == "truncated"


def test_a_prompt_that_the_server_cut_has_overflowed(answer):
    with ScriptedServer(
        completion(role="assistant", usage={"prompt_tokens": 2048, "completion_tokens": 7})
    ) as server:
        error = fails(AgentExecutionError, answer, openai(server), prompt="A calm sea today. " * 5000)
    assert error.failure.kind == "context_overflow"


@pytest.mark.parametrize("connect", [openai, thorough(anthropic)])
@pytest.mark.parametrize("arguments", ['{"fee": NaN}', '{"fee": "inf"}', '{"berths": [1, true]}'])
def test_what_is_no_number_reaches_no_tool(answer, connect, arguments, moor, moored):
    with ScriptedServer(call("moor", arguments), call("moor", fee=3), "Done.") as server:
        answer(connect(server), [moor])
    assert (moored, server.rejections) == ([(3, None)], [])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("null", (0, None)), ('{"berths": "[4]"}', (0, [4]))],
)
def test_arguments_are_read_as_meant(answer, arguments, expected, moor, moored):
    with ScriptedServer(call("moor", arguments), "Done.") as server:
        answer(openai(server), [moor])
    assert moored == [expected]
    assert "invalid" not in str(server.requests[-1].body["messages"])


def test_a_tool_with_only_a_schema_is_read_by_it():
    got = []
    berths = {"type": "array", "items": {"type": "integer"}}
    schema = {"type": "object", "properties": {"berths": berths, "note": {"type": ["string", "array"]}}}
    moor = StructuredTool(
        name="moor", description="Moor.", args_schema=schema, func=lambda **kw: got.append(kw)
    )
    worker = agent(call("moor", berths=[True]), call("moor", berths="[4]", note="[5]"), "Done.", tools=[moor])
    solo(worker).run()
    assert got == [{"berths": [4], "note": "[5]"}]
    assert "berths.0: Input should be a number" in last_said(worker, 1)


class Cargo(pydantic.BaseModel):
    hazards: list[str] = []


@pytest.mark.parametrize("connect", [openai, thorough(anthropic)])
@pytest.mark.parametrize(
    ("strategy", "steps"),
    [
        (ToolStrategy, [call("Cargo", Hazards=["fuel"]), call("Cargo", hazards=["fuel"])]),
        (ProviderStrategy, ['{"Hazards": ["fuel"]}', '{"hazards": ["fuel"]}']),
    ],
)
def test_an_unknown_key_in_the_response_format_goes_back(connect, strategy, steps, moor):
    with ScriptedServer(*steps) as server:
        state = in_graph(connect(server), [moor], response_format=strategy(Cargo))
    assert state["structured_response"].hazards == ["fuel"]
    assert "(Hazards)" in str(server.requests[1].body["messages"][-1])


@pytest.mark.parametrize("connect", [openai, thorough(anthropic)])
def test_the_response_format_is_read_after_the_thinking(connect, moor):
    with ScriptedServer('<think>{"hazards": []}</think>{"hazards": ["fuel"]}') as server:
        state = in_graph(connect(server), [moor], response_format=ProviderStrategy(Cargo))
    assert state["structured_response"].hazards == ["fuel"]
