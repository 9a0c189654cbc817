"""Small pipelines to test with."""

import pytest

from dalsegno import Agent, Ensemble, Task, tool
from dalsegno.testing import ScriptedModel


def agent(*steps, role="Analyst", **options):
    """An agent whose model plays `steps`. The model is `agent.model`."""
    return Agent(role, **{"model": ScriptedModel(*steps), **options})


def solo(worker, *, ensemble=None, **options):
    """An ensemble with one task, named "work"."""
    doer = {"agent": worker} if isinstance(worker, Agent) else {"handler": worker}
    return Ensemble([Task("Do the work", name="work", **doer, **options)], **(ensemble or {}))


def step(name, handler=None, **options):
    """A task with a harmless handler, which by default returns the task's name."""
    return Task(name, name=name, handler=tool(handler or (lambda: name), idempotent=True), **options)


def fails(error_type, function, *args, **kwargs):
    with pytest.raises(error_type) as caught:
        function(*args, **kwargs)
    return caught.value


def raising(*errors, then="ok", **options):
    """A tool named "flaky" that raises each error in turn, and then returns. It counts its `calls`."""
    calls = []

    def flaky(query: str = "") -> str:
        calls.append(query)
        if len(calls) <= len(errors):
            raise errors[len(calls) - 1]
        return then

    return tool(flaky, **options), calls


def throw(error):
    raise error


def while_handling(first, then):
    try:
        raise first
    except Exception:
        raise then from None


def names(outputs):
    return [output.task_name for output in outputs]


def kinds(output):
    return [failure.kind for failure in output.failures]


def last_said(worker, request=-1):
    """The last message of one of the requests to an agent's model."""
    return worker.model.requests[request].messages[-1].text
