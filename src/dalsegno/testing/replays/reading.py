"""Read a recording's file."""

import hashlib
import json
import os
from base64 import b64decode
from dataclasses import MISSING, dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from dalsegno.engine.context_window import EarlierTurns
from dalsegno.engine.recordings.requests import RequestData, expanded, from_lines
from dalsegno.engine.recordings.writing import LEFT_OUT, MARK, RECORDING_FORMAT
from dalsegno.errors import StoreError, ValidationError
from dalsegno.files.references import FileTable
from dalsegno.journal import events
from dalsegno.journal.codec import EventRow, dumps
from dalsegno.models import Message, ToolCall
from dalsegno.testing.drills.recording import Recording
from dalsegno.testing.drills.stores import StoredRun
from dalsegno.testing.replays.comparing import request_lines
from dalsegno.testing.replays.script import ReplayScript

_CURE = "Restore it, or export the run again."


@dataclass(frozen=True)
class RecordingFile:
    recording: Recording
    script: ReplayScript
    earlier: EarlierTurns


def read_recording(file: str | os.PathLike[str]) -> RecordingFile:
    """Raises a `ValidationError` if the file is missing, damaged or from a newer release. This blocks."""
    data = _load(path := Path(file))
    try:
        return _read(data)
    except StoreError as error:
        reason = str(error).partition(" Restore the store")[0]
        if "newer" in reason:
            raise ValidationError(f"The recording {path} can't be read. {reason}") from None
    except KeyError as error:
        reason = f"It lacks {error}."
    except (AssertionError, AttributeError, IndexError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}."
    raise ValidationError(f"The recording {path} is damaged. {reason} {_CURE}")


def _load(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ValidationError(f"The recording {path} can't be read ({error.strerror}).") from None
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"The recording {path} is not valid JSON ({error}). {_CURE}") from None
    if not isinstance(data, dict) or type(data.get(MARK)) is not int:
        raise ValidationError(f"{path} is not a recording. Make one with `dalsegno export RUN FILE`.")
    if data[MARK] > RECORDING_FORMAT:
        raise ValidationError(
            f"The recording {path} is from a newer dalsegno: it has format {data[MARK]}, and this one reads "
            f"up to {RECORDING_FORMAT}. Upgrade dalsegno."
        )
    return data


def _read(data: dict[str, Any]) -> RecordingFile:
    files = {sha256: b64decode(text) for sha256, text in data.get("files", {}).items()}
    for sha256, content in files.items():
        if hashlib.sha256(content).hexdigest() != sha256:
            raise ValueError(f"the bytes of the file {sha256[:12]} do not have its hash")
    at = datetime.fromisoformat(data["started_at"]).timestamp()
    rows, requests, previous = [], dict[int, RequestData](), RequestData()
    for seq, event in enumerate(data["events"], 1):
        kind = event.pop("type")
        if "request" in event:
            requests[seq] = previous = expanded(event.pop("request"), previous)
            request_lines(previous)  # raises if it is malformed
        rows.append(EventRow(seq, at, data["journal_format"], kind, dumps(_blanks(kind) | event)))
    recording = Recording(StoredRun(data["run_id"], rows, files))
    if missing := recording.run.files - files.keys():
        raise KeyError(f"the file {min(missing)[:12]}")
    _ = recording.run.start
    table = FileTable(files, files.__getitem__)
    turns = [_turn(turn, n, table) for n, turn in enumerate(data.get("earlier_turns", ()))]
    earlier = EarlierTurns(turns, int(data.get("turns_left_out", 0)))
    return RecordingFile(recording, ReplayScript(recording, requests), earlier)


def _blanks(kind: str) -> dict[str, Any]:
    """Values for the fields that an event needs and a recording leaves out."""
    needed = (f.name for f in fields(events.TYPES.get(kind, events.JournalEvent)) if f.default is MISSING)
    return {name: {} if name == "labels" else "" for name in needed if name in LEFT_OUT}


def _turn(messages: list[dict[str, Any]], number: int, table: FileTable) -> tuple[Message, ...]:
    """Give the calls new ids. Their results follow in the same order."""
    turn: list[Message] = []
    unanswered: list[ToolCall] = []
    for each in messages:
        asked = enumerate(each.get("calls", ()))
        calls = [ToolCall(f"call_{number}_{len(turn)}_{n}", c["name"], c["arguments"]) for n, c in asked]
        answers = unanswered.pop(0).id if each["role"] == "tool" else None
        unanswered += calls
        files = tuple(map(table.from_store, each.get("files", ())))
        text, is_error = from_lines(each["text"]), each.get("is_error", False)
        turn.append(Message(each["role"], text, tuple(calls), answers, is_error, files=files))
    return tuple(turn)
