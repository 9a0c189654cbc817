"""Chat models: the interface, and adapters for the providers."""

from dalsegno.models.base import Finish, Message, Model, Reply, Request, ToolCall, ToolSchema

__all__ = ["Finish", "Message", "Model", "Reply", "Request", "ToolCall", "ToolSchema"]
