"""Decide whether a reply can be acted on. Every path from a model to an answer uses `check_model_reply`.

The checks are pure functions of a reply and its request. No failure's message quotes the reply.
"""

import re
from dataclasses import dataclass, replace
from itertools import islice

from dalsegno.failures import Failure, Kind
from dalsegno.models.base import Finish, Reply, Request
from dalsegno.models.estimates import texts_of
from dalsegno.models.repetition import repeats_to_the_end
from dalsegno.models.settings import flattened, token_limit
from dalsegno.models.text_calls import has_text_call
from dalsegno.models.thinking import split_thinking

SMALLEST_WINDOW = 1_000  # tokens

# A piece of text that takes at least one token. Whitespace and punctuation may take next to none.
_PIECE = re.compile(r"[A-Za-z]{1,16}|\d{1,3}|[\u3040-\ud7af]{1,3}|[^\W\d_]{1,12}")
_PIECES_PER_TOKEN = 1.6  # more than this, and the model did not read them all
_CHARACTERS_PER_TOKEN = 6  # fewer than this, and the pieces need not be counted

_GO_ON = "Call a tool if you need one, or else give your final answer."
_ANSWER = "Give your final answer."


@dataclass(frozen=True)
class CheckedReply:
    """The result of the checks.

    Attributes:
        reply: The reply, with the thinking that led its text moved to `reasoning`.
        failure: Why it is neither an answer nor a set of calls to run.
        correction: What to tell the model, if the same request is likely to get the same reply.
    """

    reply: Reply
    failure: Failure | None = None
    correction: str | None = None


def check_model_reply(reply: Reply, request: Request, *, is_retry: bool = False) -> CheckedReply:
    """Separate the reply's thinking, and check the rest.

    Args:
        is_retry: This model's last reply to the request was rejected too. One empty reply is often a
            transient server fault, so only a second gets a correction.
    """
    thinking, text = split_thinking(reply.text)
    if text != reply.text:
        reply = replace(reply, text=text, reasoning="\n\n".join(filter(None, (reply.reasoning, thinking))))
    if reply.finish not in (Finish.COMPLETE, Finish.MALFORMED):
        return CheckedReply(reply, reply.flaw())
    if failure := _cut_prompt(reply, request) or _cut_reply(reply, request):
        return CheckedReply(reply, failure)
    if reply.tool_calls or not (reply.text.strip() or reply.reasoning or is_retry):
        return CheckedReply(reply, reply.flaw())
    if mistake := _mistake(reply, request):
        problem, told = mistake
        failure = (
            reply.flaw() if reply.finish is Finish.MALFORMED else Failure(Kind.MALFORMED_OUTPUT, problem)
        )
        return CheckedReply(reply, failure, f"[{told} {_GO_ON if request.tools else _ANSWER}]")
    return CheckedReply(reply, reply.flaw())


def without_thinking(failure: Failure) -> Failure:
    """Take the thinking out of the partial text of a failure that a model or its SDK raised."""
    if not failure.partial_text:
        return failure
    return failure.replace(partial_text=split_thinking(failure.partial_text)[1])


def _mistake(reply: Reply, request: Request) -> tuple[str, str] | None:
    """Say what is wrong with the text of a reply that has no calls: to the user, and to the model."""
    if not reply.text.strip():
        if reply.reasoning:
            return "The reply held only thinking.", "Your last reply held only thinking, and no answer."
        return "The reply was empty.", "Your last reply was empty."
    if repeats_to_the_end(reply.text):
        return "The reply repeated itself to the end.", "Your last reply kept repeating itself. Say it once."
    names = [tool.name for tool in (*request.tools, *request.withheld_tools)]
    if has_text_call(reply.text, names, request.output_schema):
        cure = "Only the tool-calling interface runs a tool." if request.tools else "Tools are off now."
        return (
            "The model wrote a tool call as text, and it was not run. "
            "If this persists, check that the server has a tool-call parser for this model.",
            f"Your last reply had a tool call written as text, which was not run. {cure} "
            "If you meant to quote a call, introduce it as an example.",
        )
    return None


def _cut_reply(reply: Reply, request: Request) -> Failure | None:
    """Some servers say "stop" at the limit. A count above the limit includes reasoning that it leaves out."""
    limit = reply.max_tokens or token_limit(request.settings)
    if limit is None or reply.usage.output_tokens != limit:
        return None
    message = f"The reply was cut off (it used all {limit:,} of its max_tokens)."
    return Failure(Kind.TRUNCATED, message, partial_text=reply.text)


def _cut_prompt(reply: Reply, request: Request) -> Failure | None:
    """Some servers drop what does not fit their window, and show it only in the count of input tokens."""
    read = reply.usage.input_tokens or 0
    if read < SMALLEST_WINDOW or sum(map(len, texts_of(request))) < read * _CHARACTERS_PER_TOKEN:
        return None
    if flattened(request.settings).get("context_management"):  # the user asked the server to shorten it
        return None
    pieces = (piece for text in texts_of(request) for piece in _PIECE.finditer(text))
    if next(islice(pieces, int(read * _PIECES_PER_TOKEN), None), None) is None:
        return None
    size = sum(map(len, texts_of(request)))
    return Failure(
        Kind.CONTEXT_OVERFLOW,
        f"The server read only {read:,} tokens of a prompt of {size:,} characters, "
        "so it has cut the prompt to fit its context window.",
    )
