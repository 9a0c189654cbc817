"""What went wrong, said once and without secrets: `Failure`, the classifiers that make one, and redaction."""

from dalsegno.failures.exceptions import Classifier, classify, is_control_signal
from dalsegno.failures.failure import Category, EnsembleError, Failure, Kind
from dalsegno.failures.redaction import redact
from dalsegno.failures.refusals import DoubtfulError, is_refusal
from dalsegno.failures.responses import classify_response
from dalsegno.failures.secrets import hiding, register_secret

__all__ = [
    "Category",
    "Classifier",
    "DoubtfulError",
    "EnsembleError",
    "Failure",
    "Kind",
    "classify",
    "classify_response",
    "hiding",
    "is_control_signal",
    "is_refusal",
    "redact",
    "register_secret",
]
