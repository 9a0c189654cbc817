"""A replay makes a tool's changes to an agent's deps or context again, or else says that it can't."""

import asyncio
import gc
import random
import re
import sqlite3
import subprocess
import sys
import threading
import uuid
import weakref
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import MagicMock, Mock
from zoneinfo import ZoneInfo

import agents
import httpx
import pytest
from integrations.openai_agents_support import model
from pydantic import AnyUrl, BaseModel, Field, PrivateAttr, RootModel, field_validator
from pydantic_ai import RunContext
from support.processes import environment, wait_until
from support.pydantic_agents import agent_at
from support.workflows import Crash, crash_once

from dalsegno import Done, File, OutcomeUnknownError, RunMismatchError, Runs, WorkflowError, tool, workflow
from dalsegno.integrations.openai_agents import durable
from dalsegno.testing import ScriptedServer, call
from dalsegno.workflows.external.context_changes.watch import Watch

both = pytest.mark.parametrize("framework", ["pydantic-ai", "openai-agents"])


def respond(request):
    """Each word of the user's is a call."""
    words, done = request.messages[0].text.split(), sum(each.role == "tool" for each in request.messages)
    return call("act", who=words[done]) if done < len(words) else "Done."


@pytest.fixture
def server():
    with ScriptedServer(respond=respond) as server:
        yield server


def runner(server, change, framework="pydantic-ai", idempotent=()):
    """Return `run(prompt, context)` for an agent whose tool calls `change(context, who)`."""

    async def do(context, who):
        if asyncio.iscoroutine(work := change(context, who)):
            await work
        return "ok"

    if framework == "pydantic-ai":

        async def act(ctx: RunContext, who: str) -> str:
            return await do(ctx.deps, who)

        agent = agent_at(server, act, idempotent=idempotent)
        return lambda prompt, context: agent.run(prompt, deps=context)

    @agents.function_tool(name_override="act")
    async def act_on(ctx: agents.RunContextWrapper, who: str) -> str:
        return await do(ctx.context, who)

    clerk = durable(agents.Agent("Clerk", model=model(server), tools=[act_on]), idempotent=idempotent)
    return lambda prompt, context: agents.Runner.run(clerk, prompt, context=context)


class Job:
    """A workflow that runs an agent, crashes, and on its resume has one more side effect."""

    def __init__(self, run, make, *prompts, run_id="r"):
        self.contexts, self.effects, self.run_id = [], [], run_id
        crash = crash_once()

        def ship() -> None:
            self.effects.append("ship")

        async def job(flow):
            self.contexts.append(context := make())
            await asyncio.gather(*(run(prompt, context) for prompt in prompts or ["ann"]))
            crash()
            await flow.call(ship)

        self.workflow = workflow(job)
        with pytest.raises(Crash):
            self.workflow.run(run_id=run_id)

    def resume(self, **options):
        return self.workflow.resume(self.run_id, **options)

    def waived(self):
        """Return the message of the error that stops a resume until its calls are waived."""
        with pytest.raises(RunMismatchError) as raised:
            self.resume()
        assert self.effects == []
        assert (self.resume(waive=raised.value.unreached_calls).degraded, self.effects) == (True, ["ship"])
        return str(raised.value)

    def restored(self):
        assert (self.resume().degraded, self.effects) == (False, ["ship"])
        return self.contexts[-1]


