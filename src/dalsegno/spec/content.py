"""Turn the content blocks of an MCP or a LangChain tool into a result of text and files.

Nothing here raises: the tool has run, and an error would put its side effect in doubt.
"""

from base64 import b64decode
from collections.abc import Iterable
from itertools import groupby

from dalsegno.errors import ValidationError
from dalsegno.files import File
from dalsegno.journal.envelopes import own_result

ResultPart = str | File

_MAY_BE_A_FILE = ("image/", "application/pdf", "application/octet-stream")


class _Gap(str):
    """Text that holds a note in place of a part that is left out."""


def is_partial(result: object) -> bool:
    result = own_result(result)
    return (
        any(isinstance(part, _Gap) for part in result)
        if isinstance(result, list)
        else isinstance(result, _Gap)
    )


def decoded(data: str, media_type: str | None, name: str | None = None) -> ResultPart:
    """Return the file that the Base64 holds, or a note in its place if no model could take it."""
    if media_type and not media_type.lower().startswith(_MAY_BE_A_FILE):
        return left_out(name, media_type, "A model takes only text, images and PDFs.")
    try:  # the bytes must show the type, since a provider would refuse every later request over a wrong label
        return File(data=b64decode(data), name=(name or "").strip() or None)
    except ValidationError as error:
        return left_out(name, media_type, str(error).partition(". ")[0].rstrip(".") + ".")
    except ValueError:
        return left_out(name, media_type, "Its Base64 is invalid.")


def left_out(name: str | None, media_type: str | None, reason: str) -> str:
    what = ", ".join(each[:200] for each in (name, media_type) if each) or "a file"
    return _Gap(f"[The tool ran, but part of its result is left out: {what}. {reason}]")


def joined(parts: Iterable[ResultPart]) -> ResultPart | list[ResultPart]:
    """Join neighbouring texts. A single text or file is returned as it is, and several as a list."""
    result: list[ResultPart] = []
    for is_file, group in groupby(parts, lambda part: isinstance(part, File)):
        run = list(group)
        result += run if is_file else [(_Gap if is_partial(run) else str)("\n".join(map(str, run)))]
    return result if len(result) > 1 else next(iter(result), "")
