"""A contender's process: it runs one function of a section, and prints what that returns as JSON."""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.contenders import CONTENDERS
from benchmarks.contenders.pipeline import Pipeline, Setup

OUTCOMES = ("right", "typed error", "untyped error", "silently wrong")


@dataclass(frozen=True)
class TrialContext:
    """A contender, with the model and the folder that this trial gives it."""

    name: str
    url: str
    folder: Path

    def pipeline(self, store: str = "runs.db", **options) -> Pipeline:
        return CONTENDERS[self.name].build(Setup(self.url, self.folder / store, **options))


async def warm_up(pipeline: Pipeline) -> None:
    """Get lazy imports, schemas and the first connection out of the way."""
    await pipeline.run_checked("warm-up", turns=3)


async def timed(work: Awaitable[object]) -> dict[str, float]:
    """Await `work`, and return its seconds of CPU, in all the threads of this process, and on the clock."""
    cpu, wall = time.process_time(), time.perf_counter()
    await work
    return {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}


async def ending(pipeline: Pipeline, run: str, turns: int) -> tuple[str, Exception | None]:
    """Run, and classify the ending. An error is typed if the framework or the SDK defines its class."""
    try:
        answers = await pipeline.run(run, turns)
    except Exception as error:
        return "untyped error" if type(error).__module__ == "builtins" else "typed error", error
    return "right" if pipeline.is_right(answers, run, turns) else "silently wrong", None


def _stay_on_loopback(event: str, arguments: tuple) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise PermissionError(f"A benchmark talks only to loopback, not to {host!r}.")


def main(function: str, name: str, url: str, folder: str, options: str) -> None:
    sys.addaudithook(_stay_on_loopback)
    trial = resolve_name(function)(TrialContext(name, url, Path(folder)), **json.loads(options))
    print(json.dumps(asyncio.run(trial)))


if __name__ == "__main__":
    main(*sys.argv[1:])
