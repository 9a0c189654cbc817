"""Exporting a run, and playing it again as a test."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.files import image
from support.pipelines import fails
from support.trip import World, trip
from typer.testing import CliRunner

from dalsegno import (
    Agent,
    AgentExecutionError,
    Chat,
    Decision,
    Ensemble,
    Failure,
    Flow,
    OutcomeUnknownError,
    Review,
    RunMismatchError,
    Runs,
    Task,
    ToolExecutionError,
    ValidationError,
    tool,
    workflow,
)
from dalsegno.cli import build_app
from dalsegno.testing import ReplayMismatchError, ScriptedModel, call, replay, server, truncated

pytestmark = pytest.mark.usefixtures("clock")

STEPS = (call("refund", amount=30), "Paid 30.", "Dear Ann, we paid 30.")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "recordings" / "run.json"


def shop(*steps, paid=None, prompt="Refund {order}.", reply="Write to Ann.", model=None, spare=(), **options):
    """With no steps and no `paid`, any call of a model or of the tool fails."""
    model, reviewer = model or ScriptedModel(*steps), options.pop("reviewer", None)

    @tool(**options)
    def refund(amount: int) -> str:
        """Pay the customer back."""
        outcome = paid.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    clerk = Agent("Clerk", tools=[refund], model=model, fallback_models=spare)
    tasks = [
        Task(prompt, name="refund", agent=clerk),
        Task(reply, name="reply", agent=Agent("Writer", model=model)),
    ]
    return Ensemble(tasks, name="shop", reviewer=reviewer)


def recorded(pipeline, file, inputs=None):
    output = pipeline.run({"order": "A-1"} if inputs is None else inputs)
    Runs().export(output.run_id, file)
    return output


def mismatch(*arguments, **options):
    with pytest.raises(ReplayMismatchError) as caught:
        replay(*arguments, **options)
    return str(caught.value)


def test_a_replay_calls_nothing_and_stores_nothing(file):
    then = recorded(shop(*STEPS, paid=["receipt 7"]), file)
    now = replay(file, shop())
    assert (now.raw, now.usage, now.degraded, now.unchecked) == (then.raw, then.usage, False, {})
    assert [(effect.arguments, effect.result) for effect in now.effects] == [({"amount": 30}, "receipt 7")]
    assert len(Runs().list()) == 1


def test_a_request_that_differs_shows_the_line(file):
    recorded(shop(*STEPS, paid=["receipt 7"]), file)
    text = mismatch(file, shop(prompt="Refund {order} at once."))
    assert "-  Refund A-1.\n+  Refund A-1 at once.\n" in text
    assert "live=['refund']" in text
    assert "+  Pay." in mismatch(file, shop(description="Pay."))


def test_a_long_line_is_cut_to_where_it_differs(file):
    recorded(shop(*STEPS, paid=["7"], prompt=f"{'word ' * 999}early{' word' * 999}"), file)
    text = mismatch(file, shop(prompt=f"{'word ' * 999}late{' word' * 999}"))
    assert ("early" in text, "late" in text, len(text) < 1000) == (True, True, True)


def test_what_the_pipeline_no_longer_does_is_a_mismatch(file):
    recorded(shop(*STEPS, paid=["receipt 7"]), file)
    shorter = Ensemble(shop().tasks[:1], name="shop")
    assert "a request to its model in task 'reply'" in mismatch(file, shorter)
    fails(RunMismatchError, replay, file, Ensemble(shop().tasks, name="other"))


def test_only_a_live_task_asks_its_model_also_in_the_sandbox(file, dalsegno_sandbox):
    recorded(shop(*STEPS, paid=["receipt 7"]), file)
    with server.ScriptedServer(call("refund", amount=30), "Done at once.") as provider:
        server._addresses.discard(provider.url.removeprefix("http://"))
        changed = shop(model=provider.openai(), prompt="Refund {order} at once.")
        output = replay(file, changed, live=[changed.tasks[0]])

    assert provider.requests[-1].body["messages"][-1]["content"] == "receipt 7"
    assert (output["refund"].raw, output.raw) == ("Done at once.", STEPS[-1])
    assert list(output.unchecked) == ["reply"]
    assert "-  Paid 30.\n+  Done at once." in output.unchecked["reply"]


def test_the_prompt_of_a_task_after_a_live_one_is_still_checked(file):
    recorded(shop(*STEPS, paid=["receipt 7"]), file)
    assert "+  Write to Bob." in mismatch(file, shop("No.", reply="Write to Bob."), live=["refund"])
    assert "Did you mean 'refund'?" in str(fails(ValidationError, replay, file, shop(), live=["refnd"]))


def test_a_live_call_that_the_recording_lacks_is_never_made(file):
    recorded(shop(*STEPS, paid=["receipt 7"]), file)
    steps, paid = (call("refund", amount=9000), lambda request: request.messages[-1].text), ["for real"]

    text = mismatch(file, shop(*steps, paid=paid), live=["refund"])
    faked = replay(
        file, shop(*steps, paid=paid), live=["refund"], tools={"refund": lambda amount: f"fake {amount}"}
    )

    assert '-    "amount": 30\n+    "amount": 9000' in text
    assert (faked["refund"].raw, paid) == ("fake 9000", ["for real"])


def test_failures_play_again(file):
    steps = (Failure("rate_limit", "Slow down.", retry_after=20), STEPS[0], truncated("Paid"), *STEPS[1:])
    paid = [Failure("overloaded", "Busy."), "receipt 7"]
    model = ScriptedModel(*steps)
    then = recorded(shop(model=model, spare=[model], paid=paid), file)
    now = replay(file, shop(spare=[ScriptedModel()]))
    assert [failure.kind for failure in now.failures] == ["rate_limit", "overloaded", "truncated"]
    assert (now.degraded, now["refund"].recovery_path) == (True, then["refund"].recovery_path)


def test_a_failed_run_fails_again_and_a_resumed_one_plays_in_one_go(file):
    pipeline = shop(STEPS[0], Failure("quota", "Spent."), *STEPS[1:], paid=[TimeoutError()])
    fails(OutcomeUnknownError, pipeline.run, {"order": "A-1"}, run_id="r")
    Runs().export("r", file)
    fails(OutcomeUnknownError, replay, file, shop())

    Runs().settle("r", done=True)
    fails(AgentExecutionError, pipeline.resume, "r")
    Runs().export("r", file)
    assert fails(AgentExecutionError, replay, file, shop()).failure.kind == "quota"

    pipeline.resume("r")
    Runs().export("r", file)
    assert replay(file, shop()).raw == STEPS[-1]


def test_reviews_get_their_recorded_decisions(file):
    decisions = iter([Decision.revise("Less."), Decision.edit('{"amount": 5}')])
    steps = (call("refund", amount=90), *STEPS)
    recorded(shop(*steps, paid=["receipt 7"], review=Review(), reviewer=lambda _: next(decisions)), file)
    assert [each.arguments for each in replay(file, shop(review=Review())).effects] == [{"amount": 5}]

    recorded(shop(*STEPS, review=Review()), file)
    assert [each.tool_name for each in replay(file, shop(review=Review())).pending_reviews] == ["refund"]
    recorded(shop(*STEPS, paid=["receipt 7"]), file)
    assert "a review that the recording lacks" in mismatch(file, shop(review=Review()))


def test_secrets_are_redacted_and_make_no_difference(file, monkeypatch):
    secrets = ["plum-Orchard-42", "sk-Zq81hTb6Lw03mXc9Rv72", "fig-Harbour-77"]
    monkeypatch.setenv("BANK_TOKEN", secrets[2])
    steps = (call("refund", amount=30), f"Paid, with {secrets[0]}.", "Done.")
    prompt = "Refund {order} with {password}, and %s."
    inputs = {"order": "A-1", "password": secrets[0]}
    recorded(shop(*steps, paid=[f"Your key is {secrets[1]}"], prompt=prompt % secrets[2]), file, inputs)
    monkeypatch.delenv("BANK_TOKEN")

    assert [each for each in secrets if each in file.read_text()] == []
    assert replay(file, shop(prompt=prompt % "dummy")).raw == "Done."
    assert "+  Refund" in mismatch(file, shop(prompt=prompt % "dummy and more"))


class Card(BaseModel):
    number: str


def test_what_a_guardrail_blocked_is_left_out_and_blocked_again(file):
    def guarded(*steps, **options):
        guardrail = [lambda output: "It has a card number." if "4111" in output.raw else None]
        agent = Agent("Clerk", model=ScriptedModel(*steps))
        return Ensemble([Task("Say", agent=agent, output_type=Card, output_guardrails=guardrail, **options)])

    recorded(guarded('{"number": "4111 1111"}', '{"number": "hidden"}'), file)
    output = replay(file, guarded())
    assert "4111 1111" not in file.read_text()
    assert (output.parsed, [each.kind for each in output.failures]) == (
        Card(number="hidden"),
        ["content_filter"],
    )

    with pytest.raises(Exception, match="input guardrail"):
        guarded(input_guardrails=[lambda _: "No."]).run(run_id="r")
    assert "would reveal it" in str(fails(ValidationError, Runs().export, "r", file))


def test_a_chats_turn_has_its_earlier_turns_and_their_files(file):
    @tool(idempotent=True)
    def look() -> str:
        return "Fine."

    def desk(model):
        return Chat(Agent("Clerk", model=model, tools=[look]), name="desk")

    chat, live = desk(ScriptedModel(call("look"), "A scan.", "Blue.")), ScriptedModel("Red.")
    chat.send("t", "What is it?", files=[image("scan")])
    Runs().export(chat.send("t", "Which colour?", files=[image("photo")]).run_id, file)

    assert replay(file, desk(ScriptedModel())).raw == "Blue."
    assert replay(file, desk(live), live=["reply"]).raw == "Red."
    messages = live.requests[0].messages
    assert [each.text for each in messages] == ["What is it?", "", "Fine.", "A scan.", "Which colour?"]
    assert messages[2].tool_call_id == messages[1].tool_calls[0].id
    assert [f.data for each in messages for f in each.files] == [image("scan").data, image("photo").data]


def office(sent, *steps, greeting="Hello"):
    child = shop(*steps, paid=["receipt 7"] if sent is not None else None)

    @tool
    async def send(text: str) -> int:
        if text == "bad":
            raise Failure("bad_request", "No.")
        sent.append(text)
        return len(text)

    @tool(idempotent=True)
    async def slow() -> None:
        await asyncio.sleep(60)

    @workflow(reviewer=lambda _: Decision.edit("Edited."))
    async def errands(flow: Flow, order: str) -> list:
        letter = (await flow.run(child, {"order": order})).raw
        with pytest.raises(ToolExecutionError):
            await send("bad")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow(), 0.2)
        lengths = await asyncio.gather(send(f"{greeting}! {letter}"), send("copy"))
        return [*lengths, await flow.review("Fine?", "Draft."), str(flow.now())]

    return errands


def test_a_workflow_and_its_child(file):
    then = recorded(office([], *STEPS), file)
    assert replay(file, office(None)).parsed == then.parsed
    assert '+    "text": "Hi! Dear Ann' in mismatch(file, office(None, greeting="Hi"))

    live = replay(file, office(None, "Dear Ann, all is well."), live=["shop/reply"])
    assert (live.parsed, list(live.unchecked)) == (then.parsed, ["send#2"])


def test_a_run_that_the_first_release_stored(file, tmp_path):
    stored = shutil.copy(Path(__file__).parents[1] / "durability/fixtures/format-1/sqlite.db", tmp_path)
    world = World(tmp_path)
    Runs(stored).export("completed", file)
    assert replay(file, trip(world, ":memory:")).raw == Runs(stored).get("completed").raw
    assert world.calls == []


def test_the_command_writes_the_same_bytes_and_replaces_only_a_recording(file, tmp_path):
    run_id = recorded(shop(*STEPS, paid=["receipt 7"]), file).run_id
    first, source = file.read_bytes(), tmp_path / "pipeline.py"
    source.write_text("pass")

    codes = [
        CliRunner().invoke(build_app("export"), ["export", run_id[:6], str(to)]).exit_code
        for to in (file, source)
    ]

    assert (codes, file.read_bytes(), source.read_text()) == ([0, 2], first, "pass")
    assert first.count(b"Pay the customer back.") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "is not a recording"),
        (lambda text: text.replace('recording": 1', 'recording": 2'), "Upgrade dalsegno"),
        (lambda text: text.replace("task_finished", "task_polished"), "Upgrade dalsegno"),
        (lambda text: text.replace('"role": "user",', ""), "damaged. It lacks 'role'"),
        (lambda text: text.replace('"model": "scripted"', '"model": 4'), "damaged at event 3"),
        (lambda text: json.dumps(json.loads(text) | {"events": []}), "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(file, change, message):
    recorded(shop(*STEPS, paid=["receipt 7"]), file)
    file.write_text(change(file.read_text()))
    assert message in str(fails(ValidationError, replay, file, shop()))


def test_a_replay_that_outlasts_a_poll_of_its_journal_logs_no_error(file, monkeypatch, caplog):
    async def slow_guardrail(output):
        await asyncio.sleep(0.05)

    def pipeline():
        agent = Agent("Writer", model=ScriptedModel("Hello."))
        return Ensemble([Task("Greet.", name="greet", agent=agent, output_guardrails=[slow_guardrail])])

    Runs().export(pipeline().run().run_id, file)
    monkeypatch.setattr("dalsegno.journal.polling.POLL_INTERVAL", 0.001)
    assert replay(file, pipeline(), live=["greet"]).raw == "Hello."
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []
