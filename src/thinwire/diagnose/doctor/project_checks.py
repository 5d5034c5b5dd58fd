"""Judge a script against the environment and machine that would run it."""

import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from thinwire.diagnose.advice import FILL_SUBMODULES, advice_on_missing
from thinwire.diagnose.causes import NO_KNOWN_CAUSE
from thinwire.diagnose.doctor.environment import Environment
from thinwire.diagnose.doctor.hardware_checks import describe_gpus
from thinwire.diagnose.doctor.machine import Machine
from thinwire.diagnose.doctor.project import Import, Project, locate
from thinwire.diagnose.doctor.wheels import index_for
from thinwire.diagnose.finding import Finding, warning

_MOST_MISSING = 8
_LOADED_BY_TORCH = {
    *("torch", "numpy", "random", "logging", "types", "typing", "copy", "queue", "enum", "math"),
    *("inspect", "json", "pickle", "platform", "signal", "socket", "string", "threading", "token"),
    *("tokenize", "select", "struct", "numbers", "operator", "functools", "collections", "ast"),
    *("dataclasses", "multiprocessing", "subprocess", "tempfile", "traceback", "warnings", "re"),
}


def check_project(
    machine: Machine, environment: Environment, project: Project
) -> Iterator[Finding]:
    # Only the same Python is sure to refuse it too.
    report = Finding.of if environment.version[:2] == sys.version_info[:2] else warning
    for line in project.unparsed:
        headline = "a file cannot be parsed, so it was not checked"
        fix = "correct it, and save it as UTF-8"
        yield report(NO_KNOWN_CAUSE, [str(line)], headline=headline, fix=fix)
    yield from _shadows(environment, project)
    yield from _missing(environment, project)
    if project.unguarded:
        spawns = project.spawns or "apple" in machine.vendors or environment.version >= (3, 14)
        caveat = "it works under fork, but not on macOS, Windows or Python 3.14"
        yield Finding.of(
            "missing-main-guard",
            [str(project.unguarded), "that runs as the script is imported"],
            severity="error" if spawns else "warning",
            headline="the script starts processes outside a main guard",
            inference="" if spawns else caveat,
        )
    yield from _requirements(machine, project)


def _shadows(environment: Environment, project: Project) -> Iterator[Finding]:
    for name in sorted(project.local_names & (project.imported_names | _LOADED_BY_TORCH)):
        installed, local = environment.modules.get(name), locate([project.folder], name)
        origin = installed.origin if installed else None
        if not local or not origin or origin in ("namespace", "built-in", "frozen"):
            continue
        if project.folder.resolve() in Path(origin).resolve().parents[:2]:
            continue  # It is this very file, through PYTHONPATH or an editable install.
        renamed = local.with_name(f"my_{local.name}")
        yield Finding.of(
            "module-shadowing",
            [f"`import {name}` finds {local}", f"and not {origin}"],
            severity="error" if name in _LOADED_BY_TORCH or local == project.script else "warning",
            fix="rename it, and the imports that mean it:\n"
            f"  mv {shlex.join(map(str, (local, renamed)))}",
        )


def _missing(environment: Environment, project: Project) -> Iterator[Finding]:
    absent = {
        name: each
        for each in reversed(project.imports)
        if (name := _first_absent(each, environment, project))
    }
    absent.pop("torch", None)  # The environment's own check has better advice.
    fetch = f"fetch it:\n  git -C {shlex.quote(str(project.folder))} {FILL_SUBMODULES}"
    unblamed = list(project.empty_submodules)
    for name, statement in list(reversed(absent.items()))[:_MOST_MISSING]:
        empty = [path for path in project.empty_submodules if path.name in name.split(".")]
        unblamed = [path for path in unblamed if path not in empty]
        is_unsure = project.edits_path and not empty
        yield Finding.of(
            "missing-module",
            [str(statement.line), *(f"the git submodule {path} is empty" for path in empty)],
            severity="warning" if is_unsure else "error",
            headline=f"the module {name} is missing",
            inference="unless the project's changes to sys.path supply it" if is_unsure else "",
            fix=fetch if empty else advice_on_missing(name, environment.python),
        )
    if unblamed:
        headline, why = "a git submodule is empty", "the project was cloned without --recursive"
        seen = map(str, unblamed[:_MOST_MISSING])
        yield warning("missing-module", seen, headline=headline, inference=why, fix=fetch)


def _first_absent(statement: Import, environment: Environment, project: Project) -> str | None:
    top, *parts = statement.module.split(".")
    local, installed = locate([project.folder], top), environment.modules.get(top)
    is_bare = local is not None and local.is_dir() and not (local / "__init__.py").exists()
    if local and not (is_bare and installed):
        folders = [local] if local.is_dir() else []
        if is_bare and not parts and not any(local.iterdir()):
            return top
    elif installed:
        is_namespace = installed.origin in (None, "namespace")
        folders = installed.folders + ([local] if local and is_namespace else [])
    else:
        return top
    for depth, part in enumerate(parts, 2):
        if not folders or any(map(_makes_modules_at_run_time, folders)):
            return None
        found = locate(folders, part)
        if found is None or (found.is_dir() and not any(found.iterdir())):
            return ".".join(statement.module.split(".")[:depth])
        folders = [found] if found.is_dir() else []
    return None


def _makes_modules_at_run_time(package: Path) -> bool:
    source = package / "__init__.py"
    text = source.read_bytes() if source.is_file() else b""
    return bool(re.search(rb"sys\.(modules|meta_path)|__path__", text))


def _requirements(machine: Machine, project: Project) -> Iterator[Finding]:
    has_nvidia, has_amd = "nvidia" in machine.vendors, machine.amd_device is not None
    wrong = {
        "rocm": "amd" not in machine.vendors,
        "cpu": has_nvidia,
        "cu": has_amd and not has_nvidia,
    }
    # A file named for a flavour is one of several, to be chosen on purpose.
    flavoured = re.compile("cpu|rocm|amd|cuda|gpu")
    general = [line for line in project.requirements if not flavoured.search(line.file.name)]
    for flavour in (flavour for flavour, is_wrong in wrong.items() if is_wrong):
        pattern = rf"(torch\w*\s*=.*\+|torch.*%2B|pytorch\.org/whl/(nightly/)?){flavour}(?![a-z])"
        if lines := [line for line in general if re.search(pattern, line.text)]:
            index = index_for(machine)
            yield warning(
                "cpu-only-build" if flavour == "cpu" else "wrong-gpu-vendor-build",
                [*map(str, lines[:4]), describe_gpus(machine)],
                headline="a requirements file selects the wrong torch for this machine",
                inference="",
                fix=f"remove the +{flavour} suffix and its index there"
                + (f", and add:\n  --extra-index-url {index}" if index else ""),
            )
