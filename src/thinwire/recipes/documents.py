"""Small files that are read whole, however an editor saved them: text, JSON and YAML."""

import json
import reprlib
from collections import Counter
from pathlib import Path
from typing import Any

from thinwire import ThinwireError, UsageError
from thinwire.recipes.extras import from_extra
from thinwire.recipes.memory import must_fit_in_memory
from thinwire.recipes.reading import open_text, require_text

MAX_BYTES = 2**30
MAX_YAML_BYTES = 2**20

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


def read_json(path: Path) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Python would let the later of two equal keys win in silence."""
        content = dict(pairs)
        if len(content) < len(pairs) and (lost := [k for k, v in pairs if content[k] != v]):
            raise ThinwireError(f"{path} has {brief(lost[0])} twice in one object; keep one")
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


def read_yaml(path: Path, extra: str) -> dict[Any, Any]:
    yaml, text = from_extra(extra, "yaml"), read_text(path, MAX_YAML_BYTES)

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
