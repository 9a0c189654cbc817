"""A conversation with an agent."""

from __future__ import annotations

import secrets
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict, Unpack

from dalsegno.chat.history import ChatMessage, read_history
from dalsegno.chat.program import ChatProgram, NewTurn, close_turn
from dalsegno.engine.dispatcher import Listener
from dalsegno.engine.program import ResumeOptions
from dalsegno.engine.run_options import checked_labels
from dalsegno.engine.turns import TASK
from dalsegno.ensemble import Ensemble
from dalsegno.errors import RunMismatchError, RunNotFoundError, ValidationError
from dalsegno.files import File
from dalsegno.journal import threads
from dalsegno.journal.locations import Location
from dalsegno.journal.log import Journal
from dalsegno.outputs import EnsembleOutput, TaskOutput
from dalsegno.pipeline import Pipeline
from dalsegno.recovery import Recovery
from dalsegno.runs import Runs
from dalsegno.runtime.clock import Duration
from dalsegno.runtime.threads import in_thread, run_sync
from dalsegno.spec.agent import Agent
from dalsegno.spec.budget import Budget
from dalsegno.spec.context import Context
from dalsegno.spec.review import Review, Reviewer
from dalsegno.spec.task import Task
from dalsegno.streams import StreamEvent
from dalsegno.streams.live import LiveStream, read_async, read_sync
from dalsegno.validation import Validator, check_keywords

UNNAMED = "chat"


class _ReplyOptions(TypedDict, total=False):
    input_guardrails: Sequence[Callable[[Context], object]]
    output_guardrails: Sequence[Callable[[TaskOutput], object]]
    output_type: Any
    review: Review
    fallback: Callable[..., Any]
    timeout: Duration


class _MessageOptions(TypedDict, total=False):
    files: Sequence[File]
    message_id: str | None
    labels: Mapping[str, str] | None
    deps: Any


