import asyncio
import json
import logging
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator

from dalsegno import (
    Agent,
    Budget,
    Decision,
    Ensemble,
    Failure,
    Recovery,
    Review,
    RunMismatchError,
    RunNotFoundError,
    Task,
    ValidationError,
    tool,
)
from dalsegno.testing import FakeClock, ScriptedModel, call, drill, swap

pytestmark = pytest.mark.usefixtures("clock")

REFUND = str(Path(__file__).parents[2] / "examples" / "refund" / "pipeline.py")


@tool(idempotent=True)
def look(n: int = 0) -> str:
    return f"Seen {n}."


def pipeline(*steps, name="pipeline", task=None, **agent):
    pilot = Agent("Pilot", **{"model": ScriptedModel(*steps), "tools": [look], **agent})
    return Ensemble([Task("Sail", name="sail", agent=pilot, **task or {})], name=name)


def recorded(*steps, **options):
    ensemble = pipeline(*steps, **options)
    ensemble.run()
    return ensemble


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def dalsegno(*arguments, **variables):
    command = [sys.executable, "-m", "dalsegno", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_none_of_the_pipelines_code_is_called(caplog):
    called = []

    def spy(name, result=None):
        return lambda _=None: called.append(name) or result

    def pay(amount: Annotated[int, AfterValidator(spy("argument type", 1))]) -> str:
        return spy("tool", "Paid.")()

    paying = tool(
        pay,
        verify=spy("verify"),
        undo=spy("undo"),
        fallback=spy("tool fallback"),
        review=Review(only_if=spy("if", True)),
    )
    model = ScriptedModel(spy("model", call("pay", amount=1)), spy("model", "Done."))
    agent = Agent("Clerk", model=model, fallback_models=[ScriptedModel(spy("spare"))], tools=[paying])
    checked = {"input_guardrails": [spy("in")], "output_guardrails": [spy("out")], "only_if": spy("if", True)}
    typed = Annotated[str, AfterValidator(spy("output type", "Done."))]
    ensemble = Ensemble(
        [
            Task("Pay", agent=agent, fallback=spy("task fallback"), output_type=typed, **checked),
            Task("File it", handler=spy("handler")),
        ],
        reviewer=spy("reviewer", Decision.approve()),
        listeners=[spy("listener")],
        deps=spy("deps"),
    )
    assert not ensemble.run().degraded
    called.clear()

    with caplog.at_level(logging.DEBUG, "dalsegno"):
        caplog.clear()
        report = drill(ensemble)

    assert (called, caplog.messages) == ([], [])
    assert report.steps == 4
    assert [note.split()[0] for note in report.notes] == ["Guardrails", "Reviews"]


def test_a_store_that_a_dead_process_left_is_not_touched(tmp_path):
    script = (
        "import os, dalsegno as d; e = d.Ensemble([d.Task('Go', handler=lambda: 1)]); e.run(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    before = files(tmp_path / "store")
    assert before["runs.db-wal"]

    assert drill(Ensemble([Task("Go", handler=lambda: 1)])).steps == 1
    assert files(tmp_path / "store") == before


def test_the_default_is_this_pipelines_latest_completed_run():
    for run_id in ("older", "newer"):
        pipeline("Done.").run(run_id=run_id)
    pipeline("Done.", name="other").run(run_id="foreign")
    pipeline("Done.", task={"review": Review()}).run(run_id="parked")

    assert drill(pipeline(), faults=["crash"]).run_id == "newer"
    assert drill(pipeline(), "old", faults=["crash"]).run_id == "older"
    with pytest.raises(ValidationError, match=r"'parked' is not one \(waiting\)"):
        drill(pipeline(), "parked")
    with pytest.raises(RunMismatchError, match="belongs to the pipeline 'other'"):
        drill(pipeline(), "foreign")
    with pytest.raises(RunNotFoundError, match=f"no run 'nothing' in {os.environ['DALSEGNO_STORE']}"):
        drill(pipeline(), "nothing")


def test_with_no_run_it_says_what_to_do_and_makes_no_store(tmp_path):
    with pytest.raises(RunNotFoundError, match="Run it to its end once"):
        drill(pipeline())
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_fault_is_refused():
    with pytest.raises(ValidationError, match="one of: rate_limit"):
        drill(recorded("Done."), faults=["flood"])


def test_following_the_advice_changes_the_verdicts_of_the_same_run():
    before = drill(recorded(call("look"), "Done.", tools=[tool(look, idempotent=False)]))
    assert before.worst == "needs_a_person"
    assert re.match(r"tool look: .*idempotent=True.*refusals=.*verify=", before.advice[0])
    assert before.advice[1].startswith("agent Pilot: no fallback model")

    fixed = pipeline(fallback_models=["anthropic:spare"], tools=[tool(look, fallback=lambda n: "Old.")])
    after = drill(fixed)
    assert {trial.fault for trial in after.at_least("stops_resumably")} == {"unexpected", "crash"}
    assert after.advice == []
    assert "The fallback anthropic:spare works. It has no recording." in after.assumed


def test_a_fallback_that_answered_in_the_run_is_no_assumption():
    ensemble = recorded(Failure("quota", "Spent."), fallback_models=[ScriptedModel("Done.", name="spare")])
    report = drill(ensemble, faults=["rate_limit", "quota"])
    assert [trial.verdict for trial in report.trials] == ["recovered", "degraded"]
    assert report.assumed == []


@pytest.mark.parametrize(
    ("agent", "options", "advice"),
    [
        ({"model": "openai:a", "fallback_models": ["openai:b"]}, {}, "shares its provider"),
        ({"fallback_models": ["openai:b"]}, {"recovery": Recovery(fall_back=False)}, "never tried"),
        ({"recovery": Recovery.none()}, {}, "a transient fault is not retried"),
        ({}, {"budget": Budget(max_model_calls=1)}, "use up the budget"),
        ({}, {"budget": Budget(deadline=60)}, "outlasts the run's deadline"),
    ],
)
def test_advice_follows_from_the_policy(agent, options, advice):
    recorded("Done.")
    assert advice in " ".join(drill(replace(pipeline(**agent), **options)).advice)


def test_a_hang_that_outlasts_the_tasks_timeout_stops_it():
    (trial,) = drill(recorded("Done.", task={"timeout": 30}), faults=["timeout"]).trials
    assert (trial.verdict, trial.stopped_by) == ("stops_resumably", "AgentExecutionError")


def test_mistakes_and_revisions_of_the_run_are_left_out():
    decisions = iter([Decision.revise("Again."), Decision.approve()])
    steps = [call("lok"), call("look", n="x"), call("look"), "no number", "1", call("look", n=2), "2"]
    ensemble = pipeline(*steps, task={"output_type": int, "review": Review()})
    replace(ensemble, reviewer=lambda _: next(decisions)).run()

    report = drill(ensemble, faults=["rate_limit"])

    assert [trial.name for trial in report.trials] == ["Pilot", "look", "Pilot", "look", "Pilot"]
    assert report.worst == "recovered"


def test_what_has_no_recording_is_named():
    sail = pipeline(call("look"), Failure("auth", "No."), task={"optional": True}).tasks[0]
    skipped = Task("Rest", name="rest", handler=lambda: 1, only_if=lambda _: False)
    Ensemble([sail, skipped]).run()
    changed = replace(sail, agent=replace(sail.agent, tools=[]))

    report = drill(
        Ensemble([changed, skipped, Task("Moor", name="moor", handler=lambda: 1)]), faults=["auth"]
    )

    assert report.notes[:4] == [
        "Calls of look were left out: the agent no longer has it.",
        "In task 'sail', Pilot failed in the run. A placeholder is its result.",
        "Task 'rest' was not drilled: it was skipped.",
        "Task 'moor' was not drilled: the run did not have it.",
    ]


@pytest.mark.parametrize("amounts", [(1, 1), (1, 2, 1)], ids=["refused", "approved"])
def test_a_run_with_a_repeated_call_replays(amounts):
    paying = tool(lambda amount: "Paid.", name="pay")
    ensemble = pipeline(*(call("pay", amount=each) for each in amounts), "Done.", tools=[paying])
    replace(ensemble, reviewer=lambda _: Decision.approve()).run()

    trials = drill(ensemble, faults=["rate_limit"]).trials

    made = 1 if amounts == (1, 1) else 3
    assert [trial.verdict for trial in trials] == ["recovered", "needs_a_person"] * made + ["recovered"]


def test_delegates_that_name_each_other_are_replayed():
    model = ScriptedModel(call("delegate_to_mate", task="A"), call("delegate_to_pilot", task="B"), *"CDE")
    crew = [
        Agent(role, model=model, delegates=[other]) for role, other in [("Pilot", "Mate"), ("Mate", "Pilot")]
    ]
    ensemble = Ensemble([Task("Sail", agent="Pilot")], agents=crew)
    ensemble.run()
    assert [trial.verdict for trial in drill(ensemble, faults=["rate_limit"]).trials] == ["recovered"] * 5


def test_a_long_task_is_sampled_and_says_so():
    ensemble = recorded(*(call("look", n=n) for n in range(10)), "Done.")

    report = drill(ensemble, faults=["crash"])

    assert [trial.number for trial in report.trials if trial.name == "look"] == [1, 6, 10]
    assert "6 of its 21 steps were drilled" in report.notes[0]
    assert len(drill(ensemble, faults=["crash"], every_step=True).trials) == 21


@pytest.mark.parametrize("budget", [None, Budget(max_model_calls=7), Budget(deadline=60)])
def test_sampling_changes_no_verdict(budget):
    wordy = tool(lambda n: "word " * (100 if n == 1 else 1), name="look", idempotent=True)
    ensemble = recorded(*(call("look", n=n) for n in range(6)), "Done.", tools=[wordy])
    ensemble, faults = (
        replace(ensemble, budget=budget),
        ["rate_limit", "outage", "context_overflow", "not_found"],
    )

    def verdicts(**options):
        return {
            (t.name, t.number, t.fault, t.verdict) for t in drill(ensemble, faults=faults, **options).trials
        }

    assert verdicts() < verdicts(every_step=True)


def test_sampling_keeps_the_later_call_that_makes_a_failure_good():
    ensemble = recorded(*(call("look", n=n) for n in (0, 1, 0, 3, 4, 5, 6, 7, 8, 9)), "Done.")
    limited = replace(ensemble, recovery=Recovery.none())
    verdicts = [t.verdict for t in drill(limited, faults=["rate_limit"]).trials if t.name == "look"]
    assert verdicts == ["recovered", "degraded", "degraded"]


def test_a_pipeline_that_no_longer_fits_the_run_is_refused():
    ensemble = recorded(call("look"), "Done.")
    with pytest.raises(ValidationError, match=r"even with no fault.*max_model_calls is 1"):
        drill(replace(swap(ensemble, model="openai:any"), budget=Budget(max_model_calls=1)))


def test_the_command_finds_that_the_refund_needs_no_person_and_pays_nothing(tmp_path):
    ledger = tmp_path / "store" / "ledger.jsonl"
    bank = {"BANK_TOKEN": "any-token", "BANK_LEDGER": str(ledger)}
    assert dalsegno("run", REFUND, "-i", "order=A-1001", **bank).returncode == 0
    before = files(ledger.parent)

    table = dalsegno("drill", REFUND, MODEL="openai:no-key", COLUMNS="200", **bank)
    data = dalsegno("drill", REFUND, "--json", "--fail-on", "needs_a_person", **bank)
    outage = dalsegno("drill", REFUND, "--fault", "outage", "--fail-on", "stops_resumably", **bank)

    assert (table.returncode, data.returncode, outage.returncode) == (0, 0, 1)
    assert "The verify function of refund answers truly" in " ".join(table.stdout.split())
    assert json.loads(data.stdout)["worst"] == "stops_resumably"
    assert files(ledger.parent) == before


def test_the_command_takes_a_store_and_prints_names_as_text(tmp_path):
    target, store = tmp_path / "loud.py", str(tmp_path / "elsewhere.db")
    target.write_text(
        "from dalsegno import Agent, Ensemble, Task\n"
        "from dalsegno.testing import ScriptedModel\n"
        "bob = Agent('\\x1b[2JBob', model=ScriptedModel('Done.'))\n"
        "e = Ensemble([Task('Go', name='[red]go', agent=bob)])\n"
    )
    dalsegno("run", str(target), "--store", store)

    printed = dalsegno("drill", str(target), "--store", store).stdout

    assert "[red]go" in printed
    assert "\\x1b[2JBob" in printed
    assert "\x1b" not in printed
    assert dalsegno("drill", str(target)).returncode == 2


def test_calls_that_finished_out_of_order_are_replayed_at_once():
    """The first lookup ends last. One after the other, the two would pass the deadline."""
    clock, second_is_done = FakeClock(), asyncio.Event()

    @tool(idempotent=True)
    async def look(first: bool) -> str:
        if first:
            await second_is_done.wait()
        else:
            await asyncio.sleep(0)
            clock.advance(60)
            second_is_done.set()
        return "Seen."

    model = ScriptedModel([call("look", first=True), call("look", first=False)], "Done.")
    ensemble = Ensemble(
        [Task("Look", agent=Agent("Scout", model=model, tools=[look]))], budget=Budget(deadline=100)
    )
    with clock:
        ensemble.run()

    trials = drill(ensemble, faults=["rate_limit"]).trials

    assert [(each.name, each.number) for each in trials] == [
        ("Scout", 1),
        ("look", 1),
        ("look", 2),
        ("Scout", 2),
    ]
    assert {each.verdict for each in trials} == {"recovered"}
