"""Write the page of methods from their classes: `make docs`."""

import textwrap
from dataclasses import Field
from pathlib import Path
from typing import Any

from thinwire.sync.methods import METHODS
from thinwire.sync.methods.coded import Coded
from thinwire.sync.methods.options import options_of, spell

PAGE = Path(__file__).parent / "reference/methods.md"

_INTRODUCTION = """# Methods

These are all the methods, each with its class in `thinwire.methods`, and its options with their
defaults. `thinwire methods` prints the same list. For advice, see
[Choosing a method](../guides/methods.md). `make docs` writes this page from the code.
"""


def page() -> str:
    shared = options_of(Coded)
    lines = [_INTRODUCTION]
    for name, method in METHODS.items():
        lines.append(f"- **`{name}`** (`{method.__name__}`). {method.__doc__}")
        lines += [f"    {_item(field)}" for field in options_of(method) if field not in shared]
    others = [f"`{name}`" for name, method in METHODS.items() if not issubclass(method, Coded)]
    scope = (
        f"Every method except {', '.join(others[:-1])} and {others[-1]} also takes these options, "
        "which choose its [memory](baselines.md#memories) and [exchange](baselines.md#exchanges):"
    )
    wrapped = textwrap.fill(scope, 100, break_on_hyphens=False)
    lines += ["", "## Shared options", "", wrapped, "", *map(_item, shared), ""]
    return "\n".join(lines)


def _item(field: Field[Any]) -> str:
    setting = field.name if field.default is None else f"{field.name}={spell(field.default)}"
    return f"- `{setting}`: {field.metadata['meaning']}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
