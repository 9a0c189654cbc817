"""Run agents of the OpenAI Agents SDK as steps of a workflow."""

from dalsegno.extras import require

require("agents", extra="openai-agents")

from dalsegno.integrations.openai_agents.runner import durable  # noqa: E402

__all__ = ["durable"]
