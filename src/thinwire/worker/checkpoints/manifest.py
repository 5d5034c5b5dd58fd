"""`manifest.json`: what one checkpoint consists of. It is written last."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinwire.basics import files
from thinwire.errors import ThinwireError

FORMAT = 1
MANIFEST = "manifest.json"
SHARED = "shared.safetensors"

_LARGEST = 1 << 24


class Damaged(Exception):
    """Its text says how."""


def rank_file(rank: int) -> str:
    return f"rank-{rank}.safetensors"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    step: int
    serial: int
    """Counts the saves of a run, so that of two at one step the later is known."""
    ranks: int
    best: dict[str, Any] | None
    """The best step so far, and its score."""
    files: dict[str, dict[str, Any]]
    """The `bytes` and `sha256` of every file, on whichever machine."""
    here: list[str]
    """The files that were written to this folder."""

    @property
    def identity(self) -> str:
        """The same on all machines that hold parts of one save."""
        return _seal(dataclasses.asdict(self) | {"here": None})

    def write(self, folder: Path) -> None:
        fields = {"format": FORMAT, **dataclasses.asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(fields | {"sha256": _seal(fields)}, indent=1))
        files.flush(folder / MANIFEST)
        files.flush(folder)

    @staticmethod
    def read(folder: Path) -> "Manifest":
        try:
            with (folder / MANIFEST).open("rb") as file:
                fields = json.loads(file.read(_LARGEST))
            version, seal = fields["format"], fields.pop("sha256", None)
            if type(version) is int and version > FORMAT:
                raise ThinwireError(
                    f"{folder} has format {version}, and this thinwire reads format {FORMAT}; "
                    "upgrade thinwire"
                )
            if seal != _seal(fields):
                raise Damaged(f"{MANIFEST} fails its checksum")
            del fields["format"]
            manifest = Manifest(**fields)
            if not {*manifest.files, *manifest.here} <= set(manifest.names):
                raise ValueError
        except OSError as error:
            raise Damaged(f"{MANIFEST}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise Damaged(f"{MANIFEST} is cut short, or is not a manifest") from None
        return manifest

    @property
    def names(self) -> list[str]:
        return [SHARED, *map(rank_file, range(min(self.ranks, len(self.files))))]

    def damage_to(self, path: Path) -> str | None:
        expected = self.files[path.name]
        try:
            with path.open("rb") as file:
                if file.read(len(files.LFS_POINTER)) == files.LFS_POINTER:
                    return f"{path.name} is a Git LFS pointer; run `git lfs pull`"
            if (size := path.stat().st_size) != expected["bytes"]:
                return f"{path.name} has {size:,} bytes, and should have {expected['bytes']:,}"
            intact = files.checksum(path) == expected["sha256"]
        except OSError as error:
            return f"{path.name}: {error.strerror}"
        return None if intact else f"{path.name} fails its checksum"


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": files.checksum(path)}


def _seal(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
