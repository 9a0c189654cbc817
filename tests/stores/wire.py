"""A TCP relay in front of a test's database, which can lose a commit, lose its reply, or fall silent."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Wire:
    def __init__(self, url):
        parts = urlsplit(url)
        self._server = parts.hostname, parts.port or 5432
        self._listener = socket.create_server(("127.0.0.1", 0))
        login = parts.netloc.rpartition("@")[0]
        netloc = f"{login}@127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = parts._replace(netloc=netloc, query="sslmode=disable&gssencmode=disable").geturl()
        self.losing = None  # "commit" or "reply", for every other commit
        self.is_silent = False
        self.commits = 0
        self._sockets = [self._listener]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        _cut(*self._sockets)
        for each in self._sockets:
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(self._server)
                self._sockets += [client, server]
                for source, sink, lost in ((client, server, "commit"), (server, client, "reply")):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=[source, sink, lost], daemon=True).start()

    def _pump(self, source, sink, lost):
        with suppress(OSError):
            while data := source.recv(65_536):
                if self.losing == lost and b"COMMIT\0" in data:
                    self.commits += 1
                    if self.commits % 2:
                        break
                if not self.is_silent:
                    sink.sendall(data)
        _cut(source, sink)


def _cut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
