"""A workflow as the command, the dashboard, progress lines, traces, webhooks and listeners see it."""

import asyncio
import html
import json
import logging
import re
import shlex
from contextlib import suppress
from dataclasses import replace

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.testclient import TestClient
from support.workflows import answer, echo

from dalsegno import (
    Decision,
    Ensemble,
    Failure,
    RunMismatchError,
    Runs,
    Task,
    TaskExecutionError,
    tool,
    workflow,
)
from dalsegno.cli import build_app
from dalsegno.cli.progress import ProgressPrinter
from dalsegno.dashboard import create_app
from dalsegno.integrations import webhook
from dalsegno.integrations.otel import Tracing
from dalsegno.journal.codec import decode_event, encode_event, to_public
from dalsegno.journal.entries import Entry, read_entries

pytestmark = pytest.mark.usefixtures("clock")

CODE = {}  # what a test changes between resumes


@pytest.fixture(autouse=True)
def _first_version(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    CODE.update(prompt="PRIVATE {plan}", order="PRIVATE-1", has_bug=False)


analyst = echo("Analyst", failing=["hopeless"])
brief = Ensemble([Task("Outline {topic}", name="outline", agent=analyst)], name="brief")


def pay(order: str, amount: int) -> str:
    return f"PRIVATE receipt for {amount}"


@tool(idempotent=True)
async def slow() -> None:
    await asyncio.sleep(30)


@tool(idempotent=True)
def look(n: int, is_there: bool = True) -> int:
    if not is_there:
        raise Failure("not_found", f"No item {n}.")
    return n


@workflow
async def share(flow, n: int):
    return 1 / await flow.call(look, n)


@workflow
async def shop(flow, count: int):
    flow.now()
    await flow.ask(analyst, CODE["prompt"])
    with suppress(TaskExecutionError):
        await flow.ask(analyst, "hopeless")
    with suppress(TimeoutError):
        await asyncio.wait_for(slow(), 0.05)
    await flow.run(brief, {"topic": "PRIVATE tides"})
    with suppress(TaskExecutionError):
        await flow.run(share, {"n": 0})
    await flow.call(pay, CODE["order"], count)
    if CODE["has_bug"]:
        raise KeyError("stock")
    await flow.review("Ship PRIVATE goods?", "PRIVATE text")
    return {"PRIVATE": count + 1}


def eventful_run(*listeners):
    """It raises, drifts, has an effect waived, is reviewed and completes."""
    flow = replace(shop, listeners=listeners)
    CODE["has_bug"] = True
    with pytest.raises(TaskExecutionError):
        flow.run({"count": 3}, run_id="r")
    CODE.update(prompt="PRIVATE news", order="PRIVATE-2", has_bug=False)
    with pytest.raises(RunMismatchError):
        flow.resume("r")
    flow.resume("r", waive=[Runs().get("r").effects[0].call_id])
    assert answer(flow).is_complete


@pytest.fixture
def dalsegno(capfd):
    def run(line, expect=0):
        capfd.readouterr()
        words = shlex.split(line.replace("SHOP", f"{__name__}:shop"))
        assert (build_app(words[0])(words, standalone_mode=False) or 0) == expect
        return "".join(capfd.readouterr())

    return run


def offered(text):
    return [line.split("  #")[0] for line in re.findall(r"^  dalsegno (.*)", text, re.M)]


def page(path="/run?id=r"):
    client = TestClient(create_app(Runs(), token="t" * 20), base_url="http://127.0.0.1:8347")
    response = client.get(path, headers={"Authorization": f"Bearer {'t' * 20}"}).raise_for_status()
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


@pytest.fixture(params=["show", "dashboard"])
def view(request, dalsegno):
    """The text of run "r", with each run of spaces as one."""
    return lambda: " ".join(dalsegno("show r -v").split()) if request.param == "show" else page()


# The timeline


def test_each_step_is_shown_for_what_it_is(view):
    eventful_run()
    text = view()
    for words in (
        "Analyst no longer reached ask Analyst",
        "PRIVATE {plan}",
        "Analyst#2 failed, caught ask Analyst",
        "slow abandoned call slow()",
        "brief done run brief(topic='PRIVATE tides')",
        "brief/outline done",
        "share failed, caught run share(n=0)",
        "it raised ZeroDivisionError",
        "pay waived call pay(order='PRIVATE-1', amount=3)",
        "Asked again, since its prompt has changed in place of Analyst",
        "Ship PRIVATE goods?",
        "The workflow returned",
        "The workflow raised an exception KeyError: 'stock'",
        'raise KeyError("stock")',
        "Returned without reaching 2 recorded steps",
        '{"PRIVATE": 4}',
    ):
        assert words in text
    assert "review of the task" not in text


def test_a_childs_steps_are_drawn_under_it(dalsegno):
    shop.run({"count": 3}, run_id="r")
    tree = dalsegno("show r")
    assert re.search(r"^├── brief  done.*1 model call.*\n│   ├── brief/outline  done", tree, re.M)
    assert "review  waiting for review  review: Ship PRIVATE goods?" in tree


def test_an_inserted_step_is_not_said_to_have_drifted(view):
    prompts = ["old"]

    @workflow
    async def growing(flow):
        for prompt in prompts:
            await flow.ask(analyst, prompt)
        await flow.review("Go on?")

    growing.run(run_id="r")
    prompts.insert(0, "new")
    answer(growing)
    assert any(event.data.get("replaces") for event in Runs().events("r"))
    assert "Asked again" not in view()


def test_inputs_that_a_childs_guardrail_blocked_are_not_shown(view):
    guarded = Ensemble([Task("{word}", agent=analyst, input_guardrails=[lambda ctx: "No."])], name="guarded")

    @workflow
    async def parent(flow):
        await flow.run(guarded, {"word": "swordfish"})

    with pytest.raises(TaskExecutionError):
        parent.run(run_id="r")
    assert "guarded failed run guarded()" in view()
    assert "swordfish" not in view()


def test_a_long_run_is_cut_short_and_no_failed_or_waiting_step_is_hidden(dalsegno):
    @workflow
    async def part(flow):
        for n in range(150):
            with suppress(TaskExecutionError):
                await flow.call(look, n, not 40 <= n < 70)

    @workflow
    async def long(flow):
        await flow.run(part)
        await asyncio.gather(flow.review("Go on?"), *(flow.call(look, n) for n in range(30)))

    long.run(run_id="r")
    for text in " ".join(dalsegno("show r").split()), page():
        assert len(re.findall(r"part/look#\d+ failed, caught call look", text)) == 30
        assert "No item 69." in text
        assert "review waiting for review" in text
        assert "80 steps not shown (80 done)" in text
        assert "look(n=100" not in text
    assert "look(n=100" in dalsegno("show r --all")


def test_the_card_of_a_flow_review_shows_no_placeholder_task(dalsegno):
    @workflow
    async def asking(flow):
        await flow.review("Go on?")

    asking.run(run_id="r")
    for text in dalsegno("show r"), page():
        assert "Go on?" in text
        assert "A person decides." not in text


# Endings


def test_a_workflows_exception_ends_the_command_with_1_and_a_resume(dalsegno):
    CODE["has_bug"] = True
    text = dalsegno("run SHOP -i count=3 --run-id r", expect=1)
    assert "it raised KeyError at test_workflow_views.py" in text
    resume, retry = offered(text)
    assert retry == f"{resume} --retry-failed"
    assert "Bug Workflow 'shop' failed" in page()  # and not the failure that it caught
    CODE["has_bug"] = False
    dalsegno(resume, expect=5)


def test_drift_ends_the_command_with_2_and_its_waiver_works(dalsegno):
    approve, resume = offered(dalsegno("run SHOP -i count=3 --run-id r", expect=5))
    dalsegno(approve)
    CODE["order"] = "PRIVATE-2"
    text = dalsegno(resume, expect=2)
    assert "new:      pay(order='PRIVATE-2', amount=3)" in text
    assert '{"error": "RunMismatchError"' in dalsegno(f"{resume} --json", expect=2)
    _, waive = offered(text)
    assert "Changed code" in page()
    assert f"r --waive {waive.split()[-1]} " in page()

    text = dalsegno(waive)
    assert text.startswith('{"PRIVATE": 4}\n')  # "3" was read as an int
    assert "  pay: waived\n" in text
    assert "  Analyst#2: failed, caught: scripted: bad_request: No hopeless.\n" in text


def test_the_calls_to_waive_are_recorded_as_data():
    shop.run({"count": 3}, run_id="r")
    CODE["order"] = "PRIVATE-2"
    with pytest.raises(RunMismatchError) as caught:
        answer(shop)

    (payment,) = (effect.call_id for effect in caught.value.effects if effect.tool_name == "pay")
    assert caught.value.unreached_calls == (payment,)
    assert shop.runs.events("r")[-1].data["unreached_calls"] == [payment]


def test_a_mismatch_that_ends_no_run_is_reported_as_itself(dalsegno):
    dalsegno("run SHOP -i count=3 --run-id r", expect=5)
    assert "no side effect '1.1' to waive" in dalsegno("resume SHOP r --waive 1.1", expect=2)


def test_a_rejected_review_offers_the_command_that_asks_again(dalsegno):
    shop.run({"count": 3}, run_id="r")
    answer(shop, decision=Decision.reject("No."))
    [again] = offered(dalsegno("resume SHOP r", expect=3))
    assert "--retry-failed" in page()
    assert "Ask for a resume" not in page()
    dalsegno(again, expect=5)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ("", "needs the input 'count'"),
        ("-i count=x", "valid integer"),
        ("-i count=1 -i n=2", "no parameter 'n'"),
    ],
)
def test_bad_inputs_end_the_command_with_2_before_anything_runs(dalsegno, inputs, words):
    assert words in dalsegno(f"run SHOP {inputs}", expect=2)
    assert Runs().list() == []


