"""Which steps of a long workflow are shown."""

from collections.abc import Mapping
from enum import Enum, auto

from dalsegno.timeline.states import TaskStatus

ALL_UP_TO = 100  # steps
_FIRST, _LAST, _NOTABLE = 10, 20, 25

# The most urgent come first.
_NEVER_HIDDEN = (
    TaskStatus.UNKNOWN,
    TaskStatus.WAITING,
    TaskStatus.FAILED,
    TaskStatus.WAIVED,
    TaskStatus.CAUGHT,
    TaskStatus.NO_OUTPUT,
)


class Detail(Enum):
    FULL = auto()
    HEADING = auto()


def select_steps(
    statuses: Mapping[str, TaskStatus], parents: Mapping[str, str], drifted: set[str]
) -> dict[str, Detail]:
    """Choose from the steps, which are in order. One that is not in the result is only counted."""
    names = list(statuses)
    if len(names) <= ALL_UP_TO:
        return dict.fromkeys(names, Detail.FULL)
    urgent = [name for status in _NEVER_HIDDEN for name in names if statuses[name] is status]
    unusual = [
        name
        for name, status in statuses.items()
        if name in drifted or status not in (TaskStatus.DONE, TaskStatus.SKIPPED, *_NEVER_HIDDEN)
    ]
    in_full = [*names[:_FIRST], *names[-_LAST:], *urgent[:_NOTABLE], *unusual[:_NOTABLE]]
    chosen = dict.fromkeys(urgent, Detail.HEADING) | dict.fromkeys(in_full, Detail.FULL)
    for name in list(chosen):
        while (name := parents[name]) and name not in chosen:
            chosen[name] = Detail.HEADING
    return chosen
