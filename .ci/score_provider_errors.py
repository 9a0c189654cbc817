"""Scores `classify_response` on a file of labelled provider replies.

Usage: python .ci/score_provider_errors.py REPLIES.jsonl

Each line holds a reply (`status`, `headers`, `body`) and its labels (`id`, `kind`, `retry`, `wait_s`).
Exits with 1 if any label is missed.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from dalsegno.failures import classify_response


def mistakes(row: dict[str, Any]) -> list[str]:
    failure = classify_response(row["status"], row["headers"], row["body"])
    found = {"kind": failure.kind.value, "retry": failure.retryable, "wait_s": failure.retry_after}
    return [f"{name} is {got}, not {row[name]}" for name, got in found.items() if not agree(got, row[name])]


def agree(got: object, wanted: object) -> bool:
    if isinstance(got, float) and isinstance(wanted, int | float):
        return math.isclose(got, wanted, abs_tol=1e-6)
    return got == wanted


def main() -> int:
    parser = argparse.ArgumentParser(description="Score the classifier on labelled provider replies.")
    parser.add_argument("replies", type=Path, help="a JSON Lines file")
    lines = parser.parse_args().replies.read_text(encoding="utf-8").split("\n")
    rows = [json.loads(line) for line in lines if line.strip()]
    wrong = [f"{row['id']}: {'; '.join(found)}" for row in rows if (found := mistakes(row))]
    print(*wrong, f"{len(rows) - len(wrong)} of {len(rows)} replies classified correctly", sep="\n")
    return 1 if wrong or not rows else 0


if __name__ == "__main__":
    sys.exit(main())
