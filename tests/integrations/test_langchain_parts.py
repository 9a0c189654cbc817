"""LangChain's chat models and tools inside an ensemble."""

import json
from typing import Annotated

import botocore.session
import pydantic
import pytest
from langchain.tools import ToolRuntime
from langchain_core import tools as lc
from langchain_core.language_models import BaseChatModel, FakeListChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage
from support.chat_models import KEY, anthropic, openai

from dalsegno import (
    Agent,
    AgentExecutionError,
    Ensemble,
    Failure,
    OutcomeUnknownError,
    Task,
    ValidationError,
    tool,
)
from dalsegno.testing import ScriptedModel, ScriptedServer, call, http, truncated

pytestmark = pytest.mark.usefixtures("clock")


@lc.tool
def tide(port: str, days: int = 1) -> str:
    """The next high tide."""
    return f"06:40 at {port}"


def ensemble(model, *tools, output_type=None, **options):
    agent = Agent("Pilot", model=model, tools=tools or [tide], **options)
    return Ensemble(tasks=[Task("When?", name="plan", agent=agent, output_type=output_type)])


def told(model):
    return model.requests[-1].messages[-1].text


@pytest.mark.parametrize("make", [openai, anthropic])
def test_a_chat_model_calls_tools_and_recovers_run_after_run(make):
    script = [
        call("tide", port="Cork"),
        Failure("overloaded", "Busy."),
        http(200, {"choices": []}),
        "At 06:40.",
    ]
    with ScriptedServer(*script * 2) as server:
        pipeline = ensemble(make(server), settings={"max_tokens": 77})
        outputs = [pipeline.run(), pipeline.run()]
    for output in outputs:
        assert (output.raw, output.usage.model_calls, output.usage.input_tokens) == ("At 06:40.", 4, 200)
        assert [failure.kind for failure in output.failures] == ["overloaded", "malformed_output"]
    assert 77 in server.requests[0].body.values()
    assert server.rejections == []


@pytest.mark.parametrize("make", [openai, anthropic])
def test_sdk_retries_are_off_and_the_key_is_hidden(make):
    server = ScriptedServer(respond=lambda _: http(500, f"Down for {KEY}"))
    with server, pytest.raises(AgentExecutionError) as caught:
        ensemble(make(server)).run()
    assert len(server.requests) == 6
    assert KEY not in str(caught.value)


def test_botocores_retries_are_off_too():
    class Bedrock(BaseChatModel):
        client: object
        _llm_type = "bedrock"

        def _generate(self, messages, **options):
            self.client.converse(modelId="scripted", messages=[])

    with ScriptedServer() as server:  # has no such route, and each retry would show in its requests
        keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
        client = botocore.session.get_session().create_client(
            "bedrock-runtime", "eu-west-1", endpoint_url=server.url, **keys
        )
        client.meta.events.register("needs-retry", lambda attempts, **_: 0 if attempts < 3 else None)
        with pytest.raises(AgentExecutionError):
            Ensemble(tasks=[Task("When?", agent=Agent("Pilot", model=Bedrock(client=client)))]).run()
        assert len(server.requests) == 1
        with pytest.raises(client.exceptions.ClientError):
            client.converse(modelId="scripted", messages=[])
        assert len(server.requests) == 1 + 3


def test_the_history_stays_valid_across_providers_and_mistakes():
    script = [call("tide", '{"port": '), call("tide", port="Cork"), truncated("At"), "At 06:40."]
    with ScriptedServer(*script) as server:
        output = ensemble(openai(server), fallback_models=[anthropic(server)]).run()
    assert (output.raw, output.degraded, server.rejections) == ("At 06:40.", True, [])


def test_signed_thinking_is_sent_back():
    with ScriptedServer(call("tide", port="Cork"), "At 06:40.") as server:
        output = ensemble(anthropic(server, thinking={"type": "enabled", "budget_tokens": 1024})).run()
    assert (output.raw, server.rejections) == ("At 06:40.", [])
    assert server.requests[1].body["messages"][1]["content"][0]["type"] == "thinking"


def test_typed_output_is_repaired_and_priced_with_a_bound_model():
    with ScriptedServer("Six.", "[6, 18]") as server:
        output = ensemble(openai(server).bind(seed=7), output_type=list[int]).run()
    assert output.parsed == [6, 18]
    assert output.usage.cost > 0
    assert server.requests[0].body["seed"] == 7


def test_a_model_with_only_an_async_client_works():
    async def key():
        return KEY

    with ScriptedServer(respond=lambda _: "Now.") as server:
        pipeline = ensemble(openai(server, api_key=key))
        assert [pipeline.run().raw, pipeline.run().raw] == ["Now.", "Now."]


