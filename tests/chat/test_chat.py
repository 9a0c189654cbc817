import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import httpx2
import pytest
from support.files import image
from support.pipelines import agent, fails, solo
from support.processes import die
from support.streams import shown, types
from support.workflows import Crash

from dalsegno import (
    Agent,
    AgentExecutionError,
    Chat,
    Context,
    Decision,
    Failure,
    GuardrailViolationError,
    OutcomeUnknownError,
    Recovery,
    Review,
    RunBusyError,
    RunMismatchError,
    RunNotFoundError,
    Runs,
    ValidationError,
    WorkflowError,
    tool,
    workflow,
)
from dalsegno.testing import ScriptedModel, call, http
from dalsegno.workers import Worker

pytestmark = pytest.mark.usefixtures("clock")

TOO_LONG = http(400, {"error": {"code": "context_length_exceeded", "message": "Too long."}})

look = tool(lambda: "order 7: shipped", name="look", idempotent=True)


def refunding(made, **options):
    def refund(amount: int) -> str:
        made.append(amount)
        return "refunded"

    return tool(refund, **options)


def sent(worker, request=-1):
    return [(m.role, m.text or m.tool_calls[0].name) for m in worker.model.requests[request].messages]


def echo(respond=None):
    return Agent("Clerk", model=ScriptedModel(respond=respond or (lambda r: f"re: {r.messages[-1].text}")))


def test_a_turn_sees_its_threads_messages_and_calls_in_any_process_and_no_other_threads():
    clerk = agent(call("look"), "It has shipped.", "Hello, B.", "On Monday.", tools=[look])
    Chat(clerk).send("a", "Where is {order}?")
    Chat(clerk).send("a:1", "I am B.")
    assert sent(clerk) == [("user", "I am B.")]
    assert Chat(clerk).send("a", "When?").raw == "On Monday."
    assert sent(clerk) == [
        *(("user", "Where is {order}?"), ("assistant", "look"), ("tool", "order 7: shipped")),
        *(("assistant", "It has shipped."), ("user", "When?")),
    ]
    assert [m.text for m in Chat(clerk).history("a")] == [
        "Where is {order}?",
        "It has shipped.",
        "When?",
        "On Monday.",
    ]
    assert Chat(clerk, name="other").history("a") == []


def test_files_stay_in_the_thread():
    chat = Chat(clerk := agent("A receipt.", "12 euros."))
    chat.send("t", "", files=[image()])
    chat.send("t", "How much?")
    assert [file.data for m in clerk.model.requests[-1].messages for file in m.files] == [image().data]
    assert chat.history("t")[0].files[0].data == image().data


def test_the_same_message_id_is_a_resume():
    made = []
    chat = Chat(agent(call("refund", amount=5), http(401), "Done.", "Bye.", tools=[refunding(made)]))
    assert "chat.resume('t')" in str(fails(AgentExecutionError, chat.send, "t", "Refund", message_id="m1"))
    assert chat.send("t", "Refund", message_id="m1").raw == "Done."
    chat.send("t", "Thanks")
    assert shown(chat.stream("t", "Refund", message_id="m1")) == {"reply": ["Done."]}
    assert (made, len(chat.history("t"))) == ([5], 4)
    assert "an id of its own" in str(fails(RunMismatchError, chat.send, "t", "Other", message_id="m1"))


def test_a_tool_knows_its_thread():
    whose = tool(lambda ctx: ctx.labels["thread"], name="whose", idempotent=True)
    assert (
        Chat(agent(call("whose"), lambda r: r.messages[-1].text, tools=[whose])).send("ann", "Hi").raw
        == "ann"
    )


def test_a_parked_turn_keeps_the_thread_busy_until_it_has_gone_on():
    made = []
    chat = Chat(agent(call("refund", amount=5), "Done.", "Bye.", tools=[refunding(made, review=Review())]))
    events = list(chat.stream("t", "Refund"))
    assert types(events) == ["task_started", "review", "output"]
    assert "waits for a review" in str(fails(RunBusyError, chat.send, "t", "Hello?"))
    Runs().decide(events[1].review.id, Decision.approve())
    fails(RunBusyError, chat.send, "t", "Hello?")
    assert chat.resume("t").raw == chat.resume(events[0].run_id).raw == "Done."
    assert (chat.send("t", "Thanks").raw, made) == ("Bye.", [5])


