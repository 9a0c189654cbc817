"""With `verify`, killed workers pay exactly once, and nobody settles anything."""

import os
import random
from dataclasses import replace

import pytest
from support.processes import Child
from workers import payments
from workers.crew import until

from dalsegno.workers import Worker


def serve(folder, store):
    os.chdir(folder)
    random.seed()
    Worker(replace(payments.ensemble, store=store)).run()


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=[pytest.mark.live, pytest.mark.timeout(600)])])
def test_every_run_completes_and_is_paid_once(count, tmp_path):
    store = str(tmp_path / "runs.db")
    ensemble = replace(payments.ensemble, store=store)
    orders = [ensemble.submit({"order": f"order-{n}"}, run_id=f"order-{n}") for n in range(count)]
    workers = [Child(serve, tmp_path, store) for _ in range(2)]

    def are_all_finished():
        for n, worker in enumerate(workers):
            if worker.has_answered:  # its pipe closes when it dies
                worker.end()
                workers[n] = Child(serve, tmp_path, store)
        return ensemble.runs.stats().by_status == {"finished": count}

    try:
        until(are_all_finished, patience=550)
    finally:
        for worker in workers:
            worker.end()
    outputs = [ensemble.runs.get(order) for order in orders]
    print(
        "Kills:",
        dict(payments.tally(tmp_path / "kills")),
        "Verified:",
        sum("verified" in str(o["pay"].recovery_path) for o in outputs if "pay" in o),
    )
    assert [(each.raw, each.degraded, each.needs_human_review, each.cause) for each in outputs] == [
        (f"receipt-{order}", False, False, None) for order in orders
    ]
    assert payments.tally(tmp_path / "ledger") == dict.fromkeys(orders, 1)
    assert count < 500 or set(payments.tally(tmp_path / "kills")) >= {"before", "after", "model"}
