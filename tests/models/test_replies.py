import pytest
from support.model_calls import anthropic_message, completion, read

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure
from dalsegno.models import Finish, OpenAIModel, Price, resolve_model
from dalsegno.outputs import Usage
from dalsegno.testing import http

ENDINGS = {
    Finish.COMPLETE: ["stop", "STOP", "eos", "end_turn", "stop_sequence"],
    Finish.TRUNCATED: [
        *("length", "model_length", "max_tokens", "model_context_window_exceeded", "pause_turn"),
        *(None, "OTHER", "a_new_reason", 7),
    ],
    Finish.FILTERED: ["content_filter", "refusal", "SAFETY", "content_filter: RECITATION"],
    Finish.MALFORMED: [
        *("schema_enforcement_failed", "MALFORMED_FUNCTION_CALL", "malformed_tool_use"),
        *("malformed_model_output", "tool_calls", "tool_use"),
    ],
    Finish.OVERLOADED: ["error", "insufficient_system_resource"],
}


def replying(provider, reason="stop", **fields):
    return (completion if provider == "openai" else anthropic_message)(reason, **fields)


@pytest.mark.parametrize(("reason", "finish"), [(r, f) for f, reasons in ENDINGS.items() for r in reasons])
def test_every_ending_is_named_and_keeps_its_usage(provider, reason, finish):
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "input_tokens": 5, "output_tokens": 2}
    reply = read(provider, replying(provider, reason, usage=usage))
    assert (reply.finish, reply.text, reply.usage.total_tokens) == (finish, "Text", 7)


@pytest.mark.parametrize(
    ("provider", "step"),
    [
        ("openai", completion(content=None, refusal="I can't.")),
        ("openai", completion(content=[{"type": "refusal", "refusal": "I can't."}])),
        ("anthropic", anthropic_message("refusal", content=[], stop_details={"explanation": "I can't."})),
    ],
)
def test_a_refusal_gives_its_reason(provider, step):
    flaw = read(provider, step).flaw()
    assert flaw.kind == "content_filter"
    assert "I can't." in flaw.message


@pytest.mark.parametrize(("tokens", "finish"), [(57, "complete"), (4096, "truncated"), (None, "truncated")])
def test_an_empty_finish_reason_is_complete_if_the_count_shows_no_cut(tokens, finish):
    usage = {"prompt_tokens": 5, "completion_tokens": tokens}
    assert read("openai", completion("", usage=usage)).finish == finish
    assert read("anthropic", anthropic_message("")).finish == "truncated"


def test_a_gateway_cannot_hide_a_cut():
    assert read("openai", completion(choice={"native_finish_reason": "MAX_TOKENS"})).finish == "truncated"
    assert read("openai", completion(choice={"native_finish_reason": "its_own_word"})).finish == "complete"


def test_thinking_among_the_parts_is_not_text():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "4"},
    ]
    assert read("openai", completion(content=parts)).text == "4"


@pytest.mark.parametrize("body", ["", "<html>Sign in</html>", b"\xff\x00", [], {}, {"choices": []}, None])
def test_a_200_with_no_reply_is_malformed(provider, body):
    with pytest.raises(Failure) as caught:
        read(provider, http(200, body))
    assert caught.value.kind == "malformed_output"


def test_an_error_inside_a_200_is_classified(provider):
    with pytest.raises(Failure) as caught:
        read(provider, http(200, {"error": {"code": 429, "message": "Rate limit"}}, {"Retry-After": "3"}))
    assert (caught.value.kind, caught.value.retry_after) == ("rate_limit", 3)


def test_an_error_inside_a_choice_is_classified():
    with pytest.raises(Failure) as caught:
        read("openai", completion(choice={"error": {"code": 502, "message": "Upstream went away"}}))
    assert caught.value.kind == "overloaded"


def test_careless_calls_are_made_usable():
    calls = [
        {"function": {"name": "a", "arguments": {"x": 1}}},
        {"id": "same", "function": {"name": "b", "arguments": ""}},
        {"id": "same", "function": {"name": "c", "arguments": '{"x":'}},
        None,
    ]
    reply = read("openai", completion(tool_calls=calls))
    assert [call.arguments for call in reply.tool_calls] == ['{"x": 1}', "{}", '{"x":', "{}"]
    assert len({call.id for call in reply.tool_calls} - {""}) == 4


@pytest.mark.parametrize(
    "usage",
    [
        None,
        "lots",
        {"tokens": 12},
        {"prompt_tokens": "5", "completion_tokens": -1, "input_tokens": True, "output_tokens": 1.5},
        {"prompt_tokens": 0, "completion_tokens": 0, "input_tokens": 0, "output_tokens": 0},
    ],
)
def test_unreported_usage_is_unknown(provider, usage):
    assert read(provider, replying(provider, usage=usage), price=(1, 1)).usage == Usage(1, None, None, None)


@pytest.mark.parametrize("completion_tokens", [30, 10], ids=["inside the completion", "in the total alone"])
def test_reasoning_is_counted_once(completion_tokens):
    usage = {"prompt_tokens": 100, "completion_tokens": completion_tokens, "total_tokens": 130}
    usage["completion_tokens_details"] = {"reasoning_tokens": 20}
    assert read("openai", completion(usage=usage)).usage == Usage(1, 100, 30, None)


CACHED = {
    "openai": {
        "prompt_tokens": 1000,
        "completion_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 600},
    },
    "anthropic": {
        "input_tokens": 100,
        "output_tokens": 100,
        "cache_read_input_tokens": 600,
        "cache_creation_input_tokens": 300,
    },
}


@pytest.mark.parametrize(("price", "cost"), [((2, 10), 0.003), (Price(2, 10, 1), 0.0024), ((0, 0), 0)])
def test_cached_tokens_are_input_at_the_given_price(provider, price, cost):
    usage = read(provider, replying(provider, usage=CACHED[provider]), price=price).usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost) == (1000, 100, pytest.approx(cost))


@pytest.mark.parametrize(
    ("provider", "name", "dollars_per_million"),
    [
        ("openai", "gpt-5-mini", 400 * 0.25 + 600 * 0.025 + 100 * 2),
        ("anthropic", "claude-sonnet-4-5", 100 * 3 + 600 * 0.3 + 300 * 3.75 + 100 * 15),
    ],
)
def test_a_listed_model_is_priced(provider, name, dollars_per_million):
    reply = read(provider, replying(provider, usage=CACHED[provider]), name)
    assert reply.usage.cost == pytest.approx(dollars_per_million / 1e6)
    assert resolve_model(f"{provider}:{name}").has_price


def test_an_unlisted_model_has_no_price(provider):
    assert read(provider, "Hi", "home-made").usage.cost is None
    assert not resolve_model(f"{provider}:home-made").has_price


def test_the_address_picks_the_price_list():
    assert OpenAIModel("deepseek-chat", base_url="https://api.deepseek.com").has_price
    assert not OpenAIModel("deepseek-chat").has_price


def test_a_price_cannot_be_negative():
    with pytest.raises(ValidationError, match="per million"):
        Price(1, -1)
