"""Streamed runs with default settings, the real SDKs and a real socket, while 30% of requests fail."""

import asyncio
import random
import re
from collections import Counter, defaultdict

import pytest

from dalsegno import Agent, Ensemble, Failure, Task, TaskExecutionError, tool
from dalsegno.models import Reply
from dalsegno.testing import ScriptedServer, call, dropped, http, overloaded, unfinished

FORMATS = {
    "chat": lambda server: server.openai(api="chat"),
    "responses": lambda server: server.openai(api="responses"),
    "messages": lambda server: server.anthropic(),
}
TASKS = ("one", "two", "three")
WRONG_CALL = Reply("Let me guess.", (call("lookup", word="wrong"),))
FAULTS = [
    *(fault(step) for fault in (dropped, unfinished, overloaded) for step in ("It is WRONG", WRONG_CALL)),
    Failure("rate_limit", "Slow down.", retry_after=7),
    Failure("overloaded", "Busy."),
    Failure("connection_lost", ""),
    Failure("malformed_output", ""),
    http(502, "<html><title>502 Bad Gateway</title></html>", {"content-type": "text/html"}),
    "",
]


class Reader:
    """Keeps each task's text as a page would."""

    def __init__(self):
        self.kept, self.draft, self.discards = defaultdict(str), defaultdict(str), 0

    def read(self, event):
        task = event.task_name
        if event.type == "text":
            self.draft[task] += event.text
        elif event.type == "discard":
            self.discards += bool(self.draft.pop(task, ""))
        elif event.type in ("tool_finished", "task_finished"):
            self.kept[task] += self.draft.pop(task, "")


@pytest.mark.parametrize("wire", FORMATS)
@pytest.mark.parametrize("runs", [10, pytest.param(200, marks=pytest.mark.thorough)])
def test_with_30_percent_faults_99_percent_of_streamed_runs_end_right(wire, runs, clock):
    asked, faults, looked_up, readers = Counter(), [], [], []

    @tool(idempotent=True)
    def lookup(word: str) -> str:
        looked_up.append(word)
        return word.upper()

    def respond(request):
        word = re.match(r"Say (\S+)", request.messages[0].text)[1]
        asked[word] += 1
        dice = random.Random(f"{word}/{asked[word]}")
        if dice.random() < 0.3:
            faults.append(fault := dice.choice(FAULTS))
            return fault
        results = [message.text for message in request.messages if message.role == "tool"]
        return f"It is {results[-1]}." if results else Reply("Let me look. ", (call("lookup", word=word),))

    async def ending(ensemble, n):
        readers.append(reader := Reader())
        try:
            async for event in ensemble.astream({"n": n}):
                reader.read(event)
        except TaskExecutionError:
            return "error"
        answers = {task: f"It is {task.upper()}-{n}." for task in TASKS}
        is_right = (
            {each.task_name: each.raw for each in event.output.completed_outputs} == answers
            and reader.kept == {task: f"Let me look. {answer}" for task, answer in answers.items()}
            and not reader.draft
        )
        return "right" if is_right else "wrong"

    async def load(ensemble):
        return Counter(await asyncio.gather(*(ending(ensemble, n) for n in range(runs))))

    with ScriptedServer(respond=respond) as server:
        agent = Agent("Analyst", model=FORMATS[wire](server), tools=[lookup])
        endings = asyncio.run(load(Ensemble([Task(f"Say {t}-{{n}}", name=t, agent=agent) for t in TASKS])))

    discards = sum(reader.discards for reader in readers)
    print(endings, len(server.requests), "requests,", len(faults), "faults,", discards, "discards")
    assert endings["right"] >= 0.99 * runs
    assert endings["wrong"] == 0
    assert "wrong" not in looked_up
    assert server.rejections == []
    assert all(request.body["stream"] for request in server.requests)
    assert len(faults) > 0.25 * len(server.requests)
    assert discards > runs / 2
