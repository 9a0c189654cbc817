"""What the exceptions of network libraries and SDKs mean, as `package.Class` names.

`connection` is kept for errors that prove that the request never arrived, because the engine takes it as
proof that no side effect happened.
"""

from __future__ import annotations

import errno

from dalsegno.failures.failure import Kind
from dalsegno.failures.lineage import names, raised_in

_CLASSES = {
    Kind.CONNECTION: """
        builtins.ConnectionRefusedError socket.gaierror socket.herror ssl.SSLCertVerificationError
        httpx.ConnectError httpx.ConnectTimeout httpx.PoolTimeout httpx.ProxyError
        requests.ConnectTimeout urllib3.ConnectTimeoutError urllib3.EmptyPoolError
        aiohttp.ClientConnectorError aiohttp.ConnectionTimeoutError aiohttp.ServerFingerprintMismatch
        botocore.EndpointConnectionError botocore.ConnectTimeoutError""",
    Kind.CONNECTION_LOST: """
        builtins.ConnectionError ssl.SSLError asyncio.IncompleteReadError
        http.IncompleteRead http.BadStatusLine httpx.NetworkError httpx.RemoteProtocolError
        requests.ChunkedEncodingError aiohttp.ClientConnectionError aiohttp.ClientPayloadError
        botocore.ConnectionClosedError botocore.IncompleteReadError botocore.ResponseStreamingError
        openai.WebSocketConnectionClosedError langchain_core.IncompleteStreamError""",
    Kind.TIMEOUT: """
        builtins.TimeoutError subprocess.TimeoutExpired multiprocessing.TimeoutError httpx.TimeoutException
        requests.Timeout urllib3.TimeoutError aiohttp.ServerTimeoutError botocore.ReadTimeoutError""",
    Kind.RATE_LIMIT: "langchain_core.ModelRateLimitError",
    Kind.OVERLOADED: "anthropic.RetryableError langchain_core.ModelAPIError",
    Kind.QUOTA: "geopy.GeocoderQuotaExceeded",
    Kind.AUTH: """
        anthropic.CredentialsError anthropic.WorkloadIdentityError
        google.DefaultCredentialsError google.RefreshError
        botocore.NoCredentialsError botocore.PartialCredentialsError botocore.CredentialRetrievalError
        botocore.NoAuthTokenError botocore.TokenRetrievalError botocore.SSOError
        langchain_core.ModelAuthenticationError langchain_core.ModelPermissionDeniedError""",
    Kind.NOT_FOUND: "langchain_core.ModelNotFoundError",
    Kind.BAD_REQUEST: """
        http.InvalidURL httpx.InvalidURL httpx.UnsupportedProtocol httpx.LocalProtocolError
        httpx.TooManyRedirects requests.TooManyRedirects aiohttp.TooManyRedirects
        botocore.ParamValidationError langchain_core.ModelInvalidRequestError""",
    Kind.CONTEXT_OVERFLOW: "langchain_core.ContextOverflowError",
    Kind.CONTENT_FILTER: "openai.ContentFilterFinishReasonError langchain_core.ModelRefusalError",
    Kind.MALFORMED_OUTPUT: """
        openai.APIResponseValidationError anthropic.APIResponseValidationError google.UnknownApiResponseError
        httpx.DecodingError requests.ContentDecodingError urllib3.DecodeError aiohttp.ContentTypeError
        google.APIResponseValidationError geopy.GeocoderParseError langchain_core.OutputParserException""",
    Kind.TRUNCATED: "openai.LengthFinishReasonError",
}

# Classes that cover several faults. The error that one wraps decides; this is its kind when it wraps none.
_VAGUE_CLASSES = {
    Kind.CONNECTION_LOST: """
        openai.APIConnectionError anthropic.APIConnectionError google.TransportError httpx.TransportError
        requests.ConnectionError urllib3.ProtocolError urllib3.MaxRetryError urllib3.SSLError
        urllib3.ProxyError urllib.URLError botocore.ConnectionError botocore.HTTPClientError
        google.APIConnectionError geopy.GeocoderUnavailable langchain_core.ModelConnectionError""",
    Kind.TIMEOUT: """
        openai.APITimeoutError anthropic.APITimeoutError google.APITimeoutError geopy.GeocoderTimedOut
        langchain_core.ModelTimeoutError""",
    Kind.OVERLOADED: "requests.RetryError openai.APIError",
    Kind.RATE_LIMIT: "geopy.GeocoderRateLimited",
    Kind.AUTH: "geopy.GeocoderAuthenticationFailure geopy.GeocoderInsufficientPrivileges",
    Kind.BAD_REQUEST: "geopy.GeocoderQueryError",
    Kind.UNAVAILABLE: "geopy.GeocoderServiceError",
}

_MEANINGS = {
    name: (kind, table is _VAGUE_CLASSES)
    for table in (_CLASSES, _VAGUE_CLASSES)
    for kind, listed in table.items()
    for name in listed.split()
}
_SAME_CLASSES_AS_HTTPX = ("httpx2.", "httpcore.", "httpcore2.")

_NO_ROUTE = {errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EHOSTDOWN, errno.EADDRNOTAVAIL}
_CONNECTING = {"socket.create_connection", "asyncio.create_connection", "ssl.do_handshake"}
_CONNECTED = {"socket.readinto", "http.send", "ssl.read", "ssl.send"}


def meaning(exception: BaseException) -> tuple[Kind, bool] | None:
    """Return the kind for the exception's class, and whether a wrapped error takes precedence."""
    if isinstance(exception, OSError) and raised_in(exception) in _CONNECTING:
        return Kind.CONNECTION, False
    for name in names(exception):
        if name.startswith(_SAME_CLASSES_AS_HTTPX):
            name = "httpx." + name.partition(".")[2]
        if name in _MEANINGS:
            return _MEANINGS[name]
    if isinstance(exception, OSError) and exception.errno in _NO_ROUTE:
        return Kind.CONNECTION_LOST if raised_in(exception) in _CONNECTED else Kind.CONNECTION, False
    return (Kind.CONNECTION_LOST, False) if getattr(exception, "errno", None) == errno.ENETRESET else None
