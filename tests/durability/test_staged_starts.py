"""A task's start shares the next commit, or is stored a moment later."""

from support.processes import wait_until

from dalsegno import Runs, tool, workflow


def types(run_id):
    return [event.type for event in Runs().events(run_id)]


def test_a_slow_lookup_shows_as_started():
    look = tool(lambda: wait_until(lambda: "task_started" in types("r")), name="look", idempotent=True)
    assert workflow(lambda: look(), name="slow").run(run_id="r").is_complete


def test_a_call_keeps_its_id_when_another_process_has_written_before_its_start_was_stored(monkeypatch):
    monkeypatch.setattr("dalsegno.journal.log.STAGED_FOR", 60)
    looked = []

    @tool(idempotent=True)
    def look() -> str:
        looked.append(types("r"))
        Runs().cancel("r")
        return "found"

    host = workflow(lambda: [look()], name="host")
    host.run(run_id="r")
    assert looked == [["run_started"]]
    assert types("r")[:5] == [
        "run_started",
        "cancel_requested",
        "step_started",
        "task_started",
        "call_finished",
    ]
    assert (host.resume("r").parsed[0], len(looked)) == ("found", 1)