class Colour(Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: Decimal


class Price(BaseModel, extra="allow"):
    cents: int
    note: str = ""
    _seen: list = PrivateAttr(default_factory=list)

    @field_validator("cents")
    @classmethod
    def in_cents(cls, value):
        return value * 100


class Names(RootModel[list[str]]):
    pass


@dataclass(frozen=True, slots=True)
class Line:
    on: date


@dataclass
class Order:
    name: str
    paid: bool = False


@dataclass
class Books:
    unpaid: Any = field(default_factory=list)
    paid: list = field(default_factory=list)
    total: int = 0
    other: Any = None


class Receipt:
    def __init__(self, who):
        self.who = who


def put(make):
    return lambda books, who: setattr(books, "other", make())


def pay(books, who):
    books.unpaid.remove(who)
    books.paid.append(who)
    books.total += 1


# What comes back


@both
@pytest.mark.parametrize("make", [dict, SimpleNamespace])
def test_values_keep_their_types_without_annotations(server, framework, make):
    values = [
        *(
            Decimal("1.50"),
            date(2026, 1, 1),
            time(9),
            timedelta(1, 2, 3),
            uuid.UUID(int=1),
            Path("a"),
            b"\xff",
        ),
        *(datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")), datetime.now(UTC)),
        *({1}, frozenset({1}), (1, [2]), {1: 2, (3, 4): 5}, {"$type": "set", "$held": 0}, float("inf")),
        *(Counter("aab"), OrderedDict(b=1, a=2), SimpleNamespace(a=[1])),
        *(Colour.RED, Point(1, Decimal(2)), Line(date(2026, 1, 1)), Names(["a"]), AnyUrl("http://a.test/")),
        Price(cents=2, more=Decimal(1)),
    ]

    def fields_of(context):
        return context if make is dict else vars(context)

    run = runner(server, lambda context, _: fields_of(context).update(values=deepcopy(values)), framework)
    restored = fields_of(Job(run, make).restored())["values"]
    assert (restored, repr(restored)) == (values, repr(values))
    assert restored[-1].model_dump(exclude_unset=True) == {"cents": 200, "more": Decimal(1)}


def test_a_file_comes_back(server):
    pdf = b"%PDF-1.4 receipt"
    assert Job(runner(server, put(lambda: File(data=pdf, name="a.pdf"))), Books).restored().other.data == pdf


def pay_from_a_set():
    names = {"ann", "bob", "cy", "dee", "eve", "fay", "gus"}
    with ScriptedServer(respond=respond) as server:
        run = runner(server, pay)

        async def job(flow):
            await run("ann", books := Books(names))
            print(*sorted(books.unpaid))
            await flow.review("Pay the rest?")

        workflow(job).run(run_id="r")


def test_a_set_is_changed_again_in_a_process_with_another_hash_seed():
    code = f"import {Path(__file__).stem} as tests; tests.pay_from_a_set()"
    for seed in "12":
        options = {"env": environment() | {"PYTHONHASHSEED": seed}, "cwd": Path(__file__).parent}
        printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120, **options)
        assert printed.splitlines()[-1] == "bob cy dee eve fay gus"


@both
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_runs_whose_tools_overlap_may_share_a_context_or_its_lists(server, framework, is_wrapped):
    barrier = asyncio.Barrier(3)

    async def pay_together(books, who):
        await barrier.wait()
        pay(books, who)

    agent = runner(server, pay_together, framework)

    def run(prompt, books):
        return agent(prompt, Books(books.unpaid, books.paid) if is_wrapped else books)

    job = Job(run, lambda: Books(["ann", "bob", "cy", "dee"]), "ann", "bob", "cy")
    assert job.restored() == job.contexts[0]
    assert job.contexts[0].unpaid == ["dee"]


def test_runs_that_share_a_context_do_not_record_each_others_changes(server):
    barrier, books, is_first = asyncio.Barrier(2), Books(["ann", "bob"]), True

    async def pay_together(books, who):
        await barrier.wait()
        pay(books, who)
        await barrier.wait()

    agent = runner(server, pay_together)

    @workflow
    async def job(who: str):
        await agent(who, books)
        assert not is_first

    async def run_both():
        runs = (job.arun({"who": who}, run_id=who) for who in ("ann", "bob"))
        await asyncio.gather(*runs, return_exceptions=True)

    asyncio.run(run_both())
    assert "bob" not in str(Runs().store.read("ann"))
    is_first = False
    assert (job.resume("ann").degraded, sorted(books.paid)) == (False, ["ann", "bob"])

    books = Books(["ann", "bob"])  # as in a new process
    assert (job.resume("bob").degraded, books.paid) == (True, [])


def test_a_call_may_take_back_what_an_overlapping_one_did(server):
    begun, is_set = asyncio.Event(), asyncio.Event()

    async def switch(books, who):
        if who == "off":
            begun.set()
        await (begun if who == "on" else is_set).wait()
        books.total = int(who == "on")
        asyncio.get_running_loop().call_later(0.05, is_set.set)

    assert Job(runner(server, switch), Books, "on", "off").restored().total == 0


def test_what_the_function_changes_while_a_call_runs_is_neither_doubled_nor_missed(server):
    begun, ended = asyncio.Event(), asyncio.Event()

    async def wait(books, who):
        if who == "slow":
            begun.set()
        await (ended if who == "slow" else begun).wait()

    agent = runner(server, wait)

    async def run(prompt, books):
        await agent(prompt, books)
        if prompt == "quick":
            books.paid.append(books.unpaid.pop())
            books.total += 1
            ended.set()

    job = Job(run, lambda: Books([{"id": 1}]), "slow", "quick")
    assert job.restored() == Books([], [{"id": 1}], 1)


def test_a_random_default_matters_only_if_the_tool_replaces_it(server):
    class Stamped(BaseModel):
        paid: bool = False
        version: uuid.UUID = Field(default_factory=uuid.uuid4)

    assert Job(runner(server, lambda deps, _: setattr(deps, "paid", True)), Stamped).restored().paid
    job = Job(runner(server, lambda deps, _: setattr(deps, "version", uuid.uuid4())), Stamped, run_id="s")
    with pytest.raises(RunMismatchError, match=r"'version'.* another value(.|\n)*random id from a step"):
        job.resume()


def test_each_kind_of_collection_is_changed_in_place(server):
    def make():
        return [deque([1, 2], 2), OrderedDict(a=1, b=2), defaultdict(list), {1, 2}, Price(cents=1), [1, 2, 3]]

    def change(deps, _):
        deps[0].append(3)
        deps[1].move_to_end("a")
        deps[2]["a"].append(1)
        deps[3].symmetric_difference_update({2, 3})
        deps[4].note, deps[4].more = "due", 1
        deps[5][1] = 0

    job = Job(runner(server, change), make)
    assert job.restored() == job.contexts[0] != make()


def test_an_item_is_found_in_a_list_that_has_another_order(server):
    orders = [[{"name": "b"}, {"name": "a"}], [{"name": "a"}, {"name": "b"}]]
    job = Job(runner(server, lambda deps, _: deps[0].update(paid=True)), orders.pop)
    assert job.restored() == [{"name": "b"}, {"name": "a", "paid": True}]


def take_next(books, _):
    books.other = order = books.unpaid.pop(0)
    order.paid = True
    books.paid += [order, new := Order("new")]
    books.total = {"latest": new}


def test_objects_are_changed_in_place_and_stay_shared(server):
    orders = []

    def make():
        orders[:] = Order("a"), Order("b")
        return Books([*orders])

    books = Job(runner(server, take_next), make).restored()
    assert [each.paid for each in orders] == [True, False]
    assert books.other is books.paid[0] is orders[0]
    assert books.total["latest"] is books.paid[1]


def test_a_class_that_is_defined_in_a_function_is_found(server):
    @dataclass
    class Ticket:
        books: Books
        _notes: list = field(default_factory=list)

    books = Job(runner(server, lambda books, _: setattr(books, "other", Ticket(books))), Books).restored()
    assert (type(books.other), books.other._notes) == (Ticket, [])
    assert books.other.books is books


@both
def test_the_data_of_an_object_that_has_a_connection_is_restored(server, framework):
    class Ledger:
        def __init__(self):
            self._lock, self.http, self.receipts = threading.Lock(), http_client(), []

        def add(self, who):
            with self._lock:
                self.receipts.append((who, self.http.get("http://127.0.0.1/").status_code))

        def close(self): ...

    run = runner(server, lambda deps, who: deps["ledger"].add(who), framework)
    assert Job(run, lambda: {"ledger": Ledger()}).restored()["ledger"].receipts == [("ann", 200)]


def test_a_class_may_gain_a_field_with_a_default(server, monkeypatch):
    job = Job(runner(server, put(lambda: Line(date(2026, 1, 1)))), Books)

    @dataclass
    class Longer:
        on: date
        tags: list = field(default_factory=list)

    monkeypatch.setitem(vars(sys.modules[Line.__module__]), "Line", Longer)
    assert job.restored().other == Longer(date(2026, 1, 1), [])


@pytest.mark.parametrize(
    "older",
    [
        lambda _: {"paid": {"was": "0" * 32, "value": ["ann"]}},
        lambda call_id: {"$changes": [{"id": "a-0", "call": call_id, "edits": [{"path": [], "op": "set"}]}]},
    ],
)
def test_a_change_in_an_earlier_versions_form_stops_a_replay(server, monkeypatch, older):
    end = Watch.__exit__

    def end_as_before(watch, *_):
        end(watch)
        watch.changes = older(watch._call_id)

    with monkeypatch.context() as patch:
        patch.setattr(Watch, "__exit__", end_as_before)
        job = Job(runner(server, pay), lambda: Books(["ann"]))
    assert "an earlier version" in job.waived()


# A context that outlives an execution


@both
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_same_objects_get_no_change_twice_and_keep_those_of_other_runs(server, framework, is_wrapped):
    books, run = Books(["ann", "bob", "cy", "dee"]), runner(server, pay, framework)

    def make():
        return Books(books.unpaid, books.paid) if is_wrapped else books

    first, second = Job(run, make, "ann bob"), Job(run, make, "cy", run_id="s")
    assert (first.restored().total, second.restored().total) == ((2, 1) if is_wrapped else (3, 3))
    assert (books.unpaid, books.paid) == (["dee"], ["ann", "bob", "cy"])


def test_a_change_is_not_made_again_to_the_item_that_has_moved_up(server):
    books = Books([Order("a"), Order("b")])
    Job(runner(server, take_next), lambda: books).restored()
    assert (books.unpaid, len(books.paid)) == ([Order("b")], 2)


def test_a_change_is_made_again_to_what_the_function_has_reset(server):
    books = Books()

    def reset():
        books.paid.clear()
        books.other = Order("a")
        return books

    def change(books, who):
        books.paid.append(who)
        books.other.paid = True

    assert Job(runner(server, change), reset).restored() == Books(paid=["ann"], other=Order("a", paid=True))


def test_a_replay_does_not_overwrite_another_runs_change(server):
    shared, run = [Books(["ann", "bob", "cy"])], runner(server, pay)
    job = Job(run, lambda: shared[0])
    shared[0] = books = Books(["ann", "bob", "cy"])  # as after a restart
    Job(run, lambda: books, "bob", run_id="s")
    with pytest.raises(RunMismatchError, match=r"'unpaid'.* another value by now"):
        job.resume()
    assert (books.unpaid, books.paid, job.effects) == (["ann", "cy"], ["bob", "ann"], [])


def test_a_replay_does_not_overwrite_what_a_new_call_has_changed_first(server):
    executions = []

    def change(books, who):
        books.total += 1

    run, crash = runner(server, change, idempotent=["act"]), crash_once()

    async def job(flow):
        executions.append(books := Books())
        if len(executions) > 1:
            await run("bob", books)
        await run("ann", books)
        crash()
        await flow.call(print)

    with pytest.raises(Crash):
        workflow(job).run(run_id="r")
    with pytest.raises(RunMismatchError, match=r"'total'.* another value by now"):
        workflow(job).resume("r")


@pytest.mark.parametrize("order", ["rs", "sr"])
def test_runs_that_share_a_list_and_a_dict_resume_in_any_order_after_a_restart(server, order):
    def note(books, who):
        books.paid.append("mail")
        books.other[who] = True

    lists, entries, run = [[]], [{}], runner(server, note)

    def make():
        return Books(paid=lists[0], other=entries[0])

    jobs = {"r": Job(run, make, "ann"), "s": Job(run, make, "bob", run_id="s")}
    lists[0], entries[0] = [], {}
    for run_id in order:
        jobs[run_id].restored()
    assert (lists, entries) == ([["mail", "mail"]], [{"ann": True, "bob": True}])


def test_a_context_is_not_kept_after_its_run(server):
    job = Job(runner(server, pay), lambda: Books(["ann"]))
    kept = weakref.ref(job.restored())
    job.contexts.clear()
    wait_until(lambda: (gc.collect(), kept())[1] is None)  # the run's threads may still be returning


# What can't be restored


@both
@pytest.mark.parametrize("idempotent", [[], ["act"]])
def test_a_lost_change_stops_the_next_side_effect_until_it_is_waived(server, framework, idempotent):
    job = Job(runner(server, put(lambda: bytearray(2)), framework, idempotent), Books)
    with pytest.raises(RunMismatchError, match=r"'act' changed in 'other' .* is not data") as raised:
        job.resume()
    assert job.effects == []
    assert f"waive={list(raised.value.unreached_calls)}" in str(raised.value)
    assert (job.resume(waive=raised.value.unreached_calls).degraded, job.effects) == (True, ["ship"])


@pytest.mark.parametrize(
    "make", [lambda: Receipt("ann"), lambda: defaultdict(lambda: 0), lambda: "caf\udce9"]
)
def test_a_new_value_that_is_not_data_stops_a_replay(server, make):
    assert "is not data" in Job(runner(server, put(make)), Books).waived()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: array("d", [0.0] * 100_000), lambda values: values.__setitem__(7, 1.0)),
        (lambda: random.Random(1), lambda dice: dice.random()),
    ],
)
def test_a_change_inside_an_array_or_the_like_stops_a_replay(server, make, change):
    run = runner(server, lambda books, _: change(books.other))
    assert "'other'" in Job(run, lambda: Books(other=make())).waived()
    same = Books(other=make())
    Job(run, lambda: same, run_id="same").restored()
    Job(runner(server, pay), lambda: Books(["ann"], other=make()), run_id="unchanged").restored()