# Listeners


def test_progress_lines_follow_the_steps(capfd):
    eventful_run(ProgressPrinter([]))
    lines = [" ".join(line.split()) for line in capfd.readouterr().err.splitlines()]
    assert lines.count("Analyst#2 ✗ The step failed → AgentExecutionError") == 1
    assert not {"Analyst started", "Analyst#2 ✗ The step failed"} & {*lines}
    assert {
        "Analyst ask Analyst",
        "slow ! Abandoned: the workflow cancelled it",
        "brief run brief",
        "brief/outline started",
        "brief done",
        "share ✗ The step failed",
        "✗ The workflow raised an exception KeyError: 'stock'",
        "Analyst#3 ! Asked again, since its prompt has changed in place of Analyst",
        "review » Asked for a review",
    } <= {*lines}


def test_listeners_and_the_log_get_every_new_event_and_no_content(caplog):
    caplog.set_level(logging.DEBUG, "dalsegno")
    heard = []
    eventful_run(heard.append)
    new = "step_started step_failed step_abandoned child_returned"
    new += " run_returned run_raised time_read effect_waived"
    assert {event.type for event in heard} >= {*new.split()}
    assert "PRIVATE" not in json.dumps([event.data for event in heard]) + caplog.text
    assert "step_started task=pay kind=call subject=pay" in caplog.text


