"""See the answers of the agents that a tool runs. Nothing checks those that have no `Durability`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from pydantic_ai._agent_graph import _messages_ctx_var
from pydantic_ai.messages import ModelMessage

from dalsegno.context_vars import Setting
from dalsegno.workflows.external import note_cut_off


class _Capture:
    """Stands in for the state of `capture_run_messages`, which would take only the first run."""

    used = property(lambda _: False, lambda *_: None)

    def __init__(self) -> None:
        self.runs: list[list[ModelMessage]] = []

    @property
    def messages(self) -> list[ModelMessage]:
        self.runs.append(messages := list[ModelMessage]())
        return messages


@contextmanager
def watching_delegates(tool_name: str) -> Iterator[None]:
    with Setting(_messages_ctx_var, cast(Any, capture := _Capture())):
        yield
    reasons = (getattr(messages[-1], "finish_reason", None) for messages in capture.runs if messages)
    if any(reason in ("length", "content_filter") for reason in reasons):
        note_cut_off(tool_name)
