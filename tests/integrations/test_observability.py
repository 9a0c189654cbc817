"""Spans, through the real OpenTelemetry SDK, and the log."""

import asyncio
import logging
import subprocess
import sys

import pytest
from langchain_openai import ChatOpenAI
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from support.chat_models import anthropic, openai

from dalsegno import (
    Agent,
    Decision,
    Done,
    Ensemble,
    Failure,
    File,
    Review,
    Runs,
    Task,
    TaskExecutionError,
    tool,
)
from dalsegno.integrations.otel import Tracing
from dalsegno.models.langchain import LangChainModel
from dalsegno.testing import ScriptedModel, ScriptedServer, call, truncated

pytestmark = pytest.mark.usefixtures("clock")


class Recorder:
    def __init__(self):
        self.provider, self._exporter = TracerProvider(), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    def ensemble(self, *tasks, **options):
        return Ensemble(name="voyage", tasks=tasks, listeners=[Tracing(self.provider)], **options)

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def tree(self, parent=None, depth=0):
        lines = []
        for span in self.spans:
            if (span.parent and span.parent.span_id) == parent:
                error = span.attributes.get("error.type")
                assert (span.status.status_code is StatusCode.ERROR) == bool(error)
                lines += ["  " * depth + span.name + (f" !{error}" if error else "")]
                lines += self.tree(span.context.span_id, depth + 1)
        return lines


@pytest.fixture
def traced():
    return Recorder()


@tool(idempotent=True)
def tide(port: str) -> str:
    return f"PRIVATE 06:40 at {port}"


def book() -> str:
    return "Booked"


def plan(model, **options):
    return Task("Sail from PRIVATE", name="plan", agent=Agent("Pilot", model=model, tools=[tide], **options))


def test_a_run_is_a_tree_under_the_callers_span(traced):
    script = call("tide", port="Cork"), Failure("rate_limit", "Slow.", retry_after=9), "At 06:40."
    with (
        ScriptedServer(*script) as server,
        traced.provider.get_tracer("app").start_as_current_span("request"),
    ):
        output = traced.ensemble(plan(server.openai("small")), Task("Book", name="book", handler=book)).run()
    assert output.side_errors == []
    assert traced.tree() == [
        "request",
        "  invoke_workflow voyage",
        "    invoke_agent Pilot",
        "      chat small",
        "      execute_tool tide",
        "      chat small !rate_limit",
        "      chat small",
        "    task book",
        "      execute_tool book",
    ]
    chat, _, limited, retried = traced.spans[:4]
    assert chat.kind is SpanKind.CLIENT
    assert {name: value for name, value in chat.attributes.items() if name.startswith("gen_ai")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "custom",
        "gen_ai.request.model": "small",
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
    }
    assert retried.start_time - limited.end_time == 9 * 10**9
    assert traced.spans[-2].attributes["dalsegno.exit_reason"] == "completed"


def test_spans_hold_no_content_not_even_in_failures(traced):
    def refuse(port: str) -> str:
        raise Failure("bad_request", f"PRIVATE {port}")

    steps = [
        call("tide", port="PRIVATE"),
        call("PRIVATE"),
        call("refuse", port="x"),
        Failure("overloaded", "PRIVATE"),
    ]
    agent = Agent(
        "Pilot", goal="PRIVATE", model=ScriptedModel(*steps, truncated("PRIVATE")), tools=[tide, refuse]
    )
    with pytest.raises(TaskExecutionError):
        traced.ensemble(Task("PRIVATE {x}", agent=agent)).run({"x": "PRIVATE"}, labels={"x": "PRIVATE"})
    assert traced.tree()[:2] == ["invoke_workflow voyage !truncated", "  invoke_agent Pilot !truncated"]
    assert "    execute_tool refuse !bad_request" in traced.tree()
    assert "PRIVATE" not in "".join(span.to_json() for span in traced.spans)


def test_a_failed_check_is_neither_a_model_call_nor_a_tool_call(traced):
    def flaky(answer):
        replies = [answer, Failure("overloaded", "Busy.")]

        def check(*_):
            if isinstance(reply := replies.pop(), Failure):
                raise reply
            return reply

        return check

    def pay() -> str:
        raise TimeoutError

    look_up, polite = flaky(Done("Paid")), flaky(None)
    paying = tool(pay, verify=lambda: look_up())
    traced.ensemble(Task("Pay", name="pay", handler=paying, output_guardrails=[polite])).run()
    assert traced.tree() == [
        "invoke_workflow voyage",
        "  task pay",
        "    execute_tool pay !outcome_unknown",
        "    check verify of pay !overloaded",
        "    check check !overloaded",
    ]
    [verified] = [event for span in traced.spans for event in span.events]
    assert (verified.name, dict(verified.attributes)) == ("dalsegno.call_verified", {"dalsegno.done": True})


def test_a_parked_run_ends_its_spans_and_a_resume_has_its_own(traced):
    pipeline = traced.ensemble(Task("Book", name="book", handler=book, review=Review()))
    run_id = pipeline.run().run_id
    Runs().decide(Runs().pending()[0].id, Decision.approve())
    pipeline.resume(run_id)
    parked = ["invoke_workflow voyage", "  task book"]
    assert traced.tree() == [*parked, *parked, "    execute_tool book"]
    runs = [span.attributes for span in traced.spans if span.parent is None]
    assert [(run["dalsegno.run.id"], run["dalsegno.status"]) for run in runs] == [
        (run_id, "waiting"),
        (run_id, "finished"),
    ]


def test_a_delegate_has_a_span_of_its_own(traced):
    navigator = Agent("Navigator", model=ScriptedModel("West."))
    model = ScriptedModel(call("delegate_to_navigator", task="Which way?"), "West.")
    traced.ensemble(plan(model, delegates=[navigator])).run()
    assert traced.tree()[3:5] == ["    invoke_agent delegate_to_navigator", "      chat scripted"]


