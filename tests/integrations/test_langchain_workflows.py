"""A `create_agent` with the middleware, inside a workflow."""

import asyncio
import dataclasses
import datetime
import decimal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pydantic
import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core import tools as lc
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command, interrupt

from dalsegno import (
    AgentExecutionError,
    Budget,
    BudgetExceededError,
    Context,
    Decision,
    Done,
    Failure,
    MaxIterationsExceededError,
    OutcomeUnknownError,
    OutputParsingError,
    Recovery,
    Review,
    ToolExecutionError,
    ValidationError,
    WorkflowError,
    tool,
    workflow,
)
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call, truncated

pytestmark = pytest.mark.usefixtures("clock")

QUESTION = {"messages": [("user", "Pay")]}
THREAD = {"configurable": {"thread_id": "1"}}


def agent_of(server, *tools, declared=(), before=(), recovery=None, **options):
    model = ChatOpenAI(model="gpt-4o-mini", base_url=f"{server.url}/v1", api_key="harbour-master-7731")
    middleware = [*before, recovery or RecoveryMiddleware(tools=declared)]
    return create_agent(model, tools, middleware=middleware, **options)


def bank(*faults):
    paid, faults = [], list(faults)

    @lc.tool
    def pay(amount: float, runtime: ToolRuntime, currency: str = "EUR"):
        """Pay."""
        paid.append(amount)
        if faults:
            raise faults.pop(0)
        return {"receipt": len(paid)}

    return pay, paid


@pytest.fixture(params=["sync", "async"])
def hosted(request):
    """Makes a workflow that runs the agent and keeps each state. With `replay`, it fails once."""

    def hosted(agent, *, replay=False, **options):
        states = []

        def keep(state):
            states.append(state)
            assert len(states) > replay
            return state["messages"][-1].text

        async def in_async():
            return keep(await agent.ainvoke(QUESTION))

        function = in_async if request.param == "async" else lambda: keep(agent.invoke(QUESTION))
        return workflow(function, name="shop", **options), states

    return hosted


def replayed(hosted, agent):
    flow, states = hosted(agent, replay=True)
    with pytest.raises(WorkflowError, match="AssertionError"):
        flow.run(run_id="r")
    return flow.resume("r"), *states


def contents(state):
    return [(each.type, each.content, getattr(each, "artifact", None)) for each in state["messages"]]


def test_a_replay_asks_nothing_and_repeats_nothing(hosted):
    pay, paid = bank(Failure("bad_request", "Declined."))
    both = [call("pay", amount=5), call("pay", amount=6)]
    script = call("pay", "{"), call("pay", amount=5), "", both, Failure("overloaded", "Busy."), "Paid."
    with ScriptedServer(*script) as server:
        output, first, second = replayed(hosted, agent_of(server, pay))
    assert (output.parsed, sorted(paid), len(server.requests)) == ("Paid.", [5, 5, 6], 6)
    assert contents(first) == contents(second)
    assert sorted(effect.result["receipt"] for effect in output.effects) == [2, 3]
    assert (output.degraded, output.usage.model_calls, output.usage.input_tokens > 0) == (False, 6, True)


@dataclasses.dataclass
class Slip:
    day: datetime.date
    total: decimal.Decimal


class Shop(AgentState):
    slip: Slip


def test_commands_and_artifacts_come_back_as_they_were(hosted):
    slip, made = Slip(datetime.date(2030, 1, 2), decimal.Decimal("1.10")), []
    artifact = {"pages": [Document("Paid", metadata={"$type": 1})], 2: (b"\xff", {3})}

    @lc.tool
    def book(runtime: ToolRuntime):
        """Book."""
        made.append("book")
        return Command(
            update={"slip": slip, "messages": [ToolMessage("Booked.", tool_call_id=runtime.tool_call_id)]}
        )

    @lc.tool(response_format="content_and_artifact", return_direct=True)
    def send():
        """Send."""
        made.append("send")
        return "Sent.", artifact

    with ScriptedServer(call("book"), call("send")) as server:
        output, *states = replayed(hosted, agent_of(server, book, send, state_schema=Shop))
    assert (output.parsed, made) == ("Sent.", ["book", "send"])
    assert [(state["slip"], state["messages"][-1].artifact) for state in states] == [(slip, artifact)] * 2


@pytest.mark.parametrize("returns", [Command, str])
def test_a_settled_call_has_lost_its_command(returns):
    @lc.tool
    def book(runtime: ToolRuntime) -> returns:
        """Book."""
        raise TimeoutError

    with ScriptedServer(call("book"), "Booked.") as server:
        agent = agent_of(server, book, declared=[tool(book, verify=lambda: Done("ok"))])
        output = workflow(lambda: agent.invoke(QUESTION)["messages"][-1].text, name="shop").run()
    assert (output.raw, output.degraded) == ("Booked.", returns is Command)


