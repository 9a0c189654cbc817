"""Watch how an agent's run goes: its loops, and the mistakes and failures that it has not made good."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

from dalsegno.models import Message, ToolCall
from dalsegno.recovery.progress import LoopDetector, no_progress
from dalsegno.recovery.tool_failures import UnmetCall, remedy_for_mistake, still_unmet

if TYPE_CHECKING:
    from dalsegno.workflows.external.model_step import ModelCall
    from dalsegno.workflows.external.rejections import TakenReply


class Conduct:
    """A replay takes the same steps, and so builds the same state. It lives on the run's event loop.

    Attributes:
        turns: The number of the latest reply.
        earlier_turns: How many of them came before the user last spoke.
        unclaimed: The calls of that reply for which no step has been taken.
        reply: That reply, if it was a step, until the next request is made.
    """

    def __init__(self) -> None:
        self.turns = self.earlier_turns = 0
        self.unclaimed: list[ToolCall] = []
        self.reply: TakenReply | None = None
        self._latest: ModelCall | None = None
        self._loops = LoopDetector()
        self._unmet: dict[str, UnmetCall] = {}  # by the failed step's name, or by a made-up one for a mistake
        self._failed_steps: set[str] = set()
        self._this_reply: set[str] = set()

    @property
    def latest_reply(self) -> object:
        """Tells that reply from every other, of any agent."""
        return self, self.turns

    def check_turns(self, call: ModelCall) -> None:
        if call.max_iterations and (turns := self.turns - self.earlier_turns) >= call.max_iterations:
            error = no_progress(None, turns=turns, max_iterations=call.max_iterations)
            error.task_name = error.agent_role = call.agent
            raise error

    def before_request(self, call: ModelCall) -> None:
        """Note the calls that the framework has sent back unmade. Raises if the agent is in a loop."""
        if self._latest:
            offered = {tool.name for tool in self._latest.request.tools}
            for n, each in enumerate(self.unclaimed):
                if each.name in self._latest.step_tools or each.name not in offered:
                    remedy = remedy_for_mistake("arguments" if each.name in offered else "unknown_tool")
                    self._unmet[f"{self.turns}.{n}"] = UnmetCall(each.name[:64], "", remedy, ())
        self.unclaimed, self._this_reply = [], set()
        messages = call.request.messages
        results = [*takewhile(lambda message: message.role == "tool", reversed(messages))]
        calls = messages[-len(results) - 1].tool_calls if 0 < len(results) < len(messages) else ()
        texts = {result.tool_call_id: result.text for result in results}
        self._loops.add_turn((f"{each.name} {each.arguments}", texts.get(each.id)) for each in calls)
        if problem := self._loops.problem(each.name for each in calls):
            error = no_progress(problem, turns=self.turns, max_iterations=self.turns)
            error.task_name = error.agent_role = call.agent
            raise error
        self.reply = None

    def after_reply(self, call: ModelCall, reply: Message) -> None:
        self.turns, self._latest, self.unclaimed = self.turns + 1, call, [*reply.tool_calls]

    def claim(self, call: ToolCall, *, is_step: bool = False) -> None:
        """Note that the call, whose id the framework may have changed, is being dealt with."""
        if self.reply and not is_step:
            self.reply.is_acted_on = True
        same_tool = [each for each in self.unclaimed if each.name == call.name]
        for each in [each for each in same_tool if each.id == call.id] or same_tool[:1]:
            self.unclaimed.remove(each)

    def note_failure(self, step: str, unmet: UnmetCall) -> None:
        self._unmet[step] = unmet
        self._failed_steps.add(step)
        self._this_reply.add(step)

    def note_refusal(self, unmet: UnmetCall) -> None:
        """Note a refused call that was no step, so that no failed step stands for it."""
        name = f"{self.turns}.{unmet.signature}"
        self._unmet[name] = unmet
        self._this_reply.add(name)

    def note_success(self, tool: str, signature: str) -> list[str]:
        """Return the failed steps that this success makes good."""
        before, self._unmet = self._unmet, still_unmet(self._unmet, tool, signature, self._this_reply)
        return [name for name in before if name not in self._unmet and name in self._failed_steps]

    def skipped_calls(self) -> Iterator[str]:
        """The run has ended. Describe the last reply's calls that should have been steps."""
        for call in self.unclaimed:
            if self._latest and call.name in self._latest.step_tools:
                yield f"The agent's run ended, and the model's call of {call.name!r} was not made."

    def left_undone(self) -> Iterator[str]:
        for name, call in self._unmet.items():
            if name not in self._failed_steps:
                yield f"The model's call of {call.tool!r} was not made, and no later call made that good."
