"""How `thinwire run --compress` reaches the front ends, which may not import the launcher."""

from collections.abc import Callable
from typing import NamedTuple

from thinwire.sync.wire import Wire


class Compression(NamedTuple):
    spec: str
    """For a script that chooses no compression itself."""
    report: Callable[[str, Wire, bool], None]
    """Takes a name for people, the new wire, and whether the script chose its method."""


compression: Compression | None = None
