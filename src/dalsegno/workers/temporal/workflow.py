"""The Temporal workflow of one run. It knows the run's id and how long to sleep, and runs no user code.

Workflows in flight replay this code, so a change to the order of its commands needs `workflow.patched`.
"""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW = "dalsegno.run"
ACTIVITY = "dalsegno.advance"
WAKE = "wake"

HEARTBEAT_TIMEOUT = timedelta(seconds=10)

# An attempt fails only when its worker is lost. The journal counts those, and gives up on a run that keeps
# killing its workers.
_RETRY_POLICY = RetryPolicy(initial_interval=timedelta(seconds=1), backoff_coefficient=1)
_MAX_EVENTS = 200


@workflow.defn(name=WORKFLOW)
class RunWorkflow:
    def __init__(self) -> None:
        self._is_woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._is_woken = True

    @workflow.run
    async def run(self, run_id: str) -> None:
        while workflow.info().get_current_history_length() < _MAX_EVENTS:
            self._is_woken = False
            next_check: float | None = await workflow.execute_activity(
                ACTIVITY,
                run_id,
                start_to_close_timeout=timedelta(days=7),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=_RETRY_POLICY,
            )
            if next_check is None and not self._is_woken:
                return
            if next_check:
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._is_woken, timeout=next_check)
        workflow.continue_as_new(run_id)
