"""Secrets are planted all over some runs, and nothing that is printed, served or sent may hold one."""

import json
import logging
import os
import pty
import subprocess
import sys
from contextlib import suppress
from unittest.mock import AsyncMock

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.testclient import TestClient

from dalsegno import (
    Agent,
    Decision,
    Ensemble,
    Failure,
    Review,
    Runs,
    Task,
    TaskExecutionError,
    tool,
    workflow,
)
from dalsegno.cli import build_app
from dalsegno.cli.progress import ProgressPrinter
from dalsegno.cli.reviewer import TerminalReviewer
from dalsegno.dashboard import create_app
from dalsegno.integrations import webhook
from dalsegno.integrations.otel import Tracing
from dalsegno.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("clock")

PLANTED = {
    "in the environment": "env-Quince-11",
    "in an input": "input-Medlar-22",
    "in a label": "label-Sloe-33",
    "in an argument": "argument-Damson-44",
    "in a result": "result-Rowan-55",
    "on a command line": "option-Bullace-66",
    "in a reviewer's text": "sk-" + "Rev7" * 8,
    "in a draft": "sk-" + "Dra8" * 8,
}
ENV, INPUT, LABEL, ARGUMENT, RESULT, OPTION, FEEDBACK, DRAFT = PLANTED.values()
INPUTS, LABELS = {"site": "harbour", "password": INPUT}, {"team": "ops", "api_key": LABEL}
ENSEMBLES = "call", "draft", "unknown", "done"


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", ENV)
    monkeypatch.setenv("COLUMNS", "400")


def log_in(user: str, password: str) -> dict:
    return {"access_token": RESULT, "note": f"{user} used {password} and {ENV}"}


def deploy(command: list[str], password: str) -> str:
    raise subprocess.CalledProcessError(1, command)


@tool(idempotent=True)
def fetch(padding: str, visit: str) -> str:
    raise Failure("not_found", f"No such visit for {ENV}.")


async def steps(flow, site: str, password: str):
    """It passes a step's secret result on, under names that give nothing away."""
    visit = (await flow.call(log_in, "ann", ARGUMENT))["access_token"]
    await flow.ask(Agent("Ops", model=ScriptedModel(f"Use {DRAFT}.")), f"Open {site}: {password} {visit}")
    with suppress(TaskExecutionError):
        await flow.call(fetch, "x" * 26, visit)  # a heading cuts the arguments inside the secret


async def raising(flow, site: str, password: str):
    await steps(flow, site, password)
    raise RuntimeError(f"Neither {password} nor {ENV} is right.")


async def asking(flow, site: str, password: str):
    await steps(flow, site, password)
    await flow.review(f"Go on with {password}?", f"Use {DRAFT}.")


def pipelines(**options):
    """By run id. They wait at a call, wait at a draft, end with an unknown outcome, and complete.

    Then one workflow raises, and one waits.
    """

    def pipeline(name, *script, login_review=None, review=None):
        script = call("log_in", user="ann", password=ARGUMENT), *script
        tools = [tool(log_in, review=login_review), deploy]
        model = ScriptedModel(Failure("overloaded", f"Busy, {ENV}."), *script)
        task = Task("Deploy {site}", name="work", agent=Agent("Ops", model=model, tools=tools), review=review)
        return Ensemble([task], name=name, **options)

    return {
        "call": pipeline("call", login_review=Review("Log in to {site} with {password}?")),
        "draft": pipeline("draft", "First.", f"Use {DRAFT}.", review=Review("Is {password} right?")),
        "unknown": pipeline(
            "unknown", call("deploy", command=["ship", "--password", OPTION], password=ARGUMENT)
        ),
        "done": pipeline("done", f"Use {DRAFT} and {ENV}."),
        "raising": workflow(raising, **options),
        "asking": workflow(asking, **options),
    }


def play(only=None, **options):
    """Make the runs, and return each one's output or error."""
    endings = []
    for run_id, ensemble in pipelines(**options).items():
        if only and run_id not in only:
            continue
        try:
            endings.append(ensemble.run(INPUTS, run_id=run_id, labels=LABELS))
        except TaskExecutionError as error:
            endings.append(error)
        if run_id == "draft" and endings[-1].pending_reviews:
            Runs().decide(endings[-1].pending_reviews[0].id, Decision.revise(f"Mention {FEEDBACK}."))
            endings.append(ensemble.resume(run_id))
    return endings


