"""The parts of a run that are too long for its page: one event in full, and one task's earlier events."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from dalsegno.dashboard.handlers import Handlers
from dalsegno.errors import ValidationError
from dalsegno.redacted_runs import RedactedRun

ITEMS_PER_TASK = 200


class PartPages(Handlers):
    def event(self, request: Request) -> Response:
        shown, seq = self._read(request), _number(request, "seq")
        items = shown.items_of(seq) if seq else []
        if not (seq and items):
            raise HTTPException(404, "The run has no such event.")
        views = shown.request_views(self._runs.store, {seq})
        return self._page(request, "event", run_id=shown.exact.run_id, items=items, requests=views)

    def task(self, request: Request) -> Response:
        shown = self._read(request)
        task = shown.task(
            request.query_params.get("task", ""), last=ITEMS_PER_TASK, before=_number(request, "before")
        )
        if task is None:
            raise HTTPException(404, "The run has no such task.")
        return self._page(request, "one_task", run_id=shown.exact.run_id, task=task)

    def _read(self, request: Request) -> RedactedRun:
        return RedactedRun.read(self._runs, request.query_params.get("id", ""))


def _number(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 12):
        raise ValidationError(f"{name} must be the number of an event.")
    return None if text is None else int(text)
