"""One model turn of a LangChain agent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import iscoroutinefunction
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.agents.structured_output import ProviderStrategyBinding, StructuredOutputError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage

from dalsegno.engine import prompts
from dalsegno.errors import AgentExecutionError, TaskExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.integrations.langchain.history import History
from dalsegno.integrations.langchain.ladder import LoggedLadder, advice
from dalsegno.integrations.langchain.mistakes import sent_back, unknown_keys
from dalsegno.integrations.langchain.repeats import with_duplicates_marked
from dalsegno.integrations.langchain.replies import as_request, check_message, format_specs
from dalsegno.integrations.langchain.streams import Chunks, handlers
from dalsegno.integrations.langchain.transcript import (
    format_error,
    labelled,
)
from dalsegno.models import Reply
from dalsegno.models.checks import without_thinking
from dalsegno.models.langchain import LangChainModel
from dalsegno.models.langchain_clients import ModelCopy, options_of
from dalsegno.models.langchain_replies import classifying_broken_replies
from dalsegno.models.langchain_streams import with_stream_usage
from dalsegno.recovery import Recovery
from dalsegno.recovery.breaker import CircuitBreaker
from dalsegno.recovery.ladder import Diagnosis, Rung
from dalsegno.runtime.threads import call_within

Response = ModelResponse[Any]

_MAX_MODELS = 16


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
            if problem := unknown_keys(format_specs(request)[0], str(reply.text)):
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
    reply = labelled(reply_in(response), loop_warning=True) if turn.has_loop_warning else reply_in(response)
    reply, answers = sent_back(reply, response, turn.history.messages, turn.request)
    return ModelResponse([reply]) if answers else with_reply(response, reply), answers


def reply_in(response: Response) -> AIMessage:
    replies = (each for each in reversed(response.result) if isinstance(each, AIMessage))
    return next(replies, None) or AIMessage("")


def with_reply(response: Response, reply: AIMessage) -> Response:
    original = reply_in(response)
    result = [reply if each is original else each for each in response.result]
    return ModelResponse(result, response.structured_response)


def _gave_up(failure: Failure, account: str, rungs: Sequence[ModelRung]) -> TaskExecutionError:
    for rung in rungs:
        if (
            rung.name == failure.source
            and rung.unparsed is not None
            and failure.kind is Kind.MALFORMED_OUTPUT
        ):
            return format_error(account, rung.unparsed)
    return AgentExecutionError(failure, account, advice(failure))
