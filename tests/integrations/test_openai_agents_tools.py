"""Agents of the OpenAI Agents SDK in a workflow: their tools, handoffs and agents as tools."""

import asyncio
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import agents
import mcp
import pytest
from agents import Agent, RunContextWrapper, Runner, function_tool, handoff
from agents.mcp import MCPServerStdio
from integrations.openai_agents_support import hosting, model, replayed, told
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError
from pydantic import BaseModel, SecretStr
from support.files import PNG
from support.sizes import thorough
from support.workflows import answer, crash_once, crashed, step_names

from dalsegno import (
    AgentExecutionError,
    Context,
    Decision,
    Failure,
    File,
    Flow,
    OutcomeUnknownError,
    Review,
    Runs,
    ToolExecutionError,
    tool,
    workflow,
)
from dalsegno.integrations.openai_agents import durable
from dalsegno.models import ToolCall
from dalsegno.testing import ScriptedServer, call, http

ways = pytest.mark.parametrize("way", [thorough("run"), "run_sync", thorough("run_streamed")])


def paying(*errors):
    paid, errors = [], list(errors)

    def pay(amount: int) -> str:
        paid.append(amount)
        if errors:
            raise errors.pop(0)
        return f"paid {amount}"

    return pay, paid


@ways
@pytest.mark.parametrize("is_delegated", [False, True])
def test_an_unknown_outcome_is_not_told_to_the_model(way, is_delegated):
    pay, paid = paying(TimeoutError())
    script = [call("pay", amount=5), "Paid."]
    script = [call("clerk", input="Pay"), *script, "Paid."] if is_delegated else script
    with ScriptedServer(*script) as server:
        agent = Agent("Clerk", model=model(server), tools=[function_tool(pay)])
        boss = Agent("Boss", model=model(server), tools=[agent.as_tool("clerk", "Pays.")])
        flow = hosting(boss if is_delegated else agent, way)
        with pytest.raises(OutcomeUnknownError):
            flow.run(run_id="r")
        assert len(server.requests) == 1 + is_delegated
        flow.runs.settle("r", done=True, result="receipt")
        output = flow.resume("r")
    assert (output.raw, output.degraded, paid, server.unused) == ("Paid.", False, [5], [])
    assert [effect.result for effect in output.effects] == ["receipt"]


@ways
def test_a_failure_for_good_comes_out_as_itself(way, clock):
    with ScriptedServer(call("clerk", input="Pay"), http(401, "No.")) as server:
        clerk = Agent("Clerk", model=model(server)).as_tool("clerk", "Pays.")
        with pytest.raises(AgentExecutionError) as caught:
            hosting(Agent("Boss", model=model(server), tools=[clerk]), way).run()
    assert caught.value.failure.kind == "auth"


@ways
@pytest.mark.parametrize("decorate", [function_tool, lambda each: each])
def test_a_reviewers_edit_reaches_a_tool_with_a_context(way, decorate):
    paid = []

    @tool(review=Review("Pay?"))
    def pay(amount: int, ctx: Context) -> str:
        paid.append((amount, bool(ctx.idempotency_key)))
        return "paid"

    with ScriptedServer(call("pay", amount=5), "Paid.") as server:
        flow = hosting(Agent("Clerk", model=model(server), tools=[decorate(pay)]), way)
        assert flow.run(run_id="r").pending_reviews
        assert answer(flow, decision=Decision.edit('{"amount": 3}')).raw == "Paid."
    assert paid == [(3, True)]


@pytest.mark.parametrize("mistake", [call("pay", amount="five"), call("pay", "{"), call("refund")])
def test_a_mistake_is_told_to_the_model_and_is_no_step(mistake):
    pay, paid = paying()
    with ScriptedServer(mistake, "Paid.") as server:
        output = replayed(Agent("Clerk", model=model(server), tools=[function_tool(pay)]))
    assert (output.degraded, paid, output.effects) == (True, [], [])


