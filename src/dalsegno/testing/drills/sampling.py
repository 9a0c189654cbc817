"""Keep the drill of a long run quick: choose some of its calls, and drop the turns that can't matter."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dalsegno.engine.context_window import SHORTEST_CLIP
from dalsegno.journal.codec import as_text
from dalsegno.testing.drills.recording import RecordedCall, Recording, script_id

LONG_TASK = 12  # calls


@dataclass(frozen=True)
class Sample:
    """The calls to drill, and the recording's scripts less the turns that no trial needs."""

    calls: list[RecordedCall]
    scripts: dict[str, list[RecordedCall]]
    notes: list[str]


def sample_of(recording: Recording, *, every_step: bool) -> Sample:
    is_workflow = recording.run.start.is_workflow
    sample = Sample([], recording.scripts if is_workflow else dict(recording.scripts), [])
    for name, calls in _groups(recording).items():
        chosen = calls if every_step or len(calls) <= LONG_TASK else _ends_and_middle(calls)
        sample.calls.extend(chosen)
        if len(chosen) == len(calls):
            continue
        sample.notes.append(
            f"{f'The workflow uses {name} often' if is_workflow else f'Task {name!r} is long'}, so "
            f"{len(chosen)} of its {len(calls)} steps were drilled: the first, middle and last of each model "
            "and tool. For all, use --every-step (every_step=True)."
        )
        if not is_workflow and recording.tasks[name].task.timeout is None:  # or each turn's time would matter
            _shorten(sample.scripts, script_id(name), {*chosen, *_last_identical(calls, chosen)})
    positions = {name: n for n, name in enumerate(recording.run.order if is_workflow else recording.tasks)}
    sample.calls.sort(key=lambda call: positions[call.callee.task])
    return sample


def _groups(recording: Recording) -> dict[str, list[RecordedCall]]:
    """The calls by task. A workflow's tasks that have the same agent or tool form one group."""
    groups: defaultdict[str, list[RecordedCall]] = defaultdict(list)
    for call in recording.calls:
        subject = recording.tasks[call.callee.task].role or call.callee.name
        groups[subject if recording.run.start.is_workflow else call.callee.task].append(call)
    return groups


def _ends_and_middle(calls: Sequence[RecordedCall]) -> list[RecordedCall]:
    by_callee: defaultdict[object, list[RecordedCall]] = defaultdict(list)
    for call in calls:
        by_callee[call.callee.kind, call.callee.name].append(call)
    chosen = {each[n] for each in by_callee.values() for n in (0, len(each) // 2, -1)}
    return [call for call in calls if call in chosen]


def _last_identical(calls: Sequence[RecordedCall], chosen: Sequence[RecordedCall]) -> list[RecordedCall]:
    """The last call with the arguments of each chosen one, since its success would make a failure good."""
    last = {call.signature: call for call in calls}
    return [last[call.signature] for call in chosen if call.signature]


def _shorten(scripts: dict[str, list[RecordedCall]], script: str, chosen: set[RecordedCall]) -> bool:
    """Shorten one script and those below it, and return whether any of them has a chosen call.

    The answer stays. So does the first result that is long enough to clip, since it decides whether a later
    overflow can be overcome, and the first with a file, since a fallback model may not take one.
    """
    kept, has_chosen, seen = [], False, set[str]()
    for turn in scripts[script]:
        below = [_shorten(scripts, each, chosen) for _, each in turn.tool_calls]
        traits = {trait for _, each in turn.tool_calls for trait in _traits(scripts[each][-1].result)}
        is_needed = turn in chosen or any(below)
        if is_needed or not turn.tool_calls or traits - seen:
            kept.append(turn)
        has_chosen = has_chosen or is_needed
        seen |= traits
    scripts[script] = kept
    return has_chosen


def _traits(result: object) -> Iterator[str]:
    text = as_text(result)
    if len(text) > SHORTEST_CLIP:
        yield "long"
    if not isinstance(result, str) and '"$file"' in text:
        yield "file"
