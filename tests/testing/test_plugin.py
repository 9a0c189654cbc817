import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points

import pytest
from langchain_openai import ChatOpenAI

from dalsegno import Agent, Ensemble, Failure, Runs, Task
from dalsegno.models import Message, Model, OpenAIModel, Reply, Request
from dalsegno.runtime.threads import run_sync
from dalsegno.testing import RealModelError, Sandbox, ScriptedModel, ScriptedServer, drill


def pipeline(model, *fallbacks, **options):
    agent = Agent("Pilot", model=model, fallback_models=fallbacks)
    return Ensemble([Task("When?", agent=agent, fallback=lambda: "Never.")], **options)


def in_a_thread(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


class Homemade(Model):
    name = "homemade"

    async def complete(self, request):
        return Reply("Now.")


@pytest.mark.parametrize("store", ["production.db", "postgresql://127.0.0.1:9/production", None])
def test_every_store_is_the_temporary_one(dalsegno_sandbox, tmp_path, monkeypatch, store):
    monkeypatch.chdir(tmp_path)
    output = in_a_thread(pipeline(ScriptedModel("Now."), store=store).run)

    assert dalsegno_sandbox.runs.get(output.run_id).raw == Runs(store).get(output.run_id).raw == "Now."
    assert os.environ["DALSEGNO_STORE"] == str(dalsegno_sandbox.store)
    assert list(tmp_path.iterdir()) == []


def test_a_memory_store_stays_private(dalsegno_sandbox):
    ensemble = pipeline(ScriptedModel("Now."), store=":memory:")
    ensemble.run()
    assert (len(ensemble.runs.list()), dalsegno_sandbox.runs.list()) == (1, [])


def test_the_clock_is_fake_in_other_threads_too(dalsegno_sandbox):
    in_a_thread(pipeline(ScriptedModel(Failure("rate_limit", "Wait.", retry_after=100), "Now.")).run)
    assert dalsegno_sandbox.clock.sleeps == [100]


def test_each_sandbox_has_fresh_breakers(tmp_path):
    ensemble = pipeline(ScriptedModel(Failure("quota", "Spent."), "First."), ScriptedModel("A.", "B."))
    with Sandbox(tmp_path / "one"):
        assert [in_a_thread(ensemble.run).raw for _ in range(2)] == ["A.", "B."]
    with Sandbox(tmp_path / "two"):
        assert in_a_thread(ensemble.run).raw == "First."


def test_a_real_fallback_is_refused_before_any_call_whatever_would_cover_for_it(dalsegno_sandbox):
    first = ScriptedModel("Now.")
    with pytest.raises(RealModelError, match=r"openai:gpt-5-mini.*swap\("):
        in_a_thread(pipeline(first, "openai:gpt-5-mini").run)
    assert first.requests == []


def test_loopback_alone_does_not_make_a_model_safe(dalsegno_sandbox):
    model = OpenAIModel("proxied", base_url="http://127.0.0.1:9/v1", api_key="any")
    with pytest.raises(RealModelError):
        run_sync(model.complete(Request("", (Message("user", "When?"),))))


def test_a_scripted_server_is_allowed(dalsegno_sandbox, monkeypatch):
    with ScriptedServer(respond=lambda _: "Now.") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "any")
        models = [server.anthropic(), "openai:any", ChatOpenAI(model="any", base_url=f"{server.url}/v1")]
        assert [pipeline(model).run().raw for model in models] == ["Now."] * 3


def test_a_model_of_ones_own_has_to_be_allowed(dalsegno_sandbox):
    ensemble = pipeline(Homemade())
    with pytest.raises(RealModelError):
        ensemble.run()
    dalsegno_sandbox.allow("homemade")
    assert ensemble.run().raw == "Now."


def test_a_drill_works_in_the_sandbox(dalsegno_sandbox):
    pipeline(ScriptedModel("Now."), store="production.db").run()
    assert drill(pipeline("openai:gpt-5-mini"), faults=["quota"]).worst == "degraded"


def test_all_is_put_back(tmp_path):
    default = os.environ["DALSEGNO_STORE"]
    with Sandbox(tmp_path):
        pass
    pipeline(Homemade(), store=tmp_path / "own.db").run()
    assert (tmp_path / "own.db").exists()
    assert os.environ["DALSEGNO_STORE"] == default


def test_in_another_project_nothing_is_loaded_until_the_fixture_is_asked_for(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test_without():\n"
        "    loaded = sorted(name for name in sys.modules if name.startswith('dalsegno'))\n"
        "    assert loaded == ['dalsegno', 'dalsegno.testing', 'dalsegno.testing.plugin']\n"
        "def test_with(dalsegno_sandbox):\n"
        "    assert dalsegno_sandbox.runs.list() == []\n"
    )
    others = [f"-pno:{each.name}" for each in entry_points(group="pytest11") if each.name != "dalsegno"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *others], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout
