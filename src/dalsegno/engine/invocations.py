"""A prepared call of a user's function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dalsegno.journal.state import Call, Result
from dalsegno.runtime.records import keyword_record
from dalsegno.spec.context import Context
from dalsegno.spec.tools import AnyTool


@dataclass(frozen=True)
class NoEffect:
    """The result of a call that a framework has put off or handed on, so that it had no side effect."""

    result: Any


@keyword_record
class Invocation:
    """A tool, its arguments and their place in the journal.

    Attributes:
        values: The arguments as the function takes them.
        shown: The same as JSON data, for people.
        identity: Is compared with a model's later call, to tell whether that is a repeat.
        is_on_record: Whether the journal has these arguments already, in a model's reply or a step.
    """

    call: Call
    tool: AnyTool
    values: Mapping[str, Any]
    shown: dict[str, Any]
    signature: str
    key: str
    identity: str = ""
    is_on_record: bool = False
    keeps_result: bool = True

    def applied(self, function: AnyTool, context: Callable[[], Context]) -> Callable[[], Any]:
        """Bind the tool, its fallback or its `verify` function to a fresh copy of the arguments."""
        return function.signature.applied(self.tool.signature.copied(self.values), context)

    def stored(self, tool: AnyTool, value: object) -> Result:
        """Return a result of `tool`, which may be a fallback, as it is stored. Raises `SchemaError`."""
        return tool.signature.returns.store(value) if self.keeps_result else Result(None)