def test_a_worker_goes_on_with_an_approved_turn_and_its_history():
    clerk = agent("Hi.", call("refund", amount=5), "Done.", tools=[refunding([], review=Review())])
    chat = Chat(clerk)
    chat.send("t", "Hello")
    parked = chat.send("t", "Refund")
    Runs().decide(parked.pending_reviews[0].id, Decision.approve())
    worker = Worker(chat)
    with ThreadPoolExecutor() as pool:
        pool.submit(worker.run)
        try:
            assert list(Runs().follow(parked.run_id, wait=30))[-1].output.raw == "Done."
        finally:
            worker.stop()
    assert sent(clerk)[:2] == [("user", "Hello"), ("assistant", "Hi.")]


def test_the_advice_after_an_unknown_outcome_frees_the_thread():
    def refund() -> str:
        raise TimeoutError

    chat = Chat(agent(call("refund"), "It went through.", "Bye.", tools=[refund]))
    error = fails(OutcomeUnknownError, chat.send, "t", "Refund")
    assert str(error).endswith("then go on with chat.resume('t').")
    Runs().settle(error.run_id, done=True, result="receipt 9")
    chat.resume("t")
    assert chat.send("t", "Thanks").raw == "Bye."


def test_a_workflow_is_told_how_to_send_a_message_and_that_way_works():
    chat = Chat(agent("Hi."))

    def greet() -> str:
        return chat.send("t", "Hello").raw

    refusal = str(fails(WorkflowError, workflow(greet).run))
    assert "flow.call" in refusal
    assert "flow.run" not in refusal
    assert workflow(lambda flow: flow.call(greet), name="greeting").run().raw == "Hi."


def test_an_unsettled_turn_keeps_the_thread_busy():
    def refund() -> str:
        raise TimeoutError

    chat = Chat(clerk := agent(call("refund"), "It went through.", tools=[refund]))
    error = fails(OutcomeUnknownError, chat.send, "t", "Refund")
    assert "unknown outcome" in str(fails(RunBusyError, chat.send, "t", "Well?"))
    Runs().settle(error.run_id, done=True, result="receipt 9")
    Runs().cancel(error.run_id)
    chat.send("t", "Well?")
    assert ("tool", "receipt 9") in sent(clerk)


def test_of_messages_that_race_one_gets_the_turn():
    together, release = threading.Barrier(4, timeout=10), threading.Semaphore(0)
    hold = tool(
        lambda: release.acquire(timeout=10) and release.acquire(timeout=10) and release.acquire(timeout=10),
        name="hold",
    )
    clerk = agent(call("hold"), "ok", tools=[hold])

    def send(n):
        together.wait()
        try:
            return Chat(clerk).send("t", "Hello", message_id=f"m{n}").raw
        except RunBusyError:
            release.release()
            return "busy"

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(send, range(4))) == ["busy", "busy", "busy", "ok"]


def test_a_failed_turn_is_in_the_history_with_its_effects_and_can_no_longer_be_resumed():
    made = []
    chat = Chat(
        clerk := agent(call("refund", amount=5), http(401), "It was refunded.", tools=[refunding(made)])
    )
    error = fails(AgentExecutionError, chat.send, "t", "Refund", message_id="m1")
    chat.send("t", "Well?")
    assert sent(clerk)[1:4] == [
        ("assistant", "refund"),
        ("tool", "refunded"),
        (
            "assistant",
            '[This turn ended without a reply.]\n[Side effects of this turn: refund({"amount": 5}).]',
        ),
    ]
    failed = chat.history("t")[1]
    assert (failed.text, failed.exit_reason, [e.tool_name for e in failed.effects]) == (
        "",
        "error",
        ["refund"],
    )
    for go_on in chat.resume, Runs().request_resume:
        assert "later message" in str(fails(RunMismatchError, go_on, error.run_id))
    assert "later message" in Runs().get(error.run_id).next_step


def die_in_a_turn(store):
    calls = [call("refund", amount=5), call("die"), call("refund", amount=6)]
    Chat(agent(calls, tools=[refunding([]), tool(die, idempotent=True)]), store=store).send("t", "Refund")


