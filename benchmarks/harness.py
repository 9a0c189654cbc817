"""Start the server and the contenders' processes, and collect what each one cost."""

import http.client
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
DEADLINE = 300

# Nothing else is inherited, so no key, proxy or tracing address of the user's reaches a contender.
_INHERITED = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH")
_QUIET = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class TrialError(Exception):
    """A contender crashed or did not do the work, so there is nothing to report."""


@dataclass(frozen=True)
class Process:
    """A process that has ended. `cpu` is seconds over its whole life, and `peak_mb` is resident memory."""

    status: int
    output: str
    cpu: float
    peak_mb: float


@dataclass(frozen=True)
class Trial:
    """`result` is what the section's function returned, and `seen` is what the server counted."""

    result: Any
    seen: dict[str, Any]
    process: Process
    folder: Path

    def requests(self, prefix: str) -> int:
        return sum(count for book, count in self.seen["requests"].items() if book.startswith(prefix))


@dataclass(frozen=True)
class Harness:
    port: int
    folder: Path
    only: Sequence[str]
    is_quick: bool
    profiles: Path | None

    def among(self, *names: str) -> list[str]:
        return [name for name in names if not self.only or name in self.only]

    def size(self, full: int, *, quick: int) -> int:
        return quick if self.is_quick else full

    def trial(
        self,
        function: Callable[..., object],
        name: str,
        *,
        folder: Path | None = None,
        model: dict[str, object] | None = None,
        status: int = 0,
        **options: object,
    ) -> Trial:
        """Call `function(context, **options)` in a new process, which must end with `status`.

        Given an earlier trial's `folder`, it finds that trial's store, and the server's counts continue.
        """
        if folder is None:
            folder = Path(tempfile.mkdtemp(dir=self.folder))
            self._ask_server("PUT", folder.name, model or {})
        url = f"http://127.0.0.1:{self.port}/{folder.name}/v1"
        target = f"{function.__module__}:{function.__name__}"
        words = ["-m", "benchmarks.trial", target, name, url, str(folder), json.dumps(options)]
        process = self.python(*words, statuses=[status])
        result = None if status else json.loads(process.output.splitlines()[-1])
        return Trial(result, self._ask_server("GET", folder.name), process, folder)

    def side_by_side(
        self, function: Callable[..., object], names: Sequence[str], **options
    ) -> dict[str, Trial]:
        """Run trials in parallel. This is for those that count endings and mostly sleep, not timed ones."""
        with ThreadPoolExecutor(3) as pool:
            trials = pool.map(lambda name: self.trial(function, name, **options), names)
            return dict(zip(names, trials, strict=True))

    def python(self, *words: str, statuses: Sequence[int] = (0,)) -> Process:
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        environment |= {**_QUIET, "OPENAI_BASE_URL": f"http://127.0.0.1:{self.port}/v1"}
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            child = subprocess.Popen(
                [sys.executable, *words], cwd=ROOT, env=environment, stdout=output, stderr=errors
            )
            usage = _wait(child)
            output.seek(0)
            errors.seek(0)
            stderr = errors.read()
            has_crashed = child.returncode == 1 and "Traceback" in stderr
            if has_crashed or child.returncode not in statuses:
                raise TrialError(f"{' '.join(words)} ended with {child.returncode}:\n{stderr[-4000:]}")
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            return Process(child.returncode, output.read(), usage.ru_utime + usage.ru_stime, peak / 1e6)

    def _ask_server(self, method: str, trial: str, body: object = None) -> dict[str, Any]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"/{trial}", json.dumps(body))
            return json.load(connection.getresponse())


def _wait(child: subprocess.Popen) -> resource.struct_rusage:
    watchdog = threading.Timer(DEADLINE, child.kill)
    watchdog.daemon = True
    watchdog.start()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    watchdog.cancel()
    return usage


def interleaved(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Yield each name once a round. The rounds start at different names, so drift favours none."""
    for number in range(rounds):
        first = number * len(names) // rounds
        yield from [*names[first:], *names[:first]]


@contextmanager
def open_harness(*, only: Sequence[str], is_quick: bool, profiles: Path | None) -> Iterator[Harness]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_000)), hard))
    cache = ROOT / ".cache"  # the temporary folder may be in memory, where a commit costs nothing
    cache.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.server"]
    with (
        tempfile.TemporaryDirectory(prefix="trials-", dir=cache) as folder,
        subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
    ):
        yield Harness(int(server.stdout.readline()), Path(folder), only, is_quick, profiles)
