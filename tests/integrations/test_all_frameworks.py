"""The four ways to keep an agent, held to the same results. `agents/` has an ordinary agent of each kind."""

import asyncio
import os
import random
import signal
import time
import traceback
from collections import Counter
from importlib import import_module
from itertools import pairwise

import pytest
from support.pipelines import fails
from support.processes import die
from support.sizes import shares, sizes
from support.trip import CountingStore, World

from dalsegno import (
    AgentExecutionError,
    Budget,
    BudgetExceededError,
    Decision,
    Done,
    Failure,
    Flow,
    OutcomeUnknownError,
    Review,
    RunMismatchError,
    Runs,
    TaskExecutionError,
    tool,
    workflow,
)
from dalsegno.testing import ScriptedServer, call, dropped, http, stalled, truncated
from dalsegno.workflows import sequencer

MODULES = {
    "pydantic-ai": "pydantic_ai_agent",
    "openai-agents": "openai_agents_agent",
    "langchain": "langchain_agent",
    "wrap": "sdk_loop",
}
ANSWER = "Refunded with receipt 7."

pytestmark = pytest.mark.parametrize("framework", MODULES)
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def clerk(request):
    """Looks the order up, refunds it, and quotes the receipt."""
    results = [message.text for message in request.messages if message.role == "tool"]
    if len(results) < 2:
        return call("refund", order="A-1", amount=30) if results else call("look_up", order="A-1")
    return ANSWER if "receipt 7" in results[-1] else f"Not refunded: {results[-1]}"


def desk(framework, url, world, *, stream=False, has_clock=False, budget=None, **refund_options):
    run = import_module(f"integrations.agents.{MODULES[framework]}").run

    @tool(idempotent=True)
    def look_up(order: str) -> str:
        """Look an order up."""
        world.reach("enter look_up")
        return "30 was paid"

    @tool(**refund_options)
    def refund(order: str, amount: int) -> str:
        """Pay the customer back."""
        world.reach("enter refund")
        world.note(f"effect {amount}")
        if error := world.reach("leave refund"):
            raise error
        return "receipt 7"

    @workflow(name="desk", store=CountingStore(world), budget=budget)
    async def serve(prompt: str = "Refund A-1") -> str:
        instructions = f"It is {time.time_ns()}." if has_clock else "Be brief."
        return await run(url, [look_up, refund], prompt, instructions=instructions, stream=stream)

    return serve


def in_new_processes(framework, url, runs):
    """Run or resume each in a fork of its own, and return their exit codes."""
    for module in f"integrations.agents.{MODULES[framework]}", "openai.resources", "genai_prices.data":
        import_module(module)
    codes = []
    for folder, point, options in runs:
        if not (pid := os.fork()):
            try:
                options = {**options, "review": Review()} if options.get("review") else options
                desk(framework, url, World(folder, {point: die}), **options).run(run_id="r")
            except OutcomeUnknownError:
                os._exit(3)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return codes


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.mark.parametrize("share", shares(8))
def test_a_kill_at_any_write_or_inside_a_tool_repeats_nothing_that_was_recorded(
    framework, share, world, fork, tmp_path
):
    with ScriptedServer(respond=clerk) as server:
        assert desk(framework, server.url, world).run(run_id="r").raw == ANSWER
        points = [*world.lines("before", "after", "enter"), "leave refund"][::-1][share]
        folders = [tmp_path / str(n) for n, _ in enumerate(points)]
        for folder in folders:
            folder.mkdir()
        kills = [(folder, point, {}) for folder, point in zip(folders, points, strict=True)]
        assert fork(in_new_processes, framework, server.url, kills).result() == [-signal.SIGKILL] * len(
            points
        )

        for folder, point, _ in kills:
            after, runs, asked = World(folder), Runs(folder / "runs.db"), len(server.requests)
            before = runs.get("r") if runs.list() else None
            if before and before.unsettled_calls:
                made = list(after.effects)
                fails(OutcomeUnknownError, desk(framework, server.url, after).resume, "r")
                assert after.effects == made, point
                runs.settle("r", **({"done": True, "result": "receipt 7"} if made else {"retry": True}))
            output = desk(framework, server.url, after).run(run_id="r")

            assert (output.raw, output.degraded, after.effects) == (ANSWER, False, ["30"]), point
            assert len(server.requests) - asked == 3 - (before.usage.model_calls if before else 0), point
    assert server.rejections == []


@either_way
def test_an_unknown_outcome_is_not_swallowed(framework, stream, world):
    world.faults["leave refund"] = lambda: ConnectionResetError("The bank hung up.")
    with ScriptedServer(respond=clerk) as server:
        error = fails(OutcomeUnknownError, desk(framework, server.url, world, stream=stream).run, run_id="r")
        assert (error.tool_input, len(server.requests)) == ({"order": "A-1", "amount": 30}, 2)
        verified = desk(framework, server.url, world, stream=stream, verify=lambda order: Done("receipt 7"))
        assert (verified.resume("r").raw, world.effects) == (ANSWER, ["30"])


