"""Inspect a LangChain chat model for its name, its keys, and SDK clients that retry by themselves.

LangChain has no common interface for these, so they are found by their shape.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from operator import is_
from typing import Any, TypeVar

from pydantic import BaseModel, SecretStr

from dalsegno.failures import register_secret
from dalsegno.models.addresses import ModelAddress, model_address
from dalsegno.models.sdk_clients import for_one_attempt
from dalsegno.models.settings import TOKEN_LIMITS
from dalsegno.runtime.records import with_fields

_T = TypeVar("_T")

TIMEOUT = 600.0

_LAZY_CLIENTS = ("_client", "_async_client")  # ChatAnthropic builds these on first use


def is_chat_model(model: object) -> bool:
    """Whether this is a LangChain chat model, or one with `bind` or `with_config` applied."""
    return _is_a(_core(model), "BaseChatModel")


def wrapped_models(model: Any) -> list[Any]:
    """The models inside `with_retry` and `with_fallbacks`, in the order that LangChain would try them."""
    if _is_a(model, "RunnableWithFallbacks"):
        return [each for inner in model.runnables for each in wrapped_models(inner)]
    return wrapped_models(model.bound) if _is_a(model, "RunnableRetry") else [model]


def name_of(model: object) -> str:
    """Return `provider:model`, or the class name if the model does not report one."""
    core, params = _core(model), {}
    with suppress(Exception):
        params = core._get_ls_params()
    name = params.get("ls_model_name")
    return f"{params.get('ls_provider')}:{name}" if name else type(core).__name__


def address_of(model: object, name: str) -> ModelAddress:
    """`name` is from `name_of`."""
    provider, _, model_id = name.partition(":")
    for client in _sdk_clients(model):
        return model_address(provider, model_id, client.base_url, getattr(client, "api_key", None))
    aws: Any = _parts(_core(model)).get("client")
    if _is_a(aws, "BaseClient") and hasattr(aws, "meta"):  # botocore's, whose key is not known
        return replace(model_address(provider, model_id, aws.meta.endpoint_url, None), endpoint=None)
    return model_address(provider, model_id, None, None) if model_id else ModelAddress()


def settings_of(model: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a reply is checked against: the model's own, its bound ones, then `given`."""
    core = _core(model)
    own = {name: _field(core, name) for name in (*TOKEN_LIMITS, "context_management", "extra_body")}
    bound = getattr(model, "kwargs", {}) if model is not core else {}
    layers = (own, getattr(core, "model_kwargs", None) or {}, bound, given)
    return {name: value for layer in layers for name, value in layer.items() if value is not None}


def options_of(model: object, names: Iterable[str]) -> list[Any]:
    """Return for each name a bound argument, else the model's field of that name, else `None`."""
    core = _core(model)
    bound = getattr(model, "kwargs", {}) if model is not core else {}
    return [bound.get(name, _field(core, name)) for name in names]


def option_of(model: object, name: str) -> Any:
    return options_of(model, [name])[0]


def hide_keys(model: object) -> None:
    for part in _parts(_core(model)).values():
        if isinstance(part, SecretStr):
            register_secret(part.get_secret_value())
    for client in _sdk_clients(model):
        register_secret(getattr(client, "api_key", None))


class ModelCopy:
    """Keeps a model's copy for one attempt, since making one and first calling it take a millisecond."""

    def __init__(self, model: Any) -> None:
        self._model, self._clients = model, _sdk_clients(model)
        self._fields = self._fields_now()
        self._latest: tuple[list[Any], Any] | None = None

    @property
    def is_current(self) -> bool:
        """Whether nobody has set a field of the model, or its client's key or address."""
        now = self._fields_now()
        return len(now) == len(self._fields) and all(map(is_, now, self._fields))

    def get(self, *, is_async: bool) -> Any:
        twins = [_without_retries(client, is_async) for client in self._clients]
        latest = self._latest
        if not (latest and twins and latest[0] == twins):
            hide_keys(self._model)
            latest = self._latest = twins, without_retries(self._model, is_async=is_async)
        return latest[1]

    def _fields_now(self) -> list[object]:
        layers = (self._model, _core(self._model))
        private = (getattr(each, "__pydantic_private__", None) or {} for each in layers)
        fields = [*chain.from_iterable(each.values() for each in (*map(vars, layers), *private))]
        return fields + [
            getattr(each, name, None) for each in self._clients for name in ("api_key", "base_url")
        ]


