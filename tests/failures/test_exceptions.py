import asyncio
import errno
import json
import pickle
import socket
import ssl
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dalsegno.failures import Failure, classify, is_control_signal, is_refusal


class OutOfStock(ValueError):
    pass


class Rejected(Exception):
    def __init__(self, status):
        self.response = SimpleNamespace(status_code=status, headers={}, text="No.")


def raised(error, *, cause=None, handling=None):
    """The error as a caller would catch it."""
    try:
        try:
            raise handling or cause or error
        except BaseException as first:
            if first is error:
                raise
            if cause:
                raise error from cause
            raise error  # noqa: B904
    except BaseException as caught:
        return caught


@pytest.mark.parametrize(
    ("error", "kind", "refusal"),
    [
        (ConnectionRefusedError(), "connection", True),
        (socket.gaierror(), "connection", True),
        (ssl.SSLCertVerificationError(), "connection", True),
        (OSError(errno.ENETUNREACH, "No route"), "connection", True),
        (ConnectionError(), "connection_lost", False),
        (BrokenPipeError(), "connection_lost", False),
        (ssl.SSLEOFError(), "connection_lost", False),
        (asyncio.IncompleteReadError(b"", 1), "connection_lost", False),
        (TimeoutError(), "timeout", False),
        (subprocess.TimeoutExpired("job", 1), "timeout", False),
        (ValueError("No such size."), "bad_request", True),
        (OutOfStock(), "bad_request", True),
        (json.JSONDecodeError("Expecting value", "", 0), "malformed_output", True),
        (FileNotFoundError(), "not_found", True),
        (PermissionError(), "auth", True),
        (Rejected(422), "bad_request", True),
        (Rejected(408), "timeout", False),
        (Rejected(303), "bad_request", False),
        (Rejected(500), "overloaded", False),
        (OSError(errno.ENOSPC, "Full"), "unexpected", True),
        (KeyError("rate limit 429 timeout"), "unexpected", True),
        (type("ConnectError", (Exception,), {})(), "unexpected", True),
        (Failure("rate_limit", "Wait."), "rate_limit", True),
        (Failure("overloaded", "Busy."), "overloaded", True),
        (Failure("overloaded", "Busy.", status_code=503), "overloaded", False),
        (Failure("timeout", "Slow."), "timeout", False),
        (Failure("connection_lost", "Cut."), "connection_lost", False),
        (Failure("severe", "Fire."), "severe", False),
        (raised(RuntimeError(), cause=Rejected(429)), "rate_limit", True),
        (raised(RuntimeError(), cause=ConnectionRefusedError()), "connection", True),
        (raised(RuntimeError(), cause=ValueError()), "unexpected", True),
        (raised(KeyError(), handling=ConnectionRefusedError()), "unexpected", True),
        (raised(ValueError(), cause=TimeoutError()), "bad_request", False),
        (raised(ValueError(), handling=ConnectionResetError()), "bad_request", False),
        (raised(ValueError(), handling=Rejected(502)), "bad_request", False),
        (raised(ValueError(), cause=Rejected(404)), "bad_request", True),
        (raised(ValueError(), handling=KeyError()), "bad_request", True),
        (raised(FileNotFoundError(), handling=TimeoutError()), "not_found", False),
        (ExceptionGroup("", [ConnectionRefusedError()]), "connection", False),
        (ExceptionGroup("", [ConnectionRefusedError(), TimeoutError()]), "timeout", False),
        (ExceptionGroup("", [TimeoutError(), ExceptionGroup("", [KeyError()])]), "unexpected", False),
    ],
)
def test_an_exception_has_a_kind_and_is_a_refusal_only_if_declared_and_beyond_doubt(error, kind, refusal):
    failure = classify(error)
    assert (failure.kind, is_refusal(error, failure, [type(error)])) == (kind, refusal)
    assert is_refusal(error, failure) == (refusal and isinstance(error, Failure))


