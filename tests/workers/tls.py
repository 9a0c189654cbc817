"""A TLS front for a plain gRPC server, with a certificate that it makes for itself."""

import asyncio
import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

NAME = "temporal.test"


class TlsFront:
    """A client has to show the same certificate. `heard` is all that clients have sent, decrypted."""

    def __init__(self, target, folder):
        self.heard = bytearray()
        self.certificate, self.key = folder / "certificate.pem", folder / "key.pem"
        _certify(self.certificate, self.key)
        self._target = target.rsplit(":", 1)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(self.certificate, self.key)
        self._context.set_alpn_protocols(["h2"])
        self._context.verify_mode = ssl.CERT_REQUIRED
        self._context.load_verify_locations(self.certificate)

    def __enter__(self):
        self._runner, self._closing = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        server = self._runner.run(asyncio.start_server(self._relay, "127.0.0.1", 0, ssl=self._context))
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._serve, args=[server], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._runner.get_loop().call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _serve(self, server):
        with self._runner:
            self._runner.run(self._closing.wait())
            server.close()

    async def _relay(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection(*self._target)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                _pump(from_client, to_server, self.heard), _pump(from_server, to_client, bytearray())
            )


async def _pump(source, sink, copy):
    try:
        with suppress(OSError):
            while data := await source.read(65_536):
                copy += data
                sink.write(data)
    finally:
        sink.transport.abort()


def _certify(certificate, key):
    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN={NAME}")
    day = timedelta(days=1)
    draft = x509.CertificateBuilder(name, name, private.public_key(), 1, now - day, now + day)
    signed = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName(NAME)]), critical=False).sign(
        private, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    certificate.write_bytes(signed.public_bytes(pem))
    key.write_bytes(
        private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
