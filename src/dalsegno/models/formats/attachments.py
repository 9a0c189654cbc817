"""Encode files for a request, and keep them from servers that would drop them without a word."""

from base64 import b64encode
from dataclasses import replace

from dalsegno.failures import Failure, Kind
from dalsegno.files import File
from dalsegno.models.base import Message, Request


def base64_of(file: File) -> str:
    return b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


def pdf_fields(file: File) -> dict[str, str]:
    """Describe a PDF as both of OpenAI's formats do. OpenAI takes the type from the name."""
    name = file.name if file.name.endswith(".pdf") else f"{file.name}.pdf"
    return {"filename": name, "file_data": data_url(file)}


def with_files_after_results(history: list[Message]) -> list[Message]:
    """Move the files of a reply's results to a user's turn after the last of them."""
    moved: list[Message] = []
    holders: list[Message] = []
    for message in history:
        if holders and message.role != "tool":
            moved.append(_handed_over(holders, message if message.role == "user" else None))
            holders = []
            if message.role == "user":
                continue
        elif message.role == "tool" and message.files:
            holders.append(message)
            message = replace(message, files=())
        moved.append(message)
    return [*moved, _handed_over(holders, None)] if holders else moved


def _handed_over(results: list[Message], user: Message | None) -> Message:
    lines = [f"[{f.name}, from the tool call {each.tool_call_id}]" for each in results for f in each.files]
    files = tuple(file for each in results for file in each.files)
    text = "\n".join(["[These files are attached, in this order:]", *lines])
    if user is None:
        return Message("user", text, files=files)
    return Message("user", f"{text}\n\n{user.text}", files=(*files, *user.files))


def files_of(request: Request) -> list[File]:
    return [file for message in request.messages for file in message.files]


def refuse_pdfs(request: Request, server: str) -> None:
    if pdf := next((file for file in files_of(request) if not file.is_image), None):
        raise Failure(
            Kind.BAD_REQUEST,
            f"{server} can't pass the PDF {pdf.name!r} to this model. "
            "Send its pages as images or as text, or use another model.",
        )
