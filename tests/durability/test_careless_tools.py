"""Careless tools, models that repeat themselves, and real kills, in any mix."""

import asyncio
import builtins
import json
import tempfile
from collections import Counter
from itertools import count
from urllib.error import HTTPError

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.pipelines import throw, while_handling
from support.processes import Child, die
from support.sizes import sizes
from support.trip import WatchedStore, World

from dalsegno import (
    Agent,
    Context,
    Decision,
    Done,
    Ensemble,
    Failure,
    NotDone,
    Recovery,
    Runs,
    Task,
    TaskExecutionError,
    tool,
)
from dalsegno.testing import FakeClock, ScriptedModel, call


class Declined(Exception):
    pass


def built_in(name):
    kind = getattr(builtins, name)
    return lambda: throw(kind.__new__(kind))


BUILT_IN = [
    n
    for n, v in vars(builtins).items()
    if isinstance(v, type) and issubclass(v, Exception) and "Group" not in n
]
ANY_TIME = {
    **{name: built_in(name) for name in [*BUILT_IN, "SystemExit"]},
    **{
        f"HTTP {n}": lambda n=n: throw(HTTPError("", n, "No", {}, None))
        for n in (302, 400, 401, 402, 429, 503)
    },
    "cancelled": lambda: throw(asyncio.CancelledError()),
    "bad JSON": lambda: json.loads("{"),
    "a ladder": lambda: Recovery(attempts=2).call(throw, Failure("rate_limit", "Wait.")),
    "a group": lambda: throw(ExceptionGroup("", [Declined()])),
    "declined after a timeout": lambda: while_handling(TimeoutError(), Declined()),
    "its own timeout": lambda: throw(Failure("timeout", "Slow.")),
    "a kill": die,
}
HONEST_ONLY_BEFORE = {
    "declined": lambda: throw(Declined()),
    **{kind: lambda kind=kind: throw(Failure(kind, "No.")) for kind in ("rate_limit", "auth", "bad_request")},
}
FAULTS = ANY_TIME | HONEST_ONLY_BEFORE

any_time = st.sampled_from(BUILT_IN) | st.sampled_from([name for name in ANY_TIME if name not in BUILT_IN])
attempts = st.one_of(
    st.none(),
    st.tuples(st.sampled_from(["before", "after"]), any_time),
    st.tuples(st.just("before"), st.sampled_from(list(HONEST_ONLY_BEFORE))),
)
plots = st.fixed_dictionaries(
    {
        "replies": st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=3), min_size=1, max_size=4),
        "attempts": st.lists(attempts, max_size=5),
        "sort": st.sampled_from(["plain", "async", "verified", "keyed"]),
        "has_fallback": st.booleans(),
    }
)


class MortalWorld(World):
    def __init__(self, folder, dies_at=None):
        super().__init__(folder)
        self._points, self._dies_at = count(1), dies_at

    def reach(self, point):
        if next(self._points) == self._dies_at:
            die()


def pipeline(world, plot):
    def act(order, key):
        attempt = len(world.lines("attempt"))
        world.note("attempt")
        when, fault = [*plot["attempts"][attempt:], None][0] or (None, None)
        if when == "before":
            FAULTS[fault]()
        if plot["sort"] != "keyed" or key not in world.names("key"):  # only that provider knows keys
            world.note(f"effect {order}\nkey {key}")
        if when == "after":
            FAULTS[fault]()
        return f"paid {order}"

    def pay(ctx: Context, order: str = "fee") -> str:
        return act(order, ctx.idempotency_key)

    async def pay_async(ctx: Context, order: str = "fee") -> str:
        return act(order, ctx.idempotency_key)

    def look_up(order):
        return Done(f"paid {order}") if order in world.effects else NotDone()

    payment = tool(
        pay_async if plot["sort"] == "async" else pay,
        name="pay",
        refusals=[Declined],
        idempotent=plot["sort"] == "keyed",
        verify=look_up if plot["sort"] == "verified" else None,
        fallback=pay if plot["has_fallback"] else None,
    )

    def respond(request):
        orders = [*plot["replies"], None][sum(message.role == "assistant" for message in request.messages)]
        return [call("pay", order=order) for order in orders] if orders else "All is paid."

    clerk = Agent("Clerk", model=ScriptedModel(respond=respond), tools=[payment])
    tasks = [Task("Pay the orders", agent=clerk), Task("Pay the fee", handler=payment)]
    return Ensemble(tasks, store=WatchedStore(world), reviewer=lambda _: Decision.reject("It is paid."))


def go_on(folder, plot, dies_at):
    """One process's life. First it settles, as a person who has read the bank's statement."""
    world = MortalWorld(folder, dies_at)
    runs = Runs(world.store_path)
    for unsettled in runs.get("r").unsettled_calls if runs.list() and plot["sort"] != "verified" else ():
        order = unsettled.arguments["order"]
        how = {"done": True, "result": f"paid {order}"} if order in world.effects else {"retry": True}
        runs.settle("r", call_id=unsettled.id, **how)
    with FakeClock():
        try:
            pipeline(world, plot).run(run_id="r")
        except TaskExecutionError as error:
            assert ("Side effects" in str(error)) == bool(error.output.effects)  # noqa: PT017


def see_plot_through(plot, kills):
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder)
        runs = Runs(world.store_path)
        for dies_at in [*kills, *[None] * (len(plot["attempts"]) + 1)]:
            child = Child(go_on, folder, plot, dies_at)
            if child.exit_code() == 0:
                child.result()
            child.end()
            assert set(Counter(world.effects).values()) <= {1}
            if runs.list(exit_reason="completed"):
                break
        output = runs.get("r")
        assert output.is_complete
        named = [effect.arguments["order"] for effect in output.effects]
        assert set(named) <= set(world.effects)
        if (
            plot["sort"] != "keyed"
        ):  # a keyed call that failed after its effect is told as failed, and degrades
            assert named == world.effects
        if not output.degraded:
            assert sorted(named) == sorted(world.effects) == sorted({"fee"}.union(*plot["replies"]))


@pytest.mark.parametrize("examples", sizes(15, 60))
def test_no_effect_happens_twice_and_no_clean_run_leaves_work_undone(examples):
    @given(plots, st.lists(st.integers(1, 30), max_size=3))
    @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    def check(plot, kills):
        see_plot_through(plot, kills)

    check()
