"""SIGKILL on each side of every journal write, and inside every call."""

import signal
from collections import Counter

import pytest
from support.processes import die
from support.sizes import shares
from support.trip import (
    RECEIPTS,
    UNBROKEN,
    UNDOS,
    WatchedStore,
    World,
    recorded_calls,
    results,
    see_through,
    settle_truthfully,
    trip,
)

from dalsegno import Ensemble, ExitReason, OutcomeUnknownError, RunMismatchError, Runs, Status, Task, tool

BRANCHES = 2


def run_and_die(folder, point):
    world = World(folder, {point: die})
    see_through(trip(world, WatchedStore(world)), world)


def roll_back_and_die(folder, point):
    world = World(folder, {point: die})
    trip(world, WatchedStore(world)).rollback("trip")


def points_of(world):
    return world.lines("before", "after", "enter", "leave")


def world_for(point, tmp_path):
    folder = tmp_path / point.replace(" ", "-")
    folder.mkdir()
    return World(folder)


@pytest.mark.parametrize("share", shares(3))
@pytest.mark.parametrize("kind", ["before", "after", "enter", "leave"])
def test_a_run_killed_at_any_point_resumes_to_the_unbroken_result(kind, share, world, fork, tmp_path):
    unbroken, _ = see_through(trip(world, WatchedStore(world)), world)
    assert results(unbroken) == UNBROKEN
    assert len(world.lines("after")) >= 30  # the commits of the trip
    assert len(set(points_of(world))) == len(points_of(world))

    for point in world.lines(kind)[share]:
        broken = world_for(point, tmp_path)
        assert fork(run_and_die, broken.store_path.parent, point).exit_code() == -signal.SIGKILL, point
        check_resume(broken, point, unbroken, world.calls)


def check_resume(world, point, unbroken, unbroken_calls):
    runs = Runs(world.store_path)
    events = runs.events("trip") if runs.list() else []
    assert bool(events) == (point != "before run run_started 1"), point
    if events:
        left = runs.get("trip")
        assert left.status is not Status.RUNNING, point
        assert left.is_complete == (point == "after run run_finished 1"), point
        assert left.is_complete or (left.raw is None and left.cause and left.next_step), point
    recorded, made = set(recorded_calls(events)), len(world.calls)
    in_doubt = set(world.calls) & set(RECEIPTS) - recorded
    intended = {event.data["tool"] for event in events if event.type == "call_started"}

    output, settled = see_through(trip(world), world)

    assert (results(output), output.usage, output.degraded) == (UNBROKEN, unbroken.usage, False), point
    assert sorted(world.effects) == sorted(RECEIPTS), point
    assert not recorded & set(world.calls[made:]), point
    assert (Counter(world.calls) - Counter(unbroken_calls)).total() <= BRANCHES, point
    assert in_doubt <= set(settled) == intended - recorded, point
    assert runs.events("trip")[: len(events)] == events, point


def test_a_rollback_killed_at_any_point_undoes_each_effect_once(world, fork, tmp_path):
    see_through(trip(world), world)
    before = len(points_of(world))
    assert trip(world, WatchedStore(world)).rollback("trip").is_complete
    points = points_of(world)[before:]
    assert {f"leave {name}" for name in UNDOS} < set(points)

    for point in points:
        broken = world_for(point, tmp_path)
        ensemble = trip(broken)
        see_through(ensemble, broken)
        finished = [name for name in recorded_calls(ensemble.runs.events("trip")) if name in RECEIPTS]
        assert fork(roll_back_and_die, broken.store_path.parent, point).exit_code() == -signal.SIGKILL, point
        check_rollback(ensemble, broken, point, [f"undo_{name}" for name in reversed(finished)])


def check_rollback(ensemble, world, point, newest_first):
    in_doubt = [each.tool_name for each in ensemble.runs.get("trip").unsettled_calls]
    to_retry = [name for name in in_doubt if name not in world.effects]
    if point.startswith(("enter", "leave")):
        assert in_doubt == [point.split()[1]], point

    again = ensemble.rollback("trip")
    assert [failure.source for failure in again.failures] == [UNDOS[name] for name in in_doubt], point
    settle_truthfully(ensemble.runs, world)

    assert ensemble.rollback("trip").is_complete, point
    assert world.effects[len(RECEIPTS) :] == sorted(newest_first, key=to_retry.__contains__), point
    output = ensemble.runs.get("trip")
    assert (output.rolled_back, output.exit_reason) == (True, ExitReason.USER_EXIT_EARLY), point
    with pytest.raises(RunMismatchError):
        ensemble.resume("trip")


def charging(world):
    @tool(idempotent=True, undo=lambda result: world.act("refund", None))
    def charge() -> str:
        return world.act("charge", "receipt 99")

    return Ensemble(tasks=[Task("Charge", name="charge", handler=charge)], store=world.store_path)


def charge_and_die(folder):
    charging(World(folder, {"leave charge": die})).run(run_id="order")


def test_a_rollback_is_not_complete_while_a_killed_idempotent_call_may_stand(world, fork, tmp_path):
    assert fork(charge_and_die, tmp_path).exit_code() == -signal.SIGKILL

    try:
        is_complete = charging(world).rollback("order").is_complete
    except OutcomeUnknownError:
        is_complete = False
    assert is_complete == ("refund" in world.effects)
