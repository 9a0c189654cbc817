"""Inspect runs and make decisions about them, for operators. This needs no pipeline code."""

from __future__ import annotations

import builtins
import getpass
import os
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Unpack

from dalsegno.engine.requests.sent import SentRequest
from dalsegno.errors import (
    ReviewClosedError,
    RunBusyError,
    RunMismatchError,
    RunNotFoundError,
    StoreError,
    ValidationError,
)
from dalsegno.files import File
from dalsegno.files.references import reference_to, using_files
from dalsegno.journal import bulk, decisions, endings, view
from dalsegno.journal.catalog import Catalog
from dalsegno.journal.codec import decode_event, to_public
from dalsegno.journal.entries import read_entries
from dalsegno.journal.events import CancelRequested, JournalEvent, ResumeRequested
from dalsegno.journal.filters import Filters, query_of
from dalsegno.journal.locations import Location, StoreHandle
from dalsegno.journal.log import Journal, busy, not_found
from dalsegno.journal.pruning import prune
from dalsegno.journal.run_secrets import secrets_in_events
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Store
from dalsegno.journal.threads import earlier_entries
from dalsegno.outputs import (
    EnsembleOutput,
    Event,
    ReviewRequest,
    RunSummary,
    Selection,
    Stats,
)
from dalsegno.runtime.clock import Duration, current_clock, seconds
from dalsegno.runtime.threads import iterate_sync, run_sync
from dalsegno.spec.data import json_data
from dalsegno.spec.review import Decision
from dalsegno.streams import StreamEvent
from dalsegno.streams.following import follow
from dalsegno.validation import Validator