def without_retries(model: _T, *, is_async: bool) -> _T:
    """A model that makes one request per call. It shares the connections of `model`, which stays as it is.

    Args:
        is_async: It will be awaited on the running event loop, and not called in a thread.
    """
    if not isinstance(model, BaseModel):
        return model
    parts = _parts(model)
    if _is_a(model, "RunnableBinding"):
        return model.model_copy(update={"bound": without_retries(parts["bound"], is_async=is_async)})
    twins = ((name, _without_retries(part, is_async)) for name, part in parts.items())
    changes = {name: twin for name, twin in twins if twin is not None}
    if "max_retries" in parts:
        # Google's integrations count attempts, and read 0 as "the default".
        changes["max_retries"] = int(type(model).__module__.startswith("langchain_google"))
    if not changes:
        return model  # a copy would lose what a stateful model remembers
    copy = model.model_copy()
    private = copy.__pydantic_private__ or {}
    for name, value in changes.items():
        (private if name in private else vars(copy))[name] = value
    if type(model) is getattr(sys.modules.get("langchain_openai"), "ChatOpenAI", None):
        from dalsegno.models.langchain_chat_openai import ChatOpenAI

        object.__setattr__(copy, "__class__", ChatOpenAI)
    return copy


def _without_retries(part: Any, is_async: bool) -> object:
    """Return a copy that does not retry, if `part` is a client."""
    if _is_sdk_client(part):
        is_idle = not is_async and _is_a(part, "AsyncAPIClient")
        return part if is_idle else for_one_attempt(part, timeout=part.timeout or TIMEOUT)
    if _is_a(part, "SyncAPIResource", "AsyncAPIResource") and _is_sdk_client(part._client):
        client: Any = _without_retries(part._client, is_async)
        is_chat = type(part).__module__.startswith("openai.resources.chat.completions")
        return client.chat.completions if is_chat else type(part)(client)
    if _is_a(part, "BaseClient") and hasattr(getattr(part, "_endpoint", None), "_needs_retry"):
        # botocore fixes a client's retries when it is built, and offers no copy.
        return with_fields(part, _endpoint=with_fields(part._endpoint, _needs_retry=lambda *_, **__: False))
    return None


def _sdk_clients(model: object) -> list[Any]:
    return [part for part in _parts(_core(model)).values() if _is_sdk_client(part)]


def _is_sdk_client(part: object) -> bool:
    return _is_a(part, "SyncAPIClient", "AsyncAPIClient") and hasattr(part, "with_options")


def _parts(model: object) -> dict[str, Any]:
    if not isinstance(model, BaseModel):
        return {}
    lazy = [name for name in _LAZY_CLIENTS if isinstance(getattr(type(model), name, None), cached_property)]
    parts = {name: getattr(model, name) for name in lazy} | vars(model) | (model.__pydantic_private__ or {})
    return {name: part for name, part in parts.items() if part is not None or name == "max_retries"}


def _core(model: Any) -> Any:
    return _core(model.bound) if _is_a(model, "RunnableBinding") else model


def _field(model: object, name: str) -> Any:
    """A missing attribute is slow on pydantic's models."""
    kind: type = type(model)
    return getattr(model, name, None) if name in _attributes(kind) else vars(model).get(name)


@lru_cache(maxsize=512)
def _attributes(kind: type) -> frozenset[str]:
    return frozenset(dir(kind))


def _is_a(value: object, *class_names: str) -> bool:
    kind: type = type(value)
    return not _class_names(kind).isdisjoint(class_names)


@lru_cache(maxsize=512)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(cls.__name__ for cls in kind.__mro__)
