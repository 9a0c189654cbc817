"""Each page's `python` blocks run, in order, as one program. A `py` block is only parsed."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dalsegno import errors
from dalsegno.journal import facts
from dalsegno.testing import ScriptedServer, call

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("name", sorted(name for name in PAGES if blocks(name, "python")))
def test_the_examples_run(name, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(name, "python")), encoding="utf-8")
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", sorted(name for name in PAGES if blocks(name, "py")))
def test_the_fragments_are_python(name):
    assert all(ast.parse(fragment).body for fragment in blocks(name, "py"))


@pytest.mark.parametrize("name", sorted(PAGES))
def test_every_link_leads_somewhere(name):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_every_error_and_every_event_is_documented():
    named = [name for name in vars(errors) if re.fullmatch(r"[A-Z]\w+Error", name)]
    assert [name for name in named if f"`{name}`" not in PAGES["errors.md"].read_text(encoding="utf-8")] == []
    stored = [c for c in vars(facts).values() if isinstance(c, type) and issubclass(c, facts.Fact)]
    types = [re.sub(r"(?<=.)([A-Z])", r"_\1", c.__name__).lower() for c in stored if not c.__subclasses__()]
    assert [
        name for name in types if f"`{name}`" not in PAGES["journal.md"].read_text(encoding="utf-8")
    ] == []


def test_the_readmes_example_runs_on_a_server(tmp_path, monkeypatch):
    with ScriptedServer(call("search", query="tides"), "Notes.", "The article.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "test-key")
        (example,) = blocks("README.md", "py")
        done = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "The article.\n", done.stderr
