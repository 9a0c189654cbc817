"""Install into clean environments outside the checkout. This needs a package index, so it is a live test."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dalsegno.testing import ScriptedServer

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]

PIPELINE = """
from dalsegno import Agent, Ensemble, Task
main = Ensemble([Task("Say hello", agent=Agent("Greeter", model="openai:any"))])
claude = Ensemble([Task("Say hello", agent=Agent("Greeter", model="anthropic:any"))])
"""

NEEDS = {
    "anthropic": ["-m", "dalsegno", "check", "flow.py:claude"],
    "locate": ["-m", "dalsegno", "locate", "Where is Oslo?"],
    "ui": ["-m", "dalsegno", "ui"],
    "postgres": ["-m", "dalsegno", "runs", "--store", "postgresql://127.0.0.1:9/runs"],
    "temporal": ["-c", "import dalsegno.workers.temporal"],
    "langchain": ["-c", "import dalsegno.integrations.langchain"],
    "mcp": ["-c", "import dalsegno.integrations.mcp"],
    "openai-agents": ["-c", "import dalsegno.integrations.openai_agents"],
    "pydantic-ai": ["-c", "import dalsegno.integrations.pydantic_ai"],
    "otel": ["-c", "import dalsegno.integrations.otel"],
}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture(scope="module", params=["wheel", "git URL"])
def installed(request, tmp_path_factory):
    """The `bin` folder of an environment that has dalsegno and its core dependencies only."""
    home = tmp_path_factory.mktemp("install")
    run(sys.executable, "-m", "venv", home / "env", check=True)
    pip = home / "env/bin/pip"
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", home, ROOT, check=True)
        (source,) = home.glob("*.whl")
    run(pip, "install", "--constraint", ROOT / "constraints.txt", source, check=True)
    yield home / "env/bin"
    shutil.rmtree(home)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "flow.py").write_text(PIPELINE)
    return tmp_path


def test_the_core_alone_runs_a_pipeline(installed, project):
    with ScriptedServer("Hello") as server:
        variables = {**os.environ, "OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "test-key"}
        done = run(installed / "dalsegno", "run", "flow.py:main", "--json", cwd=project, env=variables)
    assert json.loads(done.stdout)["raw"] == "Hello", done.stderr


def test_the_research_example_runs_outside_the_checkout(installed, tmp_path):
    shutil.copy(ROOT / "examples/research/pipeline.py", tmp_path)
    commands = ["run pipeline.py -i topic=tides --run-id t", "review t --approve", "resume pipeline.py t"]
    done = [run(installed / "dalsegno", *command.split(), cwd=tmp_path) for command in commands]
    assert [each.returncode for each in done] == [5, 0, 0], [each.stderr for each in done]
    (article,) = (tmp_path / ".dalsegno/articles.jsonl").read_text().splitlines()
    assert json.loads(article)["text"].startswith("# Report")


@pytest.mark.parametrize("extra", NEEDS)
def test_a_missing_extra_gives_its_install_command(installed, project, extra):
    done = run(installed / "python", *NEEDS[extra], cwd=project, env={**os.environ, "COLUMNS": "300"})
    assert f'pip install ".[{extra}]"' in done.stderr


def test_every_file_of_the_package_ships(installed):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    (package,) = installed.parent.glob("lib/*/site-packages/dalsegno")
    assert files(package) == files(ROOT / "src/dalsegno")
