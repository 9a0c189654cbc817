"""What is said about a PostgreSQL URL, with no server behind it."""

import subprocess
import sys
import traceback

import pytest
from stores.servers import free_port

from dalsegno import Runs, StoreError, ValidationError


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://ann:pw@127.0.0.1:9/db", "postgresql://ann@127.0.0.1:9/db"),
        ("postgres://ann:a%40b:c?d@[::1]:9/db?sslmode=require", "postgres://ann@[::1]:9/db?sslmode=require"),
        ("postgresql://127.0.0.1/db?password=pw&port=9&sslpassword=x", "postgresql://127.0.0.1/db?port=9"),
        ("postgresql://127.0.0.1:9/db?pass%77ord=pw", "postgresql://127.0.0.1:9/db"),
    ],
)
def test_a_location_has_no_password(url, shown):
    assert Runs(url).store.location == shown


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://ann:{0}@{0}@127.0.0.1:9/db",
        "postgresql://ann:{0}/{0}@127.0.0.1:9/db",
        "postgresql://ann:{0}%zz@127.0.0.1:9/db",
        "postgresql://ann:{0}@127.0.0.1:9/db?nonsense=1",
        "postgresql://ann:{0}@[::1/db",
        "postgresql://127.0.0.1:9/db?password={0}&{0}",
        "postgresql+psycopg://ann:{0}@127.0.0.1:9/db",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(template):
    password = "zq7"  # too short for the redaction of known secrets to be what saves it
    with pytest.raises(ValidationError, match="URL") as caught:
        Runs(template.format(password)).list()
    assert password not in "".join(traceback.format_exception(caught.value, limit=0))


def test_a_server_that_is_not_there_is_reported_with_the_reason():
    with pytest.raises(StoreError, match=r"Connection refused.*Check the server") as caught:
        Runs(f"postgresql://ann:zq7@127.0.0.1:{free_port()}/db").list()
    assert "zq7" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_a_missing_driver_is_named_with_its_extra():
    program = (
        "import sys; sys.modules['psycopg'] = None; import dalsegno; "
        "dalsegno.Runs('postgresql://127.0.0.1:9/db').list()"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[postgres]"' in ended.stderr
