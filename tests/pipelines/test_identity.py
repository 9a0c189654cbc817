"""One job's record is never taken for another's."""

import logging
import threading
from dataclasses import replace

import pytest
from support.pipelines import agent, fails, raising, solo, step
from support.processes import wait_until

from dalsegno import (
    Agent,
    AgentExecutionError,
    Ensemble,
    Failure,
    Recovery,
    RunMismatchError,
    Runs,
    Task,
    ValidationError,
    tool,
)
from dalsegno.testing import ScriptedModel, call
from dalsegno.workers import Worker

ITEMS = [{"text": "a"}, {"text": "b"}]


def translator(answer, *, task=None, model="m", **options):
    model = ScriptedModel(respond=lambda _: answer, name=model)
    clerk = Agent("Clerk", **{"goal": "French", "model": model, **options})
    return Ensemble([Task(**{"description": "{text}", "name": "put", "agent": clerk, **(task or {})})])


CHANGES = {
    "prompt of task 'put'": {"task": {"description": "Translate {text}"}},
    "output type of task 'put'": {"task": {"output_type": int}},
    "persona of agent 'Clerk'": {"goal": "German"},
    "model of agent 'Clerk'": {"model": "larger"},
    "settings of agent 'Clerk'": {"settings": {"temperature": 0}},
    "tools of agent 'Clerk'": {"tools": [raising()[0]]},
    "delegates of agent 'Clerk'": {"delegates": [agent(role="Checker")]},
    "task 'other' (new)": {"task": {"name": "other"}},
}


@pytest.mark.parametrize("change", CHANGES)
def test_map_names_what_has_changed_and_keeps_or_redoes_as_told(change):
    list(translator("old").map(ITEMS))
    changed = translator("2", **CHANGES[change])
    message = str(fails(RunMismatchError, list, changed.map(ITEMS)))
    assert all(part in message for part in (change, 'on_change="keep"', 'on_change="redo"'))
    assert [(each.raw, each.stale) for each in changed.map(ITEMS, on_change="keep")] == [("old", True)] * 2
    for on_change in ("redo", None):
        assert [(each.raw, each.stale) for each in changed.map(ITEMS, on_change=on_change)] == [
            ("2", False)
        ] * 2


@pytest.mark.parametrize(
    "change",
    [
        {"recovery": Recovery.none(), "max_iterations": 3, "task": {"timeout": 9}},
        {"fallback_models": [ScriptedModel()]},
        {"settings": {"extra_headers": {"x-api-key": "rotated"}}},
    ],
)
def test_what_shapes_no_result_is_no_change(change):
    list(translator("old").map(ITEMS))
    assert [(each.raw, each.stale) for each in translator("new", **change).map(ITEMS)] == [("old", False)] * 2


def test_redo_does_only_the_changed_tasks_and_never_crosses_a_side_effect():
    pay, calls = raising()

    def pipeline(goal, *, pays_first):
        tasks = [Task("Pay", name="pay", handler=pay), *translator(goal, goal=goal).tasks]
        return Ensemble(tasks if pays_first else tasks[::-1], name=f"pays-first-{pays_first}")

    for pays_first in (True, False):
        list(pipeline("French", pays_first=pays_first).map(ITEMS[:1]))
    (redone,) = pipeline("German", pays_first=True).map(ITEMS[:1], on_change="redo")
    (refused,) = pipeline("German", pays_first=False).map(ITEMS[:1], on_change="redo")
    assert (redone.raw, refused.exit_reason, len(calls)) == ("German", "error", 2)
    assert "side effect of 'flaky'" in refused.cause


def test_a_completed_run_under_another_definition_is_labelled_stale():
    translator("old").run(ITEMS[0], run_id="r")
    assert translator("new", goal="German").run(ITEMS[0], run_id="r").stale