def dalsegno(capfd, *words):
    capfd.readouterr()
    build_app(words[0])(words, standalone_mode=False)
    return "".join(capfd.readouterr())


def browser():
    client = TestClient(create_app(Runs(), token="t" * 20), base_url="http://127.0.0.1:8347")
    client.headers["Authorization"] = f"Bearer {'t' * 20}"
    return client


def command(*words):
    def printed(capfd, **_):
        play()
        return "".join(dalsegno(capfd, *(w.replace("RUN", run_id) for w in words)) for run_id in pipelines())

    return printed


def page(path):
    def served(**_):
        play()
        return "".join(browser().get(path.replace("RUN", run_id)).text for run_id in pipelines())

    return served


def run_command(*flags):
    def printed(capfd, tmp_path, **_):
        flow = tmp_path / "planted.py"
        flow.write_text(f"from {__name__} import pipelines\nglobals().update(pipelines())\n")
        given = [f"--input={k}={v}" for k, v in INPUTS.items()] + [
            f"--label={k}={v}" for k, v in LABELS.items()
        ]
        return "".join(dalsegno(capfd, "run", f"{flow}:{name}", *given, *flags) for name in pipelines())

    return printed


def review_command(capfd, **_):
    play()
    return dalsegno(capfd, "review", "call", "--approve", "--json") + dalsegno(
        capfd, "review", "unknown", "--stop"
    )


def refused_form(**_):
    play()
    return browser().post("/run?id=call", data={"action": "revise", "review": "0", "text": FEEDBACK}).text


def live_progress(capfd, **_):
    play(listeners=[ProgressPrinter(["work"])])
    return capfd.readouterr().err


def terminal_reviewer(capfd, keyboard, **_):
    keyboard("l", "v", FEEDBACK, "a", "l")
    play(reviewer=TerminalReviewer(ProgressPrinter(["work"]), Runs()))
    return capfd.readouterr().err


def spans(**_):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    play(listeners=[Tracing(provider)])
    return "".join(span.to_json() for span in exporter.get_finished_spans())


def alerts(monkeypatch, **_):
    posts = []
    monkeypatch.setattr(webhook.Endpoint, "webhook", lambda _, body, _id: posts.append(body))
    hook = webhook.Webhook("http://127.0.0.1:9/")
    play(listeners=[hook])
    assert hook.flush()
    return repr(posts)


def logs(caplog, **_):
    caplog.set_level(logging.DEBUG, "dalsegno")
    play()
    return caplog.text


def log_records(caplog, **_):
    logs(caplog)
    return repr([vars(record) for record in caplog.records])


def errors(**_):
    return repr([(str(error), vars(error)) for error in play() if isinstance(error, Exception)])


def dicts(**_):
    outputs = [getattr(ending, "output", ending) for ending in play(ENSEMBLES)]
    records = [
        *outputs,
        *Runs().list(),
        *Runs().pending(),
        *(e for id in ENSEMBLES for e in Runs().events(id)),
    ]
    text = json.dumps([record.to_dict() for record in records])
    return text.replace(f"ann used {ARGUMENT}", "")  # a result's event knows nothing of its call's event


@pytest.fixture
def keyboard(monkeypatch):
    """Type lines ahead, on a terminal that stands in for standard input."""
    monkeypatch.setattr(TerminalReviewer, "_drop_early_keys", AsyncMock())
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", buffering=0) as keys, os.fdopen(theirs) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield lambda *lines: keys.write("".join(f"{line}\n" for line in lines).encode())


