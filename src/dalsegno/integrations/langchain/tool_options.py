"""How the middleware treats each tool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import seconds
from dalsegno.spec.langchain_tools import LangChainFunction
from dalsegno.spec.tools import AnyTool, Refusals, Tool
from dalsegno.validation import Validator

_UNSUPPORTED = {
    "fallback": "Call the fallback inside the tool",
    "undo": "There is no journal to roll back",
    "review": "Use LangChain's HumanInTheLoopMiddleware",
    "idempotent_for": "A LangChain tool gets no idempotency key",
}


@dataclass(frozen=True)
class ToolOptions:
    """The options of `dalsegno.tool` that the middleware honours. Durations are in seconds."""

    recovery: Recovery
    timeout: float
    idempotent: bool = False
    refusals: Refusals = ()
    allow_repeats: bool = False
    verifier: AnyTool | None = None
    verify_after: float = 0

    def declared_by(self, tool: AnyTool) -> ToolOptions:
        """These options, overridden by those that `tool` declares."""
        return replace(
            self,
            recovery=tool.recovery or self.recovery,
            timeout=self.timeout if tool.timeout == DEFAULT_TIMEOUT else seconds(tool.timeout),
            idempotent=self.idempotent or tool.idempotent,
            refusals=tool.refusal_types,
            allow_repeats=tool.allow_repeats,
            verifier=tool.verifier,
            verify_after=seconds(tool.verify_after),
        )


def check_declarations(tools: Sequence[AnyTool], problems: Validator) -> None:
    """Report each option that the middleware would have to ignore."""
    seen: set[str] = set()
    for tool in problems.items("tools", tools):
        if not isinstance(tool, Tool):
            problems.expect(False, "one of tools", tool, "made with dalsegno.tool(the_tool, ...)")
            continue
        who, function = f"the tool {tool.name!r}", tool.function
        for option, instead in _UNSUPPORTED.items():
            if getattr(tool, option) is not None:
                problems.add(f"{who} has {option}=, which the middleware can't honour. {instead}.")
        for option in ("name", "description") if isinstance(function, LangChainFunction) else ():
            if getattr(tool, option) != (getattr(function, option) or tool.name):
                problems.add(f"{who} has {option}=, which only the LangChain tool itself can set.")
        if tool.verifier and tool.verifier.signature.takes_context:
            problems.add(f"{who} has a verify= that takes the Context, and the middleware has none to give.")
        if tool.name in seen:
            problems.add(f"{who} is listed twice. Give all of its options in one dalsegno.tool(...).")
        seen.add(tool.name)