class Card(BaseModel):
    number: str = Field("", exclude=True)
    _pin: str = PrivateAttr("")
    _patterns: dict = PrivateAttr(default_factory=dict)


@pytest.mark.parametrize(
    "change",
    [
        lambda books, _: setattr(books.other, "number", "open-sesame"),
        lambda books, _: setattr(books.other, "_pin", "open-sesame"),
        lambda books, _: books.other._patterns.update({"open-sesame": 1}),
        lambda books, _: books.paid.append(Card(number="open-sesame")),
        lambda books, _: setattr(books, "_note", "open-sesame"),
    ],
)
def test_a_private_attribute_is_not_stored_and_is_lost(server, change):
    assert "private" in Job(runner(server, change), lambda: Books(other=Card())).waived()
    assert "open-sesame" not in str(Runs().store.read("r"))


def test_a_private_cache_of_patterns_degrades_a_replay_and_does_not_stop_it(server):
    job = Job(runner(server, lambda card, who: card._patterns.update({who: re.compile(who)})), Card)
    assert (job.resume().degraded, job.effects) == (True, ["ship"])


@dataclass(frozen=True)
class Services:
    http: httpx.Client
    region: str = "eu"


@pytest.mark.parametrize("is_verified", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_settled_call_has_lost_its_changes_unless_nothing_can_change(server, is_verified, is_frozen):
    charged, shipped = [], []

    @tool(verify=(lambda who: Done("ok")) if is_verified else None)
    def act(ctx: RunContext, who: str) -> str:
        charged.append(who)
        raise TimeoutError

    def ship() -> None:
        shipped.append(1)

    agent = agent_at(server)
    agent.tool(act)

    @workflow
    async def job(flow):
        await agent.run("ann", deps=Services(http_client()) if is_frozen else Books())
        await flow.call(ship)

    if not is_verified:
        with pytest.raises(OutcomeUnknownError):
            job.run(run_id="r")
        Runs().settle("r", done=True, result="ok")
    output = job.run(run_id="r")
    assert output.degraded is not is_frozen
    assert any("the call was settled" in each.message for each in output.failures) is not is_frozen
    assert (charged, shipped) == (["ann"], [1])


def test_a_stored_name_imports_nothing(server, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    stranger = dataclass(type("Stranger", (), {}))
    stranger.__module__ = "colorsys"
    job = Job(runner(server, put(stranger)), Books)
    stranger.__qualname__ = "Renamed"
    assert "Stranger is unknown" in job.waived()
    assert "colorsys" not in sys.modules


def test_a_lost_change_degrades_a_run_that_has_no_more_side_effects(server):
    run, crash = runner(server, put(lambda: bytearray(2))), crash_once()

    async def job():
        await run("ann", Books())
        crash()

    with pytest.raises(Crash):
        workflow(job).run(run_id="r")
    assert "'other'" in str(workflow(job).resume("r").failures)


@pytest.mark.parametrize("make", [lambda: bytearray(2), lambda: {"password": "open-sesame"}])
def test_the_same_context_has_lost_nothing(server, make):
    books = Books(other=make())
    Job(runner(server, put(make)), lambda: books).restored()


@pytest.mark.parametrize(
    "change",
    [
        lambda books, _: books.paid.append({"who": "ann", "password": "open-sesame"}),
        lambda books, _: books.paid.append({1: "ann", "password": "open-sesame"}),
        lambda books, _: books.paid.append(f"https://a.test/{books.api_key}"),
        lambda books, _: books.other.update({books.api_key: 1}),
    ],
)
def test_data_with_a_secret_in_it_is_not_stored_and_is_lost(server, change):
    job = Job(runner(server, change), lambda: SimpleNamespace(paid=[], other={}, api_key="open-sesame"))
    with pytest.raises(RunMismatchError, match=r"in '(paid|other)' .* a secret"):
        job.resume()
    assert "open-sesame" not in str(Runs().store.read("r"))


def test_a_connection_that_a_tool_puts_in_a_field_degrades_a_replay_and_does_not_stop_it(server):
    job = Job(runner(server, put(httpx.HTTPTransport)), Books)
    assert (job.resume().degraded, job.effects) == (True, ["ship"])


class Api:
    """Connects and logs in when it is first used."""

    def __init__(self):
        self.is_ready, self.token, self._connection = False, None, None

    def get(self, _):
        self.is_ready, self.token, self._connection = True, "open-sesame", http_client()


def test_a_client_that_has_logged_in_is_left_to_do_so_again(server):
    job = Job(runner(server, lambda books, _: books.other.get("/")), lambda: Books(other=Api()))
    assert (job.resume().degraded, job.effects, job.contexts[-1].other.is_ready) == (True, ["ship"], False)


def http_client():
    reply = httpx.Response(200, headers={"set-cookie": "session=open-sesame"})
    return httpx.Client(transport=httpx.MockTransport(lambda _: reply))


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: Books(other=MagicMock()), lambda books, who: books.other.charge(who)),
        (lambda: Books(other=http_client()), lambda books, _: books.other.get("http://127.0.0.1/")),
        (lambda: Books(other=http_client()), put(http_client)),
        (http_client, lambda client, _: client.get("http://127.0.0.1/")),
        (lambda: {"db": sqlite3.connect(":memory:")}, lambda deps, _: deps["db"].close()),
    ],
)
def test_a_clients_internals_are_neither_recorded_nor_missed(server, make, use):
    Job(runner(server, use), make).restored()
    assert "$edits" not in str(Runs().store.read("r"))


