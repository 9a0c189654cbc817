"""Images and PDFs for a model, and the references that stand for them in a run's JSON data."""

from dalsegno.files.file import File

__all__ = ["File"]
