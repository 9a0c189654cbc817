"""Make a tool call of a LangChain agent a step of the engine."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from langgraph.errors import GraphBubbleUp, ParentCommand, is_invalid_resume

from dalsegno.engine import prompts
from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, Kind
from dalsegno.integrations.langchain import tool_results as results
from dalsegno.integrations.langchain.streams import repeat_tool_events
from dalsegno.integrations.langchain.tool_attempts import PendingCall
from dalsegno.integrations.langchain.transcript import messages_of
from dalsegno.models import ToolCall
from dalsegno.recovery.repeats import RepeatKind
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.interception import interceptor
from dalsegno.spec.langchain_tools import (
    arguments_as_data,
    check_arguments,
    may_update_state,
    parameters_of,
    parse_arguments,
)
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows.external import ExternalTool, PendingStep, Session, ToolOutcome, is_same_data
from dalsegno.workflows.inside_steps import InsideStep


class ToolStep:
    """Describes one call to the engine, and gives the graph its outcome.

    Attributes:
        arguments: As the journal has them. The tool gets the request's own, unless a reviewer edits these.
    """

    def __init__(self, pending: PendingCall, arguments: dict[str, Any]) -> None:
        self.pending, self.arguments, self.has_begun = pending, arguments, False

    def of(self, session: Session) -> PendingStep[ToolOutcome]:
        pending, name = self.pending, self.pending.call["name"]
        tool = ExternalTool(
            name=name,
            invoke=self._ainvoke if pending.is_async else self._invoke,
            parameters=parameters_of(pending.tool),
            check=self._check,
            typed=lambda arguments: parse_arguments(pending.tool, self._whole(arguments)).values,
            declared=pending.options.declared if self._is_called_by_langchain else None,
            options=self.options(),
        )
        call = ToolCall(pending.transcript.id_as_sent(pending.call), name, json.dumps(self.arguments))
        return session.call(call, tool)

    def options(self) -> AnyTool:
        return self.pending.options.as_tool

    @property
    def _is_called_by_langchain(self) -> bool:
        declared = self.pending.options.declared
        return declared is not None and not isinstance(declared.function, ForeignFunction)

    def for_the_graph(self, outcome: ToolOutcome) -> Any:
        pending, call, text = self.pending, self.pending.call, outcome.text
        if outcome.failure:
            return pending.failed(outcome.failure)
        if outcome.is_error:
            return results.answer(call, text, status="error")
        result = results.from_data(outcome.data, call, messages_of(pending.request.state))
        if outcome.is_repeat:  # its updates of the state have been made
            first = results.message_in(result, call["id"])
            said = str(first.text) if first else ""
            told = results.answer(call, said if pending.tool.return_direct else prompts.repeated(said))
            is_duplicate = pending.transcript.is_duplicate(call)
            kind = RepeatKind.DUPLICATE if is_duplicate else RepeatKind.REPEATED
            return results.add_label(told, call, repeat=kind.value)
        if text and (message := results.message_in(result, call["id"])):
            message.content = text
        labels = {"fallback": outcome.used_fallback, "partial": outcome.is_partial}
        return results.add_label(result, call, **{name: True for name in labels if labels[name]})

    def _check(self, arguments: dict[str, Any]) -> None:
        if not is_same_data(arguments, self.arguments):  # the middleware has checked the request's own
            check_arguments(self.pending.tool, self._whole(arguments))

    def _whole(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the request's own value, which may be any object, for each that was not edited."""
        given = self.pending.call["args"]
        if is_same_data(arguments, self.arguments):
            return given
        return {
            k: given.get(k, v) if is_same_data(v, self.arguments.get(k)) else v for k, v in arguments.items()
        }

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        self.begin()
        try:
            attempt = self.pending.attempt(self._whole(arguments))
        except Exception as error:
            return self._after_error(error)
        return self.stored(attempt.result, attempt.returned)

    async def _ainvoke(self, arguments: dict[str, Any]) -> Any:
        self.begin()
        try:
            attempt = await self.pending.aattempt(self._whole(arguments))
        except Exception as error:
            return self._after_error(error)
        return self.stored(attempt.result, attempt.returned)

    def begin(self) -> None:
        """An attempt is about to be made, in a context of its own."""
        self.has_begun = True

    def stored(self, result: object, returned: object) -> Any:
        return results.to_data(result, returned, self.pending.call, messages_of(self.pending.request.state))

    def _after_error(self, error: Exception) -> Any:
        if isinstance(error, GraphBubbleUp) or is_invalid_resume(error):
            return self.paused(error)
        raise error

    def paused(self, signal: Exception) -> Any:
        """Return the result of a call that LangGraph has paused, and will make again from its start."""
        if isinstance(signal, ParentCommand):  # a graph inside the tool has ended, with a word for this one
            return self.stored(replace(signal.args[0], graph=None), None)
        problem = (
            f"The tool {self.pending.call['name']!r} called interrupt(), whose pause a replay can't restore. "
            "Give the tool review=Review(), or ask with flow.review before you run the agent."
        )
        if isinstance(inside := interceptor.get(), InsideStep):
            with suppress(ValidationError):  # it ends the run once this call has been withdrawn
                inside.refuse(problem)
        raise Failure(Kind.BAD_REQUEST, problem)


async def answer_in_workflow(pending: PendingCall, session: Session) -> Any:
    call, step = pending.call, ToolStep(pending, arguments_as_data(pending.call["args"]))
    taking = step.of(session)
    result = step.for_the_graph(outcome := await taking if pending.is_async else taking.wait())
    if outcome.is_settled and may_update_state(pending.tool):
        session.note_undone(f"The call of {call['name']!r} was settled, so any update of the state is lost.")
    if pending.is_async and not (step.has_begun or outcome.is_error or outcome.is_repeat):
        await repeat_tool_events(call, result)
    return results.add_label(result, call, **pending.transcript.edit_of(call))
