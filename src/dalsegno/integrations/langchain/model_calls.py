"""One model turn of a LangChain agent."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from inspect import iscoroutinefunction
from operator import attrgetter
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.agents.structured_output import ProviderStrategyBinding, StructuredOutputError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool

from dalsegno.engine import prompts
from dalsegno.errors import AgentExecutionError, TaskExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.integrations.langchain.history import History
from dalsegno.integrations.langchain.ladder import LoggedLadder, advice
from dalsegno.integrations.langchain.repeats import with_duplicates_marked
from dalsegno.integrations.langchain.replies import as_request, check_message, format_specs
from dalsegno.integrations.langchain.streams import Chunks, handlers, mark_as_shown
from dalsegno.integrations.langchain.transcript import (
    FORMAT_MISTAKE,
    error_message,
    format_error,
    labelled,
    mistake_message,
)
from dalsegno.models import Reply
from dalsegno.models.checks import without_thinking
from dalsegno.models.history import with_distinct_ids
from dalsegno.models.langchain import LangChainModel
from dalsegno.models.langchain_clients import ModelCopy, options_of
from dalsegno.models.langchain_replies import as_json, calls_in, classifying_broken_replies
from dalsegno.models.langchain_streams import with_stream_usage
from dalsegno.models.surrogates import clean_json
from dalsegno.recovery import Recovery
from dalsegno.recovery.breaker import CircuitBreaker
from dalsegno.recovery.ladder import Diagnosis, Rung
from dalsegno.runtime.threads import call_within
from dalsegno.spec.arguments import load_arguments, read_arguments
from dalsegno.spec.langchain_tools import check_arguments, parameters_of
from dalsegno.spec.type_codecs import SchemaError, TypeCodec

Response = ModelResponse[Any]

_MAX_MODELS = 16
_codec = lru_cache(maxsize=64)(TypeCodec)
_ANSWER_IN_TEXT = "That is not a tool. Give the answer as your reply's text, in the response format."
_SIBLING_IS_INVALID = "Not run, because another call of this turn was invalid. Make it again."


class KnownModels:
    """What is known about the latest few chat models. A middleware may make one for each request."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[LangChainModel, ModelCopy]] = {}

    def get(self, model: BaseChatModel) -> tuple[LangChainModel, ModelCopy]:
        known = self._by_id.get(id(model))
        if not (known and known[1].is_current):
            known = LangChainModel(model), ModelCopy(model)
            self._by_id = dict([*self._by_id.items(), (id(model), known)][-_MAX_MODELS:])
        return known


@dataclass(frozen=True)
class Turn:
    """A request for the model's next reply. `handler` is LangChain's, which sends it."""

    request: ModelRequest[Any]
    history: History
    handler: Callable[..., Any]
    timeout: float
    has_loop_warning: bool

    @cached_property
    def is_async(self) -> bool:
        return iscoroutinefunction(self.handler)


