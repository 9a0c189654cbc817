"""Each pipeline in examples/ does what its docstring says. tests/cli/ runs the demo."""

import ast
import json
import runpy
import signal
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
from docs.pages import ROOT, commands
from fastapi.testclient import TestClient
from support.processes import wait_until

from dalsegno import Decision, Done, Failure, Runs
from dalsegno.testing import ScriptedModel, ScriptedServer, call, swap


def usage(example):
    """The indented lines of the pipeline's docstring."""
    source = (ROOT / "examples" / example / "pipeline.py").read_text(encoding="utf-8")
    lines = ast.get_docstring(ast.parse(source)).splitlines()
    return commands("\n".join(line for line in lines if line.startswith("    ")))


def amounts(ledger):
    return [json.loads(line)["amount"] for line in ledger.read_text().splitlines()] if ledger.exists() else []


def test_there_is_no_other_program():
    programs = {path.relative_to(ROOT / "examples").as_posix() for path in ROOT.glob("examples/**/*.py")}
    pipelines = {f"{name}/pipeline.py" for name in ("extract", "incident", "refund", "research", "support")}
    others = {"refund/manager.py", "incident/demo.py", "research/blocking.py", "support/app.py"}
    assert programs == pipelines | others


def test_the_refund_parks_is_approved_and_is_taken_back(reader):
    export, run, *rest = usage("refund")[:-2]
    reader.enter(export)
    reader.enter(run, exit_code=5)
    reader.paste("\n".join(rest))

    assert amounts(reader.home / ".dalsegno/ledger.jsonl") == [480, -480]


@pytest.mark.parametrize(("moment", "at_the_kill"), [("before-transfer", []), ("after-transfer", [45])])
def test_a_kill_inside_the_refund_resumes_to_one_payment(reader, moment, at_the_kill):
    export, *_, run, resume = usage("refund")
    ledger = reader.home / ".dalsegno/ledger.jsonl"
    reader.enter(export)

    reader.enter(f"{run.replace('after-transfer', moment)} || exit", exit_code=128 + signal.SIGKILL)
    assert amounts(ledger) == at_the_kill

    assert "We have paid back 45.00" in reader.enter(resume)
    assert amounts(ledger) == [45]


@pytest.fixture
def refund(tmp_path, monkeypatch, clock):
    monkeypatch.setenv("BANK_TOKEN", "any-token")
    monkeypatch.setenv("BANK_LEDGER", str(tmp_path / "ledger.jsonl"))
    return runpy.run_path(str(ROOT / "examples/refund/pipeline.py"))


@pytest.mark.parametrize(
    ("amount", "paid", "said"),
    [
        (100, [100], "paid back 100.00"),
        (-5, [], "No refund"),
        (0, [], "No refund"),
        (480.01, [], "No refund"),
        (48_000, [], "No refund"),
    ],
)
def test_an_edited_refund_is_paid_only_within_what_was_paid(refund, tmp_path, amount, paid, said):
    edit = Decision.edit(json.dumps({"order": "A-1002", "amount": amount}))
    output = replace(refund["ensemble"], reviewer=lambda _: edit).run({"order": "A-1002"})
    assert said in output.raw
    assert amounts(tmp_path / "ledger.jsonl") == paid


def test_a_managers_reason_never_reaches_the_refunds_writer(refund):
    model = ScriptedModel(respond=refund["stand_in"])
    ensemble = replace(refund["ensemble"], reviewer=lambda _: Decision.reject("A likely fraud."))
    output = swap(ensemble, model=model).run({"order": "A-1002"})
    assert output.raw.endswith("No refund was made.")
    assert ["fraud" in str(request.messages) for request in model.requests[-2:]] == [True, False]


def test_the_refunds_stand_in_copes_with_a_call_that_has_no_result(refund):
    tools = {"refund": Mock(side_effect=TimeoutError), "find_refund": lambda: Done(None)}
    assert "no receipt" in swap(refund["ensemble"], tools=tools).run({"order": "A-1001"}).raw


def test_the_refunds_stand_in_copes_with_a_repeated_call(refund, tmp_path):
    model = ScriptedModel(*[call("refund", order="A-1001", amount=45)] * 2, respond=refund["stand_in"])
    assert "paid back 45.00" in swap(refund["ensemble"], model=model).run({"order": "A-1001"}).raw
    assert amounts(tmp_path / "ledger.jsonl") == [45]


