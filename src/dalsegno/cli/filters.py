"""The options that filter runs, for every command that takes them."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any, cast

from typer import Option

from dalsegno.cli import options
from dalsegno.journal.filters import Filters
from dalsegno.outputs import ExitReason, Need, Status


def _option(kind: Any, flag: str, about: str, metavar: str | None = None) -> Any:
    option = Option(flag, metavar=metavar, help=about, case_sensitive=False, rich_help_panel="Filters")
    return Annotated[kind, option]


_OPTIONS = {
    "search": _option(str | None, "--search", "A part of an id, a label or a short input.", "TEXT"),
    "pipeline": _option(str | None, "--pipeline", "The pipeline's name.", "NAME"),
    "batch": _option(str | None, "--batch", "The batch's name.", "NAME"),
    "labels": _option(list[str] | None, "--label", "A label; repeatable.", "KEY=VALUE"),
    "since": _option(str | None, "--since", "Started or had a failure since: 2h, 7d or a date.", "AGE"),
    "kind": _option(str | None, "--kind", "Had a failure of this kind, such as auth.", "KIND"),
    "source": _option(str | None, "--source", "Had a failure of this model, tool or task.", "NAME"),
    "degraded": _option(bool, "--degraded", "Only the degraded."),
    "retrying": _option(bool, "--retrying", "Only those that are retrying a failed attempt."),
    "status": _option(Status | None, "--status", "Their status."),
    "exit_reason": _option(ExitReason | None, "--exit-reason", "How they ended."),
    "need": _option(Need | None, "--need", "What holds them up."),
}


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options in place of its parameter `filters`, which gets those that were used."""

    @wraps(command)
    def filtered(**given: Any) -> None:
        values = {name: given.pop(name) for name in _OPTIONS}
        values["labels"] = options.pairs(values["labels"], "--label") or None
        used = {name: value for name, value in values.items() if value not in (None, False)}
        command(filters=cast(Filters, used), **given)

    own = [parameter for name, parameter in signature(command).parameters.items() if name != "filters"]
    shared = [
        Parameter(
            name, Parameter.KEYWORD_ONLY, default=False if kind.__origin__ is bool else None, annotation=kind
        )
        for name, kind in _OPTIONS.items()
    ]
    filtered.__signature__ = signature(command).replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    filtered.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return filtered
