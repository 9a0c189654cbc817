"""Follow a loop that the user has written around a model's client.

Such a loop calls its `@tool`s itself, and those calls are steps already. Nothing says which requests and
steps belong together, so that is read from what each request answers, and from the branch that it comes from.
"""

from __future__ import annotations

import asyncio
import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from dalsegno.errors import TaskExecutionError, ToolExecutionError, ValidationError
from dalsegno.failures.json_text import json_in
from dalsegno.models import Message, ToolCall
from dalsegno.runtime.records import with_fields
from dalsegno.spec.canonical import canonical
from dalsegno.spec.data import digest
from dalsegno.spec.interception import watchers
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.workflows.branches import Branch, running_branch
from dalsegno.workflows.external.host import Host
from dalsegno.workflows.external.model_step import ModelCall
from dalsegno.workflows.external.rejections import failed_to_parse
from dalsegno.workflows.external.session import Session
from dalsegno.workflows.external.tool_step import RequestedStepRun
from dalsegno.workflows.steps import StepRequest

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun


def begin_turn(host: Host, call: ModelCall, tools: Mapping[str, AnyTool], previous_id: str = "") -> Turn:
    """Find the loop that a request belongs to.

    Args:
        tools: The `@tool`s whose calls are to be steps, by name.
        previous_id: The id of the reply that the request follows, if the provider keeps the history.
    """
    loops = host.shared((OwnLoops, host.inside), partial(OwnLoops, host))
    (host.inside or host.function.entry).own_loops = loops
    return loops.begin(call, tools, previous_id)


