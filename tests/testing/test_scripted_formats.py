"""A step means the same to a `ScriptedModel` and to each adapter of a `ScriptedServer`, streamed or whole."""

import asyncio

import pytest
from support.model_calls import request

from dalsegno import Failure
from dalsegno.failures import Category, Kind, classify
from dalsegno.models import Finish, OpenAIModel, Reply
from dalsegno.testing import RealModelError, Sandbox, ScriptedServer, dropped, overloaded, stalled, unfinished

FORMATS = {
    "chat": lambda server, **options: server.openai(api="chat", **options),
    "responses": lambda server, **options: server.openai(api="responses", **options),
    "messages": lambda server, **options: server.anthropic(**options),
}
each_format = pytest.mark.parametrize("wire", FORMATS)


def outcome(wire, step, is_streamed=True, **options):
    """The kind of failure that the ladder would see, and the text that was streamed."""
    seen = []
    with ScriptedServer(step) as server:
        model = FORMATS[wire](server, **options)
        try:
            asking = model.stream(request(), seen.append) if is_streamed else model.complete(request())
            failure = asyncio.run(asking).flaw()
        except Exception as error:
            failure = classify(error)
    return failure and failure.kind, "".join(seen)


@each_format
@pytest.mark.parametrize("is_streamed", [True, False])
def test_each_failure_and_finish_arrives_as_its_own_kind(wire, is_streamed):
    kinds = [
        kind
        for kind in Kind
        if kind.category is not Category.SEVERE and kind not in ("timeout", "connection")
    ]
    assert [outcome(wire, Failure(kind, "Scripted."), is_streamed)[0] for kind in kinds] == kinds
    replies = [Reply("Text", finish=finish) for finish in Finish]
    expected = [reply.flaw() and reply.flaw().kind for reply in replies]
    assert [outcome(wire, reply, is_streamed)[0] for reply in replies] == expected


@each_format
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (dropped, "connection_lost"),
        (stalled, "timeout"),
        (unfinished, "connection_lost"),
        (overloaded, "overloaded"),
    ],
)
def test_a_break_arrives_as_a_scripted_model_raises_it(wire, fault, kind):
    assert outcome(wire, fault("High tide"), timeout=0.4 if fault is stalled else 60) == (kind, "High tide")


def test_the_sandbox_refuses_a_stream_from_a_model_that_may_be_real(tmp_path):
    with ScriptedServer() as server:
        # This is the test's own server, by a form of its address that the sandbox does not know.
        model = OpenAIModel("gpt", base_url=server.url.replace("//", "//user@"), api_key="none")
        with Sandbox(tmp_path), pytest.raises(RealModelError):
            asyncio.run(model.stream(request(), print))
    assert server.requests == []