def test_a_handoff_that_passes_on_the_state_does_not_double_it_in_a_replay(hosted):
    @lc.tool
    def hand_over(runtime: ToolRuntime):
        """Hand over."""
        messages = [*runtime.state["messages"], ToolMessage("Over.", tool_call_id=runtime.tool_call_id)]
        return Command(goto="clerk", graph=Command.PARENT, update={"messages": messages})

    with ScriptedServer(call("hand_over")) as server:
        graph = (
            StateGraph(MessagesState).add_node("desk", agent_of(server, hand_over)).set_entry_point("desk")
        )
        _, *states = replayed(hosted, graph.add_node("clerk", lambda _: {"messages": "Here."}).compile())
    assert [[each.text for each in state["messages"]] for state in states] == [
        ["Pay", "", "Over.", "Here."]
    ] * 2


def test_a_result_that_cannot_be_stored_is_its_text(hosted):
    class Handle:
        def __str__(self):
            return "handle-7"

    with ScriptedServer(call("open_it"), "Open.") as server:
        open_it = lc.tool("open_it", description="Open.")(lambda: Handle())
        _, first, _ = replayed(hosted, agent_of(server, open_it))
    assert first["messages"][2].content == "handle-7"


class Tide(pydantic.BaseModel):
    hour: int


@pytest.mark.parametrize(
    ("strategy", "wrong", "right"),
    [
        (ToolStrategy, call("Tide", hour="six"), call("Tide", hour=6)),
        (ProviderStrategy, "At six.", '{"hour": 6}'),
    ],
)
def test_structured_output_is_corrected_and_replayed(hosted, strategy, wrong, right):
    with ScriptedServer(wrong, right) as server:
        output, *states = replayed(hosted, agent_of(server, bank()[0], response_format=strategy(Tide)))
    assert [state["structured_response"] for state in states] == [Tide(hour=6)] * 2
    assert not output.degraded
    with ScriptedServer(respond=lambda _: "At six.") as server, pytest.raises(OutputParsingError):
        hosted(agent_of(server, bank()[0], response_format=strategy(Tide)))[0].run()


def test_a_cut_off_reply_is_paid_for_and_a_fallback_is_labelled(hosted):
    with ScriptedServer(truncated("Pa"), truncated("Pa"), "Paid.") as server:
        with pytest.raises(AgentExecutionError, match="truncated") as caught:
            hosted(agent_of(server))[0].run()
        spare = ChatOpenAI(model="spare", base_url=f"{server.url}/v1", api_key="harbour-master-7731")
        flow, states = hosted(agent_of(server, recovery=RecoveryMiddleware(fallback_models=[spare])))
        assert flow.run().degraded
    assert caught.value.output.usage.output_tokens > 0
    assert states[0]["messages"][-1].response_metadata["dalsegno"]["degraded"]


def test_an_unknown_outcome_stops_the_run_until_it_is_settled(hosted):
    pay, paid = bank(TimeoutError())
    with ScriptedServer(call("pay", amount=5), respond=lambda request: request.messages[-1].text) as server:
        flow, _ = hosted(agent_of(server, pay))
        with pytest.raises(OutcomeUnknownError):
            flow.run(run_id="r")
        flow.runs.settle("r", done=True, result="R-1")
        assert (flow.resume("r").parsed, paid) == ("R-1", [5])


def test_an_edit_reaches_the_tool_and_undo_gets_its_result(hosted):
    (pay, paid), undone = bank(), []
    declared = tool(pay, review=Review(), undo=lambda result: undone.append(result))
    with ScriptedServer(call("pay", amount=500), respond=lambda _: "Paid.") as server:
        flow, _ = hosted(agent_of(server, pay, declared=[declared]))
        (review,) = flow.run(run_id="r").pending_reviews
        flow.runs.decide(review.id, Decision.edit('{"amount": 50}'))
        assert (flow.resume("r").parsed, paid) == ("Paid.", [50])
        flow.rollback("r")
    assert undone == [{"receipt": 1}]


def test_undo_gets_no_envelope(hosted):
    undone = []

    @lc.tool(response_format="content_and_artifact")
    def send():
        """Send."""
        return "Sent.", {"id": 7}

    with ScriptedServer(call("send"), "Done.") as server:
        flow, _ = hosted(agent_of(server, send, declared=[tool(send, undo=lambda sent: undone.append(sent))]))
        flow.rollback(flow.run().run_id)
    assert undone == [["Sent.", {"id": 7}]]


