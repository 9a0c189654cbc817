"""Look inside the user's model, and make the copies that a step needs. The model itself stays as it is."""

from __future__ import annotations

from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from dalsegno.models.sdk_clients import copy_with, for_one_attempt, for_this_loop


def alternatives(model: Model) -> list[Model]:
    """Split a `FallbackModel` into copies with one model each, which keep its wrappers and `fallback_on`."""
    if isinstance(model, FallbackModel):
        return [copy_with(model, models=[each]) for inner in model.models for each in alternatives(inner)]
    if isinstance(model, WrapperModel) and (inner := alternatives(model.wrapped))[0] is not model.wrapped:
        return [copy_with(model, wrapped=each) for each in inner]
    return [model]


def innermost(model: Model) -> Model:
    if isinstance(model, FallbackModel):
        return innermost(model.models[0])
    return innermost(model.wrapped) if isinstance(model, WrapperModel) else model


def on_this_loop(model: Model) -> Model:
    """Return one of the `alternatives` with an HTTP client that works on the running event loop."""
    model._refresh_http_client()  # the framework does this at the start of a run, unless the run is durable
    core = innermost(model)
    sdk = core.provider and core.provider.client
    http = getattr(sdk, "_client", None)
    if for_this_loop(http) is http:
        return model
    provider = copy_with(core.provider, _client=for_one_attempt(sdk))
    return _around(copy_with(core, _provider=provider), model)


def _around(core: Model, model: Model) -> Model:
    if isinstance(model, FallbackModel):
        return copy_with(model, models=[_around(core, model.models[0])])
    return copy_with(model, wrapped=_around(core, model.wrapped)) if isinstance(model, WrapperModel) else core
