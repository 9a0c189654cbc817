import asyncio
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pydantic import BaseModel, SecretStr

from dalsegno.failures import Failure, hiding, redact, register_secret, secrets

SECRET = "plum-Orchard-42"
TAIL = "Ab1" * 12


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(secrets, "_registered", set())


@pytest.mark.parametrize(
    "template",
    [
        "Authorization: Bearer {}",
        "authorization: {}",
        "sent Bearer {}.",
        "{{'Authorization': '{}', 'accept': 'json'}}",
        "[(b'x-api-key', b'{}')]",
        "x-goog-api-key: {}\nhost: example",
        "Cookie: {}",
        "postgresql://{}@db:5432/app",
        "https://example.test/v1?key={}&q=tides",
        "/v1?q=tides&access_token={}",
        "https://example.test/?X-Amz-Signature={}",
        "login(user='ann', password={})",
        "DB_PASSWORD = {}",
        "password: {} was rejected",
        "Server=db;Pwd={};Database=app",
        '{{"client_secret": "{}", "id": 7}}',
        '{{\\"apiKey\\": \\"{}\\"}}',
        "invalid token: {}",
        "https://hooks.slack.com/services/{}",
    ],
)
def test_a_secret_is_known_by_its_place(template):
    secret = {"Cookie: {}": "sid=abc; b=2", "https://hooks.slack.com/services/{}": "T0/B0/x9"}.get(template)
    hidden = template.format("[redacted]")
    assert redact(template.format(secret or SECRET)) == hidden
    assert redact(hidden) == hidden


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("redis://:p@ss@cache/0", "redis://[redacted]@cache/0"),
        ("mysql://ann:a/b#c@db/app", "mysql://[redacted]@db/app"),
        ("sent Basic YW5uOmh1bnRlcjI= twice", "sent Basic [redacted] twice"),
        ('password="two \\" words" next', 'password="[redacted]" next'),
        ("password='never closed", "password='[redacted]"),
        ("password=a,b;c next", "password=[redacted] next"),
        ("bad token: password: swordfish", "bad token: password: [redacted]"),
        ("a -----BEGIN RSA PRIVATE KEY-----\nMII\n-----END RSA PRIVATE KEY----- b", "a [redacted] b"),
        ("a -----BEGIN PRIVATE KEY-----\nMII", "a [redacted]"),
    ],
)
def test_awkward_secrets_go_whole(text, hidden):
    assert redact(text) == hidden


@pytest.mark.parametrize(
    "prefix",
    ["sk-", "sk-ant-api03-", "gsk_", "xai-", "hf_", "AIza", "ghp_", "xoxb-", "sk_live_", "eyJhbGciOiJ9.e30."],
)
def test_a_key_is_known_by_its_shape(prefix):
    assert redact(f"Bad key {prefix}{TAIL}.") == "Bad key [redacted]."
    assert TAIL not in redact(repr(f"line\n{prefix}{TAIL}"))


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens: 4096",
        "max_tokens=4096, input_tokens=123456",
        "invalid token count",
        "Unexpected token: '<' at 3",
        "invalid token: expired",
        "KeyError: 'password'",
        "password: must be 8 characters",
        "api_key=None",
        "if token == other:",
        "Missing bearer token, or basic authentication",
        'WWW-Authenticate: Bearer realm="api"',
        "task-force-alpha-seventeen and disk-usage-is-too-high",
        "http://host:8080/users/ann@example.test?q=1",
        "sort key: name, key=len",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact(text) == text


def test_a_registered_key_is_hidden_in_every_spelling_and_field():
    register_secret("test-key")
    register_secret('a/b+c"d=')
    assert redact('test-key a%2Fb%2Bc%22d%3D a/b+c\\"d=') == "[redacted] [redacted] [redacted]"
    failure = Failure("auth", "test-key", partial_text="test-key", traceback="test-key")
    assert "test-key" not in repr((failure.to_dict(), failure.args))


def test_a_key_that_contains_another_goes_whole():
    register_secret("test-key")
    register_secret("test-key-long")
    assert redact("test-key-long") == "[redacted]"


@pytest.mark.parametrize("placeholder", ["x", "none", "EMPTY", "ollama", "not-needed", "xxxxxxxx", "", None])
def test_a_placeholder_shreds_nothing(placeholder):
    register_secret(placeholder)
    assert redact(f"next: {placeholder}") == f"next: {placeholder}"


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        ("ACME_API_KEY", SECRET, True),
        ("ACME_TOKEN", SECRET, True),
        ("PGPASSWORD", SECRET, True),
        ("DATABASE_URL", f"postgresql://ann:{SECRET}@db/app", True),
        ("PWD", SECRET, False),
        ("MAX_TOKENS", SECRET, False),
        ("SSH_AUTH_SOCK", SECRET, False),
    ],
)
def test_the_environment_is_known_by_its_names(monkeypatch, name, value, hidden):
    monkeypatch.setenv(name, value)
    assert (redact(SECRET) == "[redacted]") is hidden


@dataclass(slots=True)
class Slotted:
    api_key: str


class Login(NamedTuple):
    user: str
    password: str


class Settings(BaseModel):
    crm: SecretStr


class Constants:
    TOKEN = SECRET


@pytest.mark.parametrize(
    "deps",
    [
        {"crmToken": SECRET},
        {"api_keys": [SECRET]},
        {"token": SECRET.encode()},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"dsn": f"postgresql://ann:{SECRET}@db/app"},
        Slotted(SECRET),
        Login("annabelle", SECRET),
        Settings(crm=SECRET),
        Constants(),
        SimpleNamespace(city="annabelle", cache_key="annabelle", clients=[SimpleNamespace(_token=SECRET)]),
    ],
    ids=range(10),
)
def test_secrets_in_deps_are_hidden_within_the_scope(deps):
    with hiding(deps), hiding(None):
        assert redact(f"annabelle {SECRET}") == "annabelle [redacted]"
    assert redact(SECRET) == SECRET


def test_searching_deps_runs_no_property_and_survives_cycles_and_bulk():
    touched = []

    class Lazy:
        secret = property(lambda self: touched.append("property"))

        def __getattr__(self, name):
            touched.append(name)

    deps = Lazy()
    deps.rows, deps.itself, deps.token = [[str(n)] for n in range(50_000)], deps, SECRET
    with hiding(deps):
        assert (redact(SECRET), touched) == ("[redacted]", [])


def test_each_run_has_its_own_scope_and_takes_it_into_threads():
    async def run(token):
        with hiding({"token": token}):
            return await asyncio.to_thread(redact, "first-one second-one")

    async def both():
        return await asyncio.gather(run("first-one"), run("second-one"))

    assert asyncio.run(both()) == ["[redacted] second-one", "first-one [redacted]"]


@pytest.mark.parametrize(
    "unit", ["a", "://a:", "eyJ-", "token:", "password='\\", "bearer .", "-----BEGIN ", "?a", "cookie: a"]
)
def test_a_flood_of_near_misses_is_got_through(unit):
    """At this size a quadratic pattern would outlast the suite's limit."""
    assert redact(f"sk-{TAIL} " + unit * (500_000 // len(unit))).startswith("[redacted] ")
