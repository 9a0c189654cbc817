"""The prompts and messages that dalsegno itself sends to a model."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dalsegno.failures import Failure
from dalsegno.files.references import FileTable
from dalsegno.journal.state import Call, Conversation, RunState
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.spec.signatures import Signature
from dalsegno.spec.templates import render, variables

LOOP_WARNING = (
    "[You have made the same calls and got the same results three times. "
    "Do something different, or give your final answer.]"
)
TOOLS_ARE_OFF = "Not run: tools are off. Reply with the corrected answer."
YES = "Yes."
DONE_WITHOUT_RESULT = "The call took effect, as was confirmed afterwards. Its result was not recorded."


def _delegation(task: str) -> None: ...


DELEGATION = Signature(_delegation, context_first=False)


class Persona(NamedTuple):
    """An agent's role, and the templates of its goal and background."""

    role: str
    goal: str | None
    background: str | None


@dataclass(frozen=True, kw_only=True)
class AgentSetup:
    """What an agent's requests take from the pipeline's code. `delegates` are by the names of their tools."""

    persona: Persona
    tools: tuple[ToolSchema, ...] = ()
    delegates: Mapping[str, Persona] = field(default_factory=dict)
    output_schema: dict[str, Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskMaterial:
    """What a task's prompts take from its run. `sources` are the tasks whose outputs it is given."""

    run: RunState
    name: str
    inputs: Mapping[str, Any]
    files: FileTable
    sources: Sequence[str]


class Prompt:
    """Builds the requests of one conversation, for the engine and for a reader of the journal alike."""

    def __init__(self, material: TaskMaterial, setup: AgentSetup, opening: Message) -> None:
        (role, goal, background), inputs = setup.persona, material.files.with_labels(material.inputs)
        self._setup = setup
        self._system = _paragraphs(
            f"Your role: {role}",
            goal and f"Your goal: {render(goal, inputs)}",
            background and render(background, inputs),
        )
        # No system prompt can hold a file, so those that the persona names go with the first message.
        named = material.files.files_in([material.inputs.get(n) for n in variables(f"{goal} {background}")])
        self._opening = replace(opening, files=tuple(dict.fromkeys([*opening.files, *named])))
        delegates = (_delegate_schema(name, each, inputs) for name, each in setup.delegates.items())
        self.tools = (*setup.tools, *delegates)

    def request(self, conversation: Conversation) -> Request:
        return Request(
            system=self._system,
            messages=(self._opening, *conversation.messages),
            tools=() if conversation.repairing else self.tools,
            withheld_tools=self.tools if conversation.repairing else (),
            output_schema=self._setup.output_schema,
            settings=self._setup.settings,
        )


def opening(material: TaskMaterial, schema: dict[str, Any] | None) -> Message:
    """Build the first message from the prompt that the task started with, which a resume may have kept.

    It has the task's files, those that the prompt names, and those that the tasks in its context gave.
    """
    tasks, inputs, table = material.run.tasks, material.inputs, material.files
    task, labelled = tasks[material.name].started, table.with_labels(inputs)
    assert task
    text = _paragraphs(
        render(task.description, labelled),
        task.expected_output and f"Expected output: {render(task.expected_output, labelled)}",
        *(_context(material, name) for name in material.sources),
        None if schema is None else f"Answer with only JSON that fits this schema:\n{json.dumps(schema)}",
    )
    given = [*task.files, *variables(f"{task.description} {task.expected_output}")]
    data = [inputs.get(each) if isinstance(each, str) else each for each in given]
    data += [draft.parsed for name in material.sources if (draft := tasks[name].draft)]
    return Message("user", text, files=tuple(dict.fromkeys(table.files_in(data))))


def delegated_task(call: Call) -> Message:
    """Build a delegate's first message from the call to it, whose arguments are valid."""
    assert call.request
    return Message("user", DELEGATION.bind(call.request.arguments).values["task"])


def _context(material: TaskMaterial, source: str) -> str:
    earlier, files = material.run.tasks[source], material.files
    name = source.removeprefix(f"{earlier.parent}/") if earlier.parent else source
    if not (draft := earlier.draft):
        return f"The output of the task {name!r} is missing: {earlier.why_missing}."
    label = " (degraded: something failed on the way to it)" if earlier.degraded else ""
    text = files.text_for_model(draft.parsed) if files.files_in(draft.parsed) else draft.raw
    return f"Output of the task {name!r}{label}:\n{text}"


def _delegate_schema(name: str, persona: Persona, inputs: Mapping[str, Any]) -> ToolSchema:
    goal = f" Their goal: {render(persona.goal, inputs)}" if persona.goal else ""
    task = {
        "type": "string",
        "description": "What to do, with all that they need to know. They see nothing else.",
    }
    parameters = {
        "type": "object",
        "properties": {"task": task},
        "required": ["task"],
        "additionalProperties": False,
    }
    return ToolSchema(name, f"Hand work to the {persona.role}, and get their answer.{goal}", parameters)


def unknown_tool(name: str, offered: Iterable[str]) -> str:
    return f"There is no tool {name!r}. The tools are: {', '.join(offered) or 'none'}."


def invalid_arguments(reason: object) -> str:
    return f"Not run: the arguments are invalid ({reason}). Correct them and call again."


def over_cap(role: str, cap: int) -> str:
    return f"Refused: the {role} may be called at most {cap} times in this task. Go on without."


def call_failed(failure: Failure) -> str:
    return f"The call failed ({failure.kind}): {failure.message}"


def repeated(earlier_answer: str | None) -> str:
    if earlier_answer is None:
        return "Not run again: this very call has already taken effect. Its result awaits a review."
    return (
        f"Not run again: this very call has already been made, and took effect. Its result: {earlier_answer}"
    )


def declined(reason: str, *, has_run: bool) -> str:
    what = "The call ran, but a reviewer withheld its result" if has_run else "Not run: a reviewer declined"
    return f"{what}. Their reason: {reason}" if reason else f"{what}."


def sent_back(feedback: str, *, has_run: bool) -> str:
    return f"{'The call ran, but' if has_run else 'Not run:'} a reviewer asks for a change: {feedback}"


def edited_call(arguments: object, result: str) -> str:
    return (
        f"A reviewer changed the arguments to {json.dumps(arguments, ensure_ascii=False)}. Result: {result}"
    )


def correction(problem: str) -> str:
    return f"Your answer was not accepted: {problem}\nReply with the corrected answer only."


def reminder(tool_names: Iterable[str]) -> str:
    return f"Before you answer, you must call: {', '.join(tool_names)}."


def revision(feedback: str) -> str:
    return f"A reviewer asks you to revise your answer: {feedback}"


def _paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)
