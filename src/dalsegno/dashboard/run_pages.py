"""The pages where people decide: a run's page, its forms, and the review inbox."""

from typing import Any
from urllib.parse import quote, unquote

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from dalsegno.dashboard import actions, cards
from dalsegno.dashboard.actions import Form
from dalsegno.dashboard.handlers import Handlers, status_of
from dalsegno.dashboard.run_detail import RunDetail
from dalsegno.dashboard.templating import run_url
from dalsegno.errors import ValidationError
from dalsegno.failures import EnsembleError
from dalsegno.redacted_records import redacted
from dalsegno.redacted_runs import pending_reviews

_INBOX = 100
_LONGEST_EDIT, _MOST_FIELDS = 20_000_000, 2_000
_NAME_COOKIE = "dalsegno-by"  # it ends with the root, so drafts.js keeps the name too


class RunPages(Handlers):
    def reviews(self, request: Request) -> Response:
        found = pending_reviews(self._runs, _INBOX + 1)
        return self._page(request, "reviews", reviews=found[:_INBOX], has_more=len(found) > _INBOX)

    def run(self, request: Request) -> Response:
        detail = RunDetail.read(self._runs, request.query_params.get("id", ""))
        return self._run_page(request, detail, {"by": _name(request)})

    async def act(self, request: Request) -> Response:
        async with request.form(max_files=0, max_fields=_MOST_FIELDS, max_part_size=_LONGEST_EDIT) as sent:
            form = {name: str(value).replace("\r\n", "\n") for name, value in sent.items()}
        form.setdefault("by", _name(request))
        return await run_in_threadpool(self._act, request, form)

    def _act(self, request: Request, form: Form) -> Response:
        run_id = request.query_params.get("id", "")
        try:
            if "back" in form:
                return self._run_page(request, RunDetail.read(self._runs, run_id), form)
            confirmation = actions.apply_action(self._runs, run_id, form)
        except EnsembleError as error:
            return self._refusal(request, run_id, form, error)
        if confirmation:
            sent = {name: cards.escaped_input(value) for name, value in form.items()}
            return self._page(
                request,
                "confirm",
                run_id=run_id,
                card_id=cards.card_id(form),
                confirmation=confirmation,
                sent=sent,
            )
        if self._worker:
            self._worker.wake()
        root = request.scope["root_path"]
        response = RedirectResponse(f"{root}{run_url(run_id)}#{cards.card_id(form)}".rstrip("#"), 303)
        response.set_cookie(_NAME_COOKIE, quote(form["by"].strip(), safe=""), path=f"{root}/", httponly=True)
        return response

    def _refusal(self, request: Request, run_id: str, form: Form, error: EnsembleError) -> Response:
        """A form that can be corrected comes back as it was sent. Otherwise its text is handed back."""
        status = status_of(error)
        refusal = {"refusal": str(error), "is_late": status == 409, "unsent": actions.typed_in(form)}
        try:
            detail = RunDetail.read(self._runs, run_id)
        except EnsembleError:
            return self._page(
                request, "problem", status, message="The run can't be read.", **redacted(refusal)
            )
        if isinstance(error, ValidationError) and "text" not in form:
            refusal["unsent"] = ""
        return self._run_page(request, detail, form, status, **detail.redacted(refusal))

    def _run_page(
        self, request: Request, detail: RunDetail, sent: Form, status: int = 200, **refusal: Any
    ) -> Response:
        reviews, calls = [*cards.review_cards(detail, sent)], [*cards.call_cards(detail, sent)]
        return self._page(
            request,
            "run",
            status,
            detail=detail,
            review_cards=reviews,
            call_cards=calls,
            by=sent["by"],
            **refusal,
        )


def _name(request: Request) -> str:
    return unquote(request.cookies.get(_NAME_COOKIE, ""))
