"""A recording has only a note where a guardrail blocked a text. A replay blocks that note in turn."""

from collections.abc import Callable
from copy import copy
from functools import partial, wraps
from typing import Any

from dalsegno.engine.recordings.blocked import verdict_in
from dalsegno.outputs import TaskOutput
from dalsegno.spec.type_codecs import TypeCodec
from dalsegno.testing.replays.comparing import json_or_text


def blocking_again(guardrail: Callable[[TaskOutput], Any]) -> Callable[[TaskOutput], Any]:
    @wraps(guardrail, assigned=["__name__"], updated=())
    def guard(output: TaskOutput) -> Any:
        return verdict_in(output.raw) or guardrail(output)

    return guard


def passing_blocked(codec: TypeCodec) -> TypeCodec:
    """Copy a codec so that it lets a note through to the guardrails, whatever its type."""

    def unless_blocked(method: Callable[[Any], Any], data: Any) -> Any:
        return data if verdict_in(data) else method(data)

    def from_json(text: str) -> Any:
        data = json_or_text(text)
        return data if verdict_in(data) else codec._from_json(text)

    passing = copy(codec)
    vars(passing).update(
        load=partial(unless_blocked, codec.load),
        _data=partial(unless_blocked, codec._data),
        _from_json=from_json,
    )
    return passing
