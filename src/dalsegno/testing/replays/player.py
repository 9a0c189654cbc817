"""Find what the recording has for each request, call and review of a replay."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import chain
from typing import NoReturn

from dalsegno.engine.recordings.requests import RequestData, RequestDescriber
from dalsegno.failures import Failure, redact_data
from dalsegno.journal.events import AttemptFailed
from dalsegno.models import Request
from dalsegno.outputs import ReviewRequest
from dalsegno.recovery.ladder import Move
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import current_clock
from dalsegno.spec.review import Decision
from dalsegno.spec.tools import ask_human
from dalsegno.testing.drills.virtual_time import HEAD_START
from dalsegno.testing.replays import comparing
from dalsegno.testing.replays.comparing import are_equal, data_lines, diff, json_or_text, request_lines
from dalsegno.testing.replays.script import ExchangeKind, RecordedExchange, ReplayScript

_LIVE_WAIT = 60  # real seconds
_UNRECORDED_PART = (
    "The journal has only a hash of the part that differs. It may be the model, a setting, a tool's "
    "description or a system message."
)
_EXPORT_AGAIN = "If the change is meant, export a new run."


class ReplayMismatchError(AssertionError):
    """The pipeline asked for something other than what the recording has."""


class ReplayStopped(BaseException):
    """Ends the run past every retry, fallback and `except`. The player has the reason."""


@dataclass(frozen=True)
class Asker:
    """The task that is asking. `subject` is as in `RecordedExchange`, and `signature` is its step's."""

    task: str
    subject: str
    signature: str = ""


FindAsker = Callable[[], Asker]


