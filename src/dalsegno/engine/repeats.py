"""A call that a model has made before. It gets the same side effect once in a task."""

from dataclasses import dataclass, replace
from typing import Literal

from dalsegno.engine import prompts
from dalsegno.engine.task_scope import TaskScope
from dalsegno.journal.events import CallAnswered, Verdict
from dalsegno.journal.state import Call
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool


@dataclass(frozen=True)
class Repeat:
    """A call with the tool and the arguments of `earlier`. With no `verdict`, a person decides."""

    earlier: Call
    verdict: Literal[Verdict.REUSED, Verdict.REPEATED, Verdict.DUPLICATE] | None

    def answer(self, call: Call, tool: AnyTool, signature: str) -> CallAnswered:
        """The model gets what it was told the first time, since a reviewer may have withheld the result."""
        assert self.verdict
        text = None if self.verdict is Verdict.REUSED else prompts.repeated(self.earlier.answer or "")
        return CallAnswered(
            task=call.task, call=call.id, tool=tool.name, signature=signature, verdict=self.verdict, text=text
        )


def find_repeat(scope: TaskScope, call: Call, tool: AnyTool, arguments: Arguments) -> Repeat | None:
    """A lookup may be made any number of times, except that a "revise" has its result reused."""
    state, signature = scope.state, arguments.signature(tool.name)
    if tool.allow_repeats or call.intent or call.result:
        return None
    reusable = state.reusable.get(signature)
    effect = state.effects.get(signature)
    if tool.needs_intent and state.effects:
        effect = state.effects.get(arguments.identity(tool.name), effect)
    if effect and _is_duplicate(scope, call, effect):
        return Repeat(effect, Verdict.DUPLICATE)
    if effect and effect is not state.latest_effect:  # after "lock, unlock", a second "lock" may be meant
        return Repeat(effect, None)
    if reusable:
        return Repeat(reusable, Verdict.REUSED)
    return Repeat(effect, Verdict.REPEATED) if effect else None


def _is_duplicate(scope: TaskScope, call: Call, earlier: Call) -> bool:
    """Whether the provider has sent one call twice in one reply."""
    assert call.request
    is_same_id = bool(call.request.id and earlier.request and earlier.request.id == call.request.id)
    return is_same_id and earlier in scope.state.conversations[call.conversation_id].calls


def review_of_repeat(tool: AnyTool) -> Review:
    """It takes the place of the tool's own review, and keeps that one's deadline."""
    own = tool.review if tool.review and tool.review.when != "after" else Review()
    question = f"This task has already called {tool.name} with these arguments. Call it again?"
    return replace(own, prompt=f"{own.prompt} {question}" if own.prompt else question, only_if=None)
