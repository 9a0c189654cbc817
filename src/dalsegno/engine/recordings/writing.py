"""Write a recording. The same run always gives the same bytes."""

import json
import os
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from dalsegno.engine import turns
from dalsegno.engine.context_window import EarlierTurns
from dalsegno.engine.recordings.blocked import blocked_texts, verdict_in
from dalsegno.engine.recordings.requests import RequestData, RequestDescriber, shortened
from dalsegno.engine.requests.rebuild import rebuild_requests
from dalsegno.engine.requests.sent import SentRequest
from dalsegno.errors import RunNotFoundError, ValidationError
from dalsegno.failures import REDACTED, redact_data, redact_output
from dalsegno.failures.json_text import json_in
from dalsegno.failures.secrets import hiding_values
from dalsegno.journal import events
from dalsegno.journal.codec import as_text, dumps, encode_event
from dalsegno.journal.entries import Entry, read_entries
from dalsegno.journal.run_secrets import secrets_in
from dalsegno.journal.store import Store
from dalsegno.journal.threads import earlier_entries

RECORDING_FORMAT = 1
MARK = "dalsegno_recording"

# A replay has no use for these. Some differ at each run, and a hash would let a short secret be guessed.
LEFT_OUT = {
    *(
        "nonce",
        "owner",
        "labels",
        "definition",
        "sent",
        "server",
        "wait",
        "deadline",
        "traceback",
        "next_step",
    ),
    *("quoted_secrets", "batch_limits", "target"),
    *("signature", "identity", "receiver", "key", "schema", "schema_digest", "result_schema", "branch"),
}
_REDACTED_TOO = {"failure", "cause"}
_NO_SECRETS = {"definition", "sent", "schema", "result_schema", "provider_data"}


def export(store: Store, run_id: str, file: str | os.PathLike[str]) -> None:
    entries = read_entries(store, run_id)
    runs = [entries, *earlier_entries(store, entries)]
    with hiding_values([secret for run in runs for secret in secrets_in(_content(run))]):
        text = json.dumps(_Writer(store, entries).recording(), indent=2, ensure_ascii=False)
    _write(Path(file), f"{text}\n".encode(errors="backslashreplace"))


def _content(entries: Sequence[Entry]) -> Iterator[object]:
    """Yield all data in which a field such as `password` would name a secret of the run."""
    for event in (entry.event for entry in entries):
        if isinstance(event, events.RunStarted):
            yield event.labels
        values = [getattr(event, f.name) for f in fields(event) if f.metadata and f.name not in _NO_SECRETS]
        values += (call.arguments for call in getattr(event, "tool_calls", ()))
        yield from (data for each in values if isinstance(data := json_in(each) or each, dict | list))


def _write(path: Path, content: bytes) -> None:
    """Replace only a recording, so that a slip of the hand can't destroy a store or a source file."""
    try:
        if path.is_file() and (old := path.read_bytes()).strip() and f'"{MARK}"'.encode() not in old:
            raise ValidationError(f"{path} exists, and is not a recording. Name another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise ValidationError(f"{path} can't be written ({error.strerror}). Name another file.") from None


class _Writer:
    def __init__(self, store: Store, entries: Sequence[Entry]) -> None:
        self._store, self._entries = store, entries
        self._blocked = blocked_texts(entries)
        self._describer = RequestDescriber(lambda text: self._blocked.get(text, text))
        self._requests = {request.seq: request for request in rebuild_requests(store, entries)}
        self._previous: RequestData = {}
        self._review_ids: dict[str, str] = {}

    def recording(self) -> dict[str, Any]:
        first, earlier = self._entries[0], self._earlier_turns()
        stored = (entry.event for entry in self._entries)
        hashes = {event.sha256 for event in stored if isinstance(event, events.FileStored)}
        hashes |= {file.sha256 for turn in earlier.turns for message in turn for file in message.files}
        optional: dict[str, Any] = {
            "earlier_turns": [[*map(self._describer.message, turn)] for turn in earlier.turns],
            "turns_left_out": earlier.left_out,
            "events": [*map(self._event, self._entries)],
            "files": {each: b64encode(self._store.read_file(each)).decode() for each in sorted(hashes)},
        }
        self._add_signatures(optional["events"], dumps(optional))
        return {
            MARK: RECORDING_FORMAT,
            "journal_format": events.FORMAT,
            "run_id": first.run_id,
            "started_at": first.at.isoformat(),
            **{name: value for name, value in optional.items() if value},
        }

    def _add_signatures(self, written: list[dict[str, Any]], text: str) -> None:
        """The journal has only a part of another framework's request, and its step's hash covers the rest.

        With a secret in the run, a replay's requests have other hashes.
        """
        for entry, data in zip(self._entries, written, strict=True) if REDACTED not in text else ():
            if isinstance(entry.event, events.StepStarted) and entry.event.kind == "model":
                data["signature"] = entry.event.signature

    def _earlier_turns(self) -> EarlierTurns:
        run_id = self._entries[0].run_id
        notes = (getattr(entry.event, "sent", None) or {} for entry in self._entries)
        note = next((each["turns"] for each in notes if "turns" in each), None)
        try:
            return turns.as_noted(self._store, run_id, note) if note else EarlierTurns()
        except RunNotFoundError:
            raise ValidationError(
                f"An earlier turn of run {run_id!r} has been deleted, so its requests can't be rebuilt. "
                "Export a later turn."
            ) from None

    def _event(self, entry: Entry) -> dict[str, Any]:
        event = self._unblocked(entry.event)
        data = json.loads(encode_event(event, entry.seq, 0).data)
        content = _REDACTED_TOO | {f.name for f in fields(event) if f.metadata}
        is_output = isinstance(event, events.ModelReplied | events.TaskDrafted)
        for name, value in [*data.items()]:
            is_blocked = name == "details" and verdict_in(data.get("result"))  # they name its keys
            if is_blocked or (name in LEFT_OUT and not isinstance(event, events.TimeRead)):
                del data[name]
            elif name in content:
                data[name] = (redact_output if is_output and name == "text" else redact_data)(value)
        if "failure" in data:
            data["failure"] = {
                k: v for k, v in data["failure"].items() if v is not None and k not in LEFT_OUT
            }
        if isinstance(event, events.StepFailed):
            data["error"] = {"type": event.error["type"]}
        if "id" in data:
            data["id"] = self._review_ids.setdefault(data["id"], f"review-{len(self._review_ids) + 1}")
        if request := self._requests.get(entry.seq):
            data["request"] = self._request(request)
        return {"type": entry.type, **data}

    def _unblocked(self, event: events.JournalEvent) -> events.JournalEvent:
        match event:
            case events.ModelReplied() if event.text in self._blocked:
                return replace(event, text=self._blocked[event.text], reasoning="", provider_data=None)
            case events.ReviewDecided() if event.text in self._blocked:
                return replace(event, text=self._blocked[event.text])
            case events.CallFinished() | events.CallSettled() | events.CallVerified():
                return replace(event, result=self._blocked.get(as_text(event.result), event.result))
        return event

    def _request(self, sent: SentRequest) -> RequestData:
        """A run that was stored without notes of its requests has only their messages."""
        request = self._describer.describe(sent)
        if "the system prompt" in sent.unknown:
            request = {**dict.fromkeys(request), "messages": request["messages"]}
            request["lacks_context"] = any("context" in each for each in sent.unknown)
        short, self._previous = shortened(request, self._previous), request
        return short
