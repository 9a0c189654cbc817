"""An edit of an earlier message counts, even if Python finds the two values equal."""

from copy import deepcopy
from dataclasses import replace

import agents
import pytest
from integrations import openai_agents_support
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from pydantic_ai import RunContext
from pydantic_ai.capabilities import ProcessHistory
from support import pydantic_agents
from support.chat_models import openai
from support.model_calls import SEARCH, anthropic_message, ask, completion, turn
from support.sdk_loops import APIS, user
from support.workflows import crash_once, crashed

from dalsegno import workflow
from dalsegno.integrations.clients import wrap
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.models import Message
from dalsegno.testing import ScriptedServer, call

BEFORE = {"a": 1, "b": 0.0}
EDITS = {"true": {"a": True, "b": 0.0}, "float": {"a": 1.0, "b": 0.0}, "order": {"b": 0.0, "a": 1}}

pytestmark = pytest.mark.parametrize("after", EDITS.values(), ids=EDITS)


def refill(data, after):
    data.clear()
    data.update(after)


def look(a: float, b: float) -> dict:
    """Look."""
    return {**BEFORE}


@pytest.mark.parametrize("way", ["in place", "new value", "new message", "new block"])
def test_a_wrapped_client_sends_it(after, way):
    def host():
        endpoint, history = wrap(api.client(server), idempotent=["pay"]).messages, user()
        reply = endpoint.create(**api.options(history))
        history += api.turns(reply, [(reply.content[0].id, "paid")])
        endpoint.create(**api.options(history))
        [block] = blocks = history[1]["content"]
        match way:
            case "in place":
                refill(block.input, after)
            case "new value":
                block.input = after
            case "new message":
                history[1] = {"role": "assistant", "content": [block.model_copy(update={"input": after})]}
            case "new block":
                blocks[0] = block.model_copy(update={"input": after})
        endpoint.create(**api.options(history))

    api, block = APIS["messages"], {"type": "tool_use", "id": "a", "name": "pay", "input": BEFORE}
    message = anthropic_message("tool_use", content=[block])
    with ScriptedServer(message, "Paid.", "Paid.") as server:
        workflow(host).run()
    assert repr(server.requests[2].body["messages"][1]["content"][0]["input"]) == repr(after)


def test_langchains_model_is_sent_it(after):
    @wrap_model_call
    def editing(request, handler):
        if len(request.messages) > 3:
            refill(request.messages[1].tool_calls[0]["args"], after)
        return handler(request)

    def bodies(*middleware):
        with ScriptedServer(call("look", **BEFORE), call("look", a=2, b=2), "Seen.") as server:
            create_agent(openai(server), [look], middleware=middleware).invoke({"messages": "Look"})
        return [each.body for each in server.requests]

    assert bodies(editing, RecoveryMiddleware()) == bodies(editing)


def test_the_agents_sdks_model_is_sent_it(after):
    def editing(data):
        items = data.model_data.input
        part = {"type": "output_text", "text": "Hello.", "annotations": [after if items[1:] else BEFORE]}
        greeting = {"type": "message", "role": "assistant", "id": "msg_1", "content": [part]}
        return replace(data.model_data, input=[greeting, *items])

    with ScriptedServer(call("look", **BEFORE), "Seen.") as server:
        model = openai_agents_support.model(server, "responses")
        agent = agents.Agent("Pilot", model=model, tools=[agents.function_tool(look)])
        config = agents.RunConfig(call_model_input_filter=editing)
        openai_agents_support.hosting(agent, run_config=config).run()
    assert repr(server.requests[1].body["input"][0]["content"][0]["annotations"]) == repr([after])


def test_pydantic_ais_replay_takes_it_for_another_request(after):
    edits = iter([BEFORE, after])

    def editing(messages):
        if len(messages) > 3:
            refill(messages[2].parts[0].content, next(edits))
        return messages

    with ScriptedServer(call("look", **BEFORE), call("look", a=2, b=2), "First.", "Second.") as server:
        agent = pydantic_agents.agent_at(server, look, capabilities=[ProcessHistory(editing)])
        crashed(host := pydantic_agents.hosting(agent, then=crash_once()))
        assert host.resume("r").raw == "Second."


@pytest.mark.parametrize("way", ["in place", "new message"])
def test_our_own_model_sends_it(after, way):
    with ScriptedServer(completion(extra_content={**BEFORE}), "Fine.", "Fine.") as server:
        model, history = server.openai(), [Message("user", "Go")]
        history += [*turn(ask(model, *history)), Message("user", "Go on")]
        ask(model, *history)
        if way == "new message":
            history[1] = deepcopy(history[1])
        refill(history[1].provider_data["message"]["extra_content"], after)
        ask(model, *history)
    assert repr(server.requests[2].body["messages"][2]["extra_content"]) == repr(after)


def test_thinking_that_was_signed_with_another_schema_is_dropped(after):
    def offering(example):
        tool = replace(SEARCH, parameters={**SEARCH.parameters, "examples": [example]})
        return {"tools": (tool,), "settings": {"thinking": {"type": "adaptive"}}}

    with ScriptedServer(call("search"), "Fine.") as server:
        model, history = server.anthropic(), [Message("user", "Go")]
        history += turn(ask(model, *history, **offering(BEFORE)))
        ask(model, *history, **offering(after))
    assert [block["type"] for block in server.requests[1].body["messages"][1]["content"]] == ["tool_use"]


def test_a_tools_change_of_the_deps_is_made_again_by_a_replay(after):
    def configure(ctx: RunContext[dict]) -> None:
        ctx.deps["options"] = after

    async def host():
        await agent.run("Go", deps=(deps := {"options": BEFORE.copy()}))
        crash()
        return repr(deps["options"])

    with ScriptedServer(call("configure"), "Done.") as server:
        agent, crash = pydantic_agents.agent_at(server, configure), crash_once()
        crashed(workflow(host))
        assert workflow(host).resume("r").raw == repr(after)
