"""A model gets the same side effect once in a task, and an idempotency key shows an effect."""

import asyncio
import copy
from decimal import Decimal

import pytest
from langchain_core.tools import tool as langchain_tool
from pydantic import SecretStr
from support.pipelines import agent, fails, last_said, raising, solo

from dalsegno import (
    AgentExecutionError,
    Context,
    Decision,
    Ensemble,
    Failure,
    MaxIterationsExceededError,
    NotDone,
    OutcomeUnknownError,
    Review,
    RunMismatchError,
    Runs,
    Task,
    ToolExecutionError,
    tool,
)
from dalsegno.models import ToolCall
from dalsegno.testing import ScriptedServer, call

A, B = call("flaky", query="a"), call("flaky", query="b")


@pytest.mark.parametrize("steps", [([A, A],), (A, A), (A, call("flaky", '{ "query":"a" }'))])
def test_a_repeat_is_not_made_and_the_model_gets_the_recorded_result(steps):
    pay, calls = raising(then="R-1")
    worker = agent(*steps, "Paid", tools=[pay])
    output = solo(worker).run()
    assert (calls, output.degraded, len(output.effects)) == (["a"], True, 1)
    assert "already been made" in last_said(worker)
    assert "R-1" in last_said(worker)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_the_providers_duplicate_is_made_once_and_degrades_nothing(provider):
    pay, calls = raising()
    sent = ToolCall("call_7", "flaky", '{"query": "a"}')
    with ScriptedServer([sent, B, sent], "Paid") as server:
        output = solo(agent(model=getattr(server, provider)(), tools=[pay])).run()
    assert (output.raw, calls, output.degraded, server.rejections) == ("Paid", ["a", "b"], False, [])


def test_a_delegate_does_not_repeat_its_managers_effect_but_another_task_may():
    pay, calls = raising()
    clerk = agent(A, "Done", role="Clerk", tools=[pay])
    manager = agent(
        A, call("delegate_to_clerk", task="Pay"), "Paid", A, "Paid", tools=[pay], delegates=[clerk]
    )
    output = Ensemble([Task("First", agent=manager), Task("Second", agent=manager)]).run()
    assert (calls, [each.degraded for each in output.completed_outputs]) == (["a", "a"], [True, False])


def test_a_stuck_model_pays_once_and_its_error_says_so():
    pay, calls = raising()
    error = fails(MaxIterationsExceededError, solo(agent(*[A] * 25, tools=[pay])).run)
    assert calls == ["a"]
    assert "Side effects that took place: flaky(query='a') in task 'work'." in str(error)


@pytest.mark.parametrize(("decision", "made"), [(Decision.approve(), "aba"), (Decision.reject("No."), "ab")])
def test_a_person_decides_if_another_effect_came_between(decision, made):
    pay, calls = raising()
    ensemble = solo(agent(A, B, A, "Done", tools=[pay]))
    (request,) = ensemble.run(run_id="r").pending_reviews
    assert ("again?" in request.prompt, request.arguments) == (True, {"query": "a"})
    Runs().decide(request.id, decision)
    assert (ensemble.resume("r").degraded, calls) == (made == "ab", list(made))


def test_allow_repeats_lifts_the_rule():
    pay, calls = raising(allow_repeats=True)
    assert (solo(agent([A, A], B, A, "Done", tools=[pay])).run().degraded, calls) == (False, list("aaba"))


@pytest.mark.parametrize("second", [A, B])
def test_an_edit_opens_no_way_to_a_repeat(second):
    pay, calls = raising(review=Review())
    edit = {"reviewer": lambda _: Decision.edit('{"query": "c"}')}
    assert (solo(agent(A, second, "Done", tools=[pay]), ensemble=edit).run().degraded, calls) == (True, ["c"])


def test_a_repeat_does_not_reveal_a_result_that_a_reviewer_withheld():
    pay, _ = raising(then="PRIVATE", review=Review(when="after"))
    worker = agent(A, A, "Done", tools=[pay])
    solo(worker, ensemble={"reviewer": lambda _: Decision.reject()}).run()
    assert "PRIVATE" not in str(worker.model.requests)


@pytest.mark.parametrize(
    ("use", "has_effect"),
    [
        (lambda ctx: ctx.deps, False),
        (lambda ctx: ctx.idempotency_key, True),
        (repr, False),
        (vars, True),
        (copy.copy, True),
    ],
)
def test_an_idempotent_tool_has_an_effect_if_it_reads_its_key(use, has_effect):
    intents = []

    @tool(idempotent=True)
    def send(ctx: Context) -> None:
        use(ctx)
        intents.append(Runs().events(ctx.run_id)[-1].type)

    ensemble = solo(agent(call("send"), call("send"), "Sent", "Again", tools=[send]))
    output = ensemble.run(run_id="r")
    assert intents == ["call_started"] * (1 if has_effect else 2)
    assert (len(output.effects), output.degraded) == (has_effect, has_effect)
    if has_effect:
        fails(RunMismatchError, ensemble.resume, "r", from_task="work")
    else:
        assert ensemble.resume("r", from_task="work").raw == "Again"


