"""The pages that show many runs: the overview, the list and /metrics."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from dalsegno.dashboard import metrics
from dalsegno.dashboard.chart import chart_of
from dalsegno.dashboard.handlers import Handlers
from dalsegno.dashboard.run_detail import RunDetail
from dalsegno.dashboard.templating import run_url
from dalsegno.errors import StoreError, ValidationError
from dalsegno.outputs import ExitReason, Need, Status
from dalsegno.redacted_runs import pending_reviews, redacted

_WINDOWS = {"24h": timedelta(hours=24), "72h": timedelta(hours=72), "30d": timedelta(days=30)}
_SHOWN_PER_NEED, _LATEST, _PAGE = 3, 10, 50

_STATES: dict[str, dict[str, Any]] = {
    **{reason: {"exit_reason": reason} for reason in ExitReason},
    "degraded": {"degraded": True},
    **{status: {"status": status} for status in Status},
    **{f"needs-{need}": {"need": need} for need in Need},
}


class Pages(Handlers):
    def overview(self, request: Request) -> Response:
        window = request.query_params.get("last", "24h")
        recent = self._runs.stats(_chosen(_WINDOWS, window, "last"))
        ever = self._runs.stats()
        return self._page(
            "overview",
            ever=ever,
            reviews=pending_reviews(self._runs, _SHOWN_PER_NEED),
            held_up={need: self._held_up(need) for need in (Need.SETTLING, Need.ATTENTION, Need.RESUME)},
            window=window,
            windows=_WINDOWS,
            recent=recent,
            chart=chart_of(recent.periods),
            **self._listing({}, _LATEST),
        )

    def runs(self, request: Request) -> Response:
        query = {name: value.strip() for name, value in request.query_params.items() if value.strip()}
        if "id" in query:
            return RedirectResponse(run_url(self._runs.find(query["id"])), 303)
        return self._page("runs", **self._listing(query, _PAGE))

    def metrics(self, request: Request) -> Response:
        return Response(metrics.exposition(self._runs), media_type=metrics.CONTENT_TYPE)

    def _held_up(self, need: Need) -> list[RunDetail]:
        details = []
        for run in self._runs.list(need=need, limit=_SHOWN_PER_NEED):
            with suppress(StoreError):  # deleted just now, or damaged; its own page says which
                details.append(RunDetail.read(self._runs, run.run_id))
        return details

    def _listing(self, query: Mapping[str, str], size: int) -> dict[str, Any]:
        key, is_pair, value = query.get("label", "").partition("=")
        if key and not is_pair:
            raise ValidationError(f"The label {key!r} has no value. Write it as key=value.")
        found = self._runs.list(
            **_chosen(_STATES, query["state"], "state") if "state" in query else {},
            pipeline=query.get("pipeline"),
            labels={key: value} if is_pair else None,
            before=query.get("before"),
            limit=size + 1,
        )
        filters = {name: query[name] for name in ("state", "pipeline", "label") if name in query}
        older = found[size:] and {**filters, "before": found[size - 1].run_id}
        return {
            "runs": redacted(found[:size]),
            "states": _STATES,
            "filters": filters,
            "newest": f"/runs?{urlencode(filters)}" if "before" in query else None,
            "older": f"/runs?{urlencode(older)}" if older else None,
        }


def _chosen(choices: Mapping[str, Any], value: str, name: str) -> Any:
    if value not in choices:
        raise ValidationError(f"{name} is {value[:60]!r}. Give one of: {', '.join(choices)}.")
    return choices[value]
