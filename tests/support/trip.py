"""A trip booking with two parallel branches, a delegate, two gates and three side effects.

    flight: search, book_flight, then a review  ─┐
                                                 ├─ a review, then pay ── summary
    hotel: the Manager's Clerk calls book_hotel ─┘

The stores in durability/fixtures hold runs of it, so its names, prompts and dependencies must stay.
"""

import os
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

from dalsegno import Agent, Context, Decision, Ensemble, OutcomeUnknownError, Review, StoreError, Task, tool
from dalsegno.journal.sqlite import SQLiteStore
from dalsegno.models import Reply
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.testing import ScriptedModel, call
from dalsegno.testing.script import USAGE

INPUTS = {"city": "Oslo"}
REVIEW_TIMEOUT = 3600
RECEIPTS = {"book_flight": "seat 12A", "book_hotel": "room 7", "pay": "receipt 99"}
UNDOS = {f"undo_{name}": name for name in RECEIPTS}
UNBROKEN = {
    "flight": "Booker: SK4 + seat 12A",
    "hotel": "Manager: Clerk: room 7",
    "pay": "receipt 99",
    "summary": "Writer: Booker: SK4 + seat 12A + Manager: Clerk: room 7 + receipt 99",
}
CALLS = {
    "Booker": [call("search", city="Oslo"), call("book_flight", flight="SK4")],
    "Manager": [call("delegate_to_clerk", task="Book a room")],
    "Clerk": [call("book_hotel", nights=2)],
    "Writer": [],
}


class World:
    """All that lies outside the pipeline. It is kept in a file, which outlives a killed process.

    `faults` maps a point, such as "enter pay" or "before pay call_started 1", to what happens there.
    """

    def __init__(self, folder, faults=None):
        self.store_path = Path(folder, "runs.db")
        self.faults = faults or {}
        self._ledger = Path(folder, "ledger")
        self._ledger.touch()

    def note(self, line):
        fd = os.open(self._ledger, os.O_WRONLY | os.O_APPEND)
        os.write(fd, f"{line}\n".encode())
        os.close(fd)

    def reach(self, point):
        self.note(point)
        return self.faults[point]() if point in self.faults else None

    def lines(self, *kinds):
        lines = self._ledger.read_text().splitlines()
        return [line for line in lines if not kinds or line.split()[0] in kinds]

    def names(self, kind):
        return [line.partition(" ")[2] for line in self.lines(kind)]

    @property
    def calls(self):
        """Every model turn and tool call that was begun."""
        return self.names("enter")

    @property
    def effects(self):
        return self.names("effect")

    def act(self, name, result, *, is_effect=True):
        self.reach(f"enter {name}")
        if is_effect:
            self.note(f"effect {name}")
        self.reach(f"leave {name}")
        return result


class WatchedStore(SQLiteStore):
    """Makes a point of each side of each write. Its name does not depend on how branches interleave."""

    def __init__(self, world, path=None):
        super().__init__(path or world.store_path)
        self._world = world
        self._seen = Counter()

    def append(self, append):
        if not append.rows:  # it only corrects the index
            return super().append(append)
        row = append.rows[0]
        task = next((name for name in UNBROKEN if f'"task":"{name}"' in row.data), "run")
        self._seen[task, row.type] += 1
        write = f"{task} {row.type} {self._seen[task, row.type]}"
        future = Future()
        try:
            self.reach(f"before {write}")
            is_written = super().append(append).result()
            self.reach(f"after {write}")
        except StoreError as error:
            future.set_exception(error)
        else:
            future.set_result(is_written)
        return future

    def reach(self, point):
        self._world.reach(point)


class CountingStore(SQLiteStore):
    """Makes a point of each side of each write, by its number."""

    def __init__(self, world):
        super().__init__(world.store_path)
        self._world, self._writes = world, 0

    def append(self, append):
        number = self._writes = self._writes + bool(append.rows)
        if append.rows:
            self._world.reach(f"before write {number}")
        written = super().append(append)
        if append.rows and written.result():
            self._world.reach(f"after write {number}")
        return written