class Runs:
    """The runs in one store. Any process may use this while others run them. The methods block.

    Args:
        store: A path or a postgresql:// URL. By default `$DALSEGNO_STORE`, else `runs.db` in the project's
            nearest `.dalsegno` folder.
    """

    def __init__(self, store: Location = None) -> None:
        self._handle = StoreHandle(store)

    @property
    def store(self) -> Store:
        """The store, which is opened on first use."""
        return self._handle.get()

    # Reading

    def list(
        self, *, before: str | None = None, limit: int | None = None, **filters: Unpack[Filters]
    ) -> builtins.list[RunSummary]:
        """Return the runs that match the `Filters`, newest first.

        Args:
            before: For the next page, the id of the last run of this one.
        """
        with Validator() as problems:
            problems.count("limit", limit, optional=True)
            problems.identifier("before", before, optional=True)
        return [*islice(Catalog(self.store).summaries(query_of(filters), before), limit)]

    def get(self, run_id: str) -> EnsembleOutput:
        """Return the run's current output. Without the pipeline's types, each `parsed` is JSON data."""
        return self._output(self._load(run_id))

    def events(self, run_id: str, *, after: int = 0) -> builtins.list[Event]:
        """Return the run's events past number `after`, with their prompts, arguments and outputs."""
        with Validator() as problems:
            problems.count("after", after, least=0)
        rows, last = self.store.read(_checked(run_id), after)
        if not last:
            raise not_found(self.store, run_id)
        return [to_public(run_id, row, decode_event(run_id, row), with_content=True) for row in rows]

    def requests(self, run_id: str) -> builtins.list[SentRequest]:
        """Return what each model was sent, with one request for each attempt that replied or failed.

        Like `events`, these are not redacted, and have any text that a guardrail blocked.

        Each is a `Request` whose `settings` have no `api_key`, `extra_headers` or `extra_query`. It also has
        `task`, `delegate`, `scope` (the id of the call to the delegate), `model`, `attempt` (from 1 for each
        reply, over the fallbacks too), `failure`, `unknown`, and the `seq` and `at` of its event.

        `unknown` names the parts that the journal lacks, as it does for a run of format 1 or another
        framework's agent. They are left empty. A request that a kill, a cancel or a task's timeout cut short
        is not listed.
        """
        from dalsegno.engine.requests.rebuild import rebuild_requests  # a list of runs needs no engine

        entries = read_entries(self.store, run_id)
        secrets = secrets_in_events(entries, earlier_entries(self.store, entries))
        return [replace(request, _secrets=secrets) for request in rebuild_requests(self.store, entries)]

    def export(self, run_id: str, file: str | os.PathLike[str]) -> None:
        """Write a redacted recording of the run, which `dalsegno.testing.replay` plays as a test."""
        from dalsegno.engine.recordings.writing import export

        export(self.store, run_id, file)

    def follow(
        self, run_id: str, *, after: int = 0, wait: Duration = 10
    ) -> Generator[StreamEvent, None, None]:
        """Yield the events of `stream` for a run of any process, until it ends, parks or loses its process.

        Each reply's text comes whole, when it is recorded. The last event has the output, also of an error.

        Args:
            after: The `seq` of the last event that the reader has had.
            wait: How long a run that is ready to go on may wait for a worker.
        """
        return iterate_sync(self.afollow(run_id, after=after, wait=wait))

    def afollow(
        self, run_id: str, *, after: int = 0, wait: Duration = 10
    ) -> AsyncGenerator[StreamEvent, None]:
        """The async version of `follow`."""
        with Validator() as problems:
            problems.count("after", after, least=0)
            problems.duration("wait", wait, zero=True)
        return follow(Journal(self.store, _checked(run_id)), after, seconds(wait))

    def pending(self, *, limit: int | None = None) -> builtins.list[ReviewRequest]:
        """Return the open review requests: the soonest to expire first, then those of the oldest runs."""
        with Validator() as problems:
            problems.count("limit", limit, optional=True)
        return [*islice(Catalog(self.store).reviews(), limit)]

    def find(self, prefix: str) -> str:
        """Return the run id that is `prefix`, or else the only one that starts with it."""
        if self.store.last(_checked(prefix)).result():
            return prefix
        ids = [entry.run_id for entry in islice(self.store.scan(prefix=prefix), 5)]
        if len(ids) > 1:
            raise ValidationError(
                f"Several runs start with {prefix!r}, such as {', '.join(ids)}. Give more of the id."
            )
        if not ids:
            raise not_found(self.store, prefix)
        return ids[0]

    def stats(self, last: Duration | None = None, **filters: Unpack[Filters]) -> Stats:
        """Return counts over the runs that match the `Filters`.

        Args:
            last: Count only the runs that started and the failures that happened in this time, by period.
                A period is five minutes for up to an hour, an hour of UTC for up to three days, and a day
                beyond. The period under way is one of them.
        """
        with Validator() as problems:
            problems.duration("last", last, optional=True)
        return Catalog(self.store).stats(query_of(filters), None if last is None else seconds(last))

    # Deciding

    def decide(self, request_id: str, decision: Decision, by: str | None = None) -> None:
        """Answer one review request. A resume then goes on from it.

        Raises:
            ReviewClosedError: It was decided already, it has expired, or its run has ended.
        """
        with Validator() as problems:
            problems.text("request_id", request_id)
            problems.instance(
                "decision", decision, Decision, "one such as Decision.approve()", optional=False
            )
        journal = self._load(request_id.rpartition(":")[0] or request_id)
        who = person_named(by or decision.by)

        def decide(run: RunState) -> Sequence[JournalEvent]:
            if request_id not in run.gates:
                raise ReviewClosedError(
                    f"Run {run.run_id!r} has no review {request_id}. Take an id from pending()."
                )
            gate = run.gates[request_id]
            return [decisions.decided(gate, decision.action, decision.text, who, current_clock().now())]

        run_sync(journal.write(decide))

    def settle(
        self,
        run_id: str,
        *,
        done: bool = False,
        retry: bool = False,
        result: Any = None,
        call_id: str | None = None,
        by: str | None = None,
    ) -> None:
        """Record the outcome of a call for which it was unknown. A resume or a worker goes on from it.

        Args:
            done: It took effect. `result` is what the tool would have returned.
            retry: It did not, so it is to be made again.
            call_id: Which call, if there are several.
        """
        from pydantic_core import to_jsonable_python

        if bool(done) == bool(retry) or (retry and result is not None):
            raise ValidationError(
                "Settle a call either as done, with a result if you have one, or to be retried."
            )
        journal, who = self._load(run_id), person_named(by)
        with using_files(journal.files):
            data = json_data(to_jsonable_python(result, by_alias=False, fallback=_as_file), "result")

        def decide(run: RunState) -> Sequence[JournalEvent]:
            settled = decisions.settled(run, call_id, done, data, who)
            return [settled, *decisions.follow_up(run, run.calls[settled.call], who)]

        run_sync(journal.write_unowned(decide))

    def request_resume(self, run_id: str, *, by: str | None = None) -> None:
        """Ask a worker to go on with a run that has ended without completing."""
        run_sync(self._load(run_id).write_unowned(partial(_resume_request, person_named(by))))

    def cancel(self, run_id: str, *, by: str | None = None) -> EnsembleOutput:
        """End a run as `USER_EXIT_EARLY`. It stays resumable.

        A live run stops within about a second, or when its side effect under way has finished. A run that
        has ended keeps its exit reason, and its escalation is dismissed: `needs_human_review` is cleared,
        unless a call is still to be settled.
        """
        journal, who = self._load(run_id), person_named(by)
        dead_owner = None if journal.is_owned() else journal.state.owner

        def decide(run: RunState) -> Sequence[JournalEvent]:
            if run.ending:
                return _dismissal(who, run)
            if run.rolled_back:
                return []
            if run.owner not in (None, dead_owner):
                return [CancelRequested(by=who)]
            expiries = decisions.expiries(run, current_clock().now())
            return _dismissal(who, run) or [*expiries, endings.abandoned(run, who)]

        run_sync(journal.write(decide))
        return self._output(journal)

    # Many at once

    def resumable(self, **filters: Unpack[Filters]) -> Selection:
        """Select the matching runs that have ended or were interrupted, can go on, and need no decision.

        A run that a person stopped is selected only with `exit_reason="user_exit_early"`, and one that a
        budget stopped only with `kind="budget"`.
        """
        return bulk.resumable(self.store, query_of(filters))

    def escalated(self, **filters: Unpack[Filters]) -> Selection:
        """Select the matching runs whose escalation can be dismissed."""
        return bulk.escalated(self.store, query_of(filters))

    def request_resume_all(self, selection: Selection, *, by: str | None = None) -> builtins.list[str]:
        """Queue for a worker each run that has not changed since it was selected. Return their ids."""
        return bulk.write_to_each(self.store, selection.runs, partial(_resume_request, person_named(by)))

    def dismiss_all(self, selection: Selection, *, by: str | None = None) -> builtins.list[str]:
        """Dismiss the escalation of each run that has not changed since it was selected. Return their ids."""
        return bulk.write_to_each(self.store, selection.runs, partial(_dismissal, person_named(by)))

    # Maintenance

    def delete(self, run_id: str) -> None:
        """Remove a run and all that it recorded. A run that is running is refused."""
        try:
            journal = self._load(run_id)
        except RunNotFoundError:
            raise
        except StoreError:  # a damaged run has to be removable too
            last = self.store.last(run_id).result()
        else:
            if journal.is_owned():
                raise busy(journal.state)
            last = journal.state.seq
        if not self.store.delete({run_id: last}):
            raise RunBusyError(f"Run {run_id!r} changed just now. Check it again before you delete it.")

    def prune(
        self, older_than: Duration, *, resumable: bool = False, dry_run: bool = False
    ) -> builtins.list[str]:
        """Delete the completed and the rolled-back runs whose last event is that old, and return their ids.

        A chat's thread is deleted whole, when its last turn would be. Files go with their last run.

        Args:
            resumable: Delete the runs that could still go on as well. A running one is always kept.
            dry_run: Only return the ids.
        """
        with Validator() as problems:
            problems.duration("older_than", older_than, zero=True)
        cutoff = current_clock().now() - seconds(older_than)
        return [*prune(self.store, cutoff, resumable=resumable, dry_run=dry_run)]

    def reindex(self) -> None:
        """Rebuild the index behind `list` and `stats` from the events. Runs may go on meanwhile."""
        self.store.reset_index()
        Catalog(self.store).catch_up()

    def _load(self, run_id: str) -> Journal:
        return Journal.load(self.store, _checked(run_id))

    def _output(self, journal: Journal) -> EnsembleOutput:
        return view.whole_output(journal.state, is_owned=journal.is_owned())


