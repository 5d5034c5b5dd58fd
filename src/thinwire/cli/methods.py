"""`thinwire methods`."""

import textwrap
from dataclasses import Field, dataclass
from typing import Annotated, Any

from tyro.conf import arg

from thinwire.cli.parsing import parse
from thinwire.terminal import plain

_SPECS = """
A spec is NAME or NAME:KEY=VALUE,KEY=VALUE, such as dgc:density=0.01,warmup_steps=500.
Your own codec is package.module:Class, and 'int4;*.bias=dense' chooses by parameter name."""


@dataclass(frozen=True)
class Methods:
    """List the compression methods, with their options and defaults."""

    check: Annotated[str | None, arg(metavar="SPEC")] = None
    """Run the contract's checks on a codec, such as package.module:Class."""


def main(arguments: list[str]) -> int:
    spec = parse(Methods, "methods", arguments).check
    if spec is None:
        _list()
        return 0
    from thinwire.testing import check_codec

    found = check_codec(spec)
    print(plain(f"{spec} keeps the contract"))
    print(f"On a Gaussian matrix: {found.bits:.3g} bits an entry, {found.error:.3g} squared error")
    return 0


def _list() -> None:
    from thinwire.sync.methods import METHODS
    from thinwire.sync.methods.codec_method import CodecMethod
    from thinwire.sync.methods.options import options_of

    shared = options_of(CodecMethod)
    for name, method in METHODS.items():
        print(f"{name:<12}{method.__doc__}")
        _show([field for field in options_of(method) if field not in shared])
    others = [name for name, method in METHODS.items() if not issubclass(method, CodecMethod)]
    print(
        "\n" + textwrap.fill(f"All but {', '.join(others)} also take:", 100, subsequent_indent="  ")
    )
    _show(shared)
    print(_SPECS)


def _show(options: list[Field[Any]]) -> None:
    from thinwire.sync.methods.options import spell

    for field in options:
        setting = field.name if field.default is None else f"{field.name}={spell(field.default)}"
        print(f"{'':<14}{setting:<16}  {field.metadata['meaning']}")
