"""Default settings, the real SDKs and a real socket, with the fault in task two of three."""

import asyncio
import contextlib
import logging
import random
import re
import traceback
from collections import Counter
from pathlib import Path

import pytest
from support.pipelines import fails, names, raising
from support.sizes import sizes

from dalsegno import (
    Agent,
    AgentExecutionError,
    Ensemble,
    Failure,
    MaxIterationsExceededError,
    Runs,
    Task,
    TaskExecutionError,
    ToolExecutionError,
    tool,
)
from dalsegno.testing import ScriptedServer, call, http, truncated

pytestmark = pytest.mark.parametrize("provider", ["openai", "anthropic"])

BUSY = http(503, {"error": {"message": "Busy"}})
RECOVERABLE = {
    "429": [Failure("rate_limit", "Slow down.", retry_after=7)],
    "four 503s": [BUSY] * 4,
    "HTML 502": [http(502, "<html><title>502 Bad Gateway</title></html>", {"content-type": "text/html"})],
    "reset": [Failure("connection_lost", "")],
    "error in a 200": [http(200, {"error": {"message": "Provider returned error", "code": 502}})],
    "empty content": [""],
    "no choices": [http(200, {"choices": []})],
    "invalid arguments": [call("lookup", word=[]), call("lookup", word="a")],
    "unknown tool": [call("teleport"), call("lookup", word="a")],
}


@tool(idempotent=True)
def lookup(word: str) -> str:
    return word.upper()


def three_tasks(model, *tools):
    worker = Agent("Analyst", model=model, tools=[lookup, *tools])
    return Ensemble([Task(f"Say {name}-{{n}}", name=name, agent=worker) for name in ("one", "two", "three")])


@contextlib.contextmanager
def faulty(provider, *steps, tools=(), **options):
    with ScriptedServer("ONE", *steps) as server:
        yield (
            server,
            lambda **given: three_tasks(getattr(server, provider)(**options), *tools).run({"n": 1}, **given),
        )
    assert server.rejections == []


@pytest.mark.parametrize("fault", RECOVERABLE)
def test_a_fault_that_can_be_cured_is(provider, fault, clock):
    with faulty(provider, *RECOVERABLE[fault], "TWO", "THREE") as (server, run):
        output = run()
    assert [each.raw for each in output.completed_outputs] == ["ONE", "TWO", "THREE"]
    assert (output.degraded, len(output.failures)) == (False, 4 if fault == "four 503s" else 1)
    assert output.usage.model_calls == len(server.requests)
    assert fault != "429" or clock.sleeps == [7]


def test_an_idempotent_tool_that_drops_its_connection_is_called_again(provider):
    flaky, calls = raising(ConnectionResetError(), idempotent=True)
    with faulty(provider, call("flaky"), "TWO", "THREE", tools=[flaky]) as (_, run):
        assert (run().degraded, len(calls)) == (False, 2)


@pytest.mark.parametrize("kind", ["quota", "auth", "context_overflow", "truncated", "content_filter"])
def test_a_hopeless_fault_costs_one_request(provider, kind):
    with faulty(provider, truncated("Half a") if kind == "truncated" else Failure(kind, "No.")) as (
        server,
        run,
    ):
        error = fails(AgentExecutionError, run)
    assert (error.failure.kind, error.task_name, len(server.requests)) == (kind, "two", 2)
    assert [each.raw for each in error.completed_outputs] == ["ONE"]
    assert error.failure.partial_text == ("Half a" if kind == "truncated" else None)


@pytest.mark.parametrize(
    "fault",
    [
        http(400, {"error": {"message": "Provider returned error", "metadata": {"raw": "ERROR"}}}),
        http(422, {"error": {"message": "No."}}, {"x-should-retry": "true"}),
        http(409, {"error": {"message": "The lock is held."}}),
    ],
)
def test_a_passing_fault_under_a_4xx_is_retried(provider, fault):
    with faulty(provider, fault, "TWO", "THREE") as (_, run):
        output = run()
    assert (output.raw, output.degraded, len(output.failures)) == ("THREE", False, 1)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (http(503, {"error": {"message": "Busy"}}, {"x-should-retry": "false"}), "unavailable"),
        (http(200, {"base_resp": {"status_code": 1008, "status_msg": ""}}), "quota"),
        (http(429, {"error": {"message": "TPM: Limit 500, Requested 900"}}), "context_overflow"),
    ],
)
def test_a_hopeless_fault_under_a_hopeful_status_costs_one_request(provider, fault, kind):
    with faulty(provider, fault) as (server, run):
        error = fails(AgentExecutionError, run)
    assert (error.failure.kind, error.failure.status_code, len(server.requests)) == (kind, fault.status, 2)


