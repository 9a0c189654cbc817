"""What Prometheus is told."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dalsegno import Agent, Ensemble, Failure, Review, Task, tool
from dalsegno.testing import ScriptedModel, call


@pytest.fixture
def scrape(stranger, token):
    def scrape():
        text = stranger.get("/metrics", headers={"authorization": f"Bearer {token}"}).raise_for_status().text
        families = [*text_string_to_metric_families(text)]
        assert {family.type for family in families} == {"gauge"}
        return {
            (
                sample.name.removeprefix("dalsegno_"),
                *dict(sorted(sample.labels.items())).values(),
            ): sample.value
            for family in families
            for sample in family.samples
        }

    return scrape


def test_an_empty_store_has_its_series_at_zero(scrape):
    samples = scrape()
    assert samples["finished_runs", "error"] == samples["failures", "auth", "false"] == 0
    assert set(samples.values()) == {0}


def test_a_resume_moves_a_failure_to_recovered(scrape, play):
    ensemble = play(Failure("auth", "Bad key."), "Done.")
    before = scrape()
    ensemble.resume("r")
    after = scrape()
    moved = {
        ("finished_runs", "error"): (1, 0),
        ("finished_runs", "completed"): (0, 1),
        ("failures", "auth", "false"): (1, 0),
        ("source_failures", "model", "true", "main"): (0, 1),
        ("tokens", "input"): (0, 100),
    }
    assert {name: (before[name], after[name]) for name in moved} == moved


def test_models_and_tools_are_told_apart_and_invented_names_left_out(scrape, play):
    @tool(idempotent=True)
    def look() -> str:
        raise Failure("not_found", "Nothing there.")

    play(Failure("overloaded", "Busy."), call("look"), call("made_up"), "Done.", tools=[look])
    assert {key[1::2] for key in scrape() if key[0] == "source_failures"} == {
        ("model", "main"),
        ("tool", "look"),
        ("task", "write"),
    }


def test_label_values_are_bounded(scrape, clock):
    for n in range(55):
        model = ScriptedModel(Failure("overloaded", "Busy."), "Done.", name=f"model-{n}")
        Ensemble(name=f"p{n}", tasks=[Task("Go.", agent=Agent("A", model=model))]).run({})
    samples = scrape()
    assert len({key[3] for key in samples if key[0] == "source_failures"}) == 51
    assert samples["source_failures", "model", "true", "other"] == 5


def test_the_docs_name_every_metric_and_no_other(scrape, play, clock):
    play(Failure("overloaded", "Busy."), "Draft.", review=Review(timeout=60))
    samples = scrape()
    assert samples["next_review_deadline_timestamp_seconds",] == pytest.approx(clock.now() + 60, abs=1)
    page = (Path(__file__).parents[2] / "docs" / "observability.md").read_text(encoding="utf-8")
    assert set(re.findall(r"(?<!record\.)dalsegno_(\w+)", page)) == {key[0] for key in samples}
