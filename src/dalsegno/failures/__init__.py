from dalsegno.failures.failure import Category, EnsembleError, Failure, Kind
from dalsegno.failures.redaction import redact

__all__ = ["Category", "EnsembleError", "Failure", "Kind", "redact"]
