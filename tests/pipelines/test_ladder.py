"""Retry, fallback, the breaker, clipping and self-correction, as a pipeline meets them."""

import asyncio
from dataclasses import replace

import pytest
import tenacity
from support.pipelines import agent, fails, kinds, last_said, raising, solo, step

from dalsegno import (
    Agent,
    AgentExecutionError,
    Budget,
    Ensemble,
    Failure,
    MaxIterationsExceededError,
    Recovery,
    Runs,
    Task,
    ToolExecutionError,
    tool,
)
from dalsegno.models import Finish, Reply
from dalsegno.testing import ScriptedModel, call, http, truncated

BUSY = Failure("overloaded", "Busy.")
OVERFLOW = Failure("context_overflow", "Too long.")


def always(step, name="scripted"):
    return ScriptedModel(respond=lambda request: step, name=name)


def limited(seconds=None):
    return Failure("rate_limit", "Slow down.", retry_after=seconds)


def test_backoff_is_jittered_and_doubles_from_half_a_second(clock):
    solo(agent(*[BUSY] * 5, "ok")).run()
    ceilings = [0.5, 1, 2, 4, 8]
    assert all(top / 2 <= slept < top for slept, top in zip(clock.sleeps, ceilings, strict=True))


def test_two_attempts_are_exactly_two_requests():
    worker = agent(model=always(limited()), recovery=Recovery(attempts=2))
    fails(AgentExecutionError, solo(worker, ensemble={"recovery": Recovery(attempts=4)}).run)
    assert len(worker.model.requests) == 2


def test_max_wait_bounds_one_calls_sleep_across_its_fallbacks(clock):
    fails(
        AgentExecutionError, solo(agent(model=always(limited(50)), fallback_models=[always(limited(50))])).run
    )
    assert clock.sleeps == [50, 50]


def test_a_hint_past_the_deadline_falls_back_at_once(clock):
    worker = agent(limited(30), fallback_models=[always("spare")])
    assert solo(worker, ensemble={"budget": Budget(deadline=10)}).run().raw == "spare"
    assert clock.sleeps == []


@pytest.mark.parametrize(
    ("fault", "requests"),
    [
        ("", 6),
        (truncated("Half"), 1),
        (Failure("not_found", "No."), 1),
        (Failure("content_filter", "No."), 1),
    ],
)
def test_a_fallback_model_answers_and_is_labelled(fault, requests):
    worker = agent(model=always(fault), fallback_models=[always("spare")])
    output = solo(worker).run()
    assert (output.raw, output.degraded, len(worker.model.requests)) == ("spare", True, requests)
    assert output.usage.model_calls == requests + 1


def test_both_models_failures_are_reported_in_order():
    worker = agent(
        model=always(limited(999), "first"), fallback_models=[always(Failure("auth", "No."), "second")]
    )
    error = fails(AgentExecutionError, solo(worker).run)
    assert [(f.source, f.kind) for f in error.output.failures] == [
        ("first", "rate_limit"),
        ("second", "auth"),
    ]
    assert str(error).index("first: rate_limit") < str(error).index("second: auth")


def test_a_bug_in_a_model_is_not_retried_or_covered():
    worker = agent(KeyError("bug"), fallback_models=[always("spare")])
    assert kinds(fails(AgentExecutionError, solo(worker).run).output) == ["unexpected"]


def test_the_tool_calls_of_a_cut_off_reply_never_run():
    flaky, calls = raising()
    fails(
        AgentExecutionError,
        solo(agent(Reply("", (call("flaky"),), finish=Finish.TRUNCATED), tools=[flaky])).run,
    )
    assert calls == []


def test_a_users_classifier_comes_first():
    recovery = Recovery(classifiers=[lambda error: BUSY if isinstance(error, KeyError) else None])
    assert solo(agent(KeyError(), "ok"), ensemble={"recovery": recovery}).run().raw == "ok"


@pytest.mark.parametrize(("fault", "first"), [(Failure("quota", "Spent."), 1), (BUSY, 6)])
def test_an_open_breaker_sends_later_runs_to_the_fallback_with_single_probes(fault, first, clock):
    primary = ScriptedModel(*[fault] * (first + 1), respond=lambda request: "primary")
    ensemble = solo(agent(model=primary, fallback_models=[always("spare")]))
    outputs = [ensemble.run() for _ in range(3)]
    assert (len(primary.requests), [output.degraded for output in outputs]) == (first, [True] * 3)
    assert outputs[2]["work"].recovery_path == [f"skip:{fault.kind}"]
    clock.advance(31)
    assert ([ensemble.run().raw, ensemble.run().raw], len(primary.requests)) == (["spare"] * 2, first + 1)
    clock.advance(31)
    assert [ensemble.run().raw, ensemble.run().raw] == ["primary"] * 2


