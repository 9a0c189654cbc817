"""Whatever has happened to a store, the overview, the lists, `stats` and /metrics give the same counts."""

import html
import random
import re
from collections import Counter
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dalsegno import Budget, Decision, EnsembleError, ExitReason, Failure, Review, Runs, tool
from dalsegno.outputs import Need
from dalsegno.testing import call

HOUR, DAY = 3600, 86400
WINDOWS = {"1h": HOUR, "24h": DAY, "30d": 30 * DAY}
BUSY, BAD_KEY = Failure("overloaded", "Busy."), Failure("auth", "Bad key.")


@tool
def pay() -> str:
    raise TimeoutError("No answer.")


@tool(idempotent=True)
def look() -> str:
    raise Failure("not_found", "Nothing there.")


SORTS = [
    (["Done."], {}),
    ([BUSY, "Done."], {}),
    ([BAD_KEY], {}),
    ([BAD_KEY], {"spare": ["Done."]}),
    ([BAD_KEY], {"spare": [call("pay")]}),
    ([call("look"), BAD_KEY], {}),
    ([call("look"), "Done."], {}),
    ([call("look")], {"budget": Budget(max_model_calls=1)}),
    ([BAD_KEY], {"spare": ["Draft."], "review": Review(timeout=HOUR)}),
    (["Draft."], {"review": Review()}),
]


def live_a_little(rng, play, clock):
    runs = Runs()
    for _ in range(30):
        run_id, (steps, options) = f"r{rng.randrange(16)}", rng.choice(SORTS)
        with suppress(EnsembleError):  # not every step suits every run
            match rng.choices(["run", "wait", "cancel", "queue", "approve", "delete"], [12, 4, 2, 1, 1, 1])[
                0
            ]:
                case "run":
                    play(*steps, run_id=run_id, tools=[pay, look], **options)
                case "wait":
                    clock.advance(rng.choice([200, HOUR, DAY]))
                case "cancel":
                    runs.cancel(run_id)
                case "queue":
                    runs.request_resume(run_id)
                case "approve":
                    for review in runs.pending(limit=1):
                        runs.decide(review.id, Decision.approve())
                case "delete":
                    runs.delete(run_id)


def counted_links(page):
    """Each count on the page that links to a list: the tiles, the legend and the bars."""
    tiles = re.findall(r'href="(/runs[^"]*)"><b>(\d+)</b>', page)
    bars = re.findall(r'href="(/runs[^"]*)">\s*<title>[^<]* · (\d+) ', page)
    return {html.unescape(url): int(count) for url, count in [*tiles, *bars]}


def listed(browser, url):
    return re.findall(r'class="row" href="/run\?id=(\w+)"', browser.get(url).raise_for_status().text)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(3, 40))]
)
def test_all_views_agree_with_the_journals(browser, play, clock, seed):
    rng, runs = random.Random(seed), Runs()
    live_a_little(rng, play, clock)
    outputs, stats = [runs.get(run.run_id) for run in runs.list()], runs.stats()
    families = text_string_to_metric_families(browser.get("/metrics").text)
    metrics = {
        (s.name.removeprefix("dalsegno_"), *s.labels.values()): s.value for f in families for s in f.samples
    }
    ever = counted_links(browser.get("/?last=30d").text)
    on_overview = {
        url.partition("=")[2].partition("&")[0]: n for url, n in ever.items() if "before" not in url
    }

    assert stats == runs.stats(search="r")  # the totals, and the sum of the runs' rows
    for reason in ExitReason:
        truth = sum(run.exit_reason is reason for run in outputs)
        assert {
            stats.by_exit_reason.get(reason, 0),
            metrics["finished_runs", reason],
            on_overview[reason],
        } == {truth}
    truth = sum(run.degraded for run in outputs)
    assert {stats.degraded, metrics["degraded_runs",], on_overview["degraded"]} == {truth}
    truth = sum(run.needs_human_review and not run.unsettled_calls for run in outputs)
    assert {metrics["escalated_runs",], on_overview["needs-attention"]} == {truth}
    for need in Need:
        assert stats.by_need.get(need, 0) == metrics["held_up_runs", need] == len(runs.list(need=need))
    assert metrics["cost_dollars",] == pytest.approx(sum(run.usage.cost for run in outputs))

    kinds = Counter("budget" if f.source == "budget" else f.kind for run in outputs for f in run.failures)
    for kind, truth in kinds.items():
        assert sum(f.recovered + f.unrecovered for f in stats.failures if f.kind == kind) == truth
        assert metrics["failures", kind, "true"] + metrics["failures", kind, "false"] == truth

    for url, count in counted_links(browser.get("/runs?state=degraded").text).items():
        assert len(listed(browser, url)) == count, url
    for window, length in WINDOWS.items():
        assert runs.stats(length) == runs.stats(length, search="r")
        page = browser.get("/", params={"last": window}).text
        for url, count in counted_links(page).items():
            assert len(listed(browser, url)) == count, url
        for url in map(html.unescape, re.findall(r'class="fault" href="([^"]*)"', page)):
            assert listed(browser, url), url
