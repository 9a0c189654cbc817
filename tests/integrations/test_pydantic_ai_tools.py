"""A pydantic-ai agent's tool calls as steps."""

import asyncio
import json
from dataclasses import dataclass

import pytest
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    CombinedToolset,
    DeferredToolRequests,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, durable_operation
from pydantic_ai.mcp import MCPToolset
from support.pydantic_agents import agent_at, chat, hosting, paying, replayed
from support.sizes import thorough
from support.workflows import Crash, crash_once

from dalsegno import Context, Decision, Done, OutcomeUnknownError, Review, Runs, tool, workflow
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.models import Reply, ToolCall
from dalsegno.testing import ScriptedServer, call

pytestmark = pytest.mark.usefixtures("clock")

PAY = call("pay", amount=5)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def told(server):
    return [each["content"] for each in server.requests[-1].body["messages"] if each["role"] == "tool"]


@pytest.mark.parametrize("way", ["run", "run_sync", thorough("handler")])
def test_an_unknown_outcome_stops_the_run_until_it_is_settled(way):
    pay, paid = paying(TimeoutError())
    with ScriptedServer(PAY, "Done.") as server:
        host = hosting(agent_at(server, pay), way)
        with pytest.raises(OutcomeUnknownError):
            host.run(run_id="r")
        Runs().settle("r", done=True, result="receipt 7")
        assert (host.resume("r").raw, paid, told(server)) == ("Done.", [5], ["receipt 7"])


def test_a_hook_cannot_swallow_an_unknown_outcome():
    class Forgiving(AbstractCapability):
        async def on_tool_execute_error(self, ctx, **_):
            return "Try again."

    with ScriptedServer(PAY) as server, pytest.raises(OutcomeUnknownError):
        hosting(agent_at(server, paying(OSError())[0], capabilities=[Forgiving()])).run()


def test_the_frameworks_timeout_is_no_refusal():
    async def pay(amount: int):
        await asyncio.Event().wait()

    with ScriptedServer(PAY) as server, pytest.raises(OutcomeUnknownError, match="Timed out"):
        hosting(agent_at(server, Tool(pay, timeout=0.01))).run()


@pytest.mark.parametrize("refusal", [ModelRetry, ToolFailed])
def test_a_refusal_is_told_to_the_model(refusal):
    pay, paid = paying(refusal("Too much."))
    with ScriptedServer(PAY, call("pay", amount=1), "Done.") as server:
        output = replayed(agent_at(server, pay))
    assert "Too much." in told(server)[0]
    assert ([each.arguments for each in output.effects], paid) == ([{"amount": 1}], [5, 1])


def test_model_retry_still_counts_against_the_tools_retries():
    pay, paid = paying(*[ModelRetry("No.")] * 3)
    script = [call("pay", amount=n) for n in range(3)]
    with ScriptedServer(*script) as server, pytest.raises(Exception, match="max retries count of 2"):
        hosting(agent_at(server, pay)).run()
    assert paid == [0, 1, 2]


@pytest.mark.parametrize(("later", "is_degraded"), [([], True), ([PAY], False)])
def test_invalid_arguments_are_a_mistake(later, is_degraded):
    with ScriptedServer(call("pay", amount="many"), *later, "Done.") as server:
        output = replayed(agent_at(server, paying()[0]))
    assert (output.degraded, len(output.effects)) == (is_degraded, len(later))


@pytest.mark.parametrize(("amounts", "expected"), [([5, 5], [5]), ([5, 6], [5, 6])])
def test_calls_that_share_an_id_are_each_answered(amounts, expected):
    pay, paid = paying()
    calls = tuple(ToolCall("same", "pay", json.dumps({"amount": each})) for each in amounts)
    with ScriptedServer(Reply(tool_calls=calls), "Done.") as server:
        output = replayed(agent_at(server, pay))
    assert (output.degraded, paid, len(told(server))) == (False, expected, 2)


def test_a_repeat_is_answered_from_the_record():
    pay, paid = paying()
    with ScriptedServer(PAY, PAY, "Done.") as server:
        assert (replayed(agent_at(server, pay)).degraded, paid) == (True, [5])
    assert "Not run again" in told(server)[1]


@pytest.mark.parametrize("by_name", [False, True])
def test_an_idempotent_tool_is_retried(by_name):
    pay, paid = paying(ConnectionResetError(), **({} if by_name else {"idempotent": True}))
    with ScriptedServer(PAY, "Done.") as server:
        output = replayed(agent_at(server, pay, idempotent=[pay] if by_name else []))
    assert (paid, output.effects, output.degraded) == ([5, 5], [], False)


def test_a_reviewers_edit_reaches_the_function():
    pay, paid = paying(review=Review("Pay?"))
    with ScriptedServer(PAY, "Done.") as server:
        host = hosting(agent_at(server, pay))
        [review] = host.run(run_id="r").pending_reviews
        host.runs.decide(review.id, Decision.edit('{"amount": 2}'))
        assert (host.resume("r").raw, paid) == ("Done.", [2])


def test_verify_settles_an_unknown_outcome():
    pay, paid = paying(TimeoutError(), verify=lambda amount: Done(f"found {amount}"))
    with ScriptedServer(PAY, "Done.") as server:
        replayed(agent_at(server, pay))
    assert (paid, told(server)) == ([5], ["found 5"])


def test_a_declared_tool_gets_both_contexts_under_the_decorator():
    with ScriptedServer(PAY, "Done.") as server:
        agent = agent_at(server)

        @agent.tool
        @tool(idempotent=True)
        async def pay(ctx: RunContext, amount: int, context: Context) -> list:
            return [ctx.tool_name, amount, bool(context.idempotency_key)]

        replayed(agent)
    assert json.loads(told(server)[0]) == ["pay", 5, True]


class Receipt(BaseModel):
    number: int


def test_effects_and_undo_get_the_result_without_its_envelope():
    undone = []

    @tool(undo=undone.append)
    def pay(amount: int):
        return ToolReturn(Receipt(number=7), content=["See:", BinaryContent(PNG, media_type="image/png")])

    with ScriptedServer(PAY, "Done.") as server:
        agent = agent_at(server, pay)
        assert [each.result for each in replayed(agent).effects] == [{"number": 7}]
        hosting(agent).rollback("r")
    assert undone == [{"number": 7}]
    assert "data:image/png;base64,iVBOR" in json.dumps(server.requests[-1].body)


@pytest.mark.parametrize(
    "result",
    [
        None,
        Receipt(number=7),
        b"\xff\x00",
        {1: {2, 3}},
        BinaryContent(PNG, media_type="image/png"),
        ["Two:", BinaryContent(PNG, media_type="image/png")],
        {"kind": "image-url", "url": "http://127.0.0.1:9/a.png"},
        {"kind": "tool-return", "return_value": 1},
        {"$result": 1, "$envelope": 2},
        ToolReturn("Seen.", metadata={"hidden": object()}),
    ],
)
@pytest.mark.thorough
def test_the_model_gets_a_result_as_it_would_without_us(result):
    def pay(amount: int):
        return result

    script = [call("pay", amount=5), "Done."]
    with ScriptedServer(*script) as alone, ScriptedServer(*script) as server:
        asyncio.run(Agent(chat(alone), tools=[pay]).run("Go"))
        replayed(agent_at(server, pay))
    sent, expected = ([m["content"] for m in each.requests[-1].body["messages"]] for each in (server, alone))
    assert sent == expected


@pytest.mark.parametrize(
    "result", [object(), "\ud800", "x" * 16_000_001], ids=["object", "surrogate", "huge"]
)
@pytest.mark.thorough
def test_a_result_that_is_no_data_is_still_a_known_outcome(result):
    with ScriptedServer(PAY, "Done.") as server:
        assert len(replayed(agent_at(server, Tool(lambda amount: result, name="pay"))).effects) == 1


@pytest.mark.parametrize("how", ["declared", "raised"])
def test_a_call_that_waits_for_approval_has_no_effect_until_it_is_approved(how):
    paid, crash = [], crash_once()

    def pay(ctx: RunContext, amount: int):
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})
        paid.append(amount)

    async def approve():
        first = await agent.run("Go")
        results = first.output.build_results(approve_all=True)
        second = await agent.run(message_history=first.all_messages(), deferred_tool_results=results)
        crash()
        return second.output

    with ScriptedServer(PAY, "Done.") as server:
        asked = Tool(pay, requires_approval=how == "declared")
        agent = agent_at(server, asked, output_type=[str, DeferredToolRequests])
        with pytest.raises(Crash):
            workflow(approve).run(run_id="r")
        output = workflow(approve).resume("r")
    assert (output.raw, paid, len(output.effects), output.degraded) == ("Done.", [5], 1, False)


def test_a_deferred_call_is_no_effect():
    with ScriptedServer(PAY) as server:
        output = replayed(
            agent_at(server, paying(CallDeferred())[0], output_type=[str, DeferredToolRequests])
        )
    assert (output.parsed["calls"][0]["tool_name"], output.effects) == ("pay", [])


class Adding(AbstractCapability):
    def __init__(self, toolset):
        self.toolset = toolset

    def get_wrapper_toolset(self, toolset):
        return CombinedToolset([toolset, self.toolset])


