"""A LangChain chat model as a `Model`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from dalsegno.failures import Failure, Kind
from dalsegno.files import File
from dalsegno.models import langchain_clients as clients
from dalsegno.models.addresses import AddressedModel, ModelAddress
from dalsegno.models.base import UNREPORTED, Message, OnText, Reply, Request
from dalsegno.models.formats.attachments import base64_of, files_of
from dalsegno.models.formats.base import usage_of
from dalsegno.models.formats.chat import function_tool
from dalsegno.models.formats.values import as_object, as_string
from dalsegno.models.history import MISTRAL_ID, PLAIN_ID, HistoryNormalizer
from dalsegno.models.langchain_replies import classifying_broken_replies, reply_from_message, with_text
from dalsegno.models.langchain_streams import read_in_thread, read_on_loop, with_stream_usage
from dalsegno.models.pricing import Tokens
from dalsegno.models.settings import token_limit
from dalsegno.models.surrogates import clean_data, clean_text
from dalsegno.outputs import Usage
from dalsegno.runtime.threads import in_thread

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage, BaseMessage, UsageMetadata


class LangChainModel(AddressedModel):
    """The adapter that an `Agent` wraps around a LangChain chat model."""

    timeout = clients.TIMEOUT

    def __init__(self, chat_model: Any) -> None:
        self.chat_model = chat_model
        self.name = clients.name_of(chat_model)

    def prepare(self) -> None:
        clients.hide_keys(self.chat_model)
        _ = self.address  # which loads the prices

    async def complete(self, request: Request) -> Reply:
        if clients.option_of(self.chat_model, "streaming") is True and not self._has_choices(request):
            return await self.stream(request, lambda _: None)  # `invoke` would mend broken arguments
        model, messages = self._bound(request), self._conversation(request)
        with classifying_broken_replies():
            if _is_async_only(self.chat_model):
                message = await model.ainvoke(messages)
            else:  # an async client is tied to the first loop that used it, and each run may have its own
                message = await in_thread(model.invoke, messages)
        return self._reply(message, request)

    async def stream(self, request: Request, on_text: OnText) -> Reply:
        if self._has_choices(request):  # LangChain would mix their chunks
            return await self.complete(request)
        model, messages = with_stream_usage(self._bound(request)), self._conversation(request)
        read = read_on_loop if _is_async_only(self.chat_model) else read_in_thread
        with classifying_broken_replies():
            return self._reply(await read(model, messages, on_text), request)

    @cached_property
    def address(self) -> ModelAddress:  # type: ignore[override]
        return clients.address_of(self.chat_model, self.name)

    def __repr__(self) -> str:
        return f"<LangChainModel {self.name}>"

    @property
    def _origin(self) -> str:
        return f"langchain:{self.name}"

    def _has_choices(self, request: Request) -> bool:
        return request.settings.get("n", clients.option_of(self.chat_model, "n")) not in (None, 1)

    def _conversation(self, request: Request) -> list[BaseMessage]:
        profile = clients.option_of(self.chat_model, "profile") or {}
        for file in files_of(request):
            if profile.get("image_inputs" if file.is_image else "pdf_inputs") is False:
                problem = f"This model's LangChain profile says that it takes no {file.media_type}"
                raise Failure(Kind.BAD_REQUEST, f"{problem}, so it can't read {file.name!r}.")
        valid_id = MISTRAL_ID if "mistral" in self.name.lower() else PLAIN_ID
        history = HistoryNormalizer(valid_id, self._origin).normalize(request.messages)
        return _messages(request.system, history)

    def read(self, message: AIMessage) -> Reply:
        """Read one of this model's replies, with its cost."""
        return reply_from_message(message, self._usage(message))

    def _reply(self, message: AIMessage, request: Request) -> Reply:
        return replace(
            self.read(message),
            provider_data=self._provider_data(message),
            max_tokens=token_limit(clients.settings_of(self.chat_model, request.settings)),
        )

    def _bound(self, request: Request) -> Any:
        model = clients.without_retries(self.chat_model, is_async=_is_async_only(self.chat_model))
        settings = {**getattr(model, "kwargs", {}), **request.settings}  # `bind_tools` forgets a `bind`
        # Some providers refuse a history that mentions unlisted tools. The engine runs no withheld one.
        if tools := request.tools or request.withheld_tools:
            try:
                model = model.bind_tools([function_tool(each) for each in tools])
            except NotImplementedError:
                raise Failure(Kind.BAD_REQUEST, "This LangChain model can't call tools.") from None
        return model.bind(**settings)

    def _provider_data(self, message: AIMessage) -> dict[str, Any] | None:
        """Collect thinking blocks and signatures, which each integration keeps in a different place."""
        extras = {
            k: v for k, v in message.additional_kwargs.items() if v and k not in ("tool_calls", "parsed")
        }
        if message.invalid_tool_calls or (isinstance(message.content, str) and not extras):
            return None
        about = {
            k: v for k, v in message.response_metadata.items() if k in ("model_provider", "output_version")
        }
        kept = {"content": message.content, "additional_kwargs": extras, "response_metadata": about}
        data = to_jsonable_python(clean_data(kept), bytes_mode="base64", fallback=str)
        return {"origin": self._origin, "message": data, "ids": [call["id"] for call in message.tool_calls]}

    def _usage(self, message: AIMessage) -> Usage:
        counts = message.usage_metadata
        if not counts or not counts["input_tokens"]:
            return UNREPORTED
        return usage_of(_count(counts, message.response_metadata), self.address.tariff)


