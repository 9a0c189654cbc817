"""Read what a LangChain tool returned, which may be content blocks with images and files."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from dalsegno.files import File
from dalsegno.spec.content import ResultPart, decoded, joined, left_out

if TYPE_CHECKING:
    from langchain_core.messages import ToolMessage

_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")


def read_tool_message(message: ToolMessage, returned: object) -> object:
    """Return the text, and any files in their place.

    Args:
        returned: What the tool's function returned. LangChain turns it into JSON text, Base64 and all,
            unless it is a list of blocks of a few types.
    """
    given = message.content if isinstance(message.content, list) else returned
    items = given if isinstance(given, list | tuple) else [given]
    blocks = [*map(_standard, items)]
    if any(isinstance(block, File) or _inline(block) for block in blocks):
        return joined(map(_part, blocks))
    if isinstance(message.content, list) and message.text and any(b["type"] != "text" for b in blocks):
        return joined(map(_part, blocks))
    return str(message.text) or message.content


def _standard(item: object) -> Any:
    """Convert a block in any provider's format to LangChain's own."""
    from langchain_core.messages import HumanMessage

    if isinstance(item, File):
        return item
    if isinstance(item, str):
        return {"type": "text", "text": item}
    try:
        (block,) = HumanMessage([item]).content_blocks  # type: ignore[list-item]
    except Exception:  # it is the tool's own data, which only looks like a block
        return {"type": "non_standard", "value": item}
    return block


def _inline(block: dict[str, Any]) -> tuple[str, str | None] | None:
    """Return the Base64 and the media type of a block that holds its data."""
    block = block["value"] if isinstance(block.get("value"), dict) else block
    if block.get("type") not in ("image", "audio", "video", "file"):
        return None
    if prefix := _DATA_URL.match(str(block.get("url"))):
        return block["url"][prefix.end() :], prefix[1]
    data, media_type = block.get("base64") or block.get("data"), block.get("mime_type", block.get("mimeType"))
    is_inline = isinstance(data, str) and ("base64" in block or media_type)
    return (str(data), media_type and str(media_type)) if is_inline else None


def _part(block: File | dict[str, Any]) -> ResultPart:
    if isinstance(block, File):
        return block
    if inline := _inline(block):
        extras = block.get("extras")
        name = block.get("filename") or (extras.get("filename") if isinstance(extras, dict) else None)
        return decoded(*inline, name and str(name))
    if block["type"] in ("text", "text-plain") and "text" in block:
        return str(block["text"])
    if "base64" in block:
        return left_out(None, block["type"], "A model takes only text, images and PDFs.")
    return json.dumps(block.get("value", block), ensure_ascii=False, default=str, skipkeys=True)
