"""Agents of the OpenAI Agents SDK in a workflow: their models, streams and options."""

import asyncio
from base64 import b64encode
from contextlib import suppress
from dataclasses import replace

import agents
import pytest
from agents import Agent, ModelSettings, RunConfig, Runner, function_tool
from integrations.openai_agents_support import APIS, hosting, model, replayed
from openai import AsyncOpenAI
from pydantic import BaseModel
from support.files import PNG
from support.sizes import thorough
from support.workflows import crash_once, crashed, payments

from dalsegno import (
    AgentExecutionError,
    Budget,
    BudgetExceededError,
    Recovery,
    Runs,
    ValidationError,
    WorkflowError,
    workflow,
)
from dalsegno.integrations.openai_agents import durable
from dalsegno.models import Reply
from dalsegno.testing import ScriptedServer, call, dropped, http, paced, truncated, unfinished

pytestmark = pytest.mark.usefixtures("clock")
ways = pytest.mark.parametrize("way", ["run", thorough("run_sync"), "run_streamed"])
apis = pytest.mark.parametrize("api", APIS)


@function_tool
def tide(port: str) -> dict:
    """The next high tide."""
    return {"port": port, "at": "06:40"}


@apis
@ways
def test_a_replay_asks_nothing_again_and_gives_the_same_items(api, way):
    seen = []
    with ScriptedServer(
        [call("tide", port="A"), call("tide", port="B")], "<think>Hm.</think>At six."
    ) as server:
        agent = Agent("Pilot", model=model(server, api), tools=[tide])
        output = replayed(
            agent, way, on_result=lambda r: seen.append((r.to_input_list(), r.context_wrapper.usage))
        )
    assert (output.raw, output.degraded, len(server.requests)) == ("At six.", False, 2)
    assert seen[0] == seen[1]
    assert (output.usage.input_tokens, seen[0][1].input_tokens) == (200, 200)
    assert output.usage.cost > 0
    assert agent.tools == [tide]
    assert type(agent.model) is APIS[api]


@apis
@pytest.mark.parametrize("way", ["run", "run_streamed"])
def test_a_replys_text_is_stored_once(api, way):
    with ScriptedServer("At six.") as server:
        assert replayed(Agent("Pilot", model=model(server, api)), way).raw == "At six."
    [reply] = [event for event in Runs().events("r") if event.type == "model_replied"]
    assert str(reply.data).count("At six.") == 1


@apis
@pytest.mark.parametrize("way", ["run", "run_streamed"])
@pytest.mark.parametrize("fault", ["", "<think>Hm.</think>", http(200, "<html>Log in</html>"), dropped("At")])
def test_a_bad_reply_is_asked_for_again(api, way, fault):
    with ScriptedServer(fault, "At six.") as server:
        assert hosting(Agent("Pilot", model=model(server, api)), way).run().raw == "At six."


@apis
@pytest.mark.parametrize("way", ["run", "run_streamed"])
@pytest.mark.parametrize("text", ["At", ""])
def test_a_cut_off_reply_is_no_answer_and_is_paid_for(api, way, text):
    with ScriptedServer(truncated(text)) as server, pytest.raises(AgentExecutionError) as caught:
        hosting(Agent("Pilot", model=model(server, api)), way).run()
    assert (caught.value.failure.kind, caught.value.output.usage.output_tokens) == ("truncated", 20)


@apis
def test_a_call_written_as_text_is_corrected(api):
    written = '<tool_call>{"name": "tide", "arguments": {"port": "A"}}</tool_call>'
    with ScriptedServer(call("tide", port="A"), written, "At six.") as server:
        assert hosting(Agent("Pilot", model=model(server, api), tools=[tide])).run().raw == "At six."
    assert "written as text" in str(server.requests[-1].body)


@apis
def test_no_other_retries_multiply_with_the_ladders(api):
    retry = agents.ModelRetrySettings(max_retries=3, policy=lambda _: True)
    with ScriptedServer(respond=lambda _: http(500, "Down.")) as server:
        given = model(server, api)
        agent = Agent("Pilot", model=given, model_settings=ModelSettings(retry=retry))
        with pytest.raises(AgentExecutionError):
            hosting(agent, options={"recovery": Recovery.none()}).run()
    assert (len(server.requests), given._client.max_retries) == (1, 2)


