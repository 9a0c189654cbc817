from datetime import date
from enum import Enum
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter, create_model
from support.model_calls import SEARCH, ask, sent

from dalsegno.models import OpenAIModel
from dalsegno.models.dialects import dialect_of
from dalsegno.testing import ScriptedServer

CAPABLE = {"openai": "gpt-5-mini", "anthropic": "claude-sonnet-4-5"}


class Sea(Enum):
    CALM = "calm"
    ROUGH = "rough"


class Port(BaseModel):
    title: str
    default: Literal["yes", "no"]


class Forecast(BaseModel):
    day: date
    sea: Sea = Field(description="At noon")
    ports: list[Port]
    note: str | None


class Tree(BaseModel):
    children: list["Tree"]


def holding(annotation, default=...):
    return create_model("Holder", value=(annotation, default))


def schema_sent(provider, output_type, name=None, **fields):
    schema = TypeAdapter(output_type).json_schema()
    body = sent(provider, name=name or CAPABLE[provider], output_schema=schema, **fields)
    assert schema == TypeAdapter(output_type).json_schema()
    if provider == "openai":
        return body.get("response_format", {}).get("json_schema")
    return body.get("output_config", {}).get("format")


def test_a_schema_is_closed_and_inlined(provider):
    schema = schema_sent(provider, Forecast)["schema"]
    assert schema["additionalProperties"] is False
    assert schema["properties"] == {
        "day": {"type": "string", "format": "date"},
        "sea": {"type": "string", "enum": ["calm", "rough"], "description": "At noon"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "ports": {
            "type": "array",
            "items": {
                "type": "object",
                "properties": {
                    "title": {"type": "string"},
                    "default": {"type": "string", "enum": ["yes", "no"]},
                },
                "required": ["title", "default"],
                "additionalProperties": False,
            },
        },
    }


def test_an_optional_field_stays_optional():
    assert schema_sent("openai", Forecast)["strict"] is True
    mode = schema_sent("openai", holding(int, 3))
    assert (mode["strict"], mode["schema"]["required"]) == (False, [])


@pytest.mark.parametrize(
    "output_type",
    [
        *(int, list[Port], dict[str, int], dict, Port | None, Tree),
        *map(holding, (Tree, dict[str, int], Any, list[Any], set[int], tuple[int, str], bytes)),
        holding(str, Field(pattern="^a")),
    ],
)
def test_a_schema_that_would_change_its_meaning_is_not_sent(provider, output_type):
    assert schema_sent(provider, output_type) is None


def test_a_schema_with_too_many_choices_is_not_sent(provider):
    choices = Literal[tuple(range(600))]
    assert schema_sent(provider, holding(choices))
    assert schema_sent(provider, create_model("Route", start=choices, end=choices)) is None


def test_a_fine_tuned_model_is_sent_no_string_format():
    assert schema_sent("openai", Port, "ft:gpt-4.1:acme::1")
    assert schema_sent("openai", holding(date), "ft:gpt-4.1:acme::1") is None


def test_each_provider_has_its_own_limits():
    many_optional = create_model("Many", **{f"field{n}": (int, 0) for n in range(25)})
    for output_type in (holding(int, Field(ge=1)), many_optional):
        assert schema_sent("openai", output_type)
        assert not schema_sent("anthropic", output_type)


@pytest.mark.parametrize(
    ("provider", "name", "alone", "with_tools"),
    [
        ("openai", "gpt-5-mini", True, True),
        ("openai", "llama3", True, False),
        ("openai", "deepseek-chat", False, False),
        ("openai", "gpt-4-turbo", False, False),
        ("anthropic", "claude-sonnet-4-5", True, True),
        ("anthropic", "claude-sonnet-4-20250514", False, False),
        ("anthropic", "llama3", True, False),
    ],
)
def test_a_schema_goes_only_where_it_works(provider, name, alone, with_tools):
    assert bool(schema_sent(provider, Port, name)) == alone
    assert bool(schema_sent(provider, Port, name, tools=(SEARCH,))) == with_tools


def test_a_schema_joins_the_agents_own_output_config():
    schema = Port.model_json_schema()
    body = sent("anthropic", output_schema=schema, settings={"output_config": {"effort": "low"}})
    assert body["output_config"].keys() == {"effort", "format"}


@pytest.mark.parametrize(
    ("url", "name", "max_tokens", "has_schema_mode"),
    [
        ("https://api.openai.com/v1", "gpt-4o", "max_completion_tokens", True),
        ("https://mine.openai.azure.com/openai/v1", "my-deployment", "max_completion_tokens", True),
        ("https://api.mistral.ai/v1", "mistral-large", "max_tokens", True),
        ("https://api.deepseek.com", "deepseek-chat", "max_tokens", False),
        ("https://api.groq.com/openai/v1", "llama-3.3-70b", "max_tokens", False),
        ("https://notopenai.com/v1", "m", "max_tokens", False),
    ],
)
def test_a_public_address_has_its_dialect(url, name, max_tokens, has_schema_mode):
    # No loopback server can have these addresses, so this test looks inside.
    dialect = dialect_of(OpenAIModel.provider.connect(url, "key"), name)
    assert (dialect.max_tokens_field, bool(dialect.schema_mode)) == (max_tokens, has_schema_mode)


@pytest.mark.parametrize("spelling", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize(
    ("provider", "name", "field"),
    [
        ("openai", "gpt-5", "max_completion_tokens"),
        ("openai", "m", "max_tokens"),
        ("anthropic", "m", "max_tokens"),
    ],
)
def test_max_tokens_is_spelled_for_the_endpoint(spelling, provider, name, field):
    body = sent(provider, name=name, settings={spelling: 9})
    assert {key: value for key, value in body.items() if key.startswith("max_")} == {field: 9}


def test_anthropic_always_gets_room_to_answer():
    assert sent("anthropic")["max_tokens"] == 16_000
    thinking = {"type": "enabled", "budget_tokens": 20_000}
    assert sent("anthropic", settings={"thinking": thinking})["max_tokens"] == 36_000


def test_settings_pass_through(provider):
    settings = {"temperature": 0, "top_p": None, "stream": True, "model": "other"}
    settings |= {"extra_body": {"novel": 1}, "extra_headers": {"X-Trace": "t"}}
    with ScriptedServer("Hi") as server:
        ask(getattr(server, provider)(), settings=settings)
    body = server.requests[0].body
    assert body.keys() - {"system", "messages", "max_tokens"} == {"model", "temperature", "novel"}
    assert (body["model"], server.requests[0].headers["x-trace"]) == ("scripted", "t")


def test_settings_meant_for_openai_do_not_break_an_anthropic_fallback():
    body = sent("anthropic", settings={"seed": 1, "reasoning_effort": "low", "stop": "END"})
    assert body["stop_sequences"] == ["END"]
    assert not body.keys() & {"seed", "reasoning_effort", "stop"}


@pytest.mark.parametrize(
    ("provider", "name", "choice"),
    [("anthropic", "m", {"type": "none"}), ("openai", "claude-by-gateway", "none"), ("openai", "m", None)],
)
def test_withheld_tools_cannot_be_called(provider, name, choice):
    body = sent(provider, name=name, withheld_tools=(SEARCH,), settings={"tool_choice": "required"})
    assert (body.get("tool_choice"), "tools" in body) == (choice, bool(choice))
