"""Tell when a model has stopped making progress. The agent loop and the LangChain middleware share this."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from dalsegno.errors import MaxIterationsExceededError, ToolExecutionError
from dalsegno.failures import Failure, Kind

_WARN_AFTER, _GIVE_UP_AFTER = 3, 5  # turns with the same calls and the same results


class LoopDetector:
    """Counts the turns in a row that made the same calls and got the same results, in any order."""

    def __init__(self) -> None:
        self._latest: Counter[Hashable] = Counter()
        self._repeats = 0

    def add_turn(self, exchanges: Iterable[tuple[str | None, str | None]]) -> None:
        """Take each call's `Arguments.loop_key` and its result. An invalid call has no key."""
        turn: Counter[Hashable] = Counter(exchanges)
        self._repeats = self._repeats + 1 if turn and turn == self._latest else 1
        self._latest = turn

    @property
    def should_warn(self) -> bool:
        return self._repeats == _WARN_AFTER

    def problem(self, tool_names: Iterable[str]) -> str | None:
        """Describe the loop, once it has lasted long enough to stop the agent."""
        if self._repeats < _GIVE_UP_AFTER:
            return None
        names = ", ".join(dict.fromkeys(tool_names))
        return f"the agent is in a loop: it called {names} the same way {self._repeats} times"


class MistakeStreaks:
    """Counts, for each kind of mistake, the turns in a row that had one."""

    def __init__(self, corrections: int) -> None:
        self._corrections = corrections
        self._streaks: Counter[str] = Counter()

    def add_turn(self, kinds: Iterable[str]) -> str | None:
        """Take the kinds of a turn's mistakes, and return the first that has used up its corrections."""
        self._streaks = Counter({kind: self._streaks[kind] + 1 for kind in kinds})
        return next((kind for kind, streak in self._streaks.items() if streak > self._corrections), None)

    def reset(self) -> None:
        self._streaks.clear()


def no_progress(problem: str | None, *, turns: int, max_iterations: int) -> MaxIterationsExceededError:
    """Build the error for a loop or, with no `problem`, for an agent that has used its turns."""
    said = problem or f"the agent used its {turns} turns without giving an acceptable answer"
    error = MaxIterationsExceededError(said, max_iterations=max_iterations, actual_iterations=turns)
    if problem:  # more turns would not help
        error.advice = "Sharpen the task or its tools, or use a stronger model"
    return error


def too_many_mistakes(name: str, arguments: Mapping[str, Any] | str, told: str) -> ToolExecutionError:
    """Build the error for an invalid call that has used up its corrections."""
    name = name[:64]  # the model may have made it up
    return ToolExecutionError(
        Failure(Kind.MALFORMED_OUTPUT, told, source=name),
        f"the model kept making invalid calls. The last, of {name!r}, was told: {told}",
        "Describe the tools more clearly, or use a stronger model",
        tool_name=name,
        tool_input=arguments,
    )