@pytest.mark.parametrize("reads_key", [False, True])
def test_only_a_lookups_mistake_is_made_good_with_other_arguments(reads_key):
    @tool(idempotent=True)
    def flaky(query: str, ctx: Context) -> None:
        if reads_key:
            assert ctx.idempotency_key
        if query == "a":
            raise Failure("not_found", "No such order.")

    assert solo(agent(A, B, "Done", tools=[flaky])).run().degraded is reads_key


def keyed_payment(attempts, **options):
    def pay(ctx: Context) -> str:
        attempts.append(ctx.idempotency_key)
        if len(attempts) <= 6:
            raise ConnectionResetError
        return "R-1"

    return tool(pay, idempotent_for=3600, **options)


@pytest.mark.parametrize("is_the_models_next_try", [False, True])
@pytest.mark.parametrize("waited", [3000, 3600])
def test_a_call_with_no_result_is_unknown_once_its_key_has_expired(waited, is_the_models_next_try, clock):
    attempts = []
    pay = keyed_payment(attempts)
    model_steps = call("pay"), Failure("quota", "Spent."), call("pay"), "R-1"
    ensemble = solo(agent(*model_steps, tools=[pay]) if is_the_models_next_try else pay)
    fails((AgentExecutionError, ToolExecutionError), ensemble.run, run_id="r")
    clock.advance(waited)
    if waited == 3600:
        assert "expired" in str(fails(OutcomeUnknownError, ensemble.resume, "r"))
        assert len(attempts) == 6
        Runs().settle("r", retry=True)
    assert (ensemble.resume("r").raw, len(attempts), len(set(attempts))) == ("R-1", 7, 1)


def test_verify_settles_a_call_whose_key_has_expired(clock):
    ensemble = solo(keyed_payment([], verify=lambda: NotDone()))
    fails(ToolExecutionError, ensemble.run, run_id="r")
    clock.advance(3600)
    assert ensemble.resume("r")["work"].recovery_path[-1] == "verified:not_done"


@pytest.mark.parametrize("cancels", [1, 3])
@pytest.mark.parametrize("door", ["arun", "amap"])
def test_cancelling_the_runs_task_lets_the_effect_finish_and_starts_no_other(door, cancels):
    async def scenario():
        started, release, paid = asyncio.Event(), asyncio.Event(), []

        async def pay() -> str:
            started.set()
            await release.wait()
            paid.append(1)
            return "R-1"

        ensemble = Ensemble([Task("Pay", name="pay", handler=pay), Task("Pay more", handler=pay)])
        request = asyncio.ensure_future(ensemble.arun() if door == "arun" else anext(ensemble.amap([{}])))
        await started.wait()
        for _ in range(cancels):
            request.cancel()
            await asyncio.sleep(0.01)
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await request
        while (run := Runs().list()[0]).status == "running":
            await asyncio.sleep(0.01)
        return Runs().get(run.run_id), paid

    output, paid = asyncio.run(scenario())
    assert (output.status, output.unsettled_calls, paid) == ("interrupted", [], [1])
    assert [effect.result for effect in output.effects] == ["R-1"]


@pytest.mark.parametrize(
    ("annotation", "first", "second", "is_repeat"),
    [
        (set[str], list("abcdefgh"), list("hgfedcba"), True),
        (Decimal, "10.50", 10.5, True),
        (float | int, 5, 5.0, True),
        (SecretStr, "one", "two", False),
        (SecretStr, "one", "one", True),
    ],
)
def test_calls_are_compared_by_their_values(annotation, first, second, is_repeat):
    made = []

    def pay(value: annotation) -> None:
        made.append(value)

    solo(agent(call("pay", value=first), call("pay", value=second), "Done", tools=[pay])).run()
    assert len(made) == (1 if is_repeat else 2)


def test_a_langchain_tool_converts_its_arguments_before_they_are_compared():
    made = []

    @langchain_tool
    def pay(amount: float) -> None:
        """Pay."""
        made.append(amount)

    solo(agent(*[call("pay", amount=each) for each in (5, 5.0, "5")], "Done", tools=[pay])).run()
    assert made == [5]


@pytest.mark.parametrize("allow_repeats", [False, True])
def test_a_revise_drops_no_call_that_may_be_meant(allow_repeats):
    door, calls = raising(allow_repeats=allow_repeats)
    asked, decisions = [], [Decision.revise("Leave it locked.")]

    def reviewer(request):
        asked.append(request.tool_name)
        return decisions.pop() if decisions else Decision.approve()

    solo(
        agent(A, B, "Open", A, "Locked", tools=[door]), review=Review(), ensemble={"reviewer": reviewer}
    ).run()
    assert (calls, "flaky" in asked) == (list("aba"), not allow_repeats)


@pytest.mark.parametrize(("error", "falls_back"), [(TimeoutError, False), (ConnectionRefusedError, True)])
def test_a_keyed_call_that_may_have_arrived_is_not_made_by_another_provider(error, falls_back):
    def pay(ctx: Context) -> str:
        raise error(ctx.idempotency_key)

    ensemble = solo(tool(pay, idempotent=True, fallback=lambda: "other provider"), optional=True)
    assert (ensemble.run().raw == "other provider") is falls_back
