"""A resume asks again for a reply that ended the run, unless a side effect rests on it."""

import asyncio
import json
from importlib import import_module

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support import chat_models
from support.pipelines import fails

from dalsegno import MaxIterationsExceededError, TaskExecutionError, WorkflowError, tool, workflow
from dalsegno.integrations.clients import wrap
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.integrations.openai_agents import durable
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.models.formats.chat import function_tool
from dalsegno.testing import ScriptedServer, call

FRAMEWORKS = ["pydantic_ai_agent", "openai_agents_agent", "langchain_agent"]
GO = [{"role": "user", "content": "Go"}]
GOOD, AGAIN = '{"words": ["ok"]}', "A resume asks the model again."
UNTRACED = agents.RunConfig(tracing_disabled=True)


class Answer(BaseModel):
    words: list[str]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "receipt"

    return pay


def client_of(server, kind=openai.OpenAI, **options):
    return wrap(kind(base_url=f"{server.url}/v1", api_key="test-key"), **options)


def created(server):
    return client_of(server).chat.completions.create(model="m", messages=GO).choices[0].message.content


def by_parse(server):
    reply = client_of(server).chat.completions.parse(model="m", messages=GO, response_format=Answer)
    return reply.choices[0].message.parsed


def by_stream(server):
    with client_of(server).chat.completions.stream(model="m", messages=GO, response_format=Answer) as events:
        return events.get_final_completion().choices[0].message.parsed


def by_responses(server):
    return client_of(server).responses.parse(model="m", input=GO, text_format=Answer).output_parsed


def by_anthropic(server):
    client = wrap(anthropic.Anthropic(base_url=server.url, api_key="test-key"))
    return client.messages.parse(model="m", max_tokens=99, messages=GO, output_format=Answer).parsed_output


def by_hand(server):
    try:
        return Answer(**json.loads(created(server)))
    except ValueError as error:
        raise RuntimeError("No answer.") from error


@pytest.mark.parametrize("bad", ['{"x": 1}', '{"words": [3]}', "Sure!"])
@pytest.mark.parametrize("read", [by_parse, by_stream, by_responses, by_anthropic, by_hand])
def test_an_answer_that_misses_its_schema_is_asked_for_again(read, bad, pay, paid):
    @workflow
    def desk() -> str:
        pay(30)
        return read(server).words[0]

    with ScriptedServer(bad, bad, GOOD) as server:
        assert AGAIN in str(fails(WorkflowError, desk.run, run_id="r"))
        fails(WorkflowError, desk.resume, "r")
        output = desk.resume("r")

    assert (output.raw, output.degraded, paid, len(server.requests)) == ("ok", False, [30], 3)


def test_only_the_bad_one_of_parallel_answers_is_asked_for_again(pay, paid):
    async def item(flow, name):
        async with client_of(server, openai.AsyncOpenAI) as client:
            reply = await client.chat.completions.create(model="m", messages=[{**GO[0], "content": name}])
        await asyncio.sleep(0.3 if name == "a" else 0)
        Answer.model_validate_json(reply.choices[0].message.content)
        await flow.call(pay, ord(name))

    @workflow
    async def desk(flow) -> None:
        async with asyncio.TaskGroup() as group:
            for name in "ab":
                group.create_task(item(flow, name))

    replies = {"a": ["{}", GOOD], "b": [GOOD]}
    with ScriptedServer(respond=lambda request: replies[request.messages[0].text].pop(0)) as server:
        fails(WorkflowError, desk.run, run_id="r")
        assert desk.resume("r").is_complete

    assert (sorted(paid), len(server.requests)) == ([97, 98], 3)


@pytest.mark.parametrize("fault", ["a bug", "other JSON", "a side effect first"])
def test_any_other_answer_stays_on_record(fault, pay):
    @workflow
    def desk() -> None:
        text = created(server)
        if fault == "a side effect first":
            pay(len(text))
            json.loads(text)
        json.loads("{" if fault == "other JSON" else None)

    with ScriptedServer("Sure!") as server:
        assert fails(WorkflowError, desk.run, run_id="r").advice == "Fix the workflow's code"
        fails(WorkflowError, desk.resume, "r")

    assert len(server.requests) == 1


