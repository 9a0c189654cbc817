"""Files to test with."""

from dalsegno import File

PNG = b"\x89PNG\r\n\x1a\n"
PDF = b"%PDF-1.7\n"


def image(content="a scan", name="scan.png"):
    return File(data=PNG + content.encode(), name=name)