class Turn:
    """One request and its reply.

    Attributes:
        step: Gives the reply. Pass that to `receive`, in the branch that asked.
        pending: The reply's calls of `tools` for which no step has been taken.
        failed: Those whose step has failed. The loop may try them again.
    """

    def __init__(
        self, loops: OwnLoops, session: Session, call: ModelCall, tools: Mapping[str, AnyTool]
    ) -> None:
        self.session, self.tools, self.step = session, tools, session.ask(call)
        self.offered = call.request.tools
        self.opening = hash((call.request.system, call.request.messages[:1]))
        self.branch, self.moment = session.host.branch, 0
        self.calls: tuple[ToolCall, ...] = ()
        self.marks: frozenset[object] = frozenset()
        self.pending: list[ToolCall] = []
        self.failed: list[ToolCall] = []
        self._loops = loops
        session.note_driven()

    def receive(self, reply: Message, reply_id: str) -> None:
        if reply.tool_calls:
            self.calls, self.moment = reply.tool_calls, self.branch.branches.tick()
            self.marks = _marks(self.calls)
            self.pending = [call for call in self.calls if call.name in self.tools]
            self._loops.add(self, reply_id)

    def hand_over(self) -> None:
        """The loop has the whole reply. One that has no calls is its end."""
        if not self.calls:
            self.session.note_end()

    def withdraw(self) -> None:
        """The loop will not get the reply after all."""
        self.pending = []
        self.session.note_undone("The loop has read the text of a reply that then failed.")

    def stream_began(self, step: Future[None] | asyncio.Task[None]) -> None:
        """The loop may read text that is not yet checked or recorded, until `step` has ended."""
        ended = Future[BaseException | None]()
        step.add_done_callback(lambda _: ended.set_result(None if step.cancelled() else step.exception()))
        self.moment, self._loops.open_streams[self] = self.branch.branches.tick(), ended

    def stream_ended(self) -> bool:
        """The loop is about to learn how the step has ended. Return whether that is news."""
        return self._loops.open_streams.pop(self, None) is not None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The branch is waiting for the step, which another task is taking for it."""
        is_own = not self.session.host.inside and running_branch() is self.branch
        self.branch.waits += is_own
        try:
            yield
        finally:
            self.branch.waits -= is_own

    def is_seen_by(self, branch: Branch) -> bool:
        return branch.has_seen(self.branch, self.moment)

    def is_mistake(self, call: ToolCall) -> bool:
        try:
            self.tools[call.name].signature.bind(call.arguments)
        except SchemaError:
            return True
        return False


class OwnLoops:
    """The loops of one function or step. A replay makes the same requests, and so builds the same state."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._by_mark: defaultdict[object, list[Turn]] = defaultdict(list)
        self._unanswered: dict[Turn, None] = {}
        self._unrecorded: dict[str, None] = {}
        self._mistakes: dict[Turn, str] = {}
        self._sessions: list[Session] = []
        self.branches: set[Branch] = set()  # those that have taken a step
        self.open_streams: dict[Turn, Future[BaseException | None]] = {}
        if not host.inside:  # where a tool's calls are plain calls, none is missed as a step
            host.report_undone(self._left_undone)
            host.function.rejected_replies.append(self._failed_on)
            watchers.add(self)

    def add(self, turn: Turn, reply_id: str) -> None:
        self._unanswered[turn] = None
        for mark in {reply_id, *turn.marks}:
            self._by_mark[mark].append(turn)

    def _failed_on(self, error: BaseException) -> Iterator[str]:
        """Yield the steps of the replies that the function could not read, and has not acted on."""
        run = self._host.function.replay.run
        misled = {turn.session for turn in self._unanswered if self._has_bad_call(turn, error)}
        for session in self._sessions:
            if reply := session.conduct.reply:
                is_bad = session in misled or failed_to_parse(error, reply.message(run).text)
                if (
                    is_bad
                    and reply.may_be_asked_again(run)
                    and not reply.has_effect_after(run, others=self.branches)
                ):
                    yield reply.step

    def _has_bad_call(self, turn: Turn, error: BaseException) -> bool:
        """Whether the error is what a loop gets from one of the reply's calls, which is invalid."""
        offered = {tool.name for tool in turn.offered}
        has_plain_call = any(call.name in offered and call.name not in turn.tools for call in turn.calls)
        if isinstance(error, TaskExecutionError) or (has_plain_call and len(turn.calls) > 1):
            return False  # a plain call is no step, so nothing shows whether it was made
        if isinstance(error, ValidationError):
            return turn in self._mistakes
        if any(
            call.name not in offered or json_in(call.arguments.strip() or "{}") is None for call in turn.calls
        ):
            return True
        is_misread = isinstance(error, KeyError | TypeError) and any(map(turn.is_mistake, turn.pending))
        return is_misread or any(failed_to_parse(error, call.arguments) for call in turn.calls)

    def begin(self, call: ModelCall, tools: Mapping[str, AnyTool], previous_id: str) -> Turn:
        messages = call.request.messages
        last = next((n for n in reversed(range(len(messages))) if messages[n].role == "assistant"), -1)
        earlier = self._answered(call, messages[last].tool_calls if last >= 0 else (), previous_id)
        if earlier is None:
            self._sessions.append(session := Session(self._host))
            return Turn(self, session, call, tools)
        self._close(earlier)
        if any(message.role == "user" for message in messages[last + 1 :]):
            earlier.session.forget_effects()
        if last < 0:  # the provider has the calls that it answers
            asked = Message("assistant", "", earlier.calls)
            call = replace(call, request=replace(call.request, messages=(asked, *messages)))
        return Turn(self, earlier.session, call, tools)

    def _answered(self, call: ModelCall, calls: tuple[ToolCall, ...], previous_id: str) -> Turn | None:
        """Find the reply whose calls a request answers. Servers reuse ids, so an id alone does not tell."""
        marks = _marks(calls)
        branch = self._host.branch
        opening = hash((call.request.system, call.request.messages[:1]))

        def likeness(turn: Turn) -> tuple[object, ...]:
            return len(marks & turn.marks), turn.opening == opening, turn in self._unanswered, turn.moment

        found = {turn for mark in marks or {previous_id} - {""} for turn in self._by_mark.get(mark, ())}
        return max((turn for turn in found if turn.is_seen_by(branch)), key=likeness, default=None)

    def _close(self, turn: Turn) -> None:
        """The loop has answered the calls. The session's conduct notes those that were mistakes."""
        self._unanswered.pop(turn, None)
        self._mistakes.pop(turn, None)
        for call in turn.pending:
            if not turn.is_mistake(call):
                turn.session.conduct.claim(call)
                if turn.tools[call.name].has_effect:
                    self._unrecorded[call.name] = None
        turn.pending, turn.failed = [], []

    def _left_undone(self) -> Iterator[str]:
        for name in self._unrecorded:
            yield (
                f"The loop answered the model's call of {name!r} and took no step for it, so the call was "
                "either not made or not recorded. Call the @tool itself, from the workflow's own code."
            )
        for name in self._mistakes.values():
            yield f"The model's call of {name!r} was not made, and no later call made that good."

    def _requests_for(self, name: str, branch: Branch | None) -> Iterator[tuple[Turn, ToolCall]]:
        for turn in reversed([*self._unanswered]):
            if branch is None or turn.is_seen_by(branch):
                calls = (*turn.pending, *turn.failed)
                yield from ((turn, call) for call in calls if call.name == name)

    async def _await_streams(self, branch: Branch) -> None:
        """A side effect may rest on a stream's text. So it waits for that reply, and fails if it does."""
        for turn, ended in [*self.open_streams.items()]:
            if turn.is_seen_by(branch):
                error = await asyncio.shield(asyncio.wrap_future(ended))
                if turn.stream_ended() and error:
                    raise error

    async def link(self, step: StepRequest, branch: Branch) -> StepRequest:
        """If a model has asked for this step, have the rules for a model's calls apply to it."""
        if step.has_effect:
            await self._await_streams(branch)
        found = _closest([*self._requests_for(step.subject, branch)], step.arguments or {})
        if found is None:
            return step
        turn, call = found
        (turn.pending if call in turn.pending else turn.failed).remove(call)
        is_the_models = not _differs(call, step.arguments or {})  # any other may be the function's own
        if step.has_effect and is_the_models:
            turn.session.note_driven(branch)
        return with_fields(step, run_with=partial(_LoopStepRun, turn, call))

    def call_inside(
        self, tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any], make: Callable[[], Any]
    ) -> Any:
        """Make a call from inside a step. A side effect that the model has asked for is made once."""
        given, inside = _by_name(tool, args, kwargs), self._host.inside
        assert inside
        found = _closest([*self._requests_for(tool.name, running_branch())], given)
        if found is None:
            return make()
        identity = digest(tool.name, canonical(given, repr))
        return found[0].session.inside_calls.call_own(tool, identity, make, inside)

    def note_refusal(self, function: object) -> bool:
        """Return whether the model's own arguments are why a call was refused, which it may yet put right."""
        for turn, call in self._requests_for(getattr(function, "name", ""), running_branch()):
            if turn.is_mistake(call):
                self._mistakes[turn] = call.name
                return True
        return False

    def check_bare_call(self, tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Refuse a requested call that comes from a thread without the workflow's context variables."""
        if self._host.function.is_closed:
            return
        for turn, call in self._requests_for(tool.name, None):
            given = _by_name(tool, args, kwargs)
            if _bare(turn.tools[call.name]) is _bare(tool) and not _differs(call, given):
                self._host.function.entry.refuse(
                    f"{tool.name} was called in a thread that does not know of the workflow, so it would be "
                    f"no step, and a resume would run it again. Write flow.call({tool.name}, ...) in that "
                    "thread, or use a ThreadPoolExecutor."
                )


class _LoopStepRun(RequestedStepRun):
    """The loop gets the tool's own result or error, as from any other step."""

    def __init__(
        self, turn: Turn, call: ToolCall, function: FunctionRun, step: StepRequest, branch: Branch
    ) -> None:
        super().__init__(call, turn.session.conduct, turn.session.effects, function, step, branch)
        self._turn = turn

    async def take(self) -> Any:
        try:
            return await super().take()
        except ToolExecutionError as error:
            self._note_failure(error.failure)
            self._turn.failed.append(self._request)
            raise


def _by_name(tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(tool).parameters, args, strict=False)) | kwargs


def _arguments(call: ToolCall) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(call.arguments), dict):
            return arguments
    return {}


@lru_cache(maxsize=16)  # a reply's are asked for again by the next request
def _marks(calls: tuple[ToolCall, ...]) -> frozenset[object]:
    """What calls are known by when they come back in the history."""
    ids = frozenset[object](("id", call.name, call.id) for call in calls)
    return ids | {("arguments", call.name, digest(_arguments(call))) for call in calls}


def _closest(requests: list[tuple[Turn, ToolCall]], given: Mapping[str, Any]) -> tuple[Turn, ToolCall] | None:
    if len(requests) > 1:
        return min(requests, key=lambda each: _differs(each[1], given))
    return requests[0] if requests else None


def _differs(call: ToolCall, given: Mapping[str, Any]) -> bool:
    """Whether some argument is plainly not the model's. A loop may add arguments, and convert them."""
    asked = _arguments(call).items()
    return any(
        name in given and type(given[name]) is type(value) and given[name] != value for name, value in asked
    )


def _bare(tool: AnyTool) -> object:
    return getattr(tool.function, "__func__", tool.function)
