from collections.abc import Mapping

from dalsegno.failures.failure import Failure

_KINDS = {401: "auth", 402: "quota", 403: "auth", 404: "not_found", 408: "timeout", 429: "rate_limit"}


def classify_response(status: int, headers: Mapping[str, str] | None, body: object) -> Failure:
    kind = _KINDS.get(status, "overloaded" if status >= 500 else "bad_request")
    for phrase, meant in (("insufficient_quota", "quota"), ("context_length", "context_overflow")):
        kind = meant if phrase in str(body) else kind
    wait = (headers or {}).get("retry-after", "")
    return Failure(kind, str(body), status_code=status, retry_after=float(wait) if wait.isdigit() else None)
