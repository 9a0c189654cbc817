"""Make a pydantic-ai agent's model and tool calls steps of a workflow."""

from dalsegno.extras import require

require("pydantic_ai", extra="pydantic-ai")

from dalsegno.integrations.pydantic_ai.durability import Durability  # noqa: E402

__all__ = ["Durability"]
