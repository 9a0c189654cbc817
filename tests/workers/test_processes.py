"""`dalsegno worker` as a process: killed, terminated and poisoned."""

import json
import signal
import time

import pytest
from support.processes import PATIENCE
from workers import chores
from workers.crew import EACH_ONCE, Crew, until


@pytest.fixture
def crew(tmp_path):
    with Crew(tmp_path, str(tmp_path / "runs.db")) as crew:
        yield crew


def test_a_worker_killed_in_mid_run_and_started_again_repeats_nothing_recorded(crew):
    submitted = crew.command("submit", chores.__file__, "-i", "order=r", "-i", "hold=look", "--run-id", "r")
    assert (submitted.returncode, submitted.stdout) == (0, "r\n")
    crew.start()
    crew.inside("r", "look").kill()
    until(lambda: crew.runs.get("r").status == "interrupted")
    crew.let_go()

    crew.start()

    assert crew.ending("r").is_complete
    assert crew.calls("r") == ["plan", "charge", "look", "look", "ship"]  # the idempotent call under way


def test_a_side_effect_that_was_cut_off_waits_to_be_settled_and_then_goes_on(crew):
    crew.submit("r", hold="charge")
    crew.start()
    crew.inside("r", "charge").kill()
    crew.start()
    assert [call.tool_name for call in crew.ending("r").unsettled_calls] == ["charge"]

    crew.runs.settle("r", done=True, result="charged")

    assert crew.ending("r").is_complete
    assert crew.calls("r") == EACH_ONCE


def test_a_cancel_outlives_the_worker_that_was_to_heed_it(crew):
    crew.submit("r", hold="look")
    crew.start()
    worker = crew.inside("r", "look")
    worker.send_signal(signal.SIGSTOP)
    assert "Asked its process to stop" in crew.command("cancel", "r").stdout
    worker.kill()

    crew.start()

    assert crew.ending("r").exit_reason == "user_exit_early"
    assert crew.calls("r") == ["plan", "charge", "look"]


def test_two_workers_share_a_queue_and_make_no_call_twice(crew):
    crew.ready(crew.start("--concurrency", "2"), crew.start("--concurrency", "2"))
    names = [crew.submit(f"r{n}", pause=0.1) for n in range(30)]

    assert all(crew.ending(name).is_complete and crew.calls(name) == EACH_ONCE for name in names)
    assert len({pid for *_, pid in crew.ledger()}) == 2


def test_sigterm_finishes_the_runs_in_hand_and_takes_no_more(crew):
    crew.submit("first", hold="charge")
    crew.submit("second")
    worker = crew.start("--concurrency", "1", "--drain", "100")
    crew.inside("first", "charge").terminate()
    until(lambda: "Stopping" in crew.log(worker))
    crew.let_go()

    assert worker.wait(PATIENCE) == 0
    assert crew.runs.get("first").is_complete
    assert crew.calls("second") == []


def test_past_the_drain_a_run_leaves_as_soon_as_its_side_effect_is_recorded(crew):
    crew.submit("effect", hold="charge")
    crew.submit("reading", hold="look")
    worker = crew.start("--drain", "0")
    crew.inside("effect", "charge")
    crew.inside("reading", "look").terminate()
    until(lambda: crew.runs.get("reading").status == "interrupted")
    crew.let_go()

    assert worker.wait(PATIENCE) == 0
    assert (crew.runs.get("effect").unsettled_calls, crew.calls("effect")) == ([], ["plan", "charge"])
    crew.start()
    assert crew.ending("effect").is_complete
    assert crew.calls("effect") == EACH_ONCE


@pytest.mark.parametrize("call", ["charge", "block"])
def test_a_second_signal_ends_a_worker_whose_tool_never_returns(crew, call):
    crew.submit("r", hold=call, extra="block")
    worker = crew.start("--drain", "1000")
    crew.inside("r", call).terminate()
    time.sleep(1)
    worker.send_signal(signal.SIGINT)

    assert worker.wait(PATIENCE) == 0
    assert crew.runs.get("r").status == "interrupted"


def test_a_run_that_keeps_killing_its_worker_is_given_up_and_its_neighbours_are_not(crew):
    crew.submit("deadly", poison="look")
    innocents = [crew.submit(f"innocent{n}", hold="look") for n in range(3)]
    for deaths in range(1, 5):
        worker = crew.start()
        if deaths <= 2:  # the innocents are stuck beside it, and get as little done
            until(lambda n=deaths: all(crew.calls(name).count("look") == n for name in innocents))
        else:
            crew.let_go()
        (crew.home / f"doomed-{worker.pid}").touch()
        assert worker.wait(PATIENCE) == -signal.SIGKILL
    crew.start()

    deadly = crew.ending("deadly")
    assert (deadly.exit_reason, deadly.needs_human_review) == ("error", True)
    assert "died 4 times" in deadly.cause
    assert all(crew.ending(name).is_complete for name in innocents)
    assert all(crew.calls(name).count("look") == 3 for name in innocents)  # none died a third time


def test_submit_checks_its_inputs_and_is_harmless_to_repeat(crew):
    words = "submit", chores.__file__, "--run-id", "r", "--json"
    assert crew.command(*words).returncode == 2
    for _ in range(2):
        assert json.loads(crew.command(*words, "-i", "order=r").stdout)["status"] == "waiting"
    assert len(crew.runs.events("r")) == 1


@pytest.mark.parametrize("words", [("submit", chores.__file__), ("worker", chores.__file__), ("cancel", "r")])
def test_temporal_is_refused_on_sqlite_with_the_reason(crew, words):
    crew.environment["COLUMNS"] = "400"
    ended = crew.command(*words, "--temporal", "127.0.0.1:9")

    assert ended.returncode == 2
    assert "SQLite, which only one machine can share" in ended.stderr
    assert crew.runs.list() == []
