"""What `doctor` and `explain` share. They use argparse, so that they need nothing installed."""

import argparse
import sys
from typing import NoReturn

from thinwire.diagnose.finding import Diagnosis
from thinwire.diagnose.render import render
from thinwire.errors import UsageError
from thinwire.terminal import takes_colour


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def parser_for(command: str, description: str) -> argparse.ArgumentParser:
    parser = _Parser(f"thinwire {command}", description=description, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def show(diagnosis: Diagnosis, *, as_json: bool) -> None:
    print(diagnosis.to_json() if as_json else render(diagnosis, colour=takes_colour(sys.stdout)))
