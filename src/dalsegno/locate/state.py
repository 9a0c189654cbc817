"""The graph's state. All of it is plain JSON data."""

from typing import Any, Literal, TypedDict

from dalsegno.failures import Failure

RecoveryAction = Literal["return_primary", "retry", "fallback", "degrade", "review", "fail"]
AnswerStatus = Literal["ok", "degraded", "failed"]

PRECISE_LOOKUP = "precise_location_lookup"
AREA_LOOKUP = "general_area_lookup"
SIDE_ERROR = "side_error"

_LONGEST_MESSAGE = 500


class ErrorRecord(TypedDict):
    operation: str
    category: str
    message: str
    retryable: bool


class EventLogEntry(TypedDict):
    node: str
    event: str
    detail: dict[str, Any]


class FinalOutput(TypedDict):
    """The assistant's answer: a `message` for the user, the `result`, and how it was reached."""

    status: AnswerStatus
    message: str
    result: dict[str, Any] | None
    result_source: Literal["primary", "fallback"] | None
    recovery_path: list[str]
    needs_human_review: bool
    diagnostics: dict[str, Any]


class LocationState(TypedDict, total=False):
    """The graph's state. Each node returns the fields that it changes, and `prepare_request` sets all.

    Attributes:
        input, normalized_query, language, max_retries: The request.
        address, city, region: What the parser found. `city` is GeoNames' name for it.
        primary_result, fallback_result, location_result: Each lookup's result, and the one chosen.
        primary_location_failed, fallback_location_failed: Whether each lookup's last call failed.
        tool_errors, last_error: Each error has `operation`, `category`, `message` and `retryable`.
        retry_count, retry_delays, last_failure: The retries so far, and what steers the next.
        error_category, recovery_action, needs_human_review: The diagnosis.
        event_log, final_output: The record and the answer.
    """

    input: Any
    language: str
    normalized_query: str
    address: str | None
    city: str | None
    region: str | None
    primary_result: dict[str, Any] | None
    fallback_result: dict[str, Any] | None
    location_result: dict[str, Any] | None
    primary_location_failed: bool
    fallback_location_failed: bool
    last_error: ErrorRecord | None
    last_failure: dict[str, Any] | None  # the kind and the server's hint, which steer a retry
    tool_errors: list[ErrorRecord]
    event_log: list[EventLogEntry]
    retry_count: int
    max_retries: int
    retry_delays: list[float]
    error_category: str | None
    recovery_action: RecoveryAction | None
    needs_human_review: bool
    final_output: FinalOutput | None


def blank_state() -> LocationState:
    return {
        "input": None,
        "language": "en",
        "normalized_query": "",
        "address": None,
        "city": None,
        "region": None,
        "primary_result": None,
        "fallback_result": None,
        "location_result": None,
        "primary_location_failed": False,
        "fallback_location_failed": False,
        "last_error": None,
        "last_failure": None,
        "tool_errors": [],
        "event_log": [],
        "retry_count": 0,
        "max_retries": 1,
        "retry_delays": [],
        "error_category": None,
        "recovery_action": None,
        "needs_human_review": False,
        "final_output": None,
    }


def error_record(operation: str, failure: Failure) -> ErrorRecord:
    """Only the first line of a message is kept: later ones tend to be a traceback or a reply's body."""
    first_line = failure.message.strip().partition("\n")[0]
    return {
        "operation": operation,
        "category": failure.category.value,
        "message": one_line(first_line[:_LONGEST_MESSAGE]) or failure.kind.value,
        # Of what the library would retry, this graph retries only transient faults.
        "retryable": failure.category == "transient",
    }


def one_line(text: str) -> str:
    """One line with single spaces, and without control characters or stray surrogates."""
    spaced = (" " if character.isspace() else character for character in text)
    return " ".join("".join(filter(str.isprintable, spaced)).split())


def city_asked_for(state: LocationState) -> str:
    """The city with its region, if the question gave one: "Paris, Texas, United States"."""
    return ", ".join(filter(None, [state["city"], state["city"] and state["region"]]))
