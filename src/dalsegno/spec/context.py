"""What a user's function may know about the run that calls it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dalsegno.outputs import TaskOutput


@dataclass(frozen=True, kw_only=True)
class Context:
    """Describes the current run to a function. It fills a parameter of this type, hidden from the model.

    Attributes:
        labels: Those of the run. A chat's turn has `thread` and `message_id`.
        outputs: The finished tasks, by name.
        missing: Why each skipped, declined or failed optional task has no output.
        deps: What was given to `run`: clients and credentials. Never stored.
        idempotency_key: The same for every attempt at this call, across retries and resumes.
        attempt: Counts from 1.
    """

    inputs: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, TaskOutput] = field(default_factory=dict)
    missing: Mapping[str, str] = field(default_factory=dict)
    deps: Any = field(default=None, repr=False)
    run_id: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    task_name: str = ""
    idempotency_key: str = field(default="", repr=False)  # or logging the context would count as using it
    attempt: int = 1


class WatchedContext(Context):
    """Notes whether its idempotency key was read, which shows that an idempotent tool has a side effect."""

    key_was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("idempotency_key", "__dict__", "__reduce_ex__"):  # a copy or a pickle takes the key along
            object.__setattr__(self, "key_was_read", True)
        return object.__getattribute__(self, name)
