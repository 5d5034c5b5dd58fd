"""`thinwire methods`."""

import dataclasses
from dataclasses import dataclass

from thinwire.cli.parsing import parse


@dataclass(frozen=True)
class Methods:
    """List the compression methods, with their options and defaults."""


def main(arguments: list[str]) -> int:
    parse(Methods, "methods", arguments)
    from thinwire.sync.methods import METHODS
    from thinwire.sync.options import spell

    for name, method in METHODS.items():
        print(f"{name:<10}{method.__doc__}")
        for field in dataclasses.fields(method):
            setting = (
                field.name if field.default is None else f"{field.name}={spell(field.default)}"
            )
            print(f"{'':<12}{setting:<16}{field.metadata['meaning']}")
    print("\nA spec is NAME or NAME:KEY=VALUE,KEY=VALUE, such as dgc:density=0.01,warmup_steps=500")
    return 0
