import asyncio
import subprocess
import sys
import threading

import pytest
from support.pipelines import agent, fails, solo, step
from support.streams import all_text, shown, types, until_error

from dalsegno import (
    Agent,
    AgentExecutionError,
    Chat,
    Decision,
    Ensemble,
    Failure,
    Flow,
    Kind,
    Recovery,
    Review,
    RunMismatchError,
    RunNotFoundError,
    Runs,
    Task,
    ValidationError,
    tool,
    workflow,
)
from dalsegno.models import Model, Reply
from dalsegno.testing import call, http, truncated

pytestmark = pytest.mark.usefixtures("clock")

look = tool(lambda: "found", name="look", idempotent=True)


class Typist(Model):
    """Plays each script: a text is sent, an exception is raised, and a function is awaited."""

    def __init__(self, *scripts):
        self.scripts = list(scripts)

    async def complete(self, request):
        return await self.stream(request, lambda _: None)

    async def stream(self, request, on_text):
        script, self.on_text = self.scripts.pop(0), on_text
        for piece in script:
            if isinstance(piece, Exception):
                raise piece
            await (piece() if callable(piece) else asyncio.sleep(0, on_text(piece)))
        return Reply("".join(piece for piece in script if isinstance(piece, str)))


def typist(*scripts, **options):
    return Agent("Writer", model=Typist(*scripts), **options)


def waiting_for(event):
    return lambda: asyncio.to_thread(event.wait, 10)


def with_preamble(text, *calls):
    return Reply(text, tool_calls=calls)


def test_a_run_is_told_in_order_and_ends_with_its_output():
    worker = agent(with_preamble("Let me look.", call("look")), "It is there.", tools=[look])
    events = list(Ensemble([Task("Find", name="find", agent=worker), step("file")]).stream(run_id="r"))
    assert types(events) == [
        *("task_started", "text", "tool_started", "tool_finished", "text", "task_finished"),
        *("task_started", "task_finished", "output"),
    ]
    assert shown(events) == {"find": ["Let me look.", "It is there."]}
    assert [(e.tool_name, e.outcome) for e in events if e.type == "tool_finished"] == [("look", "result")]
    assert events[-1].output.completed_outputs[0].raw == "It is there."
    assert {event.run_id for event in events} == {"r"}


def test_text_arrives_before_the_reply_has_ended_and_is_not_journaled():
    has_read, texts = threading.Event(), []
    for event in solo(typist(["Hel", waiting_for(has_read), "lo"])).stream(run_id="r"):
        if event.type == "text":
            texts.append((event.text, len(Runs().events("r")) if not texts else None))
            has_read.set()
    assert texts == [("Hel", 2), ("lo", None)]


def test_a_broken_reply_is_taken_back():
    lost = Failure(Kind.CONNECTION_LOST, "Gone.")
    events = list(solo(typist(["The total is 4", lost], ["The total", " is 5."])).stream())
    assert types(events) == ["task_started", "text", "discard", "text", "task_finished", "output"]
    assert shown(events) == {"work": ["The total is 5."]}


def test_a_failure_for_good_leaves_no_text_and_raises():
    events, error = until_error(solo(agent(truncated("The total is"))).stream())
    assert (type(error), error.failure.kind, shown(events)) == (AgentExecutionError, "truncated", {})


def test_an_answer_of_the_wrong_type_and_a_fallbacks_are_replaced():
    assert shown(solo(agent("many", "3"), output_type=int).stream()) == {"work": ["3"]}
    worker = typist(["Hal", Failure(Kind.AUTH, "No.")])
    events = list(solo(worker, fallback=lambda: "Try later.").stream())
    assert (shown(events), events[-2].task_output.degraded) == ({"work": ["Try later."]}, True)


def test_text_that_comes_after_a_timeout_is_ignored():
    async def hang():
        late.append(worker.model.on_text)
        await asyncio.Event().wait()

    async def send_late():
        late[0]("stale")

    late, worker = [], typist(["Fir", hang], ["Second", send_late, " try"])
    worker.model.timeout = 0.3
    events = list(solo(worker).stream())
    assert (shown(events), "stale" in all_text(events)) == ({"work": ["Second try"]}, False)