EXITS = {  # each with a sign that it showed the text around the secrets
    "show": (command("show", "RUN"), "Log in to harbour with [redacted]?"),
    "show --verbose": (command("show", "RUN", "--verbose"), "ann used [redacted] and [redacted]"),
    "show --json": (command("show", "RUN", "--json"), "Log in to harbour with [redacted]?"),
    "runs": (command("runs"), "may or may not"),
    "runs --json": (command("runs", "--json"), '"team": "ops"'),
    "run": (run_command(), "Use [redacted] and [redacted]."),
    "run --json": (run_command("--json"), "Use [redacted] and [redacted]."),
    "review": (review_command, "has no open review"),
    "live progress": (live_progress, "Busy, [redacted]."),
    "terminal reviewer": (terminal_reviewer, "Use [redacted]."),
    "overview": (page("/"), "Is [redacted] right?"),
    "review inbox": (page("/reviews"), "Is [redacted] right?"),
    "list of runs": (page("/runs"), "may or may not"),
    "run's page": (page("/run?id=RUN"), "Mention [redacted]."),
    "metrics": (page("/metrics"), 'source="deploy"'),
    "refused form": (refused_form, "This is what you wrote"),
    "spans": (spans, "execute_tool deploy"),
    "webhook": (alerts, "needs a person"),
    "logs": (logs, "Busy, [redacted]."),
    "log records": (log_records, "ops"),
    "errors": (errors, "ship"),
    "to_dict": (dicts, "harbour"),
}


@pytest.mark.parametrize("name", EXITS)
def test_no_secret_gets_out(name, capfd, caplog, monkeypatch, tmp_path, keyboard):
    exit_, sign = EXITS[name]
    text = exit_(capfd=capfd, caplog=caplog, monkeypatch=monkeypatch, tmp_path=tmp_path, keyboard=keyboard)
    assert [where for where, secret in PLANTED.items() if secret[:12] in text] == []
    assert sign in text


def test_a_workflows_error_that_quotes_a_steps_secret_is_shown_without_it(capfd):
    @workflow
    async def careless(flow):
        visit = (await flow.call(log_in, "ann", ARGUMENT))["access_token"]
        raise RuntimeError(f"Neither {visit} nor {ARGUMENT} is right.")

    with pytest.raises(TaskExecutionError):
        careless.run(run_id="r")
    for text in (
        dalsegno(capfd, "show", "r", "--verbose"),
        dalsegno(capfd, "show", "r", "--json"),
        browser().get("/run?id=r").text,
    ):
        assert "Neither [redacted] nor [redacted] is right." in text
        assert [secret for secret in (RESULT, ARGUMENT) if secret in text] == []


def test_a_workflows_result_is_printed_whole_and_its_steps_without_their_secrets(capfd):
    printed = dalsegno(capfd, "run", f"{__name__}:renewing", "--json").splitlines()[0]
    output = json.loads(printed)
    assert output["parsed"] == RESULT
    assert RESULT not in json.dumps(output["completed_outputs"])


@workflow
async def renewing(flow):
    return (await flow.call(log_in, "ann", ARGUMENT))["access_token"]


def test_the_program_itself_gets_the_real_values():
    at_call, _, at_draft, _, done = play(ENSEMBLES)
    assert at_call.pending_reviews[0].arguments["password"] == ARGUMENT
    assert at_draft.pending_reviews[0].output.raw == f"Use {DRAFT}."
    assert done.raw == f"Use {DRAFT} and {ENV}."


def test_a_failure_that_quotes_a_secret_from_a_list_of_variables_is_shown_without_it(capfd):
    def launch(env: list[dict]) -> str:
        raise RuntimeError(f"{env[0]['value']} was refused.")

    with pytest.raises(TaskExecutionError, match=r"\[redacted\] was refused"):
        Ensemble([Task("Launch", handler=launch)]).run(
            {"env": [{"name": "DB_PASSWORD", "value": INPUT}]}, run_id="r"
        )
    assert INPUT not in dalsegno(capfd, "show", "r", "--full") + browser().get("/run?id=r").text


def test_a_failure_that_quotes_a_secret_input_or_argument_is_stored_without_it():
    def log_in(password: str) -> str:
        raise RuntimeError(f"Neither {password} nor {INPUT} is right.")

    agent = Agent("Ops", model=ScriptedModel(call("log_in", password=ARGUMENT)), tools=[log_in])
    with pytest.raises(TaskExecutionError, match=r"Neither \[redacted\] nor \[redacted\]"):
        Ensemble([Task("Log in", agent=agent)]).run(INPUTS)
    assert "Neither [redacted] nor [redacted]" in Runs().list()[0].cause
