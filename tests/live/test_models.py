"""All three wire formats on a real server. The prompts are easy enough for a model of 135M parameters."""

import asyncio
import os
from typing import Literal

import pytest
from pydantic import BaseModel
from support.model_calls import ask, failure_of, request

from dalsegno import Agent, Ensemble, File, Task
from dalsegno.models import AnthropicModel, Message, OpenAIModel, ToolCall
from dalsegno.models.checks import check_model_reply

URL = os.environ.get("DALSEGNO_LIVE_URL", "")

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(not URL, reason="set DALSEGNO_LIVE_URL, DALSEGNO_LIVE_MODEL and DALSEGNO_LIVE_KEY"),
    pytest.mark.parametrize("provider", ["chat", "responses", "messages"]),
]


def live(provider, api_key=None):
    name, api_key = os.environ["DALSEGNO_LIVE_MODEL"], api_key or os.environ.get("DALSEGNO_LIVE_KEY")
    if provider != "messages":
        return OpenAIModel(name, api=provider, base_url=f"{URL}/v1", api_key=api_key)
    return AnthropicModel(name, base_url=URL, api_key=api_key)


def test_an_answer_comes_with_its_usage(provider):
    reply = ask(live(provider), "What is the capital of France?", settings={"temperature": 0})
    assert reply.flaw() is None
    assert "Paris" in reply.text
    assert reply.usage.input_tokens > 0
    assert reply.usage.output_tokens > 0


def test_a_wrong_key_is_an_auth_failure(provider):
    failure = failure_of(live(provider, api_key="not-the-right-key"))
    assert (failure.kind, failure.status_code) == ("auth", 401)


def test_a_prompt_past_the_context_is_an_overflow(provider):
    assert failure_of(live(provider), "tide " * 300_000).kind == "context_overflow"


def streamed(provider, question):
    pieces = []
    reply = asyncio.run(live(provider).stream(question, pieces.append))
    assert len(pieces) > 1
    assert "".join(pieces) == reply.text
    return reply


def test_a_stream_gives_the_same_answer_in_pieces(provider):
    question = request(
        "Hi", Message("assistant", "Hello."), "What is the capital of France?", settings={"temperature": 0}
    )
    reply, whole = streamed(provider, question), asyncio.run(live(provider).complete(question))
    assert (reply.flaw(), reply.text, reply.usage) == (None, whole.text, whole.usage)
    assert "Paris" in reply.text


@pytest.mark.parametrize("streams", [False, True])
def test_a_cut_off_reply_is_no_answer(provider, streams):
    # On Responses, llama.cpp calls such a reply completed, so only its count shows the cut.
    question = request("Tell a long story.", settings={"temperature": 0, "max_tokens": 4})
    reply = streamed(provider, question) if streams else asyncio.run(live(provider).complete(question))
    failure = check_model_reply(reply, question).failure
    assert failure.kind == "truncated"
    assert failure.partial_text == reply.text != ""
    assert reply.usage.output_tokens == 4


@pytest.mark.parametrize(
    "data", [b"\x89PNG\r\n\x1a\n" + bytes(40), b"%PDF-1.4 an invoice"], ids=["image", "pdf"]
)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_file_for_a_text_model_is_a_bad_request(provider, data, role):
    called = (
        ["Look it up.", Message("assistant", "", (ToolCall("a", "scan", "{}"),))] if role == "tool" else []
    )
    message = Message(role, "Read this.", tool_call_id="a", files=(File(data=data),))
    assert failure_of(live(provider), *called, message, settings={"max_tokens": 2}).kind == "bad_request"


City = Literal["Paris", "Rome"]


class Capital(BaseModel):
    city: City


def test_a_pipeline_runs_to_its_end(provider):
    # llama.cpp enforces a schema only on Chat, and unaided so small a model can't write an object.
    output_type, expected = (Capital, Capital(city="Paris")) if provider == "chat" else (City, "Paris")
    agent = Agent(
        role="Geographer",
        goal="Answer in one short sentence",
        model=live(provider),
        settings={"temperature": 0, "max_tokens": 200},
    )
    tasks = [
        Task("What is the capital of {country}?", name="capital", agent=agent, output_type=output_type),
        Task("Which country is this city in?", name="country", agent=agent),
        Task("Name one river in {country}.", name="river", agent=agent),
    ]

    output = Ensemble(tasks=tasks, store=":memory:").run({"country": "France"})

    assert (output.is_complete, output.degraded) == (True, False)
    assert [task.task_name for task in output.completed_outputs] == ["capital", "country", "river"]
    assert output["capital"].parsed == expected
    assert output.usage.model_calls >= 3
    assert output.usage.total_tokens > 0
