"""Whether a tool that failed provably did nothing."""

from __future__ import annotations

from dalsegno.failures.carried import was_redirected
from dalsegno.failures.exceptions import fault_behind, outside_fault
from dalsegno.failures.failure import Category, Failure, Kind
from dalsegno.failures.lineage import ancestors, caught_by_transport


class DoubtfulError(Exception):
    """A tool broke down after it may have acted. It is classified as `failure`, and is never a refusal."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.__cause__ = failure


def is_refusal(exception: BaseException, failure: Failure) -> bool:
    """Whether `exception`, classified as `failure`, proves that the call had no side effect.

    A wrong `False` costs a person a question; a wrong `True` repeats a payment. So doubt is `False`.
    """
    if _may_have_arrived(failure) or failure.category is Category.SEVERE:
        return False
    if isinstance(exception, Failure):
        return True
    try:
        return _turned_away(exception, failure) and not _follows_doubt(exception)
    except Exception:
        return False


def _may_have_arrived(failure: Failure) -> bool:
    unanswered = failure.kind in (Kind.TIMEOUT, Kind.CONNECTION_LOST, Kind.OUTCOME_UNKNOWN)
    return unanswered or (failure.status_code or 0) >= 500


def _turned_away(exception: BaseException, failure: Failure) -> bool:
    # A subclass of ValueError, such as a JSON or validation error, often comes from reading the receipt.
    if type(exception) is ValueError or isinstance(exception, FileNotFoundError | PermissionError):
        return True
    if isinstance(exception, BaseExceptionGroup) or was_redirected(exception):
        return False  # another request may have gone through
    if outside_fault(exception) is None and fault_behind(exception):
        return False  # RuntimeError("charged, but the receipt bounced") from a 404
    return failure.kind is Kind.CONNECTION or 400 <= (failure.status_code or 0) < 500


def _follows_doubt(exception: BaseException) -> bool:
    """Whether the tool had already met a fault that leaves an effect open, such as a first try's timeout."""
    met = (outside_fault(earlier) for earlier in ancestors(exception) if not caught_by_transport(earlier))
    return any(failure and _may_have_arrived(failure) for failure in met)
