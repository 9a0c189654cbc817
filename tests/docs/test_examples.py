"""Each pipeline in examples/ does what its docstring says. tests/cli/ runs the demo."""

import ast
import json

from docs.pages import ROOT, commands

from dalsegno.testing import ScriptedServer, call


def usage(example):
    """The indented lines of the pipeline's docstring."""
    source = (ROOT / "examples" / example / "pipeline.py").read_text(encoding="utf-8")
    lines = ast.get_docstring(ast.parse(source)).splitlines()
    return commands("\n".join(line for line in lines if line.startswith("    ")))


def test_there_is_no_other_program():
    programs = {path.relative_to(ROOT / "examples").as_posix() for path in ROOT.glob("examples/**/*.py")}
    pipelines = {f"{example}/pipeline.py" for example in ("extract", "incident", "refund")}
    assert programs == {*pipelines, "refund/manager.py", "incident/demo.py"}


def test_the_refund_parks_is_approved_and_is_taken_back(reader):
    export, run, *rest = usage("refund")
    reader.enter(export)
    reader.enter(run, exit_code=5)
    reader.paste("\n".join(rest))

    ledger = (reader.home / ".dalsegno/ledger.jsonl").read_text().splitlines()
    assert [json.loads(line)["amount"] for line in ledger] == [480, -480]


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
