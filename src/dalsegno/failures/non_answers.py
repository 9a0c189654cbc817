"""Classify a model's reply that has a good status and no error, but is still not an answer."""

from __future__ import annotations

from collections.abc import Mapping

from dalsegno.failures.failure import Failure, Kind

_REASONS = {
    Kind.TRUNCATED: """length model_length max_tokens max_output_tokens model_context_window_exceeded
        pause_turn server_timeout continuation max_messages reasoning_deadline_exceeded""",
    Kind.CONTENT_FILTER: """content_filter content_filtered refusal guardrail_intervened safety recitation
        language blocklist prohibited_content spii model_armor escalation image_safety image_recitation
        image_prohibited_content sensitive""",
    Kind.MALFORMED_OUTPUT: """schema_enforcement_failed malformed_function_call malformed_response
        malformed_model_output malformed_tool_use unexpected_tool_call function_call_filter""",
    Kind.OVERLOADED: "error network_error abort insufficient_system_resource",
    Kind.BAD_REQUEST: "missing_thought_signature",
    Kind.AUTH: "pup_limited_disabled",
}
FLAWED_FINISHES = {reason: kind for kind, reasons in _REASONS.items() for reason in reasons.split()}

_Path = tuple[str | int, ...]

# Where OpenAI (Chat Completions, Responses), Anthropic, Gemini, Bedrock and Tencent keep each thing.
_INNER_ERROR: tuple[_Path, ...] = (("choices", 0, "error"), ("response", "error"), ("Response", "Error"))
_FINISH: tuple[_Path, ...] = (
    ("choices", 0, "finish_reason"),
    ("incomplete_details", "reason"),
    ("stop_reason",),
    ("delta", "stop_reason"),
    ("candidates", 0, "finishReason"),
    ("stopReason",),
)
_REFUSAL: tuple[_Path, ...] = (
    ("choices", 0, "message", "refusal"),
    ("output", 0, "content", 0, "refusal"),
    ("promptFeedback", "blockReasonMessage"),
    ("promptFeedback", "blockReason"),
)
_CONTENT: tuple[_Path, ...] = (
    ("choices", 0, "message", "content"),
    ("output", -1, "content"),
    ("content",),
    ("candidates", 0, "content", "parts"),
    ("output", "message", "content"),
)


def error_inside(body: object) -> object:
    """The error that a reply with a good status holds, if it holds one."""
    body = _unwrap(body)
    labelled = _find(body, (("object",), ("type",))) == "error"
    if labelled or _find(body, (("error",), ("errors",))) or _has_error_code(body):
        return body
    return _find(body, _INNER_ERROR)


def _has_error_code(body: object) -> bool:
    """Whether the body reports a fault by a code of its own, as MiniMax, Baidu and DashScope do."""
    code = _at(body, ("base_resp", "status_code"))  # MiniMax may send a part of an answer beside it
    if not code and not _find(body, (*_CONTENT, *_FINISH)):
        code = _find(body, (("error_code",), ("code",)))
    return isinstance(code, int | str) and code not in (0, 200, "", "0", "200", "ok", "success", "Success")


def non_answer(status: int, body: object) -> Failure:
    body = _unwrap(body)
    if refusal := _find(body, _REFUSAL):
        words = refusal if isinstance(refusal, str) else "no reason given"
        return Failure(Kind.CONTENT_FILTER, f"The request was refused: {words}", status_code=status)
    reason = _find(body, _FINISH)
    if not isinstance(reason, str):
        return Failure(Kind.MALFORMED_OUTPUT, "The reply holds no answer.", status_code=status)
    kind = FLAWED_FINISHES.get(reason.lower(), Kind.MALFORMED_OUTPUT)
    return Failure(
        kind,
        f"The model stopped without a full answer (finish reason: {reason}).",
        status_code=status,
        partial_text=_text(_find(body, _CONTENT)) if kind is Kind.TRUNCATED else None,
    )


def _unwrap(body: object) -> object:
    return body[-1] if isinstance(body, list) and body else body  # Gemini streams a list of chunks


def _text(content: object) -> str | None:
    if isinstance(content, list):
        texts = (_at(part, ("text",)) for part in content)
        content = "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) and content else None


def _find(body: object, paths: tuple[_Path, ...]) -> object:
    for path in paths:
        if value := _at(body, path):
            return value
    return None


def _at(value: object, path: _Path) -> object:
    for step in path:
        if isinstance(value, (dict, Mapping)):
            value = value.get(step)
        elif isinstance(value, list) and value and isinstance(step, int):
            value = value[step]
        else:
            return None
    return value
