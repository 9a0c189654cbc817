"""A model gets the same side effect once in a task."""

from dataclasses import dataclass, replace

from dalsegno.engine import prompts
from dalsegno.engine.job import Job
from dalsegno.journal.facts import CallAnswered, Verdict
from dalsegno.journal.state import Call
from dalsegno.spec.review import Review
from dalsegno.spec.tools import AnyTool


@dataclass(frozen=True)
class Repeat:
    """A call with the tool and the arguments of `earlier`, which has taken effect."""

    earlier: Call
    is_duplicate: bool  # the provider sent one call twice
    follows_another_effect: bool

    @property
    def is_for_a_person(self) -> bool:
        """After "lock, unlock", a second "lock" may be meant."""
        return self.follows_another_effect and not self.is_duplicate

    def answer(self, call: Call, tool: AnyTool, signature: str) -> CallAnswered:
        """The model gets what it was told the first time, since a reviewer may have withheld the result."""
        return CallAnswered(
            task=call.task,
            call=call.id,
            tool=tool.name,
            signature=signature,
            verdict=Verdict.DUPLICATE if self.is_duplicate else Verdict.REPEATED,
            text=prompts.repeated(self.earlier.answer or ""),
        )


def find_repeat(job: Job, call: Call, tool: AnyTool, signature: str) -> Repeat | None:
    earlier = job.state.finished.get(signature)
    if tool.allow_repeats or call.intent or call.result or not (earlier and earlier.took_effect):
        return None
    assert call.request
    is_same_reply = earlier in job.state.conversations[call.scope].calls
    is_same_id = bool(call.request.id and earlier.request and earlier.request.id == call.request.id)
    effects = (each for each in reversed(job.run.finished_calls.values()) if each.took_effect)
    latest = next(each for each in effects if each.task == job.name)
    return Repeat(earlier, is_same_reply and is_same_id, latest is not earlier)


def review_of_repeat(tool: AnyTool) -> Review:
    """It takes the place of the tool's own review, and keeps that one's deadline."""
    own = tool.review if tool.review and tool.review.when != "after" else Review()
    question = f"This task has already called {tool.name} with these arguments. Call it again?"
    return replace(own, prompt=f"{own.prompt} {question}" if own.prompt else question, only_if=None)