def test_a_killed_turn_gives_way_to_the_next_message(fork):
    fork(die_in_a_turn, os.environ["DALSEGNO_STORE"]).exit_code()
    Chat(clerk := agent("Sorry.")).send("t", "Hello?")
    assert [text for role, text in sent(clerk) if role == "tool"] == [
        "refunded",
        *["Not run: the turn ended first."] * 2,
    ]
    assert Runs().list(status="interrupted") == []


def test_a_rolled_back_turn_says_so():
    chat = Chat(
        clerk := agent(
            call("refund", amount=5), "Done.", "No.", tools=[refunding([], undo=lambda result: None)]
        )
    )
    chat.pipeline.rollback(chat.send("t", "Refund").run_id)
    chat.send("t", "Is it refunded?")
    assert "since undone" in sent(clerk)[-2][1]


def test_what_a_guardrail_or_a_reviewer_kept_out_is_not_sent_later():
    options = {
        "input_guardrails": [lambda ctx: "No" if "attack" in ctx.inputs["text"] else None],
        "output_guardrails": [lambda out: "No" if "secret" in out.raw else None],
        "review": Review(),
        "reviewer": lambda _: Decision.edit("Edited."),
    }
    chat = Chat(clerk := agent("The secret.", "A draft.", "Bye."), **options)
    fails(GuardrailViolationError, chat.send, "t", "An attack")
    chat.send("t", "Hello")
    chat.send("t", "Thanks")
    assert sent(clerk) == [("user", "Hello"), ("assistant", "Edited."), ("user", "Thanks")]


def test_old_turns_are_dropped_and_labelled_when_they_do_not_fit():
    clerk = echo(lambda r: TOO_LONG if len(r.messages) > 9 else "ok")
    chat = Chat(clerk)
    assert not any(chat.send("t", f"m{n}").degraded for n in range(5))
    output = chat.send("t", "m5")
    assert (output.degraded, output.completed_outputs[0].recovery_path[-1]) == (True, "dropped_turns:3")
    assert [text for role, text in sent(clerk) if role == "user"] == ["m3", "m4", "m5"]
    output = chat.send("t", "m6")
    assert (output.degraded, output.usage.model_calls) == (True, 1)
    assert len(chat.history("t")) == 14


def test_an_old_large_result_is_clipped_before_any_turn_is_dropped():
    def respond(request):
        if sum(len(message.text) for message in request.messages) > 5_000:
            return TOO_LONG
        return call("dump") if request.messages[-1].text == "Dump" else "ok"

    dump = tool(lambda: "x" * 4_000, name="dump", idempotent=True)
    chat = Chat(clerk := Agent("Clerk", model=ScriptedModel(respond=respond), tools=[dump]))
    chat.send("t", "Dump")
    assert chat.send("t", "y" * 2_000).degraded
    assert sent(clerk)[0] == ("user", "Dump")


def test_a_deleted_turn_is_not_sent_and_the_gap_is_labelled():
    chat = Chat(clerk := echo())
    turns = [chat.send("t", text) for text in ("one", "two", "three")]
    Runs().delete(turns[1].run_id)
    assert chat.send("t", "four").degraded
    assert [text for role, text in sent(clerk) if role == "user"] == ["one", "three", "four"]


def test_prune_takes_a_thread_whole_or_not_at_all(clock):
    chat = Chat(echo(lambda r: http(401) if r.messages[-1].text == "fail" else "ok"))
    for thread in "old", "active", "stuck":
        fails(AgentExecutionError, chat.send, thread, "fail")
        chat.send(thread, "Hello")
    fails(AgentExecutionError, chat.send, "stuck", "fail")
    clock.advance(100)
    chat.send("active", "Again")
    assert Runs().prune(50, dry_run=True) == Runs().prune(50) == ["chat:old:1", "chat:old:2"]
    assert Runs().prune(50, resumable=True) == [f"chat:stuck:{n}" for n in (1, 2, 3)]
    assert len(chat.history("active")) == 6


def test_a_thread_takes_the_same_space_for_each_turn():
    chat = Chat(echo())
    for _ in range(30):
        chat.send("t", "word " * 20 + "!")
    with closing(sqlite3.connect(os.environ["DALSEGNO_STORE"])) as db:
        sizes = [size for (size,) in db.execute("SELECT sum(length(data)) FROM events GROUP BY run_id")]
    assert max(sizes) < min(sizes) + 30


