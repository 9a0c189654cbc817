"""Refuse the options with which a replay could repeat an effect, or miss a reply."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import BatchModelRequests
from pydantic_ai.models import Model, ModelRequestParameters

from dalsegno.validation import Validator

_ONLY_LISTS_TOOLS = "tool_search"


def check_capabilities(ctx: RunContext[Any]) -> None:
    with Validator() as problems:
        if any(isinstance(each, BatchModelRequests) for each in ctx.capabilities.values()):
            problems.add(
                "BatchModelRequests sends requests past the journal, so a replay would pay for them again. "
                "Take it off an agent that has Durability."
            )


def check_request(
    model: Model, settings: Mapping[str, Any], wanted: ModelRequestParameters, idempotent: Collection[str]
) -> None:
    with Validator() as problems:
        for option in (name for name, value in settings.items() if value):
            if option.endswith("_conversation_id"):
                problems.add(
                    f"With {option}, the provider would add each retry and each rejected reply to its "
                    "conversation. Remove the setting, and pass message_history."
                )
            elif option.endswith("_background"):
                problems.add(
                    f"With {option}, a retry would start a second job beside the first. Remove the setting."
                )
        for name in _provider_run_tools(model, settings, wanted, idempotent):
            problems.add(
                f"The provider runs the tool {name!r}, so a retry of the request would run it again. If that "
                f"is harmless, write Durability(idempotent=[{name!r}]). If not, make it a function tool."
            )


def _provider_run_tools(
    model: Model, settings: Mapping[str, Any], wanted: ModelRequestParameters, idempotent: Collection[str]
) -> list[str]:
    names = [
        str(tool.get("type"))
        for option, tools in settings.items()
        if option.endswith("_native_tools")
        for tool in tools or ()
    ]
    if any(tool.kind != _ONLY_LISTS_TOOLS for tool in wanted.native_tools):
        resolved = model.prepare_request(None, wanted)[1]  # a local tool may stand in for one
        names += [tool.unique_id for tool in resolved.native_tools if type(tool).__name__ not in idempotent]
    return [name for name in names if name not in idempotent and name != _ONLY_LISTS_TOOLS]
