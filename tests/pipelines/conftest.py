import pytest


@pytest.fixture(autouse=True)
def _fake_time(clock):
    pass
