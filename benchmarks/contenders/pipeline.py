"""What a contender is given, and what it must do."""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchmarks import workload
from benchmarks.faults import KEY

# Each peer's opt-in recovery gets dalsegno's default allowances.
ATTEMPTS = 6
FIRST_WAIT = 0.5
TURN_LIMIT = 25


@dataclass(frozen=True)
class Setup:
    """The options of a contender's pipeline. `None` leaves a limit at the framework's default."""

    url: str
    store: Path
    key: str = KEY
    tasks: int = 1
    tool: Callable[[str, int], Awaitable[str]] = workload.read
    has_effect: bool = False
    tool_timeout: float | None = None
    max_turns: int | None = None


class Pipeline:
    """One agent with one tool, which reads a book in each task. It serves many runs at once."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def ask(self, prompt: str, book: str) -> str:
        """Do one task. `book` is unique, so it can name a thread or a session."""
        raise NotImplementedError

    async def run(self, run: str, turns: int) -> list[str]:
        """Do the tasks in order, each with the answer before it, and return the answers."""
        answers: list[str] = []
        for book in workload.books(run, self.setup.tasks):
            prompt = workload.PROMPT.format(pages=turns - 1, book=book)
            answers.append(await self.ask("\n\n".join([prompt, *answers[-1:]]), book))
        return answers

    async def resume(self, book: str) -> str:
        """Finish the one task of a run whose process died."""
        raise NotImplementedError

    def stream(self, run: str, tokens: int) -> AsyncIterator[str]:
        """Do a run of one task, and yield its answer's text as it arrives."""
        return self.ask_streaming(workload.PROMPT.format(pages=tokens, book=f"{run}.1"))

    def ask_streaming(self, prompt: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def is_right(self, answers: list[str], run: str, turns: int) -> bool:
        return answers == [
            workload.checksum(book, turns - 1) for book in workload.books(run, self.setup.tasks)
        ]

    async def run_checked(self, run: str, turns: int) -> None:
        answers = await self.run(run, turns)
        if not self.is_right(answers, run, turns):
            raise AssertionError(f"The run {run!r} gave the wrong answers: {answers}")


def given(**options: object) -> dict[str, object]:
    """Return the options that are set, so that the others keep their defaults."""
    return {name: value for name, value in options.items() if value is not None}
