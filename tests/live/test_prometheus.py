"""A real Prometheus scrapes a dashboard, and promtool tests the alert rules of docs/observability.md."""

import json
import shutil
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from docs.pages import block
from stores.servers import free_port
from support.processes import wait_until

from dalsegno import Agent, Ensemble, Failure, Runs, Task, TaskExecutionError
from dalsegno.dashboard import Dashboard, metrics
from dalsegno.testing import ScriptedModel

pytestmark = pytest.mark.live

TOKEN = "a-token-for-prometheus"
NAME = 'a "model"\\ é'


def failures(kind, recovered="false"):
    return f'dalsegno_failures{{kind="{kind}",recovered="{recovered}"}}'


# For each alert: series that set it off by minute 20, its labels, and similar series that must not.
CASES = {
    "OutcomeUnknown": (
        {'dalsegno_held_up_runs{need="settling"}': "1x20"},
        {"need": "settling"},
        {'dalsegno_held_up_runs{need="settling"}': "0x20", 'dalsegno_held_up_runs{need="review"}': "9x20"},
    ),
    "ConfigurationFault": (
        {failures("auth", "true"): "0x15 1x5"},
        {"kind": "auth"},
        {failures("budget"): "0+5x20", failures("auth"): "3x15 0x5", failures("auth", "true"): "0x15 3x5"},
    ),
    "Outage": (
        {failures("overloaded"): "0+2x20"},
        {},
        {failures("overloaded", "true"): "0+9x20", failures("review_expired"): "0+9x20"},
    ),
    "RunsRetrying": (
        {'dalsegno_retrying_runs{source="main"}': "0x10 20x10"},
        {"source": "main"},
        {'dalsegno_retrying_runs{source="main"}': "0x18 20x2"},
    ),
    "ManyRunsDegraded": (
        {"dalsegno_degraded_runs": "0+3x20", 'dalsegno_finished_runs{exit_reason="completed"}': "0+10x20"},
        {},
        {"dalsegno_degraded_runs": "0+1x20", 'dalsegno_finished_runs{exit_reason="completed"}': "0+10x20"},
    ),
    "ReviewAboutToExpire": (
        {"dalsegno_next_review_deadline_timestamp_seconds": "1800x20"},
        {},
        {"dalsegno_next_review_deadline_timestamp_seconds": "3600x20"},
    ),
    "QueueNotMoving": (
        {'dalsegno_held_up_runs{need="worker"}': "4x20", 'dalsegno_runs{status="finished"}': "7x20"},
        {},
        {'dalsegno_held_up_runs{need="worker"}': "4x20", 'dalsegno_runs{status="finished"}': "7+1x20"},
    ),
    "DashboardDown": (
        {'up{job="dalsegno"}': "1x10 0x10"},
        {"job": "dalsegno"},
        {'up{job="dalsegno"}': "1x18 0x2"},
    ),
}


@pytest.fixture(autouse=True)
def rules(tmp_path):
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("There is no prometheus on PATH. Source .ci/prometheus.sh to install it.")
    (tmp_path / "rules.yml").write_text(text := block("observability.md", "yaml", 2))
    return {rule["alert"]: rule for rule in yaml.safe_load(text)["groups"][0]["rules"]}


def fail_on_a_bad_key():
    model = ScriptedModel(Failure("auth", "Bad key."), name=NAME)
    with suppress(TaskExecutionError):
        Ensemble([Task("Write.", agent=Agent("Writer", model=model))]).run()


def test_each_documented_alert_fires_when_it_should_and_only_then(rules, tmp_path):
    def case(alert, series, expected):
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "alert_rule_test": [{"eval_time": "20m", "alertname": alert, "exp_alerts": expected}],
        }

    assert CASES.keys() == rules.keys()
    tests = []
    for alert, (firing, labels, quiet) in CASES.items():
        fired = {"exp_labels": labels, "exp_annotations": rules[alert]["annotations"]}
        tests += [case(alert, firing, [fired]), case(alert, quiet, [])]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": ["rules.yml"], "tests": tests}))
    result = subprocess.run(
        ["promtool", "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_metrics():
    fail_on_a_bad_key()
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=metrics.exposition(Runs()), capture_output=True
    )
    assert result.returncode == 0, result.stderr


def test_prometheus_scrapes_with_the_documented_job_and_raises_the_bad_key_alert(tmp_path):
    address, config = f"127.0.0.1:{free_port()}", yaml.safe_load(block("observability.md", "yaml", 1))

    def query(expression):
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as reply:
            return [(each["metric"], each["value"][1]) for each in json.load(reply)["data"]["result"]]

    with Dashboard(Runs(), metrics_token=TOKEN) as dashboard:
        (tmp_path / "token").write_text(TOKEN)
        [job] = config["scrape_configs"]
        job["authorization"]["credentials_file"] = str(tmp_path / "token")
        job["static_configs"] = [{"targets": [f"127.0.0.1:{dashboard.port}"]}]
        config |= {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
        }
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        options = (
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        )
        with subprocess.Popen(["prometheus", *options], cwd=tmp_path) as server:
            try:
                wait_until(lambda: query("dalsegno_escalated_runs == 0"))
                fail_on_a_bad_key()
                wait_until(lambda: query('ALERTS{alertname="ConfigurationFault",alertstate="firing"}'))
                [(labels, value)] = query('dalsegno_source_failures{recovered="false"}')
            finally:
                server.terminate()
    assert (labels["origin"], labels["source"], value) == ("model", NAME, "1")
