"""What the location assistant costs: loading the gazetteer, one question, and a large address file.

Run: python benchmarks/locate.py [ROWS]. It exits 1 if a figure is over its limit.
"""

import csv
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dalsegno.locate import AddressFile, build_graph, describe_city

QUESTIONS = Path(__file__).parents[1] / "tests" / "locate" / "questions" / "fresh.tsv"


def timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure_questions() -> bool:
    load = timed(partial(describe_city, "Oslo"))
    lines = QUESTIONS.read_text(encoding="utf-8").splitlines()[2:]
    graph = build_graph()
    costs = [timed(partial(graph.invoke, {"input": line.split("\t")[1]})) for line in lines]
    median = statistics.median(costs)
    print(f"gazetteer: loaded in {load:.2f} s, peak memory {peak_megabytes():.0f} MB")
    print(
        f"{len(costs)} questions through the graph: median {median * 1000:.0f} ms ({median / load:.1%} "
        f"of the load), slowest {max(costs) * 1000:.0f} ms ({max(costs) / load:.1%})"
    )
    return max(costs) < load / 10


def write_addresses(path: Path, rows: int) -> str:
    """Write made-up rows in OpenAddresses' layout, 20 to a street, and return the last address."""
    rng = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["LON", "LAT", "NUMBER", "STREET", "UNIT", "CITY", "REGION", "POSTCODE", "HASH"])
        for index in range(rows):
            point = f"{rng.uniform(-91, -88):.7f}", f"{rng.uniform(38, 42):.7f}"
            number, street = rng.randrange(1, 20_000), f"Example{index // 20} Street"
            city, postcode = f"Town{index // 2000}", 60_000 + index // 1000
            writer.writerow([*point, number, street, "", city, "IL", postcode, rng.randbytes(8).hex()])
    return f"{number} {street}, {city}, IL"


def measure_address_file(rows: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "addresses.csv"
        address = write_addresses(path, rows)
        start = time.perf_counter()
        lookup = AddressFile(path)
        load = time.perf_counter() - start
    cost = timed(partial(lookup, address))
    print(
        f"{rows:,} addresses: loaded in {load:.1f} s, one lookup {cost * 1000:.1f} ms, "
        f"peak memory {peak_megabytes():.0f} MB with the gazetteer"
    )
    return lookup(address) is not None and peak_megabytes() < 1000


if __name__ == "__main__":
    within_limits = [
        measure_questions(),
        measure_address_file(int(sys.argv[1]) if sys.argv[1:] else 1_000_000),
    ]
    sys.exit(not all(within_limits))
