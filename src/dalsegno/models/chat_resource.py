"""Spare the openai SDK its walk over the history of each Chat Completions request.

The SDK looks up the type of every field of every message, to rename or format it. No field of a message needs
that. The SDK dumps a pydantic model in compiled code instead, so the history is given to it as one.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from openai import AsyncOpenAI
from openai.resources.chat import AsyncCompletions
from pydantic import RootModel


class _History(RootModel[Any]):
    """It is still a sequence, for the tracing libraries that read the arguments of `create`."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        yield from self.root

    def __len__(self) -> int:
        return len(self.root)

    def __getitem__(self, index: Any) -> Any:
        return self.root[index]


class _Completions(AsyncCompletions):
    async def create(self, *, messages: Iterable[Any], **options: Any) -> Any:
        history: Any = _History([*messages])
        return await super().create(messages=history, **options)


def with_quick_chat(copy: AsyncOpenAI) -> AsyncOpenAI:
    """`copy` is dalsegno's own copy of a client."""
    vars(copy.chat)["completions"] = _Completions(copy)
    return copy
