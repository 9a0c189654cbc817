"""When a result is labelled, and what happens when its check is down."""

import pytest
from support.pipelines import agent, fails, raising, solo

from dalsegno import Decision, Failure, GuardrailExecutionError, GuardrailViolationError, Review, Runs, tool
from dalsegno.testing import call

A, B, OTHER = call("flaky", query="a"), call("flaky", query="b"), call("other")
INVALID, UNKNOWN = call("flaky", query=[]), call("teleport")


@pytest.mark.parametrize(
    ("failure", "steps", "degraded"),
    [
        (None, [INVALID], True),
        (None, [INVALID, OTHER], True),
        (None, [A, INVALID], True),
        (None, [INVALID, B], False),
        (None, [[INVALID, B]], True),
        (None, [UNKNOWN], True),
        (None, [UNKNOWN, OTHER], False),
        ("not_found", [A, OTHER], True),
        ("not_found", [A, B], False),
        ("unavailable", [A, B], True),
        ("unavailable", [A, B, A], False),
        ("auth", [A, B], True),
        ("quota", [A, B], True),
        ("quota", [A, A], False),
    ],
)
def test_only_the_right_success_makes_a_failed_call_good(failure, steps, degraded):
    flaky, _ = raising(*[Failure(failure, "No.")] if failure else [], idempotent=True)
    other = tool(lambda: "ok", name="other", idempotent=True)
    output = solo(agent(*steps, "Done", tools=[flaky, other])).run()
    assert (output.degraded, output.needs_human_review) == (
        degraded,
        degraded and failure in ("auth", "quota"),
    )


@pytest.mark.parametrize("cover", [{"optional": True}, {"fallback": lambda: "Sorry."}])
def test_a_tools_bad_key_is_escalated_even_where_the_run_goes_on(cover):
    output = solo(raising(Failure("auth", "No token."))[0], **cover).run()
    assert (output.is_complete, output.degraded, output.needs_human_review) == (True, True, True)


def test_a_fallbacks_failure_does_not_hide_a_bad_key():
    spare, _ = raising(Failure("not_found", "No."), idempotent=True, name="spare")
    flaky, _ = raising(Failure("auth", "No token."), idempotent=True, fallback=spare)
    output = solo(agent(A, B, "Done", tools=[flaky])).run()
    assert (output.degraded, output.needs_human_review) == (True, True)


def guardrail_that_raises(*errors):
    errors = list(errors)

    def moderate(subject):
        if errors:
            raise errors.pop()

    return moderate


def test_a_guardrails_passing_fault_is_retried_and_costs_no_new_draft():
    worker = agent("A draft.")
    output = solo(worker, output_guardrails=[guardrail_that_raises(ConnectionResetError())]).run()
    assert (output.raw, output.degraded, len(output.failures)) == ("A draft.", False, 1)


@pytest.mark.parametrize("error", [ValueError("PIN is 1234"), Failure("auth", "Not judged: The PIN is 1234")])
def test_a_guardrail_that_stays_down_stops_the_task_and_the_draft_waits_unpublished(error):
    worker, heard = agent("The PIN is 1234"), []
    ensemble = solo(
        worker,
        output_guardrails=[guardrail_that_raises(error)],
        fallback=lambda: "Sorry.",
        ensemble={"listeners": [heard.append]},
    )
    stop = fails(GuardrailExecutionError, ensemble.run, run_id="r")
    assert (stop.guardrail_type, stop.output.needs_human_review) == ("output", True)
    assert "is 1234" not in f"{stop} {vars(stop)} {stop.output.to_dict()} {heard}"
    assert (ensemble.resume("r").raw, len(worker.model.requests)) == ("The PIN is 1234", 1)


def test_an_input_guardrail_that_is_down_lets_nothing_start():
    worker = agent("ok")
    error = fails(
        GuardrailExecutionError, solo(worker, input_guardrails=[guardrail_that_raises(KeyError())]).run
    )
    assert (error.guardrail_type, worker.model.requests) == ("input", [])


def test_an_edit_outlasts_a_guardrail_that_is_down():
    worker = agent("A draft.")
    (request,) = solo(worker, review=Review()).run(run_id="r").pending_reviews
    Runs().decide(request.id, Decision.edit("Edited."))
    ensemble = solo(worker, review=Review(), output_guardrails=[guardrail_that_raises(KeyError())])
    fails(GuardrailExecutionError, ensemble.resume, "r")
    assert ensemble.resume("r").raw == "Edited."


def test_a_blocked_result_is_in_no_list_of_effects():
    ensemble = solo(raising(then="The PIN is 1234")[0], output_guardrails=[lambda _: "No PINs."])
    (effect,) = fails(GuardrailViolationError, ensemble.run).output.effects
    assert (effect.tool_name, effect.result) == ("flaky", None)


def test_a_secret_of_the_deps_that_reaches_a_result_stays_hidden_after_the_run():
    token = "plum-Orchard-7Q2xv"
    output = solo(lambda ctx: f"Used {ctx.deps['token']}").run(deps={"token": token})
    assert token in output.raw
    assert token not in f"{output} {output.to_dict()}"