def test_a_permanent_500_stops_after_six_requests(provider):
    with faulty(provider, *[http(500, "Oops")] * 9) as (server, run):
        assert "[6 attempts]" in str(fails(AgentExecutionError, run))
    assert len(server.requests) == 1 + 6


def test_a_repeated_call_earns_a_warning_and_stops_within_six_turns(provider):
    with faulty(provider, *[call("lookup", word="x")] * 9) as (server, run):
        error = fails(MaxIterationsExceededError, run)
    assert (error.actual_iterations, names(error.completed_outputs)) == (5, ["one"])
    assert ["three times" in str(request.body) for request in server.requests[1:]] == [False] * 3 + [True] * 2


def test_a_hung_model_is_tried_twice(provider):
    with ScriptedServer(*[Failure("timeout", "")] * 3) as server:
        error = fails(AgentExecutionError, three_tasks(getattr(server, provider)(timeout=0.5)).run, {"n": 1})
    assert [failure.kind for failure in error.output.failures] == ["timeout", "timeout"]


def test_no_secret_is_in_a_message_traceback_log_request_or_byte_of_the_store(provider, caplog):
    key, password, token = "my-own-key-4711", "hunter2hunter2", "plain-looking-words"
    caplog.set_level(logging.DEBUG, "dalsegno")

    def leaky(ctx, bug: bool) -> str:
        text = f"postgresql://app:{password}@db/app refused {ctx.deps['token']}"
        try:
            raise OSError(text)
        except OSError as cause:
            raise (KeyError(text) if bug else Failure("auth", text)) from cause

    echo = http(401, {"error": {"message": f"Incorrect API key provided: {key}"}})
    told = []
    for steps, expected in [
        ([call("leaky", bug=False), echo], AgentExecutionError),
        ([call("leaky", bug=True)], ToolExecutionError),
    ]:
        with faulty(provider, *steps, tools=[tool(leaky, idempotent=True)], api_key=key) as (server, run):
            error = fails(expected, run, deps={"token": token})
        told += [
            *traceback.format_exception(error),
            error.output.to_dict(),
            *(r.body for r in server.requests),
        ]
    stored = b"".join(path.read_bytes() for path in Path(Runs().store.location).parent.iterdir())
    everything = f"{told} {caplog.text} {stored}"
    assert "refused" in str(stored)
    assert [secret for secret in (key, password, token) if secret in everything] == []


@pytest.mark.parametrize("count", sizes(30, 200))
def test_of_concurrent_runs_with_30_percent_faults_99_percent_end_right(provider, count):
    faults = [steps[0] for steps in RECOVERABLE.values()]
    asked = Counter()

    def respond(request):
        word = re.match(r"Say (\S+)", request.messages[0].text)[1]
        asked[word] += 1
        dice = random.Random(f"{word}/{asked[word]}")
        if dice.random() < 0.3:
            return dice.choice(faults)
        last = request.messages[-1]
        return last.text if last.text == word.upper() else call("lookup", word=word)

    async def ending(ensemble, n):
        try:
            output = await ensemble.arun({"n": n})
        except TaskExecutionError:
            return "error"
        is_right = [each.raw for each in output.completed_outputs] == [f"ONE-{n}", f"TWO-{n}", f"THREE-{n}"]
        return "right" if is_right else "wrong"

    async def load(ensemble):
        return Counter(await asyncio.gather(*(ending(ensemble, n) for n in range(count))))

    with ScriptedServer(respond=respond) as server:
        endings = asyncio.run(load(three_tasks(getattr(server, provider)())))
    print(endings, len(server.requests), "requests")
    assert endings["right"] >= 0.99 * count
    assert endings["wrong"] == 0
    assert len(server.requests) > 8 * count  # 6 for each run without the faults