def test_hiding_a_timeout_with_from_none_does_not_make_a_refusal():
    error = raised(ValueError("Payment failed."), handling=TimeoutError())
    error.__suppress_context__ = True
    assert not is_refusal(error, classify(error), [ValueError])


def test_a_failure_comes_back_as_itself():
    failure = Failure("quota", "Spent.")
    assert classify(failure, [lambda error: Failure("auth", "No.")]) is failure


def test_a_bug_is_named_by_its_type_and_a_complaint_by_its_words():
    assert classify(KeyError("size")).message == "KeyError: 'size'"
    assert classify(ValueError("No such size.")).message == "No such size."


def test_the_result_keeps_a_redacted_traceback_and_no_link():
    failure = classify(raised(RuntimeError("Failed."), cause=OSError("GET /?api_key=" + "hunter22")))
    assert (failure.__cause__, failure.__context__) == (None, None)
    assert "in raised" in failure.traceback
    assert "api_key=[redacted]" in failure.traceback
    assert b"hunter22" not in pickle.dumps(failure)


def test_a_huge_traceback_is_shortened():
    assert len(classify(RuntimeError("x " * 100_000)).traceback) < 21_000


def test_text_that_cannot_be_encoded_is_escaped():
    failure = classify(ValueError("No file \udcff."))
    assert json.dumps(failure.to_dict(), ensure_ascii=False).encode().count(b"udcff") == 2


def test_the_first_classifier_with_an_answer_decides():
    shared = Failure("quota", "Spent.")
    classifiers = [lambda error: None, lambda error: 1 / 0, lambda error: "auth", lambda error: shared]
    failure = classify(raised(TimeoutError()), classifiers)
    assert (failure.kind, shared.traceback) == ("quota", None)
    assert "TimeoutError" in failure.traceback


def test_a_broken_classifier_does_not_mask_the_error():
    failure = classify(TimeoutError("Slow."), [lambda error: 1 / 0])
    assert failure.kind == "timeout"
    assert "ZeroDivisionError" not in failure.traceback


def test_a_classifier_cannot_turn_a_bug_into_a_refusal_by_its_kind_alone():
    error = KeyError()
    assert not is_refusal(error, classify(error, [lambda error: Failure("bad_request", "No.")]))


@pytest.mark.parametrize(("base", "kind"), [(Exception, "unexpected"), (TimeoutError, "timeout")])
def test_an_exception_that_breaks_when_looked_at_is_still_classified(base, kind):
    class Broken(base):
        def __str__(self):
            raise SystemExit

        def __getattr__(self, name):
            raise RuntimeError(name)

    failure = classify(Broken())
    assert (failure.kind, failure.message) == (kind, "Broken: <unprintable>")


def test_a_chain_that_is_a_cycle_ends():
    first, second = ValueError(), RuntimeError()
    first.__cause__, second.__cause__ = second, first
    assert classify(second).kind == "unexpected"
    assert is_refusal(first, classify(first), [ValueError])


def test_control_signals_are_told_from_errors():
    assert all(map(is_control_signal, [KeyboardInterrupt(), SystemExit(), asyncio.CancelledError()]))
    assert not any(map(is_control_signal, [RuntimeError(), Failure("severe", "Fire.")]))


def test_a_langgraph_interrupt_is_a_control_signal():
    errors = pytest.importorskip("langgraph.errors")
    assert is_control_signal(errors.GraphInterrupt())
    assert not is_control_signal(errors.GraphRecursionError())


def test_classifying_imports_nothing_but_the_standard_library():
    script = """
import sys, types
package = sys.modules["dalsegno"] = types.ModuleType("dalsegno")  # without the top level's own imports
package.__path__ = [sys.argv[1]]
before = set(sys.modules)
from dalsegno.failures import classify
classify(TimeoutError())
print(sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
    command = [sys.executable, "-c", script, sys.modules["dalsegno"].__path__[0]]
    assert subprocess.check_output(command, text=True).strip() == "['dalsegno']"
