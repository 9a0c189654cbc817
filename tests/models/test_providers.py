"""Where one provider or gateway differs from the rest."""

import asyncio
import socket

import genai_prices
import jsonschema
import pytest
from support.model_calls import (
    SEARCH,
    anthropic_message,
    ask,
    completion,
    failure_of,
    read,
    request,
    sent,
    turn,
)
from support.raw_server import RawServer

from dalsegno.models import ToolSchema
from dalsegno.testing import ScriptedServer, http

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
CLAUDE = "claude-opus-5"


def refusal(message):
    return http(400, {"type": "error", "error": {"type": "invalid_request_error", "message": message}})


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        *((name, 128_000) for name in (CLAUDE, "claude-sonnet-4-6", "anthropic/claude-opus-4.8")),
        *((name, 64_000) for name in ("claude-haiku-4-5-20251001", "claude-sonnet-4-20250514")),
        *(("claude-opus-4-1", 32_000), ("claude-3-haiku-20240307", 4096)),
        *(("claude-alias", 16_000), ("glm-5", 16_000)),
    ],
)
def test_claude_may_write_all_that_it_can(name, limit):
    body = sent("anthropic", name=name)
    assert (body["max_tokens"], body.get("stream", False)) == (limit, limit > 16_000)


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        ("input length and `max_tokens` exceed context limit: 190000 + 128000 > 200000", 10_000),
        ("max_tokens: 128000 > 64000, which is the maximum allowed number of output tokens", 64_000),
        ("This request requires more credits, or fewer max_tokens.", 16_000),
    ],
)
def test_a_default_limit_that_is_refused_is_lowered(message, limit):
    with ScriptedServer(refusal(message), "Fine.", refusal(message)) as server:
        assert ask(server.anthropic(CLAUDE)).max_tokens == limit
        assert failure_of(server.anthropic(CLAUDE), settings={"max_tokens": 128_000}).status_code == 400
    assert [each.body["max_tokens"] for each in server.requests] == [128_000, limit, 128_000]


def test_a_prompt_that_leaves_no_room_is_an_overflow():
    with ScriptedServer(
        refusal("input length and `max_tokens` exceed context limit: 199990 + 64000 > 200000")
    ) as s:
        assert failure_of(s.anthropic(CLAUDE)).kind == "context_overflow"


def test_claudes_tool_loop_is_cached():
    assert sent("anthropic", name=CLAUDE, tools=(SEARCH,))["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" not in sent("anthropic", name=CLAUDE)
    assert "cache_control" not in sent("anthropic", name="glm-5", tools=(SEARCH,))
    assert "cache_control" not in sent(
        "anthropic", name=CLAUDE, tools=(SEARCH,), settings={"cache_control": None}
    )


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("The compiled grammar is too large, which would cause performance issues.", "output_config"),
        ("cache_control: Extra inputs are not permitted", "cache_control"),
        ("Your organization must be verified to stream this model.", "stream"),
    ],
)
def test_a_refused_extra_is_left_out_from_then_on(message, field):
    with ScriptedServer(refusal(message), "{}", "{}", refusal(message)) as server:
        model = server.anthropic(CLAUDE)
        failures = [failure_of(model, tools=(SEARCH,), output_schema=SCHEMA) for _ in range(3)]
    assert [bool(each) for each in failures] == [False, False, True]
    assert [field in each.body for each in server.requests] == [True, False, False, False]


BY_ID = {"properties": {"by": {"const": "id"}, "id": {"type": "integer"}}, "required": ["by", "id"]}
BY_NAME = {"properties": {"by": {"const": "name"}, "name": {"type": "string"}}, "required": ["by", "name"]}
ALIAS = {"properties": {"by": {"const": "name"}, "name": {"$ref": "#/anyOf/0/properties/by"}}}


