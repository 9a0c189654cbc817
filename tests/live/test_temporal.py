"""A fleet of real workers on real servers, with default settings."""

import asyncio
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from stores.servers import Postgres, TemporalServer, free_port, new_database, setting
from support.processes import PATIENCE
from temporalio.client import WorkflowExecutionStatus
from workers import chores, chores_workflow, tls
from workers.crew import EACH_ONCE, Crew, in_background, until

from dalsegno import Decision, Ensemble, Failure, File, Task
from dalsegno.journal.postgres import PostgresStore
from dalsegno.workers.temporal import Temporal, TemporalWorker

pytestmark = pytest.mark.live


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        monkeypatch.delenv(name)
    (tmp_path / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))


@pytest.fixture
def address():
    return setting("DALSEGNO_LIVE_TEMPORAL", "the host:port of a Temporal server")


@pytest.fixture
def url():
    with new_database() as url:
        yield url


@pytest.fixture
def crew(tmp_path, address, url):
    with Crew(tmp_path, url, "--temporal", address) as crew:
        yield crew


def greeter(store, name="greeter", handler=lambda: "Hello"):
    return Ensemble([Task("Greet", name="greet", handler=handler)], name=name, store=store)


def serving(ensemble, address, **options):
    return in_background(TemporalWorker(ensemble, address, **options))


def workflow(crew, address, run_id):
    """The status and the history of the run's workflow."""

    async def ask():
        queue = await Temporal(address).queue(crew.runs.store, "chores")
        handle = queue.client.get_workflow_handle(f"{queue.name}/{run_id}")
        return (await handle.describe()).status, await handle.fetch_history()

    return asyncio.run(ask())


def closes(crew, address, run_id):
    until(lambda: workflow(crew, address, run_id)[0] is WorkflowExecutionStatus.COMPLETED)
    return True


def test_a_killed_worker_is_replaced_within_20_seconds(crew, address):
    crew.ready(crew.start(), crew.start())
    inputs = "-i", "order=r", "-i", "hold=look", "-i", "note=private"
    assert crew.command("submit", chores.__file__, "--run-id", "r", *inputs).stdout == "r\n"
    crew.inside("r", "look").kill()
    killed_at = time.monotonic()
    until(lambda: crew.calls("r").count("look") == 2)
    took = time.monotonic() - killed_at
    crew.let_go()

    print(f"MEASURED: a killed worker was replaced in {took:.1f} s")
    assert took < 20
    assert crew.ending("r").is_complete
    assert crew.calls("r") == ["plan", "charge", "look", "look", "ship"]
    assert closes(crew, address, "r")
    history = b"".join(event.SerializeToString() for event in workflow(crew, address, "r")[1].events)
    assert not any(text in history for text in (b"private", b"A plan", b"postgresql"))


def test_a_killed_workflow_and_a_parked_one_are_finished_by_another_worker(tmp_path, address, url):
    with Crew(tmp_path, url, "--temporal", address, module=chores_workflow) as crew:
        crew.ready(crew.start(), crew.start())
        crew.submit("r", hold="look", extra="ask")
        killed = crew.inside("r", "look")
        killed.kill()
        crew.let_go()
        crew.runs.decide(crew.parked("r").id, Decision.approve())

        assert crew.ending("r").raw == "ship"
        assert crew.calls("r") == ["plan", "charge", "look", "look", "ship"]
        assert [int(pid) == killed.pid for *_, pid in crew.ledger()] == [True] * 3 + [False] * 2


def test_the_largest_file_passes_through_temporal_by_reference(url, address):
    scan = File(data=b"%PDF-1.7\n".ljust(32 * 2**20, b"x"))

    def size(scan: File) -> int:
        return len(scan.data)

    ensemble = greeter(url, handler=size)
    with serving(ensemble, address):
        run_id = Temporal(address).submit(ensemble, {"scan": scan})
        assert list(ensemble.runs.follow(run_id, wait=PATIENCE))[-1].output.parsed == scan.size


def test_a_frozen_worker_that_was_replaced_writes_nothing_more_and_starts_no_call(crew):
    calls = {"reading": "look", "effect": "charge"}
    for run_id, call in calls.items():
        crew.submit(run_id, hold=call)
    frozen = crew.start()
    for run_id, call in calls.items():
        crew.inside(run_id, call)
    crew.ready(crew.start())
    frozen.send_signal(signal.SIGSTOP)
    frozen_at = time.monotonic()
    crew.let_go()
    assert crew.ending("reading").is_complete
    assert crew.ending("effect").unsettled_calls
    print(f"MEASURED: a frozen worker was replaced in {time.monotonic() - frozen_at:.1f} s")
    before = crew.ledger(), [crew.runs.events(run_id) for run_id in calls]

    frozen.send_signal(signal.SIGCONT)
    until(lambda: crew.log(frozen).count("was taken over") == 2)
    frozen.terminate()

    assert frozen.wait(PATIENCE) == 0
    assert (crew.ledger(), [crew.runs.events(run_id) for run_id in calls]) == before


