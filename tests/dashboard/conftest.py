from contextlib import suppress

import pytest
from starlette.testclient import TestClient

from dalsegno import Agent, Ensemble, Runs, Task, TaskExecutionError
from dalsegno.dashboard import create_app
from dalsegno.testing import ScriptedModel


@pytest.fixture
def token():
    return "a-token-for-these-tests"


@pytest.fixture
def stranger(token):
    """A client that has not shown the token."""
    return TestClient(create_app(Runs(), token=token), base_url="http://127.0.0.1:8347")


@pytest.fixture
def browser(token):
    """A client that has followed the link, and that says where its requests come from."""
    origin = "http://127.0.0.1:8347"
    client = TestClient(create_app(Runs(), token=token), base_url=origin, headers={"origin": origin})
    client.get("/", params={"token": token}).raise_for_status()
    return client


@pytest.fixture
def play(clock):
    """Run a pipeline of one task, whose model plays `steps`, and return the pipeline."""

    def play(*steps, run_id="r", tools=(), spare=(), inputs=None, labels=None, budget=None, **task):
        if "handler" not in task:
            task["agent"] = Agent(
                "Writer",
                model=ScriptedModel(*steps, name="main"),
                fallback_models=[ScriptedModel(*spare, name="spare")] if spare else [],
                tools=list(tools),
            )
        ensemble = Ensemble(name="notes", tasks=[Task("Write.", name="write", **task)], budget=budget)
        with suppress(TaskExecutionError):
            ensemble.run(inputs or {}, run_id=run_id, labels=labels)
        return ensemble

    return play