@pytest.mark.parametrize(
    ("schema", "required"),
    [
        ({"anyOf": [BY_ID, BY_NAME]}, ["by"]),
        ({"oneOf": [{"$ref": "#/$defs/a"}, BY_NAME], "$defs": {"a": BY_ID}}, ["by"]),
        (
            {
                "allOf": [{"anyOf": [BY_ID, BY_NAME]}, {"$ref": "#/$defs/a"}],
                "$defs": {"a": {"$ref": "#/$defs/a"}},
            },
            ["by"],
        ),
        ({"anyOf": [BY_ID, ALIAS]}, []),
    ],
)
def test_a_tools_schema_has_a_plain_object_at_its_root(provider, schema, required):
    (tool,) = sent(provider, tools=(ToolSchema("find", "Find.", schema),))["tools"]
    plain = tool.get("input_schema") or tool["function"]["parameters"]
    assert not plain.keys() & {"anyOf", "oneOf", "allOf"}
    assert (plain["type"], plain["required"]) == ("object", required)
    assert list(plain["properties"]) == ["by", "id", "name"]
    fits = jsonschema.Draft202012Validator(plain).is_valid
    assert [fits({"by": "id", "id": 1}), fits({"by": "name", "name": "id"}), fits({"by": 3})] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("tier", ["default", "priority", "fast", "flex"])
def test_openais_tier_is_in_the_cost(tier):
    body = completion(usage={"prompt_tokens": 1000, "completion_tokens": 100}).body | {"service_tier": tier}
    usage = genai_prices.Usage(input_tokens=1000, output_tokens=100)
    prices = [
        float(
            genai_prices.calc_price(usage, "gpt-5-mini", provider_id="openai", price_context=each).total_price
        )
        for each in ({"service_tier": tier}, None)
    ]
    assert read("openai", http(200, body), "gpt-5-mini").usage.cost == pytest.approx(prices[0])
    assert (prices[0] == prices[1]) == (tier == "default")


def test_claudes_speed_is_in_the_cost():
    steps = (
        anthropic_message(usage={"input_tokens": 9, "output_tokens": 9, "speed": s}) for s in ("fast", None)
    )
    fast, standard = (read("anthropic", step, CLAUDE).usage.cost for step in steps)
    assert fast == pytest.approx(2 * standard)


@pytest.mark.parametrize("id", ["call_1__thought__" + "Ab+/" * 50, "functions." + "long_name_" * 5 + ":0"])
def test_a_gateways_ids_and_signatures_go_back_to_it_alone(id):
    signed = {"provider_specific_fields": {"thought_signature": "sealed"}}
    call = {"id": id, "type": "function", "function": {"name": "search", "arguments": "{}"}, **signed}
    blocks = [{"type": "thinking", "thinking": "Hm", "signature": "sealed"}]
    with ScriptedServer(completion(tool_calls=[call], thinking_blocks=blocks), "Fine.", "Fine.") as server:
        history = turn(ask(server.openai()))
        for name in ("scripted", "gpt-5"):
            failure_of(server.openai(name), "Go", *history, tools=(SEARCH,))
    said, result = server.requests[1].body["messages"][-2:]
    assert (said["tool_calls"], said["thinking_blocks"], result["tool_call_id"]) == ([call], blocks, id)
    assert not any(word in str(server.requests[2].body) for word in (id, "sealed"))


@pytest.mark.parametrize(
    ("path", "key", "has_header"),
    [
        ("openai/deployments/d", "azure-key", True),
        ("openai/deployments/d", "eyJ.entra", False),
        ("v1", "a-key", False),
    ],
)
def test_azures_classic_endpoint_gets_its_own_header(path, key, has_header):
    with ScriptedServer("Fine.") as server:
        ask(server.openai(base_url=f"{server.url}/{path}", api_key=key))
    assert server.requests[0].headers.get("api-key") == (key if has_header else None)


def test_a_connection_is_probed_and_used_again(monkeypatch):
    options, original = [], socket.socket.setsockopt
    monkeypatch.setattr(
        socket.socket, "setsockopt", lambda s, *args: (options.append(args), original(s, *args))
    )

    async def main():
        async with RawServer() as server:
            for _ in range(2):
                server.stream(
                    {"choices": [{"delta": {"content": "A"}, "finish_reason": "stop"}]}, b"data: [DONE]\n\n"
                )
                await server.model("chat").complete(request())

    asyncio.run(main())
    assert options.count((socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)) == 1