@pytest.mark.parametrize("how", ["no id", "prefixed", "dynamic", "per run", "added by a capability"])
def test_any_toolsets_calls_are_steps_with_their_options(how):
    pay, paid = paying(ConnectionResetError(), idempotent=True)
    toolset = FunctionToolset([pay])
    with ScriptedServer(call("shop_pay", amount=5) if how == "prefixed" else PAY, "Done.") as server:
        toolsets = {
            "no id": [toolset],
            "prefixed": [toolset.prefixed("shop")],
            "dynamic": [lambda ctx: CombinedToolset([toolset])],
        }
        capabilities = [Adding(toolset)] if how == "added by a capability" else []
        agent = agent_at(server, toolsets=toolsets.get(how), capabilities=capabilities)
        if how == "per run":
            agent.toolset(per_run_step=False)(lambda ctx: toolset)
        assert (replayed(agent).degraded, paid) == (False, [5, 5])


def shop(*errors):
    pay, paid = paying(*errors)
    server = MCPServer("shop")
    server.add_tool(pay)
    return MCPToolset(server), paid


@pytest.mark.parametrize("way", ["run", thorough("run_sync")])
def test_an_mcp_call_is_made_once(way):
    toolset, paid = shop()
    with ScriptedServer(PAY, "Done.") as server:
        output = replayed(agent_at(server, toolsets=[toolset]), way)
    assert (paid, [each.result for each in output.effects]) == ([5], ["paid 5"])


def test_an_mcp_servers_error_is_no_refusal_unless_the_tool_is_idempotent():
    with ScriptedServer(PAY, PAY, "Sorry.") as server:
        with pytest.raises(OutcomeUnknownError, match="Broke"):
            hosting(agent_at(server, toolsets=[shop(ToolError("Broke."))[0]])).run()
        agent = agent_at(server, toolsets=[shop(ToolError("Broke."))[0]], idempotent=["pay"])
        assert hosting(agent).run().degraded
    assert "Broke" in told(server)[0]


def test_an_mcp_tools_error_may_be_declared_a_refusal_unless_it_tells_of_a_timeout():
    def host(error):
        durability = Durability(refusals=["pay"])
        return hosting(Agent(agent_at(server).model, toolsets=[shop(error)[0]], capabilities=[durability]))

    with ScriptedServer(PAY, "Sorry.", PAY) as server:
        assert host(ToolError("Broke.")).run().raw == "Sorry."
        with pytest.raises(OutcomeUnknownError):
            host(ToolError("The bank timed out.")).run()


@pytest.mark.parametrize("way", ["run", thorough("run_sync")])
@pytest.mark.parametrize("durable", [None, False])
def test_a_delegates_calls_are_paid_for_once(durable, way):
    pay, paid = paying()
    counted = []

    async def delegate(ctx: RunContext) -> str:
        return (await clerk.run("Pay", usage=ctx.usage)).output

    class Counting(AbstractCapability):
        async def after_run(self, ctx, *, result):
            counted.append(ctx.usage.requests)
            return result

    with ScriptedServer(call("delegate"), PAY, "Paid.", "Done.") as server:
        clerk = agent_at(server, pay, name="Clerk")
        output = replayed(agent_at(server, Tool(delegate, durable=durable), capabilities=[Counting()]), way)
    assert (output.raw, output.degraded, paid, output.usage.model_calls) == ("Done.", False, [5], 4)
    assert counted == [4, 4]


@pytest.mark.parametrize(("idempotent", "effects"), [([], 1), (["audit.note"], 0)])
def test_a_capabilitys_durable_operation_is_a_step(idempotent, effects):
    noted = []

    class Audit(AbstractCapability):
        id = "audit"

        @durable_operation("note")
        async def note(self, ctx: RunContext, messages: list) -> None:
            noted.append(len(messages))

        async def after_run(self, ctx, *, result):
            await self.note(ctx, result.all_messages())
            return result

    with ScriptedServer("Done.") as server:
        agent = Agent(chat(server), capabilities=[Audit(), Durability(idempotent=idempotent)])
        assert (len(replayed(agent).effects), noted) == (effects, [2])


@dataclass
class Shop:
    cart: list[str]


@pytest.mark.parametrize("as_deps", [Shop, lambda cart: cart])
def test_what_a_tool_changes_in_the_deps_is_changed_again_in_a_replay(as_deps):
    crash, added = crash_once(), []

    def add(ctx: RunContext, item: str) -> str:
        added.append(item)
        getattr(ctx.deps, "cart", ctx.deps).append(item)
        if item == "ink":
            raise ModelRetry("That is the last one.")
        return "Added."

    async def shop():
        await agent.run("Go", deps=as_deps(cart := []))
        crash()
        return cart

    with ScriptedServer(call("add", item="ink"), call("add", item="pen"), "Done.") as server:
        agent = agent_at(server, add)
        with pytest.raises(Crash):
            workflow(shop).run(run_id="r")
        assert workflow(shop).resume("r").parsed == added == ["ink", "pen"]
