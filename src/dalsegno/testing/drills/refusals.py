"""Whether a tool's declarations cover an injected error.

A drill raises urllib's errors, and a tool lists those of its own HTTP client.
"""

from collections.abc import Iterator
from urllib.error import HTTPError

from dalsegno.spec.foreign import is_mcp
from dalsegno.spec.tools import AnyTool
from dalsegno.testing.drills.faults import Bug

_STATUS_ERRORS = frozenset(
    """urllib.HTTPError httpx.HTTPStatusError httpx2.HTTPStatusError requests.HTTPError botocore.ClientError
    aiohttp.ClientResponseError openai.APIStatusError anthropic.APIStatusError""".split()  # noqa: SIM905
)
_CONNECT_ERRORS = frozenset(
    """urllib.URLError httpx.ConnectError httpx2.ConnectError requests.ConnectionError
    aiohttp.ClientConnectorError botocore.EndpointConnectionError openai.APIConnectionError
    anthropic.APIConnectionError builtins.ConnectionRefusedError""".split()  # noqa: SIM905
)
_MCP_REFUSAL_STATUSES = (401, 402, 429)


class ListedError(Exception):
    """Every fake tool lists this. It is classified as its cause, so a 5xx behind it is still no refusal."""


def is_listed(error: BaseException, tool: AnyTool) -> bool:
    """Whether the tool would raise this fault as a type that it lists among its refusals."""
    listed = tuple(tool.refusal_types)
    match error:
        case HTTPError(code=status) if is_mcp(tool.function):
            return status in _MCP_REFUSAL_STATUSES or bool(listed)
        case HTTPError(code=status):
            is_for_this_status = any(getattr(each, "status_code", None) == status for each in listed)
            return is_for_this_status or _covers(listed, _STATUS_ERRORS)
        case ConnectionRefusedError():
            return is_mcp(tool.function) or _covers(listed, _CONNECT_ERRORS)
    return isinstance(error, Bug) and isinstance(error, listed) and not is_mcp(tool.function)


def _covers(listed: tuple[type[BaseException], ...], names: frozenset[str]) -> bool:
    return any(not names.isdisjoint(_family(each)) for each in listed)


def _family(cls: type[BaseException]) -> Iterator[str]:
    """`package.Class` for a class and all that derive from it."""
    yield f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
    for subclass in cls.__subclasses__():
        yield from _family(subclass)
