"""Drills and swaps of runs that hold files, and of chats."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from dalsegno import Agent, Chat, Ensemble, File, Task, tool, workflow
from dalsegno.testing import ScriptedModel, call, drill, swap

SCAN = File(data=b"\x89PNG\r\n\x1a\nscan", name="scan.png")
BILL = File(data=b"%PDF-1.7 bill", name="bill.pdf")


@tool(idempotent=True)
def fetch() -> File:
    return BILL


def clerk(*steps, spare_takes_files=True):
    spare = ScriptedModel(name="spare")
    spare.takes_files = spare_takes_files
    return Agent("Clerk", model=ScriptedModel(*steps), fallback_models=[spare], tools=[fetch])


def verdicts(pipeline, fault):
    return [trial.verdict for trial in drill(pipeline, faults=[fault]).trials if trial.kind == "model"]


@pytest.mark.parametrize("files", [["scan"], [BILL]], ids=["an input", "the task's own"])
@pytest.mark.parametrize(("takes_files", "verdict"), [(True, "degraded"), (False, "stops_resumably")])
def test_a_fallback_helps_only_if_it_takes_the_tasks_files(files, takes_files, verdict):
    ensemble = Ensemble([Task("Read", agent=clerk("Read.", spare_takes_files=takes_files), files=files)])
    ensemble.run({"scan": SCAN})
    assert verdicts(ensemble, "quota") == [verdict]


def test_a_tools_file_reaches_the_fake_model():
    ensemble = Ensemble([Task("Read", agent=clerk(call("fetch"), "Read.", spare_takes_files=False))])
    ensemble.run()
    assert verdicts(ensemble, "quota") == ["stops_resumably"] * 2
    assert verdicts(ensemble, "rate_limit") == ["recovered"] * 2


def test_a_long_task_keeps_its_one_file_when_it_is_shortened():
    @tool(idempotent=True)
    def page(number: int):
        return BILL if number == 2 else f"Page {number}."

    agent = clerk(*(call("page", number=n) for n in range(9)), "Read.", spare_takes_files=False)
    ensemble = Ensemble([Task("Read", agent=replace(agent, tools=[page]))])
    ensemble.run()
    assert verdicts(ensemble, "quota") == ["stops_resumably"] * 3


def test_a_run_from_before_a_task_took_files_is_drilled():
    Ensemble([Task("Read", agent=clerk("Read."))]).run()
    report = drill(Ensemble([Task("Read", agent=clerk(), files=["scan"])]), faults=["quota"])
    assert report.worst == "degraded"
    assert "without 'scan'" in report.notes[0]


def test_a_handler_with_a_file_is_drilled():
    def size(scan: File) -> File:
        return scan

    ensemble = Ensemble([Task("Measure", handler=tool(size, idempotent=True))])
    ensemble.run({"scan": SCAN})
    assert drill(ensemble).worst == "stops_resumably"


def test_a_workflows_function_gets_the_bytes_in_every_trial():
    seen, agent = [], clerk("Read.", spare_takes_files=False)

    @workflow
    async def reading(flow, scan: File) -> str:
        bill = await flow.call(fetch)
        seen.append((scan.data, bill.data))
        return await flow.ask(agent, "Read", files=[scan, bill])

    reading.run({"scan": SCAN})
    report = drill(reading, faults=["quota", "crash"])

    assert len(seen) > 4
    assert set(seen) == {(SCAN.data, BILL.data)}
    assert ({trial.verdict for trial in report.trials}, report.notes) == ({"stops_resumably"}, [])


def test_a_swapped_model_sees_the_files_of_the_task_and_of_a_fake_tool():
    model, other = ScriptedModel(call("fetch"), "Read."), File(data=b"GIF89a")
    ensemble = Ensemble([Task("Read", agent=clerk(), files=["scan"])])

    swap(ensemble, model=model, tools={"fetch": Mock(return_value=other)}).run({"scan": SCAN})

    assert [message.files for message in model.requests[-1].messages] == [(SCAN,), (), (other,)]


def test_a_chat_is_swapped_and_its_latest_turn_is_drilled():
    chat, model = Chat(clerk()), ScriptedModel("Hello.", call("fetch"), "Paid.")
    copy = swap(chat, model=model)
    copy.send("ann", "Hi", files=[SCAN])

    assert copy.send("ann", "Is it paid?").raw == "Paid."
    assert [message.text for message in model.requests[1].messages] == ["Hi", "Hello.", "Is it paid?"]
    assert chat.pipeline.tasks[0].agent.model is not model
    assert verdicts(chat, "quota") == ["degraded"] * 2
    assert "without the thread's earlier turns" in drill(chat, faults=["quota"]).notes[0]
