"""pydantic-ai's retrying transports never multiply the ladder's attempts."""

import httpx2
import openai
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.retries import AsyncHTTPX2TenacityTransport, HTTPX2TenacityTransport
from support.pipelines import fails
from support.pydantic_agents import hosting
from support.sdk_loops import user
from tenacity import RetryError, stop_after_attempt

from dalsegno import AgentExecutionError, Recovery, ValidationError, workflow
from dalsegno.integrations.clients import wrap
from dalsegno.integrations.pydantic_ai import Durability

pytestmark = pytest.mark.usefixtures("clock")
each_place = pytest.mark.parametrize("place", ["transport", "mount", "nested"])

SERVER = {"base_url": "http://127.0.0.1:9", "api_key": "the-test-api-key"}
TWICE = Recovery(attempts=2)


def busy_client(place, *, is_async=True):
    """Return an HTTP client that gets only 503s, and the list of its requests."""

    def retrying(inner):
        kind = AsyncHTTPX2TenacityTransport if is_async else HTTPX2TenacityTransport
        return kind({"stop": stop_after_attempt(3)}, inner, httpx2.Response.raise_for_status)

    sent = []
    busy = httpx2.MockTransport(lambda request: sent.append(request) or httpx2.Response(503))
    options = {
        "nowhere": {"transport": busy},
        "transport": {"transport": retrying(busy)},
        "mount": {"transport": busy, "mounts": {"http://": retrying(busy)}},
        "nested": {"transport": retrying(retrying(busy))},
    }
    return (httpx2.AsyncClient if is_async else httpx2.Client)(timeout=60, **options[place]), sent


def ask(model):
    hosting(Agent(model, capabilities=[Durability()]), recovery=TWICE).run()


@each_place
def test_it_is_taken_off_a_frameworks_openai_client(place):
    client, sent = busy_client(place)
    fails(
        AgentExecutionError, ask, OpenAIChatModel("m", provider=OpenAIProvider(**SERVER, http_client=client))
    )
    assert len(sent) == 2


@each_place
def test_it_is_taken_off_only_the_model_requests_of_a_wrapped_client(place):
    def host():
        with pytest.raises(RetryError):
            client.models.list()
        assert len(sent) == (9 if place == "nested" else 3)
        sent.clear()
        client.chat.completions.create(model="m", messages=user())

    http, sent = busy_client(place, is_async=False)
    client = wrap(openai.OpenAI(**SERVER, http_client=http, max_retries=0))
    fails(AgentExecutionError, workflow(host, recovery=TWICE).run)
    assert len(sent) == 2


def gemini(client):
    return GoogleModel("gemini-flash-latest", provider=GoogleProvider(**SERVER, http_client=client))


@each_place
def test_it_is_refused_under_a_client_that_has_no_copies(place):
    client, sent = busy_client(place)
    assert "AsyncHTTPX2TenacityTransport" in str(fails(ValidationError, ask, gemini(client)))
    assert sent == []


def test_such_a_client_makes_one_request_for_each_attempt_without_it():
    client, sent = busy_client("nowhere")
    fails(AgentExecutionError, ask, gemini(client))
    assert len(sent) == 2
