"""Type checkers infer the result of each step. Each takes many seconds."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from stores.servers import setting

PROGRAM = Path(__file__).with_name("typed_program.py")

pytestmark = pytest.mark.live


def test_mypy():
    words = [sys.executable, "-m", "mypy", "--strict", PROGRAM]

    assert subprocess.run(words, capture_output=True, text=True).stdout.startswith("Success")


def test_pyright():
    folder = setting("DALSEGNO_LIVE_PYRIGHT_BIN", "a folder with pyright and node")
    offline = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    words = [Path(folder, "pyright"), "--pythonpath", sys.executable, PROGRAM]

    assert subprocess.check_output(words, env=os.environ | offline, text=True).startswith("0 errors")