def test_overlapping_delegates_keep_their_own_calls(traced):
    both = asyncio.Barrier(2)

    def delegate(role):
        async def look() -> str:
            await asyncio.wait_for(both.wait(), 20)
            return "Seen."

        tools = [tool(look, name=f"look_{role}", idempotent=True)]
        return Agent(role, model=ScriptedModel(call(f"look_{role}"), "Clear."), tools=tools)

    mate = Agent(
        "mate",
        model=ScriptedModel(call("delegate_to_aft", task="Look."), "Clear."),
        delegates=[delegate("aft")],
    )
    asked = [call("delegate_to_fore", task="Look."), call("delegate_to_mate", task="Look.")]
    traced.ensemble(plan(ScriptedModel(asked, "Go."), delegates=[delegate("fore"), mate])).run()

    by_id = {span.context.span_id: span for span in traced.spans}
    parents = {span.name: by_id[span.parent.span_id].name for span in traced.spans if span.parent}
    assert (
        parents.items()
        >= {
            "execute_tool look_fore": "invoke_agent delegate_to_fore",
            "execute_tool look_aft": "invoke_agent delegate_to_aft",
            "invoke_agent delegate_to_aft": "invoke_agent delegate_to_mate",
            "invoke_agent delegate_to_mate": "invoke_agent Pilot",
            "invoke_agent delegate_to_fore": "invoke_agent Pilot",
        }.items()
    )


def test_a_stored_file_adds_no_span_and_no_text(traced):
    @tool(idempotent=True)
    def chart() -> File:
        return File(data=b"%PDF-1.7", name="PRIVATE.pdf")

    agent = Agent("Pilot", model=ScriptedModel(call("chart"), "West."), tools=[chart])
    output = traced.ensemble(Task("Sail", agent=agent)).run({"permit": File(data=b"%PDF-1.6")})
    assert output.side_errors == []
    assert [line.split()[0] for line in traced.tree()[2:]] == ["chat", "execute_tool", "chat"]
    assert not any("PRIVATE" in span.to_json() for span in traced.spans)


@pytest.mark.parametrize("make", [ScriptedServer.openai, ScriptedServer.anthropic, openai, anthropic])
def test_each_request_names_its_server_and_a_local_one_is_no_known_provider(traced, make):
    with ScriptedServer(Failure("overloaded", "Busy."), "Now.") as server:
        traced.ensemble(plan(make(server))).run()
        port = int(server.url.rpartition(":")[2])
    names = "gen_ai.provider.name", "server.address", "server.port"
    seen = [[span.attributes[name] for name in names] for span in traced.spans[:2]]
    assert seen == [["custom", "127.0.0.1", port]] * 2


def test_a_known_host_gives_the_providers_name(traced):
    never_called = ChatOpenAI(model="m", base_url="https://api.groq.com/openai/v1", api_key="never-sent")

    class Hosted(ScriptedModel):
        served_by = LangChainModel(never_called).served_by

    traced.ensemble(plan(Hosted("Now."))).run()
    about = traced.spans[0].attributes
    assert (about["gen_ai.provider.name"], about["server.port"]) == ("groq", 443)


def test_an_unknown_outcome_is_marked_on_the_call(traced):
    def pay() -> str:
        raise TimeoutError

    with pytest.raises(TaskExecutionError):
        traced.ensemble(Task("Pay", name="pay", handler=pay)).run()
    assert [line.split("!")[1] for line in traced.tree()] == ["outcome_unknown"] * 3


def test_concurrent_runs_keep_to_their_own_traces(traced):
    pipeline = traced.ensemble(plan(ScriptedModel(respond=lambda _: "Now.")))
    assert len(list(pipeline.map([{"n": n} for n in range(10)], concurrency=5))) == 10
    assert traced.tree() == ["invoke_workflow voyage", "  invoke_agent Pilot", "    chat scripted"] * 10


def test_the_log_tells_of_the_run_without_its_content(caplog):
    caplog.set_level(logging.DEBUG, "dalsegno")
    model = ScriptedModel(call("tide", port="PRIVATE"), Failure("quota", "Spent,\npassword=hunter22"))
    with pytest.raises(TaskExecutionError):
        Ensemble(tasks=[plan(model)]).run(run_id="r1")
    assert [(r.levelname, r.dalsegno_event.type) for r in caplog.records if r.levelno >= logging.INFO] == [
        ("INFO", "run_started"),
        ("INFO", "task_started"),
        ("WARNING", "attempt_failed"),
        ("WARNING", "task_failed"),
        ("ERROR", "run_finished"),
    ]
    line = "Run r1: attempt_failed task=plan move=give_up | scripted: quota: Spent, password=[redacted]"
    assert line in caplog.messages
    assert "PRIVATE" not in caplog.text


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)


def test_a_run_is_silent_and_loads_no_integration():
    done = python("""
import sys
from dalsegno import Agent, Ensemble, Failure, Task
from dalsegno.testing import FakeClock, ScriptedModel
with FakeClock():
    Ensemble(tasks=[Task("Go", agent=Agent("A", model=ScriptedModel(Failure("overloaded", ""), "Ok")))]).run()
print([m for m in sys.modules if m.startswith(("langchain", "langgraph", "mcp", "opentelemetry"))])
""")
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.parametrize(("extra", "library"), [("langchain",) * 2, ("mcp",) * 2, ("otel", "opentelemetry")])
def test_a_missing_extra_is_named(extra, library):
    done = python(f"import sys; sys.modules[{library!r}] = None; import dalsegno.integrations.{extra}")
    assert f'pip install ".[{extra}]"' in done.stderr
