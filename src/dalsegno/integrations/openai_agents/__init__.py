"""Run agents of the OpenAI Agents SDK as steps of a workflow.

`runner` starts an `agent_run` with a view of the user's `agent`, once `refusals` has checked it. The view's
`model` makes each of the `requests` a step, with its `history`. A `sender` makes each attempt through a
`tap`. `replies`, and the `events` of `streams`, are built from the record. The view's `tools`,
`mcp_servers` and `handoffs` are steps too.
"""

from dalsegno.extras import require

require("agents", extra="openai-agents")

from dalsegno.integrations.openai_agents.runner import durable  # noqa: E402

__all__ = ["durable"]
