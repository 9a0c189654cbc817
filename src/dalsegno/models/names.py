"""Resolve "provider:NAME" to a model."""

from dalsegno.errors import ValidationError
from dalsegno.models.adapter import Adapter
from dalsegno.models.anthropic import AnthropicModel
from dalsegno.models.base import Model
from dalsegno.models.openai import OpenAIModel

_ADAPTERS: dict[str, type[Adapter]] = {"openai": OpenAIModel, "anthropic": AnthropicModel}


def resolve_model(model: object) -> Model:
    """Return the model for "openai:NAME", "anthropic:NAME" or a LangChain chat model.

    Give a LangChain model itself, or what its `bind` returns. `with_retry`, `with_fallbacks` and models that
    are configurable at run time are refused. A copy of it is called with the SDK's retries off, as in
    `RecoveryMiddleware`, and in a thread, where a cancelled request runs on until it ends.

    The agent's `settings` go to that model's `bind`, and an `output_type` is asked for in the prompt only.
    Files are sent as standard content blocks, unless its `profile` rules them out. A stream with no finish
    reason is a failure for `ChatOpenAI`, `ChatAnthropic` and a model with `require_finish_signal=True`.
    """
    if isinstance(model, Model):
        return model
    if not isinstance(model, str):
        from dalsegno.models.langchain import LangChainModel
        from dalsegno.models.langchain_clients import is_chat_model

        if is_chat_model(model):
            return LangChainModel(model)
        raise ValidationError(
            'A model is "openai:NAME", "anthropic:NAME", a LangChain chat model or a dalsegno.models.Model, '
            f"not {type(model).__name__}."
        )
    provider, _, name = (part.strip() for part in model.partition(":"))
    if provider in _ADAPTERS and name:
        return _ADAPTERS[provider](name)
    if provider.startswith(("claude", "gpt")):
        guess = "anthropic" if provider.startswith("claude") else "openai"
        raise ValidationError(f'The model {model!r} names no provider. Write "{guess}:{model}".')
    raise ValidationError(
        f'{model!r} is not a model. Write "openai:NAME" or "anthropic:NAME", or for any other '
        "provider or a local server, pass dalsegno.models.OpenAIModel(NAME, base_url=..., api_key=...)."
    )