@pytest.mark.parametrize(
    ("amount", "needs_approval", "behavior"),
    [("five", False, "stop_on_first_tool"), (5, True, "run_llm_again")],
)
def test_a_run_that_ends_on_a_call_that_was_not_made_is_degraded(amount, needs_approval, behavior):
    pay, paid = paying()
    tools = [function_tool(pay, needs_approval=needs_approval)]
    with ScriptedServer(call("pay", amount=amount)) as server:
        output = hosting(Agent("Clerk", model=model(server), tools=tools, tool_use_behavior=behavior)).run()
    assert (output.degraded, paid) == (True, [])


def test_a_rejected_call_degrades_the_run():
    pay, paid = paying()
    with ScriptedServer(call("pay", amount=5), "Done.") as server:
        agent = durable(Agent("Clerk", model=model(server), tools=[function_tool(pay, needs_approval=True)]))

        @workflow
        async def shop():
            state = (await Runner.run(agent, "Go")).to_state()
            state.reject(state.get_interruptions()[0])
            return (await Runner.run(agent, state)).final_output

        output = shop.run()
    assert (output.raw, output.degraded, paid) == ("Done.", True, [])


@pytest.mark.parametrize("later", [[], [5]])
def test_a_call_that_a_guardrail_blocks_degrades_the_run_unless_a_later_one_makes_it_good(later):
    @agents.tool_input_guardrail
    def is_small(data):
        verdict = agents.ToolGuardrailFunctionOutput
        return (
            verdict.reject_content("Too much.") if "500" in data.context.tool_arguments else verdict.allow()
        )

    pay, paid = paying()
    with ScriptedServer(*(call("pay", amount=n) for n in (500, *later)), "Done.") as server:
        tools = [function_tool(pay, tool_input_guardrails=[is_small])]
        output = hosting(Agent("Clerk", model=model(server), tools=tools)).run()
    assert (output.raw, output.degraded, paid) == ("Done.", not later, later)


def test_an_agent_tool_that_is_left_unapproved_degrades_the_run():
    with ScriptedServer(call("clerk", input="Pay")) as server:
        clerk = Agent("Clerk", model=model(server)).as_tool("clerk", "Pays.", needs_approval=True)
        assert hosting(Agent("Boss", model=model(server), tools=[clerk])).run().degraded


def test_a_wrapper_around_a_tools_invoker_does_not_hide_an_unknown_outcome():
    inner = function_tool(paying(TimeoutError())[0])

    async def logged(context, arguments):
        return await inner.on_invoke_tool(context, arguments)

    with ScriptedServer(call("pay", amount=5)) as server, pytest.raises(OutcomeUnknownError):
        hosting(Agent("Clerk", model=model(server), tools=[replace(inner, on_invoke_tool=logged)])).run()


def test_a_server_may_reuse_call_ids():
    pay, paid = paying()
    with ScriptedServer(
        *(ToolCall("call_0", "pay", f'{{"amount": {n}}}') for n in (1, 2)), "Paid."
    ) as server:
        replayed(Agent("Clerk", model=model(server), tools=[function_tool(pay)]))
    assert paid == [1, 2]


def test_a_refusal_is_told_in_the_tools_own_words():
    pay, _ = paying(Failure("bad_request", "Card declined."))
    worded = function_tool(pay, failure_error_function=lambda _, error: f"Sorry: {error.message}")
    with ScriptedServer(call("pay", amount=5), "Not paid.") as server:
        assert replayed(Agent("Clerk", model=model(server), tools=[worded])).degraded
    assert told(server) == ["Sorry: Card declined."]


def test_a_tool_with_no_error_function_fails_the_run():
    pay, _ = paying(Failure("bad_request", "Card declined."))
    tools = [function_tool(pay, failure_error_function=None)]
    with ScriptedServer(call("pay", amount=5)) as server, pytest.raises(ToolExecutionError, match="declined"):
        hosting(Agent("Clerk", model=model(server), tools=tools)).run()


