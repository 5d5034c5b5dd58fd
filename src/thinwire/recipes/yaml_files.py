"""Settings from a YAML file, each checked as it is taken."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from thinwire import UsageError
from thinwire.recipes.documents import brief, read_text
from thinwire.recipes.extras import from_extra

_MOST_BYTES, _MOST_KEYS, _DEEPEST = 2**20, 1000, 6


class YamlValues:
    """By dotted keys. Each is taken once, so that what is left over is unknown."""

    def __init__(self, path: Path, extra: str) -> None:
        self.path, self.left = path, dict[str, Any]()
        for count, (key, value) in enumerate(_flattened(_read_yaml(path, extra), ())):
            if count > _MOST_KEYS:
                raise UsageError(f"{path} has over {_MOST_KEYS:,} keys")
            self.left |= {} if value in (None, "") else {key: value}

    def take(self, key: str, read: Callable[[Any], Any], expected: str) -> Any:
        if (value := self.left.pop(key, None)) is None:
            return None
        try:
            return read(value)
        except (AttributeError, KeyError, OverflowError, RuntimeError, TypeError, ValueError):
            raise UsageError(f"{self.path}: {key} must be {expected}; got {brief(value)}") from None


def _flattened(section: dict[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value and len(path) < _DEEPEST:
            yield from _flattened(value, (*path, str(key)))
        else:
            yield ".".join((*path, str(key))), None if value == {} else value


def as_number(value: Any) -> float:
    """YAML reads 3e-4 as text."""
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def as_whole(value: Any) -> int:
    if not as_number(value).is_integer():
        raise ValueError(value)
    return int(float(value))


def _read_yaml(path: Path, extra: str) -> dict[Any, Any]:
    yaml, text = from_extra(extra, "yaml"), read_text(path, _MOST_BYTES)

    def mapping(loader: Any, node: Any) -> Any:
        """PyYAML would let the later of two equal keys win in silence."""
        keys = [key.value for key, _ in node.value if isinstance(key.value, str)]
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise yaml.MarkedYAMLError(
                problem=f"{brief(repeated[0])} is there twice", problem_mark=node.start_mark
            )
        return loader.construct_yaml_map(node)

    safe_loader: Any = type("Loader", (yaml.SafeLoader,), {})
    safe_loader.add_constructor("tag:yaml.org,2002:map", mapping)
    try:
        content = yaml.load(text.replace("\N{NO-BREAK SPACE}", " "), safe_loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise UsageError(f"{path}, line {line}, is not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as YAML: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold lines of `key: value`; it has {brief(content)}")
    return content