def plain_loop(server, pay):
    @workflow
    def desk() -> str:
        client, messages = client_of(server, tools=[pay]), [*GO]
        while True:
            reply = client.chat.completions.create(
                model="m", messages=messages, tools=[function_tool(pay.schema)]
            )
            if not (message := reply.choices[0].message).tool_calls:
                return message.content
            messages.append(message)
            for each in message.tool_calls:
                result = {"pay": pay}[each.function.name](**json.loads(each.function.arguments))
                messages.append({"role": "tool", "tool_call_id": each.id, "content": result})

    return desk


each_bad_call = pytest.mark.parametrize(
    "bad", [call("pay", '{"amount": '), call("pay", sum=3), call("nope")], ids=["json", "arguments", "tool"]
)


@each_bad_call
def test_an_invalid_call_is_asked_for_again(bad, pay, paid):
    with ScriptedServer(call("pay", amount=30), bad, "ok") as server:
        desk = plain_loop(server, pay)
        assert AGAIN in str(fails(WorkflowError, desk.run, run_id="r"))
        output = desk.resume("r")

    assert (output.raw, output.degraded, paid) == ("ok", False, [30])


@each_bad_call
def test_a_reply_whose_other_call_has_paid_is_never_asked_for_again(bad, pay, paid):
    with ScriptedServer([call("pay", amount=30), bad]) as server:
        desk = plain_loop(server, pay)
        assert AGAIN not in str(fails(WorkflowError, desk.run, run_id="r"))
        fails(WorkflowError, desk.resume, "r", retry_failed=True)

    assert (paid, len(server.requests)) == ([30], 1)


def agent_desk(module, server, tools, **options):
    @workflow
    async def desk() -> str:
        return await import_module(f"integrations.agents.{module}").run(server.url, tools, "Go", **options)

    return desk


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("stuck_on", [call("nope"), call("look_up")], ids=["unknown tool", "lookup"])
@pytest.mark.parametrize("module", [*FRAMEWORKS, "sdk_loop"])
def test_an_agent_that_was_stuck_goes_on_after_one_request(module, stuck_on, stream, pay, paid):
    look_up, then = tool(lambda: "nothing", name="look_up", description="Look.", idempotent=True), [stuck_on]
    with ScriptedServer(respond=lambda _: then[-1] if paid else call("pay", amount=30)) as server:
        desk = agent_desk(module, server, [pay, look_up], stream=stream)
        advice, asked = fails(TaskExecutionError, desk.run, run_id="r").advice, len(server.requests)
        then.append("ok")

        assert (desk.resume("r").raw, paid, len(server.requests)) == ("ok", [30], asked + 1)
    assert "max_iterations" not in advice


@pytest.mark.parametrize("module", [*FRAMEWORKS, "sdk_loop"])
def test_a_loop_of_side_effects_is_never_asked_for_again(module, pay, paid):
    with ScriptedServer(respond=lambda _: call("pay", amount=30)) as server:
        desk = agent_desk(module, server, [tool(pay, allow_repeats=True)])
        fails(MaxIterationsExceededError, desk.run, run_id="r")
        fails(MaxIterationsExceededError, desk.resume, "r")

    assert (len(paid), len(server.requests)) == (5, 5)


def test_a_limit_on_turns_keeps_the_last_reply(pay):
    @workflow
    def desk() -> None:
        middleware = [RecoveryMiddleware(max_iterations=1)]
        create_agent(chat_models.openai(server), [pay], middleware=middleware).invoke({"messages": "Go"})

    with ScriptedServer(call("nope")) as server:
        assert "raise max_iterations" in fails(MaxIterationsExceededError, desk.run, run_id="r").advice
        fails(MaxIterationsExceededError, desk.resume, "r")

    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("module", "option"), [*zip(FRAMEWORKS, ["usage_limits", "max_turns", "recursion_limit"], strict=True)]
)
def test_a_frameworks_limit_is_named_in_the_advice(module, option, pay):
    with ScriptedServer(call("pay", amount=30), "ok") as server:
        desk = agent_desk(module, server, [pay], has_one_turn=True)
        error = fails(WorkflowError, desk.run, run_id="r")

    assert f"raise {option}" in error.advice
    assert f"raise {option}" in desk.runs.get("r").next_step


