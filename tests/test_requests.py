"""`Runs.requests` is what the models were sent."""

import asyncio
import json
import random
import shutil
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.external_agent import run_agent
from support.files import PNG
from support.pipelines import agent, solo
from support.sizes import thorough

from dalsegno import Agent, Chat, Ensemble, Failure, File, Runs, Task, TaskExecutionError, tool, workflow
from dalsegno.errors import RunMismatchError
from dalsegno.models import Finish, Reply, Request
from dalsegno.testing import ScriptedModel, call

SEEDS = [*range(6), *map(thorough, range(6, 60))]
PICTURE = File(data=PNG, name="scan.png")
INPUTS = {"topic": "tides {of} é", "scan": PICTURE}


class Verdict(BaseModel):
    text: str


@tool(idempotent=True)
def look(size: int, unit: str = "line") -> str:
    """Look something up."""
    if size < 0:
        raise ValueError("No such size.")
    return "ab" * size


@tool(idempotent=True)
def photo() -> File:
    """Take a photo."""
    return PICTURE


def polite(output):
    return "It is rude." if "rude" in output.raw else None


class World:
    """Makes random pipelines, whose models do at random all that a model may."""

    def __init__(self, seed):
        self.random, self.sent = random.Random(seed), []

    def model(self, name):
        def respond(request):
            self.sent.append((name, request))
            return self.reply(request)

        return ScriptedModel(respond=respond, name=name)

    def reply(self, request):
        pick, offered = self.random.choice, [each.name for each in request.tools]
        if sum(len(message.text) for message in request.messages) > 2000:
            return Failure("context_overflow", "Too long.")
        calls = [call("look", size=pick([-1, 3, 300, 2000])), call("photo"), call("nothing")]
        calls += [call(name, task=f"Find {self.random.random()}") for name in offered if "aide" in name] * 5
        answer = json.dumps({"text": f"fine {self.random.random()}" * pick([1, 30])})
        faults = [Failure("overloaded", "Busy."), Failure("bad_request", "No."), "rude", "", "Not JSON"]
        faults += [
            Reply("Cut", finish=Finish.MALFORMED),
            "<tool_call>{}</tool_call>",
            Reply(answer, provider_data={"thought": 1}),
        ]
        return pick([answer, pick(faults), pick(faults), *[pick(calls) if offered else answer] * 2])

    def agent(self, role, depth=0):
        pick = self.random.choice
        return Agent(
            role,
            goal=pick([None, "Study {topic}", "Read {scan}"]) if role != "Host" else "Chat",
            background=pick([None, "Terse.", "Wordy."]),
            model=self.model(f"{role}-main"),
            fallback_models=[self.model(f"{role}-spare")] * pick([0, 1, 1]),
            tools=pick([[], [look, photo], [photo, look], [look, photo]]),
            delegates=[self.agent(f"{role} aide", depth + 1)] if depth < 2 and pick([0, 1]) else [],
            settings=pick([{}, {"temperature": 0.5}, {"seed": 1, "extra_headers": {"x-key": "hush"}}]),
        )

    def options(self):
        pick = self.random.choice
        return {
            "output_type": pick([None, Verdict]),
            "output_guardrails": pick([[], [polite]]),
            "expected_output": pick([None, "A line"]),
            "optional": pick([False, True, True]),
        }

    def ensemble(self):
        prompts = ["Do {topic}", "See {scan}", "Go on"]
        tasks = [
            Task(self.random.choice(prompts), name=name, agent=self.agent(name.title()), **self.options())
            for name in ("one", "two", "three")
        ]
        return Ensemble(tasks, name="team")

    def workflow(self):
        child, clerk, options = self.ensemble(), self.agent("Clerk"), self.options()

        @workflow(name="flow")
        async def main(flow, topic: str, scan: File):
            asked = [flow.ask(clerk, f"Step {n} {{topic}}", files=[scan][:n], **options) for n in range(2)]
            await asyncio.gather(*asked, return_exceptions=True)
            await flow.run(child, {"topic": "a child's", "scan": scan})
            for n in range(3):  # these are not optional, so many runs stop here and are resumed
                await flow.ask(clerk, f"Close {n}")

        return main


def comparable(request):
    values = {field.name: getattr(request, field.name) for field in fields(Request)}
    settings = {name: value for name, value in request.settings.items() if name != "extra_headers"}
    return repr(Request(**values | {"settings": settings}))