@either_way
def test_a_cut_off_reply_is_an_error_and_a_resume_asks_only_for_it(framework, stream, world):
    with ScriptedServer(clerk, clerk, truncated("Refunded with"), clerk) as server:
        pipeline = desk(framework, server.url, world, stream=stream)
        error = fails(AgentExecutionError, pipeline.run, run_id="r")
        assert (error.failure.kind, [effect.result for effect in error.effects]) == (
            "truncated",
            ["receipt 7"],
        )
        assert (pipeline.resume("r").raw, world.calls) == (ANSWER, ["look_up", "refund"])


def test_a_call_written_as_text_is_neither_run_nor_an_answer(framework, world, clock):
    as_text = '<tool_call>{"name": "refund", "arguments": {"order": "A-1", "amount": 99}}</tool_call>'
    with ScriptedServer(clerk, as_text, respond=clerk) as server:
        output = desk(framework, server.url, world).run()
    assert (output.raw, world.effects, [each.kind for each in output.failures]) == (
        ANSWER,
        ["30"],
        ["malformed_output"],
    )


def test_two_mistakes_of_each_kind_in_a_row_are_corrected(framework, world):
    invalid, unknown = call("look_up", "{"), call("look_for")
    with ScriptedServer(invalid, invalid, unknown, unknown, "Sorry.") as server:
        assert desk(framework, server.url, world).run().raw == "Sorry."


def test_a_review_parks_for_a_restart(framework, world, fork, tmp_path):
    with ScriptedServer(respond=clerk) as server:
        assert fork(in_new_processes, framework, server.url, [(tmp_path, "", {"review": True})]).result() == [
            0
        ]
        runs = Runs(world.store_path)
        (request,) = runs.pending()
        assert (request.arguments, world.effects) == ({"order": "A-1", "amount": 30}, [])
        runs.decide(request.id, Decision.edit('{"order": "A-1", "amount": 20}'))
        output = desk(framework, server.url, world, review=Review()).resume("r")
    assert (output.raw, world.effects, len(server.requests)) == (ANSWER, ["20"], 3)


@either_way
@pytest.mark.timeout(60)
def test_the_time_in_the_system_prompt_is_paid_for_again_and_repeats_no_effect(
    framework, world, stream, monkeypatch
):
    monkeypatch.setattr(sequencer, "PATIENCE", 3600)  # the replay sees that the agent's tasks are blocked
    other_amount = call("refund", order="A-1", amount=31)
    with ScriptedServer(clerk, clerk, http(401), clerk, other_amount, respond=clerk) as server:
        pipeline = desk(framework, server.url, world, has_clock=True, stream=stream)
        fails(AgentExecutionError, pipeline.run, run_id="r")
        assert "amount=30" in str(fails(RunMismatchError, pipeline.resume, "r"))
        assert (pipeline.resume("r").raw, world.effects) == (ANSWER, ["30"])


def test_a_model_that_asks_twice_gets_the_effect_once(framework, world):
    with ScriptedServer(clerk, clerk, call("refund", order="A-1", amount=30), clerk) as server:
        output = desk(framework, server.url, world).run()
    assert (output.raw, output.degraded, world.effects) == (ANSWER, True, ["30"])


def test_retries_do_not_multiply_and_no_key_is_stored(framework, world, clock):
    with ScriptedServer(respond=lambda _: http(503)) as server:
        error = fails(AgentExecutionError, desk(framework, server.url, world).run, run_id="r")
    assert (error.failure.kind, len(server.requests)) == ("overloaded", 6)
    assert "test-key" not in str(Runs(world.store_path).events("r"))


def test_a_budget_counts_each_calls_cost_and_a_rollback_undoes_the_effect(framework, world):
    undone = []
    with ScriptedServer(respond=clerk) as server:
        pipeline = desk(framework, server.url, world, budget=Budget(max_cost=4e-5), undo=undone.append)
        error = fails(BudgetExceededError, pipeline.run, run_id="r")
        assert (pipeline.rollback("r").undone, undone, len(server.requests)) == (["refund"], ["receipt 7"], 2)
    assert error.output.usage.cost == pytest.approx(2 * (100 * 0.15 + 20 * 0.6) / 1e6)


def test_a_result_that_is_too_large_is_left_out_and_labelled(framework, monkeypatch):
    if framework == "wrap":
        pytest.skip("the loop calls its tool itself, and needs the whole result")
    monkeypatch.setattr("dalsegno.spec.data.MAX_TEXT", 5_000)
    run = import_module(f"integrations.agents.{MODULES[framework]}").run

    def export() -> str:
        """Export the orders."""
        return "x" * 5_001

    @workflow
    async def serve():
        return await run(server.url, [export], "Export")

    with ScriptedServer(call("export"), "Done.") as server:
        output = serve.run()
    assert (output.degraded, len(output.effects)) == (True, 1)
    assert "left out" in server.requests[-1].body["messages"][-1]["content"]