def test_a_bad_prompt_never_opens_the_breaker():
    ensemble = solo(agent(*[Failure("bad_request", "No.")] * 9, "primary", fallback_models=[always("spare")]))
    assert [ensemble.run().raw for _ in range(10)][-1] == "primary"


def test_an_open_breaker_never_fails_a_call_that_could_work():
    ensemble = solo(agent(*[BUSY] * 9, "ok"))
    fails(AgentExecutionError, ensemble.run)
    assert ensemble.run().raw == "ok"

    spare = ScriptedModel("spare", Failure("auth", "No."))
    ensemble = solo(agent(Failure("quota", "Spent."), "back", fallback_models=[spare]))
    assert [(output.raw, output.degraded) for output in (ensemble.run(), ensemble.run())] == [
        ("spare", True),
        ("back", False),
    ]


def test_one_runs_429_holds_back_its_siblings(clock):
    model = ScriptedModel(limited(20), "ok")
    fails(AgentExecutionError, solo(agent(model=model, recovery=Recovery(attempts=1))).run)
    solo(agent(model=model)).run()
    assert clock.sleeps == [20]


def test_requests_per_minute_paces_all_runs_together(clock):
    times = []
    model = ScriptedModel(respond=lambda request: times.append(clock.now()) or "ok")
    model.requests_per_minute = 30
    for _ in range(3):
        solo(agent(model=model)).run()
    assert [moment - times[0] for moment in times] == [0, 2, 4]


def test_on_overflow_the_largest_tool_results_are_clipped_last_of_all():
    def respond(request):
        sizes = [len(message.text) for message in request.messages if message.role == "tool"]
        if len(sizes) < 2:
            return call("read", size=[50_000, 300][len(sizes)])
        return OVERFLOW if sum(sizes) > 5000 else str(sizes)

    def read(size: int) -> str:
        return "x" * size

    spare = always(OVERFLOW)
    output = solo(agent(model=ScriptedModel(respond=respond), fallback_models=[spare], tools=[read])).run()
    first, second = map(int, output.raw.strip("[]").split(","))
    assert (1000 < first < 4700, second, output.degraded) == (True, 300, True)
    assert len(spare.requests[0].messages[2].text) == 50_000


def test_clipping_that_does_not_help_ends_and_leaves_the_history_whole():
    flaky, _ = raising(then="x" * 100_000)
    worker = agent(call("flaky"), *[OVERFLOW] * 5, "ok", tools=[flaky])
    error = fails(AgentExecutionError, solo(worker).run)
    assert not solo(worker).resume(error.run_id).degraded
    assert len(last_said(worker)) == 100_000


def test_recovery_none_makes_one_request_per_call_and_a_retry_at_the_call_site_continues():
    worker = agent("ONE", BUSY, BUSY, "TWO", fallback_models=[always("spare")])
    ensemble = Ensemble([Task("1", agent=worker), Task("2", agent=worker)], recovery=Recovery.none())
    retrying = tenacity.Retrying(retry=tenacity.retry_if_exception(lambda error: error.failure.retryable))
    assert retrying(ensemble.run, {}, run_id="same").raw == "TWO"
    assert (retrying.statistics["attempt_number"], len(worker.model.requests)) == (3, 4)


@pytest.mark.parametrize(
    ("error", "tries", "falls_back"),
    [
        (ConnectionResetError(), 6, True),
        (Failure("quota", "Spent."), 1, True),
        (FileNotFoundError(), 1, True),
        (Failure("malformed_output", "Junk."), 1, True),
        (ValueError("No."), 1, False),
    ],
    ids=repr,
)
def test_an_idempotent_tool_follows_the_table(error, tries, falls_back):
    flaky, calls = raising(*[error] * 9, idempotent=True, fallback=lambda q: f"cached {q}")
    worker = agent(call("flaky", query="tides"), "ok", tools=[flaky])
    assert solo(worker).run().degraded
    assert (len(calls), last_said(worker) == "cached tides") == (tries, falls_back)
    assert worker.model.requests[-1].messages[-1].is_error is not falls_back


