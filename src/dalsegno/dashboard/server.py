"""Serve the dashboard on a loopback address."""

import secrets
import socket
from concurrent.futures import Future, wait
from typing import Self

import uvicorn

from dalsegno.dashboard.app import create_app
from dalsegno.errors import ValidationError
from dalsegno.runs import Runs
from dalsegno.runtime.threads import spawn, wait_for
from dalsegno.validation import Validator
from dalsegno.workers import Worker

_HOST = "127.0.0.1"


class Dashboard:
    """Serves in a thread of its own, for the length of a `with` block.

    Args:
        port: By default any that is free.
        token: By default a new one.
        metrics_token: For a scraper. It reads /metrics and nothing else.
        worker: It is woken after each action. Running it is up to the caller.
    """

    port: int
    _serving: Future[None]

    def __init__(
        self,
        runs: Runs,
        *,
        port: int = 0,
        token: str | None = None,
        metrics_token: str | None = None,
        worker: Worker | None = None,
    ) -> None:
        with Validator("Dashboard") as problems:
            problems.expect(type(port) is int and 0 <= port < 2**16, "port", port, "0 to 65535")
        self.port, self.token = port, secrets.token_urlsafe(32) if token is None else token
        config = uvicorn.Config(
            create_app(runs, token=self.token, metrics_token=metrics_token, worker=worker),
            access_log=False,  # it would hold the token
            log_config=None,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=3,
        )
        self._server = uvicorn.Server(config)

    @property
    def url(self) -> str:
        """The address, without the token."""
        return f"http://{_HOST}:{self.port}"

    @property
    def link(self) -> str:
        """The address that signs a browser in. Whoever has it can see and decide everything."""
        return f"{self.url}/?token={self.token}"

    def wait(self) -> None:
        """Block until the process is interrupted."""
        wait_for(self._serving)
        self._serving.result()

    def __enter__(self) -> Self:
        try:
            listener = socket.create_server((_HOST, self.port))
        except OSError as error:
            raise ValidationError(
                f"Port {self.port} can't be used: {error.strerror}. Choose another."
            ) from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self._serving = spawn(lambda: self._server.run([listener]))
        self._serving.add_done_callback(lambda _: listener.close())
        return self

    def __exit__(self, *error: object) -> None:
        self._server.should_exit = True
        wait([self._serving], timeout=5)
