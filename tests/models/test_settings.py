"""One agent's settings go to all its models, so each endpoint gets only what it takes."""

import pytest
from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from support.model_calls import SEARCH, sent

from dalsegno.models import OpenAIModel
from dalsegno.models.dialects import dialect_of

SAMPLING = {"temperature": 0, "top_p": 0.9, "top_k": 40}
OPENAI_FIELDS = CompletionCreateParamsBase.__annotations__.keys()
MESSAGES_FIELDS = MessageCreateParamsBase.__annotations__.keys()


def test_claude_is_sent_only_fields_that_its_sdk_knows():
    settings = dict.fromkeys(OPENAI_FIELDS - MESSAGES_FIELDS, 1) | SAMPLING
    assert sent("anthropic", name="claude-sonnet-4-6", settings=settings).keys() <= MESSAGES_FIELDS


@pytest.mark.parametrize(
    ("name", "headers"), [("llama3", {}), ("claude-sonnet-4-6", {"Anthropic-Version": "2023-06-01"})]
)
def test_sampling_is_kept_where_it_is_still_taken(name, headers):
    body = sent("anthropic", name=name, settings=SAMPLING | {"extra_headers": headers})
    assert body.items() >= SAMPLING.items()


@pytest.mark.parametrize(
    ("provider", "tier", "is_sent"),
    [
        *(("anthropic", "flex", False), ("anthropic", "standard_only", True), ("anthropic", "auto", True)),
        *(("openai", "flex", True), ("openai", "standard_only", False), ("openai", "auto", True)),
    ],
)
def test_a_service_tier_goes_only_where_it_exists(provider, tier, is_sent):
    assert ("service_tier" in sent(provider, settings={"service_tier": tier})) == is_sent


@pytest.mark.parametrize(
    ("url", "is_strict"),
    [
        ("https://api.openai.com/v1", True),
        ("https://mine.services.ai.azure.com/openai/v1", True),
        ("https://generativelanguage.googleapis.com/v1beta/openai", True),
        ("https://api.groq.com/openai/v1", True),
        ("https://api.mistral.ai/v1", True),
        ("https://openrouter.ai/api/v1", False),
        ("http://localhost:8000/v1", False),
    ],
)
def test_anthropics_settings_are_kept_from_servers_that_refuse_them(url, is_strict):
    # No loopback server can have these addresses, so this test looks inside.
    headers = {"user_profile_id", "workspace_id"}
    theirs = MESSAGES_FIELDS - OPENAI_FIELDS - headers - {"system", "stop_sequences"} | {"top_k"}
    dialect = dialect_of(OpenAIModel.provider.connect(url, "key"), "m")
    if "googleapis" in url:
        theirs |= {"seed", "store", "frequency_penalty", "presence_penalty"}
    assert dialect.refused_settings == (theirs if is_strict else set())


@pytest.mark.parametrize(
    ("name", "effort"),
    [
        *((name, "none") for name in ("gpt-5.6", "gpt-5.6-sol", "gpt-6-sol", "gpt-6-luna", "gpt-6.1-terra")),
        *((name, None) for name in ("gpt-5.5", "gpt-6-astra", "gpt-6.1-sol", "openai/gpt-6-luna")),
    ],
)
def test_reasoning_is_off_where_tools_are_refused_with_it(name, effort):
    assert sent("openai", name=name, tools=(SEARCH,)).get("reasoning_effort") == effort


def test_reasoning_is_left_alone_without_tools_or_when_it_is_set():
    assert "reasoning_effort" not in sent("openai", name="gpt-6-luna")
    body = sent("openai", name="gpt-6-luna", tools=(SEARCH,), settings={"reasoning_effort": "low"})
    assert body["reasoning_effort"] == "low"
