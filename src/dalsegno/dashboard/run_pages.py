"""The pages where people decide: a run's page, its forms, and the review inbox."""

from collections.abc import Mapping

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from dalsegno.dashboard import actions
from dalsegno.dashboard.handlers import Handlers, status_of
from dalsegno.dashboard.run_detail import RunDetail
from dalsegno.dashboard.templating import run_url
from dalsegno.failures import EnsembleError
from dalsegno.redacted_runs import pending_reviews, redacted

_INBOX = 100
_LONGEST_EDIT = 20_000_000


class RunPages(Handlers):
    def reviews(self, request: Request) -> Response:
        found = pending_reviews(self._runs, _INBOX + 1)
        return self._page("reviews", reviews=found[:_INBOX], has_more=len(found) > _INBOX)

    def run(self, request: Request) -> Response:
        return self._page("run", detail=RunDetail.read(self._runs, request.query_params.get("id", "")))

    async def act(self, request: Request) -> Response:
        async with request.form(max_files=0, max_fields=10, max_part_size=_LONGEST_EDIT) as sent:
            form = {name: str(value).replace("\r\n", "\n") for name, value in sent.items()}
        return await run_in_threadpool(self._act, request.query_params.get("id", ""), form)

    def _act(self, run_id: str, form: Mapping[str, str]) -> Response:
        try:
            actions.apply_action(self._runs, run_id, form)
        except EnsembleError as error:
            status, refusal = status_of(error), {"refusal": str(error), "unsent": form.get("text")}
            try:
                detail = RunDetail.read(self._runs, run_id)
            except EnsembleError:
                return self._page("problem", status, message="The run can't be read.", **redacted(refusal))
            return self._page("run", status, detail=detail, **detail.redacted(refusal))
        if self._worker:
            self._worker.wake()
        return RedirectResponse(run_url(run_id), 303)
