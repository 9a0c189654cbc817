import asyncio
import http.client
import re
import shlex
import socket
import subprocess
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import httpx
import pytest
import requests
from pydantic import BaseModel, SecretStr, ValidationError

from dalsegno.failures import (
    Failure,
    classify,
    hiding,
    hiding_fields,
    redact,
    redact_data,
    redact_output,
    register_secret,
    secrets,
)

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
    "unit",
    [
        *("a", "://a:", "eyJ-", "token:", "password='\\", "bearer .", "-----BEGIN ", "?a", "cookie: a"),
        *(
            "--key ",
            " --key=",
            " -u '",
            "--key='a",
            "mysql ",
            "header value ' ",
            "...",
            "a\n  a, input_value=",
        ),
    ],
)
def test_a_flood_of_near_misses_is_got_through(unit):
    """At this size a quadratic pattern would outlast the suite's limit."""
    register_secret("a" * 40 + "1")
    flood = f"sk-{TAIL} " + unit * (200_000 // len(unit))
    assert redact(flood).startswith("[redacted] ")
    assert redact_output(flood).startswith("[redacted] ")


COMMANDS = [
    "deploy --password {} --verbose",
    "deploy --token={}",
    "deploy --db-password {}",
    "deploy --client-secret {} --region eu",
    "deploy -password {}",
    "deploy --api-key {}",
    "deploy --pass={}",
    "keytool -storepass {} -list",
    "openssl rsa -passin pass:{}",
    "curl -u ann:{} https://example.test",
    "curl -uann:{} https://example.test",
    "curl -sSu ann:{} https://example.test",
    "curl --user=ann@example.test:{}",
    "curl --proxy-user ann:{}",
    "http -a ann:{} example.test",
    "smbclient -U ann%{}",
    "/usr/bin/mysqldump -u root -p{} app",
    "sshpass -p {} ssh -p 22 host",
    "docker login -u ann -p {} registry.test",
    "redis-cli -h cache -a {} ping",
    "zip -P {} out.zip a.txt",
    "env DB_PASS={} migrate",
    "aws configure set aws_secret_access_key {}",
]


@pytest.mark.parametrize(
    "secret", [SECRET, "swordfish", "plum Orchard;42", "plum'Orchard", 'plum"Orchard\\42']
)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_failed_command_keeps_all_but_its_secret(command, secret):
    argv = [word.format(secret) for word in command.split()]
    for given in (argv, tuple(argv), shlex.join(argv), ["sh", "-c", shlex.join(argv)]):
        for error in (subprocess.CalledProcessError(1, given), subprocess.TimeoutExpired(given, 5)):
            message = classify(error).message
            assert not re.search("plum|Orchard|swordfish", message), message
            assert argv[0] in message
            assert message.endswith(("exit status 1.", "after 5 seconds"))
            assert redact(message) == message
    shown = redact_data(argv)
    assert [a == b for a, b in zip(argv, shown, strict=True)] == ["{}" not in w for w in command.split()]


@pytest.mark.parametrize(
    "text",
    [
        "mkdir -p build && ssh -p 2222 host",
        "docker run -u 1000:1000 -p 8080:80 app",
        "docker login --password-stdin -u ann",
        "mysql -u root -p app",
        "['mysql', '-u', 'root', '-p', 'app']",
        "pg_dump --no-password app",
        "llm --max-tokens 500 --token-file /run/token --page-token abc123",
        "aws s3api get-object --key reports/q1.csv",
        "date -u +%H:%M",
        "pip install -U pip",
        "You can set password ages",
        "git push -u origin main",
        "git push -u git@example.test:ann/app.git",
        "rsync -a host:/srv/app .",
        "usage: deploy [--password PASSWORD] [--token <token>]",
        "error: --password is required",
        "argument --token: expected one argument",
        "psql --password --host db",
        'subprocess.run(["deploy", "--password", password])',
        "MAX_TOKENS=4096 SORT_KEY=name PWD_HINT=none",
    ],
)
def test_an_ordinary_command_is_left_alone(text):
    assert redact(text) == text


def send_with_httpx(port, value):
    httpx.get(f"http://127.0.0.1:{port}", headers={"X-Custom": value}, trust_env=False)


def send_with_requests(port, value):
    requests.Request("GET", f"http://127.0.0.1:{port}", headers={"X-Custom": value}).prepare()


def send_with_http_client(port, value):
    http.client.HTTPConnection("127.0.0.1", port).request("GET", "/", headers={"X-Custom": value})


@pytest.mark.parametrize("value", [f"{SECRET}\n", f"Token {SECRET}\r\n", f"it's {SECRET}\n"])
@pytest.mark.parametrize("send", [send_with_httpx, send_with_requests, send_with_http_client])
def test_a_refused_header_shows_its_newline_and_not_its_value(send, value):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(Exception, match="header") as caught:
        send(server.getsockname()[1], value)
    failure = classify(caught.value)
    assert "Orchard" not in repr(failure.to_dict()) + redact(repr(caught.value))
    assert re.search(r"\[redacted\](\\r)?\\n", failure.message)


LONG_KEY = "q7Zr2LmX9vKd4TbW8nHs3YcF6gJp1AeU5oRi0MwQ7zLx2VkD9tBn4HyS8cGf3JaP"


def fragments_in(text, size=4):
    return {LONG_KEY[n : n + size] for n in range(len(LONG_KEY) - size + 1) if LONG_KEY[n : n + size] in text}


class Client(BaseModel):
    port: int
    api_key: int = 0


@pytest.mark.parametrize("padding", range(0, 24, 3))
def test_a_known_key_that_pydantic_shortened_is_hidden(padding):
    register_secret(LONG_KEY)
    for given in ({"port": LONG_KEY}, {"a" * padding: LONG_KEY, "z" * padding + "z": 1}):
        with pytest.raises(ValidationError) as caught:
            Client(**given)
        assert LONG_KEY not in str(caught.value)
        assert not fragments_in(classify(caught.value).message)


def test_pydantic_shows_no_value_of_a_secret_field_and_no_end_of_an_unknown_key():
    with pytest.raises(ValidationError) as caught:
        Client(port=f"sk-{LONG_KEY}", api_key=SECRET)
    message = classify(caught.value).message
    assert (fragments_in(message), SECRET in message) == (set(), False)
    assert "input_type=str" in message


@pytest.mark.parametrize(
    "cut",
    [LONG_KEY[:12], LONG_KEY[-13:], LONG_KEY[9:40], f"{LONG_KEY[:6]}…", f"{LONG_KEY[:5]}****{LONG_KEY[-4:]}"],
)
@pytest.mark.parametrize("offset", range(7))
def test_a_known_key_that_was_cut_is_hidden(cut, offset):
    register_secret(LONG_KEY)
    assert not fragments_in(redact(f"{' ' * offset}bad: {cut} (401)"))


def test_words_and_addresses_that_a_secret_shares_stay():
    register_secret("authentication-test-42")
    register_secret(f"https://hooks.example.test/services/{LONG_KEY}")
    text = "authentication failed at https://hooks.example.test/services/ while trying auth..."
    assert redact(text) == text


def test_data_keeps_its_structure_and_loses_its_secrets():
    given = {
        "login": {"user": "ann", "password": "swordfish", "pwd": 123456, "remember": True},
        "credentials": {"id": "a", "code": "b"},
        "headers": [("X-Api-Key", SECRET), ["Accept", "json"]],
        "env": [{"name": "DB_PASSWORD", "value": "swordfish"}, {"name": "TZ", "value": "UTC"}],
        "notes": [f"use sk-{TAIL}", 7, None],
        "key": LONG_KEY,
        "owners": {f"sk-{TAIL}": "ann", f"sk-{TAIL}2": "bob"},
    }
    before = deepcopy(given)
    assert redact_data(given) == {
        "login": {"user": "ann", "password": "[redacted]", "pwd": "[redacted]", "remember": True},
        "credentials": "[redacted]",
        "headers": [("X-Api-Key", "[redacted]"), ["Accept", "json"]],
        "env": [{"name": "DB_PASSWORD", "value": "[redacted]"}, {"name": "TZ", "value": "UTC"}],
        "notes": ["use [redacted]", 7, None],
        "key": "[redacted]",
        "owners": {"[redacted]": "ann", "[redacted] 2": "bob"},
    }
    assert given == before


def test_a_string_of_json_is_redacted_as_data():
    assert redact_data('{"auth": ["ann", "plum"], "n": 1}') == '{"auth": "[redacted]", "n": 1}'
    assert redact_data('{"n":1}') == '{"n":1}'
    assert TAIL not in redact_data("[" * 700 + f'"sk-{TAIL}"' + "]" * 700)


def test_a_secret_field_is_hidden_wherever_it_is_repeated():
    with hiding_fields([{"login": {"user": "annabelle", "password": SECRET}, "key": "colours"}]):
        assert redact(f"annabelle {SECRET} colours") == "annabelle [redacted] colours"
    assert redact(SECRET) == SECRET
    assert redact_data([{"token": SECRET}, f"sent {SECRET}"]) == [{"token": "[redacted]"}, "sent [redacted]"]


@pytest.mark.parametrize(
    "holder",
    [
        {"env": [{"name": "DB_PASSWORD", "value": "plum-Orchard-42"}]},
        {"Tags": [{"Key": "api_token", "Value": "plum-Orchard-42"}]},
        {"headers": [["X-Api-Key", "plum-Orchard-42"]]},
        {"secrets": {"db": {"main": ["plum-Orchard-42"]}, "region": "eu-west-1"}},
        {"body": '{"password": "plum-Orchard-42"}'},
    ],
)
def test_a_secret_field_of_any_form_is_hidden_where_it_is_repeated(holder):
    shown = redact_data([holder, "sent plum-Orchard-42 to eu-west-1 as DB_PASSWORD or X-Api-Key"])
    assert shown[1] == "sent [redacted] to eu-west-1 as DB_PASSWORD or X-Api-Key"


def test_harmless_fields_stay():
    given = {
        "max_tokens": 500,
        "tokens": ["the", "tide"],
        "idempotency_key": LONG_KEY,
        "nextPageToken": LONG_KEY,
        "key": "colour",
        "issue_key": "PROJ-1234",
        "file": {"key": "Reports/2024/q1.csv"},
        "password": None,
        "has_password": "yes",
        "columns": ["password", "email"],
    }
    assert redact_data(given) == given


@pytest.mark.parametrize(
    "result",
    [
        "Read sk-learn-pipeline-tutorial and sk-learn-RandomForestClassifier-2024",
        {"token": "the", "password": "forgotten", "secret": 42},
        "The secret: butter. Run it with --password hunter2, or send Bearer YOUR_TOKEN.",
        "postgresql://user:password@host/db, https://ann@example.test and redis://:${PASS}@cache",
        "http://host:8080,ann@example.test",
        "A key file starts with -----BEGIN PRIVATE KEY----- and the rest of this answer matters.",
        "Our analytics show growth in ASIAPACIFICREGION2024.",
    ],
)
def test_a_result_is_never_changed_on_a_guess(monkeypatch, result):
    monkeypatch.setenv("POSTGRES_PASSWORD", "analytics")
    assert redact_output(result) == result


@pytest.mark.parametrize(
    ("secret", "hidden"),
    [
        (SECRET, "[redacted]"),
        ("swordfish", "[redacted]"),
        (LONG_KEY[:30], "[redacted]"),
        (f"sk-proj-{TAIL}", "[redacted]"),
        ("AKIAIOSFODNN7EXAMPLE", "[redacted]"),
        ("postgresql://ann:p@ss-9@db/app", "postgresql://ann:[redacted]@db/app"),
        (f"-----BEGIN PRIVATE KEY-----\n{TAIL}\n-----END PRIVATE KEY-----", "[redacted]"),
        (f"-----BEGIN PRIVATE KEY-----\n{TAIL}\n{TAIL}", "[redacted]"),
    ],
)
def test_a_result_loses_what_is_certainly_a_secret(monkeypatch, secret, hidden):
    monkeypatch.setenv("ACME_TOKEN", SECRET)
    register_secret("swordfish")
    register_secret(LONG_KEY)
    assert redact_output({"rows": [f"a {secret} b", 1]}) == {"rows": [f"a {hidden} b", 1]}
