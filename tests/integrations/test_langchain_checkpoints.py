"""A `create_agent` with the middleware and a checkpointer, outside a workflow."""

import asyncio
import os
import re
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core import tools as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command, interrupt
from starlette.testclient import TestClient
from support.command import forked
from support.processes import die
from support.sizes import thorough

from dalsegno import (
    Done,
    Failure,
    NotDone,
    OutcomeUnknownError,
    RunMismatchError,
    Runs,
    StoreError,
    ToolExecutionError,
    ValidationError,
    tool,
)
from dalsegno.dashboard import create_app
from dalsegno.integrations.langchain import RecoveryMiddleware

pytestmark = pytest.mark.usefixtures("clock")

QUESTION = {"messages": [("user", "Pay")]}
THREAD = {"configurable": {"thread_id": "1"}}


class Payer(BaseChatModel):
    """Pays `times` times, always under one call id, and then repeats the last result."""

    amount: int = 5
    times: int = 1
    _llm_type = "payer"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        is_paid = all(isinstance(each, ToolMessage) for each in messages[::-2][: self.times])
        asked = [] if is_paid else [{"id": "call_0", "name": "pay", "args": {"amount": self.amount}}]
        reply = AIMessage(messages[-1].text * is_paid, tool_calls=asked)
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Shop:
    """`pay` notes each attempt, and then meets the next fault."""

    def __init__(self, *faults, saver=None, store=None, **options):
        self.paid, self.model, faults = [], Payer(), list(faults)

        @lc.tool
        def pay(amount: float, runtime: ToolRuntime):
            """Pay."""
            self.paid.append(amount)
            fault = faults.pop(0) if faults else None
            if isinstance(fault, Exception):
                raise fault
            return (fault and fault(runtime)) or f"receipt-{len(self.paid)}"

        middleware = [RecoveryMiddleware(tools=[tool(pay, **options)], store=store)]
        self.agent = create_agent(
            self.model, [pay], middleware=middleware, checkpointer=saver or InMemorySaver()
        )


@pytest.fixture(params=["sync", thorough("async")])
def ask(request):
    def ask(shop, given, config=THREAD, **options):
        method = shop.agent.invoke if request.param == "sync" else shop.agent.ainvoke
        state = method(given, config, **options)
        return (state if request.param == "sync" else asyncio.run(state))["messages"][-1].text

    return ask


def in_a_command(runtime):
    return Command(update={"messages": [ToolMessage("receipt-1", tool_call_id=runtime.tool_call_id)]})


@pytest.mark.parametrize("first", [None, in_a_command])
def test_going_on_from_any_checkpoint_repeats_nothing(ask, first):
    shop = Shop(first)
    answers = [ask(shop, QUESTION), ask(shop, QUESTION)]
    for state in [*shop.agent.get_state_history(THREAD)]:
        answers.append(ask(shop, None, state.config))
    assert (answers, shop.paid) == (["receipt-1", *["receipt-2"] * 6, *["receipt-1"] * 5], [5, 5])


def test_calls_that_may_repeat_are_each_made_once(ask):
    shop = Shop(allow_repeats=True)
    shop.model.times = 2
    ask(shop, QUESTION)
    assert (ask(shop, None, [*shop.agent.get_state_history(THREAD)][-1].config), shop.paid) == (
        "receipt-2",
        [5, 5],
    )


def test_equal_ids_of_threads_messages_and_calls_do_not_make_two_requests_one(ask):
    question, shops = {"messages": [HumanMessage("Pay", id="1")]}, [Shop(), Shop()]
    for shop in shops:
        ask(shop, question)
    shop.agent.checkpointer.delete_thread("1")
    ask(shop, question)
    shop.agent.update_state(THREAD, {"messages": "Again"}, as_node="__start__")
    ask(shop, None)
    assert [shop.paid for shop in shops] == [[5], [5, 5, 5]]


