"""The secrets whose values are known: registered keys, the environment's, and those in a run's `deps`."""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from itertools import islice
from operator import itemgetter
from types import FunctionType, MemberDescriptorType, ModuleType
from urllib.parse import quote, quote_plus, unquote

from dalsegno.context_vars import Setting
from dalsegno.failures.json_text import json_in
from dalsegno.failures.secret_names import (
    field_name,
    is_header_pair,
    is_secret_field,
    is_secret_name,
    looks_secret,
)

_MIN_LENGTH = 6
_MAX_DEPTH = 6
_MAX_MEMBERS = 500  # of one container
_MAX_OBJECTS = 10_000
_MAX_FIELD_SECRETS = 500  # each is one more search of every text

# Placeholders for a key that a local server does not check. Redacting them would only garble messages.
_PLACEHOLDER = re.compile(
    r"(.)\1*|(no|not|un)[ _-]?(key|needed|required|set|used)|api[ _-]?key|placeholder|password|secret|default"
    r"|required|disabled|enabled|example|unknown|anything|ollama|openai|lm-studio|postgres|bearer|[\d.]{1,7}",
    re.I,
)
_URL_PASSWORD = re.compile(r"[\w+.-]{1,30}://[^\s/:@]*:([^\s/]+)@")

_SCALARS = {int, float, bool, type(None)}
_NOTHING_TO_HIDE = nullcontext()

_registered: set[str] = set()
_leaked: set[str] = set()  # of some run's `deps`, and found in what that run handed back
_scoped: ContextVar[frozenset[str]] = ContextVar("dalsegno_secrets", default=frozenset())
_only_given = ContextVar("dalsegno_only_given_secrets", default=False)
# Each is true if it is a secret of an agent's `deps`, which the run may not hand back either.
_collected: ContextVar[dict[str, bool] | None] = ContextVar("dalsegno_collected_secrets", default=None)


def register_secret(value: str | None) -> None:
    """Keep this value out of all that dalsegno shows, for the life of the process.

    A placeholder such as `none`, or anything under six characters, is ignored.
    """
    if isinstance(value, str):
        _registered.update(_spellings(value))


def hiding(deps: object) -> AbstractContextManager[object]:
    """Within this block, also hide the strings that `deps` holds under secret-like names.

    `deps` is searched once, on entry, and none of its properties is run. The scope follows the context:
    into tasks and `asyncio.to_thread`, but not into a bare thread.
    """
    return hiding_values(() if deps is None else [*_secrets_in(deps)])


def hiding_for_the_run(deps: object) -> AbstractContextManager[object]:
    """Like `hiding`, for an agent's own `deps`. In a run, their secrets stay hidden after the block."""
    secrets = [] if deps is None else [*_secrets_in(deps)]
    if _collected.get() is None:
        return hiding_values(secrets)
    collect_values(secrets, of_deps=True)
    return _NOTHING_TO_HIDE


def hiding_fields(data: object) -> AbstractContextManager[object]:
    """Within this block, also hide the strings that JSON-like `data` holds in fields such as `password`."""
    return hiding_values(_secret_fields(data))


def field_secrets(data: object) -> frozenset[str]:
    """Return every spelling of the strings that JSON-like `data` holds in fields such as `password`."""
    return frozenset(_secret_fields(data))


def collecting_secrets() -> AbstractContextManager[object]:
    """Within this block, `collect_secrets` has an effect, also across tasks."""
    return Setting(_collected, {})


def collect_secrets(data: object, objects: object = None) -> list[str]:
    """Hide and return what `hiding_fields(data)` and `hiding(objects)` would, until the collecting ends."""
    if found := _secret_fields(data) + ([] if objects is None else [*_secrets_in(objects)]):
        collect_values(found)
    return found


def collect_values(secrets: Iterable[str], *, of_deps: bool = False) -> None:
    """Hide these strings until the collecting block ends. If there are too many, the first ones go."""
    if (collected := _collected.get()) is not None:
        collected |= {secret: of_deps or collected.get(secret, False) for secret in secrets}
        if len(collected) > _MAX_FIELD_SECRETS:  # those of `deps` go last
            for oldest, _ in sorted(collected.copy().items(), key=itemgetter(1))[:-_MAX_FIELD_SECRETS]:
                collected.pop(oldest, None)


def keep_hiding(texts: Iterable[str], others: Iterable[str] = ()) -> None:
    """Go on hiding, after the block has ended, those of its secrets and of `others` that are in `texts`."""
    of_deps = [secret for secret, is_of_deps in (_collected.get() or {}).copy().items() if is_of_deps]
    if secrets := [*_scoped.get(), *of_deps, *others]:
        _leaked.update(secret for text in texts for secret in secrets if secret in text)


def hiding_values(secrets: Collection[str]) -> AbstractContextManager[object]:
    """Within this block, also hide these strings."""
    if not secrets:
        return _NOTHING_TO_HIDE
    return Setting(_scoped, _scoped.get().union(secrets))


def known_secrets() -> frozenset[str]:
    """Every spelling of every secret that is known here and now."""
    found_on_the_way = () if _only_given.get() else (*_leaked, *(_collected.get() or ()))
    return _scoped.get().union(_registered, _environment.secrets(), found_on_the_way)


