"""Build `final_output` from the last state."""

from dalsegno.locate.messages import format_message
from dalsegno.locate.place_names import translated
from dalsegno.locate.state import (
    PRECISE_LOOKUP,
    SIDE_ERROR,
    AnswerStatus,
    FinalOutput,
    LocationState,
    city_asked_for,
)

_STEPS = (
    "request_rejected",
    "primary_success",
    "primary_failed",
    "retry_scheduled",
    "fallback_success",
    "fallback_failed",
    "escalated_for_review",
)


def build_final_output(state: LocationState, credit: str | None) -> FinalOutput:
    """`credit` is the attribution that the precise lookup's data asks for."""
    status: AnswerStatus
    if state["location_result"] is None:
        status, message = "failed", _compose_failure(state)
    elif state["recovery_action"] == "degrade":
        status, message = "degraded", compose_degraded_response(state)
    else:
        status, message = "ok", _compose_precise(state)
    if credit and state["primary_result"]:  # a conflict shows the data too
        message = f"{message} {credit}"
    return {
        "status": status,
        "message": message,
        "result": state["location_result"] and dict(state["location_result"]),
        "result_source": "primary" if status == "ok" else "fallback" if status == "degraded" else None,
        "recovery_path": [entry["event"] for entry in state["event_log"] if entry["event"] in _STEPS],
        "needs_human_review": state["needs_human_review"],
        "diagnostics": {
            "error_category": state["error_category"],
            "recovery_action": state["recovery_action"],
            "retry_count": state["retry_count"],
            "max_retries": state["max_retries"],
            "last_error": state["last_error"],
            "errors": list(state["tool_errors"]),
            "side_errors": [entry["detail"] for entry in state["event_log"] if entry["event"] == SIDE_ERROR],
        },
    }


def compose_degraded_response(state: LocationState) -> str:
    """Write an answer that is only about the area, so that nobody takes it for a precise one."""
    area = state["fallback_result"] or {}
    caveat = format_message("not_precise", state["language"], city=_named(area["city"], state))
    return f"{_why_not_precise(state)} {caveat} {area['summary']}"


def _compose_precise(state: LocationState) -> str:
    result, language = state["primary_result"] or {}, state["language"]
    sentences = [format_message("found", language, address=result["address"].rstrip("."))]
    if "latitude" in result and "longitude" in result:
        sentences.append(
            format_message(
                "coordinates", language, latitude=result["latitude"], longitude=result["longitude"]
            )
        )
    return " ".join(sentences)


def _compose_failure(state: LocationState) -> str:
    language, error = state["language"], state["last_error"]
    if error and not state["primary_location_failed"]:  # a refusal or a conflict has its own message
        if error["category"] == "invalid_input":
            return error["message"]
        reasons = [error["message"]]
    elif state["fallback_location_failed"]:
        city = _named(state["city"] or "", state)
        reasons = [_why_not_precise(state), format_message("no_area", language, city=city)]
    elif state["error_category"] == "severe":
        reasons = [_why_not_precise(state)]
    else:
        reasons = [_why_not_precise(state), format_message("no_city", language)]
    return " ".join([format_message("no_answer", language), *reasons, format_message("review", language)])


def _why_not_precise(state: LocationState) -> str:
    error = [error for error in state["tool_errors"] if error["operation"] == PRECISE_LOOKUP][-1]
    own = (
        sentence
        for sentence in ("no_address", "no_lookup")
        if format_message(sentence, "en") == error["message"]
    )
    return format_message(next(own, error["category"]), state["language"])


def _named(city: str, state: LocationState) -> str:
    return translated(city, state["language"], meant=city_asked_for(state))
