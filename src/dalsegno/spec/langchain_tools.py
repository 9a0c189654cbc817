"""A LangChain tool as a tool. LangChain is imported only by someone who has passed one."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from traceback import walk_tb
from typing import TYPE_CHECKING, Any, TypeGuard

from dalsegno.errors import ValidationError
from dalsegno.failures import DoubtfulError, Failure, Kind
from dalsegno.failures.lineage import names
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.shapes import Misfit

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

_NORMALISER = "ToolNode._normalize_tool_response"


def is_langchain_tool(value: object) -> TypeGuard[BaseTool]:
    return "langchain_core.BaseTool" in names(value)


def check_arguments(tool: BaseTool, arguments: dict[str, Any]) -> None:
    """Raise `Misfit` if the tool's own validation would turn these away, before its function runs."""
    import pydantic

    schema = tool.args_schema if isinstance(tool.args_schema, dict) else tool.get_input_schema()
    if isinstance(schema, dict):
        if missing := [name for name in schema.get("required", ()) if name not in arguments]:
            raise Misfit("; ".join(f"{name}: Field required" for name in missing))
    elif _is_single_input(tool):
        if len(arguments) != 1:
            raise Misfit("it takes exactly one argument")
    else:
        try:
            schema(**arguments)
        except pydantic.ValidationError as error:
            hidden = [(name,) for name in _injected(tool)]
            if faults := [fault for fault in error.errors() if fault["loc"][:1] not in hidden]:
                raise Misfit.listing(faults) from None
        except Exception as error:  # a user's validator may raise anything
            raise Misfit.of(error) from None


def unhandled(tool: BaseTool) -> BaseTool:
    """The tool, raising what it would turn into text. Only an exception shows whether it may have acted."""
    if not tool.handle_tool_error and not tool.handle_validation_error:
        return tool
    copy = tool.model_copy(update={"handle_tool_error": False, "handle_validation_error": False})
    vars(copy).update(_run=tool._run, _arun=tool._arun)  # so that a stateful tool's changes are its own
    return copy


@contextmanager
def heeding_refusals(tool: BaseTool | None) -> Iterator[None]:
    """A `ToolException` is how a LangChain tool declines a call, and its handler words the refusal.

    LangChain's own plain `ValueError` is never one: it rejects what the tool returned.
    """
    from langchain_core.tools import ToolException

    try:
        yield
    except ToolException as error:
        handler = tool.handle_tool_error if tool else None
        said = handler(error) if callable(handler) else handler if isinstance(handler, str) else None
        raise Failure(Kind.BAD_REQUEST, str(said or error)) from error
    except ValueError as error:
        places = [frame.f_code.co_qualname for frame, _ in walk_tb(error.__traceback__)]
        if places[-1] not in ("BaseTool.run", "BaseTool.arun") and _NORMALISER not in places:
            raise
        cause = Failure(Kind.MALFORMED_OUTPUT, f"LangChain rejected what the tool returned. {error}")
        raise DoubtfulError(cause) from cause


class LangChainFunction(ForeignFunction):
    def __init__(self, tool: BaseTool) -> None:
        from langchain_core.utils.function_calling import convert_to_openai_function

        if needed := [name for name, field in _injected(tool).items() if _needs_a_graph(field)]:
            raise ValidationError(
                f"The LangChain tool {tool.name!r} needs {', '.join(needed)} to be injected, which only a "
                "LangGraph graph does. Call it from a function of your own that supplies that."
            )
        self._tool = tool
        self.name, self.description = tool.name, tool.description
        self.parameters = convert_to_openai_function(tool).get("parameters", {})

    def check(self, arguments: dict[str, Any]) -> None:
        check_arguments(self._tool, arguments)

    def applied(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        call = {"type": "tool_call", "id": uuid.uuid4().hex, "name": self.name, "args": arguments}
        return partial(self._acall if _is_async(self._tool) else self._call, call)

    def _call(self, call: dict[str, Any]) -> object:
        with heeding_refusals(self._tool):
            return self._result(unhandled(self._tool).invoke(call))

    async def _acall(self, call: dict[str, Any]) -> object:
        with heeding_refusals(self._tool):
            return self._result(await unhandled(self._tool).ainvoke(call))

    def _result(self, message: object) -> object:
        from langchain_core.messages import ToolMessage

        if not isinstance(message, ToolMessage):
            raise TypeError(f"{self.name} returned a {type(message).__name__}, which only a graph can use.")
        if message.status == "error":
            raise DoubtfulError(Failure(Kind.BAD_REQUEST, str(message.text)))
        return str(message.text) or message.content


def _is_async(tool: BaseTool) -> bool:
    from langchain_core.tools import BaseTool

    return not getattr(tool, "func", None) and type(tool)._arun is not BaseTool._arun


def _is_single_input(tool: BaseTool) -> bool:
    from langchain_core.tools import Tool

    return isinstance(tool, Tool) and not tool.args_schema


def _injected(tool: BaseTool) -> dict[str, Any]:
    """The fields that LangChain hides from the model."""
    if isinstance(tool.args_schema, dict) or _is_single_input(tool):
        return {}
    shown = getattr(tool.tool_call_schema, "model_fields", {})
    fields = getattr(tool.get_input_schema(), "model_fields", {})
    return {name: field for name, field in fields.items() if name not in shown}


def _needs_a_graph(field: Any) -> bool:
    from langchain_core.tools import InjectedToolCallId

    is_id = any(mark is InjectedToolCallId or isinstance(mark, InjectedToolCallId) for mark in field.metadata)
    return field.is_required() and not is_id
