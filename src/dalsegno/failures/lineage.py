"""Inspect an exception's classes and causes without importing its library."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

# Packages that catch a network error only to raise it again under a name of their own.
_TRANSPORTS = frozenset(
    """aiohappyeyeballs aiohttp anthropic anyio asyncio botocore contextlib geopy h11 h2 http httpcore
    httpcore2 httpx httpx2 openai requests socket ssl truststore urllib urllib3""".split()  # noqa: SIM905
)


def names(value: object) -> list[str]:
    """`package.Class` for the value's class and each of its bases, nearest first."""
    return [f"{_package(cls.__module__)}.{cls.__name__}" for cls in type(value).__mro__]


def attribute(value: object, name: str) -> object:
    """The attribute, or `None` if it is missing or raises, as the text of an unread response does."""
    try:
        return getattr(value, name, None)
    except Exception:
        return None


def message_of(exception: BaseException) -> str:
    try:
        return str(exception).strip()
    except BaseException:  # whatever a broken __str__ raises must not replace the error being described
        return "<unprintable>"


def wrapped(exception: BaseException) -> BaseException | None:
    """The error that a library's exception stands for, even where it was raised without `from`."""
    for inner in (exception.__cause__, attribute(exception, "reason"), *exception.args[:2]):
        if isinstance(inner, BaseException):
            return inner
    context = exception.__context__
    return context if context is not None and caught_by_transport(context) else None


def caught_by_transport(exception: BaseException) -> bool:
    """Whether this is an inner step of some library's error, and never reached the caller's code."""
    caught_at = exception.__traceback__
    return caught_at is not None and _package(caught_at.tb_frame.f_globals.get("__name__")) in _TRANSPORTS


def raised_in(exception: BaseException) -> str:
    """`package.function` of the innermost Python frame, or an empty string if it was never raised."""
    frames = [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
    return f"{_package(frames[-1].f_globals.get('__name__'))}.{frames[-1].f_code.co_name}" if frames else ""


def ancestors(exception: BaseException) -> Iterator[BaseException]:
    """Everything that the exception was raised from or while handling, even with `from None`."""
    seen = {id(exception)}
    pending = [exception]
    while pending:
        current = pending.pop()
        members = current.exceptions if isinstance(current, BaseExceptionGroup) else ()
        for earlier in (current.__cause__, current.__context__, *members):
            if earlier is not None and id(earlier) not in seen:
                seen.add(id(earlier))
                pending.append(earlier)
                yield earlier


def _package(module: object) -> str:
    return str(module).partition(".")[0]
