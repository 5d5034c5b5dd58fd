"""The paths that watched code has written, which are its outputs and not its inputs."""

import os
from collections.abc import Iterable, Iterator

from thinwire.data.cache.fingerprints import Kind


class Writes:
    def __init__(self) -> None:
        self.paths: set[str] = set()
        self._replaced: set[str] = set()
        self._with_parents: set[str] = set()

    def note(self, kind: Kind, name: str) -> bool:
        """Takes each access in turn. True if it is a look at something from outside."""
        if kind in (Kind.REPLACED, Kind.ALTERED):
            self.paths.add(path := absolute(name))
            self._with_parents.update(_upwards(path))
            if kind is Kind.REPLACED:
                self._replaced.add(path)
            return False
        return not (kind.is_of_a_path and self._replaced) or self._replaced.isdisjoint(
            _upwards(absolute(name))
        )

    def touch(self, name: str) -> bool:
        """Whether it was written, or is a folder below which something was."""
        return bool(self.paths) and absolute(name) in self._with_parents

    def among(self, inputs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        return [what for what in inputs if self.touch(what[1])] if self.paths else []


def absolute(name: str) -> str:
    return os.path.abspath(name)  # noqa: PTH100 - Unlike resolve(), it asks the disk nothing.


def _upwards(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