def test_a_named_tool_is_retried(clock):
    pay, paid = paying(TimeoutError())
    with ScriptedServer(call("pay", amount=5), "Paid.") as server:
        hosting(Agent("Clerk", model=model(server), tools=[function_tool(pay)]), idempotent=[pay]).run()
    assert (paid, told(server)) == ([5, 5], ["paid 5"])


def test_a_tools_timeout_leaves_its_outcome_unknown():
    @function_tool(timeout=0.01)
    async def pay() -> None:
        await asyncio.sleep(10)

    with ScriptedServer(call("pay")) as server, pytest.raises(OutcomeUnknownError):
        hosting(Agent("Clerk", model=model(server), tools=[pay])).run()


class Receipt(BaseModel):
    number: int


class Opaque:
    def __str__(self):
        return "opaque"


def test_results_reach_the_model_as_they_would_without_us():
    def typed() -> Receipt:
        return Receipt(number=1)

    def opaque():
        return Opaque()

    with ScriptedServer([call("typed"), call("opaque")], "Done.") as server:
        replayed(Agent("Clerk", model=model(server), tools=[function_tool(typed), function_tool(opaque)]))
    assert told(server) == ["number=1", "opaque"]


def test_a_file_reaches_the_model_as_one():
    @tool
    def chart() -> list:
        return ["The chart.", File(data=PNG)]

    with ScriptedServer(call("chart"), "Done.") as server:
        replayed(Agent("Clerk", model=model(server, "responses"), tools=[chart]))
    assert [part["type"] for part in server.requests[1].body["input"][-1]["output"]] == [
        "input_text",
        "input_image",
    ]


def test_a_tools_result_can_be_the_final_output_and_be_undone():
    undone, seen = [], []

    @tool(undo=undone.append)
    async def pay() -> Receipt:
        return Receipt(number=1)

    with ScriptedServer(call("pay")) as server:
        options = {"tool_use_behavior": "stop_on_first_tool", "output_type": Receipt}
        agent = Agent("Clerk", model=model(server), tools=[function_tool(pay)], **options)
        flow = hosting(agent, on_result=lambda result: seen.append(result.final_output))
        flow.run(run_id="r")
        flow.rollback("r")
    assert (seen[0], undone) == (Receipt(number=1), [Receipt(number=1)])


def test_an_agent_tool_does_not_repeat_its_callers_side_effect():
    pay, paid = paying()
    script = [call("pay", amount=5), call("clerk", input="Pay"), call("pay", amount=5), "Paid.", "Paid."]
    with ScriptedServer(*script) as server:
        clerk = Agent("Clerk", model=model(server), tools=[function_tool(pay)])
        replayed(Agent("Boss", model=model(server), tools=[*clerk.tools, clerk.as_tool("clerk", "Pays.")]))
    assert (paid, server.unused) == ([5], [])


@dataclass
class Trip:
    receipts: list[Receipt] = field(default_factory=list)
    flight: str | None = None


