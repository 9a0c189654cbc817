"""The tutorial, followed from top to bottom."""

import re
import signal
from pathlib import Path
from urllib.parse import urlsplit

import httpx
from docs.pages import commands, fences, gist, text
from support.processes import PATIENCE, wait_until

EXIT_CODES = {
    "FAULT=quota dalsegno run price.py -i order=kettle --run-id no-credit": [1],
    "FAULT=kill dalsegno run refund.py -i order=kettle --run-id kettle": [-signal.SIGKILL],
    "dalsegno resume refund.py kettle": [1, 0],
    "dalsegno run refund.py -i order=piano --run-id piano < /dev/null": [5],
}
VARYING = {
    r"[│─]": " ",  # where these fall depends on the wrapping
    r"\d{4}-\d\d-\d\d\s+\d\d:\d\d:\d\d": "TIME",
    r"\d+\.\d s\b": "SECONDS",
    r"\(call [\d.]+\)": "CALL",
    r"/\S+/shop/": "SHOP/",
    r":\d+/\?token=\S+": "TOKEN",
}


def steady(output):
    for pattern, name in VARYING.items():
        output = re.sub(pattern, name, output)
    return gist(output)


def set_up(reader, script):
    """The tests' environment stands in for the new one that the first three lines make."""
    *install, mkdir, cd = commands(script)
    assert install == ["python3 -m venv .venv", "source .venv/bin/activate", 'pip install ".[ui]"']
    reader.home /= "clone"
    reader.home.mkdir()
    reader.home = Path(reader.enter(f"{mkdir} && {cd} && pwd").strip())
    reader.variables |= {"LOGNAME": "you", "COLUMNS": "80"}


def approve_in_the_dashboard(said):
    """Click on what the page has in bold, in its order."""
    inbox, question, button = re.findall(r"\*\*(.+?)\*\*", text("tutorial.md"))
    link = re.search(r"http://\S+", said)[0]
    origin = f"http://{urlsplit(link).netloc}"
    options = {"follow_redirects": True, "trust_env": False, "timeout": PATIENCE}
    with httpx.Client(base_url=origin, headers={"origin": origin}, **options) as browser:

        def click(page, label):
            anchor = rf'<a [^>]*href="([^"]+)"(?:(?!</a>).)*{re.escape(label)}'
            return browser.get(re.search(anchor, page.text, re.S)[1])

        overview = browser.get(link)
        assert "5 runs started" in overview.text
        run = click(click(overview, inbox), question)
        form = {
            "review": re.search(r'name="review" value="(\w+)"', run.text)[1],
            "action": re.search(rf'name="action" value="(\w+)"[^>]*>{button}<', run.text)[1],
        }
        browser.post(run.url, data=form).raise_for_status()
        wait_until(lambda: "Refunded $4800." in browser.get(run.url).text)


def test_every_step_prints_what_the_tutorial_shows(reader):
    (_, installation), *steps = fences("tutorial.md")
    set_up(reader, installation)
    exit_codes = {command: iter(codes) for command, codes in EXIT_CODES.items()}

    for language, content in steps:
        if language == "py":
            (reader.home / re.match(r"# (\w+\.py)\n", content)[1]).write_text(content, encoding="utf-8")
            continue
        assert (language, content[:2]) == ("console", "$ ")
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", content, re.M):
            if command.startswith("dalsegno ui"):
                with reader.serving(f"{command} --port 0", once_it_says="at a time.") as printed:
                    approve_in_the_dashboard(printed)
            else:
                exit_code = next(exit_codes[command]) if command in exit_codes else 0
                printed = reader.enter(f"exec env {command} 2>&1", exit_code=exit_code)
            assert steady(printed) == steady(shown), command

    assert (reader.home / "ledger.txt").read_text() == "kettle 45\npiano 4800\n"
