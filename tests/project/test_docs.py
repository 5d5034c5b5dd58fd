"""The examples in the docs run, and their links and flags exist."""

import itertools
import re
import runpy
import shlex
import sys

import pytest

from support.commands import ROOT, in_process, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = (re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES)
    return [block for page in found for block in page]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python_examples_run(code, workdir):
    assert "Warning" not in run(sys.executable, "-c", code).stderr


def test_commands_use_flags_that_exist():
    lines = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("thinwire")
    ]
    assert len(commands) > 10
    for words in commands:
        if words[0] in ("run", "compare"):  # Flags that follow a script or a recipe are its own.
            words = list(itertools.takewhile(lambda w: not re.search(r"\.py$|^text$", w), words))
        command = [word for word in words[:2] if re.fullmatch("[a-z][a-z-]*", word)]
        known = in_process(*command, "--help").stdout
        assert all(word in known for word in words if word.startswith("--")), words


def test_the_page_of_causes_is_current():
    maker = runpy.run_path(str(ROOT / "docs/make_causes.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / name if name else page).read_text(errors="replace")  # Or a GIF.
        headings = [re.sub(r"[^\w -]", "", line).strip() for line in re.findall("(?m)^#.*", text)]
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