@pytest.mark.parametrize(
    ("settlement", "expected"),
    [({"done": True, "result": "R-1"}, ("R-1", [5])), ({"retry": True}, ("receipt-2", [5, 5]))],
)
def test_an_unknown_outcome_waits_for_a_person(ask, settlement, expected):
    shop = Shop(TimeoutError())
    with pytest.raises(OutcomeUnknownError, match=r"dalsegno settle lc-.*invoke\(None, config\)") as caught:
        ask(shop, QUESTION)
    with pytest.raises(OutcomeUnknownError):
        ask(shop, None)
    (run,) = Runs().list(need="settling")
    assert (run.run_id, run.labels["thread_id"]) == (caught.value.run_id, "1")

    Runs().settle(run.run_id, **settlement)
    assert (ask(shop, None), shop.paid) == expected
    assert Runs().get(run.run_id).is_complete


def test_durability_exit_is_refused_before_a_side_effect(ask):
    shop = Shop()
    with pytest.raises(ValidationError, match='durability="exit"'):
        ask(shop, QUESTION, durability="exit")
    assert shop.paid == []


def test_an_unknown_outcome_holds_a_call_that_is_worded_differently(ask):
    shop = Shop(TimeoutError())
    with pytest.raises(OutcomeUnknownError) as first:
        ask(shop, QUESTION)
    shop.model.amount = 6
    with pytest.raises(OutcomeUnknownError) as second:
        ask(shop, None, [*shop.agent.get_state_history(THREAD)][1].config)
    assert (shop.paid, second.value.run_id) == ([5], first.value.run_id)


def test_verify_is_not_asked_about_a_call_with_a_twin(ask):
    shop = Shop(TimeoutError(), TimeoutError(), verify=lambda amount: Done(amount))
    assert ask(shop, QUESTION) == "5.0"
    with pytest.raises(OutcomeUnknownError, match="identical call"):
        ask(shop, QUESTION)


def test_a_tool_that_was_out_of_service_is_tried_again(ask):
    shop = Shop(Failure("auth", "No."))
    with pytest.raises(ToolExecutionError, match=r"then go on from the checkpoint"):
        ask(shop, QUESTION)
    assert ask(shop, None) == "receipt-2"


def test_an_interrupt_in_a_tool_is_no_unknown_outcome(ask):
    shop = Shop(*[lambda _: interrupt("Sure?") + interrupt("Really?")] * 3)
    for given in (QUESTION, Command(resume="Yes. "), Command(resume="Really.")):
        answer = ask(shop, given)
    assert ask(shop, None, [*shop.agent.get_state_history(THREAD)][2].config) == answer == "Yes. Really."
    assert len(shop.paid) == 3


def test_two_callers_that_go_on_at_once_make_one_effect():
    is_inside, go_on = threading.Event(), threading.Event()
    shop = Shop(lambda _: is_inside.set() or (go_on.wait(20) and None))
    shop.agent.invoke(QUESTION, THREAD, interrupt_before=["tools"])
    config = shop.agent.get_state(THREAD).config
    with ThreadPoolExecutor() as pool:
        both = [pool.submit(shop.agent.invoke, None, config) for _ in "ab"]
        is_inside.wait(20)
        time.sleep(0.15)
        go_on.set()
    assert ([each.result()["messages"][-1].text for each in both], shop.paid) == (["receipt-1"] * 2, [5])


def test_a_result_that_is_too_large_to_record_is_no_unknown_outcome(monkeypatch):
    monkeypatch.setattr("dalsegno.spec.data.MAX_TEXT", 1_000)
    receipt = str([*range(500)])
    shop = Shop(lambda _: receipt)
    assert shop.agent.invoke(QUESTION, THREAD)["messages"][-1].text == receipt
    again = shop.agent.invoke(None, [*shop.agent.get_state_history(THREAD)][2].config)
    last = again["messages"][-1]
    assert ("left out" in last.text, last.response_metadata["dalsegno"]["degraded"]) == (True, True)
    assert shop.paid == [5]


def test_cancelling_the_calls_run_keeps_the_result():
    shop = Shop(lambda runtime: Runs().cancel(Runs().list()[0].run_id) and None)
    with suppress(ToolExecutionError):  # unless the run ends before it sees the cancel
        shop.agent.invoke(QUESTION, THREAD)
    assert (shop.agent.invoke(None, THREAD)["messages"][-1].text, shop.paid) == ("receipt-1", [5])


