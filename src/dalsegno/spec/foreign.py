"""Tools that come with a JSON schema, and have no Python signature to read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from dalsegno.models.surrogates import clean_data
from dalsegno.spec.arguments import load_arguments, read_arguments
from dalsegno.spec.context import Context
from dalsegno.spec.signatures import Arguments, Signature
from dalsegno.spec.type_codecs import SchemaError, TypeCodec


class ForeignFunction(ABC):
    """A tool of another library or another process. `parameters` is the schema of its arguments."""

    name: str
    description: str
    parameters: dict[str, Any]
    reported_errors: tuple[type[Exception], ...] = ()  # what `refusals=True` declares

    @abstractmethod
    def check(self, arguments: dict[str, Any]) -> None:
        """Raise `SchemaError` if the tool would not take these."""

    @abstractmethod
    def applied(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Bind the arguments, and return a sync or an async function that makes the call."""

    def converted(self, arguments: dict[str, Any]) -> Mapping[str, Any]:
        """Return the arguments as the tool will read them, as far as that is known before the call."""
        return arguments

    def __call__(self, /, **arguments: Any) -> Any:
        return self.applied(arguments)()


def is_mcp(function: object) -> bool:
    """Whether this is a tool of an `MCPServer`, or a fake of one."""
    return isinstance(function, ForeignFunction) and bool(function.reported_errors)


class ForeignSignature(Signature):
    def __init__(self, function: ForeignFunction) -> None:
        self._foreign = function
        self.takes_context = False
        self._open, self._rest = [], {}
        self.presumed_contexts = set()
        self.required = list(function.parameters.get("required", ()))
        self.names = list(dict.fromkeys([*function.parameters.get("properties", ()), *self.required]))

    @cached_property
    def returns(self) -> TypeCodec:
        return TypeCodec.of(Any)

    @cached_property
    def schema(self) -> dict[str, Any]:
        return {"type": "object", "properties": {}, **self._foreign.parameters}

    def bind(self, text: str) -> Arguments:
        sent = load_arguments(text)
        data = spelled = clean_data(read_arguments(sent, self.schema))
        if data != sent and self._is_valid(sent):  # it keeps the signature that a stored run has for it
            data, spelled = data if self._is_valid(data) else sent, sent
        self._foreign.check(data)
        properties = self.schema["properties"].items()
        defaults = [(name, p["default"]) for name, p in properties if isinstance(p, dict) and "default" in p]
        chosen = dict(item for item in spelled.items() if item not in defaults)
        return Arguments(data, data, chosen, self._foreign.converted(dict(defaults) | data))

    def _is_valid(self, arguments: object) -> bool:
        if not isinstance(arguments, dict):
            return False
        try:
            self._foreign.check(arguments)
        except SchemaError:
            return False
        return True

    def applied(self, values: Mapping[str, Any], context: Callable[[], Context]) -> Callable[[], Any]:
        # A schema may allow names that it does not list. Only another tool's values are matched by position.
        is_own = set(self.required) <= values.keys()
        return self._foreign.applied(dict(values if is_own else self._matched(values)))


def read_signature(function: Callable[..., Any], *, context_first: bool = False) -> Signature:
    if isinstance(function, ForeignFunction):
        return ForeignSignature(function)
    return Signature(function, context_first=context_first)
