"""The pages that show many runs: the overview, the list and /metrics."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from dalsegno.dashboard import metrics
from dalsegno.dashboard.chart import chart_of
from dalsegno.dashboard.filters import MAIN_STATES, Address, chosen
from dalsegno.dashboard.handlers import Handlers
from dalsegno.dashboard.run_detail import RunDetail
from dalsegno.errors import StoreError
from dalsegno.outputs import Need
from dalsegno.redacted_records import redacted
from dalsegno.redacted_runs import pending_reviews

_WINDOWS = {
    "1h": timedelta(hours=1),
    "24h": timedelta(hours=24),
    "72h": timedelta(hours=72),
    "30d": timedelta(days=30),
}
_SHOWN_PER_NEED, _LATEST, _PAGE = 3, 10, 50


class Pages(Handlers):
    def overview(self, request: Request) -> Response:
        window = request.query_params.get("last", "24h")
        recent = self._runs.stats(chosen(_WINDOWS, window, "last"))
        return self._page(
            request,
            "overview",
            ever=self._runs.stats(),
            reviews=pending_reviews(self._runs, _SHOWN_PER_NEED),
            held_up={need: self._held_up(need) for need in (Need.SETTLING, Need.ATTENTION, Need.RESUME)},
            window=window,
            windows=_WINDOWS,
            recent=recent,
            chart=chart_of(recent.periods),
            **self._listing(Address(), None, _LATEST),
        )

    def runs(self, request: Request) -> Response:
        address = Address.of(request)
        text = address.get("search").strip()
        return self._page(
            request,
            "runs",
            totals=self._runs.stats(**address.filters),
            exact_id=text if text and text.isprintable() and self._runs.store.last(text).result() else None,
            states=MAIN_STATES,
            **self._listing(address, request.query_params.get("before") or None, _PAGE),
        )

    def metrics(self, request: Request) -> Response:
        return Response(metrics.exposition(self._runs), media_type=metrics.CONTENT_TYPE)

    def _held_up(self, need: Need) -> list[RunDetail]:
        details = []
        for run in self._runs.list(need=need, limit=_SHOWN_PER_NEED):
            with suppress(StoreError):  # deleted just now, or damaged; its own page says which
                details.append(RunDetail.read(self._runs, run.run_id))
        return details

    def _listing(self, address: Address, before: str | None, size: int) -> dict[str, Any]:
        found = self._runs.list(**address.filters, before=before, limit=size + 1)
        return {
            "runs": redacted(found[:size]),
            "address": address,
            "newest": address.url() if before else None,
            "older": address.url(before=found[size - 1].run_id) if found[size:] else None,
        }
