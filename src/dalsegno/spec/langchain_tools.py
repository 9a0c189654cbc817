"""Adapt a LangChain tool. LangChain is imported only once a user has passed one."""

from __future__ import annotations

import inspect
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial, wraps
from traceback import walk_tb
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeGuard
from weakref import WeakKeyDictionary

from dalsegno.errors import ValidationError
from dalsegno.failures import DoubtfulError, Failure, Kind
from dalsegno.failures.exceptions import fault_behind
from dalsegno.failures.lineage import names
from dalsegno.runtime.threads import Aborted
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.langchain_results import read_tool_message
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.type_codecs import SchemaError

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MCP_ADAPTERS = ("langchain.mcp.", "langchain_mcp_adapters.")
_NORMALISER = "ToolNode._normalize_tool_response"
_parameters: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class MCPReport(DoubtfulError):
    """An MCP server says that a call failed, and not whether the tool had acted by then."""


def is_langchain_tool(value: object) -> TypeGuard[BaseTool]:
    return "langchain_core.BaseTool" in names(value)


def parameters_of(tool: BaseTool) -> dict[str, Any]:
    """Return the JSON schema of the arguments that a model gives."""
    from langchain_core.utils.function_calling import convert_to_openai_function

    schema = tool.tool_call_schema  # LangChain builds it anew when the tool changes
    is_class = isinstance(schema, type)
    if not (parameters := _parameters.get(schema) if is_class else None):
        parameters = convert_to_openai_function(tool).get("parameters", {})
        if is_class:
            _parameters[schema] = parameters
    return parameters


def check_arguments(tool: BaseTool, arguments: dict[str, Any]) -> None:
    """Raise `SchemaError` if the tool's own validation would reject these, before its function runs."""
    import pydantic

    schema = tool.args_schema if isinstance(tool.args_schema, dict) else tool.get_input_schema()
    if isinstance(schema, dict):
        if missing := [name for name in schema.get("required", ()) if name not in arguments]:
            raise SchemaError("; ".join(f"{name}: Field required" for name in missing))
    elif _is_single_input(tool):
        if len(arguments) != 1:
            raise SchemaError("it takes exactly one argument")
    else:
        try:
            schema(**arguments)
        except pydantic.ValidationError as error:
            hidden = [(name,) for name in _injected(tool)]
            if faults := [fault for fault in error.errors() if fault["loc"][:1] not in hidden]:
                raise SchemaError.listing(faults) from None
        except Exception as error:  # a user's validator may raise anything
            raise SchemaError.of(error) from None


def parse_arguments(tool: BaseTool, arguments: dict[str, Any]) -> Arguments:
    """Apply the tool's conversions and defaults to the arguments, so that 5 and "5" make the same call."""
    import pydantic

    schema = tool.tool_call_schema
    if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel) and not _is_single_input(tool):
        with suppress(ValueError):  # this schema lacks the tool's validators, which may accept more
            model = schema.model_validate(arguments)
            dump = partial(model.model_dump, mode="json", warnings=False)
            return Arguments(dict(model), dump(), dump(exclude_defaults=True, exclude_unset=True))
    data = arguments_as_data(arguments)
    return Arguments(arguments, data, data)


def arguments_as_data(arguments: dict[str, Any]) -> dict[str, Any]:
    """An object that a middleware has injected becomes its text, less the address that a restart changes."""
    from pydantic_core import to_jsonable_python

    data: dict[str, Any] = to_jsonable_python(arguments, fallback=lambda each: _ADDRESS.sub("", str(each)))
    return data


@contextmanager
def unconverted(tool: BaseTool, on_return: Callable[[Any], None] = lambda _: None) -> Iterator[BaseTool]:
    """Yield a copy of the tool to call. The block raises what its function raised, even if that was caught.

    LangChain and LangGraph turn some exceptions into text, and only an exception shows whether the tool
    may have acted. The copy runs the tool's own methods, so a stateful tool keeps its changes. Once
    the function has raised, another middleware's retry gets that exception again, and does not run it.
    """
    raised: list[Exception] = []

    @contextmanager
    def recording() -> Iterator[None]:
        if raised:
            raise raised[0]
        try:
            yield
        except SystemExit as error:  # it would end the event loop, since LangChain runs a tool as a task
            raised.append(Aborted(f"It called sys.exit({error.code!r})."))
            raise raised[0] from error
        except Exception as error:
            raised.append(error)
            raise

    @wraps(tool._run)
    def run(*args: Any, **kwargs: Any) -> Any:
        with recording():
            on_return(returned := tool._run(*args, **kwargs))
            return returned

    @wraps(tool._arun)
    async def arun(*args: Any, **kwargs: Any) -> Any:
        with recording():
            on_return(returned := await tool._arun(*args, **kwargs))
            return returned

    for wrapper, method in (run, tool._run), (arun, tool._arun):  # LangChain reads these at each call
        if inspect.ismethod(method):
            vars(wrapper)["__signature__"] = _method_signature(method.__func__)
    getattr(tool, "_injected_args_keys", None)  # it is slow and cached, so each copy should find it there
    copy = tool.model_copy(update={"handle_tool_error": False, "handle_validation_error": False})
    vars(copy).update(_run=run, _arun=arun)
    with _translating_refusals(tool):
        try:
            yield copy
        except Exception:
            if not raised:
                raise
        if raised:
            raise raised[0]


