"""Make aiohttp find the end of a reply as the SDKs' client does.

Both of aiohttp's parsers refuse some headers that gateways send, and the reply behind them is paid for.
"""

import re
from typing import Any

from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError

MAX_HEAD = 100 * 1024  # bytes

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_INTERIM = re.compile(rb"HTTP/\S+ 1")
_LENGTH = re.compile(rb"\ncontent-length:([^\n]*)", re.I)
_CHUNKED = re.compile(rb"\ntransfer-encoding:[ \t]*chunked", re.I)


class ReplyProtocol(ResponseHandler):
    _head: bytes | None = None  # as much as has come, while a head is awaited

    def set_response_params(self, **params: Any) -> None:
        self._head = b""
        super().set_response_params(**params)

    def data_received(self, data: bytes) -> None:
        """Parse a head apart from its body, so that its status is known even if the body is broken."""
        if self._head is not None:
            data, self._head = self._head + data, None
            while b"HTTP/".startswith(data[:5]):
                if not (end := _END_OF_HEAD.search(data)):
                    if len(data) > MAX_HEAD:
                        break
                    self._head = data
                    return
                head, data = data[: end.end()], data[end.end() :]
                self._parse(_with_one_length(head))
                if self.exception():
                    return
                if not _INTERIM.match(head):
                    break
        self._parse(data)

    def _parse(self, data: bytes) -> None:
        """aiohttp's C parser tells only the connection of a broken chunk. The body's reader must hear too."""
        super().data_received(data)
        error, body = self.exception(), self._payload
        if isinstance(error, HttpProcessingError) and body is not None and not body.is_eof():
            body.set_exception(error)


def _with_one_length(head: bytes) -> bytes:
    """Chunks override a length, and a repeated length counts once. Lengths that differ stay an error."""
    lengths = [length.strip() for line in _LENGTH.findall(head) for length in line.split(b",")]
    if lengths and _CHUNKED.search(head):
        return _LENGTH.sub(b"", head)
    if len(lengths) > 1 and len(set(lengths)) == 1:
        return _LENGTH.sub(b"", head).replace(b"\n", b"\nContent-Length: %b\r\n" % lengths[0], 1)
    return head