def test_an_output_stays_stale_though_its_run_has_gone_on_under_the_new_definition():
    send, _ = raising(Failure("quota", "Spent."), idempotent=True)

    def pipeline(goal):
        return Ensemble([*translator(goal, goal=goal).tasks, Task("Send", handler=send)])

    list(pipeline("French").map(ITEMS[:1]))
    for on_change, expected in (None, ("French", True)), ("redo", ("German", False)):
        (output,) = pipeline("German").map(ITEMS[:1], on_change=on_change)
        assert (output["put"].raw, output.stale) == expected


def test_a_changed_label_in_a_named_batch_means_another_job():
    ensemble = translator("ok")
    each = [{"tenant": "acme"}, {"tenant": "acme", "try": "2"}, {"tenant": "globex"}]
    outputs = [next(ensemble.map(ITEMS[:1], batch="jan", labels=labels)) for labels in each]
    assert [output.is_complete for output in outputs] == [True, True, False]


def test_a_batch_scopes_its_runs_and_labels_them():
    ensemble = solo(tool(lambda ctx: f"{ctx.deps}'s revenue", idempotent=True))
    for tenant in ("acme", "globex"):
        (output,) = ensemble.map([{}], batch=tenant, deps=tenant)
        assert (output.raw, output.labels) == (f"{tenant}'s revenue", {"batch": tenant})
    assert "batch=" in str(fails(ValidationError, ensemble.map, [{}], deps="acme"))


def test_without_a_batch_other_labels_mean_another_job():
    ensemble = translator("ok")
    (first,) = ensemble.map(ITEMS[:1], labels={"tenant": "acme"})
    (other,) = ensemble.map(ITEMS[:1], labels={"tenant": "globex"})
    assert (other.exit_reason, other.raw, "batch=" in other.cause) == ("error", None, True)
    assert [each.run_id for each in ensemble.map(ITEMS[:1], batch="", deps="any")] == [first.run_id]


def test_two_batches_whose_ids_coincide_share_nothing():
    ensemble = translator("ok")
    list(ensemble.map(ITEMS[:1], batch="a:b", key=lambda _: "c"))
    assert not next(ensemble.map(ITEMS[:1], batch="a", key=lambda _: "b:c")).is_complete


def test_keep_lets_a_task_that_has_paid_go_on_with_its_first_prompt():
    pay, calls = raising()
    spent = Failure("quota", "Spent.")
    worker = agent(call("flaky"), spent, spent, "Paid", tools=[pay])
    task = Task("Pay", agent=worker)
    fails(AgentExecutionError, Ensemble([task]).run, run_id="r")
    changed = Ensemble([replace(task, description="Pay {times} times")])
    assert 'on_change="keep"' in str(fails(RunMismatchError, changed.resume, "r"))
    fails(AgentExecutionError, changed.resume, "r", on_change="keep")
    output = changed.resume("r")
    assert (output.raw, output.stale, len(calls)) == ("Paid", True, 1)
    assert {request.messages[0].text for request in worker.model.requests} == {"Pay"}


@pytest.mark.parametrize(
    ("name", "submitted", "is_taken"),
    [
        ("shop", step("quote"), False),
        ("pipeline", replace(step("refund"), description="Quote it"), False),
        ("shop", replace(step("refund"), description="Refund it, please"), True),
    ],
)
def test_a_worker_skips_another_pipelines_run(name, submitted, is_taken, caplog):
    Ensemble([submitted], name=name).submit(run_id="theirs")
    ensemble = Ensemble([step("refund")], name=name)
    ensemble.submit(run_id="ours")
    worker = Worker(ensemble, concurrency=1)
    serving = threading.Thread(target=worker.run)
    with caplog.at_level(logging.WARNING):
        serving.start()
        wait_until(lambda: Runs().get("ours").is_complete)
        worker.stop()
        serving.join()
    assert (Runs().get("theirs").is_complete, "was skipped" in caplog.text) == (is_taken, not is_taken)
