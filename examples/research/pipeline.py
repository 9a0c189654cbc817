"""Research a topic and publish one report: a planner, parallel researchers, a critic loop and a review.

    dalsegno run examples/research/pipeline.py -i topic=tides --run-id tides   # parks: exit 5
    dalsegno review tides --approve
    dalsegno resume examples/research/pipeline.py tides
    dalsegno show tides

Kill it wherever you like. A resume asks no finished question again, and the report is published once.
The press is a stand-in that keeps its articles in a file. With MODEL unset, so is the model.
blocking.py is the same workflow as a plain `def`.
"""

import asyncio
import json
import os
from pathlib import Path

from pydantic import BaseModel, Field

from dalsegno import Agent, Budget, Context, Done, Flow, NotDone, tool, workflow
from dalsegno.testing import ScriptedModel

ROUNDS = 3


class Plan(BaseModel):
    questions: list[str] = Field(min_length=3, max_length=12)


class Verdict(BaseModel):
    ok: bool
    advice: str = ""


class Press:
    """Lives in `deps`. Like many services, it records a reference and does not reject a second use."""

    def __init__(self) -> None:
        self.archive = Path(os.environ.get("PRESS_ARCHIVE", ".dalsegno/articles.jsonl"))

    def print(self, text: str, reference: str) -> str:
        self.archive.parent.mkdir(exist_ok=True)
        with self.archive.open("a", encoding="utf-8") as file:
            print(json.dumps({"reference": reference, "text": text}), file=file)
        return self.find(reference)

    def find(self, reference: str) -> str:
        lines = self.archive.read_text(encoding="utf-8").splitlines() if self.archive.exists() else []
        numbers = (n for n, line in enumerate(lines, 1) if json.loads(line)["reference"] == reference)
        return next((f"article {number}" for number in numbers), "")


def find_article(text: str, ctx: Context) -> Done | NotDone:
    article = ctx.deps.find(ctx.idempotency_key)
    return Done(article) if article else NotDone()


@tool(verify=find_article, verify_after=0)  # this archive shows an article at once
def publish(text: str, ctx: Context) -> str:
    return ctx.deps.print(text, ctx.idempotency_key)


def stand_in(request):
    """Does what a model would. Its first draft has no title, which the critic then asks for."""
    role, prompt = request.system.splitlines()[0], request.messages[0].text
    first, _, rest = prompt.partition("\n")
    if "Planner" in role:
        topic = first.rpartition(": ")[2]
        return json.dumps({"questions": [f"{word} {topic}?" for word in ("What are", "Why", "Who needs")]})
    if "Researcher" in role:
        return f"A note on this: {first}"
    if "Critic" in role:
        return json.dumps({"ok": True} if rest.startswith("# ") else {"ok": False, "advice": "Add a title."})
    return f"# Report\n{rest}" if "Add a title." in first else rest


model = os.environ.get("MODEL") or ScriptedModel(respond=stand_in, name="stand-in")
planner = Agent("Planner", goal="Ask a few short questions", model=model)
researcher = Agent("Researcher", goal="Answer in one sentence", model=model)
writer = Agent("Writer", goal="Write one short paragraph", model=model)
critic = Agent("Critic", goal="Accept a clear report, or give one piece of advice", model=model)


@workflow(deps=Press, budget=Budget(max_model_calls=60))
async def research(flow: Flow, topic: str) -> str:
    plan = await flow.ask(planner, f"Split this topic into questions: {topic}", output_type=Plan)
    notes = await asyncio.gather(*(flow.ask(researcher, question) for question in plan.questions))
    advice = ""
    for _ in range(ROUNDS):
        draft = await flow.ask(writer, "\n".join([f"Write a report from these notes. {advice}", *notes]))
        verdict = await flow.ask(critic, f"Is this report clear?\n{draft}", output_type=Verdict)
        if verdict.ok:
            break
        advice = verdict.advice
    text = await flow.review(f"Publish this report on {topic}?", draft)
    return await flow.call(publish, text)