def test_a_parked_run_outlives_every_worker_and_goes_on_or_times_out(crew, address):
    extras = {"answered": "ask", "cancelled": "ask", "ignored": "hurry"}
    for run_id, extra in extras.items():
        crew.submit(run_id, extra=extra)
    first = crew.start("--concurrency", "1")  # so a parked run that kept its slot would stop the others
    request = crew.parked("answered")
    crew.parked("cancelled")
    until(lambda: "run_parked" in [event.type for event in crew.runs.events("ignored")])
    first.terminate()
    assert first.wait(PATIENCE) == 0

    crew.runs.decide(request.id, Decision.approve())  # which tells Temporal nothing
    crew.start()

    assert crew.ending("answered").is_complete
    assert crew.calls("answered") == EACH_ONCE
    assert crew.ending("ignored").exit_reason == "timeout"
    assert any(
        e.HasField("timer_started_event_attributes") for e in workflow(crew, address, "ignored")[1].events
    )
    assert crew.command("cancel", "cancelled").stdout.startswith("Cancelled.")
    assert all(closes(crew, address, run_id) for run_id in extras)

    crew.runs.request_resume("ignored")
    assert crew.parked("ignored").task_name == "hurry"


def test_a_tool_that_blocks_the_event_loop_keeps_its_heartbeat(crew, address):
    crew.submit("r", extra="block", hold="block")
    crew.start()
    crew.inside("r", "block")
    crew.start()
    time.sleep(13)
    crew.let_go()

    assert crew.ending("r").is_complete
    assert closes(crew, address, "r")
    attempts = {
        e.activity_task_started_event_attributes.attempt for e in workflow(crew, address, "r")[1].events
    }
    assert max(attempts) == 1


def test_a_terminated_worker_hands_its_run_on(crew):
    crew.submit("r", hold="look")
    first = crew.start("--drain", "0")
    crew.inside("r", "look")
    crew.start()
    first.terminate()

    assert first.wait(PATIENCE) == 0
    assert "Traceback" not in crew.log(first)
    crew.let_go()
    assert crew.ending("r").is_complete


def test_a_worker_says_when_its_namespace_is_unknown(crew):
    crew.environment["TEMPORAL_NAMESPACE"] = "no-such-namespace"
    worker = crew.start()
    until(lambda: "no-such-namespace" in crew.log(worker))
    assert "Working on" not in crew.log(worker)


def test_an_api_key_turns_tls_on_and_is_not_printed(crew):
    crew.environment |= {"TEMPORAL_API_KEY": "key-of-the-namespace", "COLUMNS": "400"}
    submitted = crew.command("submit", chores.__file__, "-i", "order=r")
    assert "does not speak TLS" in submitted.stderr
    assert "key-of-the-namespace" not in submitted.stderr


def test_a_fleet_works_over_mutual_tls_with_an_api_key_from_a_file(url, address, tmp_path, monkeypatch):
    ensemble = greeter(url)
    with tls.TlsFront(address, tmp_path) as front:
        settings = {
            "API_KEY": "XZ" * 8 + "\n",
            "TLS_SERVER_NAME": tls.NAME,
            "TLS_SERVER_CA_CERT_PATH": front.certificate,
            "TLS_CLIENT_CERT_PATH": front.certificate,
            "TLS_CLIENT_KEY_PATH": front.key,
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"TEMPORAL_{name}", str(value))
        run_id = Temporal(front.address).submit(ensemble)
        with serving(ensemble, front.address):
            until(lambda: ensemble.runs.get(run_id).is_complete)

    assert b"\xfc\xfd" * 8 in front.heard  # the key, in HTTP/2's Huffman code


