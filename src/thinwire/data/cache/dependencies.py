"""The code and values that a function depends on, as found while its digest is taken."""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thinwire.data.cache.libraries import library_at
from thinwire.errors import UsageError

BULK = 100
"""The members of a longer container are taken for data, and not for settings."""

LONGEST_PATH = 4096
_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "asdict", "attrgetter"}


class Place(NamedTuple):
    """Where a value was found."""

    parent: "Place | None" = None
    name: str = ""
    """An attribute or a key, by which the user's code would have to ask for it."""
    keys: Collection[Any] | None = None
    """For a key, all those of its dictionary."""
    variable: str = ""
    """The one that holds it all, for messages."""
    is_in_a_library: bool = False
    is_in_bulk: bool = False

    def member(self, name: Any, keys: Collection[Any] | None = None) -> "Place":
        if self.is_in_a_library or self.is_in_bulk or not isinstance(name, str):
            return self
        return self if name.startswith("__") else Place(self, name, keys, self.variable)

    def inside_a_library(self) -> "Place":
        return self._replace(is_in_a_library=True)


@dataclass
class Dependencies:
    words: set[str] = field(default_factory=set)
    """The names and strings in the user's code."""
    packages: set[str] = field(default_factory=set)
    texts: list[tuple[Collection[Any], Place]] = field(default_factory=list)
    """Values among which some may name files."""
    open_files: set[str] = field(default_factory=set)
    """Those behind a handle or a memory map."""
    opaque: list[tuple[type, Place]] = field(default_factory=list)
    state_getters: list[Callable[[], Any]] = field(default_factory=list)
    """Each gives something in which the function could keep what it has read."""
    memoized: list[Any] = field(default_factory=list)
    """Functions under `functools.cache`."""
    functions: dict[Any, None] = field(default_factory=dict)
    """The user's own, in the order in which they were found."""

    def note_texts(self, values: Collection[Any], place: Place) -> None:
        if not place.is_in_a_library:
            self.texts.append((values, place))

    def note_container(self, value: Any, place: Place) -> None:
        if isinstance(value, dict | list | set) and not (place.is_in_bulk or place.is_in_a_library):
            self.state_getters.append(lambda: value)

    def refuse_opaque(self) -> None:
        for kind, place in self.opaque:
            if self.is_used(place):
                raise UsageError(
                    f"cached_map cannot tell one {kind.__name__} from another, and there is one in "
                    f"`{place.variable}`. Give a path or plain values, and make the "
                    f"{kind.__name__} from those inside the function; a helper under "
                    "functools.cache does that only once"
                )

    def is_used(self, place: Place | None) -> bool:
        """False for `args.output`, if the code has all of `args` but never spells `output`."""
        if place is None or not _ANY_ATTRIBUTE.isdisjoint(self.words):
            return True
        is_by_variable = place.keys is not None and self.words.isdisjoint(place.keys)
        is_asked_for = not place.name or place.name in self.words or is_by_variable
        return is_asked_for and self.is_used(place.parent)

    def names(self) -> set[str]:
        """The texts that could be paths."""
        names = {n for texts, at in self.texts if self.is_used(at) for n in as_paths(texts)}
        if not self.words.isdisjoint(("import_module", "__import__")):  # It could be any of them.
            modules = (getattr(each, "__dict__", {}) for each in list(sys.modules.values()))
            names.update(as_paths(each.get("__file__") for each in modules))
        return {name for name in names if not library_at(name)}

    def snapshot(self) -> list[Any]:
        """Objects that are replaced, or change in number, when the function keeps something."""
        found: list[Any] = [each.cache_info().misses for each in self.memoized]
        for getter in self.state_getters:
            found.append(value := getter())
            if isinstance(value, Mapping | list | set):
                found.append(len(value))
                if len(value) <= BULK:
                    found += value.values() if isinstance(value, Mapping) else value
        return found


def is_same_snapshot(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(
        old is new or (type(old) is type(new) is int and old == new)
        for old, new in zip(before, after, strict=True)
    )


def as_paths(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str | os.PathLike) and 0 < len(os.fspath(value)) < LONGEST_PATH:
            yield os.path.expanduser(os.fsdecode(value))  # noqa: PTH111 - It keeps a last slash.
