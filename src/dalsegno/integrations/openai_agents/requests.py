"""One request that the SDK makes of a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from agents import AgentOutputSchemaBase, FunctionTool, Handoff, ModelSettings, ModelTracing

from dalsegno.engine.requests.notes import given
from dalsegno.integrations.openai_agents.history import History
from dalsegno.models import Request, ToolSchema
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.models.surrogates import clean_data
from dalsegno.runtime.records import with_fields
from dalsegno.workflows.external import key_data

# These do not shape the reply. They hold credentials, or what the SDK makes up for each run.
_UNKEYED = ("extra_headers", "headers", "authorization", "prompt_cache_key", "retry", "timeout")


@dataclass(frozen=True)
class ModelRequest:
    """The arguments of `Model.get_response`."""

    system_instructions: str | None
    input: Any
    model_settings: ModelSettings
    tools: list[Any]
    output_schema: AgentOutputSchemaBase | None
    handoffs: list[Handoff[Any, Any]]
    tracing: ModelTracing
    previous_response_id: str | None = None
    conversation_id: str | None = None
    prompt: Any = None

    @property
    def typed_output(self) -> AgentOutputSchemaBase | None:
        return (
            None if self.output_schema is None or self.output_schema.is_plain_text() else self.output_schema
        )

    def as_sent(self, history: History) -> ModelRequest:
        """Ask for a stream's usage."""
        settings, system = self.model_settings, clean_data(self.system_instructions)
        if settings.include_usage is None:
            settings = with_fields(settings, include_usage=True)
        return with_fields(self, system_instructions=system, input=[*history.items], model_settings=settings)

    def corrected(self, correction: str) -> ModelRequest:
        follows_result = any(item.get("type") == "function_call_output" for item in self.input[-1:])
        between = [{"role": "assistant", "content": NO_ANSWER}] if follows_result else []
        return with_fields(self, input=[*self.input, *between, {"role": "user", "content": correction}])

    def for_checks(self, history: History) -> Request:
        settings = self.model_settings
        is_shortened = settings.context_management or settings.truncation == "auto"
        own = given(max_tokens=settings.max_tokens, context_management=is_shortened)
        tools = (
            ToolSchema(tool.name, tool.description, tool.params_json_schema)
            if isinstance(tool, FunctionTool)
            else ToolSchema(tool.name, "", {})
            for tool in self.tools
        )
        handoffs = (ToolSchema(h.tool_name, h.tool_description, h.input_json_schema) for h in self.handoffs)
        return Request(
            self.system_instructions or "",
            tuple(history.messages),
            (*tools, *handoffs),
            output_schema=self.typed_output.json_schema() if self.typed_output else None,
            settings={**own, "extra_body": settings.extra_body or {}, **(settings.extra_args or {})},
        )

    def key(self, history: History, checked: Request) -> object:
        """Every id in the input comes from a recorded reply, so a replay has the same ones."""
        parts = [
            self.system_instructions,
            history.fingerprint.text(),
            _keyed(vars(self.model_settings)),
            [[tool.name, tool.description, tool.parameters] for tool in checked.tools],
            [_keyed(vars(tool)) for tool in self.tools if not isinstance(tool, FunctionTool)],
            checked.output_schema,
            self.previous_response_id,
            self.prompt,
        ]
        return key_data(parts)


def _keyed(options: dict[str, Any]) -> dict[str, Any]:
    kept = {
        name: _keyed(value) or None if isinstance(value, dict) else value
        for name, value in options.items()
        if value is not None and name not in _UNKEYED and not name.startswith("_agent")
    }
    return {name: value for name, value in kept.items() if value is not None}
