import json
from dataclasses import replace

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from support.model_calls import SEARCH, ask, completion, failure_of, request, turn

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure
from dalsegno.models import OpenAIModel
from dalsegno.models.settings import chat_only
from dalsegno.testing import ScriptedServer, http

REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "search", "arguments": "{}"}


def said(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


def response(*output, status="completed", **fields):
    return http(200, {"status": status, "output": output, **fields})


def sent(name="gpt-5", **fields):
    with ScriptedServer("Fine.") as server:
        ask(server.openai(name, api="responses"), **fields)
    return server.requests[0].body


@pytest.mark.parametrize(
    ("name", "url", "api"),
    [
        ("gpt-5", None, "responses"),
        ("gpt-5", "https://eu.api.openai.com/v1", "responses"),
        ("gpt-5", "https://mine.openai.azure.com/openai/v1", "chat"),
        ("gpt-5", "http://localhost:4000/v1", "chat"),
        ("gpt-4o-search-preview", None, "chat"),
        ("ft:gpt-4.1:audio-shop::1", None, "responses"),
    ],
)
def test_the_address_decides_the_default(name, url, api, monkeypatch):
    assert OpenAIModel(name, base_url=url).api == api
    monkeypatch.setenv("OPENAI_BASE_URL", url or "")
    assert OpenAIModel(name).api == api


def test_an_unknown_api_is_refused():
    with pytest.raises(ValidationError, match='"responses" or "chat"'):
        OpenAIModel("m", api="completions")


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        *((each, "/chat/completions") for each in ({"seed": 0}, {"stop": "X"}, {"n": 2}, {"max_tokens": 5})),
        ({"extra_body": {"presence_penalty": 1}}, "/chat/completions"),
        ({"n": 1, "seed": None, "presence_penalty": 0, "max_tokens": 50}, "/responses"),
    ],
)
def test_a_setting_that_only_chat_has_keeps_the_default_on_chat(settings, path):
    # No loopback server can have OpenAI's address, so this test looks inside.
    assert OpenAIModel("gpt-5")._format(request(settings=settings)).path == path


@pytest.mark.parametrize("model", [OpenAIModel("gpt-5-pro"), OpenAIModel("gpt-6-astra")])
def test_a_setting_that_the_models_only_api_lacks_is_refused(model):
    with pytest.raises(Failure, match="has no seed"):
        model._format(request(settings={"seed": 1}, tools=(SEARCH,)))


def test_a_setting_that_the_chosen_api_lacks_is_refused_unsent():
    with ScriptedServer() as server:
        failure = failure_of(server.openai(api="responses"), settings={"stop": ["X"]})
    assert (failure.kind, 'api="chat"' in failure.message, server.requests) == ("bad_request", True, [])


def test_every_setting_of_chat_is_translated_or_known_to_be_missing():
    settings = dict.fromkeys(CompletionCreateParamsBase.__annotations__, "x")
    for name in chat_only(settings, with_extra_body=True):
        del settings[name]
    with ScriptedServer(response(said("Hi"))) as server:
        failure_of(server.openai(api="responses"), settings=settings)
    assert server.requests[0].body.keys() <= ResponseCreateParamsBase.__annotations__.keys()


def test_settings_are_translated():
    schema = {"name": "mine", "schema": {"type": "object"}, "strict": False}
    settings = {
        "max_tokens": 99,
        "reasoning_effort": "low",
        "verbosity": "low",
        "n": 1,
        "response_format": {"type": "json_schema", "json_schema": schema},
        "tool_choice": {"type": "function", "function": {"name": "search"}},
    }
    body = sent(settings=settings, tools=(SEARCH,))
    assert body.pop("tools")[0]["strict"] is False
    assert body == {
        "model": "gpt-5",
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "instructions": "Be brief.",
        "input": [{"role": "user", "content": "Hello"}],
        "max_output_tokens": 99,
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low", "format": {"type": "json_schema", **schema}},
        "tool_choice": {"type": "function", "name": "search"},
    }


def test_json_mode_sees_the_system_prompt():
    body = sent(system="Write JSON.", settings={"response_format": {"type": "json_object"}})
    assert body["input"][0] == {"role": "system", "content": "Write JSON."}


def test_reasoning_is_off_only_where_a_temperature_needs_that():
    assert "reasoning" not in sent("gpt-6-luna", tools=(SEARCH,))
    assert sent("gpt-6-luna", tools=(SEARCH,), settings={"temperature": 0})["reasoning"] == {"effort": "none"}


def returned(first, *, maker="responses", name="scripted", api="responses"):
    """The request that follows a reply which has been through a store."""
    with ScriptedServer(first, "Fine.") as server:
        reply = ask(server.openai(api=maker), tools=(SEARCH,))
        history = turn(replace(reply, provider_data=json.loads(json.dumps(reply.provider_data))))
        failure_of(server.openai(name, api=api), "Hello", *history, tools=(SEARCH,))
    return server.requests[1].body


def test_a_replys_items_go_back_as_they_came():
    items = [REASONING, said("Looking.", id="msg_1", phase="commentary"), CALL]
    assert returned(response(*items))["input"][1:-1] == items


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (response(REASONING, CALL), {"name": "another"}),
        (response(REASONING, CALL), {"api": "chat"}),
        (response(REASONING | {"encrypted_content": None}, CALL), {}),
        (
            completion(reasoning_content="sealed", tool_calls=[{"id": "call_1", "function": CALL}]),
            {"maker": "chat"},
        ),
    ],
)
def test_reasoning_goes_only_where_it_can_be_read(first, options):
    body = str(returned(first, **options))
    assert [word for word in ("call_1", "sealed", "rs_1", "fc_1") if word in body] == ["call_1"]


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (response(said("Ha"), status="incomplete", incomplete_details={"reason": "steered"}), "truncated"),
        (response(status="incomplete", incomplete_details={"reason": "content_filter"}), "content_filter"),
        (response(said("Ha", status="incomplete")), "truncated"),
        (response(said("Ha"), status="in_progress"), "truncated"),
        (response(said("Ha"), status="failed"), "overloaded"),
        (response(status="failed", error={"code": "rate_limit_exceeded"}), "rate_limit"),
        (response({"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}), "content_filter"),
        (response(said("I will look.", phase="commentary")), "malformed_output"),
        (response(REASONING), "malformed_output"),
        (http(200, {"output": 7}), "malformed_output"),
    ],
)
def test_only_a_completed_response_is_an_answer(step, kind):
    with ScriptedServer(step) as server:
        assert failure_of(server.openai(api="responses")).kind == kind
