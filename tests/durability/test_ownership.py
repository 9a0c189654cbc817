"""One owner at a time, among real processes."""

import asyncio
import os
import signal
import threading
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from support.processes import die, wait_for, wait_until
from support.trip import (
    INPUTS,
    RECEIPTS,
    UNBROKEN,
    WatchedStore,
    World,
    approve,
    results,
    see_through,
    settle_truthfully,
    trip,
)

from dalsegno import Ensemble, OutcomeUnknownError, RunBusyError, Runs, Status, Task
from dalsegno.engine.program import ResumeOptions


def start_together(world, count):
    world.note("ready")
    wait_until(lambda: len(world.lines("ready")) == count)


def race(folder, count):
    """The winner stays inside `pay` until all the others have been refused."""
    world = World(folder)
    world.faults["enter pay"] = partial(wait_until, lambda: len(world.lines("refused")) == count - 1)
    ensemble = trip(world, reviewer=approve)
    start_together(world, count)
    for _ in range(2):  # first against the others' claims, then against the owner that they made
        with suppress(RunBusyError):
            return results(ensemble.run(INPUTS, run_id="trip"))
    return world.note("refused")


def run_and_die(folder, point):
    world = World(folder, {point: die})
    trip(world, WatchedStore(world), reviewer=approve).run(INPUTS, run_id="trip")


@pytest.mark.parametrize("state", ["new", "submitted", "parked", "killed"])
def test_of_twenty_processes_that_resume_at_once_one_runs(state, world, fork, tmp_path):
    if state == "submitted":
        trip(world).submit(INPUTS, run_id="trip")
    elif state == "parked":
        assert trip(world).run(INPUTS, run_id="trip").status is Status.WAITING
    elif state == "killed":
        assert fork(run_and_die, tmp_path, "after pay task_started 1").exit_code() == -signal.SIGKILL

    racers = [fork(race, tmp_path, 20) for _ in range(20)]

    assert [outcome for racer in racers if (outcome := racer.result())] == [UNBROKEN]
    assert set(Counter(world.calls).values()) == {1}
    types = [event.type for event in Runs(world.store_path).events("trip")]
    assert (types.count("run_started"), types.count("run_resumed")) == (1, int(state != "new"))


def run_and_freeze(folder, point):
    def freeze():
        world.note("frozen")
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    world = World(folder, {point: freeze})
    ensemble = trip(world, WatchedStore(world), reviewer=approve, max_concurrency=1)
    try:
        return results(ensemble.run(INPUTS, run_id="trip"))
    except RunBusyError as error:
        return str(error)


def frozen_at(point, world, fork):
    child = fork(run_and_freeze, world.store_path.parent, point)
    wait_for(world, "frozen")
    return child


def thaw(child):
    def has_ended():
        child.send(signal.SIGCONT)  # again and again, since the first may come before the stop
        return child.has_answered

    wait_until(has_ended)
    return child.result()


@pytest.mark.parametrize("point", ["enter Clerk-1", "before pay call_started 1", "enter pay"])
def test_a_frozen_owner_is_never_run_over(point, world, fork, clock):
    owner = frozen_at(point, world, fork)
    ensemble, calls = trip(world, reviewer=approve), world.calls
    clock.advance(10 * 365 * 86400)

    assert ensemble.runs.get("trip").status is Status.RUNNING
    for attempt in (
        partial(ensemble.resume, retry_unknown=True),
        partial(ensemble.runs.settle, retry=True),
        ensemble.rollback,
        ensemble.runs.delete,
    ):
        with pytest.raises(RunBusyError, match=f"process {owner.pid}"):
            attempt("trip")
    assert ensemble.runs.prune(0, resumable=True) == []
    assert world.calls == calls

    assert thaw(owner) == UNBROKEN
    assert sorted(world.effects) == sorted(RECEIPTS)


def test_a_dead_owner_is_seen_at_once(world, fork):
    owner = frozen_at("enter Writer-1", world, fork)
    owner.send(signal.SIGKILL)
    owner.exit_code()

    assert Runs(world.store_path).get("trip").status is Status.INTERRUPTED
    assert results(trip(world).resume("trip")) == UNBROKEN


