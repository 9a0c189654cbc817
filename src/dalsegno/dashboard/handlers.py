"""What all request handlers share: the store, the worker, and how a page or a problem is sent."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from dalsegno.dashboard.templating import render_page
from dalsegno.errors import RunNotFoundError, StoreError, ValidationError
from dalsegno.redacted_records import redacted
from dalsegno.runs import Runs
from dalsegno.workers import Worker


class Handlers:
    """The base of each group of pages. Starlette runs the handlers that are not async in threads."""

    def __init__(self, runs: Runs, worker: Worker | None) -> None:
        self._runs, self._worker = runs, worker

    def problem(self, request: Request, error: Exception) -> Response:
        message = error.detail if isinstance(error, HTTPException) else str(error)
        return self._page(request, "problem", status_of(error), message=redacted(message))

    def _page(self, request: Request, name: str, status: int = 200, **values: Any) -> Response:
        values["store"] = self._runs.store.location
        values["served"] = self._worker.pipeline.name if self._worker else None
        values["served_from"] = self._worker.pipeline.loaded_from if self._worker else None
        return HTMLResponse(render_page(name, request.scope["root_path"], **values), status)


def status_of(error: Exception) -> int:
    match error:
        case HTTPException():
            return error.status_code
        case ValidationError():
            return 400
        case RunNotFoundError():
            return 404
    return 503 if type(error) is StoreError else 409
