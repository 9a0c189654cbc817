from support.pipelines import agent, fails, last_said, raising, solo

from dalsegno import Agent, AgentExecutionError, Constraints, ConstraintViolationError, Failure
from dalsegno.testing import ScriptedModel, call

ASK = call("delegate_to_fact_checker", task="Check it")


def checker(*steps, **options):
    return agent(*steps, role="Fact checker", **options)


def test_a_delegate_is_offered_as_a_tool_and_sees_only_its_brief():
    helper = checker("It holds")
    manager = agent(ASK, "Done", delegates=["Fact checker"])
    output = solo(manager, ensemble={"agents": [helper]}).run()
    assert [message.text for message in helper.model.requests[0].messages] == ["Check it"]
    assert (last_said(manager), output.usage.model_calls, output.degraded) == ("It holds", 3, False)


def test_a_degraded_delegate_degrades_the_task():
    helper = checker(Failure("quota", "Spent."), fallback_models=[ScriptedModel("It holds")])
    assert solo(agent(ASK, "Done", delegates=[helper])).run()["work"].degraded


def test_a_failed_delegate_fails_the_task_and_resumes_in_the_middle_of_its_loop():
    flaky, calls = raising()
    helper = checker(call("flaky"), Failure("auth", "No."), "It holds", tools=[flaky])
    ensemble = solo(agent(ASK, "Done", delegates=[helper]))
    error = fails(AgentExecutionError, ensemble.run)
    assert error.agent_role == "Fact checker"
    assert (ensemble.resume(error.run_id).raw, len(calls)) == ("Done", 1)


def test_delegation_is_depth_limited():
    def respond(request):
        is_new = request.tools and len(request.messages) == 1
        return call(request.tools[0].name, task="You do it") if is_new else "Done"

    shirker = Agent("검토자", model=ScriptedModel(respond=respond), delegates=["검토자"])
    assert solo(shirker).run().usage.model_calls == 3 + 1 + 3


def test_a_call_over_its_cap_is_refused_to_the_manager():
    manager = agent([ASK, ASK], "Done", delegates=[checker("It holds")])
    assert solo(manager, constraints=Constraints(max_calls={"Fact checker": 1})).run().raw == "Done"
    assert "at most 1" in last_said(manager)


def test_a_required_delegate_earns_one_reminder_and_then_an_error():
    manager = agent("Done", "Still done", ASK, "Checked", delegates=[checker("It holds")])
    ensemble = solo(manager, constraints=Constraints(required=["Fact checker"]))
    error = fails(ConstraintViolationError, ensemble.run)
    assert error.violations == ["Fact checker was required, and never called"]
    assert "delegate_to_fact_checker" in last_said(manager)
    assert ensemble.resume(error.run_id).raw == "Checked"
