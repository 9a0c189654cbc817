"""The nine nodes. Each takes the state and returns the fields that it changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from dalsegno.failures import Category, Failure, Kind
from dalsegno.locate import results
from dalsegno.locate.area import describe_city
from dalsegno.locate.messages import format_message
from dalsegno.locate.parser import parse_query
from dalsegno.locate.place_names import translated
from dalsegno.locate.request import read_request
from dalsegno.locate.response import build_final_output
from dalsegno.locate.state import (
    AREA_LOOKUP,
    PRECISE_LOOKUP,
    SIDE_ERROR,
    EventLogEntry,
    LocationState,
    RecoveryAction,
    city_asked_for,
    error_record,
)
from dalsegno.recovery import Recovery
from dalsegno.runtime.clock import Duration, current_clock
from dalsegno.runtime.threads import in_thread

Lookup = Callable[[str], Any]
T = TypeVar("T")

_OWN_TIMEOUT = 120  # seconds, for our own code: its first call loads the gazetteer


@dataclass(frozen=True)
class Nodes:
    precise_lookup: Lookup
    area_lookup: Lookup | None
    parser: Lookup | None
    recovery: Recovery
    timeout: Duration

    async def prepare_request(self, request: object) -> LocationState:
        state, refusal = read_request(request)
        if refusal is None:
            return state | _log(state, "prepare_request", "request_accepted")
        error = error_record("prepare_request", Failure(Kind.BAD_REQUEST, refusal))
        state |= {"last_error": error, "tool_errors": [error], "error_category": error["category"]}
        return (
            state
            | {"recovery_action": "review"}
            | _log(state, "prepare_request", "request_rejected", **error)
        )

    async def parse_location_query(self, state: LocationState) -> LocationState:
        query: dict[str, Any] = {}
        for parser, timeout in ((self.parser, self.timeout), (parse_query, _OWN_TIMEOUT)):
            if parser is None:
                continue
            answer = await self.attempt(parser, state["normalized_query"], results.parser_result, timeout)
            if not isinstance(answer, Failure):
                query = answer
                break
            state = state | _log(state, "parse_location_query", SIDE_ERROR, **error_record("parser", answer))
        return {
            "address": query.get("address"),
            "city": query.get("city"),
            "region": query.get("region"),
            **_log(state, "parse_location_query", "query_parsed", **query),
        }

    async def call_precise_lookup(self, state: LocationState) -> LocationState:
        answer: dict[str, Any] | Failure = Failure(Kind.BAD_REQUEST, format_message("no_address", "en"))
        if state["address"]:
            answer = await self.attempt(
                self.precise_lookup, state["address"], results.precise_result, self.timeout
            )
        if isinstance(answer, Failure):
            failed = _failed(state, "call_precise_lookup", "primary_failed", PRECISE_LOOKUP, answer)
            return failed | {"primary_location_failed": True}
        logged = _log(state, "call_precise_lookup", "primary_success")
        return logged | {"primary_result": answer, "primary_location_failed": False}

    async def diagnose_failure(self, state: LocationState) -> LocationState:
        category, delays = None, state["retry_delays"]
        action: RecoveryAction = "return_primary"
        if state["primary_location_failed"] and state["last_failure"]:
            failure = Failure.from_dict(state["last_failure"])
            category = failure.category.value
            action = "fallback" if state["city"] and failure.category is not Category.SEVERE else "review"
            policy = replace(self.recovery, attempts=state["max_retries"] + 1)
            delay = policy.delay(failure, state["retry_count"] + 1, sum(delays))
            if failure.category is Category.TRANSIENT and delay is not None:
                action, delays = "retry", [*delays, delay]
        logged = _log(state, "diagnose_failure", "diagnosed", category=category, action=action)
        return logged | {"error_category": category, "recovery_action": action, "retry_delays": delays}

    async def retry_precise_lookup(self, state: LocationState) -> LocationState:
        count, delay = state["retry_count"] + 1, state["retry_delays"][-1]
        await current_clock().sleep(delay)
        logged = _log(state, "retry_precise_lookup", "retry_scheduled", retry=count, delay=round(delay, 3))
        return logged | {"retry_count": count}

    async def call_general_area_lookup(self, state: LocationState) -> LocationState:
        lookup, timeout = self.area_lookup, self.timeout
        if lookup is None:
            lookup, timeout = partial(describe_city, language=state["language"]), _OWN_TIMEOUT
        answer = await self.attempt(lookup, city_asked_for(state), results.area_result, timeout)
        if isinstance(answer, Failure):
            failed = _failed(state, "call_general_area_lookup", "fallback_failed", AREA_LOOKUP, answer)
            return failed | {"fallback_location_failed": True, "error_category": answer.category.value}
        return {**_log(state, "call_general_area_lookup", "fallback_success"), "fallback_result": answer}

    async def select_recovered_result(self, state: LocationState) -> LocationState:
        node, asked = "select_recovered_result", city_asked_for(state)
        precise, area = state["primary_result"], state["fallback_result"]
        if precise and asked and (found := await in_thread(results.other_city, precise, asked)):
            language = state["language"]
            names = {"found": translated(found, language), "asked": translated(asked, language)}
            conflict = Failure(Kind.SEVERE, format_message("conflict", language, **names))
            failed = _failed(state, node, "conflict_found", node, conflict)
            return failed | {"error_category": conflict.category.value, "recovery_action": "review"}
        action: RecoveryAction = "return_primary" if precise else "degrade" if area else "fail"
        logged = _log(state, node, "result_selected", action=action)
        return {**logged, "location_result": precise or area, "recovery_action": action}

    async def mark_for_review(self, state: LocationState) -> LocationState:
        logged = _log(state, "mark_for_review", "escalated_for_review", category=state["error_category"])
        return logged | {"needs_human_review": True}

    async def finalize_response(self, state: LocationState) -> LocationState:
        credit = getattr(self.precise_lookup, "credit", None)
        credit = credit if isinstance(credit, str) else None
        return {"final_output": await in_thread(build_final_output, state, credit)}

    async def attempt(
        self, function: Callable[[Any], Any], argument: object, check: Callable[[Any], T], timeout: Duration
    ) -> T | Failure:
        """One bounded call: its checked result, or the `Failure`. Retrying is left to the graph's edges."""
        once = replace(Recovery.none(), classifiers=self.recovery.classifiers)
        checked: list[T] = []
        try:
            await once.acall(
                function, argument, validate=lambda value: checked.append(check(value)), timeout=timeout
            )
        except Failure as failure:
            return failure
        return checked[0]


def _log(state: LocationState, node: str, event: str, **detail: Any) -> LocationState:
    entry: EventLogEntry = {"node": node, "event": event, "detail": detail}
    return {"event_log": [*state["event_log"], entry]}


def _failed(state: LocationState, node: str, event: str, operation: str, failure: Failure) -> LocationState:
    error = error_record(operation, failure)
    return _log(state, node, event, **error) | {
        "last_error": error,
        "last_failure": {
            "kind": failure.kind.value,
            "message": error["message"],
            "retry_after": failure.retry_after,
        },
        "tool_errors": [*state["tool_errors"], error],
    }