def only_given_secrets() -> AbstractContextManager[object]:
    """Within this block, what is redacted does not depend on what runs have come across so far."""
    return Setting(_only_given, True)


def is_registered(secret: str) -> bool:
    """Whether this was declared a secret, as opposed to found under a secret-like name."""
    return secret in _registered


class _Environment:
    """Searches the environment again only when it has changed."""

    def __init__(self) -> None:
        self._latest: tuple[object, set[str]] = None, set()

    def secrets(self) -> set[str]:
        stored = os.environ._data  # type: ignore[attr-defined]  # decoding every variable would cost far more
        variables, secrets = self._latest
        if variables != stored:
            variables, secrets = (copy := stored.copy()), set()
            for name, value in (map(os.fsdecode, variable) for variable in copy.items()):
                if not name.endswith("APPLICATION_CREDENTIALS"):  # a path
                    secrets.update(_secrets_of(value, is_secret_name(name)))
            self._latest = variables, secrets
        return secrets


_environment = _Environment()


def _secrets_of(value: str, is_secret: bool) -> set[str]:
    if "@" in value and (url := _URL_PASSWORD.match(value)):
        return _spellings(url[1]) | _spellings(unquote(url[1]))
    return _spellings(re.sub(r"^(?i:bearer|basic|token) ", "", value)) if is_secret else set()


def _spellings(value: str) -> set[str]:
    """The secret as it is, and as a URL, JSON or a repr would show it."""
    value = value.strip()
    if len(value) < _MIN_LENGTH or _PLACEHOLDER.fullmatch(value):
        return set()
    encoded = value.encode(errors="replace")
    return {value, quote(encoded, safe=""), quote_plus(encoded), json.dumps(value)[1:-1], repr(value)[1:-1]}


def _secret_fields(data: object) -> list[str]:
    """Search breadth first, up to the limit.

    An object under a secret name may also hold a region or a user, so its values count if they look secret.
    """
    found: list[str] = []
    likely: list[str] = []  # they come last, so that they crowd out no other
    pending: list[tuple[object, object, bool]] = [("", data, False)]
    for name, value, is_in_secret in pending:  # which grows meanwhile
        if isinstance(value, str):
            found += _secrets_of(value, is_secret_field(str(name), value))
            if is_in_secret and len(likely) < _MAX_FIELD_SECRETS and looks_secret(value):
                likely += _secrets_of(value, True)
            if len(found) >= _MAX_FIELD_SECRETS:
                return found[:_MAX_FIELD_SECRETS]
            if inner := json_in(value):
                pending.append((name, inner, is_in_secret))
        elif isinstance(value, (list, tuple)):
            pending += [(name, item, is_in_secret) for item in value if type(item) not in _SCALARS]
            if is_header_pair(value):
                pending.append((value[0], value[1], is_in_secret))
        elif isinstance(value, (dict, Mapping)):
            is_in_secret = is_in_secret or (name != "" and is_secret_field(str(name), value))
            for key, member in value.items():
                if type(member) not in _SCALARS:
                    pending.append((field_name(value, key), member, is_in_secret))
    return (found + likely)[:_MAX_FIELD_SECRETS] if likely else found


def _secrets_in(deps: object) -> Iterator[str]:
    """Search breadth first, so that the bounds cut off what is deepest."""
    pending = deque([(deps, False, 0)])
    seen: dict[tuple[int, bool], object] = {}  # holds the objects, so that no id is used twice
    while pending and len(seen) < _MAX_OBJECTS:
        value, is_secret, depth = pending.popleft()
        if (id(value), is_secret) in seen:
            continue
        seen[id(value), is_secret] = value
        with suppress(Exception):  # a container that cannot be read must not stop the run
            if issubclass(type(value), str):
                yield from _secrets_of(str.__str__(value), is_secret)
            elif type(value) is bytes:
                yield from _secrets_of(value.decode(), is_secret)
            elif depth < _MAX_DEPTH and len(pending) < _MAX_OBJECTS:
                for name, member in islice(_members(value), _MAX_MEMBERS):
                    inherits = is_secret and issubclass(type(value), Mapping | list | tuple | set | frozenset)
                    named = type(name) is str and is_secret_name(name)
                    pending.append((member, inherits or named, depth + 1))


def _members(value: object) -> Iterator[tuple[object, object]]:
    """List what a value stores, by name. `isinstance` is avoided because it would load a lazy proxy."""
    cls = type(value)
    if issubclass(cls, type | ModuleType | FunctionType | int | float):
        return
    if issubclass(cls, Mapping) and isinstance(value, Mapping):
        yield from value.items()
    elif issubclass(cls, list | tuple | set | frozenset) and isinstance(
        value, list | tuple | set | frozenset
    ):
        fields = iter(getattr(cls, "_fields", ()))
        yield from ((next(fields, None), member) for member in value)
    else:
        with suppress(AttributeError):
            yield from object.__getattribute__(value, "__dict__").items()
        for base in cls.__mro__[:-1]:
            for name, member in vars(base).items():
                if type(member) is MemberDescriptorType:  # a slot
                    with suppress(AttributeError):
                        yield name, member.__get__(value)
                elif type(member) is str and not name.startswith("__"):
                    yield name, member