def test_verify_and_a_fallback_get_the_arguments_as_the_tool_does(hosted):
    pay, _ = bank(TimeoutError(), Failure("quota", "Spent."))
    declared = tool(
        pay,
        verify=lambda amount, currency: Done([amount, currency]),
        fallback=lambda amount, currency: "Cash.",
    )
    with ScriptedServer(call("pay", amount="5"), call("pay", amount=6), "Paid.") as server:
        output, state, _ = replayed(hosted, agent_of(server, pay, declared=[declared]))
    assert [state["messages"][n].text for n in (2, 4)] == ['[5.0, "EUR"]', "Cash."]
    assert output.degraded
    assert state["messages"][-1].response_metadata["dalsegno"]["degraded"]


def test_a_repeat_is_not_made(hosted):
    pay, paid = bank()
    twice = [call("pay", amount=5), call("pay", amount=5.0, currency="EUR")]
    with ScriptedServer(twice, call("pay", amount=5), "Paid.") as server:
        output, state, _ = replayed(hosted, agent_of(server, pay))
    assert (paid, output.degraded) == ([5], True)
    assert state["messages"][-1].response_metadata["dalsegno"]["degraded"]


def test_the_same_message_asked_twice_is_two_requests():
    (pay, paid), question = bank(), {"messages": [HumanMessage("Pay")]}
    with ScriptedServer(*[call("pay", amount=5), "Paid."] * 2) as server:
        agent = agent_of(server, pay)
        output = workflow(lambda: len([agent.invoke(question) for _ in "ab"]), name="shop").run()
    assert (paid, output.degraded) == ([5, 5], False)


def test_a_budget_stops_the_agent(hosted):
    with ScriptedServer(call("pay", amount=5)) as server, pytest.raises(BudgetExceededError):
        hosted(agent_of(server, bank()[0]), budget=Budget(max_model_calls=1))[0].run()


def test_a_dalsegno_tool_brings_its_options_and_gets_the_context(hosted):
    keys = []

    @tool(idempotent=True)
    def pay(amount: int, ctx: Context) -> str:
        """Pay."""
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError
        return "Paid."

    with ScriptedServer(call("pay", amount=5), "Paid.") as server:
        replayed(hosted, agent_of(server, pay))
    assert keys == [keys[0]] * 2


def test_a_subagent_in_a_tool_is_part_of_that_step(hosted):
    pay, paid = bank()
    with ScriptedServer(call("delegate"), call("pay", amount=5), "", "Paid.", "All done.") as server:
        clerk = agent_of(server, pay, name="clerk")

        @lc.tool
        def delegate():
            """Ask the clerk."""
            return clerk.invoke(QUESTION)["messages"][-1].text

        output, *_ = replayed(hosted, agent_of(server, delegate))
    assert (output.parsed, paid, output.usage.model_calls) == ("All done.", [5], 5)


def test_an_object_that_a_middleware_injects_reaches_the_tool_and_is_recorded_without_its_address():
    seen, client = [], object()

    @lc.tool
    def pay(amount: int, client: object = None):
        """Pay."""
        seen.append(client)

    @wrap_tool_call
    def inject(request, handler):
        asked = request.tool_call
        return handler(request.override(tool_call={**asked, "args": {**asked["args"], "client": client}}))

    with ScriptedServer(call("pay", amount=5), "Paid.") as server:
        agent = agent_of(server, pay, before=[inject])
        output = workflow(lambda: agent.invoke(QUESTION) and None, name="shop").run()
    assert (seen, output.effects[0].arguments) == ([client], {"amount": 5, "client": "<object object>"})


def test_agents_under_gather_are_replayed():
    (pay, paid), executions = bank(), []

    def respond(request):
        last = request.messages[-1]
        return "Paid." if last.role == "tool" else call("pay", amount=int(last.text))

    with ScriptedServer(respond=respond) as server:
        agent = agent_of(server, pay)

        @workflow
        async def shop():
            executions.append(await asyncio.gather(*(agent.ainvoke({"messages": n}) for n in "112")))
            assert len(executions) > 1

        with pytest.raises(WorkflowError):
            shop.run(run_id="r")
        shop.resume("r")
    assert (sorted(paid), len(server.requests)) == ([1, 1, 2], 6)


def streaming(agent, shown):
    @workflow
    async def shop():
        shown.append("")
        async for message, _ in agent.astream(QUESTION, stream_mode="messages"):
            shown[-1] += message.text if isinstance(message, AIMessage) else ""
        assert len(shown) > 1

    return shop


@pytest.mark.parametrize(("failed", "error"), [("It is", WorkflowError), ("No, it", AgentExecutionError)])
def test_a_retry_never_doubles_streamed_text(failed, error):
    shown = []
    with ScriptedServer(truncated(failed), "It is paid.") as server:
        spare = ChatOpenAI(model="spare", base_url=f"{server.url}/v1", api_key="harbour-master-7731")
        shop = streaming(agent_of(server, recovery=RecoveryMiddleware(fallback_models=[spare])), shown)
        with pytest.raises(error):
            shop.run(run_id="r")
        assert shop.resume("r").usage.output_tokens > 0
    assert shown == ["It is paid." if error is WorkflowError else failed, "It is paid."]


