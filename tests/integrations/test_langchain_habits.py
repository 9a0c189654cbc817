"""What LangChain's own objects do behind the middleware's back: merge, replace, retry and swallow."""

import asyncio

import pydantic
import pytest
from langchain.agents import create_agent
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import BaseTool, ToolException
from langchain_openai import ChatOpenAI

from dalsegno import (
    Agent,
    AgentExecutionError,
    Ensemble,
    Failure,
    MaxIterationsExceededError,
    OutcomeUnknownError,
    Recovery,
    Task,
)
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer

pytestmark = pytest.mark.usefixtures("clock")


class Replies(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


class Pay(BaseTool):
    name: str = "pay"
    description: str = "Pay."
    fault: str = ""
    calls: int = 0

    def _run(self, amount: int) -> str:
        self.calls += 1
        if self.fault == "timeout":
            raise ToolException("It failed.") from TimeoutError()
        if self.fault == "receipt":
            pydantic.TypeAdapter(int).validate_python("no number")
        if self.fault == "declined":
            raise ToolException("Account 7 is empty.")
        return "paid"


def paying(*ids):
    return AIMessage("", tool_calls=[{"name": "pay", "args": {"amount": 5}, "id": each} for each in ids])


def agent(model, *tools, **options):
    return create_agent(model, tools, middleware=[RecoveryMiddleware(**options)])


def invoked(model, *tools, **options):
    return agent(model, *tools, **options).invoke({"messages": "Pay"}, {"recursion_limit": 50})["messages"]


def awaited(model, *tools):
    return asyncio.run(agent(model, *tools).ainvoke({"messages": "Pay"}))["messages"]


def in_an_ensemble(model, *tools):
    return Ensemble(tasks=[Task("Pay", agent=Agent("Clerk", model=model, tools=tools))]).run()


def test_a_loop_is_seen_though_every_reply_has_the_same_id():
    with pytest.raises(MaxIterationsExceededError, match="in a loop"):
        invoked(Replies(responses=[paying("1")]), Pay())


@pytest.mark.parametrize("ids", [(None,), ("1", "1")])
def test_each_call_gets_an_id_of_its_own(ids):
    pay, model = Pay(), Replies(responses=[paying(*ids), AIMessage("Done.")])
    _, asked, *results, _ = invoked(model, pay, idempotent=[pay])
    assert len({call["id"] for call in asked.tool_calls}) == len(ids)
    assert {each.tool_call_id: each.text for each in results} == {c["id"]: "paid" for c in asked.tool_calls}


@pytest.mark.parametrize("run", [invoked, awaited, in_an_ensemble])
@pytest.mark.parametrize("fault", ["timeout", "receipt"])
def test_a_tool_that_handles_its_errors_cannot_hide_an_unknown_outcome(run, fault):
    pay = Pay(fault=fault, handle_tool_error=True, handle_validation_error=True)
    with pytest.raises(OutcomeUnknownError):
        run(Replies(responses=[paying("1"), paying("2"), AIMessage("Done.")]), pay)
    assert (pay.calls, pay.handle_tool_error) == (1, True)


@pytest.mark.parametrize("handler", ["Declined.", lambda error: "Declined."])
def test_a_tools_handler_still_words_its_refusal(handler):
    pay = Pay(fault="declined", handle_tool_error=handler)
    told = invoked(Replies(responses=[paying("1"), AIMessage("No.")]), pay)[-2]
    assert told.text == "The call failed (bad_request): Declined."


def test_a_finish_reason_that_a_stream_gave_twice_keeps_its_meaning():
    def streamed(reason):
        chunk = AIMessageChunk("Hi", response_metadata={"finish_reason": reason})
        return Replies(responses=[AIMessage("Hi", response_metadata=(chunk + chunk).response_metadata)])

    assert invoked(streamed("stop"))[-1].text == "Hi"
    with pytest.raises(AgentExecutionError, match="content_filter"):
        invoked(streamed("content_filter"))


def test_an_empty_stream_is_asked_for_again():
    streams = [[], [ChatGenerationChunk(message=AIMessageChunk("Hi"))]]

    class Streaming(Replies):
        def _generate(self, *args, **options):
            return generate_from_stream(iter(streams.pop(0)))

    answer = invoked(Streaming(responses=[]))[-1]
    assert answer.response_metadata["dalsegno"]["recovery_path"] == ["retry:malformed_output"]


def test_with_retry_adds_no_requests_and_with_fallbacks_is_labelled():
    with ScriptedServer(*[Failure("overloaded", "Busy.")] * 9) as server:
        down = ChatOpenAI(model="scripted", base_url=f"{server.url}/v1", api_key="scripted-api-key")
        model = down.with_retry().with_fallbacks([Replies(responses=[AIMessage("Hi")])])
        answer = invoked(model, recovery=Recovery(attempts=2))[-1]
    assert len(server.requests) == 2
    assert answer.response_metadata["dalsegno"]["degraded"]
