"""Read the result of an MCP call: its text, its files and its structured content."""

import json
from pathlib import PurePosixPath
from typing import Any

from mcp import types

from dalsegno.journal.codec import as_text
from dalsegno.spec.content import ResultPart, decoded, joined


def read_result(result: types.CallToolResult) -> object:
    parts, structured = [*map(_part, result.content)], result.structured_content
    if not any(parts):
        return "" if structured is None else structured
    if structured not in (None, {}) and not _repeats(structured, result.content):
        parts.append(_without_base64(as_text(structured), result.content))
    return joined(parts)


def read_error(result: types.CallToolResult) -> str:
    """Return the text of a result with `isError`. A failure's message can hold no file."""
    return "\n".join(
        part if isinstance(part, str) else f"[The error came with {part.name}, which can't be shown.]"
        for part in map(_part, result.content)
    )


def _part(block: types.ContentBlock) -> ResultPart:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[A link to {block.name}: {block.uri}]"
        case types.ImageContent() | types.AudioContent():
            return decoded(block.data, block.mime_type)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    name = None if resource.uri.startswith("data:") else PurePosixPath(resource.uri.partition("?")[0]).name
    return decoded(resource.blob, resource.mime_type, name and name[-100:])


def _repeats(structured: Any, blocks: list[types.ContentBlock]) -> bool:
    """Whether the blocks say all that the structured content does.

    The Python SDK wraps a value that is no object as `{"result": value}`, and gives a block for each item.
    """
    if any(_says(block, structured) for block in blocks):
        return True
    if not isinstance(structured, dict) or len(structured) != 1 or structured.keys() - {"result", "content"}:
        return False
    (value,) = structured.values()
    is_itemised = isinstance(value, list) and len(value) == len(blocks) and all(map(_says, blocks, value))
    return is_itemised or any(_says(block, value) for block in blocks)


def _says(block: types.ContentBlock, value: Any) -> bool:
    if isinstance(block, types.TextContent) and value in (block.text, *_parsed(block.text)):
        return True
    return any(
        value == block.model_dump(mode="json", by_alias=True, exclude_none=is_brief)
        for is_brief in (True, False)
    )


def _parsed(text: str) -> list[Any]:
    try:
        return [json.loads(text)]
    except (ValueError, RecursionError):
        return []


def _without_base64(text: str, blocks: list[types.ContentBlock]) -> str:
    """Some servers put a block's data in the structured content too."""
    for block in blocks:
        data = getattr(block, "data", None) or getattr(getattr(block, "resource", None), "blob", None)
        if data:
            text = text.replace(json.dumps(data)[1:], '[the data of a part above]"')
    return text
