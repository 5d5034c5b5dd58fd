"""The lines within one line, as a structured logger or a log collector folds them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from thinwire.diagnose.logs.lines import clean

_LONGEST_PREFIX = 300
_DEEPEST = 4
_MESSAGE_KEYS = {"log", "line", "message", "msg", "event", "text", "textpayload"}
_RANK_KEYS = ("rank", "global_rank")
_FOLDED_TRACEBACK = re.compile(r"Traceback \(most recent call last\):(?:\\r|#015)?(\\+n|#012)")


def unfolded(line: str, depth: int = 0) -> list[str]:
    start = line.find('{"', 0, _LONGEST_PREFIX)
    is_a_record = start >= 0 and depth < _DEEPEST and not clean(line[:start])[0]
    if is_a_record and (texts := _texts_of(line[start:])):
        return [line[:start] + each for text in texts for each in unfolded(text, depth + 1)]
    if "Traceback" in line and (match := _FOLDED_TRACEBACK.search(line)):
        parts = [line[: match.start()], *line[match.start() :].split(match[1])]
        return [re.sub(r'\\{1,8}(?=")', "", part).removesuffix("\\r") for part in parts]
    return [line]


def _texts_of(line: str) -> list[str]:
    """Nothing, unless it is a JSON object that holds a message."""
    try:
        record = json.loads(line, strict=False)
        fields = list(_strings_in(record, ""))
    except (ValueError, RecursionError):
        return []
    if not any(key in _MESSAGE_KEYS or "\n" in text for key, text in fields):
        return []
    rank = next((record[key] for key in _RANK_KEYS if str(record.get(key)).isdecimal()), None)
    label = "" if rank is None else f"[rank{rank}]: "
    # Some loggers repeat the message, in another field and inside the traceback.
    texts = [text for key, text in fields if key in _MESSAGE_KEYS or " " in text or "\n" in text]
    return [label + each for text in dict.fromkeys(texts) for each in text.rstrip("\n").split("\n")]


def _strings_in(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _strings_in(each, name.lower())
    elif isinstance(value, list):
        for each in value:
            yield from _strings_in(each, key)
