"""One thread's sync calls share an event loop, so an async client works from run to run."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from support.pipelines import fails
from support.processes import wait_until

from dalsegno import Ensemble, OutcomeUnknownError, Task, workflow
from dalsegno.runtime import loop_threads
from dalsegno.testing import FakeClock


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A loaded machine must not pass for a stuck loop."""
    monkeypatch.setattr(loop_threads, "STUCK", 60)


def doing(handler):
    return Ensemble([Task("Do", handler=handler)])


def noting(loops):
    async def note():
        loops.append(asyncio.get_running_loop())

    return doing(note)


def in_a_thread(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def test_run_map_and_stream_share_their_threads_loop():
    ensemble = noting(loops := [])
    ensemble.run()
    list(ensemble.map([{"n": 1}, {"n": 2}]))
    next(event for event in ensemble.stream() if event.type == "output")
    ensemble.run()
    assert loops == [loops[0]] * 5


def test_a_run_inside_an_open_map_has_a_loop_of_its_own():
    ensemble = noting(loops := [])
    for _ in ensemble.map([{}]):
        ensemble.run()
    ensemble.run()
    assert loops[0] is loops[2] is not loops[1]
    wait_until(loops[1].is_closed)


def test_a_sync_workflow_keeps_its_thread_until_the_caller_ends():
    marks, seen = threading.local(), []

    @workflow
    def count() -> None:
        marks.runs = getattr(marks, "runs", 0) + 1
        seen.append(marks.runs)

    in_a_thread(lambda: [count.run() for _ in range(5)])
    assert seen == [1, 2, 3, 4, 5]


def test_a_loop_closes_when_its_thread_ends_though_an_error_is_kept():
    loops = []

    async def fail():
        loops.append(asyncio.get_running_loop())
        raise KeyError

    errors = [in_a_thread(lambda: fails(OutcomeUnknownError, doing(fail).run)) for _ in range(5)]
    wait_until(lambda: [loop.is_closed() for loop in loops] == [True] * len(errors))


def test_a_runs_leftover_tasks_are_cancelled_before_the_next_run():
    left, seen = [], []

    async def leave():
        seen.append([task.cancelled() for task in left])
        left.append(asyncio.create_task(asyncio.Event().wait()))

    doing(leave).run()
    doing(leave).run()
    assert seen == [[], [True]]


@pytest.mark.parametrize("how", ["blocks", "ignores its cancel"])
def test_a_loop_with_a_stuck_task_is_not_used_again(how, monkeypatch):
    monkeypatch.setattr(loop_threads, "STUCK", 0.01)
    released, left, loops = threading.Event(), [], []

    async def stick():
        try:
            await asyncio.Event().wait()
        finally:
            released.wait() if how == "blocks" else await asyncio.to_thread(released.wait)

    async def leave():
        left.append(asyncio.create_task(stick()))

    try:
        doing(leave).run()
        noting(loops).run()
    finally:
        released.set()
    assert loops[0] is not left[0].get_loop()
    wait_until(left[0].get_loop().is_closed)


def test_each_run_has_its_callers_variables_and_clock():
    variable, times = ContextVar("variable", default="unset"), []

    @workflow
    async def look(flow) -> str:
        times.append(flow.now().timestamp())
        return variable.get()

    def two_runs():
        token = variable.set("set")
        with FakeClock() as clock:
            first = look.run().raw
        variable.reset(token)
        return first, look.run().raw, clock.now()

    *values, fake_time = in_a_thread(two_runs)
    assert values == ["set", "unset"]
    assert times[0] == fake_time != times[1]


def test_a_client_on_the_wrong_loop_is_named_with_its_cure():
    lock = asyncio.Lock()

    async def contend():
        async with lock:
            waiter = asyncio.create_task(lock.acquire())
            await asyncio.sleep(0)
        await waiter
        lock.release()

    asyncio.run(contend())
    assert "Create it inside the function that uses it" in str(fails(OutcomeUnknownError, doing(contend).run))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
def test_a_fork_and_an_exit_handler_get_loops_of_their_own():
    program = """if True:
        import atexit, os
        def say(word):
            print(workflow(lambda: word, name="say", store=":memory:").run().raw, flush=True)
        atexit.register(say, "exit")
        from dalsegno import workflow
        say("first")
        if not os.fork():
            say("child")
            os._exit(0)
        os.wait()
        say("parent")
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ended.stdout.split() == ["first", "child", "parent", "exit"]


@pytest.mark.parametrize("store", [":memory:", "runs.db"])
def test_an_exit_handler_can_use_a_store_that_was_in_use(store, tmp_path):
    program = f"""if True:
        import atexit
        atexit.register(lambda: print(say.run().raw, say.runs.get("first").raw))
        from dalsegno import workflow
        say = workflow(lambda: "word", name="say", store={store!r})
        say.run(run_id="first")
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert (ended.stdout, ended.stderr) == ("word word\n", "")