def test_the_store_grows_linearly(framework, world):
    def respond(request):
        turn = sum(message.role == "tool" for message in request.messages)
        return call("look_up", order=f"{turn}" * 200) if turn < 8 else "Done."

    with ScriptedServer(respond=respond) as server:
        desk(framework, server.url, world).run(run_id="r")
    rows = Runs(world.store_path).store.read("r")[0]
    starts = [n for n, row in enumerate(rows) if row.type == "model_replied"]
    turns = [sum(len(row.data) for row in rows[a:b]) for a, b in pairwise(starts)]
    assert max(turns[1:]) < 1.1 * turns[1]


FAULTS = [
    Failure("rate_limit", "Slow down.", retry_after=7),
    Failure("overloaded", "Busy."),
    Failure("connection_lost", ""),
    http(502, "<html><title>502 Bad Gateway</title></html>", {"content-type": "text/html"}),
    http(200, {"error": {"message": "The upstream is overloaded.", "code": 503}}),
    dropped("Refunded with receipt 8."),
    "",
    "<think>I should refund it.</think>",
    '{"name": "refund", "arguments": {"order": "A-1", "amount": 99}}',
]


@pytest.mark.parametrize("runs", sizes(6, 200))
def test_under_30_percent_faults_99_percent_end_right_and_none_silently_wrong(framework, runs, world, clock):
    asked = Counter()

    def respond(request):
        asked[prompt := request.messages[0].text.split("\n")[0]] += 1
        dice = random.Random(f"{prompt}/{asked[prompt]}")
        return dice.choice(FAULTS) if dice.random() < 0.3 else clerk

    async def ending(pipeline, n):
        try:
            output = await pipeline.arun({"prompt": f"Refund A-1 ({n})"})
        except TaskExecutionError:
            return "error"
        return "right" if output.raw == ANSWER and len(output.effects) == 1 else "wrong"

    async def load(pipeline):
        return Counter([await ending(pipeline, n) for n in range(runs)])

    with ScriptedServer(respond=respond) as server:
        endings = asyncio.run(load(desk(framework, server.url, world)))
    print(f"MEASURED: {framework}: {dict(endings)} in {len(server.requests)} requests")
    assert (endings["wrong"], set(world.effects)) == (0, {"30"})
    assert endings["right"] >= 0.99 * runs
    assert len(world.effects) <= runs < len(server.requests) / 3


def test_a_request_is_shown_with_its_instructions_and_what_its_tools_do(framework, world, tmp_path):
    with ScriptedServer(respond=clerk) as server:
        desk(framework, server.url, world).run(run_id="r")
    requests = Runs(tmp_path / "runs.db").requests("r")
    assert [request.system for request in requests] == ["Be brief."] * 3
    assert {each.description for each in requests[-1].tools} == {
        "Look an order up.",
        "Pay the customer back.",
    }


def test_a_reviewers_edit_that_only_python_finds_equal_is_made(framework):
    run, got = import_module(f"integrations.agents.{MODULES[framework]}").run, []

    @tool(review=Review())
    def configure(value: bool | int) -> str:
        """Set the option."""
        got.append(value)
        return "Set."

    @workflow
    async def serve():
        return await run(server.url, [configure], "Set it")

    with ScriptedServer(call("configure", value=1), "Done.") as server:
        [request] = serve.run(run_id="r").pending_reviews
        serve.runs.decide(request.id, Decision.edit('{"value": true}'))
        serve.resume("r")
    assert repr(got) == "[True]"


@pytest.mark.parametrize("setback", ["a failure", "a cancel", None])
def test_a_person_decides_whether_a_functions_retry_of_the_agent_repeats_its_side_effect(framework, setback):
    run, paid, setbacks = import_module(f"integrations.agents.{MODULES[framework]}").run, [], [setback]

    def respond(request):
        if request.messages[-1].role != "tool":
            return call("refund", amount=30)
        trouble = {"a failure": http(400, "No."), "a cancel": stalled()}
        return trouble.get(setbacks.pop() if setbacks else None, "Done.")

    @tool
    def refund(amount: int) -> str:
        """Pay the customer back."""
        paid.append(amount)
        return "receipt 7"

    @tool(idempotent=True)
    async def is_stalled() -> None:
        while setbacks:
            await asyncio.sleep(0.01)

    @workflow
    async def serve(flow: Flow, url: str) -> str:
        first = asyncio.create_task(run(url, [refund], "Refund", instructions="Be brief.", stream=False))
        if setback == "a cancel":
            await flow.call(is_stalled)
            first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        await flow.review("Again?")
        return await run(url, [refund], "Refund", instructions="Be brief.", stream=False)

    with ScriptedServer(respond=respond) as server:
        serve.runs.decide(
            serve.run({"url": server.url}, run_id="r").pending_reviews[0].id, Decision.approve()
        )
        asked_about = [review.tool_name for review in serve.resume("r").pending_reviews]

    assert (paid, asked_about) == (([30], ["refund"]) if setback else ([30, 30], []))
