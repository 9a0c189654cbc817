"""A model with a role and tools."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.models import Model, resolve_model
from dalsegno.recovery import Recovery
from dalsegno.spec.data import digest
from dalsegno.spec.langchain_tools import is_langchain_tool
from dalsegno.spec.tools import Invocable
from dalsegno.validation import Validator


@dataclass(frozen=True, eq=False)
class Agent:
    """Works on a task by calling its model and its tools until the model answers.

    Attributes:
        model: "openai:NAME", "anthropic:NAME", a `Model` or a LangChain chat model.
        fallback_models: Tried in order when `model` fails. Their answers are labelled degraded.
        settings: Sent with every request: `temperature`, `max_tokens` and so on.
        delegates: Agents, or their roles, that this one may hand work to.
        max_iterations: Model turns for one task.
        recovery: In place of the pipeline's.
    """

    role: str
    _: KW_ONLY
    goal: str | None = None
    background: str | None = None
    model: str | Model | Invocable | None = None
    fallback_models: Sequence[str | Model | Invocable] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Callable[..., Any] | Invocable] = ()
    delegates: Sequence[Agent | str] = ()
    max_iterations: int = 25
    recovery: Recovery | None = None
    models: tuple[Model, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        with Validator(f"Agent {self.role!r}") as problems:
            problems.text("role", self.role)
            problems.text("goal", self.goal, optional=True)
            problems.instance("background", self.background, str, "text")
            problems.instance("settings", self.settings, Mapping, "a dict", optional=False)
            for each in problems.items("tools", self.tools):
                wanted = "its .tools()" if hasattr(each, "tools") else "a function"  # such as an MCP server
                problems.expect(callable(each) or is_langchain_tool(each), "one of tools", each, wanted)
            for delegate in problems.items("delegates", self.delegates):
                problems.expect(
                    isinstance(delegate, Agent | str), "a delegate", delegate, "an Agent or a role"
                )
            problems.count("max_iterations", self.max_iterations)
            problems.instance("recovery", self.recovery, Recovery)
            object.__setattr__(self, "models", tuple(self._resolve_models(problems)))

    def _resolve_models(self, problems: Validator) -> list[Model]:
        models = []
        for model in (self.model, *problems.items("fallback_models", self.fallback_models)):
            if model is None:
                problems.add('it has no model. Give model="openai:NAME", "anthropic:NAME" or a Model.')
                continue
            try:
                models.append(resolve_model(model))
            except ValidationError as error:
                problems.add(*error.problems)
        return models


def delegate_tool_name(role: str) -> str:
    """Return the name of the tool that delegates to this role. Providers allow only ASCII."""
    slug = re.sub(r"[^a-z0-9]+", "_", role.lower()).strip("_")
    if not role.isascii() or not slug or len(slug) > 50:
        slug = f"{slug[:40]}_{digest(role)[:6]}".lstrip("_")
    return f"delegate_to_{slug}"
