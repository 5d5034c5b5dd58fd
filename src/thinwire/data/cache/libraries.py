"""Tell installed code from the user's own. Ranks import this before torch, so it must not."""

import functools
import hashlib
import os
import re
import sys
from pathlib import Path

from thinwire.basics.files import checksum

THINWIRE = str(Path(__file__).parents[2])
STANDARD = str(Path(os.__file__).parent)

_INSTALLED = re.compile(r".*/(?:site|dist)-packages(?:/[^/]+|$)")
_READ_THROUGH_PYTHON = {"numpy", "PIL", "thinwire", "torch", "tqdm", "yaml"}
_READ_BY_THEMSELVES = {"ctypes", "dbm", "multiprocessing", "shelve", "subprocess"}


def library_at(path: str) -> str | None:
    """The file or folder of the installed package that holds `path`, if one does."""
    if f"{path}/".startswith(f"{THINWIRE}/"):
        return THINWIRE
    if match := _INSTALLED.match(path):
        return match[0]
    return STANDARD if f"{path}/".startswith((f"{STANDARD}/", "<frozen ")) else None


def may_read_unseen(package: str) -> bool:
    """Whether it may open files from compiled code or another process, which no hook reports."""
    is_known = package in sys.stdlib_module_names or package in _READ_THROUGH_PYTHON
    return package in _READ_BY_THEMSELVES or not is_known


def thinwire_digest() -> str:
    """Of its source, since a checkout changes while its version does not."""
    total = hashlib.sha256()
    for file in sorted(Path(THINWIRE).rglob("*.py")):
        total.update(file.read_bytes())
    return total.hexdigest()[:16]


@functools.cache
def source_digest(file: str) -> str:
    """Of a module as it was when first asked for. A built-in or zipped one has none."""
    return checksum(Path(file)) if Path(file).is_file() else ""


@functools.cache
def release_of(package: str) -> list[str]:
    """The versions of what installed a top-level package, and of all which that requires."""
    from importlib import metadata  # Here, since it would slow the start of every rank.

    if package in sys.stdlib_module_names:
        return []
    if package == "thinwire":
        return [thinwire_digest()]
    has_own_name = any(metadata.distributions(name=package))
    waiting = [package] if has_own_name else list(_distributions().get(package, ()))
    found: dict[str, str] = {}
    while waiting:
        if (name := waiting.pop()) not in found and (each := _described(name)):
            found[name] = each[0]
            waiting += each[1]
    return sorted(found.values())


@functools.cache
def _distributions() -> dict[str, list[str]]:
    from importlib import metadata

    return dict(metadata.packages_distributions())


@functools.cache
def _described(name: str) -> tuple[str, list[str]] | None:
    """Its version, with the commit that it was built from, and the names that it requires."""
    from importlib import metadata

    for each in metadata.distributions(name=name):
        facts = each.metadata
        needs = [line for line in facts.get_all("Requires-Dist", []) if "extra ==" not in line]
        version = f"{name} {facts['Version']} {each.read_text('direct_url.json')}"
        return version, [re.split(r"[^\w.-]", line)[0] for line in needs]
    return None
