"""Judge whether the installed packages fit one another."""

import operator
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from thinwire.diagnose.doctor.environment import Environment, Package
from thinwire.diagnose.doctor.hardware_checks import describe_build
from thinwire.diagnose.doctor.machine import Machine, Version, parse_version, spell_version
from thinwire.diagnose.doctor.wheels import reinstall
from thinwire.diagnose.finding import Finding

_COMPARISONS = {
    "==": operator.eq,
    "": operator.eq,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_COMPILED_PARTS = {
    "horovod": ("torch/**/*mpi_lib*.so", "HOROVOD_WITH_PYTORCH=1 "),
    "detectron2": ("_C*.so", ""),
}


def check_packages(machine: Machine, environment: Environment) -> Iterator[Finding]:
    fix = reinstall(machine, environment)
    torch = environment.modules.get("torch")
    if torch is None or torch.origin in (None, "namespace"):
        seen = [f"{environment.python} finds no torch in {environment.prefix}"]
        yield Finding.of("missing-module", seen, headline="torch is not installed", fix=fix)
        return
    for library, needer in list(environment.unresolved.items())[:1]:
        seen = [
            f"{needer} needs {library}",
            f"not found: {', '.join(list(environment.unresolved)[:6])}",
        ]
        yield Finding.of(
            "missing-shared-library", seen, fix=f"add their folder to LD_LIBRARY_PATH, or {fix}"
        )
    yield from _companions(environment, fix)
    yield from _conda(environment, fix)
    yield from _numpy(environment)
    yield from _extensions(environment)


def _companions(environment: Environment, fix: str) -> Iterator[Finding]:
    if not (torch := environment.builds.get("torch")):
        return
    seen = f"torch is {describe_build(torch)}"
    for name, (package, *_) in environment.packages.items():
        build, wanted = environment.builds.get(name), _requirement(package, "torch", "pytorch")
        if name == "torch":
            continue
        if wanted and not _satisfies(parse_version(torch.version), wanted):
            line = f"{name} {package.version}, from {package.source}, needs torch {wanted}"
            if build:
                yield Finding.of("torch-abi-mismatch", [seen, line], fix=fix)
            else:
                advice = f"install a release of {name} for this torch, or the torch that it needs"
                yield Finding.of(
                    "package-version-mismatch",
                    [seen, line],
                    severity="warning",
                    inference="",
                    fix=advice,
                )
        elif (
            build
            and "+" in build.version
            and (build.flavour, build.runtime[:1]) != (torch.flavour, torch.runtime[:1])
        ):
            yield Finding.of(
                "torch-abi-mismatch", [seen, f"{name} is {describe_build(build)}"], fix=fix
            )
        elif not build and (
            match := re.search(r"\+.*?(?:torch(\d+)\.(\d+)|pt(\d)(\d+))", package.version)
        ):
            built_for = tuple(int(part) for part in match.groups() if part)
            if built_for != parse_version(torch.version)[:2]:
                yield Finding.of("torch-abi-mismatch", [seen, f"{name} is {package.version}"])


def _conda(environment: Environment, fix: str) -> Iterator[Finding]:
    """Conda packages name their CUDA in their name or build, as magma-cuda80 does."""
    torch = environment.builds.get("torch")
    cudas = {f"torch {torch.version}": torch.runtime} if torch and torch.flavour == "cuda" else {}
    for name, packages in environment.packages.items() if cudas else ():
        for package in (each for each in packages if each.source == "conda"):
            # Pip's wheels bring their own runtime, so conda's matters only to conda's torch.
            is_runtime = name in ("cudatoolkit", "pytorch-cuda") and _is_from_conda(
                environment, "torch"
            )
            match = re.search(r"cu(?:da)?(\d+)\.?(\d)(?!\d)", f"{name} {package.build}")
            if is_runtime:
                cudas[f"{name} {package.version}"] = parse_version(package.version)[:2]
            elif match and re.search(r"torch|magma|nccl|cudnn|^cuda\d", name):
                cudas[f"{name} {package.version} {package.build}"] = (int(match[1]), int(match[2]))
    if len({_family(version) for version in cudas.values()}) > 1:
        seen = [f"{name} is for CUDA {spell_version(version)}" for name, version in cudas.items()]
        headline = "packages were built for different CUDA versions"
        yield Finding.of(
            "package-version-mismatch",
            seen,
            headline=headline,
            inference="such a mix can hang or crash as torch starts",
            fix=fix,
        )
    copies = environment.packages.get("torch", [])
    if len({parse_version(copy.version)[:2] for copy in copies}) > 1:
        seen = [f"torch {copy.version}, from {copy.source}" for copy in copies]
        headline = "more than one torch is installed"
        yield Finding.of(
            "package-version-mismatch",
            seen,
            severity="warning",
            headline=headline,
            inference="their files may be mixed",
            fix=fix,
        )


def _numpy(environment: Environment) -> Iterator[Finding]:
    torch, numpy = environment.builds.get("torch"), environment.packages.get("numpy")
    if (
        torch
        and numpy
        and parse_version(torch.version) < (2, 3)
        and parse_version(numpy[0].version) >= (2,)
    ):
        seen = [
            f"torch is {torch.version}, and NumPy is {numpy[0].version}",
            "torch supports NumPy 2 from 2.3 on",
        ]
        fix = (
            "upgrade torch, or go back to NumPy 1:\n"
            f"  {shlex.quote(environment.python)} -m pip install 'numpy<2'"
        )
        yield Finding.of("numpy-abi-mismatch", seen, inference="", fix=fix)


def _extensions(environment: Environment) -> Iterator[Finding]:
    for name, (pattern, settings) in _COMPILED_PARTS.items():
        folders: list[Path] = (
            environment.modules[name].folders if name in environment.modules else []
        )
        if folders and not any(file for folder in folders for file in folder.glob(pattern)):
            flags = "--force-reinstall --no-deps --no-build-isolation --no-cache-dir"
            command = f"{settings}{shlex.quote(environment.python)} -m pip install {flags}"
            source = name if name in environment.packages and settings else "ITS_SOURCE_FOLDER"
            yield Finding.of(
                "extension-not-built",
                [f"{folders[0]} has no {pattern.rpartition('/')[2]}"],
                headline=f"{name}'s torch extension was not built",
                fix=f"build it again, now that torch is installed:\n  {command} {source}",
            )


def _is_from_conda(environment: Environment, name: str) -> bool:
    return any(package.source == "conda" for package in environment.packages.get(name, ()))


def _family(cuda: Version) -> Version:
    """From CUDA 11 on, minor releases are compatible."""
    return cuda[:1] if cuda >= (11,) else cuda


def _requirement(package: Package, *names: str) -> str:
    for line in package.requires:
        match = re.match(r"([\w.-]+) *\(?([^ )]*)", re.sub(r"(?<=[,=<>]) +", "", line))
        if match and match[1].lower() in names:
            return match[2]
    return ""


def _satisfies(version: Version, specifiers: str) -> bool:
    """Release numbers only. What it cannot read, it lets pass."""
    for specifier in specifiers.split(","):
        match = re.fullmatch(r"(==|>=|<=|>|<|)(\d[\d.]*?)(\.?\*|[a-z+].*)?", specifier)
        if match:
            bound = parse_version(match[2])
            width = len(bound) if (match[3] or "").endswith("*") or not match[1] else 3
            if not _COMPARISONS[match[1]]((*version, 0, 0)[:width], (*bound, 0, 0)[:width]):
                return False
    return True
