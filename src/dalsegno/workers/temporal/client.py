"""The Temporal client, which starts or wakes a run's workflow."""

from __future__ import annotations

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, Kind, register_secret
from dalsegno.journal.postgres_url import is_postgres
from dalsegno.journal.store import Store
from dalsegno.outputs import EnsembleOutput, Status
from dalsegno.pipeline import Pipeline
from dalsegno.runs import Runs
from dalsegno.runtime.threads import in_thread, run_sync
from dalsegno.spec.data import digest
from dalsegno.validation import Validator
from dalsegno.workers.temporal.workflow import WAKE, WORKFLOW

if TYPE_CHECKING:
    from dalsegno.journal.postgres import PostgresStore

_REPLY_TIMEOUT = 15.0

_LONGEST_PART = 100  # bytes. Temporal's ids stop at 1,000 by default, and at 255 in its SQL schemas

log = logging.getLogger("dalsegno.worker")


def require_postgres(store: Store) -> PostgresStore:
    """Return the store if it is PostgreSQL, which a fleet needs. Otherwise raise a `ValidationError`."""
    if is_postgres(store.location):
        from dalsegno.journal.postgres import PostgresStore

        if isinstance(store, PostgresStore):
            return store
    raise ValidationError(
        f"Temporal hands a run to any machine, but the store {store.location} is SQLite, which only one "
        "machine can share. Give a postgresql:// URL as the store, or use a worker without Temporal."
    )


class Temporal:
    """A Temporal server, as `host:port`.

    The namespace, TLS and API key are Temporal's usual settings: `$TEMPORAL_NAMESPACE`, `$TEMPORAL_API_KEY`,
    `$TEMPORAL_TLS_*`, and the profile that `$TEMPORAL_PROFILE` names.

    Each run has one Temporal workflow, with the id `dalsegno/STORE/PIPELINE/RUN` on the task queue
    `dalsegno/STORE/PIPELINE`. `STORE` is the database's random name. A name over 100 bytes, or with a slash,
    is replaced by its digest.

    Workers forward due runs to Temporal and restart a lost workflow, so `submit` and `cancel` here only tell
    Temporal sooner. The workflow of a run that was cancelled in another way stays open for up to a day. The
    SDK logs to `dalsegno.temporal`.
    """

    def __init__(self, address: str) -> None:
        with Validator() as problems:
            is_address = isinstance(address, str) and bool(re.fullmatch(r"[^\s/@]+:\d{1,5}", address))
            problems.expect(is_address, "Temporal's address", address, "host:port, such as localhost:7233")
        self.address = address
        try:
            self._settings = ClientConfig.load_client_connect_config()
        except (RuntimeError, OSError, ValueError) as error:
            problem = str(error).partition("\n")[0]  # the rest may quote the file, and so a key
            raise ValidationError(f"Temporal's settings can't be read: {problem}. Fix them.") from None
        self._settings["target_host"] = address
        if key := self._settings.get("api_key"):
            self._settings["api_key"] = key.strip()  # the SDK silently sends none if it ends in a newline
            register_secret(key.strip())

    def submit(
        self,
        pipeline: Pipeline,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Submit a run as `Pipeline.submit` does, and start its Temporal workflow.

        Raises:
            Failure: Temporal can't be reached. Nothing was recorded.
        """
        return run_sync(self.asubmit(pipeline, inputs, run_id=run_id, labels=labels))

    async def asubmit(
        self,
        pipeline: Pipeline,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """The async version of `submit`."""
        queue = await self.queue(pipeline.runs.store, pipeline.name)
        run_id = await pipeline.asubmit(inputs, run_id=run_id, labels=labels)
        try:
            await queue.start(run_id)
        except Failure as failure:
            log.warning("Run %s is recorded, and a worker will start its workflow. %s", run_id, failure)
        return run_id

    def cancel(self, runs: Runs, run_id: str, *, by: str | None = None) -> EnsembleOutput:
        """Cancel as `Runs.cancel` does, and wake the workflow to close it. The cancel holds if that fails."""
        require_postgres(runs.store)
        was_over = runs.get(run_id).status is Status.FINISHED
        output = runs.cancel(run_id, by=by)

        async def notify() -> None:
            await (await self.queue(runs.store, output.pipeline)).start(run_id, wake=True)

        try:
            if not was_over:
                run_sync(notify())
        except Failure as failure:
            log.warning(
                "The cancel of run %s is recorded, but its workflow was not told. %s", run_id, failure
            )
        return output

    async def queue(self, store: Store, pipeline: str) -> Queue:
        """Connect to the pipeline's task queue. Its name keeps two stores in one namespace apart."""
        name = f"dalsegno/{await in_thread(require_postgres(store).identify)}/{_part(pipeline)}"
        return Queue(self, await self.connect(), name)

    async def connect(self) -> Client:
        """Open a connection to the server, within a time limit."""
        async with self.guarded_request():
            return await Client.connect(**self._settings, runtime=_runtime(os.getpid()))

    @asynccontextmanager
    async def guarded_request(self) -> AsyncIterator[None]:
        """Put a timeout on a request, and turn whatever it raises into a `Failure`."""
        try:
            async with asyncio.timeout(_REPLY_TIMEOUT):
                yield
                return
        except TimeoutError:
            kind, reason = Kind.TIMEOUT, f"no reply within {_REPLY_TIMEOUT:g} s"
        except RPCError as error:
            kind, reason = Kind.UNAVAILABLE, error.message
        except (RuntimeError, ValueError) as error:
            kind, reason = Kind.CONNECTION, _short_reason(str(error))
        raise Failure(
            kind,
            f"Temporal at {self.address} failed: {reason.rstrip('.')}. "
            "Check the address, the server and the $TEMPORAL_* settings.",
        )


@cache
def _runtime(pid: int) -> Runtime:
    """Return this process's runtime. The default one prints during an outage, bypassing `logging`."""
    forwarding = LogForwardingConfig(logging.getLogger("dalsegno.temporal"))
    logs = LoggingConfig(filter=LoggingConfig.default.filter, forwarding=forwarding)
    return Runtime(telemetry=TelemetryConfig(logging=logs), worker_heartbeat_interval=None)


def _part(name: str) -> str:
    """Return the name for use in an id, or its digest if it is too long or has a slash."""
    return name if len(name.encode()) <= _LONGEST_PART and "/" not in name else digest(name)


def _short_reason(error: str) -> str:
    """Extract the useful part of the SDK's chain of Rust errors, which is the last quoted message."""
    if "InvalidContentType" in error:
        return "it does not speak TLS, which an API key turns on unless $TEMPORAL_TLS is false"
    if flaw := re.search(r"InvalidCertificate\((\w+)", error):
        return f"its certificate is not trusted ({flaw[1]})"
    _, is_chain, last = error.rpartition('message: "')
    return last.partition('"')[0] if is_chain else error


@dataclass(frozen=True)
class Queue:
    temporal: Temporal
    client: Client
    name: str

    async def check(self) -> None:
        """Raise a `Failure` if the namespace is unknown, or closed to us."""
        request = DescribeNamespaceRequest(namespace=self.client.namespace)
        async with self.temporal.guarded_request():
            await self.client.workflow_service.describe_namespace(request)

    async def start(self, run_id: str, *, wake: bool = False) -> None:
        """Start the run's workflow unless it has one. With `wake`, a sleeping one checks the journal."""
        async with self.temporal.guarded_request():
            await self.client.start_workflow(
                WORKFLOW,
                run_id,
                id=f"{self.name}/{_part(run_id)}",
                task_queue=self.name,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=WAKE if wake else None,
            )
