"""Convert typed values to JSON data and back, and parse them out of a model's text.

pydantic is imported where it is first used, since it costs a third of importing dalsegno.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import cache, cached_property, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import TYPE_CHECKING, Any

from dalsegno.errors import ValidationError
from dalsegno.files.references import current_files, reference_to
from dalsegno.journal.codec import dumps
from dalsegno.journal.events import Details
from dalsegno.journal.state import Result
from dalsegno.models.surrogates import clean_data, clean_json
from dalsegno.runtime.records import with_fields
from dalsegno.spec.classes import SchemaKinds, changed_class, changed_parts, schema_kinds, unstored_fields
from dalsegno.spec.data import MAX_TEXT, exceeded_limit
from dalsegno.spec.details import details_of, restored

if TYPE_CHECKING:
    from pydantic.json_schema import GenerateJsonSchema
    from pydantic_core import ErrorDetails

    from dalsegno.spec.unknown_keys import UnknownKeys

_FENCED = re.compile(r"^[ \t]*+```\w*+[ \t]*+\r?\n((?:(?![ \t]*+```).*+\n)*+)[ \t]*+```", re.MULTILINE)
_OPENING = re.compile(r"[\[{]")
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_ASIDE = re.compile(r"[^:\n]{2}(\[\d*\]|\{\})")  # a citation, or empty brackets, within a sentence
_MAX_CANDIDATES = 50
_WITH_DETAILS = {"model", "datetime", "time", "function-plain"}
_UNSTABLE = "its type's validators change it each time that it is read; they must leave a valid value alone"
_OTHER_CLASS = (
    "its {0} would be read back as {1}; name {0} in the type, and give each class of a union a field that "
    'tells it apart, such as kind: Literal["{0}"]'
)
_OTHER_VALUE = (
    "{} would be read back as another value; use no serializer that loses data, no union whose members have "
    "the same JSON, and no time zone but a ZoneInfo or a fixed offset"
)


class SchemaError(Exception):
    """A value does not fit its type. The message says where, and does not quote the value."""

    @classmethod
    def of(cls, error: Exception) -> "SchemaError":
        import pydantic

        if isinstance(error, SchemaError):
            return error
        if not isinstance(error, pydantic.ValidationError):
            return cls(f"{type(error).__name__}: {error}")
        return cls.listing(error.errors(include_url=False, include_input=False))

    @classmethod
    def listing(cls, faults: list["ErrorDetails"]) -> "SchemaError":
        said = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in faults[:10])
        return cls("; ".join(each.removeprefix(": ") for each in said))


class TypeCodec:
    """Converts values of a type that pydantic validates. Each method that takes one raises `SchemaError`."""

    _is_exact = False

    def __init__(self, annotation: Any) -> None:
        import pydantic

        self.name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        self._annotation = annotation
        self._adapter: pydantic.TypeAdapter[Any]
        try:
            self._adapter = pydantic.TypeAdapter(annotation, config={"ser_json_inf_nan": "constants"})
        except pydantic.PydanticUserError:  # it has a configuration of its own
            self._adapter = pydantic.TypeAdapter(annotation)
        self._adapter.rebuild()  # raises if the type names something undefined

    @staticmethod
    def of(annotation: Any) -> "TypeCodec":
        """Return the type's codec. It is kept, since making one costs more than a step does."""
        try:
            hash(annotation)
        except TypeError:  # its metadata may be anything
            return TypeCodec(annotation)
        return _kept_codec(annotation, str(annotation))

    def fault(self, error: SchemaError) -> str:
        """Say what is wrong with a value that `dump` has refused, as the end of a sentence about it."""
        verdict = "can't be stored" if self.name == "Any" else f"is not valid as {self.name}"
        return f"{verdict} ({error})"

    def check_storable(self) -> None:
        """Raise if a value would come back from the journal as something else."""
        if self._holds_a_secret:
            raise TypeError("a secret in a result would be stored as asterisks; credentials belong in deps")

    def exact(self) -> "TypeCodec":
        """Return a codec for a workflow's own values, which refuses any that it would change."""
        if self._unstored:
            raise ValidationError(
                f"{self._unstored!r} of {self.name} is excluded or private, so the journal would lose it. "
                "Make it an ordinary field, or use a type without it. Credentials belong in deps."
            )
        return with_fields(self, _is_exact=True)

    @cached_property
    def _unstored(self) -> str | None:
        return next(unstored_fields(self._adapter.core_schema), None)

    @cached_property
    def _kinds(self) -> SchemaKinds:
        return schema_kinds(self._adapter.core_schema)

    @cached_property
    def _holds_a_secret(self) -> bool:
        return '"writeOnly":true' in dumps(self._adapter.json_schema(schema_generator=lenient()))

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self._adapter.json_schema()

    def dump(self, value: object) -> Any:
        """Return the value as JSON data, after checking that `load` gives it back."""
        if type(value) is str and self._annotation in (str, Any) and len(value) <= MAX_TEXT:
            return value
        if type(value) is int and self._annotation in (int, Any) and value.bit_length() <= 64:
            return value
        return self._stored(value).value

    def store(self, value: object) -> Result:
        """Like `dump`, with the value's details. A `Result` comes from a recording, and is stored already."""
        if isinstance(value, Result):
            return value
        return Result(self.dump(value)) if self._annotation in (str, int, Any) else self._stored(value)

    def _stored(self, value: object) -> Result:
        try:  # whatever fails here fails after the tool has run, and must not pass for its refusal
            _check_size(value)
            checked, data = self._dump(value)
            _check_size(data)
            result = self._result(checked, data)
            if problem := self._why_not_back(checked, result):
                raise SchemaError(problem)
        except Exception as error:
            raise SchemaError.of(error) from None
        return result

    def _result(self, value: object, data: Any) -> Result:
        return Result(data, details=tuple(details_of(value)) if self._kinds[""] & _WITH_DETAILS else ())

    def _dump(self, value: object) -> tuple[Any, Any]:
        """Return the value as validated, and as JSON data."""
        try:
            return (checked := self._adapter.validate_python(value, by_name=True)), self._data(checked)
        except Exception:  # pydantic refuses a lone surrogate in a key, or in a string with constraints
            if (cleaned := clean_data(value)) == value:
                raise
        return (checked := self._adapter.validate_python(cleaned, by_name=True)), self._data(checked)

    def _why_not_back(self, value: object, result: Result) -> str | None:
        """Say how loading would change the value, as a validator such as `cents * 100` would."""
        loaded = self.load(result.value)
        if self._annotation is Any:
            return None
        with suppress(Exception):  # an array has no single truth
            if loaded == value and all(each for _, each in result.details):  # equality ignores a lost zone
                return None
        if classes := changed_class(value, loaded := restored(loaded, result.details)):
            return _OTHER_CLASS.format(*(each.__name__ for each in classes))
        part = self._is_exact and next(changed_parts(value, loaded, self._kinds), None)
        if self._is_exact and not part:
            return None
        if clean_json(dumps(self._data(loaded))) != clean_json(dumps(result.value)):
            return _UNSTABLE
        return _OTHER_VALUE.format(part) if part else None

    def load(self, data: Any) -> Any:
        if isinstance(data, str) and self._annotation in (str, Any):
            return data
        if self._annotation is Any:
            return current_files().with_files(deepcopy(data))
        return current_files().with_files(self._from_json(dumps(data)))

    def restore(self, data: Any, details: Details) -> Any:
        """Like `load`, with the details that `store` found."""
        return restored(self.load(data), details)

    def fit(self, data: Any) -> Any:
        """Convert JSON data to this type's. Text that is not such a value is parsed like a model's reply."""
        return self.fit_result(Result(data)).value

    def fit_result(self, result: Result) -> Result:
        try:
            return self._stable(self.restore(result.value, result.details), dumps(result.value))
        except SchemaError:
            if not isinstance(result.value, str):
                raise
        return self.parse_result(result.value)

    def parse(self, text: str) -> Any:
        """Return the JSON data of the one value in `text`, which may have code fences and prose around it."""
        return self.parse_result(text).value

    def parse_result(self, text: str) -> Result:
        if self._annotation is str:
            return Result(text)
        found: list[Result] = []
        errors: dict[int, SchemaError] = {}
        candidates = _candidates(text)
        for candidate in candidates:
            try:
                value = self._from_json(candidate)
                self.check_keys(candidate)
                found.append(self._stable(value, candidate))
            except SchemaError as error:
                errors[len(candidate)] = error
        if len({dumps(each.value) for each in found}) > 1:
            raise SchemaError("it holds several different values, and only one is wanted")
        if found:
            return found[0]
        with suppress(SchemaError):  # a bare word, for an enum say
            return self._stable(self._from_json(word := dumps(text.strip())), word)
        raise errors[max(errors)] if errors else SchemaError("it holds no complete JSON value")

    def _stable(self, value: object, source: str) -> Result:
        """Return data that loads as `value`: its own, or else that of the JSON which it was read from."""
        _check_size(data := self._data(value))
        if problem := self._why_not_back(value, result := self._result(value, data)):
            result = Result(json.loads(clean_json(source)), details=result.details)
            if self._is_exact and self._why_not_back(value, result):  # a default_factory has made a part
                raise SchemaError(problem)
        return result

    def check_keys(self, text: str) -> None:
        """Raise if JSON that fits the type has a key that the type ignored, and a field took its default."""
        try:
            unknown = self._unknown_keys.find(clean_json(text))
        except Exception as error:
            raise SchemaError.of(error) from None
        if unknown:
            keys = ", ".join(key[:80] for key in unknown[:10])
            raise SchemaError(
                f"it has keys that the schema does not ({keys}) and leaves out some that it does"
            )

    @cached_property
    def _unknown_keys(self) -> "UnknownKeys":
        from dalsegno.spec.unknown_keys import UnknownKeys

        return UnknownKeys(self._adapter.core_schema)

    def _from_json(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(clean_json(text), by_name=True)
        except Exception as error:  # a user's validator may raise anything
            raise SchemaError.of(error) from None

    def _data(self, value: object) -> Any:
        try:
            return self._adapter.dump_python(
                value, mode="json", by_alias=False, round_trip=True, warnings=False, fallback=_unknown_value
            )
        except Exception as error:
            raise SchemaError.of(error) from None


@lru_cache(maxsize=256)
def _kept_codec(annotation: Any, spelling: str) -> TypeCodec:
    """The spelling counts, since Python takes two unions in different orders for equal."""
    return TypeCodec(annotation)


def _unknown_value(value: object) -> object:
    """Serialise what pydantic can't without an annotation. In 2.12 that includes IP addresses."""
    is_ip = isinstance(value, IPv4Address | IPv6Address | IPv4Network | IPv6Network)
    return str(value) if is_ip else reference_to(value)


@cache
def lenient() -> type["GenerateJsonSchema"]:
    """Return a schema generator that allows anything where a type has no JSON schema."""
    from pydantic.json_schema import GenerateJsonSchema

    class Lenient(GenerateJsonSchema):
        def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> dict[str, Any]:
            return {}

    return Lenient


def _check_size(value: object) -> None:
    if too_much := exceeded_limit(value, any_type=True):
        raise SchemaError(f"it {too_much}")


def _candidates(text: str) -> list[str]:
    if _is_json(text):
        return [text]
    fenced = [block for block in _FENCED.findall(text)[:_MAX_CANDIDATES] if _is_json(block)]
    return fenced or [span for span, _ in zip(_outermost(text), range(_MAX_CANDIDATES), strict=False)]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _outermost(text: str) -> Iterator[str]:
    """Yield the outermost bracketed spans. A valid part of a broken value must not count as an answer."""
    position = 0
    while opening := _OPENING.search(text, position):
        depth = 0
        for token in _TOKEN.finditer(text, opening.start()):
            depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
            if depth == 0:
                position = token.end()
                if not _ASIDE.fullmatch(text, max(0, opening.start() - 2), position):
                    yield text[opening.start() : position]
                break
        else:
            return
