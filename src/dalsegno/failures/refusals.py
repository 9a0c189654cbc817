"""Whether a tool that failed has declared that it did nothing."""

from __future__ import annotations

from collections.abc import Sequence

from dalsegno.failures.exceptions import outside_fault
from dalsegno.failures.failure import Category, EnsembleError, Failure, Kind
from dalsegno.failures.http_errors import was_redirected
from dalsegno.failures.lineage import ancestors, attribute, caught_by_transport, names

_FRAMEWORK_REFUSALS = frozenset({"langchain_core.ToolException", "pydantic_ai.ModelRetry"})


class DoubtfulError(Exception):
    """A tool broke down after it may have acted. It is classified as `failure`, and is never a refusal."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.__cause__ = failure


def is_refusal(
    exception: BaseException, failure: Failure, refusals: Sequence[type[BaseException]] = ()
) -> bool:
    """Whether `exception`, classified as `failure`, declares that the call had no side effect.

    A wrong `False` costs a person a question, and a wrong `True` repeats a payment. So doubt is `False`.

    Args:
        refusals: The exception types that the tool lists as its refusals.
    """
    try:
        is_declared = _is_declared(exception, failure, tuple(refusals))
        return is_declared and not _may_have_arrived(failure) and not _has_doubt_in_chain(exception)
    except Exception:  # an exception that breaks when it is looked at declares nothing
        return False


def _is_declared(exception: BaseException, failure: Failure, listed: tuple[type[BaseException], ...]) -> bool:
    if isinstance(exception, Failure):
        return not exception.is_copy and exception.category is not Category.SEVERE
    if (
        isinstance(exception, EnsembleError | DoubtfulError | BaseExceptionGroup)
        or failure.kind is Kind.SEVERE
    ):
        return False
    return isinstance(exception, listed) or not _FRAMEWORK_REFUSALS.isdisjoint(names(exception))


def _may_have_arrived(failure: Failure) -> bool:
    status = failure.status_code or 0
    if failure.kind in (Kind.TIMEOUT, Kind.CONNECTION_LOST, Kind.OUTCOME_UNKNOWN) or status in (408, 499):
        return True
    is_relayed = failure.kind in (Kind.OVERLOADED, Kind.UNAVAILABLE) and status in (400, 404, 422, 424)
    was_accepted = 0 < status < 400  # an error inside a stream, or a redirect after the work was done
    return is_relayed or was_accepted or status >= 500  # a gateway may pass on a 5xx as a 4xx


def _has_doubt_in_chain(exception: BaseException) -> bool:
    """Whether the tool met a fault that leaves an effect open, such as a first try's timeout."""
    earlier = (each for each in ancestors(exception) if not caught_by_transport(each))
    return any(map(_leaves_effect_open, (exception, *earlier)))


def _leaves_effect_open(exception: BaseException) -> bool:
    is_nested_run = isinstance(exception, EnsembleError) and not isinstance(exception, Failure)
    failure = attribute(exception, "failure") if is_nested_run else outside_fault(exception)
    if is_nested_run and attribute(exception, "effects"):
        return True
    return was_redirected(exception) or (isinstance(failure, Failure) and _may_have_arrived(failure))
