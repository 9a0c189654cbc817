"""The command, as a real process."""

import json
import os
import pty
import re
import select
import shlex
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest
from support.command import COMMAND, forked, fresh
from support.sizes import thorough

from dalsegno import Runs

EXAMPLES = Path(__file__).parents[2] / "examples"

PIPELINE = """
    import os
    from dalsegno import *
    from dalsegno.testing import ScriptedModel

    print("noise at import")

    def answer(request):
        if os.path.exists("no-credit"):
            return Failure("quota", "No credit \\x1b[2J[bold]left.")
        return request.messages[0].text.splitlines()[0]

    def send(ctx):
        print("noise in a tool")
        if os.path.exists("bug"):
            raise KeyError("password=hunter2hunter2")
        return "sent " + ctx.outputs["write"].raw

    writer = Agent("Writer", model=ScriptedModel(respond=answer))
    write = Task("{text}", name="write", agent=writer)
    count = Task("Count", name="count", handler=lambda: 1)
    main = Ensemble([count, write, Task("Send", name="send", handler=send)])
    lenient = Ensemble([Task("{text}", agent=writer, fallback=lambda: "stock")])
    gated = Ensemble([Task("{text}", name="write", agent=writer, review=Review(timeout=600))])
    unasked = Review(timeout=0.001, on_timeout="continue")
    heedless = Ensemble([Task("{text}", name="write", agent=writer, review=unasked)])
    hasty = Ensemble([Task("{text}", name="write", agent=writer, review=Review(timeout=0.001))])
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    Path("flow.py").write_text(textwrap.dedent(PIPELINE))


@pytest.fixture(autouse=True, params=[forked, thorough(fresh)])
def _each_way_to_start(request, monkeypatch):
    monkeypatch.setattr(dalsegno, "start", request.param, raising=False)


def dalsegno(line, expect=0):
    done = dalsegno.start(shlex.split(line))
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done


def offered(done):
    """The commands that an ending suggests, less the word "dalsegno" and any comment."""
    lines = [line.split("  #")[0].strip() for line in done.stderr.splitlines()]
    return [line.removeprefix("dalsegno ") for line in lines if line.startswith("dalsegno ")]


def test_the_result_alone_goes_to_standard_output():
    done = dalsegno("run flow.py:main -i text=a=b --label team=x")
    assert done.stdout == "sent a=b\n"
    assert "completed" in done.stderr
    (listed,) = json.loads(dalsegno("runs --json --exit-reason completed --label team=x").stdout)
    shown = json.loads(dalsegno(f"show {listed['run_id'][:5]} --json").stdout)
    assert (shown["raw"], shown["is_complete"]) == ("sent a=b", True)


def test_a_completed_run_says_why_it_needs_a_person():
    dalsegno.start(shlex.split("run flow:heedless -i text=hi --run-id r"))
    why = "Nobody answered the review of 'write' in time."
    assert why in dalsegno("resume flow:heedless r").stderr
    assert why in dalsegno("show r").stdout


def test_a_failure_says_its_cause_what_is_saved_and_a_command_that_works():
    Path("no-credit").touch()
    done = dalsegno("run flow:main -i text=hi --run-id 'my run' --store 'my store.db' --json", expect=1)
    assert json.loads(done.stdout)["exit_reason"] == "error"
    assert re.search(r"Saved +count.*\n.*Effects .* in task 'count'", done.stderr)
    shown = dalsegno("show my --store 'my store.db'").stdout
    for text in (done.stderr, shown, dalsegno("runs --store 'my store.db'").stdout):
        assert "\\x1b[2J[bold]left" in text
        assert "\x1b" not in text
    assert "send  not started" in shown
    Path("no-credit").unlink()
    (resume,) = offered(done)
    assert dalsegno(resume).stdout == "sent hi\n"


def test_strict_makes_a_degraded_result_exit_with_1():
    Path("no-credit").touch()
    assert "degraded" in dalsegno("run flow.py:lenient -i text=hi --run-id r").stderr
    assert dalsegno("resume flow.py:lenient r --strict", expect=1).stdout == "stock\n"


def test_an_unknown_outcome_is_settled_with_the_commands_that_it_offers():
    Path("bug").touch()
    done, _, resume = offered(dalsegno("run flow.py:main -i text=hi --run-id r", expect=1))
    verbose = dalsegno("show r --verbose").stdout
    assert ("in send" in verbose, "hunter2" in verbose, "ladder.py" in verbose) == (True, False, False)
    dalsegno("rollback flow.py:main r", expect=1)
    dalsegno(f"{done} --result 'by hand'")
    assert dalsegno(resume).stdout == "by hand\n"


def test_a_review_parks_stops_and_is_edited():
    assert "Accept the output" in dalsegno("run flow.py:gated -i text=draft --run-id r", expect=5).stderr
    dalsegno("review r --approve --stop", expect=2)
    dalsegno("review r --stop")
    assert "no open review" in dalsegno("review r --approve", expect=1).stderr
    dalsegno("resume flow.py:gated r", expect=3)
    dalsegno("resume flow.py:gated r", expect=5)
    dalsegno("review r --edit better")
    assert dalsegno("resume flow.py:gated r").stdout == "better\n"


def test_a_timeout_exits_with_4_and_prune_keeps_it_unless_told():
    dalsegno("run flow.py:hasty -i text=draft --run-id r", expect=4)
    assert json.loads(dalsegno("prune --older-than 0s --json").stdout) == []
    assert dalsegno("prune --older-than 0s --resumable").stdout == "Deleted 1 run.\n"


def test_cancel_ends_a_parked_run():
    dalsegno("run flow.py:gated -i text=draft --run-id r", expect=5)
    assert json.loads(dalsegno("cancel r --json").stdout)["exit_reason"] == "user_exit_early"


def test_check_makes_no_call_and_no_store():
    assert json.loads(dalsegno("check flow.py:main --json").stdout)["inputs"] == ["text"]
    assert not Path(Runs().store.location).exists()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("run flow.py", "Use flow.py:main or"),
        ("run nothing.py", "no file nothing.py"),
        ("check broken.py", "broken.py, line 2, can't be loaded: ZeroDivisionError"),
        ("run flow.py:main", "'text' is missing"),
        ("run flow.py:main -i text", "KEY=VALUE"),
        ("show nothing", "no run 'nothing'"),
        ("prune --older-than soon", "as in 30d"),
    ],
)
def test_bad_usage_exits_with_2_and_says_why(line, said):
    Path("broken.py").write_text("\n1 / 0\n")
    assert said in dalsegno(line, expect=2).stderr


def test_each_gives_a_line_out_for_each_line_in_however_the_file_was_saved():
    Path("in.jsonl").write_bytes('\ufeff{"text": "é"}\r\n\r\n  \r\n{"text": "a\u2028b"}'.encode())
    done = dalsegno("run flow.py:main --each in.jsonl")
    assert [json.loads(line)["raw"] for line in done.stdout.splitlines()] == ["sent é", "sent a"]
    assert "2 items: 2 completed" in done.stderr


def test_each_reports_every_bad_line_by_number_before_anything_is_spent():
    Path("in.jsonl").write_text(
        '{"text": "a"}\n\n{"text": \n[1]\n{"other": 1}\n{"text": NaN}\n{"text": "a"}\n'
    )
    said = dalsegno("run flow.py:main --each in.jsonl --key text", expect=2).stderr
    assert [n for n in range(1, 8) if f"line {n}:" in said] == [3, 4, 5, 6, 7]
    assert Runs().list() == []


def converse(line, *exchanges):
    """Run the command on a terminal, and type each reply once its cue has appeared."""
    ours, theirs = pty.openpty()
    screen = ""
    with subprocess.Popen(
        [*COMMAND, *line.split()], stdin=theirs, stderr=theirs, stdout=subprocess.PIPE
    ) as process:
        for cue, reply in exchanges:
            while cue not in screen:
                assert select.select([ours], [], [], 60)[0], screen
                screen += os.read(ours, 65_536).decode(errors="ignore")
            screen = screen.partition(cue)[2]
            os.write(ours, reply.encode())
        printed = process.communicate(timeout=60)[0].decode()
    os.close(ours)
    os.close(theirs)
    return process.returncode, printed


def test_the_terminal_reviewer_counts_down_and_takes_a_decision():
    exchanges = [("later (l)", ""), ("\x1b7", "what?\n"), ("later (l)", "e\n"), ("instead", "typed\n")]
    exchanges.append(("(y/n)", "y\n"))
    assert converse("run flow.py:gated -i text=draft", *exchanges) == (0, "typed\n")


@pytest.mark.parametrize("reply", ["l\n", "\x04"])
def test_later_or_the_end_of_input_parks_the_run(reply):
    assert converse("run flow.py:gated -i text=draft", ("later (l)", reply)) == (5, "")


def test_the_refund_example_is_approved_from_another_process_and_rolled_back(monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", "very-own-token")
    target, ledger = EXAMPLES / "refund/pipeline.py", Path(".dalsegno/ledger.jsonl")
    dalsegno(f"run {target} -i order=A-1001")
    dalsegno(f"run {target} -i order=A-1002 --run-id big", expect=5)
    subprocess.run([sys.executable, EXAMPLES / "refund/manager.py"], check=True)
    assert "480.00" in dalsegno(f"resume {target} big").stdout
    assert dalsegno(f"rollback {target} big").stdout == "Undone: refund\n"
    assert [json.loads(line)["amount"] for line in ledger.read_text().splitlines()] == [45, 480, -480]
    assert not any(b"very-own-token" in path.read_bytes() for path in Path("store").iterdir())


def test_the_extraction_example_fails_only_the_message_with_no_invoice():
    folder = EXAMPLES / "extract"
    done = dalsegno(f"run {folder}/pipeline.py --each {folder}/messages.jsonl --key id", expect=1)
    amounts = [(json.loads(line)["parsed"] or {}).get("amount") for line in done.stdout.splitlines()]
    assert amounts == [1250, 89.9, None, 340.5]


def test_the_demo_recovers_stops_is_killed_and_writes_its_report_once():
    demo = subprocess.run(
        [sys.executable, EXAMPLES / "incident/demo.py"], capture_output=True, text=True, check=True
    )
    for said in ("No real model", "rate_limit", "malformed_output", "quota", "Saved  triage", "(killed)"):
        assert said in demo.stdout
    (report,) = Path(".dalsegno").glob("*.md")
    assert report.read_text().count("# Incident in payments") == 1


def test_a_handler_can_neither_fake_an_exit_code_nor_spoil_the_json():
    handler = "tool(lambda: os.system('echo noise') or sys.exit(0), idempotent=True)"
    Path("rude.py").write_text(
        f"import os, sys\nfrom dalsegno import *\ne = Ensemble([Task('a', handler={handler})])"
    )
    done = dalsegno("run rude.py --json", expect=1)
    assert json.loads(done.stdout)["exit_reason"] == "error"
    assert "sys.exit(0)" in done.stderr


def test_the_version_is_the_packages():
    assert dalsegno("--version").stdout == f"dalsegno {version('dalsegno')}\n"


@pytest.mark.parametrize("line", ["runs", "runs --json"])
def test_a_reader_that_leaves_ends_the_command_quietly(line):
    dalsegno("run flow.py:lenient -i text=Hello")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        done = subprocess.run([*COMMAND, *line.split()], stdout=closed, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_command_that_loads_no_pipeline_names_the_runs_target(monkeypatch):
    dalsegno("run flow.py:gated -i text=hi --run-id r", expect=5)
    assert "dalsegno resume flow.py:gated r" in dalsegno("show r").stdout

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    resume = dalsegno("review r --approve").stdout.splitlines()[-1].strip()

    assert dalsegno(resume.removeprefix("dalsegno ")).stdout == "hi\n"
