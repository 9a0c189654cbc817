"""Both adapters against a real server. The prompts are easy enough for a model of 135M parameters."""

import os
from typing import Literal

import pytest
from pydantic import BaseModel
from support.model_calls import ask, failure_of

from dalsegno import Agent, Ensemble, Task
from dalsegno.models import AnthropicModel, OpenAIModel

URL = os.environ.get("DALSEGNO_LIVE_URL", "")

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(not URL, reason="set DALSEGNO_LIVE_URL, DALSEGNO_LIVE_MODEL and DALSEGNO_LIVE_KEY"),
    pytest.mark.parametrize("provider", ["openai", "anthropic"]),
]


def live(provider, api_key=None):
    name, api_key = os.environ["DALSEGNO_LIVE_MODEL"], api_key or os.environ.get("DALSEGNO_LIVE_KEY")
    if provider == "openai":
        return OpenAIModel(name, base_url=f"{URL}/v1", api_key=api_key)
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


def test_a_cut_off_reply_is_no_answer(provider):
    reply = ask(live(provider), "Tell a long story.", settings={"temperature": 0, "max_tokens": 4})
    assert reply.flaw().kind == "truncated"
    assert reply.flaw().partial_text == reply.text != ""
    assert reply.usage.output_tokens == 4


City = Literal["Paris", "Rome"]


class Capital(BaseModel):
    city: City


def test_a_pipeline_runs_to_its_end(provider):
    # llama.cpp enforces no schema on Messages, and unaided so small a model can't write an object.
    output_type, expected = (Capital, Capital(city="Paris")) if provider == "openai" else (City, "Paris")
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
