"""Note what a request holds beyond the journal's events.

A part, such as a persona or a tool's schema, is stored once in a run and is then named by its hash.
Those in the run's definition are never stored again.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dalsegno.engine.prompts import AgentSetup
from dalsegno.journal.codec import dumps
from dalsegno.journal.state import RunState
from dalsegno.models import ToolSchema
from dalsegno.spec.definition import Definition, recorded_settings


def part_id(part: object) -> str:
    """Hash JSON data. The order of its keys counts, since a model reads them in order."""
    return hashlib.sha256(dumps(part).encode()).hexdigest()[:16]


def parts_in(definition: Definition | None) -> dict[str, Any]:
    return {part_id(part): part for part in _parts_in(definition)} if definition else {}


def _parts_in(definition: Definition) -> Iterator[object]:
    for agent in definition.get("agents", ()):
        yield [agent["role"], *agent["persona"]]
        yield agent["settings"]
        yield from ([name, *tool] for name, tool in agent["tools"].items())
    yield from (task["output type"] for task in definition.get("tasks", {}).values() if "output type" in task)


@dataclass
class Note:
    """The `sent` field of an attempt, with all the parts that it names."""

    fields: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)

    def add(self, part: object) -> str:
        self.parts[name := part_id(part)] = part
        return name

    def add_offer(
        self, tools: tuple[ToolSchema, ...], output_schema: dict[str, Any] | None, settings: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Add what a request has beside its text, and return the names of those parts."""
        names = [self.add([tool.name, tool.description, tool.parameters]) for tool in tools]
        return given(
            tools=names,
            output_schema=None if output_schema is None else self.add(output_schema),
            settings=settings and self.add(recorded_settings(settings)),
        )

    def add_setup(self, setup: AgentSetup) -> None:
        """The journal has the templates' inputs, so the templates are noted and not their text."""
        self.fields["agent"] = self.add(
            given(
                persona=self.add(setup.persona),
                delegates={name: self.add(persona) for name, persona in setup.delegates.items()},
                **self.add_offer(setup.tools, setup.output_schema, setup.settings),
            )
        )

    def to_record(self, run: RunState, **attempt: object) -> dict[str, Any] | None:
        """Call this as the event is written, when no other task can be recording the same part."""
        new = {name: part for name, part in self.parts.items() if name not in run.request_parts}
        defined = parts_in(run.definition) if new and not run.start.is_workflow else {}
        new = {name: part for name, part in new.items() if name not in defined}
        return {**self.fields, **given(parts=new, **attempt)} or None


def given(**fields: object) -> dict[str, Any]:
    """Return the fields that are not empty."""
    return {name: value for name, value in fields.items() if value}
