"""Chat models: the interface, and adapters for the providers. No SDK is imported until one is used."""

from dalsegno.models.anthropic import AnthropicModel
from dalsegno.models.base import Finish, Message, Model, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.names import resolve_model
from dalsegno.models.openai import OpenAIModel
from dalsegno.models.pricing import Price

__all__ = [
    "AnthropicModel",
    "Finish",
    "Message",
    "Model",
    "OpenAIModel",
    "Price",
    "Reply",
    "Request",
    "ToolCall",
    "ToolSchema",
    "resolve_model",
]