class Player:
    """Compares and answers for one replay.

    Attributes:
        external_tools: The tools that another framework's agent has called, each as a step.
        unchecked: By task, how its requests differ after a live task. It got the recorded answers anyway.
    """

    def __init__(self, script: ReplayScript, live: Collection[str]) -> None:
        self.script, self._live = script, live
        self.has_gone_live = False
        self.external_tools: set[str] = set()
        self.unchecked: dict[str, str] = {}
        self.error: Exception | None = None
        self._describer = RequestDescriber()

    def is_live(self, task: str, subject: str = "") -> bool:
        return any(
            name in (task, subject) or task.startswith((f"{name}/", f"{name}#")) for name in self._live
        )

    def stop(self, error: Exception) -> NoReturn:
        self.error = self.error or error
        raise ReplayStopped

    def fail(self, *lines: str) -> NoReturn:
        unfinished = ["The run had not ended when it was exported."] * (not self.script.run.ending)
        self.stop(ReplayMismatchError("\n".join([*lines, *unfinished])))

    def check_all_played(self) -> None:
        """After a live task, the run may rightly take another path."""
        left = [each for each in self.script.exchanges if each.is_expected and not each.played_by]
        if left and not self.has_gone_live:
            listed = "".join(f"\n  {each}" for each in left[:10]) + "\n  ..." * (len(left) > 10)
            raise ReplayMismatchError(
                f"The run ended without these, which the recording has:{listed}\n{_EXPORT_AGAIN}"
            )

    # Requests

    async def find_request(self, asker: Asker, request: Request, *, is_external: bool) -> RecordedExchange:
        described, candidates = self._describer.describe(request), self._candidates("model", asker)
        pairs: list[tuple[RecordedExchange, _Lines, _Lines]] = []
        for exchange in candidates:
            for recorded in exchange.requests:
                then, now = _comparable(recorded, described, is_external)
                if are_equal(then.whole, now.whole) and self._has_signature(exchange, asker):
                    return self._take(exchange, asker)
                pairs.append((exchange, then, now))
        for exchange, then, now in pairs if self.has_gone_live else ():
            if self._differs_only_by_live_output(then, now):
                self.unchecked.setdefault(asker.task, diff(then.whole, now.whole))
                return self._take(exchange, asker)
        await self._wait_if_cancelled(asker)
        return self._fail_for_request(asker, pairs)

    def _has_signature(self, exchange: RecordedExchange, asker: Asker) -> bool:
        step = self.script.run.steps.get(exchange.task)
        return self.has_gone_live or not step or step.started.signature in ("", asker.signature)

    def _fail_for_request(
        self, asker: Asker, pairs: list[tuple[RecordedExchange, "_Lines", "_Lines"]]
    ) -> NoReturn:
        cure = f"To try the real model on it, pass live=[{asker.task!r}]. {_EXPORT_AGAIN}"
        if not pairs:
            self.fail(f"Task {asker.task!r} makes a request to its model that the recording lacks.", cure)
        own = [pair for pair in pairs if pair[0].task == asker.task] or pairs
        _, then, now = max(own, key=lambda pair: _likeness(pair[1].whole, pair[2].whole))
        self.fail(
            f"A request of task {asker.task!r} differs from the recording.",
            diff(then.whole, now.whole) or _UNRECORDED_PART,
            cure,
        )

    def _differs_only_by_live_output(self, then: "_Lines", now: "_Lines") -> bool:
        """An ensemble passes outputs on in one place. A workflow's code may put them into any message."""
        if not are_equal(then.setup, now.setup) or len(then.messages) != len(now.messages):
            return False
        then_own, now_own = (
            [*comparing.own_prompt(x.messages[0]), *chain(*x.messages[1:])] for x in (then, now)
        )
        return self.script.run.start.is_workflow or are_equal(then_own, now_own)

    # Calls

    def find_call(
        self, asker: Asker, tool: str, arguments: object, read: Callable[[str], object], *, by_model: bool
    ) -> RecordedExchange | None:
        """`read` turns recorded arguments into the form of `arguments`."""
        now, is_own_choice = data_lines(redact_data(arguments)), self._chooses_freely(asker, by_model)
        candidates = self._calls_of(tool, asker, is_own_choice)
        for exchange in candidates:
            if are_equal(data_lines(redact_data(read(exchange.arguments))), now):
                return self._take(exchange, asker)
        if candidates and self.has_gone_live and not is_own_choice:
            self.unchecked.setdefault(asker.task, diff(data_lines(read(candidates[0].arguments)), now))
            return self._take(candidates[0], asker)
        return None

    async def fail_for_call(self, asker: Asker, tool: str, arguments: object, *, by_model: bool) -> NoReturn:
        await self._wait_if_cancelled(asker)
        now, is_own_choice = data_lines(redact_data(arguments)), self._chooses_freely(asker, by_model)
        recorded = [_recorded_lines(each.arguments) for each in self._calls_of(tool, asker, is_own_choice)]
        nearest = max(recorded, key=lambda lines: _likeness(lines, now), default=[])
        self.fail(
            f"Task {asker.task!r} makes a call of {tool} that the recording lacks. The tool was not called.",
            diff(nearest, now),
            f"To answer such calls, pass tools={{{tool!r}: function}}. {_EXPORT_AGAIN}",
        )

    def _chooses_freely(self, asker: Asker, by_model: bool) -> bool:
        """Whether a live model may have chosen the call. Another framework's calls are steps of their own."""
        is_step = asker.subject in self.external_tools
        return self.has_gone_live and by_model and (is_step or self.is_live(asker.task, asker.subject))

    def _calls_of(self, tool: str, asker: Asker, is_own_choice: bool) -> list[RecordedExchange]:
        """A live model may repeat a call, or make one that another task made."""
        own = [each for each in self._candidates("call", asker) if each.name == tool]
        others = (each for each in self.script.exchanges if each.kind == "call" and each.name == tool)
        return [*own, *(each for each in others if each.result and is_own_choice)]

    # Reviews

    async def decide(self, request: ReviewRequest) -> Decision | None:
        """The reviewer of a replay. What a person said of one text or call does not hold for a new one."""
        task, tool = request.task_name, request.tool_name or ""
        now = data_lines(redact_data(request.arguments or {}))
        left = (e for e in self.script.exchanges if e.kind == "review" and e.name == tool and not e.played_by)
        ranked = ((not are_equal(_recorded_lines(e.arguments), now), e.task != task, e) for e in left)
        is_other_call, is_other_task, exchange = min(ranked, key=lambda x: x[:2], default=(True, True, None))
        is_new = is_other_call if tool else is_other_task or self.is_live(task)
        if self.has_gone_live and is_new and tool != ask_human.name:
            return Decision.approve()
        if not (exchange and exchange.gate):
            self.fail(
                f"Task {task!r} asks for a review that the recording lacks: {request.prompt}", _EXPORT_AGAIN
            )
        exchange.played_by = task
        if decided := exchange.gate.decision:
            return Decision(decided.action, decided.text, decided.by)
        if exchange.gate.expired and request.deadline:
            if self._live:
                return Decision.approve()
            await current_clock().sleep(request.deadline.timestamp() - current_clock().now() + 1)
        return None

    # Attempts

    async def attempt(self, exchange: RecordedExchange, asker: Asker, *, has_fallback: bool) -> None:
        """Raise the next recorded failure, or take as long as the answer did.

        Args:
            has_fallback: The first choice is being tried, and it has a fallback.
        """
        if exchange.failures:
            exchange.last_failure = exchange.failures.pop(0)
            exchange.is_over = not exchange.failures and exchange.last_failure.move is Move.GIVE_UP
            exchange.is_over &= not exchange.has_answer
            raise self._failure(exchange.last_failure)
        if exchange.last_failure and (not exchange.has_answer or (has_fallback and exchange.used_fallback)):
            raise self._failure(exchange.last_failure)
        if not exchange.has_answer:
            await self._wait_if_cancelled(asker)
            self.fail(f"The recording ends before {exchange} had an answer.")
        exchange.is_over = True
        if not self._live:
            await current_clock().sleep(exchange.seconds)

    def _failure(self, failed: AttemptFailed) -> Failure:
        """A copy of a failure is no refusal. Beside a live task time is real, so it asks for no wait."""
        failure = failed.failure.replace(retry_after=None) if self._live else failed.failure.replace()
        failure.is_copy = not failed.refused
        return failure

    async def _wait_if_cancelled(self, asker: Asker) -> None:
        """The workflow cancelled such a step in the run, and needs the time to do so again."""
        if asker.subject in self.script.cancelled:
            await asyncio.sleep(_LIVE_WAIT if self._live else HEAD_START)
            if not self._live:
                run_time = sum(each.seconds for each in self.script.exchanges)
                await current_clock().sleep(DEFAULT_TIMEOUT + run_time)

    def _candidates(self, kind: ExchangeKind, asker: Asker) -> list[RecordedExchange]:
        """The task's own come first. One that failed for good can fail again, if the policy tries more."""
        found = (
            each
            for each in self.script.by_subject[kind, asker.subject]
            if each.played_by in (None, asker.task) and not (each.is_over and each.has_answer)
        )
        return sorted(found, key=lambda each: (each.is_over, each.task != asker.task))

    def _take(self, exchange: RecordedExchange, asker: Asker) -> RecordedExchange:
        exchange.played_by = exchange.played_by or asker.task
        return exchange


@dataclass(frozen=True)
class _Lines:
    setup: list[str]
    messages: list[list[str]]

    @property
    def whole(self) -> list[str]:
        return [*self.setup, *chain(*self.messages)]


def _comparable(recorded: RequestData, now: RequestData, is_external: bool) -> Iterable[_Lines]:
    """Leave out of both what the journal does not know: a framework's settings, or an older run's setup."""
    for request in (recorded, now):
        setup, messages = request_lines(request | {"settings": None} if is_external else request)
        if recorded["system"] is None:
            known = comparing.own_prompt if recorded.get("lacks_context") else comparing.without_schema
            setup, messages = [], [known(messages[0]), *messages[1:]]
        yield _Lines(setup, messages)


def _recorded_lines(arguments: str) -> list[str]:
    return data_lines(json_or_text(arguments))


def _likeness(recorded: Sequence[str], now: Sequence[str]) -> float:
    return SequenceMatcher(None, recorded, now).quick_ratio()