@apis
@pytest.mark.parametrize("extra_body", [None, {"user": "ann"}])
def test_the_provider_gets_what_it_would_without_us(api, extra_body):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{b64encode(PNG).decode()}"}
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Här?"}, image]}]
    settings = ModelSettings(temperature=0.5, extra_body=extra_body, extra_headers={"X-Team": "a"})

    async def ask(wrap):
        with ScriptedServer(call("tide", port="A"), "At six.") as server:
            agent = Agent("Pilot", model=model(server, api), tools=[tide], model_settings=settings)
            await Runner.run(wrap(agent), question)
        headers = ("x-team", "content-type", "authorization")
        return [[each.body, *(each.headers[name] for name in headers)] for each in server.requests]

    async def durably():
        return await ask(durable)

    assert workflow(durably).run().parsed == asyncio.run(ask(lambda agent: agent))


class OwnModel(agents.Model):
    stream_response = None

    def __init__(self, *waits):
        self.waits = iter(waits)

    async def get_response(self, tools, **_):
        await asyncio.sleep(next(self.waits))
        text = {"type": "output_text", "text": f"I have {[each.name for each in tools]}.", "annotations": []}
        item = {"id": "1", "type": "message", "role": "assistant", "status": "completed", "content": [text]}
        return agents.ModelResponse([item], agents.Usage(), None)


def test_the_sdks_timeout_is_for_one_attempt():
    output = hosting(Agent("Pilot", model=OwnModel(60, 0), model_settings=ModelSettings(timeout=0.2))).run()
    assert (output.raw, output.usage.model_calls) == ("I have [].", 2)


@pytest.mark.parametrize("where", ["name", "default", "provider", "config", "dict"])
def test_a_model_from_anywhere_is_recorded(where, monkeypatch):
    with ScriptedServer("At six.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test-key")
        client = AsyncOpenAI()
        config = {
            "provider": RunConfig(model_provider=agents.OpenAIProvider(openai_client=client)),
            "config": RunConfig(model=model(server)),
            "dict": {"model": "gpt-4o"},
        }.get(where)
        agent = Agent("Pilot", model=None if where == "default" else "gpt-4o-mini")
        assert replayed(agent, run_config=config).raw == "At six."
    assert len(server.requests) == 1


def test_an_answer_that_does_not_fit_its_type_is_not_recorded():
    class Tide(BaseModel):
        hour: int

    with ScriptedServer('{"hour": "six"}', '{"hour": 6}') as server:
        assert replayed(Agent("Pilot", model=model(server), output_type=Tide)).parsed == {"hour": 6}


def test_a_budget_stops_the_agent():
    with ScriptedServer(call("tide", port="A")) as server, pytest.raises(BudgetExceededError):
        hosting(
            Agent("Pilot", model=model(server), tools=[tide]), options={"budget": Budget(max_cost=1e-9)}
        ).run()


def test_previous_response_id_is_replayed():
    with ScriptedServer("At six.") as server:
        replayed(Agent("Pilot", model=model(server, "responses")), previous_response_id="resp_0")
    assert [request.body["previous_response_id"] for request in server.requests] == ["resp_0"]


def test_an_edit_to_the_history_is_sent_and_makes_a_new_request_of_the_replay():
    notes, crash = iter(["Mind the rocks.", "Mind the sand."]), crash_once()

    def add_note(data):
        if len(data.model_data.input) > 1:
            data.model_data.input[0]["content"][0]["text"] = next(notes)
        return data.model_data

    @workflow
    async def host():
        question = [{"role": "user", "content": [{"type": "input_text", "text": "When?"}]}]
        result = await Runner.run(agent, question, run_config=RunConfig(call_model_input_filter=add_note))
        crash()
        return result.final_output

    with ScriptedServer(call("tide", port="A"), "At six.", "At seven.") as server:
        agent = durable(Agent("Pilot", model=model(server), tools=[tide]))
        crashed(host)
        assert host.resume("r").raw == "At seven."
    sent = [request.body["messages"][0]["content"][0]["text"] for request in server.requests]
    assert sent == ["When?", "Mind the rocks.", "Mind the sand."]


@apis
def test_a_lone_surrogate_in_a_prompt_is_replaced(api):
    async def host():
        agent = Agent("Pilot", instructions="In caf\udce9s", model=model(server, api))
        return (await Runner.run(durable(agent), "To a caf\udce9")).final_output

    with ScriptedServer("At six.") as server:
        assert workflow(host).run().raw == "At six."
    assert str(server.requests[0].body).count("caf\ufffd") == 2