def test_a_certificate_that_is_not_trusted_is_explained(url, address, tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_TLS", "true")
    with tls.TlsFront(address, tmp_path) as front, pytest.raises(Failure) as caught:
        Temporal(front.address).submit(greeter(url))
    assert "failed: its certificate is not trusted (UnknownIssuer)" in str(caught.value)


def test_the_longest_names_fit_temporals_ids(url, address):
    ensemble = greeter(url, name="\N{ANCHOR}" * 200)
    run_id = ensemble.submit(run_id="\N{ANCHOR}" * 200)
    with serving(ensemble, address):
        until(lambda: ensemble.runs.get(run_id).is_complete, patience=10)
    assert ensemble.runs.get(run_id).raw == "Hello"


def test_names_with_slashes_do_not_share_a_workflow(url, address):
    Temporal(address).submit(greeter(url, name="a"), run_id="b/c")
    ensemble = greeter(url, name="a/b")
    Temporal(address).submit(ensemble, run_id="c")
    with serving(ensemble, address):
        until(lambda: ensemble.runs.get("c").is_complete, patience=10)
    assert not ensemble.runs.get("b/c").is_complete


def test_a_busy_worker_does_not_read_the_whole_backlog(url, address):
    class Counting(PostgresStore):
        def scan(self, *tags, **options):
            reads = looks if "due" in tags else []
            reads.append(0)
            for entry in super().scan(*tags, **options):
                reads[-1] += 1
                yield entry

    async def submit_all():
        await asyncio.gather(*(ensemble.asubmit() for _ in range(250)))

    looks, may_end = [], threading.Event()
    ensemble = greeter(Counting(url), handler=lambda: may_end.wait(PATIENCE))
    asyncio.run(submit_all())
    with serving(ensemble, address, concurrency=1):
        until(lambda: len(looks) > 2)
        may_end.set()

    assert 0 < max(looks) < 200


def test_a_worker_outlives_temporal_and_still_stops_in_time(tmp_path):
    with new_database() as url, TemporalServer() as server:
        crew = Crew(tmp_path, url, "--temporal", server.address)
        with crew:
            crew.submit("r", hold="charge")
            worker = crew.start()
            crew.inside("r", "charge")
            server.stop()
            crew.let_go()
            assert crew.ending("r").is_complete

            worker.terminate()

            assert worker.wait(PATIENCE) == 0
            assert crew.log(worker).endswith("Stopped.\n")


def test_without_temporal_nothing_is_submitted_and_a_cancel_still_holds(tmp_path):
    with new_database() as url:
        crew = Crew(tmp_path, url, "--temporal", f"127.0.0.1:{free_port()}")
        crew.submit("r")
        submitted = crew.command("submit", chores.__file__, "-i", "order=x")
        cancelled = crew.command("cancel", "r")

        assert (submitted.returncode, cancelled.returncode) == (1, 0)
        assert "Connection refused" in cancelled.stderr
        assert [(run.run_id, run.exit_reason) for run in crew.runs.list()] == [("r", "user_exit_early")]


def test_an_owner_that_only_temporal_has_lost_is_left_to_finish_its_side_effect(crew, address):
    crew.submit("r", hold="charge")
    first = crew.start("--drain", "1000")
    crew.inside("r", "charge").terminate()  # so that the run is handed to the other one
    crew.ready(crew.start())

    async def start_over():
        queue = await Temporal(address).queue(crew.runs.store, "chores")
        await queue.client.get_workflow_handle(f"{queue.name}/r").terminate()
        await queue.start("r")

    def has_slept():
        return any(e.HasField("timer_fired_event_attributes") for e in workflow(crew, address, "r")[1].events)

    asyncio.run(start_over())
    until(has_slept)
    crew.let_go()

    assert crew.ending("r").is_complete
    assert crew.calls("r") == EACH_ONCE
    assert closes(crew, address, "r")
    assert "Traceback" not in crew.log(first)


@pytest.mark.timeout(900)
def test_500_runs_outlast_killed_workers_and_restarts_of_both_servers(tmp_path):
    with (
        Postgres() as postgres,
        TemporalServer() as temporal,
        Crew(tmp_path, postgres.url, "--temporal", temporal.address) as crew,
    ):
        with ThreadPoolExecutor(8) as pool:
            names = list(pool.map(lambda n: crew.submit(f"r{n}", pause=0.1), range(500)))
        began, workers, chance = time.monotonic(), [crew.start() for _ in range(3)], random.Random(7)

        def kill():
            workers.pop(chance.randrange(3)).kill()
            workers.append(crew.start())

        def restart(server):
            return lambda: (server.stop(), time.sleep(2), server.start())

        for n, mishap in enumerate([kill, restart(postgres), kill, kill, restart(temporal), kill, kill], 1):
            until(lambda n=n: len(crew.ledger()) >= 220 * n, patience=300)
            mishap()
        until(lambda: sum(crew.runs.stats().by_exit_reason.values()) == 500, patience=300)

        took, outputs = time.monotonic() - began, [crew.runs.get(name) for name in names]
        unsettled = [output.run_id for output in outputs if not output.is_complete]
        print(f"MEASURED: {500 - len(unsettled)} complete and {len(unsettled)} to settle, in {took:.0f} s")
        assert all(output.is_complete or output.unsettled_calls for output in outputs)
        assert len(unsettled) <= 5 * 8  # no more than the killed workers can have been running
        assert all(worker.poll() is None for worker in workers)

        for name in unsettled:
            has_happened = crew.runs.get(name).unsettled_calls[0].tool_name in crew.calls(name)
            crew.runs.settle(name, done=has_happened, retry=not has_happened)
        assert all(crew.ending(name).is_complete for name in unsettled)
        effects = Counter((run, call) for run, call, _ in crew.ledger() if call in ("charge", "ship"))
        assert effects == {(name, call): 1 for name in names for call in ("charge", "ship")}
