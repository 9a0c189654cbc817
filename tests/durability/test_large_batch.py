"""Thousands of items through `dalsegno run --each`."""

import json
import signal
from collections import Counter

import pytest
from support.sizes import sizes

from dalsegno import Runs

CONCURRENCY = 16

PIPELINE = """
import gc, os, sys
from dalsegno import Agent, Ensemble, Task
from dalsegno.models import Model, Reply
from support.processes import die
from support.trip import World

world = World(".")


class Echo(Model):
    async def complete(self, request):
        item = request.messages[0].text.split()[1]
        world.note(f"enter {item}")
        if item == os.environ.get("DIE_AT"):
            die()
        if item.endswith("00"):
            gc.collect()
            world.note(f"blocks {sys.getallocatedblocks()}")
        return Reply(f"done {item}")


echo = Agent(role="Echo", goal="Repeat", model=Echo())
ensemble = Ensemble(name="batch", tasks=[Task("Repeat {item}", name="repeat", agent=echo)], store="runs.db")
"""


@pytest.mark.parametrize("size", sizes(1_500, 5_000))
def test_a_killed_batch_goes_on_with_only_its_unfinished_items_in_flat_memory(
    size, world, python, tmp_path, monkeypatch
):
    def run(items):
        (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps({'item': item})}\n" for item in items))
        with (tmp_path / "out.jsonl").open("w") as out:
            options = ["--each", "in.jsonl", "--concurrency", str(CONCURRENCY)]
            program = python("-m", "dalsegno", "run", "batch.py", *options, stdout=out)
            _, told = program.communicate()
        lines = (tmp_path / "out.jsonl").read_text().splitlines()
        return program.returncode, told, [json.loads(line)["raw"] for line in lines]

    (tmp_path / "batch.py").write_text(PIPELINE)
    items = [str(number) for number in range(1, size + 1)]
    with monkeypatch.context() as patch:
        patch.setenv("DIE_AT", str(size // 2))
        code, told, printed = run(items)
    assert code == -signal.SIGKILL, told
    assert printed == [f"done {item}" for item in items[: len(printed)]]

    runs = Runs(world.store_path)
    answered = {
        event.data["text"].split()[1]
        for each in runs.list()
        for event in runs.events(each.run_id)
        if event.type == "model_replied"
    }
    assert len(answered) >= len(printed) >= size // 2 - 2 * CONCURRENCY
    made, sampled = len(world.calls), len(world.names("blocks"))

    items.insert(7, "inserted")
    code, told, printed = run(items)

    assert code == 0, told
    assert printed == [f"done {item}" for item in items]
    assert Counter(world.calls[made:]) == Counter(set(items) - answered)
    assert runs.stats().by_exit_reason == {"completed": size + 1}

    # The items in flight make the count waver, so take the lowest of several samples.
    blocks = [int(count) for count in world.names("blocks")]
    early = min(blocks[1:4])
    for late in blocks[sampled - 3 : sampled], blocks[-3:]:
        assert min(late) - early < 10_000, blocks  # keeping the outputs would take dozens for each
