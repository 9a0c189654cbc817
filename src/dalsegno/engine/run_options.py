"""Check the options that are given to a run or a batch."""

import secrets
from collections.abc import Mapping
from types import UnionType

from dalsegno.errors import ValidationError
from dalsegno.spec.budget import Budget
from dalsegno.validation import Validator


def check_batch(
    items: object, kind: type | UnionType, key: object, concurrency: object, budget: object
) -> None:
    with Validator() as problems:
        is_items = isinstance(items, kind) and not isinstance(items, str | Mapping)
        problems.expect(is_items, "items", items, "a list or an iterator of dicts")
        problems.expect(
            callable(key) or isinstance(key, str | None), "key", key, "a field name or a function"
        )
        problems.count("concurrency", concurrency)
        problems.instance("budget", budget, Budget)


def batch_labels(
    labels: Mapping[str, str] | None, batch: str | None, deps: object, on_change: object
) -> dict[str, str]:
    """Check the options that identify a batch, and return the labels of its runs."""
    labels = checked_labels(labels)
    with Validator() as problems:
        check_on_change(problems, on_change)
        if batch != "":
            problems.identifier("batch", batch, optional=True)
        if batch is None and deps is not None:
            problems.add(
                "map can't tell whether these deps are those that an item was run with before, since deps "
                'are not stored. Name the job with batch="...", such as the tenant and the date.'
            )
        if batch and labels.setdefault("batch", batch) != batch:
            problems.add("labels has a batch that differs from the batch option. Give it once.")
    return labels


def check_on_change(problems: Validator, on_change: object) -> None:
    problems.expect(on_change in (None, "keep", "redo"), "on_change", on_change, '"keep" or "redo"')


def run_id_or_new(run_id: str | None) -> str:
    with Validator() as problems:
        problems.identifier("run_id", run_id, optional=True)
    return run_id or secrets.token_hex(6)


def checked_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    labels = {} if labels is None else labels
    if not isinstance(labels, Mapping) or not all(
        isinstance(x, str) for pair in labels.items() for x in pair
    ):
        raise ValidationError("labels has something other than text in it. Give a dict of strings.")
    return dict(labels)
