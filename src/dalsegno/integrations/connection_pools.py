"""Let the user's async HTTP client serve runs that each have an event loop of their own.

A pooled connection works only on the loop that opened it. On another, a request is sent and paid for, and its
reply is lost.
"""

import asyncio
import threading
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from dalsegno.integrations.views import copy_with

C = TypeVar("C")

_owners: WeakKeyDictionary[Any, asyncio.AbstractEventLoop] = WeakKeyDictionary()
_lock = threading.Lock()


def for_this_loop(client: C) -> C:
    """Return the httpx client or, while another running loop uses it, a copy that keeps no connections."""
    loop, parts = asyncio.get_running_loop(), vars(client)
    with _lock:
        if (owner := _owners.setdefault(client, loop)).is_closed():
            for transport in (parts["_transport"], *parts["_mounts"].values()):
                if hasattr(transport, "_pool"):
                    transport._pool._connections = []
            owner = _owners[client] = loop
    if owner is loop:
        return client
    mounts = {pattern: _unpooled(transport) for pattern, transport in parts["_mounts"].items()}
    return copy_with(client, _transport=_unpooled(parts["_transport"]), _mounts=mounts)


def _unpooled(transport: Any) -> Any:
    if not hasattr(transport, "_pool"):  # a transport of the user's own
        return transport
    pool = copy_with(transport._pool, _connections=[], _requests=[], _max_keepalive_connections=0)
    return copy_with(transport, _pool=pool)
