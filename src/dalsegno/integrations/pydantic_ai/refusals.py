"""Refuse the options with which a replay could repeat an effect or miss a reply, and a misread output."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities import BatchModelRequests
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputContext
from pydantic_core import from_json, to_json

from dalsegno.errors import ValidationError
from dalsegno.models.sdk_clients import retrying_transports
from dalsegno.spec.unknown_keys import UnknownKeys
from dalsegno.validation import Validator

_ONLY_LISTS_TOOLS = "tool_search"
# Where the SDKs that can't copy their client keep its HTTP client.
_HTTP_CLIENTS = {
    "google": attrgetter("_api_client._async_httpx_client"),
    "mistralai": attrgetter("sdk_configuration.async_client"),
    "cohere": attrgetter("_client_wrapper.httpx_client.httpx_client"),
}


def check_capabilities(ctx: RunContext[Any]) -> None:
    with Validator() as problems:
        if any(isinstance(each, BatchModelRequests) for each in ctx.capabilities.values()):
            problems.add(
                "BatchModelRequests sends requests past the journal, so a replay would pay for them again. "
                "Take it off an agent that has Durability."
            )


def check_transport(model: Model) -> None:
    sdk = model.provider and model.provider.client
    http_of = _HTTP_CLIENTS.get(type(sdk).__module__.partition(".")[0])
    if found := http_of and retrying_transports(http_of(sdk)):
        raise ValidationError(
            f"The retries of the {type(found[0]).__name__} under {model.model_id} would multiply with "
            "dalsegno's. Take it off the provider's http_client, and set the workflow's recovery= instead."
        )


def check_request(
    model: Model, settings: Mapping[str, Any], wanted: ModelRequestParameters, idempotent: Collection[str]
) -> None:
    if not (settings or wanted.native_tools):
        return
    if isinstance(body := settings.get("extra_body"), Mapping):
        settings = {**settings, **{f"extra_body.{name}": value for name, value in body.items()}}
    with Validator() as problems:
        for option in (name for name, value in settings.items() if value):
            if option.endswith(("_conversation_id", ".conversation")):
                problems.add(
                    f"With {option}, the provider would add each retry and each rejected reply to its "
                    "conversation. Remove the setting, and pass message_history."
                )
            elif option.endswith(("_background", ".background")):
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


def check_keys(output: str | dict[str, Any], context: OutputContext) -> None:
    """Send back a valid output if its type ignored a key, and gave a field its default."""
    if context.object_def is None or context.has_function:
        return
    unknown, output_type = [], cast(Any, context.output_type)
    with suppress(Exception):  # a validator may need the run's context, and the framework has passed it
        data = output
        if isinstance(data, str):  # which may be in a code block
            data = from_json(data[data.find("{") : data.rfind("}") + 1])
        if key := context.tool_def and context.tool_def.outer_typed_dict_key:
            data = dict(data)[key]
        unknown = _unknown_keys(output_type).find(to_json(data).decode())
    if unknown:
        keys = ", ".join(key[:80] for key in unknown[:10])
        raise ModelRetry(
            f"The output has keys that the schema does not ({keys}), and leaves out some that it does."
        )


@lru_cache(maxsize=256)
def _unknown_keys(output_type: Any) -> UnknownKeys:
    return UnknownKeys(TypeAdapter(output_type).core_schema)