def _model(world, name):
    """Answers from the request alone, and quotes each result, so any slip shows in the final output."""

    def respond(request):
        role = request.system.splitlines()[0].removeprefix("Your role: ")
        # A correction after an empty reply starts no new turn.
        messages = [m for m in request.messages if not m.text.startswith((NO_ANSWER, "[Your last reply"))]
        roles = [message.role for message in messages]
        turn = f"{role}-{roles.count('assistant') + 1}"
        if step := world.reach(f"enter {turn}" if name == "main" else f"enter {name}-{turn}"):
            return step
        since_asked = messages[len(roles) - roles[::-1].index("user") :]
        results = [message.text for message in since_asked if message.role == "tool"]
        calls = tuple(CALLS[role][len(results) :][:1])
        context = [part.splitlines()[-1] for part in request.messages[0].text.split("\n\n")[1:]]
        text = "" if calls else f"{role}: {' + '.join(results or context)}"
        return Reply(text, calls, USAGE, provider_data={"turn": turn})

    return ScriptedModel(respond=respond, name=name)


def trip(world, store=None, *, spare_model=False, **options):
    def effect(name, **more):
        def undo(result: str) -> None:
            assert result == RECEIPTS[name]
            world.act(f"undo_{name}", None)

        return tool(undo=tool(undo, name=f"undo_{name}"), **more)

    @tool(idempotent=True)
    def search(city: str) -> str:
        return world.act("search", "SK4", is_effect=False)

    @effect("book_flight")
    def book_flight(flight: str) -> str:
        return world.act("book_flight", RECEIPTS["book_flight"])

    @effect("book_hotel")
    async def book_hotel(nights: int) -> str:
        return world.act("book_hotel", RECEIPTS["book_hotel"])

    @effect("pay")
    def pay(ctx: Context) -> str:
        return world.act("pay", RECEIPTS["pay"])

    model, spares = _model(world, "main"), [_model(world, "spare")] * spare_model
    clerk = Agent(role="Clerk", goal="Book rooms", model=model, tools=[book_hotel], fallback_models=spares)
    manager = Agent(role="Manager", goal="Get a room", model=model, delegates=[clerk])
    booker = Agent(role="Booker", goal="Book flights", model=model, tools=[search, book_flight])
    writer = Agent(role="Writer", goal="Be brief", model=model)
    review = Review(timeout=REVIEW_TIMEOUT)
    tasks = [
        Task("Book a flight to {city}", name="flight", agent=booker, review=review),
        Task("Book a hotel in {city}", name="hotel", agent=manager),
        Task("Pay", name="pay", handler=pay, context=["flight", "hotel"], review=review),
        Task("Sum up", name="summary", agent=writer, context=["flight", "hotel", "pay"]),
    ]
    return Ensemble(name="trip", tasks=tasks, workflow="parallel", store=store or world.store_path, **options)


def approve(request):
    return Decision.approve()


def results(output):
    return {each.task_name: each.raw for each in output.completed_outputs}


def recorded_calls(events):
    """The calls whose results are in a journal, under the names that `World.calls` gives them."""
    turns = [event.data["provider_data"]["turn"] for event in events if event.type == "model_replied"]
    return turns + [event.data["tool"] for event in events if event.type == "call_finished"]


def settle_truthfully(runs, world, run_id="trip"):
    """Do as a person would who has looked at the world. Return the tools that they were asked about."""
    asked = runs.get(run_id).unsettled_calls
    for each in asked:
        if each.tool_name in world.effects:
            runs.settle(run_id, call_id=each.id, done=True, result=RECEIPTS.get(each.tool_name), by="ada")
        else:
            runs.settle(run_id, call_id=each.id, retry=True, by="ada")
    return [each.tool_name for each in asked]


def see_through(ensemble, world, run_id="trip"):
    """Run, approve and settle until the run is complete. Return its output, and the tools settled."""
    settled = []
    for _ in range(8):
        try:
            output = ensemble.run(INPUTS, run_id=run_id)
        except OutcomeUnknownError:
            settled += settle_truthfully(ensemble.runs, world, run_id)
            continue
        if output.is_complete:
            return output, settled
        for request in output.pending_reviews:
            ensemble.runs.decide(request.id, Decision.approve(), by="ada")
    raise AssertionError(f"The run does not come to its end: {ensemble.runs.get(run_id).cause}")
