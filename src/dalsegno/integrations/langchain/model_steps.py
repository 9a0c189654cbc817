"""Make a model call of a LangChain agent a step of a workflow."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain.agents.structured_output import OutputToolBinding, ProviderStrategyBinding
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool

from dalsegno.errors import AgentExecutionError, ValidationError
from dalsegno.failures import Failure, classify
from dalsegno.integrations.langchain.model_calls import ModelRung, Response, reply_in, with_reply
from dalsegno.integrations.langchain.packing import pack, unpack
from dalsegno.integrations.langchain.replies import format_specs
from dalsegno.integrations.langchain.streams import StreamedText
from dalsegno.integrations.langchain.transcript import format_error, labelled
from dalsegno.models import Finish, Reply, ToolSchema
from dalsegno.models import langchain_clients as clients
from dalsegno.models.base import OnText
from dalsegno.recovery import Recovery
from dalsegno.runtime.records import with_fields
from dalsegno.spec.langchain_tools import parameters_of
from dalsegno.workflows.external import ExternalModel, ModelCall, Session, key_data

_MISSED_FORMAT = "The reply misses response_format."
_SAMPLING = ("temperature", "top_p", "top_k", "seed", "stop", "reasoning", "reasoning_effort", "thinking")


class _Sender(ExternalModel):
    """Gives the engine each of a rung's replies, also a rejected one, which has been paid for."""

    def __init__(self, rung: ModelRung, text: StreamedText, *, is_fallback: bool) -> None:
        self.name, self.timeout = rung.name, rung.turn.timeout
        self._rung, self._text, self._is_fallback = rung, text, is_fallback
        self.address = rung.model.address

    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        """The rung adds its own correction, which also covers the response format."""
        rung = self._rung
        try:
            response = await rung.answer(self._text.attempt(on_text))
        except Exception as error:
            self._text.delivered.note_failure(failure := classify(error))
            if rung.received is None or not isinstance(error, Failure):
                raise
            if rung.unparsed is not None:
                missed = f"{_MISSED_FORMAT} {failure.message}"
                failure = failure.replace(message=missed, partial_text=rung.unparsed)
            return replace(rung.received, finish=Finish.MALFORMED, failure=failure)
        data: dict[str, Any] = {
            "messages": pack([_without_parsed(each) for each in response.result]),
            "is_structured": response.structured_response is not None,
            "fallback": self._is_fallback,
        }
        if self._text.pieces:
            data["pieces"] = self._text.pieces
        assert rung.received
        reply = rung.received
        is_only_media = not (reply.tool_calls or reply.text.strip())
        return with_fields(reply, text="(media)" if is_only_media else reply.text, provider_data=data)


async def ask_in_workflow(
    name: str, session: Session, rungs: Sequence[ModelRung], recovery: Recovery | None
) -> Response:
    """Return the reply as the journal has it, labelled with the name of its session."""
    request, checked, text = (
        rungs[0].turn.request,
        rungs[0].checked_against,
        StreamedText(is_async=rungs[0].turn.is_async),
    )
    formats = [ToolSchema(each.name, "", {}) for each in format_specs(request)]
    call = ModelCall(
        agent=agent_name(),
        request=with_fields(checked, tools=(*checked.tools, *formats)),
        models=[_Sender(rung, text, is_fallback=rung is not rungs[0]) for rung in rungs],
        key=_key(rungs[0]),
        step_tools={tool.name for tool in request.tools if isinstance(tool, BaseTool)},
        system_messages=len([*takewhile(lambda message: message.type == "system", request.messages)]),
        is_held=bool(request.response_format),
        recovery=recovery,
    )
    try:
        data = (await text.recorded(session.host, session.ask(call))).provider_data or {}
    except AgentExecutionError as error:
        if _MISSED_FORMAT not in error.failure.message:
            raise
        missed = format_error(error.problem, error.failure.partial_text or "")
        missed.task_name = error.task_name
        raise missed from None
    response: Response = ModelResponse(unpack(data["messages"]))
    reply = labelled(reply_in(response), fallback=data["fallback"], recovery_path=[], session=name)
    await text.finish(reply, data.get("pieces", []), call.agent)
    structured = _structured(reply, request) if data["is_structured"] else None
    return ModelResponse(with_reply(response, reply).result, structured)


def agent_name() -> str:
    return (var_child_runnable_config.get() or {}).get("metadata", {}).get("lc_agent_name") or "agent"


def check_provider_tools(request: ModelRequest[Any], idempotent: Collection[str]) -> None:
    for tool in request.tools:
        if isinstance(tool, dict) and not _is_function(tool):
            names = [tool[key] for key in ("name", "type") if key in tool] or [*tool]
            if not any(name in idempotent for name in names):
                raise ValidationError(
                    f"The provider runs the tool {names[0]!r}, so no intent can be recorded before it, and a "
                    f"retry would run it again. If that is harmless, say so: idempotent=[{names[0]!r}]."
                )


def _is_function(tool: dict[str, Any]) -> bool:
    return tool.get("type") == "function" or "parameters" in tool or "input_schema" in tool


def _without_parsed(message: BaseMessage) -> BaseMessage:
    """The SDK's own parse of a typed answer says no more than the text."""
    if "parsed" not in message.additional_kwargs:
        return message
    extras = {name: value for name, value in message.additional_kwargs.items() if name != "parsed"}
    return message.model_copy(update={"additional_kwargs": extras})


def _structured(reply: AIMessage, request: ModelRequest[Any]) -> Any:
    specs = {spec.name: spec for spec in format_specs(request)}
    for call in reply.tool_calls:
        if call["name"] in specs:
            return OutputToolBinding.from_schema_spec(specs[call["name"]]).parse(call["args"])
    return ProviderStrategyBinding.from_schema_spec(next(iter(specs.values()))).parse(reply)


def _key(rung: ModelRung) -> Any:
    """Describe the request without its ids."""
    request, model = rung.turn.request, rung.model.chat_model
    key = [
        [rung.name, rung.checked_against.settings, clients.options_of(model, _SAMPLING)],
        [request.system_message and request.system_message.content, rung.turn.history.fingerprint()],
        [
            [tool.name, tool.description, parameters_of(tool)] if isinstance(tool, BaseTool) else tool
            for tool in request.tools
        ],
        [request.tool_choice, [spec.json_schema for spec in format_specs(request)]],
    ]
    return key_data(key)
