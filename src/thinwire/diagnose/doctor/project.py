"""Facts about a script and the project around it, read without running any of it."""

import ast
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard

from thinwire.diagnose.logs.reading import Unreadable, blocks
from thinwire.errors import UsageError

MAX_BYTES = 2 * 2**20
_MOST_FILES = 300
_EDITS_PATH = re.compile(rb"sys\.path(\.(insert|append|extend)|\[|\s*\+?=)|addsitedir")
_LONGEST_NAME = 200
_ALWAYS_SPAWN = ("spawn", "start_processes")


@dataclass(frozen=True)
class Line:
    file: Path
    number: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.text.strip()[:160]}"


@dataclass(frozen=True)
class Import:
    module: str
    line: Line


@dataclass(kw_only=True)
class Project:
    script: Path
    imports: list[Import] = field(default_factory=list)
    """Those sure to run: at the top level of the script, or of local modules that it imports."""
    edits_path: bool = False
    unguarded: Line | None = None
    """Where the script's top level starts processes."""
    spawns: bool = False
    unparsed: list[Line] = field(default_factory=list)
    empty_submodules: list[Path] = field(default_factory=list)
    requirements: list[Line] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.script.resolve().parent if self.script.is_symlink() else self.script.parent

    @property
    def imported_names(self) -> set[str]:
        return {each.module.partition(".")[0] for each in self.imports}

    @property
    def local_names(self) -> set[str]:
        """Of modules beside the script, which come first on its import path."""
        packages = (file.parent for file in self.folder.glob("*/__init__.py"))
        names = (entry.stem for entry in (*self.folder.glob("*.py"), *packages))
        return {name for name in names if name.isidentifier() and name[:2] != "__"}


def examine_project(script: Path) -> Project:
    if not script.is_file():
        raise UsageError(f"there is no file {str(script)!r}; give the script that you train with")
    if script.stat().st_size > MAX_BYTES:
        raise UsageError(f"{script} is over {MAX_BYTES >> 20} MiB, which is too large for a script")
    project, queue = Project(script=script), [script]
    for file in queue:
        if len(queue) <= _MOST_FILES and (parsed := _parse(file, project)):
            queue += [each for each in _note_imports(file, *parsed, project) if each not in queue]
            if file == script:
                _note_processes(*parsed, project)
    root = _repository_root(project.folder)
    project.empty_submodules = _empty_submodules(root)
    for folder in dict.fromkeys(each.resolve() for each in (project.folder, root)):
        for file in sorted([*folder.glob("requirements*.txt"), *folder.glob("requirements/*.txt")]):
            lines = enumerate(_decoded_text(file).splitlines(), 1)
            project.requirements += [Line(file, n, re.sub(r"(^|\s)#.*", "", t)) for n, t in lines]
    return project


def locate(folders: Sequence[Path], name: str) -> Path | None:
    """As Python chooses: a package, then a module, and last a bare folder."""
    if len(name.encode()) > _LONGEST_NAME:
        return None
    for folder in folders:
        if (folder / name / "__init__.py").is_file():
            return folder / name
        modules = [folder / f"{name}{suffix}" for suffix in (".py", ".so", ".pyc")]
        for file in (*modules, *folder.glob(f"{name}.*.so")):
            if file.is_file():
                return file
    return next((folder / name for folder in folders if (folder / name).is_dir()), None)


def _parse(file: Path, project: Project) -> tuple[ast.Module, list[str]] | None:
    try:
        source = file.read_bytes() if file.stat().st_size <= MAX_BYTES else b""
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, OSError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        project.unparsed.append(Line(file, getattr(error, "lineno", None) or 1, reason))
        return None
    lines = [line.decode("utf-8-sig", "replace") for line in source.splitlines()]
    project.edits_path |= bool(_EDITS_PATH.search(source))
    return tree, lines


def _note_imports(
    file: Path, tree: ast.Module, lines: list[str], project: Project
) -> Iterator[Path]:
    """Yield the local files that they load."""
    guards = [node for node in tree.body if file == project.script and _is_main_guard(node)]
    guarded = [node for guard in guards for node in guard.body]
    parents = file.resolve().parents
    for node in (*tree.body, *guarded):
        if isinstance(node, ast.Import):
            modules, names, level = [alias.name for alias in node.names], [], 0
        elif isinstance(node, ast.ImportFrom):
            modules, names = [node.module or ""], [alias.name for alias in node.names]
            level = node.level
        else:
            continue
        base = parents[min(level, len(parents)) - 1] if level else project.folder
        line = Line(file, node.lineno, lines[node.lineno - 1])
        for module in modules:
            if not level:
                project.imports.append(Import(module, line))
            for dotted in (module, *(f"{module}.{name}" for name in names if name != "*")):
                yield from _local_files(base, dotted)


def _local_files(place: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        if not place.is_dir() or not (found := locate([place], part)):
            return
        place = found
        source = place / "__init__.py" if place.is_dir() else place
        if source.suffix == ".py" and source.is_file():
            yield source


def _is_main_guard(node: ast.stmt) -> TypeGuard[ast.If]:
    names = ast.walk(node.test) if isinstance(node, ast.If) else ()
    return any(isinstance(name, ast.Name) and name.id == "__name__" for name in names)


def _note_processes(tree: ast.Module, lines: list[str], project: Project) -> None:
    definitions = {
        node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    project.spawns = any(
        re.search(r"""(_method|_context)\b.*['"](spawn|forkserver)""", line) for line in lines
    )
    running: list[ast.AST] = [node for node in tree.body if not _is_main_guard(node)]
    is_guarded, seen = len(running) < len(tree.body), 0
    while seen < len(running) and not project.unguarded:
        node, seen = running[seen], seen + 1
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            continue  # It runs only if something calls it.
        running += ast.iter_child_nodes(node)
        if not isinstance(node, ast.Call):
            continue
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if isinstance(node.func, ast.Name) and name in definitions:
            running += definitions.pop(name).body
        # Making a loader starts nothing, so a script with a guard may well iterate it there.
        elif _starts_processes(name, node) and not (name == "DataLoader" and is_guarded):
            project.unguarded = Line(project.script, node.lineno, lines[node.lineno - 1])
            project.spawns |= name in _ALWAYS_SPAWN


def _starts_processes(name: str, call: ast.Call) -> bool:
    if name == "DataLoader":
        counts = [each.value for each in call.keywords if each.arg == "num_workers"]
        return any(getattr(count, "value", None) != 0 for count in counts)
    is_process = name == "Process" and bool(call.keywords)  # psutil's takes none.
    return is_process or name in (*_ALWAYS_SPAWN, "Pool", "ProcessPoolExecutor")


def _repository_root(folder: Path) -> Path:
    for each in (folder.resolve(), *folder.resolve().parents):
        if (each / ".git").exists() or (each / ".gitmodules").exists():
            return each
    return folder


def _empty_submodules(root: Path) -> list[Path]:
    listed = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", _decoded_text(root / ".gitmodules"))
    paths = [root / path for path in listed]
    return [path for path in paths if not path.is_dir() or not any(path.glob("[!.]*"))]


def _decoded_text(file: Path) -> str:
    """PowerShell's `pip freeze >` writes UTF-16."""
    try:
        with file.open("rb") as opened:
            return b"".join(itertools.islice(blocks(opened, []), 2)).decode(errors="replace")
    except (OSError, Unreadable):
        return ""
