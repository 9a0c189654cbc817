"""Record what a tool changes in the SDK's `context`, since a replay does not run the tool."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, get_type_hints

from dalsegno.integrations.openai_agents.signatures import any_data
from dalsegno.spec.data import digest
from dalsegno.spec.type_codecs import SchemaError, TypeCodec
from dalsegno.workflows.external import Session


class ContextChanges:
    """Serves one run and the agents that it has as tools, which share its context."""

    def __init__(self) -> None:
        self.restored: dict[str, str] = {}  # the digest of the value that a replay last gave each field

    def watch(self, context: object) -> Watch:
        return Watch(context, self)


class Watch:
    """Is entered around each attempt at one call. Only the fields that change are stored."""

    def __init__(self, context: object, changes: ContextChanges) -> None:
        self._context, self._restored = context, changes.restored
        self._before: dict[str, Any] | None = None
        self._changed: dict[str, Any] = {}

    def __enter__(self) -> None:
        if self._before is None:
            self._before = _snapshot(self._context)

    def __exit__(self, *_: object) -> None:
        before = self._before or {}
        self._changed = {
            name: {"was": digest(before.get(name)), "value": value}
            for name, value in _snapshot(self._context).items()
            if name not in before or before[name] != value
        }

    async def record(self, session: Session, tool: str, key: object) -> None:
        """Record the changes if the call has just run, or else make them again."""
        if self._context is None:
            return

        async def changed() -> dict[str, Any]:
            return self._changed

        recorded = await session.run(f"{tool}.context", key, changed, idempotent=True)
        if self._before is not None or not recorded:
            return
        now = _snapshot(self._context)
        for name, change in recorded.items():
            # A context that has outlived the first execution has the change already, and maybe later ones.
            if digest(now.get(name)) in (change["was"], self._restored.get(name)):
                _assign(self._context, name, change["value"])
                self._restored[name] = digest(change["value"])


def _snapshot(context: Any) -> dict[str, Any]:
    if isinstance(context, MutableMapping):
        values = context
    elif is_dataclass(context):
        values = {each.name: getattr(context, each.name, None) for each in fields(context)}
    else:
        values = getattr(context, "__dict__", {})
    snapshot = {}
    for name, value in values.items():
        with suppress(SchemaError):  # a client or a connection is no data
            snapshot[name] = any_data().dump(value)
    return snapshot


def _assign(context: Any, name: str, data: Any) -> None:
    if isinstance(context, MutableMapping):
        context[name] = data
        return
    with suppress(Exception):  # a field with no type, or with one that its value does not fit
        data = TypeCodec(get_type_hints(type(context))[name]).load(data)
    object.__setattr__(context, name, data)