class ModelRung(Rung[Response]):
    def __init__(self, turn: Turn, model: LangChainModel, copy: ModelCopy) -> None:
        self.turn, self.model, self._copy, self.name = turn, model, copy, model.name
        self.checked_against = as_request(turn.request, model.chat_model, turn.history)
        self.received: Reply | None = None  # in the latest attempt, without its thinking
        self.unparsed: str | None = None  # the latest reply, if it did not fit `response_format`
        self._correction: str | None = None  # of this model's latest reply that was no answer
        self._is_retry = False

    async def attempt(self) -> Response:
        response: Response = await call_within(partial(self.answer, Chunks()), self.turn.timeout)
        return response

    async def answer(self, chunks: Chunks) -> Response:
        """Make one attempt, with no timeout."""
        self.received = self.unparsed = None
        turn, is_async = self.turn, self.turn.is_async
        model = self._copy.get(is_async=is_async)
        flags = [*options_of(model, ("streaming", "stream")), turn.request.model_settings.get("stream")]
        may_stream = True in flags or handlers()
        request = turn.request.override(
            model=with_stream_usage(model) if may_stream else model,
            messages=turn.history.to_send(self._correction, loop_warning=turn.has_loop_warning),
        )
        send = partial(turn.handler, request)
        try:
            with classifying_broken_replies(), chunks.listening() if may_stream else nullcontext():
                response: Response = await (send() if is_async else call_within(send, None))
        except StructuredOutputError as error:
            response = self._parse_without_thinking(error, request)
        else:
            reply = with_duplicates_marked(chunks.unmended(reply_in(response)))
            response = with_reply(response, self._checked(reply))
        reply = reply_in(response)
        if request.response_format and not reply.tool_calls and not reply.invalid_tool_calls:
            if response.structured_response is None:
                raise self._format_failure(
                    reply, "The model answered in plain text, not in the response format."
                )
            if problem := _unknown_keys(format_specs(request)[0], str(reply.text)):
                raise self._format_failure(reply, problem)
        return response

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        return Diagnosis(without_thinking(failure))

    def _checked(self, message: AIMessage) -> AIMessage:
        reply = self.model.read(message)
        message, checked = check_message(message, reply, self.checked_against, is_retry=self._is_retry)
        self.received = checked.reply
        if checked.failure:
            self._correction, self._is_retry = checked.correction or self._correction, True
            raise checked.failure
        return labelled(message, correction=self._correction) if self._correction else message

    def _parse_without_thinking(self, error: StructuredOutputError, request: ModelRequest[Any]) -> Response:
        """LangChain fails to parse an answer that begins with thinking. Any other parsing error is raised."""
        reply, problem = self._checked(error.ai_message), str(error)
        if not reply.tool_calls and reply.text != error.ai_message.text:
            try:
                value = ProviderStrategyBinding.from_schema_spec(format_specs(request)[0]).parse(reply)
                return ModelResponse([reply], value)
            except ValueError as remaining:
                problem = str(remaining)
        raise self._format_failure(reply, problem) from None

    def _format_failure(self, reply: AIMessage, reason: str) -> Failure:
        self.unparsed = str(reply.text)
        failure = Failure(Kind.MALFORMED_OUTPUT, reason)
        self._correction = prompts.correction(failure.message)
        return failure


async def ask_unrecorded(rungs: Sequence[ModelRung], recovery: Recovery) -> Response:
    for rung in rungs:
        rung.breaker = CircuitBreaker.of(rung.model.chat_model, rung.model.endpoint)
    ladder: LoggedLadder[Response] = LoggedLadder(recovery)
    outcome = await ladder.result(rungs)
    if isinstance(outcome, Failure):
        raise _gave_up(outcome, ladder.account(), rungs)
    reply = labelled(reply_in(outcome.value), fallback=outcome.degraded, recovery_path=outcome.recovery_path)
    return with_reply(outcome.value, reply)


def for_the_graph(response: Response, turn: Turn) -> tuple[Response, list[ToolMessage]]:
    """Return the reply, and if the graph can't act on it, the answers that send it back."""
    request, reply = turn.request, reply_in(response)
    reply = labelled(reply, loop_warning=True) if turn.has_loop_warning else reply
    reply = _with_own_id(reply, turn.history.messages)
    reply, mistakes = _mistakes(reply, response, request)
    if not mistakes:
        return with_reply(response, reply), []
    return ModelResponse([reply]), [_send_back(call, mistakes, request) for call in reply.tool_calls]


def reply_in(response: Response) -> AIMessage:
    replies = (each for each in reversed(response.result) if isinstance(each, AIMessage))
    return next(replies, None) or AIMessage("")


def with_reply(response: Response, reply: AIMessage) -> Response:
    original = reply_in(response)
    result = [reply if each is original else each for each in response.result]
    return ModelResponse(result, response.structured_response)


def _with_own_id(reply: AIMessage, history: Sequence[BaseMessage]) -> AIMessage:
    """The graph replaces a message whose id it knows, so a loop of those would never be seen."""
    if reply.id is None or reply.id not in map(attrgetter("id"), history):
        return reply
    reply = reply.model_copy(update={"id": str(uuid.uuid4())})
    mark_as_shown(reply)
    return reply


def _mistakes(
    reply: AIMessage, response: Response, request: ModelRequest[Any]
) -> tuple[AIMessage, dict[str | None, str]]:
    """Return the reply with well-formed calls, and what is wrong with those that the graph would mishandle.

    The graph takes a reply with only unparsable calls for an answer, corrects a structured output without
    end, passes a tool `true` for a number, fails on the result of a call that has no id, and gives the error
    of a `return_direct` tool to the user. It handles the other mistakes itself.
    """
    tools = _tools_of(request)
    calls: list[ToolCall] = []
    mistakes: dict[str | None, str] = {}
    for call in with_distinct_ids(calls_in(reply), keep_duplicates=False):
        try:
            arguments = _read(call.arguments, tools.get(call.name))
        except SchemaError as error:
            mistakes[call.id], arguments = (
                prompts.invalid_arguments(error),
                {"invalid_arguments": call.arguments},
            )
        calls.append(ToolCall(id=call.id, name=call.name or "unnamed", args=arguments, type="tool_call"))
    if request.response_format:
        mistakes = _format_mistakes(calls, response, request) | mistakes
    return reply if calls == reply.tool_calls else _with_calls(reply, calls), mistakes


