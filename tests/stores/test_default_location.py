"""Where the default store is, and that a tool can't move it."""

import os
import shutil
from pathlib import Path

import pytest

from dalsegno import Ensemble, Runs, StoreError, Task, ValidationError


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.delenv("DALSEGNO_STORE")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home/project/a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "home/project/a/b")


def folder_of(runs):
    return Path(runs.store.location).parent.parent


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        ([], "project/a/b"),
        (["project/.dalsegno/"], "project"),
        (["project/.dalsegno/", "project/a/.dalsegno/"], "project/a"),
        (["project/.dalsegno/", "project/a/.dalsegno"], "project"),
        (["project/.dalsegno/", "project/.git/"], "project"),
        (["project/.dalsegno/", "project/a/.git/"], "project/a/b"),
        (["project/.dalsegno/", "project/a/.git"], "project/a/b"),
        (["project/.dalsegno/", "project/a/b/pyproject.toml"], "project/a/b"),
        (["project/pyproject.toml"], "project/a/b"),
        ([".dalsegno/"], "project/a/b"),
        (["../.dalsegno/"], "project/a/b"),
    ],
)
def test_the_nearest_folder_of_the_project_is_used(made, expected, tmp_path):
    for name in made:
        path = tmp_path / "home" / name
        path.mkdir() if name.endswith("/") else path.touch()

    assert folder_of(Runs()) == tmp_path / "home" / expected


def test_the_home_folder_has_a_store_for_work_in_it(tmp_path):
    (tmp_path / ".dalsegno").mkdir()
    os.chdir(tmp_path / "home")
    assert folder_of(Runs()) == tmp_path / "home"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_strangers_store_in_a_public_folder_is_refused(tmp_path):
    planted = tmp_path / "home/project/.dalsegno"
    planted.mkdir()
    shutil.chown(planted, "nobody")
    assert folder_of(Runs()) == planted.parent

    planted.parent.chmod(0o1777)
    with pytest.raises(ValidationError, match="another user's"):
        Runs().list()


@pytest.mark.parametrize("store", [None, "kept/runs.db"])
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_tool_that_changes_folder_does_not_move_the_store(store, is_deleted, tmp_path):
    seen, elsewhere = [], tmp_path / "elsewhere"
    elsewhere.mkdir()

    def pay() -> None:
        os.chdir(elsewhere)
        if is_deleted:
            elsewhere.rmdir()
        seen.append([run.run_id for run in Runs(store).list()])

    for _ in range(2):
        assert Ensemble([Task("Pay", handler=pay)], store=store).run(run_id="r").is_complete

    assert seen == [["r"]]
    assert list(elsewhere.glob("*")) == []


def test_the_program_itself_can_change_folder_between_runs(tmp_path):
    ensemble = Ensemble([Task("Add", handler=lambda: 1)])
    ensemble.run()
    os.chdir(tmp_path)

    assert (folder_of(ensemble.runs), ensemble.runs.list()) == (tmp_path, [])


def test_a_working_folder_that_is_gone_is_named():
    Ensemble([Task("Add", handler=lambda: 1)], store=":memory:").run()
    Path.cwd().rmdir()

    with pytest.raises(StoreError, match="working folder no longer exists"):
        Runs().list()
