"""How the middleware treats each tool."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from langchain_core.tools import BaseTool

from dalsegno.errors import ValidationError
from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import seconds
from dalsegno.spec.langchain_tools import LangChainFunction
from dalsegno.spec.tools import AnyTool, Refusals, Tool
from dalsegno.validation import Validator
from dalsegno.workflows.external import declared_tool

_ONLY_IN_A_WORKFLOW = {
    "fallback": "call the fallback inside the tool",
    "undo": "leave it out, since only a workflow's run can be rolled back",
    "review": "use LangChain's HumanInTheLoopMiddleware",
    "idempotent_for": "leave it out",
}


@dataclass(frozen=True)
class ToolOptions:
    """The middleware's defaults for a tool, and what its `dalsegno.tool` declares. Times are in seconds."""

    recovery: Recovery
    timeout: float
    idempotent: bool = False
    refusals: Refusals = ()
    allow_repeats: bool = False
    verifier: AnyTool | None = None
    verify_after: float = 0
    declared: AnyTool | None = None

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
            declared=tool,
        )

    @cached_property
    def as_tool(self) -> AnyTool:
        """A tool with these options, for the engine, which never calls its function."""
        tool = self.declared or Tool(_never_called)
        return replace(tool, idempotent=self.idempotent, timeout=self.timeout, recovery=self.recovery)

    @property
    def needs_intent(self) -> bool:
        return not self.idempotent or bool(self.declared and self.declared.takes_own_context)


def _never_called() -> None: ...


def declaration_in(tool: BaseTool | None) -> AnyTool | None:
    """Return the `dalsegno.tool` that a LangChain tool was made from."""
    return declared_tool(getattr(tool, "func", None) or getattr(tool, "coroutine", None))


def check_declarations(tools: Sequence[AnyTool], problems: Validator) -> None:
    seen: set[str] = set()
    for tool in problems.items("tools", tools):
        if not isinstance(tool, Tool):
            problems.expect(False, "one of tools", tool, "made with dalsegno.tool(the_tool, ...)")
            continue
        who, function = f"the tool {tool.name!r}", tool.function
        for option in ("name", "description") if isinstance(function, LangChainFunction) else ():
            if getattr(tool, option) != (getattr(function, option) or tool.name):
                problems.add(f"{who} has {option}=, which only the LangChain tool itself can set.")
        if tool.name in seen:
            problems.add(f"{who} is listed twice. Give all of its options in one dalsegno.tool(...).")
        seen.add(tool.name)


def check_outside_workflow(tool: AnyTool, problems: Validator, *, has_checkpointer: bool) -> None:
    """Report each option that the middleware would have to ignore."""
    who = f"the tool {tool.name!r}"
    for option, instead in _ONLY_IN_A_WORKFLOW.items():
        if getattr(tool, option) is not None:
            problems.add(f"{who} has {option}=, which needs a workflow. Run the agent in one, or {instead}.")
    cure = "which needs a journal. Run the agent in a workflow, or give it a checkpointer."
    if not has_checkpointer and tool.takes_own_context:
        problems.add(f"{who} takes the Context, {cure}")
    if not has_checkpointer and tool.verifier and tool.verifier.signature.takes_context:
        problems.add(f"{who} has a verify= that takes the Context, {cure}")


def check_sync(tools: Iterable[object]) -> None:
    """Refuse a tool that a sync run can't call. LangChain's own error would pass for an unknown outcome."""
    for tool in tools:
        if isinstance(tool, BaseTool) and vars(tool).get("coroutine") and not vars(tool).get("func"):
            raise ValidationError(
                f"The tool {tool.name!r} is async, so the agent's invoke and stream can't call it. Use "
                "ainvoke or astream."
            )