def assert_rebuilt(world, *run_ids):
    rebuilt = [each for run_id in run_ids for each in Runs().requests(run_id)]
    assert sorted((each.model, comparable(each)) for each in rebuilt) == sorted(
        (name, comparable(request)) for name, request in world.sent
    )
    assert rebuilt
    assert not any(each.unknown or "extra_headers" in each.settings for each in rebuilt)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["ensemble", "workflow"])
def test_requests_are_those_that_were_sent_also_after_the_code_has_changed(clock, seed, kind):
    world = World(seed)
    with suppress(TaskExecutionError):
        getattr(world, kind)().run(INPUTS, run_id="r")
    for _ in range(2):
        options = {"on_change": world.random.choice(["keep", "redo"])} if kind == "ensemble" else {}
        with suppress(TaskExecutionError, RunMismatchError):
            getattr(world, kind)().resume("r", **options)
    assert_rebuilt(world, "r")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_chats_requests_have_the_earlier_turns_as_they_were_then(clock, seed):
    world = World(seed)
    host = replace(world.agent("Host", depth=2), tools=[look, photo])
    chat = Chat(host, name="c")
    for n in range(8):
        with suppress(TaskExecutionError):
            chat.send("t", f"Message {n} " * 30, files=[PICTURE][: n == 2])
        if n == 4:
            chat.pipeline.rollback("c:t:4")
    assert_rebuilt(world, *(f"c:t:{n}" for n in range(1, 9)))
    Runs().delete("c:t:1")
    assert "deleted" in Runs().requests("c:t:2")[0].unknown[0]


def test_a_request_says_whose_it_was_and_which_attempt(clock):
    aide = agent(Failure("overloaded", "Busy."), "Found.", role="Aide")
    lead = agent(call("delegate_to_aide", task="Find it"), "Done.", delegates=[aide])
    solo(lead).run(run_id="r")
    found = [(r.task, r.delegate, r.attempt, r.failure and r.failure.kind) for r in Runs().requests("r")]
    assert found == [
        ("work", None, 1, None),
        ("work", "delegate_to_aide", 1, "overloaded"),
        ("work", "delegate_to_aide", 2, None),
        ("work", None, 1, None),
    ]


def stored(run_id):
    return json.dumps([event.data for event in Runs().events(run_id)])


def test_an_agent_is_stored_once_however_often_it_is_asked(clock):
    clerk = Agent(
        "Clerk", background="Born in Leeds.", tools=[look], model=ScriptedModel(respond=lambda _: "Hi")
    )

    @workflow
    async def many(flow):
        await asyncio.gather(*(flow.ask(clerk, f"Greet {n}") for n in range(20)))

    many.run(run_id="flow")
    solo(clerk).run(run_id="list")
    for run_id in "flow", "list":
        assert stored(run_id).count("Born in Leeds.") == stored(run_id).count("Look something up.") == 1


def test_another_frameworks_requests_store_only_what_is_new(clock):
    def fetch(page):
        return {"text": f"page {page} " + "long " * 100}

    def play(turns):
        model = ScriptedModel(*(call("fetch", page=n) for n in range(turns)), "Done.")

        @workflow
        async def outer(flow):
            return await run_agent(
                model, fetch, prompt="Read every page of the harbour's long tide tables, please."
            )

        outer.run(run_id=f"r{turns}")
        return model.requests

    def texts(requests):
        return [[replace(m, provider_data=None) for m in r.messages] for r in requests]

    sent, _ = play(20), play(40)
    assert texts(Runs().requests("r20")) == texts(sent)
    assert stored("r20").count("page 3 long") == stored("r20").count("tide tables") == 1
    assert len(stored("r40")) < 2.05 * len(stored("r20"))


def test_a_run_of_the_first_release_says_what_is_unknown(tmp_path):
    store = shutil.copy(Path(__file__).parent / "durability/fixtures/format-1/sqlite.db", tmp_path)
    runs = Runs(store)
    found = [request for run in runs.list() for request in runs.requests(run.run_id)]
    assert found
    for request in found:
        assert request.messages[0].text
        assert (request.system, request.tools) == ("", ())
        assert {"the system prompt", "the tools", "the settings"} <= set(request.unknown)