@pytest.mark.parametrize(
    "change",
    [
        lambda deps, _: deps.api_keys.update(bank="open-sesame"),
        lambda deps, _: setattr(deps.credentials, "other", "open-sesame"),
        lambda deps, _: deps.credentials.paid.append("open-sesame"),
    ],
)
def test_what_is_put_inside_a_secret_field_is_not_stored(server, change):
    job = Job(runner(server, change), lambda: SimpleNamespace(api_keys={}, credentials=Books()))
    assert "open-sesame" not in str(Runs().store.read("r"))
    assert (job.resume().degraded, job.effects) == (True, ["ship"])


def test_a_list_that_is_loaded_afresh_keeps_what_others_have_added_since(server):
    saved = []

    def pay_and_save(books, who):
        books.paid.append(who)
        saved[:] = books.paid

    job = Job(runner(server, pay_and_save), lambda: Books(paid=[*saved]), "ann bob")
    saved.append("cy")
    assert job.restored().paid == ["ann", "bob", "cy"]


def test_a_cache_whose_entries_expire_when_they_are_read_fails_no_call(server):
    class Expiring(dict):
        def __iter__(self):
            return iter(self.keys())

        def __getitem__(self, key):
            del self[key]
            raise KeyError(key)

    Job(
        runner(server, lambda books, who: books.other.update({who: 1})), lambda: Books(other=Expiring())
    ).restored()


def test_a_large_context_in_one_run_holds_up_no_other_run(server):
    is_read, may_go_on = threading.Event(), threading.Event()

    class Slow(list):
        def __iter__(self):
            is_read.set()
            assert may_go_on.wait(30)
            return super().__iter__()

    agent = runner(server, pay)

    @workflow
    async def job(is_slow: bool):
        books = Books(["ann"], other=[[[[[[[Slow()]]]]]]] if is_slow else None)
        await agent("ann", books)
        return books.paid

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(job.run, {"is_slow": True})
        assert is_read.wait(30)
        assert (job.run({"is_slow": False}).parsed, slow.done()) == (["ann"], False)
        may_go_on.set()
    assert slow.result().parsed == ["ann"]


def test_one_change_among_many_rows_is_all_that_is_stored(server):
    run = runner(server, lambda rows, _: rows[1_234].update(paid=True))
    rows = Job(run, lambda: [{"id": n, "tags": ["unread"]} for n in range(5_000)]).restored()
    assert [row["id"] for row in rows if row.get("paid")] == [1_234]
    assert "unread" not in str(Runs().store.read("r"))


@pytest.mark.parametrize("make", [Mock, MagicMock])
def test_a_mock_as_the_context_stops_no_resume(server, make):
    Job(runner(server, lambda bank, who: bank.charge(who)), make).restored()


