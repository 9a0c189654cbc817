"""Background execution: `Worker` on one machine, and `dalsegno.workers.temporal` on a fleet."""

from dalsegno.workers.local import Worker

__all__ = ["Worker"]
