"""Parameters that split a long test between `make test` and `make test-thorough`."""

import pytest


def thorough(value, **options):
    return pytest.param(value, marks=pytest.mark.thorough, **options)


def sizes(small, full):
    return [small, thorough(full)]


def shares(count):
    """Slices that cover a list between them. `make test` takes the first."""
    first, *others = (slice(start, None, count) for start in range(count))
    return [pytest.param(first, id="share0"), *(thorough(each, id=f"share{each.start}") for each in others)]