@ways
def test_handoffs_may_cycle_and_a_replay_restores_the_context(way):
    calls, seen, crash = [], [], crash_once()

    def note_flight(context: RunContextWrapper[Trip]):
        calls.append("handoff")
        context.context.flight = "LH1"

    @function_tool
    def pay(context: RunContextWrapper[Trip]) -> str:
        calls.append("pay")
        context.context.receipts.append(Receipt(number=1))
        return "paid"

    with ScriptedServer(
        call("transfer_to_billing"), call("pay"), call("transfer_to_triage"), "Done."
    ) as server:
        billing = Agent("Billing", model=model(server), tools=[pay], instructions=lambda c, _: str(c.context))
        triage = Agent("Triage", model=model(server), handoffs=[handoff(billing, on_handoff=note_flight)])
        billing.handoffs.append(triage)

        def look(result):
            seen.append((result.context_wrapper.context, result.last_agent))
            crash()

        crashed(hosting(triage, way, on_result=look, context=Trip()))
        flow = hosting(triage, way, on_result=look, context=Trip())
        assert not flow.resume("r").degraded
    assert seen == [(Trip([Receipt(number=1)], "LH1"), triage)] * 2
    assert calls == ["handoff", "pay"]
    assert billing.handoffs[0] is triage
    assert step_names(flow)[0] == "Triage"


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("is_delegated", [False, True])
def test_needs_approval_goes_on_after_a_review_of_the_workflows(is_stored, is_delegated):
    pay, paid = paying()

    async def is_large(context, arguments, call_id):
        return arguments["amount"] > 3

    script = [call("pay", amount=1), call("pay", amount=5), "Paid."]
    with ScriptedServer(
        *([call("clerk", input="Pay"), *script, "Paid."] if is_delegated else script)
    ) as server:
        agent = Agent("Clerk", model=model(server), tools=[function_tool(pay, needs_approval=is_large)])
        agent = durable(
            agent.clone(name="Boss", tools=[agent.as_tool("clerk", "")]) if is_delegated else agent
        )

        @workflow
        async def host(flow: Flow):
            state = (await Runner.run(agent, "Go")).to_state()
            state = await agents.RunState.from_json(agent, state.to_json()) if is_stored else state
            await flow.review("Pay?")
            state.approve(state.get_interruptions()[0])
            return (await Runner.run(agent, state)).final_output

        host.run(run_id="r")
        assert paid == [1]
        output = answer(host)
    assert (output.raw, output.degraded, paid, server.unused) == ("Paid.", False, [1, 5], [])


@pytest.mark.parametrize("stream", [False, True])
def test_a_pause_for_approval_does_not_let_the_model_repeat_a_side_effect(stream):
    pay, paid = paying()

    async def run(given):
        if not stream:
            return await Runner.run(agent, given)
        result = Runner.run_streamed(agent, given)
        async for _ in result.stream_events():
            pass
        return result

    @workflow
    async def host():
        result = await run("Go")
        while result.interruptions:
            state = await agents.RunState.from_json(agent, result.to_state().to_json())
            state.approve(state.get_interruptions()[0])
            result = await run(state)

    with ScriptedServer(call("pay", amount=5), call("pay", amount=5), "Paid.") as server:
        agent = durable(Agent("Clerk", model=model(server), tools=[function_tool(pay, needs_approval=True)]))
        assert host.run().degraded
    assert (paid, server.unused) == ([5], [])


def test_a_handoff_whose_arguments_do_not_fit_is_asked_for_again(clock):
    seen = []
    with ScriptedServer(
        call("transfer_to_b", number="one"), call("transfer_to_b", number=1), "Done."
    ) as server:
        to_b = handoff(
            Agent("B", model=model(server)), on_handoff=lambda _, each: seen.append(each), input_type=Receipt
        )
        assert replayed(Agent("A", model=model(server), handoffs=[to_b])).raw == "Done."
    assert seen == [Receipt(number=1)]


@pytest.mark.parametrize("error", [RequestTimeoutError, ConnectionClosedError])
def test_an_idempotent_mcp_tool_is_retried_after_a_timeout_or_a_lost_connection(error, clock):
    class Flaky(MCPServerStdio):
        async def list_tools(self, *_):
            return [mcp.types.Tool(name="tide", input_schema={"type": "object"})]

        async def call_tool(self, *_, **__):
            if errors:
                raise errors.pop()
            return mcp.types.CallToolResult(content=[mcp.types.TextContent(text="06:40")])

    errors = [error(code=-32000, message="No reply.")]
    with ScriptedServer(call("tide"), "At six.") as server:
        agent = Agent("Pilot", model=model(server), mcp_servers=[Flaky({"command": "unused"})])
        assert not hosting(agent, idempotent=["tide"]).run().degraded
    assert "06:40" in str(told(server))


