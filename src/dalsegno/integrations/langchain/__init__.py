"""dalsegno's recovery for LangChain's `create_agent` and for LangGraph's nodes."""

from dalsegno.extras import require

require("langchain.agents", extra="langchain")

from dalsegno.integrations.langchain.middleware import RecoveryMiddleware, retry_on  # noqa: E402

__all__ = ["RecoveryMiddleware", "retry_on"]
