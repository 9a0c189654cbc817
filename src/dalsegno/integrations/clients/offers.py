"""The tools that a request offers, and those that the user has declared."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dalsegno.spec.tools import AnyTool
from dalsegno.validation import Validator
from dalsegno.workflows.external import declared_tool, tool_names


class Offer(NamedTuple):
    """A `freeform` tool is one that the loop runs, but whose calls are not function calls."""

    name: str
    kind: Literal["function", "provider", "freeform"] = "function"
    description: str = ""


@dataclass(frozen=True)
class DeclaredTools:
    tools: Mapping[str, AnyTool]
    idempotent: frozenset[str]
    max_iterations: int  # how many turns in a row may call them

    @classmethod
    def read(
        cls, tools: Iterable[object], idempotent: Iterable[object], max_iterations: int, problems: Validator
    ) -> DeclaredTools:
        found = {}
        for each in problems.items("tools", tools):
            if tool := declared_tool(each):
                found[tool.name] = tool
            else:
                problems.add(
                    f"{getattr(each, '__name__', each)!r} in tools is no dalsegno @tool, so its calls would "
                    "not be steps. Decorate the function with @tool, and list that."
                )
        return cls(found, tool_names(idempotent, problems), max_iterations)

    def objections(self, offers: Iterable[Offer]) -> Iterator[str]:
        for name, kind, _ in offers:
            if kind == "freeform":
                yield f"The calls of the tool {name!r} can't be checked. Offer it as a function tool."
            elif name in self.idempotent:
                continue
            elif kind == "provider":
                yield (
                    f"The provider runs the tool {name!r}, and a retry would run it again. If that is "
                    f"harmless, write wrap(client, idempotent=[{name!r}])."
                )
            elif name not in self.tools:
                yield (
                    f"The request offers the tool {name!r}, which a replay would run again. Make it a @tool "
                    f"and list it in wrap(client, tools=[...]). If it only reads, "
                    f"write idempotent=[{name!r}]."
                )