def _with_calls(reply: AIMessage, calls: list[ToolCall]) -> AIMessage:
    """An integration sends back the copies of the calls in the content, so those have to change too."""
    due = {call["id"]: call for call in calls}

    def mended(block: Any) -> Any:
        match block:
            case {"type": "function_call", "call_id": call_id}:
                return (call := due.pop(call_id, None)) and {**block, "arguments": as_json(call["args"])}
            case {"type": "tool_use", "id": call_id}:
                return (call := due.pop(call_id, None)) and {**block, "input": call["args"]}
            case {"type": "tool_call" | "invalid_tool_call", "id": call_id}:
                return (call := due.pop(call_id, None)) and {**block, **call}
        return block

    content = reply.content if isinstance(reply.content, str) else [*filter(None, map(mended, reply.content))]
    extras = {name: value for name, value in reply.additional_kwargs.items() if name != "tool_calls"}
    fields = {"content": content, "tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extras}
    return reply.model_copy(update=fields)


def _read(text: str, tool: BaseTool | None) -> dict[str, Any]:
    schema = parameters_of(tool) if tool else {}
    arguments = read_arguments(load_arguments(clean_json(text)), schema)
    if tool and tool.return_direct:
        check_arguments(tool, arguments)
    return arguments


def _format_mistakes(
    calls: Sequence[ToolCall], response: Response, request: ModelRequest[Any]
) -> dict[str | None, str]:
    """Say what is wrong with each call that gives the `response_format`."""
    specs = {spec.name: spec for spec in format_specs(request)}
    answers = [call for call in calls if call["name"] in specs]
    if response.structured_response is None:  # the graph would leave a call that it has not read unanswered
        said: dict[str | None, str] = {
            each.tool_call_id: str(each.text) for each in response.result if isinstance(each, ToolMessage)
        }
        return {**{call["id"]: _ANSWER_IN_TEXT for call in answers}, **said}
    problems = ((call["id"], _unknown_keys(specs[call["name"]], as_json(call["args"]))) for call in answers)
    return {call_id: problem for call_id, problem in problems if problem}


def _unknown_keys(spec: Any, text: str) -> str | None:
    try:
        if spec.schema_kind != "json_schema":  # for which LangChain drops no key
            _codec(spec.schema).check_keys(text)
    except SchemaError as error:
        return f"The output is not valid as {spec.name}: {error}."
    return None


def _tools_of(request: ModelRequest[Any]) -> dict[str, BaseTool]:
    return {tool.name: tool for tool in request.tools if isinstance(tool, BaseTool)}


def _send_back(call: ToolCall, mistakes: dict[str | None, str], request: ModelRequest[Any]) -> ToolMessage:
    """Answer one call of a reply that has a mistake. None of its calls is run."""
    tools, problem = _tools_of(request), mistakes.get(call["id"])
    if call["name"] in {spec.name for spec in format_specs(request)}:
        if problem:
            return mistake_message(call, FORMAT_MISTAKE, problem)
        return error_message(call, _SIBLING_IS_INVALID)
    if call["name"] not in tools:
        return mistake_message(call, "unknown_tool", prompts.unknown_tool(call["name"], tools))
    if problem := problem or _argument_problem(tools[call["name"]], call):
        return mistake_message(call, "arguments", problem)
    return labelled(error_message(call, _SIBLING_IS_INVALID), remedy="same_call")


def _argument_problem(tool: BaseTool, call: ToolCall) -> str | None:
    try:
        check_arguments(tool, call["args"])
    except SchemaError as error:
        return prompts.invalid_arguments(error)
    return None


def _gave_up(failure: Failure, account: str, rungs: Sequence[ModelRung]) -> TaskExecutionError:
    for rung in rungs:
        if (
            rung.name == failure.source
            and rung.unparsed is not None
            and failure.kind is Kind.MALFORMED_OUTPUT
        ):
            return format_error(account, rung.unparsed)
    return AgentExecutionError(failure, account, advice(failure))
