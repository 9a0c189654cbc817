"""A LangChain chat model as a `Model`."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from dalsegno.failures import Failure, Kind
from dalsegno.models import langchain_clients as clients
from dalsegno.models.base import Message, Model, Reply, Request
from dalsegno.models.history import MISTRAL_ID, PLAIN_ID, HistoryNormalizer
from dalsegno.models.langchain_replies import classifying_broken_replies, reply_from_message, with_text
from dalsegno.models.openai import function_tool
from dalsegno.models.pricing import Tariff, Tokens, listed_tariff
from dalsegno.models.settings import token_limit
from dalsegno.models.surrogates import clean_data, clean_text
from dalsegno.outputs import Usage
from dalsegno.runtime.threads import in_thread

if TYPE_CHECKING:
    from langchain_core.messages import AIMessage, BaseMessage, UsageMetadata


class LangChainModel(Model):
    """The adapter that an `Agent` wraps around a LangChain chat model."""

    timeout = clients.TIMEOUT

    def __init__(self, chat_model: Any) -> None:
        self.chat_model = chat_model
        self.name = clients.name_of(chat_model)

    def prepare(self) -> None:
        clients.hide_keys(self.chat_model)
        self._tariff()

    async def complete(self, request: Request) -> Reply:
        valid_id = MISTRAL_ID if "mistral" in self.name.lower() else PLAIN_ID
        history = HistoryNormalizer(valid_id, self._origin).normalize(request.messages)
        model, messages = self._bound(request), _messages(request.system, history)
        with classifying_broken_replies():
            if _is_async_only(self.chat_model):
                message = await model.ainvoke(messages)
            else:  # an async client is tied to the first loop that used it, and each run may have its own
                message = await in_thread(model.invoke, messages)
        return replace(
            reply_from_message(message),
            usage=self._usage(message),
            provider_data=self._provider_data(message),
            max_tokens=token_limit(clients.settings_of(self.chat_model, request.settings)),
        )

    @property
    def endpoint(self) -> Hashable | None:
        return clients.endpoint_of(self.chat_model)

    @property
    def has_price(self) -> bool:
        return self._tariff() is not None

    def __repr__(self) -> str:
        return f"<LangChainModel {self.name}>"

    @property
    def _origin(self) -> str:
        return f"langchain:{self.name}"

    def _bound(self, request: Request) -> Any:
        model = clients.without_retries(self.chat_model)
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
            return Usage(1, None, None, None)
        tokens, tariff = _count(counts), self._tariff()
        return Usage(1, tokens.input, tokens.output, tariff(tokens) if tariff else None)

    def _tariff(self) -> Tariff | None:
        provider, _, model = self.name.partition(":")
        return listed_tariff(model, clients.address_of(self.chat_model), provider) if model else None


def _count(counts: UsageMetadata) -> Tokens:
    details: Mapping[str, Any] = counts.get("input_token_details", {})

    def total(*endings: str) -> int:
        return sum(count or 0 for name, count in details.items() if name.endswith(endings))

    # ChatOpenAI puts the service tier before these names, and ChatAnthropic splits writes by lifetime.
    written = total("_5m_input_tokens", "_1h_input_tokens") or total("cache_creation")
    cached = total("cache_read"), written, total("_1h_input_tokens")
    return Tokens(counts["input_tokens"], counts["output_tokens"], *cached)


def _is_async_only(model: object) -> bool:
    """ChatOpenAI has no sync client when its key comes from an async function."""
    return getattr(model, "root_client", True) is None and bool(getattr(model, "root_async_client", None))


def _messages(system: str, history: list[Message]) -> list[BaseMessage]:
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

    messages: list[BaseMessage] = [SystemMessage(clean_text(system))] if system.strip() else []
    names: dict[str | None, str] = {}
    for turn in history:
        text = clean_text(turn.text)
        if turn.role == "user":
            messages.append(HumanMessage(text))
        elif turn.role == "tool":
            name, status = names.get(turn.tool_call_id), "error" if turn.is_error else "success"
            messages.append(ToolMessage(text, tool_call_id=turn.tool_call_id, name=name, status=status))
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
