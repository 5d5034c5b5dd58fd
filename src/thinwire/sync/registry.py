"""Which wires exchange a model's gradients, for code that is given only the model."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from torch import nn

if TYPE_CHECKING:
    from thinwire.sync.wire import Wire

# Not keyed by parameter: torch cannot convert one to which there is a weak reference.
_wires: WeakValueDictionary[int, "Wire"] = WeakValueDictionary()
_numbers = itertools.count()
_callbacks: list[Callable[["Wire"], None]] = []


def register(wire: "Wire") -> None:
    _wires[next(_numbers)] = wire
    for callback in _callbacks:
        callback(wire)


def wires_of(model: nn.Module) -> list["Wire"]:
    """In the order of its parameters. One that was wrapped again belongs to the newer wire."""
    owners = {slot.trained: wire for wire in list(_wires.values()) for slot in wire._site.slots}
    return list(dict.fromkeys(owners[param] for param in model.parameters() if param in owners))


def on_register(callback: Callable[["Wire"], None]) -> None:
    """Call back with each later wire, before its first exchange."""
    _callbacks.append(callback)
