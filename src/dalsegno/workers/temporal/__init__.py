"""Run pipelines on a fleet. Temporal assigns runs to workers, and PostgreSQL's journal holds all state."""

from dalsegno.extras import require

require("temporalio", extra="temporal")

from dalsegno.workers.temporal.client import Temporal  # noqa: E402
from dalsegno.workers.temporal.worker import TemporalWorker  # noqa: E402

__all__ = ["Temporal", "TemporalWorker"]