@pytest.mark.parametrize(
    "reply",
    [
        "<think>The secret plan.</think>\n\nHello there.",
        "\n[THINK]The secret plan.[/THINK]Hello there.",
        "analysisThe secret plan.assistantfinalHello there.",
        "Here is my thought process: The secret plan. Here is my response: Hello there.",
        "<think>" + "The secret plan. " * 500 + "</think>Hello there.",
    ],
    ids=range(5),
)
def test_thinking_in_the_text_is_never_shown(reply):
    events = list(solo(typist(list(reply))).stream())
    assert all_text(events) == "Hello there."


@pytest.mark.parametrize("reply", ["<b>Bold</b> text", "[1, 2]", "a", "Here is my thought process: none"])
def test_text_that_begins_like_thinking_is_shown_whole(reply):
    assert all_text(solo(typist(list(reply))).stream()) == reply


def test_a_guardrail_holds_text_back_until_it_passes():
    worker = agent(
        with_preamble("secret, I think", call("look")), "The secret is 7", "No comment", tools=[look]
    )
    pipeline = solo(worker, output_guardrails=[lambda out: "Leak" if "secret" in out.raw else None])
    assert all_text(pipeline.stream(run_id="r")) == all_text(Runs().follow("r")) == "No comment"


def test_a_review_holds_text_back_and_its_edit_is_what_is_shown():
    pipeline = solo(agent("A rude draft"), review=Review())
    parked = list(pipeline.stream(run_id="r"))
    assert types(parked) == ["task_started", "review", "output"]
    assert "rude" not in repr(parked[:-1])
    Runs().decide(parked[1].review.id, Decision.edit("A kind text"))
    events = list(pipeline.stream(run_id="r"))
    assert (types(events), all_text(events)) == (
        ["task_started", "text", "task_finished", "output"],
        "A kind text",
    )


def test_a_declined_call_never_starts_and_a_delegates_text_is_not_shown():
    pay = tool(lambda: "paid", name="pay", review=Review())
    helper = agent(call("look"), "inner", role="Helper", tools=[look])
    worker = agent(
        call("pay"), call("delegate_to_helper", task="Go"), "outer", tools=[pay], delegates=[helper]
    )
    events = list(solo(worker, ensemble={"reviewer": lambda _: Decision.reject("No")}).stream())
    assert [(e.type, e.tool_name, e.outcome) for e in events if e.tool_name] == [
        ("tool_finished", "pay", "declined"),
        ("tool_started", "delegate_to_helper", None),
        ("tool_finished", "delegate_to_helper", "delegated"),
    ]
    assert all_text(events) == "outer"


def test_a_workflows_steps_stream_under_their_own_names():
    @workflow
    async def both(flow: Flow):
        slow = typist(["never", "shown", asyncio.Event().wait])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(flow.ask(slow, "Go", key="slow"), 0.3)
        return await asyncio.gather(
            *(flow.ask(typist(list(word)), word, key=word) for word in ("one", "two"))
        )

    assert shown(both.stream()) == {"one": ["one"], "two": ["two"]}


def test_a_cancel_takes_back_the_unfinished_reply():
    events = []
    for event in solo(typist(["Half", asyncio.Event().wait])).stream(run_id="r"):
        events.append(event)
        if event.type == "text":
            Runs().cancel("r")
    assert (shown(events), events[-1].output.exit_reason) == ({}, "user_exit_early")


def test_another_runs_text_is_not_shown_for_a_reused_id():
    pipeline = solo(agent("private"))
    pipeline.run({"user": "a"}, run_id="r")
    events, error = until_error(pipeline.stream({"user": "b"}, run_id="r"))
    assert (events, type(error)) == ([], RunMismatchError)


def test_bad_inputs_are_refused_before_the_first_read():
    fails(ValidationError, solo(agent()).stream, {"when": object()})