class SlowSaver(InMemorySaver):
    def put(self, *arguments):
        time.sleep(0.03)
        return super().put(*arguments)


def test_a_side_effect_waits_for_the_checkpoint_that_holds_its_call():
    shop = Shop(lambda _: shop.agent.get_state(THREAD).next[0], saver=SlowSaver())
    assert shop.agent.invoke(QUESTION, THREAD)["messages"][-1].text == "tools"


def test_a_checkpointer_that_saves_nothing_stops_the_side_effect(monkeypatch):
    monkeypatch.setattr("dalsegno.integrations.langchain.checkpoints.PATIENCE", 0.01)
    monkeypatch.setattr(SlowSaver, "put", lambda self, config, *_: config)
    shop = Shop(saver=SlowSaver())
    with pytest.raises(StoreError, match="has not saved"):
        shop.agent.invoke(QUESTION, THREAD)
    assert not shop.paid


def test_a_subagent_records_its_own_side_effects():
    inner = Shop()
    clerk = inner.agent.copy({"checkpointer": None})
    outer = Shop(lambda _: clerk.invoke(QUESTION)["messages"][-1].text)
    assert outer.agent.invoke(QUESTION, THREAD)["messages"][-1].text == "receipt-1"
    assert [run.exit_reason for run in Runs().list()] == ["completed"] * 2


def test_nothing_is_written_without_a_checkpointer_or_a_side_effect():
    assert Shop().agent.copy({"checkpointer": None}).invoke(QUESTION)["messages"][-1].text == "receipt-1"
    Shop(idempotent=True).agent.invoke(QUESTION, THREAD)
    assert not Path(os.environ["DALSEGNO_STORE"]).parent.exists()


def shop_on_disk(folder, *faults, **options):
    saver = SqliteSaver(sqlite3.connect(folder / "checkpoints.db", check_same_thread=False))
    return Shop(*faults, saver=saver, store=folder / "runs.db", **options)


def killed_inside(folder):
    shop_on_disk(folder, lambda _: die()).agent.invoke(QUESTION, THREAD)


def test_after_a_kill_the_outcome_is_unknown_until_verify_knows(fork, tmp_path):
    assert fork(killed_inside, tmp_path).exit_code() == -signal.SIGKILL
    with pytest.raises(OutcomeUnknownError, match=r"--store \S+runs.db --done"):
        shop_on_disk(tmp_path).agent.invoke(None, THREAD)
    shop = shop_on_disk(tmp_path, verify=lambda amount: Done("R-1") if amount == 5 else NotDone())
    assert (shop.agent.invoke(None, THREAD)["messages"][-1].text, shop.paid) == ("R-1", [])


def test_nobody_is_told_to_resume_a_calls_run_or_to_wait_for_a_worker(tmp_path):
    store = str(tmp_path / "calls.db")
    shop, runs = Shop(TimeoutError(), store=store), Runs(store)
    with pytest.raises(OutcomeUnknownError) as caught:
        shop.agent.invoke(QUESTION, THREAD)
    run_id, token = caught.value.run_id, "a-token-for-this-test"
    browser = TestClient(create_app(runs, token=token), base_url="http://127.0.0.1:8347")
    browser.get("/", params={"token": token})

    misleading = r"(?i)resume the run|dalsegno resume|for a resume|worker (take|for|here)|>queued<"

    def check():
        shown = "".join(attrgetter("stdout", "stderr")(forked(["show", run_id, "--store", store])))
        page = browser.get(f"/run?id={run_id}").text
        for text in runs.get(run_id).next_step, shown, page:
            assert "agent.invoke(None," in text
            assert not re.search(misleading, text)

    check()
    runs.settle(run_id, done=True, result="Paid.")
    check()
    assert runs.list()[0].need is None
    with pytest.raises(RunMismatchError, match="No worker"):
        runs.request_resume(run_id)