def _checked(run_id: str) -> str:
    with Validator() as problems:
        problems.identifier("run_id", run_id)
    return run_id


def _resume_request(who: str, run: RunState) -> Sequence[JournalEvent]:
    now = current_clock().now()
    decisions.check_can_go_on(run)
    if run.is_complete:
        raise RunMismatchError(f"Run {run.run_id!r} is complete, so it can't go on. Start a new run.")
    if run.start.goes_on_by:
        raise RunMismatchError(f"No worker can resume run {run.run_id!r}. Instead, {run.way_on}.")
    ending = None if run.ending else endings.implied_ending(run, now)
    return [*decisions.expiries(run, now), *filter(None, [ending]), ResumeRequested(by=who)]


def _dismissal(who: str, run: RunState) -> Sequence[JournalEvent]:
    """Return the events that dismiss an ended run. They first record an ending that is only implied."""
    if run.ending:
        return endings.dismissal(run, run.ending, who)
    now = current_clock().now()
    ending = endings.implied_ending(run, now)
    return [*decisions.expiries(run, now), ending, *endings.dismissal(run, ending, who)] if ending else []


def person_named(by: str | None) -> str:
    with Validator() as problems:
        problems.identifier("by", by, optional=True)
    with suppress(OSError, KeyError):
        return by or getpass.getuser()
    return "unknown"


def _as_file(result: object) -> Any:
    if isinstance(result, File):
        return reference_to(result)
    raise ValidationError(
        f"result is a {type(result).__name__}, which can't be stored. Give JSON data or a model."
    )
