"""The arguments that a workflow gives a function: as Python passes them, and as the journal shows them."""

import hashlib
import inspect
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cached_property
from inspect import Parameter
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.failures import REDACTED, redact_output
from dalsegno.failures.secrets import only_given_secrets
from dalsegno.runtime.records import record
from dalsegno.spec.canonical import canonical, secret_in
from dalsegno.spec.context import Context
from dalsegno.spec.data import exceeded_limit
from dalsegno.spec.signatures import Arguments, Signature

_IMMUTABLE = (str, int, float, bool)


class CallSignature(Signature):
    """A function that is called as Python would call it. Only its `Context` is filled in for the caller."""

    def __init__(self, function: Callable[..., Any], deps: object) -> None:
        super().__init__(_with_signature(function), context_first=False)
        members = deps if isinstance(deps, Mapping) else getattr(deps, "__dict__", {})
        self._shared = [deps, *members.values(), *(p.default for p in self._open)]

    def _is_data(self, parameter: Parameter) -> bool:
        return True

    @cached_property
    def _without_contexts(self) -> inspect.Signature:
        parameters = self._signature.parameters.values()
        return self._signature.replace(parameters=[p for p in parameters if p.name not in self._contexts])

    @cached_property
    def schema(self) -> dict[str, Any]:
        """Just the defaults, which is what an approval has to cover. The types need no JSON schema."""
        return {p.name: json_form(p.default).data for p in self._open if p.default is not p.empty}

    def bind_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Arguments, "JsonForm"]:
        """All the arguments, and those that the caller gave. Raises `TypeError`, as the call would."""
        if self._is_all_positional and not kwargs and len(args) == len(self.names):
            whole = passed = dict(zip(self.names, args, strict=True))
        else:
            bound = self._without_contexts.bind(*args, **kwargs)
            passed = dict(bound.arguments)
            bound.apply_defaults()
            whole = bound.arguments
        given = json_form(passed)
        values = self.copied(whole)  # as they are now, whatever another branch does to them
        data = self.schema | given.data
        return Arguments(values, {name: data[name] for name in values if name in data}, given.data), given

    def copied(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Copy data, since a replay would not repeat a change to it. Share clients, `deps` and defaults."""
        return {
            name: value if type(value) in _IMMUTABLE or self._is_shared(value) else deepcopy(value)
            for name, value in values.items()
        }

    def _is_shared(self, value: object) -> bool:
        return any(value is each for each in self._shared) or not _is_all_data(value)

    def applied(self, values: Mapping[str, Any], context: Callable[[], Context]) -> Callable[[], Any]:
        filled = dict(values)
        for name in self._contexts:
            filled[name] = context()
        return self._bound_to(filled)


@record
class JsonForm:
    """A value as JSON data, without secrets. `flaw` says why that does not identify it."""

    data: Any
    flaw: str | None


def json_form(value: object) -> JsonForm:
    if too_much := exceeded_limit(value):
        raise ValidationError(
            f"A step's argument {too_much}. Store it elsewhere, and pass a reference to it."
        )
    flaws: list[str] = []

    def stand_in(item: object) -> str:
        if isinstance(item, bytes):
            return f"<{len(item)} bytes, SHA-256 {hashlib.sha256(item).hexdigest()[:16]}>"
        if isinstance(item, float) and not math.isfinite(item):
            return str(item)
        is_secret = secret_in(item) is not None
        flaws.append(
            "a secret" if is_secret else f"a value of type {type(item).__name__}, which is not JSON data"
        )
        return REDACTED if is_secret else f"<{type(item).__name__}>"

    exact = canonical(value, stand_in)
    with only_given_secrets():  # so that a replay sees the same
        data = redact_output(exact)
    return JsonForm(data, next(iter(flaws), None) or (None if data == exact else "a secret"))


def _with_signature(function: Callable[..., Any]) -> Callable[..., Any]:
    """Some builtins, such as `time.time`, don't say what they take."""
    try:
        inspect.signature(function)
    except ValueError:
        return lambda *args, **kwargs: function(*args, **kwargs)
    return function


def _is_all_data(value: object) -> bool:
    others: list[object] = []
    canonical(value, others.append)
    return not others
