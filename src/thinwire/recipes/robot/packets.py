"""Arrays with a JSON header, as safetensors bytes. What comes from a database is only ever this."""

import json
from typing import Any

import safetensors
import safetensors.numpy

from thinwire.recipes.documents import brief
from thinwire.recipes.robot.spaces import Arrays

FORMAT = 2


class Malformed(ValueError):
    """Its text is the reason."""


def pack(header: dict[str, Any], arrays: Arrays | None = None) -> bytes:
    metadata = {"thinwire": json.dumps({"format": FORMAT, **header})}
    ordered = {name: array.copy(order="C") for name, array in (arrays or {}).items()}
    return safetensors.numpy.save(ordered, metadata)


def unpack(packet: bytes) -> tuple[dict[str, Any], Arrays]:
    try:
        arrays = safetensors.numpy.load(packet)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise Malformed(f"it is cut short, or is not safetensors ({error})") from None
    try:
        table = json.loads(packet[8 : 8 + int.from_bytes(packet[:8], "little")])
        header = json.loads(table["__metadata__"]["thinwire"])
        version = header.pop("format")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise Malformed("it has no header of thinwire's") from None
    if version not in range(1, FORMAT + 1):
        raise Malformed(f"it has format {brief(version)}, and this thinwire reads 1 to {FORMAT}")
    return header, arrays
