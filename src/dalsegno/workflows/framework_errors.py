"""What to do about another framework's error, which is no bug of the workflow's."""

from dalsegno.failures.lineage import names

_GUARDRAIL = "Change the input, the agent or the guardrail"
_ADVICE = {
    "agents.InputGuardrailTripwireTriggered": _GUARDRAIL,
    "agents.OutputGuardrailTripwireTriggered": _GUARDRAIL,
    "agents.ToolInputGuardrailTripwireTriggered": _GUARDRAIL,
    "agents.ToolOutputGuardrailTripwireTriggered": _GUARDRAIL,
    "agents.MaxTurnsExceeded": "Sharpen the task or its tools, or raise max_turns",
    "agents.ModelBehaviorError": "Describe the tools and the output more exactly, or use a stronger model",
    "pydantic_ai.UsageLimitExceeded": "Sharpen the task or its tools, or raise usage_limits",
    "pydantic_ai.ToolRetriesExceeded": "Describe the tool more clearly, or raise its retries",
    "pydantic_ai.OutputRetriesExceeded": "Describe the output more exactly, or raise the agent's retries",
    "pydantic_ai.UnexpectedModelBehavior": "Sharpen the task or its tools, or use a stronger model",
    "langgraph.GraphRecursionError": "Sharpen the task or its tools, or raise recursion_limit",
    "langchain.ModelCallLimitExceededError": "Sharpen the task or its tools, or raise that limit",
    "langchain.ToolCallLimitExceededError": "Sharpen the task or its tools, or raise that limit",
    "langchain.PIIDetectionError": "Change the input, or the strategy of the PIIMiddleware",
}


def advice_for(error: BaseException) -> str | None:
    return next((_ADVICE[name] for name in names(error) if name in _ADVICE), None)
