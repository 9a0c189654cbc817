"""The prompts and messages that dalsegno itself sends to a model."""

import json
from collections.abc import Iterable

from dalsegno.engine.task_scope import TaskScope
from dalsegno.failures import Failure
from dalsegno.files import File
from dalsegno.models import Message, ToolSchema
from dalsegno.spec.agent import Agent
from dalsegno.spec.templates import render, variables

LOOP_WARNING = (
    "[You have made the same calls and got the same results three times. "
    "Do something different, or give your final answer.]"
)
TOOLS_ARE_OFF = "Not run: tools are off. Reply with the corrected answer."
YES = "Yes."
DONE_WITHOUT_RESULT = "The call took effect, as was confirmed afterwards. Its result was not recorded."


def system(scope: TaskScope, agent: Agent) -> str:
    inputs = scope.files.with_labels(scope.execution.inputs)
    return _paragraphs(
        f"Your role: {agent.role}",
        agent.goal and f"Your goal: {render(agent.goal, inputs)}",
        agent.background and render(agent.background, inputs),
    )


def files_in_persona(scope: TaskScope, agent: Agent) -> list[File]:
    """Return the input files that the agent's goal or background names. No system prompt can hold them."""
    names = variables(f"{agent.goal} {agent.background}")
    return scope.files.files_in([scope.execution.inputs.get(name) for name in names])


def opening(scope: TaskScope) -> Message:
    """Build the first message from the prompt that the task started with, which a resume may have kept.

    It has the task's files, those that the prompt names, and those that the tasks in its context gave.
    """
    task, output, table = scope.state.started, scope.planned.output, scope.files
    assert task
    inputs, sources = scope.execution.inputs, _sources(scope)
    labelled = table.with_labels(inputs)
    text = _paragraphs(
        render(task.description, labelled),
        task.expected_output and f"Expected output: {render(task.expected_output, labelled)}",
        *(_context(scope, name) for name in sources),
        f"Answer with only JSON that fits this schema:\n{json.dumps(output.schema)}" if output else None,
    )
    given = [*task.files, *variables(f"{task.description} {task.expected_output}")]
    data = [inputs.get(each) if isinstance(each, str) else each for each in given]
    data += [draft.parsed for name in sources if (draft := scope.run.tasks[name].draft)]
    return Message("user", text, files=tuple(dict.fromkeys(table.files_in(data))))


def _context(scope: TaskScope, source: str) -> str:
    earlier, name = scope.run.tasks[source], scope.siblings[source].local_name
    if not (draft := earlier.draft):
        return f"The output of the task {name!r} is missing: {earlier.why_missing}."
    label = " (degraded: something failed on the way to it)" if earlier.degraded else ""
    text = scope.files.text_for_model(draft.parsed) if scope.files.files_in(draft.parsed) else draft.raw
    return f"Output of the task {name!r}{label}:\n{text}"


def _sources(scope: TaskScope) -> list[str]:
    """In a plain sequence, a task with no output passes on its own context."""
    names, tasks = list(scope.planned.after), scope.siblings
    if scope.planned.task.context is None:
        while names and not scope.run.tasks[names[0]].draft and tasks[names[0]].task.context is None:
            if not tasks[names[0]].after:
                break
            names[:0] = tasks[names[0]].after
    return names


def delegate_schema(name: str, agent: Agent, scope: TaskScope) -> ToolSchema:
    inputs = scope.files.with_labels(scope.execution.inputs)
    goal = f" Their goal: {render(agent.goal, inputs)}" if agent.goal else ""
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
    return ToolSchema(name, f"Hand work to the {agent.role}, and get their answer.{goal}", parameters)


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