def test_one_agent_serves_many_runs_at_once():
    with ScriptedServer(respond=lambda request: request.messages[0].text.upper()) as server:
        agent = durable(Agent("Pilot", model=model(server)))

        @workflow
        async def ask():
            return [
                each.final_output for each in await asyncio.gather(*(Runner.run(agent, q) for q in "abc"))
            ]

        assert ask.run().parsed == ["A", "B", "C"]


def test_a_client_serves_runs_on_different_event_loops_and_loses_no_reply():
    with ScriptedServer(*"abcd") as server:
        agent = Agent("Pilot", model=model(server))

        async def around_another():
            first = await hosting(agent).arun()
            return [first, await asyncio.to_thread(hosting(agent).run)]

        outputs = [hosting(agent).run(), hosting(agent, "run_sync").run(), *asyncio.run(around_another())]
    assert [output.raw for output in outputs] == [*"abcd"]


def deltas(events):
    raw = [event.data for event in events if event.type == "raw_response_event"]
    return [each.delta for each in raw if each.type == "response.output_text.delta"]


@apis
def test_a_replay_streams_the_same_events(api):
    events = []
    with ScriptedServer(Reply("I will look.", (call("tide", port="A"),)), "At six.") as server:
        replayed(Agent("Pilot", model=model(server, api), tools=[tide]), "run_streamed", events=events)
    raw = [each.data for each in events if each.type == "raw_response_event"]
    seen = [(each.type, each.sequence_number, getattr(each, "delta", None)) for each in raw]
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert deltas(events) == ["I", " will", " look.", "At", " six."] * 2


@apis
@pytest.mark.parametrize("broken", [dropped, unfinished])
def test_streamed_text_is_not_doubled_by_a_retry(api, broken):
    events = []
    with ScriptedServer(broken("High water is"), "High water is at six.") as server:
        hosting(Agent("Pilot", model=model(server, api)), "run_streamed", events=events).run()
    assert deltas(events) == ["High", " water", " is", " at", " six."]


@apis
def test_a_retry_that_differs_from_the_streamed_text_fails_and_a_resume_has_it(api):
    events = []
    with ScriptedServer(dropped("Low water is"), "High water is at six.") as server:
        flow = hosting(Agent("Pilot", model=model(server, api)), "run_streamed", events=events)
        with pytest.raises(AgentExecutionError, match="streamed") as caught:
            flow.run(run_id="r")
        assert caught.value.failure.kind == "connection_lost"
        events.clear()
        assert flow.resume("r").raw == "".join(deltas(events)) == "High water is at six."


@pytest.mark.parametrize("api", ["chat", thorough("responses")])
@pytest.mark.parametrize("acts_on_it", [False, True])
def test_a_stream_that_its_reader_cancels_is_recorded_and_replays_in_the_same_pieces(api, acts_on_it):
    (pay, paid), fails = payments(), [False, True]

    @workflow
    async def first_word():
        result = Runner.run_streamed(durable(Agent("Pilot", model=model(server, api))), "Go")
        async for event in result.stream_events():
            if words := deltas([event]):
                result.cancel()
                break
        if acts_on_it:
            await pay(words[0])
        if fails.pop():
            raise ValueError
        return words[0]

    with ScriptedServer(paced("High water at six.", 0.02), "Low water.") as server:
        with pytest.raises(WorkflowError):
            first_word.run(run_id="r")
        output = first_word.resume("r")
    assert (output.raw, output.degraded, output.usage.output_tokens) == ("High", False, 20)
    assert (len(server.requests), paid) == (1, ["High"] * acts_on_it)


def test_a_replay_starts_no_call_that_a_slow_reader_had_cancelled():
    (pay, paid), crash = payments(), crash_once()

    @workflow
    async def careful():
        result = Runner.run_streamed(durable(Agent("Clerk", model=model(server), tools=[pay])), "Go")
        async for event in result.stream_events():
            if deltas([event]):
                await asyncio.sleep(0.05)
                result.cancel()
        crash()

    with ScriptedServer(Reply("I will pay.", (call("pay", what="rent"),))) as server:
        crashed(careful)
        assert careful.resume("r").degraded
    assert (paid, len(server.requests)) == ([], 1)


