"""The examples for Prometheus, against what a dashboard really serves."""

import re
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import yaml
from docs.pages import block
from prometheus_client.parser import text_string_to_metric_families

from dalsegno import Ensemble, Review, Task
from dalsegno.cli.ui import DEFAULT_PORT
from dalsegno.dashboard import Dashboard


@pytest.fixture
def job():
    (job,) = yaml.safe_load(block("observability.md", "yaml", 1))["scrape_configs"]
    return job


@pytest.fixture
def series(job):
    """The name and labels of each series that the job would get, from a store with a review waiting."""
    ensemble = Ensemble([Task("Pay", handler=lambda: "Paid", review=Review(timeout=3600))])
    ensemble.run()
    token = "a-token-for-prometheus"
    headers = {"Authorization": f"{job['authorization'].get('type', 'Bearer')} {token}"}
    with Dashboard(ensemble.runs, metrics_token=token) as dashboard:
        request = Request(dashboard.url + job.get("metrics_path", "/metrics"), headers=headers)
        with build_opener(ProxyHandler({})).open(request) as reply:
            families = text_string_to_metric_families(reply.read().decode())
    scraped = [(sample.name, sample.labels) for family in families for sample in family.samples]
    return [*scraped, ("up", {"job": job["job_name"]})]


def selected(expression):
    """Each metric that an expression reads, once for each label value that it asks for."""
    for name, matchers in re.findall(r"\b(dalsegno_\w+|up)\b(?:\{(.*?)\})?", expression, re.S):
        yield name, None, None
        for label, values in re.findall(r'(\w+)[=!]~?=?"(.*?)"', matchers):
            yield from ((name, label, value) for value in values.split("|"))


def test_the_job_scrapes_the_dashboards_default_address(job):
    assert job["static_configs"] == [{"targets": [f"127.0.0.1:{DEFAULT_PORT}"]}]


def test_the_alerts_read_only_series_that_exist(series):
    served = {(name, *pair) for name, labels in series for pair in [(None, None), *labels.items()]}
    (group,) = yaml.safe_load(block("observability.md", "yaml", 2))["groups"]
    read = {rule["alert"]: set(selected(rule["expr"])) for rule in group["rules"]}
    assert all(read.values())
    assert {alert: wanted - served for alert, wanted in read.items() if wanted - served} == {}