def _count(counts: UsageMetadata, metadata: Mapping[str, Any]) -> Tokens:
    details: Mapping[str, Any] = counts.get("input_token_details", {})

    def total(*endings: str) -> int:
        return sum(count or 0 for name, count in details.items() if name.endswith(endings))

    # ChatOpenAI puts the service tier before these names, and ChatAnthropic splits writes by lifetime.
    written = total("_5m_input_tokens", "_1h_input_tokens") or total("cache_creation")
    cached = total("cache_read"), written, total("_1h_input_tokens")
    tier = as_string(metadata.get("service_tier"))
    speed = as_string(as_object(metadata.get("usage")).get("speed"))
    return Tokens(counts["input_tokens"], counts["output_tokens"], *cached, tier, speed)


def _is_async_only(model: object) -> bool:
    """ChatOpenAI has no sync client when its key comes from an async function."""
    return getattr(model, "root_client", True) is None and bool(getattr(model, "root_async_client", None))


def _messages(system: str, history: list[Message]) -> list[BaseMessage]:
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

    messages: list[BaseMessage] = [SystemMessage(clean_text(system))] if system.strip() else []
    names: dict[str | None, str] = {}
    attached: list[Any] = []
    for turn, following in zip_longest(history, history[1:]):
        text = clean_text(turn.text)
        if turn.role == "user":
            blocks: list[Any] = [*map(_file_block, turn.files), _text_block(text)]
            messages.append(HumanMessage(blocks if turn.files else text))
        elif turn.role == "tool":
            name, status = names.get(turn.tool_call_id), "error" if turn.is_error else "success"
            messages.append(ToolMessage(text, tool_call_id=turn.tool_call_id, name=name, status=status))
            # Many providers take only text in a tool's message, so the files follow the last of the results.
            for file in turn.files:
                label = f"{file.name}, from the result of {name} (call {turn.tool_call_id}):"
                attached += [_text_block(clean_text(label)), _file_block(file)]
            if attached and not (following and following.role == "tool"):
                messages.append(HumanMessage(attached))
                attached = []
        else:
            names = {call.id: call.name for call in turn.tool_calls}
            calls = [{"id": c.id, "name": c.name, "args": json.loads(c.arguments)} for c in turn.tool_calls]
            kept = turn.provider_data or {}
            # Content blocks name their calls by id, so they are of no use once a call has been renamed.
            fields = kept["message"] if kept.get("ids") == list(names) else {"content": text}
            message = AIMessage(**fields, tool_calls=calls)
            if message.text != text and (text or message.text.strip()):  # its thinking has been taken out
                message.content = with_text(message.content, text)
            messages.append(message)
    return messages


def _text_block(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _file_block(file: File) -> dict[str, Any]:
    data = {"base64": base64_of(file), "mime_type": file.media_type}
    if file.is_image:
        return {"type": "image", **data}
    return {"type": "file", **data, "extras": {"filename": clean_text(file.name)}}
