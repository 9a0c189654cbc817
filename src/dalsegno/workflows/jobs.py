"""Run a thread pool's job as a branch, and note what becomes of its future."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, cast

from dalsegno.workflows.branches import Branch, Job, running_branch, worker


def start_job(
    submit: Callable[[Any], Future[Any]], work: Callable[[], Any], branch: Branch, job: Job
) -> Future[Any]:
    """The branch ends before its future does, so whoever has the result comes after it."""
    ours = [each for each in copy_context().items() if each[0].name.startswith("dalsegno")]

    def run() -> Any:
        context = copy_context()  # the thread's, as the pool's initializer has left it
        for variable, value in ours:
            context.run(variable.set, value)
        job.thread, worker.branch = threading.get_ident(), branch
        try:
            return context.run(work)
        except Exception as error:
            job.unread_error = error
            raise
        finally:
            worker.branch = None
            branch.branches.end_job(job)

    branch.branches.begin_job(job, branch)
    try:
        future = submit(run)
    except BaseException:
        branch.branches.end_job(job)
        raise
    future.add_done_callback(lambda _: branch.branches.end_job(job))  # it may be cancelled unstarted
    if type(future) is Future:
        future.__class__, cast("_JobFuture", future).job = _JobFuture, job
    return future


def is_held_up_by(awaited: object, job: Job) -> bool:
    """Whether a wait for that pool or future depends on the job."""
    if not isinstance(awaited, _JobFuture):
        return awaited is job.pool
    return awaited.job is job or (awaited.job.pool is job.pool and not (awaited.job.thread or awaited.done()))


class _JobFuture(Future[Any]):
    job: Job

    def cancel(self) -> bool:
        self.job.is_unwanted = True
        return super().cancel()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        try:
            error = super().exception(timeout)
        except TimeoutError:
            if not self.job.left and (waiter := running_branch()):
                self.job.left, waiter.branches.has_left_a_job = (waiter, waiter.branches.tick()), True
            raise
        self.job.left = self.job.unread_error = None
        return error
