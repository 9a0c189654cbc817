"""The `Failure` record, the classifiers that produce one, and the redaction of secrets."""

from dalsegno.failures.data_redaction import redact_data, redact_output
from dalsegno.failures.exceptions import Classifier, classify, is_control_signal
from dalsegno.failures.failure import Category, EnsembleError, Failure, Kind
from dalsegno.failures.redaction import REDACTED, redact
from dalsegno.failures.refusals import DoubtfulError, is_refusal
from dalsegno.failures.responses import classify_response
from dalsegno.failures.secrets import hiding, hiding_fields, register_secret

__all__ = [
    "REDACTED",
    "Category",
    "Classifier",
    "DoubtfulError",
    "EnsembleError",
    "Failure",
    "Kind",
    "classify",
    "classify_response",
    "hiding",
    "hiding_fields",
    "is_control_signal",
    "is_refusal",
    "redact",
    "redact_data",
    "redact_output",
    "register_secret",
]
