"""MkDocs calls this as it builds the site, to append all `--help` to the page of commands."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from unittest import mock

from mkdocs.structure.pages import Page

from thinwire.cli.main import COMMANDS, main


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri != "reference/commands.md":
        return markdown
    return "\n".join([markdown, *(section for name in COMMANDS for section in _sections(name))])


def _sections(command: str) -> Iterator[str]:
    text = _help(command)
    yield f"## thinwire {command}\n\n```text\n{text}```\n"
    for action in _actions(text):
        yield f"### thinwire {command} {action}\n\n```text\n{_help(command, action)}```\n"


def _actions(text: str) -> list[str]:
    if listed := re.match(r"usage: thinwire \S+ \{(.*)\}", text):
        return listed[1].split(",")
    # `bench` shows the help of its default action, which names the others.
    others = re.search(r"See also .*", text)
    return re.findall(r"(\w+)`", others[0]) if others else []


def _help(*words: str) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS="100", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            status = main([*words, "--help"])
        except SystemExit as stop:
            status = stop.code
    if status:
        raise RuntimeError(f"`thinwire {' '.join(words)} --help` failed")
    return output.getvalue()
