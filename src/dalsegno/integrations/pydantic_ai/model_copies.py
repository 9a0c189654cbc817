"""Look inside the user's model, and make the copies that a step needs. The model itself stays as it is."""

from __future__ import annotations

from typing import Any, cast

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from dalsegno.models.sdk_clients import for_one_attempt
from dalsegno.runtime.records import with_fields


def alternatives(model: Model) -> list[Model]:
    """Split a `FallbackModel` into copies with one model each, which keep its wrappers and `fallback_on`."""
    if isinstance(model, FallbackModel):
        return [with_fields(model, models=[each]) for inner in model.models for each in alternatives(inner)]
    if isinstance(model, WrapperModel) and (inner := alternatives(model.wrapped))[0] is not model.wrapped:
        return [with_fields(model, wrapped=each) for each in inner]
    return [model]


def innermost(model: Model) -> Model:
    if isinstance(model, FallbackModel):
        return innermost(model.models[0])
    return innermost(model.wrapped) if isinstance(model, WrapperModel) else model


def for_attempt(model: Model) -> tuple[Model, ModelSettings]:
    """Return one of the `alternatives` for the running event loop, and settings that turn its retries off."""
    model._refresh_http_client()  # the framework does this at the start of a run, unless the run is durable
    core = innermost(model)
    no_retries: ModelSettings = {} if "max_retries" in core.unsupported_settings else {"max_retries": 0}
    sdk: Any = getattr(core, "client", None)
    provider: Any = vars(core).get("_provider")
    if not (hasattr(sdk, "with_options") and provider and sdk is provider.__dict__.get("_client")):
        return model, no_retries
    single = for_one_attempt(sdk)
    _ = core.profile  # it is worked out once for the model, and not again for each copy
    is_users_class = not type(core).__module__.startswith("pydantic_ai.")  # whose state a copy would lose
    if is_users_class and single._client is sdk._client:
        return model, no_retries
    copy: Any = with_fields(core, _provider=with_fields(provider, _client=single))
    if copy.client is single:  # with any number, the framework would copy the client again
        no_retries = cast(ModelSettings, {"max_retries": None})
    return _around(copy, model), no_retries


def _around(core: Model, model: Model) -> Model:
    if isinstance(model, FallbackModel):
        return with_fields(model, models=[_around(core, model.models[0])])
    return (
        with_fields(model, wrapped=_around(core, model.wrapped)) if isinstance(model, WrapperModel) else core
    )