def test_a_tripped_guardrail_is_no_bug_of_the_workflows():
    @agents.output_guardrail
    def polite(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    @workflow
    async def desk() -> None:
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="test-key") as client:
            model = agents.OpenAIChatCompletionsModel("m", client)
            agent = durable(agents.Agent("Clerk", model=model, output_guardrails=[polite]))
            await agents.Runner.run(agent, "Go", run_config=UNTRACED)

    with ScriptedServer("Go away.") as server:
        assert "the guardrail" in fails(WorkflowError, desk.run).advice


def pydantic_desk(server, tools, idempotent=(), **options):
    @workflow
    async def desk() -> str:
        model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="test-key"))
        capabilities = [Durability(idempotent=idempotent)]
        async with pydantic_ai.Agent(model, tools=tools, capabilities=capabilities, **options) as agent:
            return str((await agent.run("Go")).output)

    return desk


def test_a_call_that_spent_its_tools_retries_is_asked_for_again():
    def find(name: str) -> str:
        raise pydantic_ai.ModelRetry("No such user.")

    with ScriptedServer(*(call("find", name=name) for name in "abc"), "ok") as server:
        desk = pydantic_desk(server, [find])
        assert "raise its retries" in fails(WorkflowError, desk.run, run_id="r").advice
        assert desk.resume("r").raw == "ok"


def test_a_reply_whose_idempotent_call_was_made_stays_on_record():
    def charge(ctx: pydantic_ai.RunContext, memo: str) -> None:
        keys.append(ctx.tool_call_id)

    def find() -> str:
        raise pydantic_ai.ModelRetry("No such user.")

    keys, first = [], [call("charge", memo="order 7"), call("find")]
    with ScriptedServer(first, call("charge", memo="Order 7"), "ok") as server:
        desk = pydantic_desk(server, [charge, find], idempotent=["charge"], retries=0)
        assert AGAIN not in str(fails(WorkflowError, desk.run, run_id="r"))
        fails(WorkflowError, desk.resume, "r")

    assert len(keys) == 1


@pytest.mark.parametrize("is_step", [True, False])
def test_a_loops_reply_whose_idempotent_call_was_made_stays_on_record(is_step, pay):
    keyed = tool(pay, idempotent=True)

    @workflow
    def desk() -> None:
        client = client_of(server, **({"tools": [keyed]} if is_step else {"idempotent": ["pay"]}))
        reply = client.chat.completions.create(model="m", messages=GO, tools=[function_tool(pay.schema)])
        for each in reply.choices[0].message.tool_calls:
            {"pay": keyed if is_step else pay.function}[each.function.name](30)

    with ScriptedServer([call("pay", amount=30), call("nope")]) as server:
        assert AGAIN not in str(fails(WorkflowError, desk.run, run_id="r"))


def test_an_answer_stays_on_record_if_its_validator_has_paid(pay, paid):
    def checked(text: str) -> str:
        pay(len(text))
        raise pydantic_ai.ModelRetry("Too short.")

    with ScriptedServer("Hi.", "Hello.") as server:
        desk = pydantic_desk(server, [], output_type=pydantic_ai.TextOutput(checked), retries=0)
        assert AGAIN not in str(fails(WorkflowError, desk.run, run_id="r"))
        fails(WorkflowError, desk.resume, "r")

    assert (paid, len(server.requests)) == ([3], 1)


def test_an_answer_stays_on_record_if_a_later_gather_has_paid_on_it(pay, paid):
    async def ask():
        async with client_of(server, openai.AsyncOpenAI) as client:
            return (await client.chat.completions.create(model="m", messages=GO)).choices[0].message.content

    @workflow
    async def desk(flow) -> None:
        texts = await asyncio.gather(ask())
        await asyncio.gather(*(flow.call(pay, len(text)) for text in texts))
        Answer.model_validate_json(texts[0])

    with ScriptedServer("{}", GOOD) as server:
        assert AGAIN not in str(fails(WorkflowError, desk.run, run_id="r"))
        fails(WorkflowError, desk.resume, "r")

    assert (paid, len(server.requests)) == ([2], 1)
