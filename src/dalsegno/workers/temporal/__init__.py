"""Runs on a fleet. Temporal says who works on a run and when; the journal in PostgreSQL says all else."""

from dalsegno.extras import require

require("temporalio", extra="temporal")

from dalsegno.workers.temporal.client import Temporal  # noqa: E402
from dalsegno.workers.temporal.worker import TemporalWorker  # noqa: E402

__all__ = ["Temporal", "TemporalWorker"]