@pytest.mark.parametrize(
    ("at_first", "change", "newer"),
    [
        ({"other": {}}, lambda books, who: books.other.update(ann="due"), {"other": {"ann": "paid"}}),
        ({"total": 0}, lambda books, _: setattr(books, "total", 1), {"total": 5}),
        ({"paid": []}, lambda books, who: setattr(books, "paid", [who]), {"paid": ["ann", "bob"]}),
        ({"unpaid": ["ann", "bob"]}, lambda books, who: books.unpaid.remove(who), {"unpaid": ["cy"]}),
        ({"paid": []}, lambda books, _: books.paid.append("due"), {"paid": ["paid"]}),
    ],
)
def test_a_store_that_is_loaded_afresh_is_never_put_back(server, at_first, change, newer):
    saved = [at_first]
    job = Job(runner(server, change), lambda: Books(**deepcopy(saved[-1])))
    saved.append(newer)
    assert "another value by now" in job.waived()
    assert job.contexts[-1] == job.contexts[-2] == Books(**newer)

    saved.append(at_first)
    job = Job(runner(server, change), lambda: Books(**deepcopy(saved[-1])), run_id="s")
    saved.append(vars(job.contexts[0]))
    assert job.restored() == job.contexts[0]


@pytest.mark.parametrize("make", [lambda: deque([1], 3), lambda: defaultdict(list, a=[1])])
def test_a_new_deque_or_defaultdict_is_restored(server, make):
    job = Job(runner(server, lambda deps, who: deps.update(kept=make())), dict)
    assert repr(job.restored()["kept"]) == repr(make())


