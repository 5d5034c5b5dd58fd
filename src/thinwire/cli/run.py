"""`thinwire run`."""

import dataclasses
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated

from tyro.conf import Positional, arg

from thinwire.cli import horovodrun
from thinwire.cli.parsing import parse
from thinwire.errors import UsageError
from thinwire.launch.config.command import Script
from thinwire.launch.config.sharing import Sharing
from thinwire.launch.script import run_script


@dataclass(frozen=True, kw_only=True)
class Run(Sharing):
    """Launch a script on one machine or several. Arguments after SCRIPT go to the script."""

    script: Annotated[Positional[str], arg(metavar="SCRIPT [ARGS]")]
    """A Python file. `python` may come before it."""
    module: Annotated[bool, arg(aliases=["-m"])] = False
    """SCRIPT is a module, as for `python -m`."""
    no_python: bool = False
    """SCRIPT is a program, to be run as it is."""
    compat: bool = False
    """Give the script thinwire's horovod.torch, grace_dl and dgc, in place of those packages."""


def main(arguments: list[str]) -> int:
    horovodruns = horovodrun.Flags()
    ours, theirs = split_at_script(arguments, horovodruns)
    run = parse(Run, "run", ["--nnodes=2", *ours] if "--invite" in ours else ours)
    modes = {"module": run.module, "no_python": run.no_python, "compat": run.compat}
    script = Script(name=run.script, arguments=theirs, **modes)
    return run_script(run, horovodrun.as_meant(script, is_horovodruns=bool(horovodruns)))


def split_at_script(
    arguments: list[str], horovodruns: horovodrun.Flags
) -> tuple[list[str], list[str]]:
    """Our flags with the script, then the script's own arguments, which may look like ours."""
    takes_value = dict.fromkeys(["-n", "-r", "-t", "--log-dir"], True)
    takes_value |= dict.fromkeys(["-m", "-h", "--help"], False)
    for field in dataclasses.fields(Run):
        takes_value["--" + field.name.replace("_", "-")] = not isinstance(field.default, bool)
    ours: list[str] = []
    rest = list(arguments)
    while rest:
        word = rest.pop(0)
        if word == "--":
            ours, rest = [*ours, *rest[:1]], rest[1:]
            break
        if horovodruns.take(word, rest):
            continue
        if takes_value.get(word[:2]) and word[2:].isdecimal():  # -n2
            word = f"{word[:2]}={word[2:]}"
        ours.append(word)
        if not word.startswith("-"):
            break
        flag, equals, _ = word.replace("_", "-").partition("=")
        if flag not in takes_value:
            longer = [known for known in takes_value if known.startswith(flag)]
            close = longer or get_close_matches(flag, takes_value)
            guesses = f"did you mean {close[0]}? " if close else ""
            raise UsageError(f"unknown flag {flag}; {guesses}`thinwire run --help` lists them all")
        if takes_value[flag] and not equals and rest:
            ours.append(rest.pop(0))
    return horovodruns.added_to(ours), rest
