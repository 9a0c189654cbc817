"""Each verdict of a drill, against the same fault in the pipeline's own code, by running it.

A crash is a forked process that kills itself.
"""

import asyncio
import multiprocessing
import os
import runpy
import signal
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel
from support.sizes import thorough

from dalsegno import (
    Agent,
    Budget,
    Context,
    Decision,
    Done,
    Ensemble,
    Failure,
    NotDone,
    Review,
    Task,
    TaskExecutionError,
    tool,
    workflow,
)
from dalsegno.testing import FakeClock, ScriptedModel, call, drill, swap, truncated

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"), pytest.mark.timeout(900)]

REFUND = Path(__file__).parents[2] / "examples" / "refund" / "pipeline.py"

LASTING = {"outage", "quota", "auth", "unavailable"}
STATUSES = {
    "rate_limit": 429,
    "overloaded": 503,
    "quota": 402,
    "auth": 401,
    "not_found": 404,
    "bad_request": 400,
}
IN_TOOLS = {
    "connection": httpx.ConnectError("Refused."),
    "outage": httpx.ConnectError("Refused."),
    "connection_lost": httpx.ReadError("Reset."),
    "timeout": httpx.ReadTimeout("Slow."),
    "unavailable": Failure("unavailable", "Closed."),
    "unexpected": KeyError("bug"),
}
IN_MODELS = {
    "outage": Failure("connection", "Refused."),
    "truncated": truncated("Half"),
    "malformed_output": "",
    "unexpected": KeyError("bug"),
}


class FaultInjector:
    """Wraps a pipeline's first-choice models and its tools, and injects the fault of one trial."""

    def __init__(self):
        self.arm(None)

    def arm(self, trial):
        self.trial, self.calls = trial, Counter()

    def fault_at(self, name):
        self.calls[name] += 1
        if not self.trial or name != self.trial.name or self.calls[name] < self.trial.number:
            return None
        fault = (
            self.trial.fault if self.trial.fault in LASTING or self.calls[name] == self.trial.number else None
        )
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return fault

    def model(self, role, respond):
        def faulty(request):
            fault = self.fault_at(role)
            if fault is None:
                return respond(request)
            return IN_MODELS[fault] if fault in IN_MODELS else Failure(fault, "Injected.")

        return ScriptedModel(respond=faulty, name=role)

    def tool(self, original, reads_key=False):
        def faulty(**arguments):
            if reads_key:
                assert arguments["ctx"].idempotency_key
            fault = self.fault_at(original.name)
            if fault in STATUSES:
                request = httpx.Request("POST", "http://127.0.0.1:9")
                httpx.Response(STATUSES[fault], request=request).raise_for_status()
            if fault in IN_TOOLS:
                raise IN_TOOLS[fault]
            result = original(**arguments)
            return object() if fault == "malformed_output" else result

        return faulty


def attempt(start):
    with FakeClock():
        try:
            return start()
        except TaskExecutionError as error:
            return error.output


