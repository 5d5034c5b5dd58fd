"""The examples in the docs run, their links and flags exist, and the reference is complete."""

import itertools
import re
import runpy
import shlex
import sys

import pytest

import thinwire
from support.commands import ROOT, in_process, run
from thinwire.cli.main import COMMANDS

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
GENERATED = runpy.run_path(str(DOCS / "hooks.py"))["GENERATED"]


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=name_of(page)) for page in PAGES for code in blocks("python", page)],
)
def test_python_examples_run(code, workdir):
    assert "Warning" not in run(sys.executable, "-c", code).stderr


def test_commands_use_flags_that_exist():
    shell = "".join(block for page in PAGES for block in blocks("sh", page))
    lines = shell.replace("\\\n", "").splitlines()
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


def test_the_reference_has_every_public_name():
    api = read(DOCS / "reference/api.md")
    assert set(thinwire.__all__) == set(re.findall(r"(?m)^::: thinwire\.(\w+)$", api))
    classes = re.findall(r"\(`(\w+)`\)", "\n".join(GENERATED["reference/methods.md"]()))
    assert set(thinwire.methods.__all__) <= {*classes, *re.findall(r"\w+", api)}


def test_the_reference_has_every_command():
    first_cells = re.findall(r"(?m)^\|([^|]*)", read(DOCS / "reference/commands.md"))
    assert set(re.findall("`(.*?)`", "".join(first_cells))) == set(COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    """As GitHub shows the pages. MkDocs checks the built site, which lacks the README."""
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        target = (page.parent / name if name else page).resolve()
        text = target.read_text(errors="replace")  # Or a GIF.
        if DOCS in page.parents and target in [DOCS / each for each in GENERATED]:
            continue  # Its headings exist only in the built site.
        headings = [re.sub(r"[^\w -]", "", line).strip() for line in re.findall("(?m)^#.*", text)]
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
    for path in re.findall(r"\b(?:examples|scripts)/\w+\.\w+", read(page)):
        assert (ROOT / path).exists()