@lru_cache(maxsize=256)
def _method_signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(MethodType(function, object()))


@contextmanager
def _translating_refusals(tool: BaseTool) -> Iterator[None]:
    """Turn a `ToolException`, with which a LangChain tool declines a call, into a refusal.

    The tool's error handler gives the message. LangChain's own plain `ValueError` is never a refusal: it
    rejects what the tool returned. Nor is the `ToolException` that its MCP tools make of every error.
    """
    from langchain_core.tools import ToolException

    try:
        yield
    except ToolException as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(_MCP_ADAPTERS):
            report = MCPReport if error.__cause__ is None else DoubtfulError
            raise report(fault_behind(error) or Failure(Kind.BAD_REQUEST, str(error)))  # noqa: B904
        handler = tool.handle_tool_error
        said = handler(error) if callable(handler) else handler if isinstance(handler, str) else None
        cause = fault_behind(error) or Failure(Kind.BAD_REQUEST, "")
        raise Failure(
            cause.kind, str(said or error), retry_after=cause.retry_after, status_code=cause.status_code
        ) from error
    except ValueError as error:
        places = [frame.f_code.co_qualname for frame, _ in walk_tb(error.__traceback__)]
        if places[-1] not in ("BaseTool.run", "BaseTool.arun") and _NORMALISER not in places:
            raise
        cause = Failure(Kind.MALFORMED_OUTPUT, f"LangChain rejected what the tool returned. {error}")
        raise DoubtfulError(cause) from cause


class LangChainFunction(ForeignFunction):
    def __init__(self, tool: BaseTool) -> None:
        self._tool = tool
        self.name, self.description = tool.name, tool.description

    @cached_property
    def parameters(self) -> dict[str, Any]:  # type: ignore[override]
        """The arguments' schema. `RecoveryMiddleware` never reads it, so it takes tools that need a graph."""
        if needed := [name for name, field in _injected(self._tool).items() if _needs_a_graph(field)]:
            raise ValidationError(
                f"The LangChain tool {self.name!r} needs {', '.join(needed)} to be injected, which only a "
                "LangGraph graph does; call it from a function of your own that supplies that."
            )
        return dict(parameters_of(self._tool))

    def check(self, arguments: dict[str, Any]) -> None:
        check_arguments(self._tool, arguments)

    def converted(self, arguments: dict[str, Any]) -> Mapping[str, Any]:
        return parse_arguments(self._tool, arguments).values

    def applied(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        call = {"type": "tool_call", "id": uuid.uuid4().hex, "name": self.name, "args": arguments}
        return partial(self._acall if _is_async(self._tool) else self._call, call)

    def _call(self, call: dict[str, Any]) -> object:
        returned: list[Any] = [None]
        with unconverted(self._tool, returned.append) as tool:
            return self._result(tool.invoke(call), returned[-1])

    async def _acall(self, call: dict[str, Any]) -> object:
        returned: list[Any] = [None]
        with unconverted(self._tool, returned.append) as tool:
            return self._result(await tool.ainvoke(call), returned[-1])

    def _result(self, message: object, returned: Any) -> object:
        from langchain_core.messages import ToolMessage

        if not isinstance(message, ToolMessage):
            raise TypeError(f"{self.name} returned a {type(message).__name__}, which only a graph can use.")
        if message.status == "error":
            raise DoubtfulError(Failure(Kind.BAD_REQUEST, str(message.text)))
        has_artifact = self._tool.response_format == "content_and_artifact" and isinstance(returned, tuple)
        return read_tool_message(message, returned[0] if has_artifact else returned)


def _is_async(tool: BaseTool) -> bool:
    from langchain_core.tools import BaseTool

    return not getattr(tool, "func", None) and type(tool)._arun is not BaseTool._arun


def _is_single_input(tool: BaseTool) -> bool:
    from langchain_core.tools import Tool

    return isinstance(tool, Tool) and not tool.args_schema


def may_update_state(tool: Any) -> bool:
    """Whether it is declared to return a `Command`, or declares nothing and has what it takes to make one."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or getattr(tool, "_run", None)
    returns = getattr(function, "__annotations__", {}).get("return")
    return bool(function and _injected(tool)) if returns is None else "Command" in str(returns)


def _injected(tool: BaseTool) -> dict[str, Any]:
    """Return the fields that LangChain hides from the model."""
    if isinstance(tool.args_schema, dict) or _is_single_input(tool):
        return {}
    shown = getattr(tool.tool_call_schema, "model_fields", {})
    fields = getattr(tool.get_input_schema(), "model_fields", {})
    return {name: field for name, field in fields.items() if name not in shown}


def _needs_a_graph(field: Any) -> bool:
    from langchain_core.tools import InjectedToolCallId

    is_id = any(mark is InjectedToolCallId or isinstance(mark, InjectedToolCallId) for mark in field.metadata)
    return field.is_required() and not is_id
