"""From a call of one of `Flow`'s methods to a step: what it is, and the task that does it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dalsegno.engine.task_scope import Execution
from dalsegno.errors import ValidationError
from dalsegno.failures import redact_output
from dalsegno.files.file import WRITTEN_FILE, File
from dalsegno.journal.codec import dumps
from dalsegno.journal.events import StepKind
from dalsegno.models import Model
from dalsegno.pipeline import Pipeline
from dalsegno.runtime.clock import Duration
from dalsegno.runtime.records import keyword_record, with_fields
from dalsegno.spec.agent import Agent
from dalsegno.spec.canonical import canonical
from dalsegno.spec.data import digest
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.plan import PlannedTask, ResolvedAgent
from dalsegno.spec.planning import Planner
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.task import Task
from dalsegno.spec.templates import escaped
from dalsegno.spec.tools import AnyTool, Tool, as_tool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.validation import Validator
from dalsegno.workflows.arguments import CallSignature, JsonForm, json_form
from dalsegno.workflows.function import Function
from dalsegno.workflows.receivers import Receivers

if TYPE_CHECKING:
    from dalsegno.workflows.branches import Branch
    from dalsegno.workflows.function_run import FunctionRun
    from dalsegno.workflows.step_run import StepRun

StepKey = str | int | None


@keyword_record
class StepRequest:
    """One step, before it is known whether the journal has it.

    Attributes:
        subject: The agent's role, the tool's name or the child's name.
        signature: Equal for steps that are the same.
        receiver: A digest of the agent or the object that it goes to. See `Receivers`.
        planned: Its task, under the name that it would like to have.
        text: What a review is about.
        secrets: The arguments, if there is a secret among them.
        run_with: Takes the step, if it is one of another framework's agent.
    """

    kind: StepKind
    subject: str
    signature: str
    planned: PlannedTask
    receiver: str = ""
    key: str | None = None
    arguments: dict[str, Any] | None = None
    models: Sequence[Model] = ()
    text: str | None = None
    child: Pipeline | None = None
    secrets: Mapping[str, Any] | None = field(default=None, repr=False)
    run_with: Callable[[FunctionRun, StepRequest, Branch], StepRun] | None = None

    @property
    def name(self) -> str:
        return self.planned.name

    @property
    def declares_effect(self) -> bool:
        return self.planned.handler is not None and self.planned.handler.has_effect

    @property
    def has_effect(self) -> bool:
        """Whether it may have one. An idempotent tool has, if it reads its idempotency key."""
        return self.planned.handler is not None and self.planned.handler.needs_intent


class StepBuilder:
    """Checks each step before anything of it runs. It looks at each agent and function only once.

    Attributes:
        substitute: Gives what to use in place of an agent, a `Task`, a function or a child, and then in place
            of the whole request. A step's signature is always that of the original.
    """

    def __init__(self, function: Function, execution: Execution, receivers: Receivers) -> None:
        self.substitute, self.receivers = function.substitute, receivers
        self._agents, self._execution = [*map(self.substitute, function.agents)], execution
        self._resolved: dict[object, list[ResolvedAgent]] = {}
        self._calls: dict[object, tuple[PlannedTask, PlannedTask]] = {}

    def ask(self, agent: Agent | str, prompt: str, key: StepKey, options: Mapping[str, Any]) -> StepRequest:
        with Validator("flow.ask") as problems:
            problems.expect(isinstance(agent, Agent | str), "agent", agent, "an Agent or a role")
            problems.text("prompt", prompt)
            for name in options.keys() - _ASK_OPTIONS:
                problems.add(f"it has no option {name!r}. Choose from: key, {', '.join(_ASK_OPTIONS)}.")
            attached = {
                file.sha256[:12]
                for file in problems.items("files", options.get("files", ()))
                if isinstance(file, File)
            }
            if isinstance(prompt, str) and set(WRITTEN_FILE.findall(prompt)) - attached:
                problems.add(
                    "its prompt has a File written into it, which the model would not see. Pass it in files=."
                )
        expected = options.get("expected_output")
        literal = {"expected_output": escaped(expected)} if isinstance(expected, str) else {}
        task = self.substitute(Task(escaped(prompt), agent=agent, **{**options, **literal}))
        with Validator() as problems:
            plan = Planner([task], self._agents, False, problems, self._resolved.get(agent, ())).plan("step")
        plan.check_inputs(self._execution.inputs)
        self._resolved[agent] = plan.resolved_agents
        (planned,) = plan.tasks.values()
        if planned.output:
            fallback = planned.fallback and _exact(planned.fallback)
            planned = with_fields(planned, output=planned.output.exact(), fallback=fallback)
        role, key, schema = planned.role or "", _checked(key), planned.output and planned.output.schema
        return self._step(
            kind="ask",
            subject=role,
            signature=digest("ask", role, prompt, expected, schema, *planned.files),
            receiver=self.receivers.see(role, agent),
            planned=with_fields(planned, name=task.name or key or role),
            key=key,
            models=plan.models,
        )

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], key: StepKey
    ) -> StepRequest:
        while isinstance(function, partial):
            function, args, kwargs = function.func, (*function.args, *args), {**function.keywords, **kwargs}
        (original, planned), key = self._planned_calls(function), _checked(key)
        name = original.name
        _check_own_key(original, args, kwargs, key)
        arguments, given = _bound(original, args, kwargs)
        passed = arguments if planned is original else _bound(planned, args, kwargs)[0]
        flaw = "is a lambda" if name == "<lambda>" else given.flaw and f"is given {given.flaw}"
        if flaw and key is None:
            raise ValidationError(
                f"{name} {flaw}, so a resume could not tell which call this is. Name the step with "
                'flow.call(..., key="..."), or take clients and credentials from the Context\'s deps.'
            )
        bare = function.function if isinstance(function, Tool) else function
        owner = bare.__self__ if inspect.ismethod(bare) else bare
        return self._step(
            kind="call",
            subject=name,
            signature=digest("call", name, given.data, *([] if owner is bare else [type(owner).__name__])),
            receiver=self.receivers.see(name, owner),
            secrets=arguments.values if given.flaw else None,
            planned=with_fields(planned, name=key or name, arguments=passed),
            key=key,
            arguments=arguments.data,
        )

    def review(self, prompt: str, text: str | None, timeout: Duration | None, key: StepKey) -> StepRequest:
        with Validator("flow.review") as problems:
            problems.text("prompt", prompt)
            problems.instance("text", text, str, "some text")
        review, key = Review(escaped(redact_output(prompt)), timeout=timeout), _checked(key)
        planned = PlannedTask(name=key or "review", task=Task("A person decides."), review_after=review)
        signature = digest("review", prompt, text)
        return self._step(
            kind="review", subject="review", signature=signature, planned=planned, key=key, text=text
        )

    def run(self, child: Pipeline, inputs: Mapping[str, Any] | None, key: StepKey) -> StepRequest:
        with Validator("flow.run") as problems:
            problems.instance("the child", child, Pipeline, "an Ensemble or a workflow", optional=False)
        child, key = self.substitute(child), _checked(key)
        accepted = child.program.accept({} if inputs is None else inputs)
        identity = child.program.identity(inputs or {}, accepted)
        return self._step(
            kind="run",
            subject=child.name,
            signature=digest("run", child.name, child.program.is_workflow, identity),
            planned=PlannedTask(name=key or child.name, task=Task(f"Run {escaped(child.name)}.")),
            key=key,
            arguments=accepted,
            models=child.program.models,
            child=child,
        )

    def _step(self, **fields: Any) -> StepRequest:
        step: StepRequest = self.substitute(StepRequest(**fields))
        return step

    def _planned_calls(self, function: Any) -> tuple[PlannedTask, PlannedTask]:
        """The task that calls the function, and the one that calls its substitute."""
        is_hashable = type(function).__hash__ is not None
        if is_hashable and (known := self._calls.get(function)):
            return known
        if isinstance(function, Pipeline):
            raise ValidationError(
                f"{function.name!r} is a pipeline. Run it with flow.run({function.name}, inputs)."
            )
        deps, substitute = self._execution.deps, self.substitute(function)
        original = _planned_call(function, deps)
        calls = original, original if substitute is function else _planned_call(substitute, deps)
        if is_hashable:
            self._calls[function] = calls
        return calls


_ASK_OPTIONS = (
    "name",
    "expected_output",
    "output_type",
    "files",
    "only_if",
    "input_guardrails",
    "output_guardrails",
    "review",
    "constraints",
    "fallback",
    "optional",
    "timeout",
)


def _planned_call(function: Any, deps: object) -> PlannedTask:
    handler = replace(as_tool(function))
    with Validator() as problems:
        planner = Planner([], [], False, problems)
        with planner.reading(f"The tool {handler.name!r}"):
            if not isinstance(handler.function, ForeignFunction):
                signature = CallSignature(handler.function, deps)
                vars(handler)["signature"] = signature
            handler = _exact(handler)
        return planner.plan_call(handler)


def _exact(tool: AnyTool) -> AnyTool:
    """Copy the tool and its fallbacks, so that they refuse a result which the journal would change."""
    exact, signature = copy(tool), with_fields(tool.signature, returns=tool.signature.returns.exact())
    vars(exact).update(signature=signature, _fallbacks=tuple(map(_exact, tool.chain[1:])))
    return exact


def _check_own_key(
    call: PlannedTask, args: tuple[Any, ...], kwargs: Mapping[str, Any], key: str | None
) -> None:
    names = call.handler.signature.names if call.handler and key is not None else []
    if "key" in names[len(args) :] and "key" not in kwargs:
        raise ValidationError(
            f"{call.name} has a parameter named key, and flow.call takes key= as the step's name. Pass the "
            f"function's own by position, or with partial({call.name}, key=...)."
        )


def _bound(call: PlannedTask, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Arguments, JsonForm]:
    assert call.handler
    signature = call.handler.signature
    try:
        if isinstance(signature, CallSignature):
            return signature.bind_call(args, kwargs)
        named = {**dict(zip(signature.names[: len(args)], args, strict=True)), **kwargs}
        given = json_form(named)
        return replace(signature.bind(dumps(canonical(named, str))), data=given.data), given
    except (TypeError, ValueError, SchemaError) as error:
        raise ValidationError(f"The arguments don't fit {call.name}: {error}. Correct the call.") from None


def _checked(key: StepKey) -> str | None:
    if key is None:
        return None
    text = str(key) if type(key) is int else key
    with Validator() as problems:
        problems.identifier("key", text)
    return str(text)
