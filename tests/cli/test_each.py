"""`run --each`: its files, its cap and its failed items, as a real process."""

import csv
import json
import shlex
import textwrap
from pathlib import Path

import pytest
from support.command import forked
from support.sizes import sizes

from dalsegno import Runs

PIPELINE = """
    import os
    from datetime import datetime
    from decimal import Decimal
    from typing import Literal
    from dalsegno import *
    from dalsegno.testing import ScriptedModel

    def answer(request):
        row = request.messages[0].text.split()[0]
        with open("asked", "a") as log:
            print(row, file=log)
        return Failure("bad_request", "No.") if row.endswith("7") and os.path.exists("bug") else row

    main = Ensemble([Task("{row}", agent=Agent("Clerk", model=ScriptedModel(respond=answer)))])

    def order(zip_code: str, note: str, amount: float) -> list:
        return [zip_code, note, amount]

    orders = Ensemble([Task("Take it", handler=order)])

    @workflow
    def typed(flow, n: int = 5, price: Decimal | None = None, size: Literal[1, 2] = 1,
              tags: list[str] = [], at: datetime | None = None) -> str:
        return f"{n!r} {price} {size!r} {tags}"

    def once(n: int) -> int:
        if os.path.exists(f"seen{n}") and os.path.exists("bug"):
            raise Failure("bad_request", "Not twice.")
        open(f"seen{n}", "w").close()
        return n

    def pay(n: int) -> str:
        raise TimeoutError("The bank is silent. " * 20)

    unsure = Ensemble([Task("Pay", handler=pay)], name="unsure")
    gated = Ensemble([Task("Ask", handler=lambda ctx: "Hi.", review=Review("Fine?"))], name="gated")

    twins = Ensemble([Task("Once", handler=tool(once, idempotent=True))])
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")
    Path("flow.py").write_text(textwrap.dedent(PIPELINE))


def run(line, expect=0):
    done = forked(shlex.split(f"run flow.py:{line}"))
    assert done.returncode == expect, done.stderr
    return [json.loads(each) for each in done.stdout.splitlines()], done.stderr


def asked():
    """The rows that the model was asked about since the last look."""
    log = Path("asked")
    rows = log.read_text().split()
    log.write_text("")
    return sorted(rows)


@pytest.mark.parametrize("size", sizes(100, 2_000))
def test_a_csv_is_stopped_by_its_cap_goes_on_and_has_only_its_failed_rows_redone(size):
    rows = [f"{n:05}" for n in range(size)]
    Path("in.csv").write_text("Row;Note\n" + "".join(f"{row};a, b\n" for row in rows))
    Path("bug").touch()
    command, cap = "main --batch jan --each {} --max-cost {} --failed {}".format, size / 4_000

    lines, said = run(command("in.csv", cap, "failed.csv"), expect=1)
    reached, stored = asked(), Runs().stats()
    assert cap <= stored.usage.cost <= cap + 0.008
    assert reached == rows[: stored.runs]
    assert stored.by_exit_reason["error"] == sum(row.endswith("7") for row in reached)
    assert [line["exit_reason"] for line in lines[stored.runs :]] == [None] * (size - stored.runs)
    assert f"{size - stored.runs:,} not started" in said
    assert f"{size - stored.by_exit_reason['completed']:,} items left. To go on, run the same" in said

    assert "higher --max-cost" in run(command("in.csv", cap, "failed.csv"), expect=1)[1]
    assert (asked(), Runs().stats()) == ([], stored)

    lines, said = run(command("in.csv", 5, "failed.csv"), expect=1)
    bad = [row for row in rows if row.endswith("7")]
    assert asked() == sorted({*rows[stored.runs :], *bad})
    assert f"failed.csv has the {len(bad)} failed items" in said
    with Path("failed.csv").open(newline="") as file:
        assert [*csv.DictReader(file, delimiter=";")] == [{"Row": row, "Note": "a, b"} for row in bad]

    Path("bug").unlink()
    redone, _ = run(command("failed.csv", 5, "still.csv"))
    assert asked() == bad
    assert [line["run_id"] for line in redone] == [x["run_id"] for x in lines if not x["is_complete"]]
    assert Runs().stats().by_exit_reason == {"completed": size}


def test_a_cap_alone_exits_with_3_and_an_unnamed_batch_is_told_that_it_starts_afresh():
    Path("in.csv").write_text("row\n1\n2\n3\n")
    assert "may spend as much again" in run("main --each in.csv --max-cost 0.001 --concurrency 1", 3)[1]


@pytest.mark.parametrize("name", ["failed.jsonl", "failed.json", "failed.csv"])
def test_the_failed_file_reaches_the_second_of_two_equal_items(name):
    Path("in.csv").write_text("n\n1\n2\n1\n2\n3\n")
    Path("bug").touch()
    run(f"twins --each in.csv --concurrency 1 --failed {name}", expect=1)
    Path("bug").unlink()
    run(f"twins --each {name}")
    assert Runs().stats().by_exit_reason == {"completed": 5}


def test_the_advice_on_the_failed_file_works_as_printed():
    Path("in.csv").write_text("row\n1\n7\n")
    Path("bug").touch()
    _, said = run("main --each in.csv --failed 'my failed.csv'", expect=1)
    _, said = run(f"main {said.rpartition('give: ')[2]}", expect=1)
    Path("bug").unlink()
    assert [line["raw"] for line in run(f"main {said.rpartition('give: ')[2]}")[0]] == ["7"]


@pytest.mark.parametrize(("target", "code", "verb"), [("unsure", 1, "settle"), ("gated", 5, "review")])
def test_items_that_need_a_person_are_counted_and_the_printed_commands_help(target, code, verb):
    Path("in.csv").write_text("n\n1\n2\n")
    command = f"{target} --each in.csv --store other.db"
    lines, said = run(command, expect=code)
    assert "2 items can't go on without a person" in said
    assert " ".join(lines[0]["cause"].split()) in said
    first, *_, listing = (shlex.split(x, comments=True)[1:] for x in said.splitlines() if x.startswith("  "))
    assert all(line["run_id"] in forked(listing).stdout for line in lines)
    assert (first[0], forked(first).returncode) == (verb, 0)
    lines, said = run(command, expect=code)
    assert [line["is_complete"] for line in lines] == [True, False]
    assert "1 item can't go on" in said


ORDERS = [["00100", 'Hé, "you"\nthere', 1250.5], ["01103", "", -4]]
OBJECTS = [dict(zip(["zip_code", "note", "amount"], each, strict=True)) for each in ORDERS]
CSV = 'zip_code,note,amount\n00100,"Hé, ""you""\nthere",1250.5\n01103,,-4\n'
SAVED_AS = {
    "excel.csv": "\ufeff" + CSV.replace("\n", "\r\n").replace("1250.5", '"1,250.50"'),
    "german.csv": 'sep=;\nOrders, 2026;;\n\nZIP Code;Note;Amount\n="00100";"Hé, ""you""\nthere";1.250,5\n'
    ";;\n01103;;−4",
    "pandas.txt": '\tzip_code\tnote\tamount\n0\t00100\t"Hé, ""you""\nthere"\t1250.5\n1\t01103 \t\t-4.0\n',
    "joined.csv": CSV.replace("01103", "\ufeffzip_code,note,amount\n01103"),
    "array.json": "\ufeff\n" + json.dumps(OBJECTS, indent=2),
    "jq.out": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_the_items_are_the_same_however_the_file_was_saved(name):
    Path(name).write_bytes(SAVED_AS[name].encode())
    assert [line["parsed"] for line in run(f"orders --each {name}")[0]] == ORDERS


def test_another_encoding_has_to_be_named():
    Path("in.csv").write_text(CSV, "utf-16")
    assert "--encoding" in run("orders --each in.csv", expect=2)[1]
    assert [line["parsed"] for line in run("orders --each in.csv --encoding utf-16")[0]] == ORDERS


@pytest.mark.parametrize("name", ["in.json", "in.csv"])
def test_items_may_be_longer_than_any_buffer(name):
    notes = ["é" * size for size in (200_000, 1, 70_000)]
    array = json.dumps([{"zip_code": "1", "note": note, "amount": 1} for note in notes])
    table = "zip_code,note,amount\n" + "".join(f"1,{note},1\n" for note in notes)
    Path(name).write_text(array if name == "in.json" else table, "utf-8")
    assert [line["parsed"][1] for line in run(f"orders --each {name}")[0]] == notes


def test_cells_take_their_parameters_types_and_empty_ones_their_defaults():
    Path("in.csv").write_text('n;price;size;tags\n007;19,90;2;"[""a""]"\n1 200;;;\n;0.10\n')
    assert [line["raw"] for line in run("typed --each in.csv")[0]] == [
        "7 19.90 2 ['a']",
        "1200 None 1 []",
        "5 0.10 1 []",
    ]


@pytest.mark.parametrize(
    ("target", "text", "said"),
    [
        ("typed", "n\n1\n1.000\n", "line 3: n is 1.000, which can be read two ways"),
        ("typed", "n;price\n1;1.250\n", "line 2: price is 1.250, which can be read two ways"),
        ("typed", "at\n45000\n", "line 2: at is 45000, which is no date"),
        ("main", 'row\n1\n"2\n3\n', "line 3: it is not CSV"),
        ("main", "row,note,\n1,a, b\n", "line 2: it has 3 values under 2 headings"),
        ("main", "row,Row\n1,2\n", "two columns mean 'row'"),
        ("main", "text,note\nrow 1,2\n", "with the headings: text, note"),
        ("main", '[{"row": 1},\n{"row": 2}', "line 2: a comma or the closing ] is missing"),
        ("main", '[{"row": 1},\n\n{"row": }]\n', "line 3: not JSON"),
        ("main", '[{"row": 1},\n2]', "line 2: not a JSON object"),
        ("main", "[]", "has no items"),
        ("main --failed ./in", "row\n1\n", "would overwrite the items"),
        ("main --failed no/where", "row\n1\n", "Can't write no/where"),
        ("main --failed out.csv", '{"row": 1}', "is JSON"),
        ("main --max-cost -1", "row\n1\n", "max_cost"),
    ],
)
def test_what_could_be_misread_or_lost_is_refused_before_anything_runs(target, text, said):
    Path("in").write_text(text)
    assert said in run(f"{target} --each in", expect=2)[1]
    assert (Runs().list(), Path("in").read_text()) == ([], text)
