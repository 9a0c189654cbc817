"""Resume or dismiss all that a filter matches.

The page that asks does not update, and its form names each run that it counted with that run's last event.
So a run that arrives or changes afterwards is left alone, and a form that is sent twice acts once.
"""

import json

from pydantic import TypeAdapter
from pydantic import ValidationError as InvalidForm
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from dalsegno.dashboard.actions import incomplete_form
from dalsegno.dashboard.filters import Address, chosen
from dalsegno.dashboard.handlers import Handlers
from dalsegno.outputs import Selection
from dalsegno.runs import Runs
from dalsegno.validation import Validator

_SELECT = {"resume": Runs.resumable, "dismiss": Runs.escalated}
_ACT = {"resume": Runs.request_resume_all, "dismiss": Runs.dismiss_all}
_LONGEST_FORM = 100_000_000


class BulkPages(Handlers):
    def confirm(self, request: Request) -> Response:
        action, address = request.path_params["action"], Address.of(request)
        selection = chosen(_SELECT, action, "action")(self._runs, **address.filters)
        return self._page(
            request,
            "bulk",
            action=action,
            address=address,
            selection=selection,
            counted=json.dumps(selection.runs),
        )

    async def act(self, request: Request) -> Response:
        action = request.path_params["action"]
        act = chosen(_ACT, action, "action")
        async with request.form(max_files=0, max_fields=10, max_part_size=_LONGEST_FORM) as form:
            selection, by = _selection(str(form.get("runs"))), str(form.get("by", "")).strip()
        done = await run_in_threadpool(act, self._runs, selection, by=by or None)
        if self._worker:
            self._worker.wake()
        changed = len(selection.runs) - len(done)
        return self._page(
            request, "bulk_done", action=action, address=Address.of(request), done=len(done), changed=changed
        )


def _selection(text: str) -> Selection:
    try:
        runs = TypeAdapter(dict[str, int]).validate_json(text)
    except InvalidForm:
        raise incomplete_form() from None
    with Validator() as problems:
        for run_id in runs:
            problems.identifier("run_id", run_id)
    return Selection(runs=runs)
