"""Flags from dataclasses, the same way for every command."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import tyro

from thinwire.errors import UsageError
from thinwire.launch.config.defaults import flags_from_environment
from thinwire.launch.config.options import Launch
from thinwire.terminal import plain

T = TypeVar("T")

_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff)


def parse(options: type[T], command: str, arguments: list[str], *, imitating: str = "") -> T:
    """`imitating` names a program whose other flags are to be refused by name."""
    if issubclass(options, Launch):
        arguments = [*flags_from_environment(), *arguments]
    # The parser quotes what it refuses, and would pass escape sequences on to the terminal.
    for argument in arguments:
        if "\x1b" in argument:
            raise UsageError(f"an argument holds an escape character: {plain(argument)}")
    name = f"thinwire {command}"
    if not imitating:
        return tyro.cli(options, prog=name, args=arguments, config=_STYLE)
    parsed, rest = tyro.cli(
        options, prog=name, args=arguments, config=_STYLE, return_unknown_args=True
    )
    if flags := [each.partition("=")[0] for each in rest if re.match("--?[a-zA-Z]", each)]:
        raise UsageError(
            f"`{name}` does not support {', '.join(flags)}. --help lists which of "
            f"{imitating}'s flags it takes"
        )
    if rest:
        raise UsageError(f"`{name}` does not expect {rest[0]!r}")
    return parsed


def choose_action(
    command: str, arguments: list[str], actions: Mapping[str, Callable[[list[str]], int]]
) -> int:
    """Run the action that the first argument names. Its docstring is its help."""
    name = arguments[0] if arguments else ""
    if name in ("-h", "--help"):
        print(f"usage: thinwire {command} {{{','.join(actions)}}} [--help]\n")
        print("\n".join(f"  {each:<13}{action.__doc__}" for each, action in actions.items()))
        return 0
    if name not in actions:
        problem = f"unknown action {name!r}" if name else "an action is required"
        raise UsageError(f"{command}: {problem}; choose from: {', '.join(actions)}")
    return actions[name](arguments[1:])
