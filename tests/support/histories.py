"""Runs with much to look into."""

from contextlib import contextmanager, suppress
from threading import Event, Thread

from dalsegno import Agent, Chat, Ensemble, Failure, File, Task, TaskExecutionError, Usage, tool
from dalsegno.models import Finish, Reply
from dalsegno.testing import FakeClock, ScriptedModel, call
from support.files import PNG
from support.processes import PATIENCE

BLOCKED = "The card is VISA-QUUX"
MARKUP = "<img src=x onerror=alert(1)> [bold]\x1b[31m"


@tool(idempotent=True)
def ledger(order: str, password: str = "") -> str:
    """Read an order's ledger."""
    if order == "A-404":
        raise Failure("bad_request", "No such order.")
    return "entry, " * 3000 + "the last entry"


def no_cards(output):
    return "It has a card number." if "QUUX" in output.raw else None


def wrong_answer(store=None):
    clerk = Agent("Clerk", model=ScriptedModel("It was sent on Monday.", name="small"))
    model = ScriptedModel(
        call("ledger", order="A-404", password="plum-orchard-42"),
        call("ledger", order="A-1002"),
        call("delegate_to_clerk", task="When was it sent?"),
        BLOCKED,
        f"Refund it. {MARKUP}",
        name="main",
    )
    lead = Agent("Lead", goal="Serve {customer}", model=model, tools=[ledger], delegates=[clerk])
    task = Task("Settle the claim in {scan}.", name="claim", agent=lead, output_guardrails=[no_cards])
    inputs = {"customer": "Ada Okoro", "scan": File(data=PNG, name="scan.png")}
    Ensemble([task], name="claims", store=store).run(inputs, run_id="wrong")


def three_days(store=None):
    """A task that fails on two days, once after a reply that was cut off and paid for, and then for good."""
    tiny = Usage(model_calls=1, input_tokens=8, output_tokens=2, cost=0.000016)
    model = ScriptedModel(
        Reply("Cut", usage=tiny, finish=Finish.FILTERED),
        call("ledger", order="A-1"),
        Failure("quota", "Spent."),
        Failure("quota", "Spent."),
    )
    ensemble = Ensemble(
        [Task("Audit.", name="audit", agent=Agent("Auditor", model=model, tools=[ledger]))], store=store
    )
    with FakeClock() as clock:
        for day in range(3):
            with suppress(TaskExecutionError):
                ensemble.resume("days") if day else ensemble.run(run_id="days")
            clock.advance(86_400)


@contextmanager
def slow_read(store=None):
    begun, may_end = Event(), Event()

    @tool(idempotent=True)
    def archive(shelf: str) -> str:
        begun.set()
        may_end.wait(PATIENCE)
        return "Found."

    reader = Agent("Reader", model=ScriptedModel(call("archive", shelf="B-7"), "Done."), tools=[archive])
    ensemble = Ensemble([Task("Read.", name="read", agent=reader)], store=store)
    thread = Thread(target=ensemble.run, kwargs={"run_id": "slow"})
    thread.start()
    try:
        assert begun.wait(PATIENCE)
        yield
    finally:
        may_end.set()
        thread.join()


def closed_turn(store=None):
    chat = Chat(
        Agent("Host", model=ScriptedModel(Failure("quota", "Spent."), "Hello.")), name="c", store=store
    )
    with suppress(TaskExecutionError):
        chat.send("t", "Anyone there?")
    chat.send("t", "Hello?")


def long_run(turns, store=None):
    @tool(idempotent=True)
    def page(number: int) -> str:
        return f"Page {number}. " + "text " * 1000

    model = ScriptedModel(*(call("page", number=n) for n in range(turns)), "Done.")
    reader = Agent("Reader", model=model, tools=[page], max_iterations=turns + 1)
    Ensemble([Task("Read the book.", name="read", agent=reader)], store=store).run(run_id="long")
