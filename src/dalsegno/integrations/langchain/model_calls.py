"""One model turn of a LangChain agent."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.agents.structured_output import ProviderStrategyBinding, StructuredOutputError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_function

from dalsegno.engine import prompts
from dalsegno.engine.agent import kept_making_mistakes
from dalsegno.errors import AgentExecutionError, OutputParsingError, TaskExecutionError
from dalsegno.failures import Failure, Kind, redact
from dalsegno.integrations.langchain.ladder import LoggedLadder, advice
from dalsegno.integrations.langchain.replies import check_message, format_specs, messages_to_send
from dalsegno.integrations.langchain.transcript import Transcript, labelled
from dalsegno.models import langchain_clients as clients
from dalsegno.models.checks import without_thinking
from dalsegno.models.history import with_distinct_ids
from dalsegno.models.langchain_replies import naming_broken_replies, read_reply
from dalsegno.models.surrogates import clean_json
from dalsegno.recovery import Recovery
from dalsegno.recovery.breaker import CircuitBreaker
from dalsegno.recovery.ladder import Diagnosis, Rung
from dalsegno.runtime.threads import call_within
from dalsegno.spec.arguments import load_arguments, read_arguments
from dalsegno.spec.langchain_tools import check_arguments
from dalsegno.spec.type_codecs import SchemaError, TypeCodec

Response = ModelResponse[Any]

_shape = lru_cache(maxsize=64)(TypeCodec)
_SIBLING_IS_INVALID = "Not run, because another call of this turn was invalid. Make it again."


class _ModelRung(Rung[Response]):
    def __init__(self, request: ModelRequest[Any], handler: Callable[..., Any], timeout: float) -> None:
        self.name = clients.name_of(request.model)
        self.breaker = CircuitBreaker.of(request.model, clients.endpoint_of(request.model))
        self.unparsed: str | None = None  # the latest reply, if it did not fit `response_format`
        self._request, self._handler, self._timeout = request, handler, timeout
        self._correction: str | None = None  # of this model's latest reply that was no answer
        self._is_retry = False

    async def attempt(self) -> Response:
        self.unparsed = None
        clients.hide_keys(self._request.model)
        request = self._request.override(
            model=clients.without_retries(self._request.model),
            messages=messages_to_send(self._request.messages, self._correction),
        )
        try:
            with naming_broken_replies():
                response: Response = await call_within(partial(self._handler, request), self._timeout)
        except StructuredOutputError as error:
            response = self._parse_without_thinking(error, request)
        else:
            response = _with_reply(response, self._checked(_reply(response), request))
        reply = _reply(response)
        if request.response_format and not reply.tool_calls and not reply.invalid_tool_calls:
            if response.structured_response is None:
                raise self._misfit(reply, "The model answered in plain text, not in the response format.")
            if problem := _unknown_keys(format_specs(request)[0], str(reply.text)):
                raise self._misfit(reply, problem)
        return response

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        return Diagnosis(without_thinking(failure))

    def _checked(self, message: AIMessage, request: ModelRequest[Any]) -> AIMessage:
        message, checked = check_message(message, request, is_retry=self._is_retry)
        if checked.failure:
            self._correction, self._is_retry = checked.correction or self._correction, True
            raise checked.failure
        return labelled(message, correction=self._correction) if self._correction else message

    def _parse_without_thinking(self, error: StructuredOutputError, request: ModelRequest[Any]) -> Response:
        """LangChain fails to parse an answer that thinking leads. Any other failure to parse stands."""
        reply, problem = self._checked(error.ai_message, request), str(error)
        if not reply.tool_calls and reply.text != error.ai_message.text:
            try:
                value = ProviderStrategyBinding.from_schema_spec(format_specs(request)[0]).parse(reply)
                return ModelResponse([reply], value)
            except ValueError as remaining:
                problem = str(remaining)
        raise self._misfit(reply, problem) from None

    def _misfit(self, reply: AIMessage, reason: str) -> Failure:
        self.unparsed = str(reply.text)
        failure = Failure(Kind.MALFORMED_OUTPUT, reason)
        self._correction = prompts.correction(failure.message)
        return failure


async def call_model(
    request: ModelRequest[Any],
    handler: Callable[..., Any],
    models: Sequence[BaseChatModel],
    recovery: Recovery,
    timeout: float,
    transcript: Transcript,
) -> Response:
    """A reply that the graph can act on, after any that were sent back for correction."""
    sent_back: list[BaseMessage] = []
    corrections, degraded = 0, transcript.is_degraded
    while True:
        asking = request.override(messages=[*request.messages, *sent_back])  # type: ignore[list-item]
        rungs = [_ModelRung(asking.override(model=model), handler, timeout) for model in models]
        ladder: LoggedLadder[Response] = LoggedLadder(recovery)
        outcome = await ladder.result(rungs)
        if isinstance(outcome, Failure):
            raise _gave_up(outcome, ladder.account(), rungs)
        response, original = outcome.value, _reply(outcome.value)
        degraded = degraded or outcome.degraded
        reply = labelled(
            original, degraded=degraded, fallback=outcome.degraded, recovery_path=outcome.recovery_path
        )
        reply, mistakes = _mistakes(_distinct(reply, asking.messages), response, request)
        if not mistakes:
            return replace(response, result=[*sent_back, *_with_reply(response, reply).result])
        if (corrections := corrections + 1) > recovery.corrections:
            raise _uncorrected(reply, mistakes, response)
        sent_back += [
            reply,
            *(_told(c, mistakes.get(c["id"], _SIBLING_IS_INVALID)) for c in reply.tool_calls),
        ]


def _reply(response: Response) -> AIMessage:
    return next((each for each in reversed(response.result) if isinstance(each, AIMessage)), AIMessage(""))


def _with_reply(response: Response, reply: AIMessage) -> Response:
    original = _reply(response)
    return replace(response, result=[reply if each is original else each for each in response.result])


def _distinct(reply: AIMessage, history: Sequence[BaseMessage]) -> AIMessage:
    """The reply with an id of its own, and one for each call.

    The graph replaces a message whose id it knows, so a loop of those would never be seen. It runs a call
    that has no id, and then fails on the result.
    """
    is_known = reply.id is not None and any(message.id == reply.id for message in history)
    named = zip(
        reply.tool_calls, with_distinct_ids(read_reply(reply).tool_calls, keep_duplicates=False), strict=False
    )
    calls = [{**call, "id": distinct.id} for call, distinct in named]
    return reply.model_copy(update={"id": str(uuid.uuid4()) if is_known else reply.id, "tool_calls": calls})


def _mistakes(
    reply: AIMessage, response: Response, request: ModelRequest[Any]
) -> tuple[AIMessage, dict[str | None, str]]:
    """The reply with every call well-formed, and what is wrong with the calls that the graph would mishandle.

    The graph takes a reply with only unparsable calls for an answer, corrects a structured output without
    end, passes a tool `true` for a number, and gives the error of a `return_direct` tool to the user. Other
    mistakes it answers well enough.
    """
    mistakes = _format_mistakes(reply, response, request)
    tools = {tool.name: tool for tool in request.tools if isinstance(tool, BaseTool)}
    calls: list[ToolCall] = []
    for call in read_reply(reply).tool_calls:
        try:
            arguments = _read(call.arguments, tools.get(call.name))
        except SchemaError as error:
            mistakes[call.id], arguments = (
                prompts.invalid_arguments(error),
                {"invalid_arguments": call.arguments},
            )
        calls.append(ToolCall(id=call.id, name=call.name or "unnamed", args=arguments, type="tool_call"))
    if calls == reply.tool_calls:
        return reply, mistakes
    extras = {name: value for name, value in reply.additional_kwargs.items() if name != "tool_calls"}
    fields = {"tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extras}
    return reply.model_copy(update=fields), mistakes


def _read(text: str, tool: BaseTool | None) -> dict[str, Any]:
    schema = convert_to_openai_function(tool).get("parameters", {}) if tool else {}
    arguments = read_arguments(load_arguments(clean_json(text)), schema)
    if tool and tool.return_direct:
        check_arguments(tool, arguments)
    return arguments


def _format_mistakes(
    reply: AIMessage, response: Response, request: ModelRequest[Any]
) -> dict[str | None, str]:
    """Say what is wrong with each call that gives the `response_format`."""
    if request.response_format and response.structured_response is None:
        return {
            each.tool_call_id: str(each.text) for each in response.result if isinstance(each, ToolMessage)
        }
    specs = {spec.name: spec for spec in format_specs(request)}
    return {
        call["id"]: problem
        for call in reply.tool_calls
        if call["name"] in specs and (problem := _unknown_keys(specs[call["name"]], json.dumps(call["args"])))
    }


def _unknown_keys(spec: Any, text: str) -> str | None:
    try:
        if spec.schema_kind != "json_schema":  # for which LangChain drops no key
            _shape(spec.schema).check_keys(text)
    except SchemaError as error:
        return f"The output is not valid as {spec.name}: {error}."
    return None


def _told(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(redact(text), tool_call_id=call["id"], name=call["name"], status="error")


def _uncorrected(reply: AIMessage, mistakes: dict[str | None, str], response: Response) -> TaskExecutionError:
    call = next(call for call in reply.tool_calls if call["id"] in mistakes)
    told = mistakes[call["id"]]
    if any(isinstance(each, ToolMessage) and each.tool_call_id == call["id"] for each in response.result):
        return _unparsable(f"The model kept missing the response format: {told}", json.dumps(call["args"]))
    return kept_making_mistakes(call["name"][:64], call["args"].get("invalid_arguments", call["args"]), told)


def _gave_up(failure: Failure, account: str, rungs: Sequence[_ModelRung]) -> TaskExecutionError:
    for rung in rungs:
        if (
            rung.name == failure.source
            and rung.unparsed is not None
            and failure.kind is Kind.MALFORMED_OUTPUT
        ):
            return _unparsable(account, rung.unparsed)
    return AgentExecutionError(failure, account, advice(failure))


def _unparsable(problem: str, raw_output: str) -> OutputParsingError:
    error = OutputParsingError(problem, raw_output=raw_output)
    error.advice = "Describe the output more exactly, relax response_format, or use a stronger model"
    return error
