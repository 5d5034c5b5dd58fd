"""Open a communicator or compressor that a script pickled whole under the first release."""

import sys
from types import ModuleType
from typing import Any

from thinwire.sync.params import ParamState


class _Slot(ParamState):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["name"], state["param"])
        self.state = state["state"]


def register() -> None:
    """Pickle finds a class by the name that it had then."""
    module = sys.modules["thinwire.sync.slots"] = ModuleType("thinwire.sync.slots")
    vars(module)["Slot"] = _Slot
