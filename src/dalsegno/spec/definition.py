"""A pipeline's definition: all that shapes its results, as JSON data that each run records.

Code, limits, recovery policies and fallback models are no part of it. They decide whether a run gets a
result, and a fallback's result is labelled anyway.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dalsegno.failures import redact_output
from dalsegno.journal.codec import dumps
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import TypeCodec

if TYPE_CHECKING:
    from dalsegno.spec.plan import Plan, PlannedTask, ResolvedAgent

Definition = dict[str, Any]


def definition_of_plan(plan: Plan) -> Definition:
    """Build a plan's definition. Agents are referred to by position, since two may share a role."""
    from pydantic_core import to_jsonable_python

    numbers = {resolved_agent: n for n, resolved_agent in enumerate(plan.resolved_agents)}
    definition = {
        "tasks": {name: _task(planned, numbers) for name, planned in plan.tasks.items()},
        "agents": [_agent(resolved_agent, numbers) for resolved_agent in plan.resolved_agents],
    }
    as_json = dumps(to_jsonable_python(definition, inf_nan_mode="strings", fallback=_type_name))
    return json.loads(as_json)  # type: ignore[no-any-return]


def _task(planned: PlannedTask, numbers: dict[ResolvedAgent, int]) -> dict[str, Any]:
    parts = {
        "prompt": [planned.task.description, planned.task.expected_output],
        "files": [each if isinstance(each, str) else each.sha256 for each in planned.task.files],
        "dependencies": sorted(planned.after),
        "output type": planned.output and _schema(planned.output),
        "handler": planned.handler and [planned.handler.name, _parameters(planned.handler)],
        "agent": numbers.get(planned.resolved_agent) if planned.resolved_agent else None,
    }
    return {name: part for name, part in parts.items() if part not in (None, [])}


def _agent(resolved_agent: ResolvedAgent, numbers: dict[ResolvedAgent, int]) -> dict[str, Any]:
    agent = resolved_agent.agent
    return {
        "role": agent.role,
        "persona": [agent.goal, agent.background],
        "model": agent.models[0].name,
        "settings": recorded_settings(agent.settings),
        "tools": {name: [tool.description, _parameters(tool)] for name, tool in resolved_agent.tools.items()},
        "delegates": [numbers[each] for each in resolved_agent.delegates.values()],
    }


_CREDENTIALS = ("extra_headers", "extra_query", "api_key")


def recorded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return an agent's settings as JSON data, without credentials."""
    from pydantic_core import to_jsonable_python

    kept = {name: redact_output(value) for name, value in settings.items() if name not in _CREDENTIALS}
    return to_jsonable_python(kept, inf_nan_mode="strings", fallback=_type_name)  # type: ignore[no-any-return]


def _parameters(tool: AnyTool) -> object:
    return tool.signature.schema if tool.signature.names else None


def _schema(codec: TypeCodec) -> object:
    with suppress(Exception):  # a handler's type needs no JSON schema
        return codec.schema
    return codec.name


def _type_name(value: object) -> str:
    return type(value).__name__


def differences(old: Definition, new: Definition) -> dict[str, list[str]]:
    """Return what has changed, by task, in phrases such as "the persona of agent 'Clerk'"."""
    found = {}
    for name in {**old["tasks"], **new["tasks"]} if old != new else ():
        if name not in old["tasks"] or name not in new["tasks"]:
            found[name] = [f"task {name!r} ({'new' if name in new['tasks'] else 'removed'})"]
            continue
        before, after = dict(_parts(old, name)), dict(_parts(new, name))
        # A part that only one of them has belongs to an agent that was replaced, which is named too.
        if changed := [part for part in after if part in before and before[part] != after[part]]:
            found[name] = changed
    return found


def prompts(definition: Definition) -> list[object]:
    """Return the prompts of the tasks, and the personas of their agents."""
    parts = (part for name in sorted(definition["tasks"]) for part in _parts(definition, name))
    return [value for label, value in parts if label.startswith(("the prompt", "the persona"))]


def _parts(definition: Definition, name: str) -> Iterator[tuple[str, object]]:
    task, agents = definition["tasks"][name], definition["agents"]
    for part in ("prompt", "files", "dependencies", "output type", "handler"):
        yield f"the {part} of task {name!r}", task.get(part)
    reached = [task["agent"]] if "agent" in task else []
    yield f"the agent of task {name!r}", [agents[number]["role"] for number in reached]
    for number in reached:  # it grows as delegates are found
        agent = agents[number]
        for part in ("persona", "model", "settings", "tools"):
            yield f"the {part} of agent {agent['role']!r}", agent[part]
        yield f"the delegates of agent {agent['role']!r}", [agents[n]["role"] for n in agent["delegates"]]
        reached += [n for n in agent["delegates"] if n not in reached]
