"""Reviews, and the decisions with which a person answers them."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, Self

from dalsegno.journal.events import OnTimeout
from dalsegno.outputs import Action, ReviewRequest
from dalsegno.runtime.clock import Duration
from dalsegno.validation import Validator


@dataclass(frozen=True)
class Review:
    """Asks a person before or after a task or a tool.

    Attributes:
        prompt: The question. It may name inputs and the call's arguments, as in "Refund {amount}?".
        when: By default "after" an agent's task, and "before" a handler or a tool.
        only_if: Sees the request, and says whether to ask. If it raises, the person is asked.
        timeout: Wall-clock time, which runs also while no process does.
        on_timeout: End the run as `TIMEOUT` ("exit") or as an error ("fail"), or, after a task,
            "continue" with the run marked as needing review.
        on_reject: After a rejected task, the tasks that depend on it "stop", or "continue" and are told why.
    """

    prompt: str | None = None
    _: KW_ONLY
    when: Literal["before", "after"] | None = None
    only_if: Callable[[ReviewRequest], object] | None = None
    timeout: Duration | None = None
    on_timeout: OnTimeout = "exit"
    on_reject: Literal["stop", "continue"] = "stop"

    def __post_init__(self) -> None:
        with Validator("Review") as problems:
            problems.text("prompt", self.prompt, optional=True)
            problems.expect(self.when in ("before", "after", None), "when", self.when, '"before" or "after"')
            problems.function("only_if", self.only_if, optional=True)
            problems.duration("timeout", self.timeout, optional=True)
            known = self.on_timeout in ("exit", "fail", "continue")
            problems.expect(known, "on_timeout", self.on_timeout, '"exit", "fail" or "continue"')
            known = self.on_reject in ("stop", "continue")
            problems.expect(known, "on_reject", self.on_reject, '"stop" or "continue"')


@dataclass(frozen=True)
class Decision:
    """A person's answer to one `ReviewRequest`. A reviewer function may name the person in `by`."""

    action: Action
    text: str = ""
    by: str | None = None

    def __post_init__(self) -> None:
        with Validator("Decision") as problems:
            problems.instance("action", self.action, Action, optional=False)
            if self.action in (Action.EDIT, Action.REVISE):
                problems.text(f"the text to {self.action} with", self.text)
            problems.instance("text", self.text, str, "text", optional=False)
            problems.text("by", self.by, optional=True)

    @classmethod
    def approve(cls) -> Self:
        """Accept the output, or allow the call, as it is."""
        return cls(Action.APPROVE)

    @classmethod
    def edit(cls, text: str) -> Self:
        """Go on with this output, these arguments (a JSON object) or this answer to `ask_human`."""
        return cls(Action.EDIT, text)

    @classmethod
    def revise(cls, feedback: str) -> Self:
        """Have the agent try again."""
        return cls(Action.REVISE, feedback)

    @classmethod
    def reject(cls, reason: str = "") -> Self:
        """Decline the task, which stops those that depend on it, or the call, whose model is told why."""
        return cls(Action.REJECT, reason)

    @classmethod
    def stop(cls) -> Self:
        """End the run as `USER_EXIT_EARLY`."""
        return cls(Action.STOP)


Reviewer = Callable[[ReviewRequest], Decision | Awaitable[Decision | None] | None]