def really(ensemble, inputs, injector, trial, folder):
    store = folder / f"{trial.name}-{trial.number}.db" if trial.fault == "crash" else ":memory:"
    ensemble = replace(ensemble, store=store)
    injector.arm(trial)
    (folder / "ledger.jsonl").unlink(missing_ok=True)
    if trial.fault == "crash":
        process = multiprocessing.get_context("fork").Process(
            target=attempt, args=[lambda: ensemble.run(inputs, run_id="real")]
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    elif (output := attempt(lambda: ensemble.run(inputs, run_id="real"))).is_complete:
        return "degraded" if output.degraded else "recovered"
    injector.arm(None)
    return "stops_resumably" if attempt(lambda: ensemble.resume("real")).is_complete else "needs_a_person"


def compare(ensemble, inputs, injector, folder, kind=None):
    assert attempt(lambda: ensemble.run(inputs)).is_complete
    kinds = [kind] if kind else ["model", "tool", "handler"]
    trials = [trial for trial in drill(ensemble, every_step=True).trials if trial.kind in kinds]
    drilled = {(t.name, t.number, t.fault): t.verdict for t in trials}
    assert drilled == {
        (t.name, t.number, t.fault): really(ensemble, inputs, injector, t, folder) for t in trials
    }
    return drilled


def test_the_refund_example(tmp_path, monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", "any-token")
    monkeypatch.setenv("BANK_LEDGER", str(tmp_path / "ledger.jsonl"))
    example, injector = runpy.run_path(str(REFUND)), FaultInjector()
    ensemble = swap(
        replace(example["ensemble"], reviewer=lambda _: Decision.approve()),
        models={
            role: injector.model(role, example["stand_in"]) for role in ("Refund clerk", "Support writer")
        },
        tools={name: injector.tool(example[name]) for name in ("find_order", "refund")},
    )

    verdicts = compare(ensemble, {"order": "A-1002"}, injector, tmp_path)

    assert len(verdicts) == 96
    assert "needs_a_person" not in verdicts.values()


class Brief(BaseModel):
    title: str


@tool(idempotent=True, fallback=lambda query: "From the cache.")
def search(query: str) -> str:
    return "Long findings. " * 100


@tool
def reserve(slot: int) -> str:
    return "Reserved."


@tool(idempotent=True)
def illustrate(ctx: Context) -> str:
    return "picture.png"


@tool(review=Review())
def publish(ctx: Context) -> str:
    return ctx.outputs["edit"].parsed.title


def in_turn(*steps):
    return lambda request: steps[sum(message.role == "assistant" for message in request.messages)]


def newsroom(injector, **options):
    """Delegation, fallbacks of all three sorts, clipping, an optional task, a guardrail and a review."""
    editing = in_turn(
        [call("delegate_to_reporter", task="Dig"), call("reserve", slot=1)], '{"title": "Tides"}'
    )
    digging = in_turn(call("search", query="tides"), "They rise.")
    reporter = Agent("Reporter", model=injector.model("Reporter", digging), tools=[search])
    editor = Agent(
        "Editor",
        model=injector.model("Editor", editing),
        fallback_models=[ScriptedModel(respond=editing)],
        tools=[reserve],
        delegates=[reporter],
    )
    poet = Agent("Poet", model=injector.model("Poet", in_turn("Ebb and flow.")))
    tasks = [
        Task("Edit", name="edit", agent=editor, output_type=Brief, output_guardrails=[lambda _: None]),
        Task("Add a motto", name="motto", agent=poet, fallback=lambda: "No motto.", context=["edit"]),
        Task("Draw", name="draw", handler=illustrate, optional=True, context=["edit"]),
        Task("Publish", name="publish", handler=publish, context=["motto", "draw"]),
    ]
    ensemble = Ensemble(tasks, reviewer=lambda _: Decision.approve(), **options)
    return swap(ensemble, tools={t.name: injector.tool(t) for t in (search, reserve, illustrate, publish)})


@pytest.mark.parametrize(
    "options",
    [
        thorough({"workflow": "parallel"}, id="parallel"),
        thorough({"budget": Budget(max_model_calls=5)}, id="budget"),
    ],
)
def test_a_richer_pipeline(tmp_path, options):
    injector = FaultInjector()
    verdicts = compare(newsroom(injector, **options), {}, injector, tmp_path)
    assert len(verdicts) == 141
    assert len(set(verdicts.values())) == 4


def test_a_workflow(tmp_path):
    injector = FaultInjector()
    reporter = Agent(
        "Reporter",
        model=injector.model("Reporter", in_turn(call("search", query="a"), "Up.")),
        tools=[search],
    )
    poet = Agent("Poet", model=injector.model("Poet", in_turn("Ebb and flow.")))
    motto = Ensemble([Task("Add a motto", agent=poet)], name="motto")

    @workflow(reviewer=lambda _: Decision.approve(), budget=Budget(max_model_calls=6))
    async def newsletter(flow):
        parts = [await flow.ask(reporter, "Dig")]
        with suppress(TaskExecutionError):
            parts.append((await flow.run(motto)).raw)
        await flow.review("Send it?", " ".join(parts))
        return await flow.call(reserve, 1)

    verdicts = compare(
        swap(newsletter, tools={t: injector.tool(t) for t in (search, reserve)}), {}, injector, tmp_path
    )

    assert len(verdicts) == 79
    assert len(set(verdicts.values())) == 4


class Declined(Exception):
    pass


@pytest.mark.parametrize(
    "case",
    [
        thorough(({}, False, {"rate_limit": "needs_a_person", "connection": "needs_a_person"})),
        thorough(({"refusals": [Declined]}, False, {"rate_limit": "needs_a_person"})),
        (
            {"refusals": [httpx.HTTPStatusError]},
            False,
            {"rate_limit": "recovered", "connection": "needs_a_person"},
        ),
        thorough(
            (
                {"refusals": [httpx.HTTPError]},
                False,
                {"connection": "recovered", "overloaded": "needs_a_person"},
            )
        ),
        thorough(({"refusals": [Exception]}, False, {"unexpected": "degraded", "auth": "stops_resumably"})),
        ({"verify": True}, False, {"timeout": "recovered", "crash": "stops_resumably"}),
        thorough(({"idempotent": True}, False, {"not_found": "recovered"})),
        ({"idempotent": True}, True, {"not_found": "degraded"}),
        thorough(({"idempotent_for": 3600}, True, {"timeout": "recovered"})),
        thorough(({"idempotent_for": 0.01}, True, {"connection_lost": "needs_a_person"})),
    ],
)
def test_what_a_tool_declares(tmp_path, case):
    options, reads_key, expected = case
    verdicts = payments(tmp_path, [1, 2], reads_key, **options)
    assert {fault: verdicts["pay", 1, fault] for fault in expected} == expected


def test_repeated_calls(tmp_path):
    verdicts = payments(tmp_path, [1, 1], allow_repeats=True, verify=True, refusals=[httpx.HTTPStatusError])
    assert [verdicts["pay", n, "not_found"] for n in (1, 2)] == ["recovered", "degraded"]
    assert [verdicts["pay", n, "timeout"] for n in (1, 2)] == ["recovered", "needs_a_person"]


def payments(folder, amounts, reads_key=False, verify=False, **options):
    """Compare the trials of a tool with these options, which a model calls once for each amount."""
    injector, ledger = FaultInjector(), folder / "ledger.jsonl"

    def pay(amount: int, ctx: Context) -> str:
        ledger.write_text(str(amount))
        return "Paid."

    def find(amount: int):
        return Done("Paid.") if ledger.exists() and ledger.read_text() == str(amount) else NotDone()

    model = ScriptedModel(respond=in_turn(*(call("pay", amount=each) for each in amounts), "Done."))
    paying = tool(pay, verify=find if verify else None, **options)
    ensemble = Ensemble([Task("Pay", agent=Agent("Clerk", model=model, tools=[paying]))])
    return compare(
        swap(ensemble, tools={"pay": injector.tool(paying, reads_key)}), {}, injector, folder, "tool"
    )


@pytest.mark.parametrize(
    ("timeout", "deadline", "verdict"), [(None, 3, "stops_resumably"), (3, 100, "degraded")]
)
def test_a_real_hang_ends_at_the_first_limit(timeout, deadline, verdict):
    model = ScriptedModel("Done.", lambda _: asyncio.Event().wait())
    task = Task("Sail", agent=Agent("Pilot", model=model), optional=True, timeout=timeout)
    Ensemble([replace(task, timeout=None)]).run()
    ensemble = Ensemble([task], budget=Budget(deadline=deadline))

    (trial,) = drill(ensemble, faults=["timeout"]).trials

    assert trial.verdict == verdict == ("degraded" if ensemble.run().is_complete else "stops_resumably")


def test_lookups_and_delegates_that_run_at_once(tmp_path):
    @tool(idempotent=True)
    def weather() -> str:
        return "Fair."

    injector = FaultInjector()
    digging = in_turn(call("search", query="tides"), "They rise.")
    reporter = Agent("Reporter", model=injector.model("Reporter", digging), tools=[search])
    poet = Agent("Poet", model=injector.model("Poet", in_turn("Ebb and flow.")))
    calls = [
        call("delegate_to_reporter", task="Dig"),
        call("delegate_to_poet", task="Rhyme"),
        call("weather"),
    ]
    editor = Agent(
        "Editor",
        model=injector.model("Editor", in_turn([*calls, call("reserve", slot=1)], "Done.")),
        tools=[weather, reserve],
        delegates=[reporter, poet],
    )
    tools = {each.name: injector.tool(each) for each in (search, weather, reserve)}

    ensemble = swap(Ensemble([Task("Edit", agent=editor)]), tools=tools)

    verdicts = compare(ensemble, {}, injector, tmp_path)

    assert {name for name, _, _ in verdicts} == {"Editor", "Reporter", "Poet", "search", "weather", "reserve"}
    assert "A delegate runs beside other calls" in drill(ensemble, faults=["crash"]).notes[-1]
    assert len(set(verdicts.values())) == 4
