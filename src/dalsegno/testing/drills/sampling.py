"""Keep a drill of a long task quick: choose some of its steps, and drop the turns that can't matter."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dalsegno.engine.model_calls import SHORTEST_CLIP
from dalsegno.journal.codec import as_text
from dalsegno.spec.plan import Plan
from dalsegno.testing.drills.recording import Performer, Recording, Take

LONG_TASK = 12  # steps


@dataclass(frozen=True)
class Sample:
    """The steps to drill, and the recording's scripts less the turns that no trial needs."""

    takes: list[Take]
    scripts: dict[str, list[Take]]
    notes: list[str]


def sample_of(recording: Recording, plan: Plan, *, every_step: bool) -> Sample:
    by_task: defaultdict[str, list[Take]] = defaultdict(list)
    for take in recording.takes:
        by_task[take.performer.task].append(take)
    sample = Sample([], dict(recording.scripts), [])
    for task, takes in by_task.items():
        chosen = takes if every_step or len(takes) <= LONG_TASK else _ends_and_middle(takes)
        sample.takes.extend(chosen)
        if len(chosen) == len(takes):
            continue
        sample.notes.append(
            f"Task {task!r} is long, so {len(chosen)} of its {len(takes)} steps were drilled: the first, "
            "middle and last of each model and tool. For all, use --every-step (every_step=True)."
        )
        if plan.tasks[task].task.timeout is None:  # or the time that each turn takes would matter
            _abridge(sample.scripts, recording.cues[task], {*chosen, *_last_alike(takes, chosen)})
    return sample


def _ends_and_middle(takes: Sequence[Take]) -> list[Take]:
    by_performer: defaultdict[Performer, list[Take]] = defaultdict(list)
    for take in takes:
        by_performer[take.performer].append(take)
    chosen = {each[n] for each in by_performer.values() for n in (0, len(each) // 2, -1)}
    return [take for take in takes if take in chosen]


def _last_alike(takes: Sequence[Take], chosen: Sequence[Take]) -> list[Take]:
    """The last call with the arguments of each chosen one, since its success would make a failure good."""
    last = {take.signature: take for take in takes}
    return [last[take.signature] for take in chosen if take.signature]


def _abridge(scripts: dict[str, list[Take]], cue: str, chosen: set[Take]) -> bool:
    """Shorten one script and those below it, and return whether any of them has a chosen step.

    The answer stays, and so does the first result that is long enough to clip, since it decides whether
    a later overflow can be overcome.
    """
    kept, has_chosen, can_clip = [], False, False
    for take in scripts[cue]:
        below = [_abridge(scripts, each, chosen) for _, each in take.calls]
        is_long = any(len(as_text(scripts[each][-1].result)) > SHORTEST_CLIP for _, each in take.calls)
        is_needed = take in chosen or any(below)
        if is_needed or not take.calls or (is_long and not can_clip):
            kept.append(take)
        has_chosen, can_clip = has_chosen or is_needed, can_clip or is_long
    scripts[cue] = kept
    return has_chosen