def test_a_model_that_reports_nothing_keeps_its_state_and_has_unknown_usage():
    agent = Agent("Pilot", model=FakeListChatModel(responses=["One.", "Two."]))
    output = Ensemble(tasks=[Task("First", agent=agent), Task("Second", agent=agent)]).run()
    assert (output.raw, output.usage.input_tokens) == ("Two.", None)


@pytest.mark.parametrize(
    ("metadata", "kind"),
    [
        ({"stopReason": "max_tokens"}, "truncated"),
        ({"stopReason": "guardrail_intervened"}, "content_filter"),
        ({"finish_reason": "SAFETY"}, "content_filter"),
        ({"done_reason": "length"}, "truncated"),
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "truncated"),
        ({"finish_reason": None}, "truncated"),
    ],
)
def test_each_integrations_word_for_a_flawed_reply_is_understood(metadata, kind):
    model = GenericFakeChatModel(messages=iter([AIMessage("At", response_metadata=metadata)]))
    with pytest.raises(AgentExecutionError) as caught:
        Ensemble(tasks=[Task("When?", agent=Agent("Pilot", model=model))]).run()
    assert caught.value.failure.kind == kind


@lc.tool("tide")
async def async_tide(port: str, call_id: Annotated[str, lc.InjectedToolCallId]) -> str:
    """The next high tide."""
    return f"06:40 at {port}"


class Port(pydantic.BaseModel):
    port: str


class TideTool(lc.BaseTool):
    name: str = "tide"
    description: str = "The next high tide."
    args_schema: type = Port

    def _run(self, port):
        return f"06:40 at {port}"


@pytest.mark.parametrize(
    "each",
    [
        tide,
        async_tide,
        TideTool(),
        TideTool().model_copy(update={"args_schema": Port.model_json_schema()}),
        lc.Tool("tide", lambda port: f"06:40 at {port}", "The next high tide."),
    ],
)
def test_every_sort_of_tool_is_described_checked_and_called(each):
    def call_it(request):
        (schema,) = request.tools
        assert (schema.name, schema.description) == ("tide", "The next high tide.")
        assert "arguments are invalid" in request.messages[-1].text
        (name,) = schema.parameters["required"]
        return call("tide", json.dumps({name: "Cork"}))

    model = ScriptedModel(call("tide"), call_it, "Done.")
    assert not ensemble(model, each).run().degraded
    assert told(model) == "06:40 at Cork"


def flaky(error):
    calls = []

    @lc.tool
    def pay(amount: int) -> str:
        """Pay."""
        calls.append(amount)
        if len(calls) == 1:
            raise error
        return "paid"

    return pay, calls


def test_a_tool_has_a_side_effect_unless_it_is_declared_idempotent():
    pay, calls = flaky(ConnectionResetError())
    with pytest.raises(OutcomeUnknownError):
        ensemble(ScriptedModel(call("pay", amount=5)), pay).run()
    assert calls == [5]

    pay, calls = flaky(ConnectionResetError())
    assert (
        ensemble(ScriptedModel(call("pay", amount=5), "Paid."), tool(pay, idempotent=True)).run().is_complete
    )
    assert calls == [5, 5]


@pytest.mark.parametrize("handled", [False, True])
def test_a_tool_exception_is_a_refusal(handled):
    pay, _ = flaky(lc.ToolException("No funds."))
    pay.handle_tool_error = handled
    model = ScriptedModel(call("pay", amount=5), "I could not pay.")
    assert ensemble(model, pay).run().degraded
    assert told(model) == "The call failed (bad_request): No funds."


def test_a_tool_serves_as_a_handler_and_as_a_fallback():
    @tool(fallback=tide)
    def live(port: str) -> str:
        raise Failure("unavailable", "Down.")

    for handler in (tool(tide), live):
        assert Ensemble(tasks=[Task("Look", handler=handler)]).run({"port": "Cork"}).raw == "06:40 at Cork"


def test_sys_exit_in_an_async_tool_is_that_tools_failure():
    @lc.tool
    async def leave() -> str:
        """Exit."""
        raise SystemExit(3)

    with pytest.raises(OutcomeUnknownError, match=r"sys\.exit\(3\)"):
        Ensemble([Task("Leave", handler=tool(leave))]).run()


def test_a_tool_that_needs_a_graph_is_refused_before_any_call():
    @lc.tool
    def peek(runtime: ToolRuntime) -> str:
        """Look at the state."""

    with pytest.raises(ValidationError, match="'peek' needs runtime"):
        ensemble(ScriptedModel(), peek)


def test_a_result_that_langchain_rejects_is_not_told_as_a_refusal():
    calls = []

    @lc.tool(response_format="content_and_artifact")
    def pay(amount: int):
        """Pay."""
        calls.append(amount)
        return "paid, with no artifact"

    with pytest.raises(OutcomeUnknownError, match="rejected"):
        ensemble(ScriptedModel(call("pay", amount=5), call("pay", amount=5), "It failed."), pay).run()
    assert calls == [5]
