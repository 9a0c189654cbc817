"""What `swap` does to another framework's agent: its tools are replaced, and its models are refused."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.journal.codec import dumps
from dalsegno.models import Reply
from dalsegno.models.base import OnText
from dalsegno.spec.tools import AnyTool, Tool
from dalsegno.testing.fake_functions import adapted, defaults_of
from dalsegno.workflows.external import ExternalModel, ExternalTool

_FRAMEWORKS = ("agents", "pydantic_ai", "langchain", "langchain_core", "langgraph")
_MAX_OBJECTS = 20_000


class RefusedModel(ExternalModel):
    """Ends the run in place of a model that `swap` was asked to replace, and can't."""

    def __init__(self, model: ExternalModel, agent: str) -> None:
        self.name, self._agent, self._endpoint = model.name, agent, model.endpoint

    @property
    def endpoint(self) -> Hashable | None:
        return self._endpoint

    def prepare(self) -> None:
        raise self._refusal()

    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        raise self._refusal()

    def _refusal(self) -> ValidationError:
        return ValidationError(
            f"swap can't replace the model {self.name} of {self._agent!r}, since another framework builds "
            "its requests and reads its replies. It was not called. Point that model at a ScriptedServer, "
            "or use replay."
        )


def with_fake(
    tool: ExternalTool, fake: Callable[..., Any] | None, swapped: Callable[[AnyTool], AnyTool]
) -> ExternalTool:
    """Replace the tool's function if there is a `fake`. `swapped` does so for its other functions."""
    options = tool.options or tool.declared
    if isinstance(fake, Tool):
        tool, fake = replace(tool, options=fake, idempotent=False), fake.function
    elif options:
        tool = replace(tool, options=swapped(options))
    if fake is None:
        return tool
    defaults, signature = defaults_of(tool.parameters), tool.as_tool().signature
    call_fake = adapted(fake, tool.name, [*defaults])

    def invoke(arguments: dict[str, Any]) -> Any:
        return call_fake(defaults | dict(signature.bind(dumps(arguments)).values))

    return replace(tool, invoke=invoke)


def names_in_agent(agent: object) -> Iterator[str]:
    """Yield the names inside another framework's agent, among which are those of its tools."""
    values, seen = [agent] if _is_foreign(agent) else [], set[int]()
    for value in values:  # the list grows as parts are found
        if id(value) in seen or len(seen) > _MAX_OBJECTS:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            values += value.values() if isinstance(value, dict) else value
        elif _is_foreign(value):
            with suppress(TypeError):  # it has slots
                if isinstance(name := vars(value).get("name"), str):
                    yield name
                values += vars(value).values()


def _is_foreign(value: object) -> bool:
    return any(each.__module__.partition(".")[0] in _FRAMEWORKS for each in type(value).__mro__)
