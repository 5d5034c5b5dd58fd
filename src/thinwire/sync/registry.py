"""Which wires exchange a model's gradients, for code that is given only the model."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

if TYPE_CHECKING:
    from thinwire.sync.wire import Wire

_wire_by_parameter: WeakIdKeyDictionary = WeakIdKeyDictionary()
_callbacks: OrderedDict[int, Callable[["Wire"], None]] = OrderedDict()


def register(wire: "Wire") -> None:
    """A parameter that is wrapped again belongs to the newer wire."""
    for slot in wire._site.slots:
        _wire_by_parameter[slot.trained] = weakref.ref(wire)
    for callback in list(_callbacks.values()):
        callback(wire)


def wires_of(model: nn.Module) -> list["Wire"]:
    """The live wires of the model or of its parts, in the order of its parameters."""
    references = (_wire_by_parameter.get(param) for param in model.parameters())
    wires = (reference() for reference in references if reference)
    return list(dict.fromkeys(wire for wire in wires if wire))


def on_register(callback: Callable[["Wire"], None]) -> RemovableHandle:
    """Call back with each later wire, before its first exchange."""
    handle = RemovableHandle(_callbacks)
    _callbacks[handle.id] = callback
    return handle
