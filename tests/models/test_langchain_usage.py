"""A reply costs the same through LangChain as through the adapters."""

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from support.model_calls import anthropic_message, ask, completion, read

from dalsegno.models import resolve_model
from dalsegno.testing import ScriptedServer, http


def test_cache_writes_that_are_split_by_lifetime_are_priced():
    usage = {"input_tokens": 100, "output_tokens": 50, "cache_creation_input_tokens": 4000}
    usage["cache_creation"] = {"ephemeral_5m_input_tokens": 3000, "ephemeral_1h_input_tokens": 1000}
    step, name = anthropic_message(usage=usage), "claude-haiku-4-5"
    with ScriptedServer(step) as server:
        reply = ask(resolve_model(ChatAnthropic(model=name, base_url=server.url, api_key="some-api-key")))
    assert reply.usage.cost == pytest.approx(read("anthropic", step, name).usage.cost)


@pytest.mark.parametrize("tier", ["default", "flex", "priority"])
def test_cached_tokens_are_found_under_any_service_tier(tier):
    usage = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
    usage["prompt_tokens_details"] = {"cached_tokens": 600, "cache_write_tokens": 300}
    step = http(200, completion(usage=usage, role="assistant").body | {"service_tier": tier})
    with ScriptedServer(step) as server:
        chat = ChatOpenAI(model="gpt-6-luna", base_url=f"{server.url}/v1", api_key="some-api-key")
        reply = ask(resolve_model(chat))
    assert reply.usage.cost == pytest.approx(read("openai", step, "gpt-6-luna").usage.cost)
