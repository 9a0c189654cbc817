"""Turn a folder of logs into an incident report. The logs beside this file are made up.

    dalsegno run examples/incident/pipeline.py -i audience=customers -i report=report.md

That needs OPENAI_API_KEY, or another model in MODEL. `make demo` runs it with no key.
"""

import os
from collections import Counter
from pathlib import Path

from pydantic import BaseModel

from dalsegno import Agent, Context, Ensemble, Failure, Task, tool

LOGS = Path(__file__).parent / "logs"
MODEL = os.environ.get("MODEL", "openai:gpt-5.4-mini")


class Findings(BaseModel):
    service: str
    error: str
    count: int
    first_seen: str


def read_log(service: str) -> list[list[str]]:
    logs = {path.stem: path for path in LOGS.glob("*.log")}
    if service not in logs:
        raise Failure("not_found", f"There is no log of {service!r}. The services are {sorted(logs)}.")
    return [line.split(maxsplit=2) for line in logs[service].read_text().splitlines()]


@tool(idempotent=True)
def count_errors() -> dict[str, int]:
    """Count the errors that each service has logged."""
    services = sorted(path.stem for path in LOGS.glob("*.log"))
    return {service: sum(level == "ERROR" for _, level, _ in read_log(service)) for service in services}


@tool(idempotent=True)
def commonest_error(service: str) -> Findings | None:
    """Find a service's commonest error, how often it came and when it began."""
    errors = [(time, message) for time, level, message in read_log(service) if level == "ERROR"]
    for error, count in Counter(message for _, message in errors).most_common(1):
        first_seen = min(time for time, message in errors if message == error)
        return Findings(service=service, error=error, count=count, first_seen=first_seen)
    return None


def publish(ctx: Context, report: Path) -> str:
    """A side effect: run twice, it would add the incident to the report twice."""
    findings: Findings = ctx.outputs["triage"].parsed
    report.parent.mkdir(parents=True, exist_ok=True)
    with report.open("a", encoding="utf-8") as file:
        file.write(f"# Incident in {findings.service}\n\n{ctx.outputs['summary'].raw}\n\n")
        file.write(f"## Announcement\n\n{ctx.outputs['announcement'].raw}\n")
    return f"Added to {report}"


engineer = Agent(
    "On-call engineer", goal="Find the cause", model=MODEL, tools=[count_errors, commonest_error]
)
writer = Agent("Writer", goal="Be brief and exact", model=MODEL, settings={"max_tokens": 2000})

ensemble = Ensemble(
    name="incident",
    tasks=[
        Task("Which service failed most, and how?", name="triage", agent=engineer, output_type=Findings),
        Task("Summarise the findings in one sentence.", name="summary", agent=writer),
        Task("Announce it to {audience} in one sentence.", name="announcement", agent=writer),
        Task("Add it to the report", name="publish", handler=publish),
    ],
)
