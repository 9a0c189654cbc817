"""The reviewer at a terminal, with a person who types on cue."""

import os
import pty
import select
import sys
import threading

import pytest
from support.processes import PATIENCE
from support.refunds import refunds

from dalsegno import Decision, Runs
from dalsegno.cli import reviewer
from dalsegno.cli.progress import ProgressPrinter


@pytest.fixture
def converse(monkeypatch):
    """Run the refunds. Each reply is typed, or called, once its cue is on the screen."""

    def converse(amounts, *exchanges):
        ours, theirs = pty.openpty()
        paid, cues = [], []

        def person():
            screen = ""
            for cue, reply in exchanges:
                while cue not in screen and select.select([ours], [], [], PATIENCE)[0]:
                    screen += os.read(ours, 65_536).decode(errors="ignore")
                cues.append(cue in screen)
                screen = screen.partition(cue)[2]
                reply() if callable(reply) else os.write(ours, reply.encode())

        with (
            os.fdopen(theirs) as stdin,
            os.fdopen(os.dup(theirs), "w") as stderr,
            monkeypatch.context() as patch,
        ):
            patch.setattr(sys, "stdin", stdin)
            patch.setattr(sys, "stderr", stderr)
            patch.setattr(reviewer, "_READING_TIME", 0.01)
            (typing := threading.Thread(target=person, daemon=True)).start()
            asking = reviewer.TerminalReviewer(ProgressPrinter(["refund"]), Runs())
            refunds(paid, *amounts, reviewer=asking).run(run_id="r")
            typing.join(PATIENCE)
        os.close(ours)
        assert cues == [True] * len(exchanges)
        return paid

    return converse


def test_a_key_pressed_twice_does_not_approve_the_next_refund(converse):
    exchanges = [("cracked", ""), ("later (l)", "a\na\n"), ("9000", ""), ("later (l)", "l\n")]
    assert converse([300, 9000], *exchanges) == [300]


def test_an_edit_goes_field_by_field_and_is_confirmed(converse):
    first = [("later (l)", "e\n"), ("[A-1002]", "\n"), ("[480.0]", "-5\n"), ("note,", "\n"), ("must be", "")]
    again = [("[A-1002]", "\n"), ("[-5]", "300\n"), ("note,", "\n"), ("480.0 → 300", ""), ("(y/n)", "y\n")]
    assert converse([480], *first, *again) == [300]


def test_a_person_who_loses_a_race_is_told_who_won(converse):
    def colleague():
        Runs().decide(Runs().get("r").pending_reviews[0].id, Decision.reject(), by="Bea")

    assert converse([480], ("later (l)", colleague), ("Rejected by Bea", "\n")) == []


def test_a_user_with_no_name_in_the_system_can_decide(converse, monkeypatch):
    def no_such_user():
        raise KeyError("getpwuid(): uid not found")

    monkeypatch.setattr("getpass.getuser", no_such_user)
    assert converse([480], ("later (l)", "a\n")) == [480]
    assert [e.data["by"] for e in Runs().events("r") if e.type == "review_decided"] == ["unknown"]
