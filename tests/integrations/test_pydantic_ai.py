"""A pydantic-ai agent's model calls as steps."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    ModelResponse,
    ModelRetry,
    PromptedOutput,
    UnexpectedModelBehavior,
)
from pydantic_ai.capabilities import (
    BatchModelRequests,
    ModelFallback,
    NativeTool,
    ProcessHistory,
    RetryOnModelErrors,
)
from pydantic_ai.messages import ImageUrl, ModelMessage, ModelRequest, UserPromptPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.test import TestModel as StandInModel
from pydantic_ai.native_tools import WebSearchTool
from pydantic_ai.retries import AsyncHTTPX2TenacityTransport
from support.pydantic_agents import MODELS, agent_at, chat, hosting, paying, replayed, responses
from support.sizes import thorough
from support.workflows import Crash, crash_once
from tenacity import stop_after_attempt

from dalsegno import (
    AgentExecutionError,
    Budget,
    BudgetExceededError,
    Failure,
    Recovery,
    Runs,
    ValidationError,
    WorkflowError,
    workflow,
)
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.testing import ScriptedServer, call, dropped, http, paced, stalled, truncated, unfinished

pytestmark = pytest.mark.usefixtures("clock")

WAYS = ["run", "run_sync", "run_stream", "run_stream_sync", "iter", "handler"]


@pytest.mark.parametrize(
    ("way", "model"),
    [
        *((way, chat) for way in WAYS),
        *(pytest.param(way, model, marks=pytest.mark.thorough) for way in WAYS for model in MODELS[1:]),
    ],
)
def test_calls_climb_the_ladder_and_a_replay_asks_nothing(way, model):
    pay, paid = paying()
    script = [http(503), [call("pay", amount=1), call("pay", amount=2)], "<think>Hm.</think>Paid twice."]
    with ScriptedServer(*script) as server:
        agent = Agent(model(server), instructions="Be brief.", tools=[pay], capabilities=[Durability()])
        output = replayed(agent, way)
    assert (output.raw, output.degraded, sorted(paid), len(server.requests)) == (
        "Paid twice.",
        False,
        [1, 2],
        3,
    )
    assert sorted(effect.result for effect in output.effects) == ["paid 1", "paid 2"]


@pytest.mark.parametrize("way", ["run", thorough("run_stream")])
@pytest.mark.parametrize("model", [chat, *map(thorough, MODELS[1:])])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (truncated("The ans"), "truncated"),
        (Failure("content_filter", "No."), "content_filter"),
        ("", "malformed_output"),
        ("<think>Only this.</think>", "malformed_output"),
        ('<tool_call>{"name": "pay", "arguments": {"amount": 5}}</tool_call>', "malformed_output"),
        (Failure("quota", "Spent."), "quota"),
        (Failure("auth", "Bad key."), "auth"),
        (http(500), "overloaded"),
    ],
)
def test_a_reply_that_is_no_answer_never_passes(way, model, fault, kind):
    with ScriptedServer(fault) as server:
        agent = Agent(model(server), tools=[paying()[0]], capabilities=[Durability()])
        with pytest.raises(AgentExecutionError) as caught:
            hosting(agent, way, recovery=Recovery.none()).run()
    assert (caught.value.failure.kind, len(server.requests)) == (kind, 1)


@pytest.mark.parametrize("model", [chat, *map(thorough, MODELS[1:])])
@pytest.mark.parametrize("fault", [unfinished, dropped])
def test_a_stream_that_breaks_off_goes_on_where_it_was(model, fault):
    pieces = []

    async def read():
        async with agent.run_stream("Go") as result:
            pieces.extend([each async for each in result.stream_text(delta=True, debounce_by=None)])
            return await result.get_output()

    with ScriptedServer(fault("One two "), "One two three four.") as server:
        agent = Agent(model(server), capabilities=[Durability()])
        assert workflow(read).run().raw == "".join(pieces) == "One two three four."
    assert len(pieces) > 1


def test_text_is_delivered_before_the_reply_has_ended():
    async def read():
        async with agent.run_stream("Go") as result:
            return [each async for each in result.stream_text(delta=True, debounce_by=None)]

    with ScriptedServer(paced("One two three.", 0.01)) as server:
        agent = agent_at(server)
        assert workflow(read).run().parsed == ["One", " two", " three."]


def test_a_retry_that_contradicts_delivered_text_fails_and_a_resume_has_it():
    with ScriptedServer(dropped("Yes, it "), "No.") as server:
        host = hosting(agent_at(server), "run_stream")
        with pytest.raises(AgentExecutionError, match="began otherwise") as caught:
            host.run(run_id="r")
        assert caught.value.failure.kind == "connection_lost"
        assert host.resume("r").raw == "No."


@pytest.mark.parametrize("way", ["run", *map(thorough, ["run_sync", "run_stream"])])
def test_the_workflows_stream_shows_the_text(way):
    with ScriptedServer("One two three.") as server:
        events = list(hosting(agent_at(server), way).stream())
    assert "".join(event.text for event in events if event.type == "text") == "One two three."


def test_a_correction_follows_a_tools_result():
    script = [call("pay", amount=1), '<tool_call>{"name": "pay", "arguments": {}}</tool_call>', "Paid."]
    with ScriptedServer(*script) as server:
        assert replayed(agent_at(server, paying()[0])).raw == "Paid."
    assert "written as text" in json.dumps(server.requests[-1].body["messages"][-1])


def test_no_other_retries_multiply_with_the_ladders():
    retrying = AsyncHTTPX2TenacityTransport(
        {"stop": stop_after_attempt(3)}, validate_response=httpx2.Response.raise_for_status
    )
    with ScriptedServer(respond=lambda _: http(503)) as server:
        model = chat(server, http_client=httpx2.AsyncClient(transport=retrying))
        agent = Agent(
            model, model_settings={"max_retries": 4}, capabilities=[RetryOnModelErrors(), Durability()]
        )
        with pytest.raises(AgentExecutionError):
            hosting(agent, recovery=Recovery(attempts=2)).run()
    assert (len(server.requests), model.client.max_retries) == (2, 2)


def test_the_provider_gets_what_it_would_without_us():
    prompt = ["Pay for this.", BinaryContent(b"\x89PNG\r\n\x1a\n", media_type="image/png")]
    settings = {"temperature": 0.5, "extra_body": {"top_k": 3}, "extra_headers": {"X-Team": "a"}}

    async def ask(*capabilities):
        with ScriptedServer(call("pay", amount=1), "Paid.") as server:
            agent = Agent(
                chat(server), instructions="Be brief.", tools=[paying()[0]], capabilities=capabilities
            )
            async with agent:
                await agent.run(prompt, model_settings=settings)
        return [[request.body, request.headers["x-team"]] for request in server.requests]

    async def durably():
        return await ask(Durability())

    assert workflow(durably).run().parsed == asyncio.run(ask())


@pytest.mark.parametrize("way", ["run", thorough("run_stream")])
@pytest.mark.parametrize("as_capability", [False, True])
def test_a_fallback_models_answer_is_degraded(way, as_capability):
    with ScriptedServer(Failure("quota", "Spent.")) as first, ScriptedServer("Spare.") as second:
        models = chat(first), MODELS[2](second)
        agent = (
            Agent(models[0], capabilities=[ModelFallback(models[1]), Durability()])
            if as_capability
            else Agent(FallbackModel(*models), capabilities=[Durability()])
        )
        output = replayed(agent, way)
    assert (output.raw, output.degraded) == ("Spare.", True)


@pytest.mark.parametrize("as_capability", [False, True])
def test_a_reply_that_fallback_on_rejects_goes_to_the_next_model(as_capability):
    def is_rude(response: ModelResponse) -> bool:
        return response.text == "Go away."

    with ScriptedServer(respond=lambda _: "Go away.") as first, ScriptedServer("Hello.") as second:
        agent = (
            Agent(chat(first), capabilities=[ModelFallback(chat(second), fallback_on=is_rude), Durability()])
            if as_capability
            else Agent(
                FallbackModel(chat(first), chat(second), fallback_on=is_rude), capabilities=[Durability()]
            )
        )
        output = replayed(agent)
    assert (output.raw, output.degraded, len(first.requests)) == ("Hello.", True, 1)
    assert output.usage.cost == pytest.approx(2 * (100 * 0.15 + 20 * 0.6) / 1e6)


class City(BaseModel):
    name: str
    people: int


@pytest.mark.parametrize("way", ["run", *map(thorough, ["run_stream", "handler"])])
def test_typed_output_comes_from_an_output_tool(way):
    with ScriptedServer(call("final_result", name="Oslo", people=7)) as server:
        output = replayed(agent_at(server, output_type=City), way)
    assert (output.parsed, output.degraded) == ({"name": "Oslo", "people": 7}, False)


class Dish(BaseModel):
    allergens: list[str] = []


@pytest.mark.parametrize(
    ("output_type", "answer"),
    [
        (Dish, lambda dish: call("final_result", **dish)),
        (list[Dish], lambda dish: call("final_result", response=[dish])),
        (PromptedOutput(Dish), lambda dish: f"```json\n{json.dumps(dish)}\n```"),
    ],
)
def test_a_misspelt_key_of_an_output_goes_back_to_the_model(output_type, answer):
    with ScriptedServer(answer({"Allergens": ["nuts"]}), answer({"allergens": ["nuts"]})) as server:
        assert "nuts" in hosting(agent_at(server, output_type=output_type)).run().raw


def test_output_that_a_validator_sends_back_is_replayed():
    with ScriptedServer("Long answer.", "Short.") as server:
        agent = agent_at(server)

        @agent.output_validator
        def is_short(text: str) -> str:
            if " " in text:
                raise ModelRetry("Be shorter.")
            return text

        assert replayed(agent).raw == "Short."


@pytest.mark.parametrize("way", ["run", thorough("run_sync"), thorough("iter")])
def test_a_resume_asks_afresh_once_the_output_retries_are_used_up(way):
    pay, paid = paying()
    with ScriptedServer(call("pay", amount=1), "Too long.", "Still long.", "Long again.", "Short.") as server:
        agent = agent_at(server, pay)

        @agent.output_validator
        def is_short(text: str) -> str:
            if " " in text:
                raise ModelRetry("Be shorter.")
            return text

        flow = hosting(agent, way)
        for requests in (3, 4):
            with pytest.raises(WorkflowError, match="output retries"):
                flow.run(run_id="r")
            assert len(server.requests) == requests
        output = flow.resume("r")
    assert (output.raw, output.degraded, paid, len(server.requests)) == ("Short.", False, [1], 5)


def test_usage_is_priced_and_a_budget_stops_the_agent():
    with ScriptedServer("One.", call("pay", amount=1)) as server:
        agent = agent_at(server, paying()[0])
        usage = hosting(agent).run().usage
        with pytest.raises(BudgetExceededError):
            hosting(agent, budget=Budget(max_model_calls=1)).run()
    assert usage.cost == pytest.approx((usage.input_tokens * 0.15 + usage.output_tokens * 0.6) / 1e6)
    assert usage.cost > 0


def test_one_agent_serves_concurrent_runs_and_branches():
    async def fan_out(topic: str):
        return [each.output for each in await asyncio.gather(*(agent.run(f"{topic}{n}") for n in range(3)))]

    with ScriptedServer(respond=lambda request: request.messages[0].text.upper()) as server:
        agent = agent_at(server)
        outputs = list(workflow(fan_out).map([{"topic": "a"}, {"topic": "b"}]))
    assert [output.parsed for output in outputs] == [["A0", "A1", "A2"], ["B0", "B1", "B2"]]


@pytest.mark.thorough
def test_plain_functions_share_an_agent_in_a_batch():
    def shout(topic: str):
        return [agent.run_sync(f"{topic}{n}").output for n in range(2)]

    with ScriptedServer(respond=lambda request: request.messages[0].text.upper()) as server:
        agent = agent_at(server)
        outputs = list(workflow(shout).map([{"topic": each} for each in "abcd"], concurrency=2))
    assert [output.parsed for output in outputs] == [[f"{each}0", f"{each}1"] for each in "ABCD"]
    assert len(server.requests) == 8


@pytest.mark.thorough
def test_one_agent_serves_runs_in_turn_and_in_threads():
    with ScriptedServer(respond=lambda _: "Done.") as server, ThreadPoolExecutor(3) as pool:
        host = hosting(agent_at(server), recovery=Recovery.none())
        outputs = [host.run(), host.run(), *pool.map(lambda _: host.run(), range(9))]
    assert ({output.raw for output in outputs}, len(server.requests)) == ({"Done."}, 11)


async def by_break(agent, debounce=None):
    async with agent.run_stream("Go") as result:
        async for text in result.stream_text(debounce_by=debounce):
            return text
    return None


async def by_debounced_break(agent):
    return await by_break(agent, 0.01)


async def by_cancel(agent):
    async with agent.run_stream("Go") as result:
        text = await anext(result.stream_text(debounce_by=None))
        await result.cancel()
    return text


async def by_leaving_the_events(agent):
    async with agent.run_stream_events("Go") as events:
        async for event in events:
            if event.event_kind == "part_delta":
                return event.delta.content_delta
    return None


@pytest.mark.parametrize("stop", [by_break, by_debounced_break, by_cancel, by_leaving_the_events])
def test_a_reader_who_stops_early_reads_the_same_in_a_replay(stop):
    crash, read = crash_once(), []

    async def peek():
        read.append(await stop(agent))
        answer = await agent.run(f"Go on from {read[-1]}")
        crash()
        return answer.output

    with ScriptedServer(paced("One two three four five six seven eight.", 0.04), "Next.") as server:
        agent = agent_at(server)
        with pytest.raises(Crash):
            workflow(peek).run(run_id="r")
        assert workflow(peek).resume("r").raw == "Next."
    assert read[0] == read[1]


@pytest.mark.parametrize("debounce", [None, 0.01])
def test_a_timeout_around_a_stream_does_not_wait_for_its_end(debounce):
    async def peek():
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit, agent.run_stream("Go") as result:
                async for _ in result.stream_text(debounce_by=debounce):
                    limit.reschedule(0)

    with ScriptedServer(stalled("One two.")) as server:
        agent = agent_at(server)
        workflow(peek).run(run_id="r")
    assert "step_abandoned" in [event.type for event in Runs().events("r")]


@pytest.mark.parametrize("prompt", ["Old.", ["Old."]])
def test_a_history_that_is_edited_in_place_is_another_request(prompt):
    crash, edits = crash_once(), iter(["Old.", "New."])

    def edit(messages):
        if len(messages) > 1:
            [part] = messages[0].parts
            if isinstance(part.content, list):
                part.content[0] = next(edits)
            else:
                part.content = next(edits)
        return messages

    async def ask():
        answer = await agent.run(prompt)
        crash()
        return answer.output

    with ScriptedServer(call("pay", amount=1), "First.", "Second.") as server:
        agent = agent_at(server, paying()[0], capabilities=[ProcessHistory(edit)])
        with pytest.raises(Crash):
            workflow(ask).run(run_id="r")
        assert workflow(ask).resume("r").raw == "Second."


@pytest.mark.parametrize("model", MODELS)
def test_half_a_reply_that_was_not_streamed_is_asked_for_again(model):
    with ScriptedServer(unfinished("Half of it."), "Whole.") as server:
        assert hosting(Agent(model(server), capabilities=[Durability()])).run().raw == "Whole."


def test_the_model_may_be_given_to_the_run_or_overridden():
    agent = Agent(capabilities=[Durability()])

    async def both():
        given = await agent.run("Go", model=StandInModel(custom_output_text="Given."))
        with agent.override(model=StandInModel(custom_output_text="Overridden.")):
            return [given.output, (await agent.run("Go")).output]

    assert workflow(both).run().parsed == ["Given.", "Overridden."]


def test_the_store_has_each_reply_once_and_no_key(tmp_path):
    script = [*(call("pay", amount=n) for n in range(3)), "A unique answer."]
    with ScriptedServer(*script) as server:
        hosting(agent_at(server, paying()[0])).run(run_id="r")
    replies = repr([event for event in Runs().events("r") if event.type == "model_replied"])
    assert replies.count("A unique answer.") == 1
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"A unique answer." in stored
    assert b"scripted-api-key" not in stored


def test_outside_a_workflow_it_is_refused():
    with ScriptedServer() as server, pytest.raises(ValidationError, match="only inside a workflow"):
        asyncio.run(agent_at(server).run("Go"))


@pytest.mark.parametrize(
    ("capability", "settings", "named"),
    [
        (NativeTool(WebSearchTool()), {}, r"idempotent=\['web_search'\]"),
        (None, {"openai_native_tools": [{"type": "file_search"}]}, "file_search"),
        (None, {"openai_conversation_id": "auto"}, "openai_conversation_id"),
        (None, {"openai_background": True}, "openai_background"),
        (None, {"extra_body": {"conversation": "conv_1"}}, "extra_body.conversation"),
        (BatchModelRequests(), {}, "BatchModelRequests"),
    ],
)
def test_what_a_replay_cannot_honour_is_refused_unsent(capability, settings, named):
    with ScriptedServer() as server:
        capabilities = [*filter(None, [capability]), Durability()]
        with pytest.raises(ValidationError, match=named):
            hosting(Agent(responses(server), model_settings=settings, capabilities=capabilities)).run()
    assert not server.requests


@pytest.mark.parametrize("named", ["web_search", WebSearchTool, WebSearchTool()])
def test_a_provider_run_tool_that_is_named_is_sent(named):
    with ScriptedServer() as server:
        capabilities = [NativeTool(WebSearchTool()), Durability(idempotent=[named])]
        with pytest.raises(AgentExecutionError, match="bad_request"):  # this server runs no tools
            hosting(Agent(responses(server), capabilities=capabilities)).run()
    assert server.requests[0].body["tools"][0]["type"] == "web_search"


def test_idempotent_is_a_list():
    with pytest.raises(ValidationError, match="idempotent"):
        Durability(idempotent="search")


def test_a_person_decides_on_a_repeat_after_the_framework_has_given_up():
    pay, paid = paying()
    with ScriptedServer(call("pay", amount=1), "No.", "No.", call("pay", amount=1)) as server:
        agent = Agent(chat(server), tools=[pay], capabilities=[Durability()])

        @agent.output_validator
        def refuse(text: str) -> str:
            raise ModelRetry("Again.")

        @workflow
        async def persistent():
            for _ in range(2):
                with suppress(UnexpectedModelBehavior):
                    await agent.run("Pay")

        assert ([review.tool_name for review in persistent.run().pending_reviews], paid) == (["pay"], [1])


def test_a_step_may_return_a_history_of_messages():
    history = [ModelRequest([UserPromptPart(["Look", ImageUrl("http://127.0.0.1/a.png")])])]

    def load() -> list[ModelMessage]:
        return history

    assert workflow(lambda flow: flow.call(load) == history, name="job").run().parsed is True
