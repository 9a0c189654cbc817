"""`dalsegno ui` as a process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx2

UI = [sys.executable, "-m", "dalsegno", "ui"]


@contextmanager
def serving(**variables):
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
        "env": os.environ | variables,
    }
    with subprocess.Popen([*UI, "--port", "0"], **options) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


def test_it_prints_the_token_once_and_stops_in_good_order():
    with serving() as (process, link), httpx2.Client(trust_env=False, follow_redirects=True) as client:
        assert link.startswith("http://127.0.0.1:")
        assert "No runs yet" in client.get(link).text
        process.send_signal(signal.SIGTERM)
        assert link.partition("?token=")[2] not in "".join(process.communicate())
        assert process.returncode == 0


def test_lasting_tokens_are_used_and_never_printed(token):
    with serving(DALSEGNO_UI_TOKEN=token, DALSEGNO_METRICS_TOKEN=f"{token}-too") as (_, link):
        address, _, shown = link.partition("?token=")
        for either in token, f"{token}-too":
            headers = {"authorization": f"Bearer {either}"}
            assert httpx2.get(f"{address}metrics", headers=headers, trust_env=False).status_code == 200
        assert shown == "$DALSEGNO_UI_TOKEN"


def test_a_port_in_use_is_bad_usage():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = subprocess.run([*UI, "--port", str(taken.getsockname()[1])], capture_output=True, text=True)
    assert result.returncode == 2
    assert "can't be used" in result.stderr


def test_without_the_extra_it_says_what_to_install():
    script = "import sys; sys.modules['starlette'] = None; from dalsegno.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "ui"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "'ui' extra" in result.stderr
