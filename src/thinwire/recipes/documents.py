"""Small files that are read whole, however an editor saved them: text, JSON and YAML."""

import gzip
import json
import reprlib
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from thinwire.basics.files import LFS_POINTER
from thinwire.errors import ThinwireError, UsageError
from thinwire.recipes.extras import from_extra
from thinwire.recipes.memory import holding

MAX_BYTES = 2**30
MAX_YAML_BYTES = 2**20

_CHUNK_BYTES = 2**20


def brief(value: object) -> str:
    """For a message: a value in a file may be of any size."""
    return reprlib.repr(value)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    if not path.exists() or path.is_dir():
        raise UsageError(f"there is no file {path}")
    try:
        with path.open("rb") as file, holding(path):
            source = gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file  # noqa: SIM115
            raw, is_huge = bytearray(), path.stat().st_size > limit
            while not is_huge and (chunk := source.read(_CHUNK_BYTES)):
                raw += chunk
                is_huge = len(raw) > limit
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ThinwireError(f"{path} is a damaged gzip file ({error})") from None
    if is_huge:
        raise UsageError(f"{path} is over the limit of {limit >> 20:,} MiB")
    if raw.startswith(LFS_POINTER):
        raise ThinwireError(f"{path} is a Git LFS pointer; run `git lfs pull`")
    try:
        with holding(path):
            return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ThinwireError(f"{path}, line {line:,}, is not UTF-8; save it as that") from None


def read_json(path: Path) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Python would let the later of two equal keys win in silence."""
        content = dict(pairs)
        if len(content) < len(pairs) and (lost := [k for k, v in pairs if content[k] != v]):
            raise ThinwireError(f"{path} has {brief(lost[0])} twice in one object; keep one")
        return content

    try:
        with holding(path):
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
