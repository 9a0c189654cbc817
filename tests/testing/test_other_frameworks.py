"""The testing tools, on workflows that hold another framework's agent."""

from contextlib import contextmanager
from importlib import import_module

import pytest
from support.external_agent import run_agent
from support.pipelines import fails
from support.sizes import thorough

from dalsegno import Decision, Failure, Review, ValidationError, tool, workflow
from dalsegno.testing import (
    RealModelError,
    ReplayMismatchError,
    ScriptedModel,
    ScriptedServer,
    call,
    drill,
    replay,
    server,
    swap,
)

ANSWER = "Refunded: receipt 7"
FRAMEWORKS = ["pydantic_ai_agent", "openai_agents_agent", "langchain_agent", "sdk_loop"]

every_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def clerk(request):
    results = [message.text for message in request.messages if message.role == "tool"]
    if len(results) < 2:
        return call("refund", order="A-1", amount=30) if results else call("look_up", order="A-1")
    return f"Refunded: {results[-1]}"


def desk(framework, url, made, *, instructions="Be brief.", stream=False):
    run = import_module(f"integrations.agents.{framework}").run

    @tool(idempotent=True)
    def look_up(order: str) -> str:
        """Look an order up."""
        made.append("look_up")
        return "30 was paid"

    @tool
    def refund(order: str, amount: int) -> str:
        """Pay the customer back."""
        made.append("refund")
        return "receipt 7"

    @workflow(name="desk")
    async def serve() -> str:
        return await run(url, [look_up, refund], "Refund A-1", instructions=instructions, stream=stream)

    return serve


@contextmanager
def provider():
    """A server that the testing tools take for a real provider's."""
    with ScriptedServer(respond=clerk) as served:
        server._addresses.discard(served.url.removeprefix("http://"))
        yield served


@every_framework
@pytest.mark.parametrize("stream", [False, thorough(True)])
def test_a_drill_calls_no_model_and_no_tool(framework, stream):
    made = []
    with provider() as served:
        pipeline = desk(framework, served.url, made, stream=stream)
        pipeline.run()
        report = drill(pipeline, faults=["connection_lost", "quota"])

    assert (len(served.requests), made) == (3, ["look_up", "refund"])
    assert {(t.kind if t.kind == "model" else t.name, t.fault, t.verdict) for t in report.trials} >= {
        ("model", "connection_lost", "recovered"),
        ("model", "quota", "stops_resumably"),
        ("look_up", "connection_lost", "recovered"),
        ("refund", "connection_lost", "needs_a_person"),
    }
    assert any("no fallback model" in advice for advice in report.advice)


@every_framework
@pytest.mark.parametrize("stream", [False, thorough(True)])
def test_a_replay_calls_only_a_live_model(framework, stream, dalsegno_sandbox, tmp_path):
    made, file = [], tmp_path / "desk.json"
    with ScriptedServer(respond=clerk) as scripted:
        dalsegno_sandbox.runs.export(desk(framework, scripted.url, [], stream=stream).run().run_id, file)
    agent = dalsegno_sandbox.runs.get(dalsegno_sandbox.runs.list()[0].run_id).completed_outputs[0].task_name

    with provider() as served:
        assert replay(file, desk(framework, served.url, made, stream=stream)).raw == ANSWER
        kind = desk(framework, served.url, made, instructions="Be kind.", stream=stream)
        with pytest.raises(ReplayMismatchError, match=r"-  Be brief.\n\+  Be kind.|only a hash"):
            replay(file, kind)
        assert served.requests == []
        assert replay(file, kind, live=[agent]).raw == ANSWER
    assert (len(served.requests), made) == (3, [])


def test_a_drill_replays_an_agents_failed_declined_and_repeated_calls():
    made = []

    @tool
    def pay(amount: int) -> str:
        made.append(amount)
        if amount < 0:
            raise Failure("bad_request", "The amount is negative.")
        return "Paid."

    @tool(review=Review())
    def close() -> str:
        raise SystemExit

    model = ScriptedModel(*(call("pay", amount=n) for n in (-1, 5, 5)), call("close"), "Done.")

    @workflow(reviewer=lambda _: Decision.reject("No."))
    async def host() -> str:
        return await run_agent(model, pay, close)

    host.run()
    report = drill(host, faults=["rate_limit"])

    assert (made, len(model.requests)) == ([-1, 5], 5)
    assert [trial.verdict for trial in report.trials if trial.kind == "model"] == ["recovered"] * 5


@every_framework
def test_swap_replaces_the_tools(framework):
    made, fakes = [], {"look_up": lambda: "30", "refund": lambda amount: f"fake {amount}"}
    with ScriptedServer(respond=clerk) as served:
        output = swap(desk(framework, served.url, made), model=ScriptedModel(), tools=fakes).run()
    assert (output.raw, made) == ("Refunded: fake 30", [])


def test_swap_finds_a_tool_inside_an_agent():
    from support.pydantic_agents import agent_at, hosting, paying

    pay, paid = paying()
    with ScriptedServer(call("pay", amount=5), lambda request: request.messages[-1].text) as served:
        host = hosting(agent_at(served, pay))
        assert swap(host, tools={"pay": lambda amount: "Not really."}).run().raw == "Not really."
        assert "Did you mean 'pay'?" in str(fails(ValidationError, swap, host, tools={"pai": print}))
    assert paid == []


@every_framework
def test_swap_refuses_a_model_that_it_cannot_replace(framework):
    with provider() as served:
        swapped = swap(desk(framework, served.url, []), model=ScriptedModel("Hello."))
        with pytest.raises(ValidationError, match=r"swap can't replace the model \S*gpt-4o-mini"):
            swapped.run()
    assert served.requests == []


@every_framework
def test_the_sandbox_refuses_a_real_provider(framework, dalsegno_sandbox):
    with provider() as served, pytest.raises(RealModelError, match=r"gpt-4o-mini.*ScriptedServer"):
        desk(framework, served.url, []).run()
    assert served.requests == []

    with ScriptedServer(respond=clerk) as scripted:
        assert desk(framework, scripted.url, []).run().raw == ANSWER