def test_a_reader_that_leaves_does_not_end_the_run():
    has_left = threading.Event()
    stream = solo(typist(["Hel", waiting_for(has_left), "lo"])).stream(run_id="r")
    before = [next(stream), next(stream)]
    stream.close()
    has_left.set()
    after = list(Runs().follow("r", after=before[-1].seq))
    assert (shown(before + after), after[-1].output.raw) == ({"work": ["Hello"]}, "Hello")


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_run_that_ends_with_its_event_loop_says_so_and_resumes(is_chat):
    writer = typist(["Hel", asyncio.Event().wait], ["Hello"])
    runner, run_id = (Chat(writer), "chat:t:1") if is_chat else (solo(writer), "r")

    async def read_some():
        async for event in runner.astream("t", "Hi") if is_chat else runner.astream(run_id=run_id):
            if event.type == "text":
                break

    with pytest.warns(RuntimeWarning, match=f"interrupted run '{run_id}'. Resume it"):
        asyncio.run(read_some())
    assert "the end of its event loop" in Runs().get(run_id).cause
    assert runner.resume(run_id).raw == "Hello"


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_reader_that_leaves_at_the_output_gets_no_warning(caplog):
    async def read():
        async for event in solo(typist(["Hello"])).astream():
            if event.type == "output":
                break

    asyncio.run(read())
    assert not caplog.records


def test_a_cancelled_async_reader_does_not_end_the_run():
    async def main():
        has_text, has_left = asyncio.Event(), asyncio.Event()

        async def read():
            async for event in solo(typist(["Hel", has_left.wait, "lo"])).astream(run_id="r"):
                if event.type == "text":
                    has_text.set()

        reader = asyncio.create_task(read())
        await has_text.wait()
        reader.cancel()
        await asyncio.wait([reader])
        has_left.set()
        return [event async for event in Runs().afollow("r")][-1].output.raw

    assert asyncio.run(main()) == "Hello"


def test_a_script_that_stops_reading_finishes_its_run_before_it_exits():
    program = """if True:
        import time
        from dalsegno import Ensemble, Task
        next(Ensemble([Task("Wait", handler=lambda: time.sleep(0.3) or "done")]).stream(run_id="r"))
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    assert Runs().get("r").raw == "done"


def test_a_reader_that_does_not_read_holds_only_the_text_that_stands():
    class Chatty(Model):
        attempts = 0

        async def complete(self, request): ...

        async def stream(self, request, on_text):
            self.attempts += 1
            for _ in range(4_000):
                on_text("word ")
            if self.attempts < 6:
                raise Failure(Kind.CONNECTION_LOST, "Gone.")
            return Reply("The end.")

    has_ended = threading.Event()
    options = {
        "recovery": Recovery(breaker=False),
        "listeners": [lambda e: e.type == "run_finished" and has_ended.set()],
    }
    stream = solo(Agent("Writer", model=Chatty()), ensemble=options).stream()
    events = [next(stream)]
    assert has_ended.wait(30)
    events += stream
    assert len(events) < 2_000
    assert shown(events) == {"work": ["The end."]}


class TestFollow:
    def run_with_everything(self):
        pay = tool(lambda: "paid", name="pay")
        worker = agent(
            with_preamble("First I look.", call("look"), call("pay")),
            truncated("Cut"),
            http(401),
            tools=[look, pay],
            fallback_models=[agent("seven", "7").model],
        )
        tasks = [
            Task("Count", name="count", agent=worker, output_type=int),
            Task("Say", name="say", agent=agent("Bye")),
        ]
        return list(Ensemble(tasks).stream(run_id="r"))

    def test_a_reader_may_leave_at_any_event_and_go_on_with_no_text_lost_or_doubled(self):
        live = self.run_with_everything()
        assert shown(live) == {"count": ["First I look.", "7"], "say": ["Bye"]}
        for events in live, list(Runs().follow("r")):
            for n, event in enumerate(events):
                rest = list(Runs().follow("r", after=event.seq))
                assert shown(events[: n + 1] + rest) == shown(live), event
                assert types(events[: n + 1] + rest).count("task_finished") == 2

    def test_it_gives_an_error_as_the_output(self):
        fails(AgentExecutionError, solo(agent(http(401))).run, run_id="r")
        assert list(Runs().follow("r"))[-1].output.exit_reason == "error"

    def test_it_waits_only_so_long_for_a_worker(self):
        solo(agent()).submit(run_id="r")
        assert [event.output.status for event in Runs().follow("r", wait=0.1)] == ["waiting"]

    def test_it_refuses_an_unknown_run_and_a_number_past_the_end(self):
        fails(RunNotFoundError, list, Runs().follow("r"))
        solo(agent("ok")).run(run_id="r")
        assert "has only" in str(fails(ValidationError, list, Runs().follow("r", after=99)))
