"""Ctrl-C, SIGTERM and hung tools, in whole programs."""

import json
import signal

import pytest
from support.processes import PATIENCE, wait_for, wait_until
from support.trip import RECEIPTS, UNBROKEN, recorded_calls, results, see_through, trip

from dalsegno import OutcomeUnknownError, Runs, Status

PIPELINE = """
import asyncio, signal, sys
from support.processes import wait_for
from support.trip import INPUTS, World, approve, trip

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
world = World(".", {{{point!r}: lambda: wait_for(world, "go on")}})
ensemble = trip(world, reviewer=approve, max_concurrency=1)

if __name__ == "__main__" and sys.argv[1] == "run":
    ensemble.run(INPUTS, run_id="trip")
elif __name__ == "__main__":
    asyncio.run(ensemble.arun(INPUTS, run_id="trip"))
"""
DOORS = {
    "run": ["booking.py", "run"],
    "arun": ["booking.py", "arun"],
    "command": ["-m", "dalsegno", "run", "booking.py", "-i", "city=Oslo", "--run-id", "trip", "--json"],
}
SIGNALS = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])


@pytest.fixture
def interrupt(world, python, tmp_path):
    def start(door, point, number):
        (tmp_path / "booking.py").write_text(PIPELINE.format(point=point))
        program = python(*DOORS[door])
        wait_for(world, point)
        program.send_signal(number)
        return program

    return start


@SIGNALS
@pytest.mark.parametrize("door", DOORS)
def test_a_signal_inside_a_hung_tool_leaves_a_resumable_run(door, number, world, interrupt):
    program = interrupt(door, "enter search", number)
    printed, told = program.communicate(timeout=PATIENCE)

    assert program.returncode == (128 + number if door == "command" else -number), told
    if door == "command":
        assert json.loads(printed)["status"] == "interrupted"
        assert "dalsegno resume booking.py trip" in told
    runs = Runs(world.store_path)
    left = runs.get("trip")
    assert (left.status, left.exit_reason, left.failures) == (Status.INTERRUPTED, None, [])
    assert recorded_calls(runs.events("trip")) == ["Booker-1"]

    output, settled = see_through(trip(world), world)
    assert (results(output), settled) == (UNBROKEN, [])
    assert world.calls.count("Booker-1") == 1


@pytest.mark.parametrize(("door", "number"), [("run", signal.SIGINT), ("run", signal.SIGTERM)])
def test_a_signal_inside_an_effect_leaves_it_to_be_settled(door, number, world, interrupt):
    assert interrupt(door, "leave pay", number).wait(PATIENCE) == -number

    with pytest.raises(OutcomeUnknownError, match="'pay'"):
        trip(world).resume("trip")
    output, settled = see_through(trip(world), world)
    assert (results(output), settled) == (UNBROKEN, ["pay"])
    assert sorted(world.effects) == sorted(RECEIPTS)


@SIGNALS
def test_the_command_records_an_effect_that_finishes_just_after_the_signal(number, world, interrupt):
    program = interrupt("command", "leave pay", number)
    wait_until(lambda: Runs(world.store_path).get("trip").status is Status.INTERRUPTED)
    world.note("go on")

    assert program.wait(PATIENCE) == 128 + number
    assert "Writer-1" not in world.calls
    output, settled = see_through(trip(world), world)
    assert (results(output), settled) == (UNBROKEN, [])
    assert sorted(world.effects) == sorted(RECEIPTS)


HUNG = """
import asyncio, sys, threading
from dalsegno import Ensemble, Task, TaskExecutionError, tool

@tool(timeout=0.05, idempotent=sys.argv[2] == "read")
def hang() -> str:
    threading.Event().wait()

ensemble = Ensemble(tasks=[Task("Hang", name="hang", handler=hang)])
try:
    ensemble.run() if sys.argv[1] == "run" else asyncio.run(ensemble.arun())
except TaskExecutionError as error:
    print(error.failure.kind)
"""


@pytest.mark.parametrize(
    ("door", "sort", "kind"), [("run", "effect", "outcome_unknown"), ("arun", "read", "timeout")]
)
def test_a_hung_sync_tool_lets_the_process_exit(door, sort, kind, python):
    program = python("-c", HUNG, door, sort)

    assert program.communicate(timeout=PATIENCE) == (f"{kind}\n", "")
    assert program.returncode == 0
