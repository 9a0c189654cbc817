"""Encode files for a request, and keep them from servers that would drop them without a word."""

from base64 import b64encode

from dalsegno.failures import Failure, Kind
from dalsegno.files import File
from dalsegno.models.base import Request


def base64_of(file: File) -> str:
    return b64encode(file.data).decode()


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64_of(file)}"


def pdf_fields(file: File) -> dict[str, str]:
    """Describe a PDF as both of OpenAI's formats do. OpenAI takes the type from the name."""
    name = file.name if file.name.endswith(".pdf") else f"{file.name}.pdf"
    return {"filename": name, "file_data": data_url(file)}


def files_of(request: Request) -> list[File]:
    return [file for message in request.messages for file in message.files]


def refuse_pdfs(request: Request, server: str) -> None:
    if pdf := next((file for file in files_of(request) if not file.is_image), None):
        raise Failure(
            Kind.BAD_REQUEST,
            f"{server} can't pass the PDF {pdf.name!r} to this model. "
            "Send its pages as images or as text, or use another model.",
        )