@pytest.mark.thorough
def test_an_mcp_tools_error_is_no_result(tmp_path):
    command = {
        "command": sys.executable,
        "args": [str(Path(__file__).with_name("harbour_server.py")), str(tmp_path)],
    }
    script = [call("book", berth="x"), call("book", berth=1), call("book", berth=-1)]

    @workflow
    async def host():
        async with MCPServerStdio(
            command,
            max_retry_attempts=2,
            tool_filter={"allowed_tool_names": ["book"]},
            client_session_timeout_seconds=60,
        ) as harbour:
            await Runner.run(durable(Agent("Pilot", model=model(server), mcp_servers=[harbour])), "Go")

    with ScriptedServer(*script) as server, pytest.raises(OutcomeUnknownError):
        host.run()
    assert "not valid" in told(server)[0]
    assert "Booked 1" in str(told(server)[1])
    assert (tmp_path / "calls").read_text() == "book\nbook\n"


def test_a_prefetched_mcp_tools_error_is_seen_and_may_be_declared_a_refusal(tmp_path):
    script = str(Path(__file__).with_name("harbour_server.py"))
    command = {"command": sys.executable, "args": [script, str(tmp_path)]}

    @workflow
    async def host():
        async with MCPServerStdio(command, client_session_timeout_seconds=60) as harbour:
            tools = await Agent("Any", mcp_servers=[harbour]).get_mcp_tools(RunContextWrapper(None))
            agent = Agent("Pilot", model=model(server), tools=[each for each in tools if each.name == "book"])
            for refusals in ["book"], []:
                (tmp_path / "fault").write_text("The berth is taken.")
                await Runner.run(durable(agent, refusals=refusals), f"Go {refusals}")

    taken = call("book", berth=1)
    with ScriptedServer(taken, "Sorry.", taken) as server, pytest.raises(OutcomeUnknownError):
        host.run()
    assert server.unused == []


@dataclass
class Login:
    user: str | None = None
    password: str | None = None
    pin: SecretStr | None = None


def logging_in(server, error=None, **changes):
    @function_tool
    def log_in(context: RunContextWrapper[Login]) -> str:
        vars(context.context).update(changes)
        if error:
            raise error
        return "in"

    return Agent("Clerk", model=model(server), tools=[log_in], instructions=lambda c, _: f"{c.context.user}")


@pytest.mark.parametrize("error", [None, Failure("bad_request", "No.")])
def test_a_change_to_the_context_takes_no_step_unless_its_call_failed(error):
    with ScriptedServer(call("log_in"), http(401), "Done.") as server:
        agent, context = logging_in(server, error, user="ann"), Login()
        with pytest.raises(AgentExecutionError):
            hosting(agent, context=Login()).run(run_id="r")
        hosting(agent, context=context).resume("r")
    steps = [each.data["subject"] for each in Runs().events("r") if each.type == "step_started"]
    assert (context.user, "log_in.context" in steps) == ("ann", bool(error))


@pytest.mark.parametrize("secret", [{"password": "open-sesame"}, {"pin": SecretStr("open-sesame")}])
def test_a_secret_in_the_context_is_not_stored_and_a_replay_says_that_it_is_missing(secret):
    with ScriptedServer(call("log_in"), http(401), "Done.") as server:
        agent, context = logging_in(server, user="ann", **secret), Login()
        with pytest.raises(AgentExecutionError):
            hosting(agent, context=Login()).run(run_id="r")
        output = hosting(agent, context=context).resume("r")
    assert (context, output.degraded) == (Login(user="ann"), True)
    assert "open-sesame" not in str(Runs().store.read("r"))


def test_a_lone_surrogate_from_a_tool_does_not_block_the_next_request():
    @function_tool
    def newest_file() -> str:
        return b"caf\xe9.txt".decode(errors="surrogateescape")  # as `os.listdir` gives it

    with ScriptedServer(call("newest_file"), call("newest_file"), "Found.") as server:
        assert replayed(Agent("Clerk", model=model(server), tools=[newest_file])).raw == "Found."
    assert ["caf\ufffd.txt" in text for text in told(server)] == [True, True]
