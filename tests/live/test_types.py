import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("typed_program.py")

pytestmark = pytest.mark.live  # each checker takes many seconds


def test_mypy_infers_each_steps_type():
    words = [sys.executable, "-m", "mypy", "--strict", PROGRAM]
    assert subprocess.run(words, capture_output=True, text=True).stdout.startswith("Success")


@pytest.mark.skipif(not shutil.which("pyright"), reason="pyright is not on the PATH.")
def test_pyright_infers_each_steps_type():
    words = ["pyright", "--pythonpath", sys.executable, PROGRAM]
    assert subprocess.run(words, capture_output=True, text=True).stdout.startswith("0 errors")