@pytest.mark.parametrize("file", ["pipeline.py", "blocking.py"])
def test_the_research_parks_and_is_published_once(reader, file):
    run, *rest = (line.replace("pipeline.py", file) for line in usage("research"))
    reader.enter(run, exit_code=5)
    reader.paste("\n".join([*rest, run]))

    (article,) = (reader.home / ".dalsegno/articles.jsonl").read_text().splitlines()
    assert json.loads(article)["text"].startswith("# Report\nA note on this: What are tides?")


def test_a_second_extraction_tries_only_the_message_that_failed(reader):
    def model_calls():
        return [
            json.loads(line)["usage"]["model_calls"] for line in reader.enter(run, exit_code=1).splitlines()
        ]

    (run,) = usage("extract")
    assert (model_calls(), model_calls()) == ([1, 1, 3, 1], [1, 1, 6, 1])


def test_the_incident_report_names_the_service_from_the_logs(reader):
    (run,) = usage("incident")
    steps = call("commonest_error", service="payments"), lambda request: request.messages[-1].text
    with ScriptedServer(*steps, "The summary.", "The announcement.") as server:
        reader.variables |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "test-key"}
        reader.enter(run)

    report = (reader.home / "report.md").read_text()
    assert report == "# Incident in payments\n\nThe summary.\n\n## Announcement\n\nThe announcement.\n"


@pytest.fixture
def customer(tmp_path, monkeypatch):
    """A browser that has opened the support page. The app's worker is running."""
    monkeypatch.setenv("BANK_LEDGER", str(tmp_path / "ledger.jsonl"))
    monkeypatch.syspath_prepend(ROOT / "examples/support")
    app = runpy.run_path(str(ROOT / "examples/support/app.py"))["app"]
    pipeline = sys.modules.pop("pipeline")
    pipeline.PACE = 0
    with TestClient(app, base_url="http://127.0.0.1") as client:
        client.pipeline = pipeline
        client.get("/")
        yield client


def say(customer, id, text):
    lines = customer.post("/messages", json={"id": id, "text": text}).text.splitlines()
    return [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]


def decide(customer, decision):
    """Answer the one waiting refund, and return the reply that follows."""
    (request,) = Runs().pending()
    Runs().decide(request.id, decision)
    wait_until(lambda: customer.get("/messages").json()[-1]["status"] == "finished")
    return customer.get("/messages").json()[-1]


def test_support_refunds_an_order_once_and_only_after_an_approval(customer, tmp_path):
    for _ in range(2):
        assert "review" in [event["type"] for event in say(customer, "1", "Refund A-1002.")]
    assert say(customer, "2", "I approve it.") == [{"type": "busy"}]
    assert say(customer, "1", "Refund A-1001.") == [{"type": "refused"}]
    assert amounts(tmp_path / "ledger.jsonl") == []
    assert decide(customer, Decision.approve())["refunds"] == [{"order": "A-1002", "amount": 480}]

    say(customer, "3", "Refund A-1001.")
    assert decide(customer, Decision.edit('{"order": "A-1002", "amount": 1}'))["refunds"] == []
    assert amounts(tmp_path / "ledger.jsonl") == [480]


@pytest.mark.parametrize("amount", [-5, 0, 45.01, float("nan")])
def test_support_refunds_only_within_what_was_paid(customer, tmp_path, amount):
    with pytest.raises(Failure, match=r"at most 45\.00"):
        customer.pipeline.refund("A-1001", amount, Mock(idempotency_key="key"))
    assert amounts(tmp_path / "ledger.jsonl") == []


def test_support_shows_a_customer_no_reason_no_error_and_no_other_thread(customer, monkeypatch):
    say(customer, "1", "Refund A-1001.")
    assert "could not" in decide(customer, Decision.reject("Internal: a likely fraud."))["text"]
    monkeypatch.setattr(customer.pipeline, "stand_in", Mock(side_effect=Failure("auth", "Internal: no key.")))
    events = say(customer, "2", "Hello?")

    pages = [customer.get(f"/messages{path}") for path in ("", "/1/events", "/2/events")]
    assert pages[0].json()[-1]["exit_reason"] == "error"
    assert all(page.is_success and "Internal" not in page.text for page in pages)
    assert "Internal" not in str(events)

    customer.cookies.clear()
    assert customer.get("/messages").status_code == 422
    customer.get("/")
    assert (customer.get("/messages").json(), customer.get("/messages/1/events").status_code) == ([], 404)