class ChatPipeline(Ensemble):
    """The ensemble of one task that runs a chat's turns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_up(ChatProgram(self.plan))

    def _way_into_workflows(self) -> str:
        return "Send the message in a function that returns the reply's raw, and give that to flow.call"


class Chat:
    """Talks with an agent in any number of threads. Each message is one run, which is called a turn.

    It takes the options of a `Pipeline`, and those of a `Task` for the reply. The budget is for one turn.

    Attributes:
        pipeline: Runs the turns. It has `rollback`, and workers and the command resume turns with it.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        name: str | None = None,
        store: Location = None,
        agents: Sequence[Agent] = (),
        recovery: Recovery | None = None,
        budget: Budget | None = None,
        reviewer: Reviewer | None = None,
        listeners: Sequence[Listener] = (),
        deps: Callable[[], Any] | None = None,
        **options: Unpack[_ReplyOptions],
    ) -> None:
        check_keywords("Chat", options, _ReplyOptions.__optional_keys__)
        self._is_named, self.name = name is not None, UNNAMED if name is None else name
        if isinstance(name, str) and ":" in name:
            raise ValidationError(f"The chat's name {name!r} has a colon. Give it one without.")
        self.pipeline: Ensemble = ChatPipeline(
            [Task("{text}", name=TASK, agent=agent, files=["files"], **options)],
            name=self.name,
            store=store,
            agents=agents,
            recovery=recovery,
            budget=budget,
            reviewer=reviewer,
            listeners=listeners,
            deps=deps,
        )
        self.pipeline.program.check_inputs({"text": "", "files": []})

    @property
    def runs(self) -> Runs:
        """The runs in this chat's store. Each turn is one."""
        return self.pipeline.runs

    def send(self, thread: str, text: str, **options: Unpack[_MessageOptions]) -> EnsembleOutput:
        """Run a turn that sees the thread's earlier messages and tool calls. The reply is the output's `raw`.

        Args:
            files: Images and PDFs that go with the text.
            message_id: If the thread has a turn with this id, that turn is resumed.
            labels, deps: As for `Pipeline.run`.

        Raises:
            RunBusyError: The thread's last turn is running, is parked or has a call to settle.
            TaskExecutionError: The turn failed for good.
        """
        return run_sync(self.asend(thread, text, **options))

    async def asend(self, thread: str, text: str, **options: Unpack[_MessageOptions]) -> EnsembleOutput:
        """The async version of `send`."""
        return await self._run(self._message(thread, text, options), None)

    def stream(
        self, thread: str, text: str, **options: Unpack[_MessageOptions]
    ) -> Generator[StreamEvent, None, None]:
        """Like `send`, but yield the turn's events, as `Pipeline.stream` does."""
        return read_sync(partial(self._run, self._message(thread, text, options)))

    def astream(
        self, thread: str, text: str, **options: Unpack[_MessageOptions]
    ) -> AsyncGenerator[StreamEvent, None]:
        """The async version of `stream`."""
        return read_async(partial(self._run, self._message(thread, text, options)))

    def resume(self, thread: str, *, deps: Any = None, retry_unknown: bool = False) -> EnsembleOutput:
        """Go on with the thread's last turn, as after a review. It also takes the `run_id` of a turn."""
        return run_sync(self.aresume(thread, deps=deps, retry_unknown=retry_unknown))

    async def aresume(self, thread: str, *, deps: Any = None, retry_unknown: bool = False) -> EnsembleOutput:
        """The async version of `resume`."""
        run_id = await in_thread(self._last_turn, thread)
        return await self.pipeline.aresume(run_id, deps=deps, retry_unknown=retry_unknown)

    def history(self, thread: str) -> list[ChatMessage]:
        """Return the user's and the assistant's message of each turn, oldest first."""
        return [*read_history(self.runs.store, self._thread_id(thread))]

    async def ahistory(self, thread: str) -> list[ChatMessage]:
        """The async version of `history`."""
        return await in_thread(self.history, thread)

    def _thread_id(self, thread: str) -> str:
        with Validator() as problems:
            problems.identifier("thread", thread)
        return f"{self.name}:{thread}"

    def _last_turn(self, thread: str) -> str:
        turns = threads.turns_of(self.runs.store, self._thread_id(thread))
        if not (turns or thread.startswith(f"{self.name}:")):
            raise RunNotFoundError(f"The chat {self.name!r} has no thread {thread!r}. Send a message first.")
        return turns[-1].run_id if turns else thread

    def _message(self, thread: str, text: str, options: _MessageOptions) -> _Message:
        check_keywords("send", options, _MessageOptions.__optional_keys__)
        thread_id, message_id = self._thread_id(thread), options.get("message_id")
        with Validator() as problems:
            files = problems.items("files", options.get("files") or ())
            for file in files:
                problems.instance("one of files", file, File, "a File, such as File(path)", optional=False)
            if not (files and isinstance(text, str)):
                problems.text("text", text)
            problems.identifier("message_id", message_id, optional=True)
            problems.identifier("the chat's name with the thread", threads.turn_id(thread_id, 10**6))
        own_labels = {"thread": thread, "message_id": message_id or secrets.token_hex(6)}
        labels = checked_labels(options.get("labels")) | own_labels
        start = NewTurn.accepted(self.pipeline.program, {"text": text, "files": files}, labels=labels)
        return _Message(thread_id, start, options.get("deps"))

    async def _run(self, message: _Message, stream: LiveStream | None) -> EnsembleOutput:
        runner = replace(await in_thread(self.pipeline.runner, message.deps), stream=stream)
        assert isinstance(runner.program, ChatProgram)
        turns = await in_thread(runner.program.turns.read, runner.store, message.thread_id)
        if turns and not self._is_named and turns[-1].role != runner.program.definition["agents"][0]["role"]:
            raise RunMismatchError(
                f"The thread {message.start.labels['thread']!r} belongs to an unnamed chat with the agent "
                f"{turns[-1].role!r}. Give each Chat its own name, or name={UNNAMED!r} to share the thread."
            )
        message_id = message.start.labels["message_id"]
        run_id = next((turn.run_id for turn in turns if turn.message_id == message_id), None)
        if run_id is None:
            if turns:
                await in_thread(runner.check)  # a message that can't be answered closes no turn
                await close_turn(await in_thread(Journal.load, runner.store, turns[-1].run_id))
            number = threads.turn_number(turns[-1].run_id) + 1 if turns else 1
            run_id = threads.turn_id(message.thread_id, number)
        return await runner.run(run_id, replace(message.start, earlier=turns), ResumeOptions())


@dataclass(frozen=True)
class _Message:
    thread_id: str
    start: NewTurn
    deps: Any


def pipeline_of(given: Pipeline | Chat) -> Pipeline:
    return given.pipeline if isinstance(given, Chat) else given
