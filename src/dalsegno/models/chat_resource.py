"""Spare the openai SDK its walk over the history and the tools of each Chat Completions request.

The SDK looks up the type of every field of every message, to rename or format it. No field of a message needs
that. The SDK dumps a pydantic model in compiled code instead, so the history is given to it as one.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from openai import AsyncOpenAI, OpenAI
from openai.resources.chat import AsyncCompletions, Completions
from pydantic import RootModel, TypeAdapter
from pydantic_core import PydanticSerializationError

C = TypeVar("C", OpenAI, AsyncOpenAI)

_ANY: TypeAdapter[Any] = TypeAdapter(Any)


class _List(RootModel[Any]):
    """It is still a sequence, for the tracing libraries that read the arguments of `create`."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        yield from self.root

    def __len__(self) -> int:
        return len(self.root)

    def __getitem__(self, index: Any) -> Any:
        return self.root[index]


class _Messages(_List):
    """A framework has just built them, so they are not copied. The body's encoder dumps any model in them."""

    def model_dump(self, **_: Any) -> Any:
        return self.root


def quickly(options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a `create`, with its lists of plain data in the form that is not walked."""
    lists = (name for name in ("messages", "input", "tools") if isinstance(options.get(name), list))
    return options | {name: _List(options[name]) for name in lists}


class _Completions(AsyncCompletions):
    async def create(self, *, messages: Iterable[Any], **options: Any) -> Any:
        history: Any = _Messages([*messages])
        return await super().create(messages=history, **quickly(options))


class _SyncCompletions(Completions):
    def create(self, *, messages: Iterable[Any], **options: Any) -> Any:
        history: Any = _Messages([*messages])
        return super().create(messages=history, **quickly(options))


def _build_request(build: Callable[..., Any], options: Any, **rest: Any) -> Any:
    """Encode the body in compiled code too. Tracing libraries have read it by now."""
    if options.extra_json is None and options.url in ("/chat/completions", "/responses"):
        with suppress(PydanticSerializationError):  # the SDK's own error says more
            body = _ANY.dump_json(options.json_data, by_alias=True, exclude_unset=True)
            options = options.model_copy(update={"json_data": body})
    return build(options, **rest)


def with_quick_chat(copy: C) -> C:
    """`copy` is dalsegno's own copy of a client."""
    vars(copy.chat)["completions"] = (
        _SyncCompletions(copy) if isinstance(copy, OpenAI) else _Completions(copy)
    )
    if type(copy) in (OpenAI, AsyncOpenAI):  # Azure's client reads the body as it builds a request
        vars(copy)["_prepare_url"] = lru_cache(maxsize=8)(copy._prepare_url)
        vars(copy)["_build_request"] = partial(_build_request, copy._build_request)
    return copy
