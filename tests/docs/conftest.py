import pytest
from docs.reader import Reader


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)