@pytest.mark.parametrize(
    ("arguments", "options", "problem"),
    [
        (("t", " "), {}, "text"),
        ((7, "Hi"), {}, "thread"),
        (("t", "Hi"), {"files": ["scan.png"]}, "File(path)"),
        (("t", "Hi"), {"message_id": ""}, "message_id"),
    ],
)
def test_a_bad_message_is_refused_and_takes_no_turn(arguments, options, problem):
    assert problem in str(fails(ValidationError, Chat(echo()).send, *arguments, **options))
    assert Runs().list() == []


def test_an_unknown_thread_can_not_be_resumed():
    assert "has no thread" in str(fails(RunNotFoundError, Chat(echo()).resume, "t"))


@pytest.mark.parametrize(
    ("text", "files", "refusal"),
    [
        ("Look", [image()], http(400, "Could not process the image.")),
        ("poison", [], Failure("content_filter", "Blocked.")),
        ("long " * 5_000, [], TOO_LONG),
    ],
    ids=["file", "filtered", "long"],
)
def test_a_message_that_the_model_refused_spoils_no_later_turn(text, files, refusal):
    def respond(request):
        is_bad = any(m.files or "poison" in m.text or len(m.text) > 5_000 for m in request.messages)
        return refusal if is_bad else "ok"

    chat = Chat(clerk := echo(respond))
    chat.send("t", "I am Ann.")
    error = fails(AgentExecutionError, chat.send, "t", text, files=files)
    assert not chat.send("t", "Who am I?").degraded
    assert (sent(clerk)[0], "left out" in sent(clerk)[2][1]) == (("user", "I am Ann."), True)
    assert not Runs().get(error.run_id).needs_human_review


def test_a_result_that_no_reviewer_has_passed_is_not_sent_later():
    def salary() -> str:
        raise TimeoutError

    chat = Chat(clerk := agent(call("salary"), "Sorry.", tools=[tool(salary, review=Review(when="after"))]))
    error = fails(OutcomeUnknownError, chat.send, "t", "How much?")
    Runs().settle(error.run_id, done=True, result="90000")
    Runs().cancel(error.run_id)
    chat.send("t", "Well?")
    assert "90000" not in str(sent(clerk))


def test_a_turns_row_search_words_and_error_hide_an_earlier_turns_secret():
    secret = "plum-Orchard-42"

    def log_in(password: str) -> str:
        return "Welcome."

    def note(text: str) -> str:
        raise RuntimeError(f"Can't save {text}")

    steps = call("log_in", password=secret), "You are in.", "Hello.", call("note", text=secret)
    chat = Chat(agent(*steps, tools=[log_in, note]))
    chat.send("ann", "Log me in")
    chat.send("ann", f"Remember {secret} for me", labels={"hint": secret})
    error = fails(OutcomeUnknownError, chat.send, "ann", "Note it down")

    assert "Can't save [redacted]" in str(error)
    assert secret not in repr([chat.runs.list(), error.output.to_dict()])
    assert chat.runs.list(search="orchard") == []
    assert [run.run_id for run in chat.runs.list(search="remember")] == ["chat:ann:2"]


def test_a_message_whose_reply_was_blocked_stays_in_the_thread():
    clerk = agent("555-1", "555-2", "555-3", "Write to us.")
    chat = Chat(clerk, output_guardrails=[lambda output: "No numbers." if "555" in output.raw else None])
    fails(GuardrailViolationError, chat.send, "ann", "How do I reach you?")
    chat.send("ann", "Well?")

    assert clerk.model.requests[-1].messages[0].text == "How do I reach you?"


@pytest.mark.parametrize(("failures", "is_told"), [(1, False), (99, True)])
def test_a_later_turn_is_told_of_a_failed_call_that_may_have_taken_effect(failures, is_told):
    keys = []

    @tool(idempotent=True)
    def charge(ctx: Context, amount: int) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) <= failures:
            raise TimeoutError
        return "charged"

    clerk = agent(call("charge", amount=5), "That is all.", "Let me check.", tools=[charge])
    chat = Chat(clerk)
    chat.send("ann", "Pay")
    chat.send("ann", "Try again")

    last_reply = clerk.model.requests[-1].messages[-2].text
    assert ('may have taken effect: charge({"amount": 5})' in last_reply) is is_told


