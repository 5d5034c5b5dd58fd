"""Videos and their events, as the annotation and reference files give them."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from thinwire.errors import ThinwireError, UsageError
from thinwire.recipes.documents import brief, read_json


class Event(NamedTuple):
    """In seconds."""

    start: float
    end: float
    sentence: str = ""
    score: float = 0.0


def event_of(segment: Any, sentence: Any, score: Any = 0.0) -> Event:
    """Its times may be in any order."""
    is_a_pair = isinstance(segment, list) and len(segment) == 2
    if not (is_a_pair and all(map(is_a_number, segment))):
        raise ThinwireError(f"its segment should be [start, end] in seconds, not {brief(segment)}")
    if not isinstance(sentence, str):
        raise ThinwireError(f"its sentence should be text, not {brief(sentence)}")
    if not is_a_number(score):
        raise ThinwireError(f"its score should be a number, not {brief(score)}")
    return Event(float(segment[0]), float(segment[1]), sentence, float(score))


def is_a_number(value: Any) -> bool:
    """Tools that went through a spreadsheet write numbers as text."""
    try:
        return not isinstance(value, bool) and math.isfinite(float(value))
    except (TypeError, ValueError, OverflowError):
        return False


def fields_of(entry: Any, *names: str) -> list[Any]:
    if not isinstance(entry, dict):
        raise ThinwireError(f"it should be an object with {', '.join(names)}, not {brief(entry)}")
    if missing := [name for name in names if name not in entry]:
        raise ThinwireError(f'it has no "{missing[0]}"')
    return [entry[name] for name in names]


def list_of(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ThinwireError(f"its {name} should be a list, not {brief(value)}")
    return value


def read_subsets(path: Path, subsets: Iterable[str]) -> list[dict[str, dict[str, Any]]]:
    """For each subset, its videos' entries by ID, still unchecked."""
    content = read_json(path)
    return [subset_of(content, name, path) for name in subsets]


def subset_of(content: Any, name: str, path: Path) -> dict[str, dict[str, Any]]:
    database = content.get("database") if isinstance(content, dict) else None
    if not isinstance(database, dict):
        raise ThinwireError(
            f'{path} should be {{"database": {{ID: {{"subset": "training", "annotations": '
            '[{"segment": [START, END], "sentence": TEXT}]}}}'
        )
    for video, entry in database.items():
        if not (isinstance(entry, dict) and isinstance(entry.get("subset"), str)):
            raise ThinwireError(f'{path}: video {video} has no "subset"')
    wanted = name.casefold()
    if chosen := {
        v: e for v, e in database.items() if e["subset"].strip(" .").casefold() == wanted
    }:
        return chosen
    names = sorted({entry["subset"] for entry in database.values()})
    raise UsageError(f"{path} has no video in the subset {name!r}; it has {brief(names)}")
