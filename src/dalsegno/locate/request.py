"""The checks on a request, and the clean state that it starts from."""

from collections.abc import Mapping
from typing import Any

from dalsegno.locate.messages import LANGUAGES, format_message
from dalsegno.locate.state import LocationState, blank_state, one_line
from dalsegno.locate.text import has_hangul

MAX_QUERY_LENGTH = 2_000
MAX_RETRIES = 10


def read_request(request: object) -> tuple[LocationState, str | None]:
    """Return a fresh state, and the reason to refuse the request, if any."""
    given: Mapping[str, Any] = request if isinstance(request, Mapping) else {"input": request}
    question, retries, language = given.get("input"), given.get("max_retries"), given.get("language")
    state = blank_state()
    if isinstance(question, str):
        state["input"] = str(question)
        state["normalized_query"] = one_line(question[:MAX_QUERY_LENGTH])
        state["language"] = "ko" if has_hangul(state["normalized_query"]) else "en"
    if isinstance(language, str) and (code := language[:2].lower()) in LANGUAGES:
        state["language"] = code

    refusal = None
    if type(retries) is int and 0 <= retries <= MAX_RETRIES:
        state["max_retries"] = retries
    elif retries is not None:
        refusal = "bad_retries"
    if not isinstance(question, str):
        refusal = "blank" if question is None else "not_text"
    elif len(question) > MAX_QUERY_LENGTH:
        refusal = "too_long"
    elif not state["normalized_query"]:
        refusal = "blank"
    return state, refusal and format_message(
        refusal, state["language"], length=MAX_QUERY_LENGTH, retries=MAX_RETRIES
    )
