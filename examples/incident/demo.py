"""Run the incident pipeline into trouble and out again, with the real command.

With no argument the model is a script on a loopback server, which also plays the faults. Given a model
such as openai:gpt-5.4-mini, the same pipeline runs on it, and the only planned fault is the kill.
"""

import json
import os
import secrets
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from dalsegno import Failure, RunNotFoundError, Runs
from dalsegno.testing import ScriptedServer, call

TARGET = os.path.relpath(Path(__file__).with_name("pipeline.py"))
RUN = f"demo-{secrets.token_hex(2)}"
REPORT = Path(".dalsegno", f"{RUN}.md")
START = ["run", TARGET, "--run-id", RUN, "-i", "audience=customers", "-i", f"report={REPORT}"]
RESUME = ["resume", TARGET, RUN]


def look_at_the_worst(request):
    counts = json.loads(request.messages[-1].text)
    return call("commonest_error", service=max(counts, key=counts.get))


def summarise(request):
    found = json.loads(request.messages[0].text.splitlines()[-1])
    return "From {first_seen}, {service} logged '{error}' {count} times.".format(**found)


def announce(request):
    return f"We had a fault, and we are sorry. {request.messages[0].text.splitlines()[-1]}"


SCRIPT = [
    Failure("rate_limit", "The limit is 3 a minute.", retry_after=1),
    call("count_errors"),
    "",  # a malformed reply
    look_at_the_worst,
    lambda request: request.messages[-1].text,
    Failure("quota", "No credit is left."),
    summarise,
    Failure("timeout", "This request hangs, and the process is killed."),
    announce,
]


def narrate(text):
    print(f"\n== {text}", flush=True)


def start(*arguments):
    print(f"$ {shlex.join(['dalsegno', *arguments])}", flush=True)
    return subprocess.Popen([sys.executable, "-m", "dalsegno", *arguments])


def dalsegno(*arguments, expect=0):
    if (code := start(*arguments).wait()) != expect:
        sys.exit(f"The demo stops here: that command exited with {code}.")


def kill_when(process, is_time):
    while process.poll() is None and not is_time():
        time.sleep(0.05)
    if process.poll() is not None:
        sys.exit(
            process.returncode and f"The demo stops here: that command exited with {process.returncode}."
        )
    process.kill()
    process.wait()
    print("(killed)")


def has_finished(task):
    with suppress(RunNotFoundError):
        return task in Runs().get(RUN)
    return False


def main(model=None):
    with ExitStack() as stack:
        if model:
            narrate(f"The pipeline runs on {model}. After its first task, the process is killed.")
            os.environ["MODEL"] = model
            kill_when(start(*START), lambda: has_finished("triage"))
        else:
            server = stack.enter_context(ScriptedServer(*SCRIPT))
            os.environ.update(MODEL="openai:gpt-5.4-mini", OPENAI_BASE_URL=f"{server.url}/v1")
            os.environ.update(OPENAI_API_KEY="scripted-key")
            print("No real model is used: a scripted server on this machine plays the model and its faults.")
            print("The tools, files and processes are real. For a real model: make demo MODEL=openai:NAME")
            narrate("A rate limit and a malformed reply are retried. A spent quota is not.")
            dalsegno(*START, expect=1)
            narrate("The finished task is saved.")
            dalsegno("show", RUN)
            narrate("The quota is topped up and the run goes on, until its process is killed.")
            kill_when(start(*RESUME), lambda: len(server.unused) == 1)
        narrate("Resumed again, it does only what is left.")
        dalsegno(*RESUME)
        narrate("The whole story, from the journal.")
        dalsegno("show", RUN)
        narrate(f"{REPORT}, written once:")
        print(REPORT.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main(*sys.argv[1:])
