"""Short texts that change when a file, a folder or a variable does. It must not import torch."""

import enum
import hashlib
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from thinwire.basics.files import checksum

ABSENT, A_FOLDER, SPECIAL = "absent", "a folder", "special"

_LARGEST_HASHED_BYTES = 2**26
_VERSION_FOLDER = re.compile(r".*-[0-9a-f]{16}")
_BY_LAUNCH = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|_|OLDPWD|SHLVL"
    r"|(TORCHELASTIC|THINWIRE|PET|SLURM|OMPI|PMIX?|SSH|TMUX|XDG_SESSION|DBUS|TERM|VSCODE)(_.*)?"
    r"|(GLOO|NCCL)_SOCKET_IFNAME|CUDA_VISIBLE_DEVICES|COLUMNS|LINES|DISPLAY|WINDOWID|STY|HOSTNAME"
)


class Kind(enum.StrEnum):
    """A way to use something outside the process."""

    FILE = "file"
    STATUS = "status"
    """Whether a path exists, and a file's size and times."""
    LINK = "link"
    FOLDER = "folder"
    """The names in it."""
    TREE = "tree"
    """The status of every file below a folder."""
    LIBRARY = "library"
    VARIABLE = "variable"
    ENVIRONMENT = "environment"
    """All the variables at once."""
    WORKING_FOLDER = "working folder"
    REPLACED = "replaced"
    """Made, emptied or removed, so that nothing of what it held is left."""
    ALTERED = "altered"
    HANDED_ON = "handed on"
    """A word of another program's command, which may name a file."""

    @property
    def is_of_a_path(self) -> bool:
        return self not in (Kind.VARIABLE, Kind.ENVIRONMENT, Kind.WORKING_FOLDER)


def differs_by_launch(variable: str) -> bool:
    """Whether it describes the rank, the job or the terminal."""
    return bool(_BY_LAUNCH.fullmatch(variable))


def stamp(path: str) -> str:
    """It has the time of the last change, which unlike that of modification cannot be set back."""
    try:
        facts = os.stat(path)  # noqa: PTH116 - A Path takes longer to make than this call.
    except (OSError, ValueError):
        return ABSENT
    if not stat.S_ISREG(facts.st_mode):
        return A_FOLDER if stat.S_ISDIR(facts.st_mode) else SPECIAL
    return f"{facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns} {facts.st_ino}"


def is_a_file(state: str) -> bool:
    return state[:1].isdecimal()


def changed_at(state: str) -> int:
    """A file's last change in nanoseconds, from its stamp."""
    return int(state.split()[2]) if is_a_file(state) else 0


def names_in(folder: str) -> list[str]:
    try:
        return sorted(set(os.listdir(folder)) - {"__pycache__"})  # noqa: PTH208
    except (OSError, ValueError):
        return []


def stamps_below(folder: str) -> Iterator[tuple[str, str]]:
    """Each visible file with its stamp. Links are followed, but not in circles."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        holds_results = ".lock" in files and _VERSION_FOLDER.fullmatch(parent)
        if (real := os.path.realpath(parent)) in seen or holds_results:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
        for name in sorted(files):
            if name[0] != ".":
                yield f"{parent}/{name}", stamp(f"{parent}/{name}")


def data_folder(text: str) -> str | None:
    """The folder that it names, or from which it would build a path, as "clips/{}.mp4" would.

    None for one such as "." or "/tmp", which is full of other things.
    """
    folder = text if stamp(text) == A_FOLDER else re.split(r"[{%*]", text)[0].rpartition("/")[0]
    is_whole_path = folder != text and Path(text).suffix and not re.search(r"[{%*]", text)
    if is_whole_path or stamp(folder) != A_FOLDER:
        return None
    real = Path(folder).resolve()
    crowded = (Path.cwd(), Path("~").expanduser(), Path(tempfile.gettempdir()), Path("/dev/shm"))
    is_crowded = any(each.resolve().is_relative_to(real) for each in crowded)
    return None if is_crowded or real.parts[1] in ("proc", "sys") else folder


def hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


class Fingerprints:
    """Takes them, and checks earlier ones. It hashes a file again only if its stamp changes."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = dict(environment)
        self._checksums: dict[tuple[str, str], str] = {}

    def take(self, kind: str, name: str) -> str:
        match kind:
            case Kind.FILE:
                return self.with_contents(name, _settled_stamp(name))
            case Kind.STATUS:
                return _settled_stamp(name)
            case Kind.LINK:
                return hashed(os.path.realpath(name))
            case Kind.FOLDER:
                return hashed(names_in(name))
            case Kind.TREE:
                return hashed(list(stamps_below(name)))
            case Kind.LIBRARY:  # Installers share files by hard links, which counts as a change.
                stamps = [(name, stamp(name)), *stamps_below(name)]
                return hashed([(file, state.split()[:2]) for file, state in stamps])
            case Kind.VARIABLE:
                return hashed([name, self._environment.get(name)])
            case Kind.ENVIRONMENT:
                pairs = self._environment.items()
                return hashed(sorted(pair for pair in pairs if not differs_by_launch(pair[0])))
            case Kind.WORKING_FOLDER:
                return hashed(Path.cwd())
        raise ValueError(kind)

    def with_contents(self, path: str, state: str) -> str:
        """A file's stamp and, if it is small enough and still has that stamp, its checksum."""
        if not is_a_file(state) or int(state.split()[0]) > _LARGEST_HASHED_BYTES:
            return state
        if (path, state) not in self._checksums:
            with suppress(OSError):
                total = checksum(Path(path))[:32]
                if stamp(path) == state:
                    self._checksums[path, state] = total
        contents = self._checksums.get((path, state))
        return f"{state}={contents}" if contents else state

    def confirm(self, kind: str, name: str, earlier: str) -> str | None:
        """None if it has changed. A file that was only touched or copied gets a new fingerprint."""
        if kind != Kind.FILE:
            return earlier if self.take(kind, name) == earlier else None
        old_stamp, _, contents = earlier.partition("=")
        if stamp(name) == old_stamp:
            return earlier
        now = self.take(kind, name) if contents else ""
        return now if now.endswith(f"={contents}") else None


def _settled_stamp(path: str) -> str:
    """Waits out the clock's tick, within which a second change would leave the same stamp."""
    changed = changed_at(stamp(path))
    tick = 0.02 if changed % 10**9 else 2
    if 0 <= (age := time.time() - changed / 1e9) < tick:
        time.sleep(tick - age)
    return stamp(path)
