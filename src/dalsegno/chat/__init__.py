"""Conversations: each message is a run that sees its thread's earlier ones."""

from dalsegno.chat.chat import Chat
from dalsegno.chat.history import ChatMessage

__all__ = ["Chat", "ChatMessage"]