def test_text_written_to_a_buffer_degrades_a_replay(server):
    job = Job(runner(server, lambda deps, who: deps["report"].write(who)), lambda: {"report": StringIO()})
    assert "StringIO is not data" in job.resume().failures[-1].message


def test_a_secret_from_deep_in_deps_is_not_recorded_in_a_change(server):
    def log(deps, who):
        deps["log"].append(f"GET /v1/{deps['settings'].api_key}")

    job = Job(runner(server, log), lambda: {"settings": SimpleNamespace(api_key="plum-orchard-7"), "log": []})
    assert "secret" in job.waived()
    assert "plum-orchard" not in str(Runs().store.read("r"))


def test_a_tokens_expiry_is_not_restored_without_it(server):
    @dataclass
    class Shop:
        access_token: str | None = None
        expires_at: float = 0
        refund_issued: bool = False

    def order(shop, who):
        shop.access_token, shop.expires_at, shop.refund_issued = uuid.uuid4().hex, 3600, True

    job = Job(runner(server, order), Shop)
    assert job.resume().degraded
    assert job.contexts[-1] == Shop(refund_issued=True)


def test_what_other_code_appends_while_a_tool_runs_is_not_doubled(server):
    lists, crash = [], crash_once()
    begun, noted = threading.Event(), threading.Event()

    async def add(cart, who):
        begun.set()
        await asyncio.to_thread(noted.wait)
        cart.append(who)

    run = runner(server, add)

    @workflow
    async def job(flow):
        lists.append(cart := [])
        working = asyncio.create_task(run("ann", cart))
        await flow.call(tool(begun.wait, name="wait", idempotent=True), key="begun")
        cart.append("note")
        noted.set()
        await working
        crash()

    with pytest.raises(Crash):
        job.run(run_id="r")
    assert (job.resume("r").degraded, lists) == (False, [["note", "ann"]] * 2)


