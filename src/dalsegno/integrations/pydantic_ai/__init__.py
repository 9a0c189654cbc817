"""Make a pydantic-ai agent's model and tool calls steps of a workflow.

`durability` starts an `agent_run`, and wraps the agent's `model` and `tools`. Each of the `requests` is a
step, checked by `refusals` and made by a `sender`. `replies`, `streams` and `results` translate to the record
and back.
"""

from dalsegno.extras import require

require("pydantic_ai", extra="pydantic-ai")

from dalsegno.integrations.pydantic_ai.durability import Durability  # noqa: E402

__all__ = ["Durability"]
