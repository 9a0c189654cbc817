"""Find the earlier call that a model is repeating. A model gets the same side effect once in a task."""

from dataclasses import dataclass, replace
from typing import Literal

from dalsegno.engine import prompts
from dalsegno.engine.task_scope import TaskScope
from dalsegno.journal.events import CallAnswered, CallVerdict
from dalsegno.journal.state import Call
from dalsegno.recovery.repeats import RepeatKind, classify_repeat
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool


@dataclass(frozen=True)
class Repeat:
    """A call with the tool and the arguments of `earlier`. With no `verdict`, a person decides."""

    earlier: Call
    verdict: Literal[CallVerdict.REUSED, CallVerdict.REPEATED, CallVerdict.DUPLICATE] | None

    def answer(self, call: Call, tool: AnyTool, signature: str) -> CallAnswered:
        """The model gets what it was told the first time, since a reviewer may have withheld the result."""
        assert self.verdict
        text = None if self.verdict is CallVerdict.REUSED else prompts.repeated(self.earlier.answer)
        return CallAnswered(
            task=call.task, call=call.id, tool=tool.name, signature=signature, verdict=self.verdict, text=text
        )


def find_repeat(scope: TaskScope, call: Call, tool: AnyTool, arguments: Arguments) -> Repeat | None:
    """Return the repeat, if the call is one. A lookup is one only after a "revise", which reuses it."""
    state, signature = scope.state, arguments.signature(tool.name)
    if tool.allow_repeats or call.intent or call.result:
        return None
    reusable = state.reusable.get(signature)
    effect = state.effects.get(signature)
    if tool.needs_intent and state.effects:
        effect = state.effects.get(arguments.identity(tool.name), effect)
    if effect is None:
        return Repeat(reusable, CallVerdict.REUSED) if reusable else None
    is_latest = effect is state.latest_effect
    match classify_repeat(is_resent=_is_resent(scope, call, effect), is_latest_effect=is_latest):
        case RepeatKind.DUPLICATE:
            return Repeat(effect, CallVerdict.DUPLICATE)
        case RepeatKind.HELD:
            return Repeat(effect, None)
        case RepeatKind.REPEATED:
            return Repeat(reusable, CallVerdict.REUSED) if reusable else Repeat(effect, CallVerdict.REPEATED)


def _is_resent(scope: TaskScope, call: Call, earlier: Call) -> bool:
    """Whether the provider has sent one call twice in one reply."""
    assert call.request
    is_same_id = bool(call.request.id and earlier.request and earlier.request.id == call.request.id)
    return is_same_id and earlier in scope.state.conversations[call.conversation_id].calls


def review_of_repeat(tool: AnyTool, *, is_retry: bool = False) -> Review:
    """Build the review of a repeat. It replaces the tool's own review, and keeps its deadline."""
    own = tool.review if tool.review and tool.review.when != "after" else Review()
    question = f"This task has already called {tool.name} with these arguments. Call it again?"
    if is_retry:
        question = (
            f"Another run of an agent on the same messages has already called {tool.name} with these "
            "arguments, and one of the two did not finish. Reject this call if it is a retry of that one. "
            "Approve it if it is separate work, as for another customer."
        )
    return replace(own, prompt=f"{own.prompt} {question}" if own.prompt else question, only_if=None)
