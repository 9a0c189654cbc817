"""One request that the SDK makes of a model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from agents import AgentOutputSchemaBase, FunctionTool, Handoff, ModelSettings, ModelTracing

from dalsegno.models import Message, Request, ToolCall, ToolSchema
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.models.sdk_clients import copy_with
from dalsegno.workflows.external import fingerprint, is_broken, key_data

# These do not shape the reply. They hold credentials, or what the SDK makes up for each run.
_UNKEYED = ("extra_headers", "headers", "authorization", "prompt_cache_key", "retry", "timeout")


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `Model.get_response`."""

    system_instructions: str | None
    input: str | list[Any]
    model_settings: ModelSettings
    tools: list[Any]
    output_schema: AgentOutputSchemaBase | None
    handoffs: list[Handoff[Any, Any]]
    tracing: ModelTracing
    previous_response_id: str | None = None
    conversation_id: str | None = None
    prompt: Any = None

    @property
    def items(self) -> list[Any]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def typed_output(self) -> AgentOutputSchemaBase | None:
        return (
            None if self.output_schema is None or self.output_schema.is_plain_text() else self.output_schema
        )

    def corrected(self, correction: str) -> ModelRequest:
        follows_result = any(item.get("type") == "function_call_output" for item in self.items[-1:])
        between = [{"role": "assistant", "content": NO_ANSWER}] if follows_result else []
        return replace(self, input=[*self.items, *between, {"role": "user", "content": correction}])

    def as_sent(self) -> ModelRequest:
        """Ask for a stream's usage. Replace arguments that are not JSON, which servers reject."""
        items = [{**item, "arguments": "{}"} if _is_broken_call(item) else item for item in self.items]
        settings = self.model_settings
        if settings.include_usage is None:
            settings = copy_with(settings, include_usage=True)
        return replace(self, input=items, model_settings=settings)

    def key(self) -> object:
        """Every id in the input comes from a recorded reply, so a replay has the same ones."""
        parts = [
            self.system_instructions,
            fingerprint(self.items),
            _keyed(vars(self.model_settings)),
            [[tool.name, tool.description, tool.parameters] for tool in self._schemas()],
            [_keyed(vars(tool)) for tool in self.tools if not isinstance(tool, FunctionTool)],
            self.typed_output and self.typed_output.json_schema(),
            self.previous_response_id,
            self.prompt,
        ]
        return key_data(parts)

    def for_checks(self) -> Request:
        settings = self.model_settings
        own = {"max_tokens": settings.max_tokens, "context_management": settings.context_management}
        own["context_management"] = own["context_management"] or settings.truncation == "auto" or None
        own = {name: value for name, value in own.items() if value}
        return Request(
            self.system_instructions or "",
            _messages(self.items),
            self._schemas(),
            output_schema=self.typed_output.json_schema() if self.typed_output else None,
            settings={**own, "extra_body": settings.extra_body or {}, **(settings.extra_args or {})},
        )

    def _schemas(self) -> tuple[ToolSchema, ...]:
        tools = (
            ToolSchema(tool.name, tool.description, tool.params_json_schema)
            if isinstance(tool, FunctionTool)
            else ToolSchema(tool.name, "", {})
            for tool in self.tools
        )
        handoffs = (ToolSchema(h.tool_name, h.tool_description, h.input_json_schema) for h in self.handoffs)
        return (*tools, *handoffs)


def _is_broken_call(item: dict[str, Any]) -> bool:
    return item.get("type") == "function_call" and is_broken(item["arguments"])


def _keyed(options: dict[str, Any]) -> dict[str, Any]:
    kept = {
        name: _keyed(value) or None if isinstance(value, dict) else value
        for name, value in options.items()
        if name not in _UNKEYED and not name.startswith("_agent")
    }
    return {name: value for name, value in kept.items() if value is not None}


def _messages(items: list[Any]) -> tuple[Message, ...]:
    messages: list[Message] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "function_call":
            call = ToolCall(item["call_id"], item["name"], item["arguments"])
            turn = (
                messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant", "")
            )
            messages.append(Message("assistant", turn.text, (*turn.tool_calls, call)))
        elif kind == "function_call_output":
            messages.append(Message("tool", _text(item["output"]), tool_call_id=item["call_id"]))
        elif kind == "message":
            is_reply = item.get("role") == "assistant"
            messages.append(Message("assistant" if is_reply else "user", _text(item.get("content") or "")))
    return tuple(messages)


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
