import copy
import pickle
import subprocess
import sys
from datetime import timedelta

import pytest
from support.model_calls import ask

from dalsegno.errors import ValidationError
from dalsegno.failures import redact
from dalsegno.models import AnthropicModel, OpenAIModel, Price, resolve_model
from dalsegno.testing import ScriptedModel, ScriptedServer

ADAPTERS = {"openai": OpenAIModel, "anthropic": AnthropicModel}


def point_at(server, provider, monkeypatch, key="key-from-the-environment"):
    url = f"{server.url}/v1" if provider == "openai" else server.url
    monkeypatch.setenv(f"{provider.upper()}_BASE_URL", url)
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", key)
    return url


def test_making_a_model_imports_no_sdk():
    program = (
        "import sys, dalsegno.testing; from dalsegno.models import resolve_model\n"
        "[(m.name, m.endpoint, repr(m)) for m in map(resolve_model, ['openai:a', 'anthropic:b'])]\n"
        "print(sorted({'openai', 'anthropic', 'httpx2', 'genai_prices'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_name_keeps_its_own_colons(provider):
    model = resolve_model(f"{provider}:llama3:8b")
    assert isinstance(model, ADAPTERS[provider])
    assert (model.name, model.model_id) == (f"{provider}:llama3:8b", "llama3:8b")


def test_a_model_resolves_to_itself():
    model = ScriptedModel()
    assert resolve_model(model) is model


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("gpt-5-mini", '"openai:gpt-5-mini"'),
        ("claude-sonnet-4-5", '"anthropic:claude-sonnet-4-5"'),
        ("groq:llama", "base_url="),
        ("openai:", '"openai:NAME"'),
        (None, "dalsegno.models.Model"),
    ],
)
def test_a_bad_name_is_told_the_fix(name, fix):
    with pytest.raises(ValidationError, match=fix):
        resolve_model(name)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("timeout", value) for value in (0, -1, float("nan"), float("inf"), None, "5", True)),
        *(("requests_per_minute", value) for value in (0, -1, "60")),
        *(("price", value) for value in (1, (1,), (1, -2), "12", (1, None))),
        *(("base_url", value) for value in ("", "localhost:8080", "http://", "http://host:port", 5)),
        ("api_key", b"bytes"),
    ],
)
def test_a_bad_option_is_refused_at_construction(provider, option, value):
    with pytest.raises(ValidationError, match=option):
        ADAPTERS[provider]("m", **{option: value})


def test_every_bad_option_is_listed():
    with pytest.raises(ValidationError) as caught:
        OpenAIModel(" ", timeout=0, requests_per_minute=0)
    assert len(caught.value.problems) == 3


def test_options_are_normalised():
    model = OpenAIModel("m", timeout=timedelta(minutes=1), price=(1, 2), requests_per_minute=30)
    assert (model.timeout, model.price, model.requests_per_minute) == (60, Price(1, 2), 30)


def test_a_missing_key_names_its_variable(provider):
    with pytest.raises(ValidationError, match=f"{provider.upper()}_API_KEY"):
        resolve_model(f"{provider}:m").prepare()


def test_a_public_address_needs_its_own_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-from-the-environment")
    with pytest.raises(ValidationError, match="Pass api_key="):
        OpenAIModel("m", base_url="https://models.example/v1").prepare()


@pytest.mark.parametrize("key", ["first-half\nsecond-half", "“first-half”"])
def test_a_garbled_key_is_refused_unseen(key):
    with pytest.raises(ValidationError, match="Copy it again") as caught:
        OpenAIModel("m", api_key=key).prepare()
    assert "half" not in str(caught.value)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "anthropic", None)
    with pytest.raises(ValidationError, match=r"pip install .*\[anthropic\]"):
        AnthropicModel("m", api_key="some-api-key").prepare()


def test_each_preparation_reads_the_environment(provider, monkeypatch):
    model = resolve_model(f"{provider}:m")
    for key in ("the-first-key", "the-second-key"):
        with ScriptedServer("Hi") as server:
            point_at(server, provider, monkeypatch, f"{key}\n")
            model.prepare()
            ask(model)
        assert server.requests[0].headers["authorization"] == f"Bearer {key}"
        assert key not in redact(f"refused {key}")


def test_another_address_gets_nothing_from_the_environment(provider, monkeypatch):
    for name in ("API_KEY", "AUTH_TOKEN", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"{provider.upper()}_{name}", "private")
    headers = "X-Gateway: private\nauthorization: private\nanthropic-workspace-id: private"
    monkeypatch.setenv(f"{provider.upper()}_CUSTOM_HEADERS", headers)
    with ScriptedServer("Hi", "Hi") as server:
        ask(getattr(server, provider)(api_key=None))
        ask(getattr(server, provider)(api_key="its-own-key"))
    assert [r.headers.get("authorization") for r in server.requests] == [None, "Bearer its-own-key"]
    assert "private" not in str([r.headers for r in server.requests])


def test_the_address_in_the_environment_gets_its_key(provider, monkeypatch):
    with ScriptedServer("Hi") as server:
        ask(ADAPTERS[provider]("m", base_url=point_at(server, provider, monkeypatch) + "/"))
    assert server.requests[0].headers["authorization"] == "Bearer key-from-the-environment"


def test_a_query_in_the_address_is_kept(provider):
    with ScriptedServer("Fine.") as server:
        ask(getattr(server, provider)(base_url=f"{server.url}/deployments/d/?api-version=1&a=&a=b%20c"))
    path = {"openai": "chat/completions", "anthropic": "v1/messages"}[provider]
    assert server.requests[0].path == f"/deployments/d/{path}?api-version=1&a=&a=b%20c"


def test_an_endpoint_is_an_address_a_model_and_a_key():
    def endpoint(name="a", port=1, key="first-key"):
        return OpenAIModel(name, base_url=f"http://127.0.0.1:{port}/v1", api_key=key).endpoint

    assert len({endpoint(), endpoint(), endpoint(name="b"), endpoint(port=2), endpoint(key="other")}) == 4
    assert "first-key" not in repr(endpoint())


def test_repr_shows_no_credential():
    model = OpenAIModel("m", base_url="http://me:hunter2@127.0.0.1:1/v1?key=hunter3", api_key="hunter4")
    assert repr(model) == "<OpenAIModel m at 127.0.0.1:1>"


def test_a_used_model_can_be_copied(provider):
    with ScriptedServer(respond=lambda request: "Hi") as server:
        model = getattr(server, provider)()
        ask(model)
        assert ask(copy.deepcopy(model)).text == ask(pickle.loads(pickle.dumps(model))).text == "Hi"


@pytest.mark.parametrize(
    ("url", "server"),
    [
        (None, ("openai", "api.openai.com", 443)),
        ("https://mine.openai.azure.com/openai/v1", ("azure.ai.openai", "mine.openai.azure.com", 443)),
        ("https://api.minimax.ai/v1", (None, "api.minimax.ai", 443)),
        ("http://me:secret@localhost:11434/v1", (None, "localhost", 11434)),
    ],
)
def test_a_model_names_its_server(url, server):
    assert OpenAIModel("m", base_url=url).served_by == server
