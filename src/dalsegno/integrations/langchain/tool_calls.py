"""One tool call of a LangChain agent: on the ladder, and never a side effect twice."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.errors import is_invalid_resume

from dalsegno.engine import prompts
from dalsegno.errors import OutcomeUnknownError, ToolExecutionError
from dalsegno.failures import Category, DoubtfulError, Failure, Kind, redact
from dalsegno.integrations.langchain.ladder import LoggedLadder, advice
from dalsegno.integrations.langchain.transcript import labelled
from dalsegno.recovery import Recovery
from dalsegno.recovery.ladder import Diagnosis, Rung, diagnose_tool
from dalsegno.runtime.threads import call_within
from dalsegno.spec.langchain_tools import check_arguments, heeding_refusals, unhandled
from dalsegno.spec.shapes import Misfit

# How LangGraph words any pydantic error, whether it came from the arguments or from inside the tool.
_VALIDATION_ERROR = "Error invoking tool "


class _ToolRung(Rung[Any]):
    def __init__(
        self, request: ToolCallRequest, handler: Callable[..., Any], timeout: float, idempotent: bool
    ) -> None:
        self.name = request.tool_call["name"]
        self._request, self._handler, self._timeout, self._idempotent = request, handler, timeout, idempotent

    async def attempt(self) -> Any:
        tool = self._request.tool
        request = self._request.override(tool=unhandled(tool)) if tool else self._request
        with heeding_refusals(tool):
            result = await call_within(partial(self._handler, request), self._timeout)
        if not isinstance(result, ToolMessage) or result.status != "error":
            return result
        text = str(result.text)
        if tool is None:
            return _mistake(result, "unknown_tool", text)
        try:
            check_arguments(tool, self._request.tool_call["args"])
        except Misfit as misfit:
            return _mistake(result, "arguments", prompts.invalid_arguments(misfit))
        if text.startswith(_VALIDATION_ERROR):
            reason = text.rpartition("with error:")[2].partition("Please fix")[0].strip()
            message = f"A validation failed inside the tool. {reason}".strip()
            raise DoubtfulError(Failure(Kind.MALFORMED_OUTPUT, message))
        raise ValueError(text)  # the tool's own word that it declined

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        if is_invalid_resume(error):  # the caller's answer to an interrupt is wrong, not the tool
            raise error
        return diagnose_tool(error, failure, idempotent=self._idempotent)


async def answer_call(
    request: ToolCallRequest,
    handler: Callable[..., Any],
    recovery: Recovery,
    timeout: float,
    *,
    idempotent: bool,
) -> Any:
    """The tool's result, or a message that tells the model of its failure."""
    ladder: LoggedLadder[Any] = LoggedLadder(recovery)
    outcome = await ladder.result([_ToolRung(request, handler, timeout, idempotent)])
    if not isinstance(outcome, Failure):
        return outcome.value
    call, failure = request.tool_call, outcome
    about: dict[str, Any] = {"tool_name": call["name"], "tool_input": call["args"]}
    if failure.kind is Kind.OUTCOME_UNKNOWN:
        problem = f"{call['name']!r} may or may not have taken effect. {failure.message}"
        raise OutcomeUnknownError(failure, problem, advice(failure), **about)
    is_the_answer = request.tool is not None and request.tool.return_direct
    if failure.category is Category.SEVERE or is_the_answer:
        raise ToolExecutionError(failure, ladder.account(), advice(failure), **about)
    told = ToolMessage(
        prompts.call_failed(failure), tool_call_id=call["id"], name=call["name"], status="error"
    )
    return labelled(told, failure=failure.kind.value, idempotent=idempotent)


def _mistake(result: ToolMessage, kind: str, text: str) -> ToolMessage:
    return labelled(result.model_copy(update={"content": redact(text)}), mistake=kind)
