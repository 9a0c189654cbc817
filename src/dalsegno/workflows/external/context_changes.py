"""Record what a tool changes in its run's context or deps, since a replay does not run the tool."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from dalsegno.failures import redact_data
from dalsegno.journal.codec import dumps
from dalsegno.spec.content import left_out
from dalsegno.spec.data import digest
from dalsegno.spec.type_codecs import SchemaError, TypeCodec
from dalsegno.workflows.external.session import Session

_MASK = "**********"  # how pydantic writes a `SecretStr`
_ITEMS = "[items]"  # the one field of a context that is a list

Changes = dict[str, dict[str, Any]]  # by field: the digest of what it `was`, and its `value`. No secrets.


class Watch:
    """Is entered around each attempt at one call. Only the fields that change are stored.

    Args:
        restored: The digest of the value that a replay last gave each field, in this run and its delegates.
    """

    def __init__(self, context: object, session: Session, restored: dict[str, str]) -> None:
        self._context, self._session, self._restored = context, session, restored
        self._before: dict[str, Any] | None = None
        self.changes: Changes | None = None

    def __enter__(self) -> None:
        if self._before is None:
            self._before = _snapshot(self._context)

    def __exit__(self, *_: object) -> None:
        before, self.changes = self._before or {}, None
        for name, value in _snapshot(self._context).items():
            if name not in before or repr(before[name]) != repr(value):  # since 1 == True
                was = {} if _is_secret(name, before.get(name)) else {"was": digest(before.get(name))}
                change = was if _is_secret(name, value) else {**was, "value": value}
                self.changes = {**(self.changes or {}), name: change}

    def restore(self, changes: Changes | None) -> None:
        """Make the recorded changes again, unless the call has just run."""
        if self._before is not None or not changes:
            return
        now = _snapshot(self._context)
        for name, change in changes.items():
            # A context that has outlived the first execution has the change already, and maybe later ones.
            if "was" in change and digest(now.get(name)) not in (change["was"], self._restored.get(name)):
                continue
            if "value" in change:
                _assign(self._context, name, change["value"])
                self._restored[name] = digest(change["value"])
            else:
                self._session.note_undone(f"A replay could not restore {name!r}, a secret in the context.")

    async def record_failed(self, tool: str, key: object) -> None:
        """A call that failed has no result to carry its changes, so they take a step of their own."""

        async def changes() -> object:
            if self._before is None:
                return left_out("its changes to the context", None, "The run stopped as the call failed.")
            return self.changes

        if self._context is not None:
            recorded = await self._session.run(f"{tool}.context", key, changes, idempotent=True)
            self.restore(recorded if isinstance(recorded, dict) else None)


def _is_secret(name: str, value: object) -> bool:
    return bool(value) and (_MASK in dumps(value) or redact_data({name: value}) != {name: value})


def _snapshot(context: Any) -> dict[str, Any]:
    if isinstance(context, MutableMapping):
        values = context
    elif isinstance(context, list):
        values = {_ITEMS: context}
    elif is_dataclass(context):
        values = {each.name: getattr(context, each.name, None) for each in fields(context)}
    else:
        values = getattr(context, "__dict__", {})
    snapshot = {}
    for name, value in values.items():
        with suppress(SchemaError):  # a client or a connection is no data
            data = TypeCodec.of(Any).dump(value)
            snapshot[name] = f"{_MASK}{id(value)}" if data == _MASK else data  # so that a new one shows
    return snapshot


def _assign(context: Any, name: str, data: Any) -> None:
    if name == _ITEMS:
        context[:] = data
        return
    is_mapping = isinstance(context, MutableMapping)
    with suppress(Exception):  # a field with no type, or with one that its value does not fit
        if not is_mapping:
            data = TypeCodec(get_type_hints(type(context))[name]).load(data)
    held: Any = context.get(name) if is_mapping else getattr(context, name, None)
    if type(held) is type(data) is list:  # the caller may hold it too
        held[:] = data
    elif type(held) is type(data) and type(held) in (dict, set):
        held.clear()
        held.update(data)
    elif is_mapping:
        context[name] = data
    else:
        object.__setattr__(context, name, data)
