"""What the middleware reads from LangGraph's checkpointer."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import CONFIG_KEY_CHECKPOINTER, START

from dalsegno.errors import StoreError, ValidationError
from dalsegno.integrations.langchain.transcript import messages_of, request_id
from dalsegno.runtime.threads import in_thread
from dalsegno.workflows.external import Host

PATIENCE = 5.0  # seconds for a checkpoint to be saved
_DURABILITY = "__pregel_durability"

_Input = tuple[str | None, str | None]  # the ids of an input's checkpoint and of its human message
_inputs: dict[str, _Input] = {}  # by a later checkpoint's id, so that a turn's history is read once
_MAX_INPUTS = 10_000

# For each thread of an in-memory checkpointer: a workflow's execution that has used it, and where.
_users: WeakKeyDictionary[InMemorySaver, dict[str, tuple[object, RunnableConfig]]] = WeakKeyDictionary()


def configurable() -> Mapping[str, Any]:
    """What LangGraph says about the node that is running."""
    return (var_child_runnable_config.get() or {}).get("configurable", {})


@dataclass(frozen=True)
class Thread:
    """The thread of the node that is running, at the checkpoint that the node began from."""

    saver: BaseCheckpointSaver[Any]
    configurable: Mapping[str, Any]

    @classmethod
    def current(cls) -> Thread | None:
        saver = configurable().get(CONFIG_KEY_CHECKPOINTER)
        return cls(saver, configurable()) if isinstance(saver, BaseCheckpointSaver) else None

    @property
    def id(self) -> str:
        return str(self.configurable.get("thread_id"))

    def check_for_workflow(self, host: Host | None) -> None:
        """Refuse a checkpointer from which a replay would get the messages of an earlier execution."""
        saver = self.saver
        if isinstance(saver, InMemorySaver) and type(saver.storage) is defaultdict:
            user, users = host and host.shared(Thread, object), _users.setdefault(saver, {})
            earlier, checkpoint = users.get(self.id, (user, {}))
            if host is None or earlier is user or not saver.get_tuple(checkpoint):
                users[self.id] = user, self._at("")
                return
            problem = f"The agent's InMemorySaver holds the thread {self.id!r} from before this execution"
        elif host:
            problem = f"The agent has a persistent checkpointer ({type(saver).__name__})"
        else:
            return
        raise ValidationError(
            f"{problem}, so a replay of the workflow would add its messages a second time. Leave the "
            "checkpointer out, since the journal records every call, or make an InMemorySaver inside the "
            "workflow's function."
        )

    def check_durability(self) -> None:
        """Refuse to save so late that an agent which is killed after a side effect has no way to go on."""
        if self.configurable.get(_DURABILITY) == "exit":
            raise ValidationError(
                'With durability="exit", a kill leaves no checkpoint to go on from, so the side effects of '
                'that turn would be made again. Leave the option out, or give durability="sync".'
            )

    async def origin(self, request: str | None, *, is_async: bool) -> _Input:
        """Return the ids of the checkpoint whose input was the human message `request`, and of that message.

        `request` is `None` if a summary has replaced the message.
        No other turn has that id, whatever its thread and its messages are called. This first waits until
        the checkpoints that hold the model's call are saved, so that a kill can't lose them.
        """
        read = partial(self._read, is_async=is_async)
        give_up = time.monotonic() + PATIENCE
        for namespace in sorted(self.configurable["checkpoint_map"], reverse=True):  # the root comes last
            while not (saved := await read(self._at(namespace))) and time.monotonic() < give_up:
                await asyncio.sleep(0.005)
        if saved is None:
            saved = await read({"configurable": {"thread_id": self.configurable["thread_id"]}})
            if not (saved and _request_in(saved) == request):
                raise StoreError(
                    f"The checkpointer has not saved this turn of thread {self.id!r} within {PATIENCE:g} s, "
                    "so its side effect was not started. Check the checkpointer, then run the agent again."
                )
        found, brought = await _input_before(saved, read)
        return (found, brought) if request in (brought, None) else (None, request)

    async def before(self, request: str | None, *, is_async: bool) -> tuple[str, _Input] | None:
        """Return the id of the last checkpoint before that human message came, and the origin of its turn."""
        read = partial(self._read, is_async=is_async)
        saved = await read(self._at("")) or await read(
            {"configurable": {"thread_id": self.configurable["thread_id"]}}
        )
        while saved and saved.parent_config:
            is_its_input = saved.metadata.get("source") == "input" and _request_in(saved) == request
            if (saved := await read(saved.parent_config)) and is_its_input:
                return saved.checkpoint["id"], await _input_before(saved, read)
        return None

    async def _read(self, config: RunnableConfig, *, is_async: bool) -> CheckpointTuple | None:
        return await (self.saver.aget_tuple(config) if is_async else in_thread(self.saver.get_tuple, config))

    def _at(self, namespace: str) -> RunnableConfig:
        place = {"checkpoint_ns": namespace, "checkpoint_id": self.configurable["checkpoint_map"][namespace]}
        return {"configurable": {"thread_id": self.configurable["thread_id"], **place}}


async def _input_before(
    start: CheckpointTuple, read: Callable[[RunnableConfig], Awaitable[CheckpointTuple | None]]
) -> _Input:
    saved: CheckpointTuple | None = start
    found: _Input | None = None
    while saved and not (found := _inputs.get(saved.checkpoint["id"])):
        if saved.metadata.get("source") == "input":
            found = saved.checkpoint["id"], _request_in(saved)
            break
        saved = await read(saved.parent_config) if saved.parent_config else None
    if len(_inputs) >= _MAX_INPUTS:
        _inputs.clear()
    return _inputs.setdefault(start.checkpoint["id"], found or (None, None))


def _request_in(saved: CheckpointTuple) -> str | None:
    values = saved.checkpoint["channel_values"]
    messages = messages_of(values.get(START, values))
    return request_id(messages if isinstance(messages, list | tuple) else [messages])


def loop_in(settings: Mapping[str, Any]) -> Any:
    """Return LangGraph's loop from a node's `configurable`, which reaches it only through its scheduler."""
    call = settings.get("__pregel_call")
    return call and call.keywords["schedule_task"].__self__