@pytest.mark.parametrize("fault", [TimeoutError(), ValueError(), Crash()], ids=["timeout", "bug", "crash"])
def test_a_later_turn_tries_a_call_in_doubt_with_its_key_and_a_new_one_with_another(fault):
    keys, faults = [], [fault]

    @tool(idempotent=True, recovery=Recovery.none())
    def charge(ctx: Context, amount: int) -> str:
        keys.append(ctx.idempotency_key)
        if faults:
            raise faults.pop()
        return "charged"

    clerk = echo(lambda r: call("charge", amount=5) if r.messages[-1].text == "Pay" else "So.")
    chat = Chat(replace(clerk, tools=[charge]))
    with suppress(Crash):
        assert chat.send("ann", "Pay").needs_human_review
    chat.send("ann", "Hello?")
    assert not chat.send("ann", "Pay").needs_human_review
    chat.send("ann", "Pay")
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("status", [400, 402])
def test_a_later_turn_gives_a_call_that_was_declined_a_new_key(status):
    keys = []

    @tool(idempotent=True)
    def charge(ctx: Context, amount: int) -> str:
        keys.append(ctx.idempotency_key)
        request = httpx2.Request("POST", "http://127.0.0.1")
        return httpx2.Response(status, request=request).raise_for_status().text

    chat = Chat(agent(*[call("charge", amount=5), "It was declined."] * 2, tools=[charge]))
    assert chat.send("ann", "Pay").needs_human_review is (status == 402)  # which counts as a spent quota
    chat.send("ann", "Now try my other card")
    assert len(set(keys)) == len(keys) == 2


def test_sending_a_message_again_does_not_take_back_a_cancel():
    made = []
    chat = Chat(agent(call("refund", amount=5), "Done.", tools=[refunding(made, review=Review())]))
    parked = chat.send("ann", "Refund", message_id="m")
    chat.runs.decide(parked.pending_reviews[0].id, Decision.approve())
    chat.runs.cancel(parked.run_id, by="manager")

    assert (chat.send("ann", "Refund", message_id="m").cause, made) == ("Cancelled by manager.", [])
    assert (chat.resume("ann").raw, made) == ("Done.", [5])


@pytest.mark.parametrize("turn", ["plain", "degraded", "parked", "approved"])
def test_a_step_that_returns_a_replys_text_has_the_turns_labels(turn):
    first = {"plain": "Hello.", "degraded": Failure("quota", "Spent.")}.get(turn, call("refund", amount=5))
    backup, refund = ScriptedModel("Hi."), refunding([], review=Review())
    chat = Chat(agent(first, "Done.", tools=[refund], fallback_models=[backup]))

    def say() -> str | None:
        output = chat.send("ann", "Hello")
        if turn == "approved":
            chat.runs.decide(output.pending_reviews[0].id, Decision.approve())
            output = chat.resume("ann")
        return output.raw

    output = workflow(lambda flow: flow.call(say), name="w").run()
    assert output.degraded is (turn in ("degraded", "parked"))
    assert any("'chat:ann:1' inside it" in each.message for each in output.failures) is output.degraded


def test_an_error_that_quotes_a_turns_error_names_its_thread():
    chat = Chat(agent(Failure("quota", "Spent.")))
    outer = solo(lambda: chat.send("ann", "Hello").raw)
    assert "That was in the thread 'ann'." in str(fails(OutcomeUnknownError, outer.run))


def test_a_chat_never_sees_another_chats_thread_by_accident():
    Chat(agent("You earn 5.", role="Payroll")).send("ann", "What do I earn?")
    seller = agent("Hello.", role="Seller")

    assert "Give each Chat its own name" in str(fails(RunMismatchError, Chat(seller).send, "ann", "Hi"))
    assert "colon" in str(fails(ValidationError, Chat, seller, name="chat:ann"))
    assert seller.model.requests == []
    assert Chat(seller, name="chat").send("ann", "Hi").run_id == "chat:ann:2"
