"""Many runs at once share their threads and their polls."""

import asyncio
import threading

from dalsegno import Ensemble, Task, tool, workflow
from dalsegno.journal import polling
from dalsegno.runtime.daemons import QUEUE_THREADS
from dalsegno.runtime.threads import in_thread


def test_stuck_calls_do_not_hold_up_the_others():
    calls = 3 * QUEUE_THREADS
    all_there = threading.Barrier(calls, timeout=30)

    async def main():
        return await asyncio.gather(*(in_thread(all_there.wait) for _ in range(calls)))

    assert sorted(asyncio.run(main())) == [*range(calls)]


def test_a_burst_of_short_calls_shares_its_threads():
    async def main():
        return await asyncio.gather(*(in_thread(threading.current_thread) for _ in range(1000)))

    assert len(set(asyncio.run(main()))) < 100


def test_runs_that_are_started_together_begin_in_different_turns_of_the_loop(monkeypatch):
    ensemble, turn, began_in = Ensemble([Task("Do", handler=lambda: None)], store=":memory:"), 0, []
    store = ensemble.runs.store
    last = store.last  # a run begins by asking for its last event
    monkeypatch.setattr(store, "last", lambda run_id: (began_in.append((run_id, turn)), last(run_id))[1])

    async def main():
        nonlocal turn
        outputs = asyncio.ensure_future(collect(ensemble.amap([{"n": n} for n in range(20)], concurrency=20)))
        while not outputs.done():
            turn += 1
            await asyncio.sleep(0)

    async def collect(outputs):
        return [output async for output in outputs]

    asyncio.run(main())

    assert len(set(dict(reversed(began_in)).values())) == 20


def test_one_query_finds_the_cancels_of_all_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "POLL_INTERVAL", 0.02)
    started, asked = [], []

    async def wait():
        started.append(True)
        await asyncio.Event().wait()

    @workflow(store=tmp_path / "runs.db")
    async def waiting():
        await wait()

    ensemble = Ensemble([Task("Wait", handler=tool(wait, idempotent=True))], store=tmp_path / "runs.db")
    store = ensemble.runs.store
    lasts = store.lasts
    monkeypatch.setattr(store, "lasts", lambda run_ids: (asked.append(len(run_ids)), lasts(run_ids))[1])

    async def main():
        names = [f"run-{n}" for n in range(6)]
        runs = asyncio.gather(*((waiting, ensemble)[n % 2].arun(run_id=name) for n, name in enumerate(names)))
        while len(started) < len(names):
            await asyncio.sleep(0.01)
        asked.clear()
        while len(asked) < 3:
            await asyncio.sleep(0.01)
        assert asked[:3] == [len(names)] * 3
        for name in names:
            await asyncio.to_thread(ensemble.runs.cancel, name)
        return await runs

    assert {output.exit_reason for output in asyncio.run(main())} == {"user_exit_early"}
