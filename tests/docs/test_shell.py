"""The examples for a terminal."""

import json
import re
from urllib.request import ProxyHandler, build_opener

from docs.pages import block, commands, gist

from dalsegno import Decision, Ensemble, Task
from dalsegno.testing import FakeClock

A_FREE_PORT = "--port 0"


def replay(transcript, reader):
    """What each command of a transcript prints, and what the page says it does."""
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.M)
    assert "".join(f"$ {command}\n{shown}" for command, shown in steps) == transcript
    return [gist(reader.enter(command)) for command, _ in steps], [gist(shown) for _, shown in steps]


def browse(said, path="/"):
    """Follow the link that the dashboard printed."""
    link = re.search(r"http://127\.0\.0\.1:\S+", said)[0]
    with build_opener(ProxyHandler({})).open(link.replace("/?", f"{path}?")) as reply:
        return reply.read().decode()


def test_the_drill_prints_the_report_that_is_shown(reader):
    printed, shown = replay(block("drill.md", "console"), reader)
    assert printed == shown


def test_the_location_assistant_gives_the_answer_that_is_shown(reader):
    printed, shown = replay(block("locate.md", "console"), reader)
    assert printed == shown


def test_the_location_assistants_graph_is_the_one_drawn(reader):
    assert gist(reader.enter("dalsegno locate --graph")) == gist(block("locate.md", "mermaid"))


def test_stats_counts_all_runs_or_the_recent_ones(reader):
    ensemble = Ensemble([Task("Greet", handler=lambda: "Hello")], store=reader.store)
    ensemble.run()
    with FakeClock(start=0):
        ensemble.run()

    everything, recent, as_json = reader.paste(block("observability.md", "sh"))

    assert (everything.split()[0], recent.split()[0], json.loads(as_json)["runs"]) == ("2", "1", 2)


def test_a_worker_finishes_the_approved_run_and_not_the_cancelled_one(reader):
    (worker,) = commands(block("workers.md", "sh", 1))
    with reader.serving(worker, once_it_says="Working on"):
        reader.paste_beside_a_worker(block("workers.md", "sh", 2))

    assert "We have paid back 480.00" in reader.runs.get("first").raw
    assert reader.runs.get("second").exit_reason == "user_exit_early"


def test_the_dashboard_opens_at_the_link_that_it_prints(reader):
    (ui,) = commands(block("dashboard.md", "sh", 1))
    with reader.serving(f"{ui} {A_FREE_PORT}", once_it_says="token=") as said:
        assert "Overview" in browse(said)


def test_the_dashboard_with_a_pipeline_goes_on_after_an_approval(reader):
    *preparations, ui = commands(block("dashboard.md", "sh", 2))
    reader.paste("\n".join(preparations))
    with reader.serving(f"{ui} {A_FREE_PORT}", once_it_says="token=") as said:
        reader.wait_for_the_worker()
        assert "Refund 480.0 for order A-1002?" in browse(said, "/reviews")
        (request,) = reader.runs.pending()
        reader.runs.decide(request.id, Decision.approve())
        reader.wait_for_the_worker()

    assert "We have paid back 480.00" in reader.runs.get(request.run_id).raw