def with_child(run, context_of, depth=1, fails=False):
    seen, crash = [], crash_once()

    @workflow
    async def fill(flow, depth: int) -> None:
        await (flow.run(fill, {"depth": depth - 1}) if depth > 1 else run("ann bob", context_of(flow.deps)))
        if fails:
            raise KeyError("bug")

    @workflow
    async def job(flow):
        with suppress(WorkflowError):
            await flow.run(fill, {"depth": depth})
        await flow.call(tool(lambda: None, idempotent=True), key="look")
        crash()
        await flow.call(lambda: seen.append([*flow.deps["cart"]]), key="ship")

    return job, seen


@both
@pytest.mark.parametrize(("depth", "fails"), [(1, False), (2, False), (1, True)])
def test_what_an_ended_child_changed_in_deps_stops_a_replay_with_new_deps(server, framework, depth, fails):
    run = runner(server, lambda context, who: context[0].append(who), framework)
    (job, seen), deps = with_child(run, lambda deps: [deps["cart"]], depth, fails), {"cart": []}
    with pytest.raises(Crash):
        job.run(run_id="r", deps=deps)
    with pytest.raises(RunMismatchError, match="Have the child return"):
        job.resume("r", deps={"cart": []})
    assert (job.resume("r", deps=deps).degraded, seen) == (fails, [["ann", "bob"]])


def test_a_childs_own_context_does_not(server):
    job, seen = with_child(runner(server, lambda cart, who: cart.append(who)), lambda deps: [])
    with pytest.raises(Crash):
        job.run(run_id="r", deps={"cart": []})
    assert (job.resume("r", deps={"cart": []}).degraded, seen) == (False, [[]])
