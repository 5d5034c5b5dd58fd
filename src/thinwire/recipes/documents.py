"""Small files that are read whole: text and JSON."""

import dataclasses
import json
import reprlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from thinwire import ThinwireError, UsageError
from thinwire.files import replacing
from thinwire.recipes.memory import must_fit_in_memory
from thinwire.recipes.reading import open_text, require_text

T = TypeVar("T")

MAX_BYTES = 2**30

_PIECE_CHARACTERS = 2**20


def brief(value: object) -> str:
    """For a message: a value in a file may be of any size."""
    return reprlib.repr(value)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    pieces, size = [], 0
    with open_text(path) as file, must_fit_in_memory(path):
        while piece := file.read(_PIECE_CHARACTERS):
            pieces.append(piece)
            if max(size := size + len(piece), path.stat().st_size) > limit:
                raise UsageError(f"{path} is over the limit of {limit >> 20:,} MiB")
        require_text(text := "".join(pieces), path)
    return text


def read_json(path: Path, *, may_repeat: bool = True) -> Any:
    """With `may_repeat`, an object may have a key twice if the values are equal."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Python would let the later of two equal keys win in silence."""
        content = dict(pairs)
        if len(content) < len(pairs):
            counts = Counter(key for key, _ in pairs)
            for key, value in pairs:
                if counts[key] > 1 and not (may_repeat and content[key] == value):
                    raise ThinwireError(f"{path} has {brief(key)} twice in one object; keep one")
        return content

    try:
        with must_fit_in_memory(path):
            return json.loads(read_text(path), strict=False, object_pairs_hook=mapping)
    except json.JSONDecodeError as error:
        raise ThinwireError(
            f"{path}, line {error.lineno:,}, column {error.colno:,}, is not JSON: {error.msg}"
        ) from None
    except ThinwireError:
        raise
    except (RecursionError, ValueError) as error:
        raise ThinwireError(f"{path} cannot be read as JSON: {error}") from None


def read_record(path: Path, version: int, build: Callable[..., T], if_damaged: str) -> T | None:
    """One of our own JSON files, if it exists. `build` takes any version's fields by keyword."""
    if not path.exists():
        return None
    fields = read_json(path)
    try:
        if (found := fields.pop("format")) not in range(1, version + 1):
            raise ThinwireError(f"{path} has format {found!r}; upgrade thinwire to read it")
        return build(**fields)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ThinwireError(f"{path} {if_damaged}") from None


def write_record(path: Path, version: int, record: Any) -> None:
    with replacing(path, durable=True) as partial:
        partial.write_text(json.dumps({"format": version, **dataclasses.asdict(record)}) + "\n")