def test_a_result_of_the_wrong_type_is_a_failure():
    worker = agent(call("flaky"), "ok", tools=[raising(then=None, idempotent=True)[0]])
    assert kinds(solo(worker).run()) == ["malformed_output"]
    assert "not valid as str" in last_said(worker)


@pytest.mark.parametrize(
    ("idempotent", "second", "degraded"), [(True, "b", False), (False, "a", False), (False, "b", True)]
)
def test_a_failure_that_was_told_is_degraded_until_it_is_made_good(idempotent, second, degraded):
    flaky, _ = raising(Failure("bad_request", "No."), idempotent=idempotent)
    worker = agent(call("flaky", query="a"), call("flaky", query=second), "ok", tools=[flaky])
    assert solo(worker).run().degraded is degraded


def test_a_handlers_failure_fails_its_task():
    error = fails(
        ToolExecutionError, solo(raising(ValueError("No."), refusals=[ValueError])[0]).run, {"query": "q"}
    )
    assert (error.tool_name, error.tool_input, error.failure.kind) == ("flaky", {"query": "q"}, "bad_request")


def test_each_kind_of_mistake_is_corrected_twice_in_a_row_and_every_call_is_answered():
    flaky, calls = raising(idempotent=True)
    bad, good = call("flaky", "{not json"), call("flaky")
    worker = agent(
        bad, bad, call("nope"), call("nope"), [bad, bad, good], bad, [bad, good], "ok", tools=[flaky]
    )
    error = fails(ToolExecutionError, solo(worker).run)
    assert (len(worker.model.requests), len(calls), error.tool_input) == (7, 2, "{not json")
    assert solo(worker).resume(error.run_id).raw == "ok"
    history = worker.model.requests[-1].messages
    assert [c.id for m in history for c in m.tool_calls] == [
        m.tool_call_id for m in history if m.role == "tool"
    ]


def test_the_same_call_with_changing_results_is_no_loop():
    progress = iter(range(99))
    poll = tool(lambda: next(progress), name="poll", idempotent=True)
    assert solo(agent(*[call("poll")] * 8, "ok", tools=[poll])).run()["work"].recovery_path == []


@pytest.mark.parametrize("limit", [{"max_iterations": 3}, {"budget": Budget(max_model_calls=3)}])
def test_a_limit_after_three_tool_calls_keeps_the_usage_and_the_results(limit):
    flaky, _ = raising()
    worker = agent(*(call("flaky", query=q) for q in "abc"), "ok", tools=[flaky])
    ensemble = solo(worker, ensemble=limit) if "budget" in limit else solo(replace(worker, **limit))
    with pytest.raises(Exception, match=r"3 turns|budget is spent") as caught:
        ensemble.run(run_id="r")
    assert isinstance(caught.value, MaxIterationsExceededError) is ("budget" not in limit)
    assert caught.value.output.usage.input_tokens == 300
    assert [event.data["result"] for event in Runs().events("r") if event.type == "call_finished"] == [
        "ok"
    ] * 3


@pytest.mark.parametrize("during", ["attempt", "backoff"])
def test_cancellation_is_never_classified_and_the_run_resumes(during, clock):
    async def scenario():
        stuck = asyncio.Event()

        async def hang(_):
            stuck.set()
            await asyncio.Event().wait()

        clock.sleep = hang
        worker = Agent("A", model=ScriptedModel(hang if during == "attempt" else BUSY, "ok"))
        ensemble = Ensemble([step("a"), Task("b", agent=worker)])
        running = asyncio.create_task(ensemble.arun(run_id="r"))
        await stuck.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        return Runs().get("r"), await ensemble.aresume("r")

    interrupted, resumed = asyncio.run(scenario())
    assert (interrupted.status, interrupted.exit_reason) == ("interrupted", None)
    assert (resumed.raw, len(resumed.failures)) == ("ok", int(during == "backoff"))


@pytest.mark.parametrize(
    ("message", "requests"), [("Your credit balance is too low.", 1), ("messages: roles must alternate", 3)]
)
def test_a_400_for_spent_credit_opens_the_breaker_and_a_400_for_a_bad_prompt_does_not(message, requests):
    refusal = http(400, {"type": "error", "error": {"type": "invalid_request_error", "message": message}})
    worker = agent(model=always(refusal), fallback_models=[always("spare")])
    assert [solo(worker).run().raw for _ in range(3)] == ["spare"] * 3
    assert len(worker.model.requests) == requests
