"""`dalsegno locate`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dalsegno.cli import build_app
from dalsegno.testing import ScriptedServer

ROOT = Path(__file__).parents[2]
ADDRESSES = str(ROOT / "examples" / "addresses.csv")


def run(*arguments):
    return CliRunner().invoke(build_app(), ["locate", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("question", "status", "code"),
    [
        ("Kaivokatu 2, Helsinki", "ok", 0),
        ("Helsinki, FI Kaivokatu 2", "ok", 0),
        ("Finland, Helsinki, Kaivokatu 2", "ok", 0),
        ("Kaivokatu 999, Helsinki", "degraded", 0),
        ("", "failed", 1),
    ],
)
def test_the_exit_code_follows_the_status(question, status, code):
    text, data = (run(question, "--addresses", ADDRESSES, "--store", "x", *flag) for flag in ([], ["--json"]))
    assert (text.exit_code, data.exit_code) == (code, code)
    assert text.stdout.startswith(f"{status}: {json.loads(data.stdout)['message']}\n")


def test_with_no_lookup_it_says_how_to_set_one_up():
    assert "--addresses FILE or --nominatim URL" in run("1 Main St, Mountain View").stdout
    for question in ("1 Main St, Mountain View", "서울 중구 세종대로 110"):
        assert "--addresses FILE" in json.loads(run(question, "--json").stdout)["message"]


def test_a_files_text_is_never_markup_or_an_escape(tmp_path):
    (tmp_path / "a.csv").write_text("LON,LAT,NUMBER,STREET,REGION\n5.1,6.2,1,Elm St,[red]\x1b[2J\n")
    printed = run("1 Elm St", "--addresses", str(tmp_path / "a.csv")).stdout
    assert "[red]" in printed
    assert "\x1b" not in printed


def test_a_model_reads_the_question(monkeypatch):
    with ScriptedServer('{"street": "10 broad street", "city": "reading"}') as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "scripted-api-key")
        result = run("it goes to 10 broad street reading sometime soon", "--model", "openai:scripted")
    assert "Reading (England, United Kingdom)" in result.stdout


def test_the_docs_show_the_graph_as_it_is():
    mermaid = run("--graph").stdout
    assert "diagnose_failure" in mermaid
    assert mermaid in (ROOT / "docs" / "locate.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments",
    [[], ["Oslo", "--language", "fi"], ["Oslo", "--addresses", ADDRESSES, "--nominatim", "http://127.0.0.1"]],
)
def test_bad_usage_says_what_to_give(arguments):
    result = run(*arguments)
    assert result.exit_code == 2
    assert "Give" in result.stderr