def take_over(ensemble):
    return asyncio.run(ensemble.runner().run("trip", None, ResumeOptions(take_over=True)))


@pytest.mark.parametrize(
    "point",
    [
        "enter Booker-2",
        "leave search",
        "before hotel call_started 1",
        "before pay call_started 1",
        "before run run_finished 1",
    ],
)
def test_an_owner_that_was_taken_over_writes_nothing_and_starts_no_effect(point, world, fork):
    old_owner = frozen_at(point, world, fork)
    ensemble = trip(world, reviewer=approve)
    assert results(take_over(ensemble)) == UNBROKEN
    events, calls = ensemble.runs.events("trip"), world.calls

    assert "taken over" in thaw(old_owner)
    assert ensemble.runs.events("trip") == events
    assert world.calls == calls
    assert sorted(world.effects) == sorted(RECEIPTS)


def test_taking_over_from_inside_an_effect_asks_for_it_to_be_settled(world, fork):
    old_owner = frozen_at("leave book_flight", world, fork)
    ensemble = trip(world, reviewer=approve)
    with pytest.raises(OutcomeUnknownError):
        take_over(ensemble)

    assert "taken over" in thaw(old_owner)
    assert world.effects == ["book_flight"]
    settle_truthfully(ensemble.runs, world)
    assert results(ensemble.resume("trip")) == UNBROKEN
    assert sorted(world.effects) == sorted(RECEIPTS)


def test_an_owner_taken_over_between_its_intent_and_its_effect_does_not_make_it(world, fork):
    old_owner = frozen_at("after pay call_started 1", world, fork)
    ensemble = trip(world, reviewer=approve)
    with pytest.raises(OutcomeUnknownError):
        take_over(ensemble)
    assert see_through(ensemble, world)[1] == ["pay"]

    assert "taken over" in thaw(old_owner)
    assert sorted(world.effects) == sorted(RECEIPTS)


def run_several(folder, store, number):
    world = World(folder)
    ensemble = trip(world, store)
    start_together(world, 8)
    for each in range(4):
        see_through(ensemble, world, f"trip-{number}-{each}")
        ensemble.runs.list()


def test_eight_processes_create_and_share_one_store(world, fork, tmp_path):
    store = tmp_path / "not" / "there" / ".dalsegno" / "runs.db"
    for child in [fork(run_several, tmp_path, store, number) for number in range(8)]:
        child.result()

    runs = Runs(store)
    assert [results(runs.get(run.run_id)) for run in runs.list()] == [UNBROKEN] * 32
    assert Counter(world.effects) == dict.fromkeys(RECEIPTS, 32)


def create_stores(folder, number, count):
    for each in range(count):
        (folder / str(each)).mkdir(exist_ok=True)
        world = World(folder / str(each))
        ensemble = Ensemble(tasks=[Task("Add", name="add", handler=lambda c: 1)], store=world.store_path)
        start_together(world, 8)
        ensemble.runs.list()
        ensemble.run(run_id=f"run-{number}")


def test_the_race_to_create_a_store_has_no_loser(fork, tmp_path):
    for child in [fork(create_stores, tmp_path, number, 10) for number in range(8)]:
        child.result()

    for each in range(10):
        assert len(Runs(tmp_path / str(each) / "runs.db").list(exit_reason="completed")) == 8


FORKING_SERVER = """
import os, sys
from support.processes import wait_for
from support.trip import INPUTS, World, approve, trip

world = World(".")
ensemble = trip(world, reviewer=approve, max_concurrency=1)
ensemble.submit(INPUTS, run_id="trip")
if os.fork():
    wait_for(world, "enter search")
    sys.exit()
world.faults["enter search"] = lambda: wait_for(world, "parent gone")
try:
    world.note(f"child {ensemble.resume('trip').exit_reason}")
except BaseException as error:
    world.note(f"child {type(error).__name__}")
os._exit(0)  # as a multiprocessing worker does
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_keeps_its_work_when_its_parent_closes_the_store(world, python):
    assert python("-c", FORKING_SERVER).wait() == 0
    world.note("parent gone")
    wait_until(lambda: world.lines("child"))

    assert world.lines("child") == ["child completed"]
    assert results(Runs(world.store_path).get("trip")) == UNBROKEN
