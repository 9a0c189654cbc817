"""examples/research, with a SIGKILL on each side of every journal write and inside every step."""

import runpy
import signal
import sys
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from support.processes import die
from support.sizes import shares
from support.trip import CountingStore, World

from dalsegno import Decision, Runs

EXAMPLE = Path(__file__).parents[2] / "examples" / "research"
RESEARCHERS = 3


@cache
def example(file):
    """The example's workflow, and the names of pipeline.py."""
    with mock.patch.object(sys, "path", [str(EXAMPLE), *sys.path]), mock.patch.dict(sys.modules):
        sys.modules.pop("pipeline", None)
        pipeline = vars(__import__("pipeline"))
        return (pipeline if file == "pipeline.py" else runpy.run_path(EXAMPLE / file))["research"], pipeline


def see_through(file, world):
    research, names = example(file)

    class WatchedPress(names["Press"]):
        def print(self, text, reference):
            world.reach("enter press")
            article = super().print(text, reference)
            world.reach("leave press")
            return article

    def respond(request):
        world.reach(f"enter {request.messages[0].text!r}")
        return names["stand_in"](request)

    press = WatchedPress()
    press.archive = world.store_path.with_name("articles")
    research = replace(research, store=CountingStore(world))
    with mock.patch.object(names["model"]._script, "_respond", respond):
        for request in research.run({"topic": "tides"}, run_id="r", deps=press).pending_reviews:
            research.runs.decide(request.id, Decision.approve())
        return research.resume("r", deps=press), press.archive.read_text().splitlines()


def run_and_die(file, folder, point):
    see_through(file, World(folder, {point: die}))


def results(output):
    return output.raw, sorted(each.raw for each in output.completed_outputs), output.usage, output.degraded


@pytest.mark.parametrize("share", shares(5))
@pytest.mark.parametrize("kinds", [["before"], ["after"], ["enter", "leave"]], ids=" ".join)
@pytest.mark.parametrize("file", ["pipeline.py", "blocking.py"])
def test_each_resume_gives_the_uninterrupted_result_and_repeats_no_recorded_call(
    file, kinds, share, fork, tmp_path
):
    whole = World(tmp_path)
    unbroken, (article,) = see_through(file, whole)
    assert (unbroken.raw, "# Report" in article, len(whole.calls)) == ("article 1", True, 9)
    assert len(whole.lines("after")) > 25

    for number, point in enumerate(whole.lines(*kinds)[share]):
        (folder := tmp_path / str(number)).mkdir()
        assert fork(run_and_die, file, folder, point).exit_code() == -signal.SIGKILL, point
        world, runs = World(folder), Runs(folder / "runs.db")
        events = runs.events("r") if runs.list() else []
        replies = sum(event.type == "model_replied" for event in events)
        asked = sum(call != "press" for call in world.calls)

        output, articles = see_through(file, world)

        assert (results(output), len(articles)) == (results(unbroken), 1), point
        assert sum(call != "press" for call in world.calls) - asked == 8 - replies, point
        assert (Counter(world.calls) - Counter(whole.calls)).total() <= RESEARCHERS, point
        assert runs.events("r")[: len(events)] == events, point
