"""Build a `Plan` from a user's tasks and agents, and collect every problem in them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.journal.codec import dumps
from dalsegno.spec.agent import Agent, delegate_tool_name
from dalsegno.spec.plan import Plan, PlannedTask, ResolvedAgent
from dalsegno.spec.review import Review
from dalsegno.spec.task import Task
from dalsegno.spec.tools import AnyTool, as_handler, as_tool
from dalsegno.spec.type_codecs import TypeCodec
from dalsegno.validation import Validator

_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class Planner:
    def __init__(
        self,
        tasks: Sequence[Task],
        agents: Sequence[Agent],
        is_parallel: bool,
        problems: Validator,
        resolved: Iterable[ResolvedAgent] = (),
    ) -> None:
        """`resolved` holds the agents of an earlier plan, which are not checked again."""
        self._tasks = tasks
        self._names = [task.name or f"task_{n}" for n, task in enumerate(tasks, 1)]
        self._name_of = dict(zip(tasks, self._names, strict=True))
        self._position = {name: n for n, name in enumerate(self._names)}
        self._agents = _reachable([*agents, *(task.agent for task in tasks)])
        self._is_parallel = is_parallel
        self._problems = problems
        self._resolved_agents = {each.agent: each for each in resolved}
        self._unique("tasks are named", self._names)
        self._unique("agents have the role", [agent.role for agent in dict.fromkeys(agents)])

    def plan(self, name: str) -> Plan:
        tasks = {each: self._planned(n, each) for n, each in enumerate(self._names)}
        try:
            TopologicalSorter({planned.name: planned.after for planned in tasks.values()}).prepare()
        except CycleError as error:
            self._problems.add(f"These tasks form a cycle: {' -> '.join(error.args[1])}. Remove one link.")
        return Plan(name, tasks, list(self._resolved_agents.values()), self._is_parallel)

    def _planned(self, position: int, name: str) -> PlannedTask:
        task, who = self._tasks[position], f"Task {name!r}"
        if (task.agent is None) == (task.handler is None):
            has = "neither an agent nor" if task.agent is None else "both an agent and"
            self._problems.add(f"{who} has {has} a handler. Give it exactly one.")
        resolved_agent = self._resolved_agent(task.agent, who) if task.agent is not None else None
        handler = fallback = output = None
        with self.reading(f"{who}: its handler"):
            handler = task.handler and self._checked(as_handler(task.handler), f"{who}: its handler")
        with self.reading(f"{who}: its fallback"):
            fallback = task.fallback and self._task_fallback(task.fallback, who)
        with self.reading(f"{who}: its output_type"):
            output = None if task.output_type is None else TypeCodec.of(task.output_type)
            if output:
                output.check_storable()
                _ = resolved_agent and output.schema
        self._check_constraints(task, resolved_agent, who)
        reviews = self._reviews(task, handler, who)
        return PlannedTask(
            name=name,
            task=task,
            after=self._after(position, who),
            resolved_agent=resolved_agent,
            handler=handler,
            fallback=fallback,
            output=output,
            review_before=reviews.get("before"),
            review_after=reviews.get("after"),
        )

    def plan_call(self, handler: AnyTool) -> PlannedTask:
        """Plan a task that calls the tool with a workflow's arguments, which need no schema."""
        task, who = Task(handler.name, handler=handler), f"The tool {handler.name!r}"
        with self.reading(who):
            self._checked(handler, who, takes_data=False)
        reviews = self._reviews(task, handler, who)
        before, after = reviews.get("before"), reviews.get("after")
        return PlannedTask(
            name=handler.name, task=task, handler=handler, review_before=before, review_after=after
        )

    def _after(self, position: int, who: str) -> tuple[str, ...]:
        context = self._tasks[position].context
        if context is None:
            return () if self._is_parallel or position == 0 else (self._names[position - 1],)
        after = []
        for needed in context:
            name = needed if isinstance(needed, str) else self._name_of.get(needed)
            if name is None or name not in self._position:
                label = needed if isinstance(needed, str) else needed.name or needed.description[:40]
                self._unknown(f"{who} needs the task {label!r}, which is not in tasks", label, self._names)
                continue
            if not self._is_parallel and self._position[name] > position:
                self._problems.add(f"{who} needs {name!r}, which comes after it. Put {name!r} first.")
            after.append(name)
        return tuple(dict.fromkeys(after))

    def _resolved_agent(self, agent: Agent | str, who: str) -> ResolvedAgent | None:
        if isinstance(agent, str):
            matches = [each for each in self._agents if each.role == agent]
            self._unique("agents have the role", [each.role for each in matches])
            if not matches:
                roles = [each.role for each in self._agents]
                self._unknown(f"{who} names the agent {agent!r}, which is not in agents", agent, roles)
                return None
            agent = matches[0]
        if agent not in self._resolved_agents:
            self._resolved_agents[agent] = ResolvedAgent(agent)  # first, since delegates may name each other
            self._resolve_tools(self._resolved_agents[agent])
        return self._resolved_agents[agent]

    def _resolve_tools(self, resolved_agent: ResolvedAgent) -> None:
        who = f"Agent {resolved_agent.agent.role!r}"
        tools = [as_tool(function) for function in resolved_agent.agent.tools]
        for each in tools:
            if not _TOOL_NAME.fullmatch(each.name):
                self._problems.add(
                    f"{who}: providers refuse the tool name {each.name!r}. "
                    "Use tool(function, name=...) with up to 64 letters, digits, _ or -."
                )
            if each.review and each.review.on_timeout == "continue":
                self._cannot_continue(f"{who}: the tool {each.name!r}")
            self._check_wrapped(each, who)
            with self.reading(f"{who}: the tool {each.name!r}"):
                schema = self._checked(each, f"{who}: the tool {each.name!r}").schema
                if '"$file"' in dumps(schema.parameters):
                    self._problems.add(
                        f"{who}: the tool {each.name!r} takes a File, which a model can't write. Let it take "
                        "the Context, and read the file from ctx.inputs."
                    )
        delegates = [
            found for each in resolved_agent.agent.delegates if (found := self._resolved_agent(each, who))
        ]
        names = [delegate_tool_name(each.agent.role) for each in delegates]
        self._unique(f"tools of {who} are named", [each.name for each in tools] + names)
        resolved_agent.tools.update((each.name, each) for each in tools)
        resolved_agent.delegates.update(zip(names, delegates, strict=True))

    def _checked(self, tool: AnyTool, who: str, *, takes_data: bool = True) -> AnyTool:
        if takes_data and tool.signature.names:
            _ = tool.signature.schema
        for each in tool.chain:
            _ = each.signature.returns
            if not each.signature.accepts(tool.signature.names):
                self._problems.add(f"{who}: its fallback takes other parameters. Give it the same ones.")
            if each is not tool and _holds_a_review(each):
                self._problems.add(f"{who}: its fallback has a review. Put the review on the tool itself.")
            if each.undo and not as_tool(each.undo).signature.accepts(["result"]):
                self._problems.add(f"{who}: its undo takes too much. Let it take the result and a Context.")
            if each.verifier and not each.verifier.signature.accepts(tool.signature.names):
                self._problems.add(
                    f"{who}: its verify takes other parameters. Let it take the same ones, and a Context."
                )
        return tool

    def _task_fallback(self, function: Callable[..., Any], who: str) -> AnyTool:
        fallback = self._checked(
            as_handler(function, idempotent=True), f"{who}: its fallback", takes_data=False
        )
        if not fallback.signature.accepts(["failure"]):
            self._problems.add(f"{who}: its fallback takes too much. Let it take a Context and a Failure.")
        if _holds_a_review(fallback):
            self._problems.add(f"{who}: its fallback has a review. Put the review on the task.")
        return fallback

    def _reviews(self, task: Task, handler: AnyTool | None, who: str) -> dict[str, Review]:
        reviews: dict[str, Review] = {}
        for review in filter(None, [task.review, handler.review if handler else None]):
            when = review.when or ("before" if task.handler else "after")
            if when in reviews:
                self._problems.add(f"{who} and its handler both have a review {when} it. Keep one.")
            if review.on_timeout == "continue" and when == "before":
                self._cannot_continue(who)
            reviews[when] = review
        if handler and "before" not in reviews:
            self._check_wrapped(handler, who)
        return reviews

    def _check_wrapped(self, tool: AnyTool, who: str) -> None:
        """The inner review is not taken over, since it would not see the arguments that the wrapper sets."""
        if tool.wrapped and tool.wrapped.review and not tool.has_review_for(tool.wrapped):
            self._problems.add(
                f"{who}: a partial or a decorator hides the review of {tool.wrapped.name}. Give the outer "
                "function one, as in tool(partial(...), review=...), or put @tool above the decorator."
            )

    def _cannot_continue(self, who: str) -> None:
        self._problems.add(
            f'{who} has on_timeout="continue", which works only after a task. Use "exit" or "fail".'
        )

    def _check_constraints(self, task: Task, resolved_agent: ResolvedAgent | None, who: str) -> None:
        roles = [each.agent.role for each in resolved_agent.delegates.values()] if resolved_agent else []
        for role in (*task.constraints.required, *task.constraints.max_calls) if task.constraints else ():
            if role not in roles:
                self._unknown(f"{who} constrains {role!r}, which is not a delegate of its agent", role, roles)

    def _unique(self, what: str, names: list[str]) -> None:
        for name, count in Counter(names).items():
            if count > 1:
                self._problems.add(f"{count} {what} {name!r}. Give each its own.")

    def _unknown(self, problem: str, name: str, known: list[str]) -> None:
        close = get_close_matches(str(name), known, n=1)
        self._problems.add(f"{problem}. Did you mean {close[0]!r}?" if close else f"{problem}. Add it there.")

    @contextmanager
    def reading(self, who: str) -> Iterator[None]:
        """Report any exception as a problem. Resolving annotations and building schemas run users' code."""
        try:
            yield
        except ValidationError as error:
            self._problems.add(*error.problems)
        except Exception as error:
            reason = str(error).split("\n")[0].split(". ")[0].rstrip(".")
            fix = (
                "Define it at module level"
                if "not defined" in reason
                else "Use types that pydantic validates"
            )
            self._problems.add(f"{who} has a type that can't be used ({reason}). {fix}.")


def _holds_a_review(tool: AnyTool) -> bool:
    return bool(tool.review or (tool.wrapped and tool.wrapped.review))


def _reachable(agents: Sequence[Agent | str | None]) -> list[Agent]:
    found: dict[Agent, None] = {}
    queue = list(agents)
    while queue:
        agent = queue.pop(0)
        if isinstance(agent, Agent) and agent not in found:
            found[agent] = None
            queue += agent.delegates
    return list(found)
