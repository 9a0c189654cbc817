"""Make one tool call of a LangChain agent, on the ladder, without repeating a side effect."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.errors import is_invalid_resume
from langgraph.types import Command
from pydantic_core import to_jsonable_python

from dalsegno.engine import prompts
from dalsegno.engine.verification import Inconclusive
from dalsegno.errors import OutcomeUnknownError, ToolExecutionError
from dalsegno.failures import Category, DoubtfulError, Failure, Kind
from dalsegno.integrations.langchain.ladder import LoggedLadder, advice
from dalsegno.integrations.langchain.parallel_calls import ParallelCalls
from dalsegno.integrations.langchain.repeats import answer_repeat
from dalsegno.integrations.langchain.tool_options import ToolOptions
from dalsegno.integrations.langchain.transcript import Transcript, effect_of, label, labelled, mistake_message
from dalsegno.integrations.langchain.verification import verify_tool_call
from dalsegno.journal.codec import as_text
from dalsegno.recovery.ladder import Diagnosis, Rung, diagnose_tool
from dalsegno.recovery.tool_failures import is_out_of_service, remedy_for
from dalsegno.runtime.threads import call_within
from dalsegno.spec.langchain_tools import check_arguments, unconverted
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.spec.verification import Done


class _ToolRung(Rung[Any]):
    def __init__(self, request: ToolCallRequest, handler: Callable[..., Any], options: ToolOptions) -> None:
        self.name = request.tool_call["name"]
        self.attempts = 0
        self.abandoned: Future[Any] | None = None
        self._request, self._handler, self._options = request, handler, options

    async def attempt(self) -> Any:
        self.attempts, self.abandoned = self.attempts + 1, None
        call = self._request.tool_call
        request = self._request.override(tool_call={**call, "args": _copied(call["args"])})
        with unconverted(request.tool) if request.tool else nullcontext() as tool:
            function = partial(self._handler, request.override(tool=tool) if tool else request)
            result = await call_within(function, self._options.timeout, on_abandon=self._on_abandon)
        message = _message_in(result, request)
        if message is None or message.status != "error":
            return result
        if tool is None:
            return mistake_message(call, "unknown_tool", str(message.text))
        raise DoubtfulError(Failure(Kind.BAD_REQUEST, str(message.text)))

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        if is_invalid_resume(error):  # the caller's answer to an interrupt is wrong, not the tool
            raise error
        options = self._options
        diagnosis = diagnose_tool(error, failure, idempotent=options.idempotent, refusals=options.refusals)
        has_attempts_left = self.attempts < options.recovery.attempts  # a `NotDone` starts another climb
        return replace(diagnosis, may_retry=diagnosis.may_retry and has_attempts_left)

    def _on_abandon(self, outcome: Future[Any]) -> None:
        """An async call is never seen to end, since LangChain may have handed its work to a thread."""
        self.abandoned = Future() if iscoroutinefunction(self._handler) else outcome


async def answer_tool_call(
    request: ToolCallRequest, handler: Callable[..., Any], options: ToolOptions, transcript: Transcript
) -> Any:
    """Return the tool's result, or a message that tells the model why there is none."""
    call, parallel = request.tool_call, ParallelCalls.of(transcript.latest_reply)
    try:
        if request.tool:
            check_arguments(request.tool, call["args"])
    except SchemaError as error:
        return mistake_message(call, "arguments", prompts.invalid_arguments(error))
    has_effect = not options.idempotent
    is_once_only = has_effect and request.tool is not None and not options.allow_repeats
    if is_once_only and (told := answer_repeat(request, transcript, parallel)):
        return told
    try:
        async with parallel.running(has_effect=has_effect):
            result = await _perform(request, handler, options, transcript)
            if message := _message_in(result, request):
                is_as_asked = call in transcript.latest_reply.tool_calls
                edit = {} if is_as_asked else {"name": call["name"], "args": call["args"]}
                message.response_metadata["dalsegno"] = label(message) | {"edit": edit}
            if has_effect and (message is None or message.status != "error"):
                parallel.effects.append(effect_of(call, message))
    except ToolExecutionError as error:
        error.effects = [*transcript.effects, *parallel.effects]
        raise
    return result


async def _perform(
    request: ToolCallRequest, handler: Callable[..., Any], options: ToolOptions, transcript: Transcript
) -> Any:
    call, rung = request.tool_call, _ToolRung(request, handler, options)
    while rung.attempts < options.recovery.attempts:
        ladder: LoggedLadder[Any] = LoggedLadder(options.recovery)
        outcome = await ladder.result([rung])
        if not isinstance(outcome, Failure):
            return outcome.value
        if outcome.kind is not Kind.OUTCOME_UNKNOWN:
            return _failed(request, options, outcome, ladder.account())
        try:
            finding = await verify_tool_call(call, options, transcript, rung.abandoned)
        except Inconclusive as error:
            raise _outcome_unknown(request, outcome, str(error)) from None
        if isinstance(finding, Done):
            return _verified(request, finding.result)
        last = outcome.message
    problem = f"Its verify function found that none of its attempts ({rung.attempts}) took effect."
    return _failed(
        request, options, Failure(Kind.UNAVAILABLE, f"{problem} The last: {last}", source=rung.name)
    )


def _failed(
    request: ToolCallRequest, options: ToolOptions, failure: Failure, account: str | None = None
) -> ToolMessage:
    """Tell the model of a failure that had no effect, or raise it if the agent has to stop."""
    call = request.tool_call
    is_the_answer = request.tool is not None and request.tool.return_direct
    is_down = not options.idempotent and is_out_of_service([failure.kind])
    if failure.category is Category.SEVERE or is_the_answer or is_down:
        raise ToolExecutionError(
            failure, account, advice(failure), tool_name=call["name"], tool_input=call["args"]
        )
    remedy = remedy_for([failure.kind], is_read_only=options.idempotent)
    told = _answer(request, prompts.call_failed(failure), status="error")
    return labelled(told, failure=failure.kind.value, remedy=remedy)


def _outcome_unknown(request: ToolCallRequest, failure: Failure, remark: str) -> OutcomeUnknownError:
    call = request.tool_call
    problem = f"{call['name']!r} may or may not have taken effect. {failure.message}\n{remark}".rstrip()
    next_step = "Find out whether the call took effect before you run the agent again"
    return OutcomeUnknownError(
        failure,
        problem,
        next_step if remark else advice(failure),
        tool_name=call["name"],
        tool_input=call["args"],
    )


def _verified(request: ToolCallRequest, result: object) -> ToolMessage:
    text = (
        prompts.DONE_WITHOUT_RESULT if result is None else as_text(to_jsonable_python(result, fallback=str))
    )
    return labelled(_answer(request, text), verified=True)


def _copied(value: Any) -> Any:
    """Copy the JSON data in arguments. An object that another middleware has injected is shared."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return [_copied(each) for each in value] if type(value) is list else value


def _answer(request: ToolCallRequest, text: str, status: str = "success") -> ToolMessage:
    call = request.tool_call
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status=status)


def _message_in(result: object, request: ToolCallRequest) -> ToolMessage | None:
    """Find the answer to this call, which a tool may have put in a `Command` or a list."""
    if isinstance(result, Command):
        update = result.update
        return _message_in(update.get("messages") if isinstance(update, Mapping) else update, request)
    if isinstance(result, list):
        return next(filter(None, (_message_in(each, request) for each in result)), None)
    return (
        result if isinstance(result, ToolMessage) and result.tool_call_id == request.tool_call["id"] else None
    )
