"""Make a `handoff(...)` lead to a durable agent, and make its `on_handoff` a step."""

from __future__ import annotations

import asyncio
import inspect
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from agents import Agent, Handoff, RunContextWrapper
from pydantic import ValidationError

from dalsegno.failures import EnsembleError
from dalsegno.integrations.openai_agents.agent_run import current_run
from dalsegno.models import ToolCall
from dalsegno.workflows.external import on_loop, storable

if TYPE_CHECKING:
    from dalsegno.integrations.openai_agents.agent import Family


class DurableHandoff(Handoff[Any, Any]):
    """`target` is the agent that it leads to, or `None` if a function of the user's picks that."""

    target: Agent[Any] | None
    _given: Handoff[Any, Any]
    _family: Family

    @classmethod
    def of(cls, given: Handoff[Any, Any], family: Family) -> DurableHandoff:
        if isinstance(given, cls):
            return given
        self = object.__new__(cls)
        vars(self).update(vars(given), on_invoke_handoff=self._hand_off, _given=given, _family=family)
        self.target = given._agent_ref and given._agent_ref()  # type: ignore[assignment]
        if self.target:
            self._agent_ref = weakref.ref(family.view(self.target))
        if given.failure_error_function:
            self.failure_error_function = self._word_error
        return self

    def _word_error(self, context: RunContextWrapper[Any], error: Exception) -> Any:
        if isinstance(error, EnsembleError):
            raise error
        return self._given.failure_error_function(context, error)  # type: ignore[misc]

    async def _hand_off(self, context: RunContextWrapper[Any], text: str) -> Any:
        invoke = self._given.on_invoke_handoff
        if not (self._options.get("on_handoff") and self._fits(text)):
            return self._family.view(await invoke(context, text))
        run, loop, name = current_run(), asyncio.get_running_loop(), self.tool_name
        watch = run.watch(context.context)

        async def call_back() -> object:
            with watch:
                await on_loop(loop, invoke(context, text))  # type: ignore[arg-type]
            return storable(watch.changes)

        changes = await run.session.run(name, text, call_back, idempotent=name in self._family.idempotent)
        watch.restore(changes if isinstance(changes, dict) else None)
        return self._family.view(self.target)

    def fails_on(self, call: ToolCall) -> bool:
        """Whether the SDK would raise for the call's arguments, and tell the model nothing."""
        return call.name == self.tool_name and not (self.failure_error_function or self._fits(call.arguments))

    @property
    def _options(self) -> Mapping[str, Any]:
        """What `handoff` was given. It is empty for a `Handoff` of the user's own."""
        made_by_sdk = getattr(self._given.on_invoke_handoff, "args", ()) if self.target else ()
        return inspect.getclosurevars(made_by_sdk[0]).nonlocals if made_by_sdk else {}

    def _fits(self, text: str) -> bool:
        try:
            if input_type := self._options.get("type_adapter"):
                input_type.validate_json(text, strict=True)
        except ValidationError:
            return False
        return True
