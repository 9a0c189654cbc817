"""Make the requests of an OpenAI or Anthropic client steps of a workflow, in a loop of one's own."""

from dalsegno.integrations.clients.wrapping import wrap

__all__ = ["wrap"]