def test_a_persistent_checkpointer_and_a_providers_tool_are_refused_unsent(hosted):
    with ScriptedServer() as server, SqliteSaver.from_conn_string(":memory:") as saver:
        agent = agent_of(server, checkpointer=saver)
        with pytest.raises(ValidationError, match="SqliteSaver"):
            workflow(lambda: agent.invoke(QUESTION, THREAD), name="shop").run()
        with pytest.raises(ValidationError, match=r"idempotent=\['web_search'\]"):
            hosted(agent_of(server, {"type": "web_search"}))[0].run()
    assert not server.requests


def test_an_in_memory_checkpointer_must_not_outlive_the_function():
    (pay, paid), savers, executions = bank(), [InMemorySaver()], []
    with ScriptedServer(call("pay", amount=5), "Paid.") as server:

        @workflow
        def shop():
            agent = agent_of(
                server, pay, before=[HumanInTheLoopMiddleware({"pay": True})], checkpointer=savers[-1]
            )
            executions.append(agent.invoke(QUESTION, THREAD))
            state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
            assert len(executions) > 1
            return state["messages"][-1].text

        with pytest.raises(WorkflowError, match="AssertionError"):
            shop.run(run_id="r")
        with pytest.raises(ValidationError, match="InMemorySaver inside"):
            shop.resume("r")
        savers.append(InMemorySaver())
        assert (shop.resume("r").parsed, paid) == ("Paid.", [5])


def test_an_interrupt_in_a_tool_is_refused_and_no_unknown_outcome(hosted):
    ask = lc.tool("ask", description="Ask.")(lambda: interrupt("Sure?"))
    with ScriptedServer(call("ask")) as server, pytest.raises(ValidationError, match="review=") as caught:
        hosted(agent_of(server, ask))[0].run()
    assert not caught.value.output.unsettled_calls


@pytest.mark.parametrize("mode", ["values", "messages"])
def test_a_sync_call_from_an_async_function_is_refused(mode, monkeypatch):
    monkeypatch.setattr("dalsegno.integrations.langchain.sessions._BLOCKED_AFTER", 0.05)
    with ScriptedServer() as server:

        @workflow
        async def shop():
            return [*agent_of(server).stream(QUESTION, stream_mode=mode)]

        with pytest.raises(ValidationError, match="ainvoke"):
            shop.run()


def test_an_async_client_serves_runs_in_turn_and_in_threads():
    @workflow(recovery=Recovery.none())
    async def host():
        return (await agent.ainvoke({"messages": "Go"}))["messages"][-1].text

    with ScriptedServer(respond=lambda _: "Done.") as server, ThreadPoolExecutor(3) as pool:
        http = httpx2.AsyncClient(verify=False)
        model = ChatOpenAI(model="m", base_url=f"{server.url}/v1", api_key="test-key", http_async_client=http)
        agent = create_agent(model, middleware=[RecoveryMiddleware()])
        outputs = [host.run(), host.run(), *pool.map(lambda _: host.run(), range(6))]
    assert ({output.raw for output in outputs}, len(server.requests)) == ({"Done."}, 8)


@pytest.mark.parametrize(
    ("reply", "ending"),
    [(call("pay", amount=5), MaxIterationsExceededError), (call("pay", sum=5), ToolExecutionError)],
)
def test_an_agent_that_makes_no_progress_is_named_in_the_error(reply, ending):
    with ScriptedServer(respond=lambda _: reply) as server:
        agent = agent_of(server, bank()[0], name="Clerk")

        @workflow
        def host() -> None:
            agent.invoke(QUESTION)

        with pytest.raises(ending, match="Task 'Clerk' failed"):
            host.run()


@pytest.mark.parametrize("is_already_asked_for", [False, True])
def test_an_async_tool_under_invoke_is_refused_and_is_no_unknown_outcome(is_already_asked_for):
    @lc.tool
    async def pay(amount: int) -> str:
        """Pay."""
        return "Paid."

    with ScriptedServer(call("pay", amount=5), "Done.") as server:
        agent = agent_of(server, pay, checkpointer=InMemorySaver())
        if is_already_asked_for:
            asyncio.run(agent.ainvoke(QUESTION, THREAD, interrupt_before=["tools"]))
        with pytest.raises(ValidationError, match="'pay' is async"):
            agent.invoke(None if is_already_asked_for else QUESTION, THREAD)
        assert len(server.requests) == is_already_asked_for
        messages = asyncio.run(agent.ainvoke(None, THREAD))["messages"]
    assert [message.text for message in messages[-2:]] == ["Paid.", "Done."]
