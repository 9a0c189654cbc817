"""The pages' request handlers. The methods that block are run in threads."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from dalsegno.dashboard import actions, metrics
from dalsegno.dashboard.chart import chart_of
from dalsegno.dashboard.run_detail import RunDetail
from dalsegno.dashboard.templating import render_page, run_url
from dalsegno.errors import RunNotFoundError, StoreError, ValidationError
from dalsegno.failures import EnsembleError
from dalsegno.outputs import ExitReason, Need, ReviewRequest, Status
from dalsegno.redacted_runs import RedactedRun, redacted
from dalsegno.runs import Runs
from dalsegno.workers import Worker

_WINDOWS = {"24h": timedelta(hours=24), "72h": timedelta(hours=72), "30d": timedelta(days=30)}
_SHOWN_PER_NEED, _LATEST, _PAGE, _INBOX = 3, 10, 50, 100
_LONGEST_EDIT = 20_000_000

_STATES: dict[str, dict[str, Any]] = {
    **{reason: {"exit_reason": reason} for reason in ExitReason},
    "degraded": {"degraded": True},
    **{status: {"status": status} for status in Status},
    **{f"needs-{need}": {"need": need} for need in Need},
}


class Pages:
    def __init__(self, runs: Runs, worker: Worker | None) -> None:
        self._runs, self._worker = runs, worker

    def overview(self, request: Request) -> Response:
        window = request.query_params.get("last", "24h")
        recent = self._runs.stats(_chosen(_WINDOWS, window, "last"))
        ever = self._runs.stats()
        return self._page(
            "overview",
            ever=ever,
            reviews=self._pending(_SHOWN_PER_NEED),
            held_up={need: self._held_up(need) for need in (Need.SETTLING, Need.ATTENTION, Need.RESUME)},
            window=window,
            windows=_WINDOWS,
            recent=recent,
            chart=chart_of(recent.periods),
            **self._listing({}, _LATEST),
        )

    def reviews(self, request: Request) -> Response:
        found = self._pending(_INBOX + 1)
        return self._page("reviews", reviews=found[:_INBOX], has_more=len(found) > _INBOX)

    def runs(self, request: Request) -> Response:
        query = {name: value.strip() for name, value in request.query_params.items() if value.strip()}
        if "id" in query:
            return RedirectResponse(run_url(self._runs.find(query["id"])), 303)
        return self._page("runs", **self._listing(query, _PAGE))

    def run(self, request: Request) -> Response:
        return self._page("run", detail=RunDetail.read(self._runs, request.query_params.get("id", "")))

    async def act(self, request: Request) -> Response:
        async with request.form(max_files=0, max_fields=10, max_part_size=_LONGEST_EDIT) as sent:
            form = {name: str(value).replace("\r\n", "\n") for name, value in sent.items()}
        return await run_in_threadpool(self._act, request.query_params.get("id", ""), form)

    def metrics(self, request: Request) -> Response:
        return Response(metrics.exposition(self._runs), media_type=metrics.CONTENT_TYPE)

    def problem(self, request: Request, error: Exception) -> Response:
        message = error.detail if isinstance(error, HTTPException) else str(error)
        return self._page("problem", _status_of(error), message=redacted(message))

    def _act(self, run_id: str, form: Mapping[str, str]) -> Response:
        try:
            actions.apply_action(self._runs, run_id, form)
        except EnsembleError as error:
            status, refusal = _status_of(error), {"refusal": str(error), "unsent": form.get("text")}
            try:
                detail = RunDetail.read(self._runs, run_id)
            except EnsembleError:
                return self._page("problem", status, message="The run can't be read.", **redacted(refusal))
            return self._page("run", status, detail=detail, **detail.redacted(refusal))
        if self._worker:
            self._worker.wake()
        return RedirectResponse(run_url(run_id), 303)

    def _pending(self, limit: int) -> list[ReviewRequest]:
        """A prompt may quote its run's inputs, so each is redacted with its own run's secrets."""
        reviews, read = [], cache(partial(RedactedRun.read, self._runs))
        for review in self._runs.pending(limit=limit):
            with suppress(StoreError):  # deleted just now
                reviews.append(read(review.run_id).redacted(review))
        return reviews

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

    def _page(self, name: str, status: int = 200, **values: Any) -> Response:
        served = self._worker.pipeline.name if self._worker else None
        return HTMLResponse(
            render_page(name, store=self._runs.store.location, served=served, **values), status
        )


def _chosen(choices: Mapping[str, Any], value: str, name: str) -> Any:
    if value not in choices:
        raise ValidationError(f"{name} is {value[:60]!r}. Give one of: {', '.join(choices)}.")
    return choices[value]


def _status_of(error: Exception) -> int:
    match error:
        case HTTPException():
            return error.status_code
        case ValidationError():
            return 400
        case RunNotFoundError():
            return 404
    return 503 if type(error) is StoreError else 409