def test_a_listeners_event_reads_back_as_the_stored_one_without_its_content():
    heard = []
    eventful_run(heard.append)
    stored = {entry.seq: entry for entry in read_entries(Runs().store, "r")}
    for public in heard:
        entry = Entry.from_public(public)
        row = encode_event(entry.event, entry.seq, entry.at.timestamp())
        assert type(entry.event) is type(stored[public.seq].event)
        assert to_public("r", row, decode_event("r", row), with_content=False) == public


class Traces:
    def __init__(self):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.listener = Tracing(provider)

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def under(self, parent=None):
        return [span for span in self.spans if span.parent == (parent and parent.context)]

    def tree(self, span, depth=0):
        error = span.attributes.get("error.type")
        below = [line for child in self.under(span) for line in self.tree(child, depth + 1)]
        return ["  " * depth + span.name + (f" !{error}" if error else ""), *below]


def test_a_trace_has_a_span_for_each_step_with_children_nested():
    traces = Traces()
    eventful_run(traces.listener)
    raised, drifted, waived, completed = traces.under()
    assert traces.tree(raised) == [
        "invoke_workflow shop !unexpected",
        "  invoke_agent Analyst",
        "    chat scripted",
        "  invoke_agent Analyst !bad_request",
        "    chat scripted !bad_request",
        "  task slow",
        "  invoke_workflow brief",
        "    invoke_agent Analyst",
        "      chat scripted",
        "  invoke_workflow share !_OTHER",
        "    task look",
        "      execute_tool look",
        "  task pay",
        "    execute_tool pay",
    ]
    assert traces.under(raised)[2].attributes["dalsegno.task.outcome"] == "abandoned"
    assert traces.under(drifted)[0].attributes["dalsegno.step.replaces"] == "Analyst"
    assert [event.name for event in waived.events] == ["dalsegno.effect_waived"]
    assert completed.attributes["dalsegno.steps.unreached"] == 2
    assert "PRIVATE" not in "".join(span.to_json() for span in traces.spans)


def test_a_resumed_childs_steps_are_nested_in_its_span():
    traces = Traces()

    @workflow
    async def child(flow):
        await flow.review("Go on?")
        await flow.call(look, 1)

    @workflow(listeners=[traces.listener])
    async def parent(flow):
        await flow.run(child)

    parent.run(run_id="r")
    answer(parent)
    assert traces.tree(traces.under()[1]) == [
        "invoke_workflow parent",
        "  task child",
        "    task child/review",
        "    task look",
        "      execute_tool look",
    ]


@pytest.fixture
def alerts(monkeypatch):
    """A webhook, and a function that returns what it has posted."""
    posts = []
    monkeypatch.setattr(webhook.Endpoint, "webhook", lambda _, body, _id: posts.append(json.loads(body)))
    hook = webhook.Webhook("http://127.0.0.1:9/")
    return hook, lambda: hook.flush() and posts


def test_alerts_name_the_step_and_never_blame_a_caught_failure(alerts):
    hook, posted = alerts
    eventful_run(hook)
    assert [post["text"].removesuffix(" See `dalsegno show r`.") for post in posted()] == [
        "Run r needs a person: it ended as error. The workflow raised an exception: unexpected.",
        "Run r needs a person: it ended as error.",
        "Run r waits for a review at step 'review'.",
    ]
    assert "PRIVATE" not in json.dumps(posted())


def test_a_review_that_is_abandoned_at_once_causes_no_alert(alerts, monkeypatch):
    hook, posted = alerts
    monkeypatch.setattr(webhook, "REVIEWER_WAIT", 60)

    reviews = []

    async def absent(request):
        reviews[0].get_loop().call_soon_threadsafe(reviews[0].cancel)
        await asyncio.sleep(60)

    @workflow(listeners=[hook], reviewer=absent)
    async def impatient(flow):
        reviews.append(asyncio.ensure_future(flow.review("Go on?")))
        await asyncio.wait(reviews)

    assert impatient.run(run_id="r").is_complete
    assert "review_requested" in [event.type for event in Runs().events("r")]
    assert posted() == []