def test_a_person_decides_on_a_repeat_after_the_turns_have_run_out():
    pay, paid = payments()
    with ScriptedServer(call("pay", what="rent"), call("pay", what="rent")) as server:
        agent = durable(Agent("Clerk", model=model(server), tools=[pay]))

        @workflow
        async def persistent():
            for _ in range(2):
                with suppress(agents.MaxTurnsExceeded):
                    await Runner.run(agent, "Pay", max_turns=1)

        assert ([review.tool_name for review in persistent.run().pending_reviews], paid) == (
            ["pay"],
            ["rent"],
        )


def test_an_error_handlers_answer_is_degraded():
    with ScriptedServer(call("tide", port="A")) as server:
        agent = Agent("Pilot", model=model(server), tools=[tide])
        output = hosting(agent, max_turns=1, error_handlers={"max_turns": lambda _: "I gave up."}).run()
    assert (output.raw, output.degraded) == ("I gave up.", True)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_the_workflows_stream_holds_back_what_a_guardrail_has_yet_to_see(is_guarded):
    @agents.output_guardrail
    async def check(context, agent, output):
        verdict = await Runner.run(Agent("Judge", model=model(server)), output)
        return agents.GuardrailFunctionOutput(None, verdict.final_output != "Fine.")

    with ScriptedServer("At six.", "Fine.") as server:
        agent = Agent("Pilot", model=model(server), output_guardrails=[check] * is_guarded)
        events = [*hosting(agent, "run_streamed").stream()]
    texts = [event.text for event in events if event.type == "text"]
    assert texts == ([] if is_guarded else ["At", " six."])
    assert events[-1].output.usage.model_calls == 1 + is_guarded


class LitellmModel(agents.OpenAIChatCompletionsModel):
    pass


@pytest.mark.parametrize(
    ("fields", "options", "name"),
    [
        ({"tools": [agents.WebSearchTool()]}, {}, r"idempotent=\['web_search'\]"),
        ({"handoffs": [agents.handoff(Agent("B", tools=[agents.WebSearchTool()]))]}, {}, "web_search"),
        (
            {"tools": [Agent("B", tools=[agents.LocalShellTool(print)]).as_tool("b", "")]},
            {},
            "LocalShellTool",
        ),
        (
            {
                "tools": [
                    replace(function_tool(lambda: 0, failure_error_function=print), on_invoke_tool=print)
                ]
            },
            {},
            "failure_error_function",
        ),
        ({"tools": [print]}, {}, "function_tool"),
        ({"model": LitellmModel("m", None)}, {}, "LitellmModel"),
        ({}, {"conversation_id": "conv_1"}, "conversation_id"),
    ],
)
def test_what_a_replay_could_not_honour_is_refused_unsent(fields, options, name):
    with ScriptedServer() as server, pytest.raises(ValidationError, match=name):
        hosting(Agent("Pilot", **{"model": model(server), **fields}), **options).run()


def test_only_a_session_in_memory_is_accepted(tmp_path):
    with ScriptedServer("At six.") as server:
        agent = Agent("Pilot", model=model(server))
        with pytest.raises(ValidationError, match="SQLiteSession"):
            hosting(agent, session=agents.SQLiteSession("s", tmp_path / "s.db")).run()
        with_one_session = hosting(agent, session=agents.SQLiteSession("s"))
        assert with_one_session.run().raw == "At six."
        with pytest.raises(ValidationError, match="Make the session inside the workflow's function"):
            with_one_session.run()


def test_a_named_hosted_tool_is_offered():
    agent = Agent("Pilot", model=OwnModel(0), tools=[agents.WebSearchTool()])
    assert replayed(agent, idempotent=["web_search"]).raw == "I have ['web_search']."


def test_outside_a_workflow_only_the_users_own_agent_runs():
    with ScriptedServer("At six.") as server:
        agent = Agent("Pilot", model=model(server))
        with pytest.raises(ValidationError, match="inside a workflow"):
            asyncio.run(Runner.run(durable(agent).clone(name="Copy"), "Go"))
        assert asyncio.run(Runner.run(agent, "Go")).final_output == "At six."


def test_another_runner_cannot_bypass_the_journal():
    agent = durable(Agent("Pilot"))
    agents.run.set_default_agent_runner(None)
    with pytest.raises(ValidationError, match="set_default_agent_runner"):
        asyncio.run(Runner.run(agent, "Go"))
