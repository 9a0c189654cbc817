"""Settle a LangChain tool's unknown outcome with its `verify` function."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from copy import deepcopy
from typing import Any

from langchain_core.messages import ToolCall

from dalsegno.engine.verification import Finding, Inconclusive, VerifyRung, check_until_certain, has_twin
from dalsegno.integrations.langchain.ladder import LoggedLadder
from dalsegno.integrations.langchain.tool_options import ToolOptions
from dalsegno.integrations.langchain.transcript import Transcript
from dalsegno.spec.context import Context


async def verify_tool_call(
    call: ToolCall, options: ToolOptions, transcript: Transcript, abandoned: Future[Any] | None
) -> Finding:
    """Find out whether the call took effect.

    Args:
        abandoned: Done when an attempt that ran into its timeout has really ended.

    Raises:
        Inconclusive: A person has to settle it. There is no message if the tool has no `verify`.
    """
    verifier, arguments = options.verifier, transcript.arguments(call)
    if verifier is None:
        raise Inconclusive
    if has_twin(verifier, arguments.data, (each.data for each in transcript.other_calls(call))):
        raise Inconclusive(
            "The conversation has an identical call, which its verify function could take for this one."
        )

    def bind() -> Callable[[], Any]:
        return verifier.signature.applied(deepcopy(arguments.values), Context)

    async def has_ended() -> bool:
        return abandoned is None or abandoned.done()

    rung = VerifyRung(call["name"], verifier, bind)
    return await check_until_certain(
        lambda: rung.ask(LoggedLadder(options.recovery)), has_ended, options.verify_after
    )
