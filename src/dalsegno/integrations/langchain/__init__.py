"""dalsegno's recovery for LangChain's `create_agent` and for LangGraph's nodes.

`middleware` reads the agent's state as a `transcript`, and a request's messages as a `history`. One attempt
at a model is in `model_calls`, and one at a tool in `tool_attempts`. What surrounds them depends on where the
agent runs:

- In a workflow, `model_steps` and `tool_steps` make them steps of its `sessions`.
- Elsewhere, `outside_workflows` keeps the rules itself. It makes `recorded_calls` if the agent has
  `checkpoints`, and else `unrecorded_calls`.
"""

from dalsegno.extras import require

require("langchain.agents", extra="langchain")

from dalsegno.integrations.langchain.middleware import RecoveryMiddleware, retry_on  # noqa: E402

__all__ = ["RecoveryMiddleware", "retry_on"]
