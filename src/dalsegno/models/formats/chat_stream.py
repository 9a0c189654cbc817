"""Join the chunks of a Chat Completions stream."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field

from dalsegno.failures.non_answers import error_inside
from dalsegno.models.base import Finish
from dalsegno.models.finishes import known_finish
from dalsegno.models.formats.base import Accumulator, NotAReplyError, Sent
from dalsegno.models.formats.values import (
    JsonObject,
    as_count,
    as_json,
    as_object,
    as_objects,
    as_string,
    joined_parts,
)
from dalsegno.models.markdown import is_json

_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")
_BLOCK_LISTS = ("reasoning_details", "thinking_blocks")  # OpenRouter's and LiteLLM's
_OBJECTS = ("extra_content", "provider_specific_fields")  # Gemini's and LiteLLM's
_BLOCK_TEXTS = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}


class ChatAccumulator(Accumulator):
    """Unless alternatives were asked for, all choices are one reply that a gateway has split."""

    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._top: JsonObject = {}
        self._ending: JsonObject = {}
        self._fields: JsonObject = {}
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: list[_Call] = []
        self._latest: dict[int | None, _Call] = {}  # by index

    def _take(self, event: JsonObject) -> str:
        choices, groq = as_objects(event.get("choices")), as_object(event.get("x_groq"))
        if (not choices or "error" in event or "base_resp" in event) and error_inside(event):
            raise NotAReplyError(event)
        if groq.get("error"):
            raise NotAReplyError({"error": groq["error"]})
        if usage := event.get("usage") or groq.get("usage"):
            self._count(usage)
        if tier := event.get("service_tier"):
            self._top["service_tier"] = tier
        if self._sent.has_alternatives:
            choices = [choice for choice in choices if not choice.get("index")]
        return "".join(map(self._take_choice, choices))

    def _count(self, usage: object) -> None:
        self._top["usage"] = self._top.get("usage", {}) | {k: v for k, v in as_object(usage).items() if v}

    def _take_choice(self, choice: JsonObject) -> str:
        if choice.get("error"):
            raise NotAReplyError({"error": choice["error"]})
        if usage := choice.get("usage"):  # Moonshot
            self._count(usage)
        if choice.get("finish_reason"):
            self.is_finished = True
            for name in ("finish_reason", "native_finish_reason"):
                if known_finish(self._ending.get(name)) in (None, Finish.COMPLETE):  # a flaw is never undone
                    self._ending[name] = choice.get(name)
        delta = choice.get("delta")
        if not delta and (message := choice.get("message")):
            delta = self._news_in(as_object(message))
        return self._take_delta(as_object(delta))

    def _news_in(self, message: JsonObject) -> JsonObject:
        """Some servers end with the whole message, whether or not they have streamed it."""
        said, whole = "".join(self._texts["content"]), as_string(message.get("content"))
        calls = [] if self._calls else as_objects(message.get("tool_calls"))
        return {
            **{name: value for name, value in message.items() if not (self._texts | self._fields).get(name)},
            "content": whole[len(said) :] if whole.startswith(said) else "",
            "tool_calls": [call | {"index": n} for n, call in enumerate(calls)],
        }

    def _take_delta(self, delta: JsonObject) -> str:
        if isinstance(parts := delta.get("content"), list):  # Mistral's, among which there may be thinking
            self.size += sum(len(json.dumps(part.get("thinking", ""))) for part in as_objects(parts))
            refusal = joined_parts(parts, "refusal") or delta.get("refusal")
            delta = delta | {"content": joined_parts(parts, "text"), "refusal": refusal}
        for name, value in delta.items():
            if name in _TEXTS and isinstance(value, str):
                self._texts[name].append(value)
                self.size += len(value)
            elif name == "tool_calls":
                for part in as_objects(value):
                    self._take_call(part)
            elif name in _BLOCK_LISTS:
                for block in as_objects(value):
                    _add_block(self._fields.setdefault(name, []), block)
            elif name in _OBJECTS and value:
                self._fields[name] = self._fields.get(name, {}) | as_object(value)
        return as_string(delta.get("content"))

    def _take_call(self, part: JsonObject) -> None:
        function, index = as_object(part.get("function")), as_count(part.get("index"))
        id, name = as_string(part.get("id")), as_string(function.get("name"))
        arguments = as_json(function.get("arguments"))
        extras = {key: part[key] for key in _OBJECTS if part.get(key)}
        if not (id or name or arguments or extras):
            return
        call = self._latest.get(index)
        if not name and self._calls:  # it goes on with some call, whatever its index says
            named = (each for each in reversed(self._calls) if each.id == id)
            if id and index is None:
                call = next(named, call)
            elif call is None:
                call = next(named, None) if id else self._calls[-1]
        if call is None or call.is_followed_by(id, name, arguments):
            self._calls.append(call := _Call())
        self._latest[index] = call
        call.id = call.id or id
        call.name = name if name.startswith(call.name) else call.name + name
        call.pieces += [arguments] if arguments else []
        call.extras |= extras
        self.size += len(arguments)

    def _body(self) -> JsonObject:
        message = {name: "".join(pieces) for name, pieces in self._texts.items()} | self._fields
        if self._calls:
            message["tool_calls"] = [call.whole() for call in self._calls]
        return {**self._top, "choices": [{**self._ending, "message": {"role": "assistant", **message}}]}


@dataclass
class _Call:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    extras: JsonObject = field(default_factory=dict)

    def is_followed_by(self, id: str, name: str, arguments: str) -> bool:
        """Whether a part begins the next call. Some servers give all calls one index, or none."""
        if not (name and self.name):
            return False
        has_new_id = bool(id and self.id and id != self.id)
        if not self.pieces:
            return has_new_id
        if not (self.pieces[-1].rstrip().endswith("}") and is_json(so_far := "".join(self.pieces))):
            return has_new_id and name != self.name
        has_new_arguments = arguments.startswith("{") and so_far not in (arguments, "{}")
        return has_new_id or name != self.name or has_new_arguments

    def whole(self) -> JsonObject:
        function = {"name": self.name, "arguments": self._arguments()}
        return {"id": self.id, "type": "function", "function": function, **self.extras}

    def _arguments(self) -> str:
        """Some servers begin with `{}`, end by sending all again, or send all so far each time."""
        joined = "".join(self.pieces)
        if len(self.pieces) < 2 or is_json(joined):
            return joined
        *earlier, last = self.pieces
        if is_json(last) and (joined == last * 2 or all(map(last.startswith, earlier))):
            return last
        return rest if is_json(rest := joined.removeprefix("{}")) else joined


def _add_block(blocks: list[JsonObject], part: JsonObject) -> None:
    """Join the pieces of a block of thinking, which ends with its signature."""
    last = blocks[-1] if blocks else {}
    key = _BLOCK_TEXTS.get(as_string(part.get("type")))
    if not key or last.get("signature") or any(last.get(k) != part.get(k) for k in ("type", "index")):
        blocks.append(dict(part))
        return
    so_far, text = as_string(last.get(key)), as_string(part.get(key))
    is_repeated = part.get("signature") and text == so_far  # LiteLLM sends it all again with the signature
    last |= {name: value for name, value in part.items() if value}
    last[key] = so_far if is_repeated else so_far + text
