"""The cards of a run's page: one for each review or call that is open, or that was decided a moment ago."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote

from markupsafe import Markup, escape

from dalsegno.call_texts import inside_lines
from dalsegno.dashboard.actions import FIELD
from dalsegno.dashboard.run_detail import RunDetail
from dalsegno.errors import ValidationError
from dalsegno.outputs import Status, UnsettledCall
from dalsegno.redacted_runs import editable_result
from dalsegno.runtime.clock import current_clock
from dalsegno.timeline.changes import Change
from dalsegno.timeline.decisions import ReviewRecord, Settlement
from dalsegno.timeline.edits import Editable

_STAYS_FOR = 15 * 60  # seconds. After that a decision is in the timeline, and on the pages that were open
_MOST_CLOSED = 5


@dataclass(frozen=True)
class Card:
    """A form about one review or call.

    Attributes:
        draft_key: The key under which a browser keeps what is typed.
        typed: What its inputs start with in place of their own values, by their names.
    """

    id: str
    draft_key: str
    editable: Editable
    typed: Mapping[str, str]

    def value(self, name: str, default: str = "") -> str:
        return escaped_input(self.typed[name]) if name in self.typed else default


@dataclass(frozen=True)
class ReviewCard(Card):
    record: ReviewRecord
    changes: list[Change]


@dataclass(frozen=True)
class CallCard(Card):
    call: UnsettledCall
    settlement: Settlement | None = None
    is_correction: bool = False

    @property
    def inside(self) -> list[str]:
        return inside_lines(self.call.done_inside, self.call.begun_inside)


def escaped_input(text: str) -> Markup:
    """A person's own text goes back to their form as character references, which no page spells out."""
    return Markup(escape(text).encode("ascii", "xmlcharrefreplace").decode())


def card_id(form: Mapping[str, str]) -> str:
    return f"review-{quote(form['review'], safe='')}" if form.get("review") else ""


def review_cards(detail: RunDetail, sent: Mapping[str, str]) -> Iterator[ReviewCard]:
    """In the order in which they were asked, so that a new one comes below the others."""
    records = detail.reviews.values()
    closed = sorted((r.closed_at, r.request.id) for r in records if r.closed_at and _is_recent(r.closed_at))
    staying = {request_id for _, request_id in closed[-_MOST_CLOSED:]}
    first_asked: dict[tuple[str, str], str] = {}
    for record in records:
        request_id, short_id = record.request.id, record.request.id.rpartition(":")[2]
        draft_key = first_asked.setdefault((record.request.task_name, record.gate), request_id)
        if request_id in staying or not (record.closed_at or detail.run.status is Status.FINISHED):
            editable = detail.editable(request_id)
            typed = sent if sent.get("review") == short_id else _refused_edit(detail, record, editable)
            shown = detail.review(request_id), detail.changes(request_id)
            yield ReviewCard(card_id({"review": short_id}), draft_key, editable, typed, *shown)


def call_cards(detail: RunDetail, sent: Mapping[str, str]) -> Iterator[CallCard]:
    def card(call: UnsettledCall, settled: Settlement | None = None, suffix: str = "") -> CallCard:
        key = f"call-{call.id}-{call.started_at.timestamp()}"
        typed = sent if sent.get("call") == call.id else {}
        return CallCard(key + suffix, key, editable_result(call), typed, call, settled, bool(suffix))

    recent = [each for each in detail.settlements if _is_recent(each.at)][-_MOST_CLOSED:]
    cards = [*(card(each.call, each) for each in recent), *map(card, detail.run.unsettled_calls)]
    yield from sorted({each.id: each for each in cards}.values(), key=lambda each: each.call.started_at)
    if (call_id := detail.call_to_settle_again) and (call := detail.call(call_id)):
        yield card(call, suffix=f"-again-{len(detail.settlements)}")


def _refused_edit(detail: RunDetail, record: ReviewRecord, editable: Editable) -> dict[str, str]:
    if record.refused_edit is None or record.closed_at:
        return {}
    if not editable.fields:
        return {"edit": detail.redacted(record.refused_edit)}
    with suppress(ValidationError):
        texts = editable.texts_in(detail.redacted(editable.data_in(record.refused_edit)))
        return {FIELD + name: text for name, text in texts.items()}
    return {}


def _is_recent(moment: datetime) -> bool:
    return current_clock().now() - moment.timestamp() < _STAYS_FOR
