"""A tool, a handler or a fallback whose calls are answered from the recording."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from dalsegno.engine.invocations import NoEffect
from dalsegno.engine.recordings.blocked import verdict_in
from dalsegno.failures import Failure, Kind
from dalsegno.journal.state import Result
from dalsegno.runtime.threads import call_within
from dalsegno.spec.context import Context
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool, as_tool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.spec.verification import Done
from dalsegno.testing.fake_functions import adapted
from dalsegno.testing.replays.comparing import json_or_text
from dalsegno.testing.replays.guardrails import passing_blocked
from dalsegno.testing.replays.player import FindAsker, Player
from dalsegno.testing.replays.script import RecordedExchange


class _Values(dict[str, Any]):
    """A call's values, which carry the model's arguments as JSON data to the function."""

    chosen: dict[str, Any]


class FakeFunction:
    """Stands in for a function and its fallbacks.

    Args:
        given: The arguments that a workflow gave, or `None` if a model chooses them.
        own: The test's function, for the calls that the recording lacks.
    """

    def __init__(
        self,
        player: Player,
        original: AnyTool,
        find: FindAsker,
        given: dict[str, Any] | None,
        own: Callable[..., Any] | None,
    ) -> None:
        self._player, self._original, self._find, self._given, self._own = player, original, find, given, own

    def tool(self) -> AnyTool:
        """The engine calls a tool only through its signature, so the copies differ in that alone."""
        chain = tuple(map(self._copy, self._original.chain))
        for n, each in enumerate(chain):
            vars(each)["_fallbacks"] = chain[n + 1 :]
        return chain[0]

    def _copy(self, original: AnyTool) -> AnyTool:
        tool, signature = copy(original), copy(original.signature)
        returns = passing_blocked(original.signature.returns)
        vars(signature).update(
            returns=returns,
            bind=partial(_bind, original.signature.bind),
            copied=lambda values: values,
            applied=lambda values, context: partial(self._play, original, values, context),
        )
        verify = _done if original.name in self._player.script.settled_without_result else None
        verifier = verify and as_tool(verify, idempotent=True)
        vars(tool).update(signature=signature, verify=verify, verifier=verifier)
        return tool

    async def _play(self, tool: AnyTool, values: Mapping[str, Any], context: Callable[[], Context]) -> Any:
        player, asker, name = self._player, self._find(), self._original.name
        arguments = getattr(values, "chosen", {}) if self._given is None else self._given
        by_model = self._given is None or asker.subject in player.external_tools
        exchange = player.find_call(asker, name, arguments, self._read, by_model=by_model)
        if exchange is None:
            if self._own is None:
                await player.fail_for_call(asker, name, arguments, by_model=by_model)
            value = await call_within(partial(adapted(self._own, name, [*values]), values), None)
            return tool.signature.returns.store(value)
        call = exchange.call
        assert call
        if tool.signature.takes_context and (call.used_key or call.took_effect):
            _ = context().idempotency_key
        has_fallback = tool is self._original and len(tool.chain) > 1
        await player.attempt(exchange, asker, has_fallback=has_fallback)
        result = deepcopy(self._result(tool, exchange))
        return NoEffect(result) if call.is_read_only else result

    def _read(self, arguments: str) -> object:
        try:
            return (
                self._original.signature.bind(arguments).chosen
                if self._given is None
                else json_or_text(arguments)
            )
        except SchemaError:
            return json_or_text(arguments)

    def _result(self, tool: AnyTool, exchange: RecordedExchange) -> Result:
        result = exchange.result
        assert result
        if result.by_hand and result.value is None:
            raise Failure(Kind.OUTCOME_UNKNOWN, "It was settled as done, with no result.").replace()
        if result.by_hand or verdict_in(result.value):
            return result
        try:
            tool.signature.returns.load(result.value)
        except SchemaError as error:
            self._player.fail(
                f"The recorded result of {exchange} does not fit its type: {error}",
                "If the type has changed, export a new run. If a value is redacted, put a dummy there.",
            )
        return result


def _bind(bind: Callable[[str], Arguments], text: str) -> Arguments:
    arguments = bind(text)
    values = _Values(arguments.values)
    values.chosen = arguments.chosen
    return replace(arguments, values=values)


def _done(ctx: Context) -> Done:
    """Settles a call again that a person settled with no result."""
    return Done()
