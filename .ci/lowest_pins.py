"""Print the constraints of one set in constraints-lowest.txt, which must pin each lower bound."""

import re
import sys
import tomllib
from pathlib import Path


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def pins_in(text):
    return {canonical(name): version for name, version in re.findall(r"^([\w.-]+)==(\S+)$", text, re.M)}


def release(version):
    return re.sub(r"(\.0)+$", "", version)


_, *parts = re.split(r"^# set: (\w+)$", Path("constraints-lowest.txt").read_text(), flags=re.M)
sets = dict(zip(parts[::2], map(pins_in, parts[1::2]), strict=True))
project = tomllib.loads(Path("pyproject.toml").read_text())["project"]

faults = []
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        name, bound = re.match(r"([\w.-]+)(?:.*>=([\w.]+))?", requirement).groups("")
        pinned = {release(pins[canonical(name)]) for pins in sets.values() if canonical(name) in pins}
        if name != project["name"] and pinned != {release(bound)}:
            faults.append(f"constraints-lowest.txt does not pin the lower bound of {requirement}.")
if faults:
    sys.exit("\n".join(faults))

for name, version in (pins_in(Path("constraints.txt").read_text()) | sets[sys.argv[1]]).items():
    print(f"{name}=={version}")
