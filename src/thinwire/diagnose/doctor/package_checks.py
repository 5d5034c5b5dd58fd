"""Judge whether the installed packages fit one another."""

import operator
import re
from collections.abc import Iterator

from thinwire.diagnose.doctor.environment import Build, Environment, Package
from thinwire.diagnose.doctor.hardware_checks import describe_build
from thinwire.diagnose.doctor.machine import Version, parse_version, spell_version
from thinwire.diagnose.finding import Finding, warning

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


def check_packages(environment: Environment, fix: str) -> Iterator[Finding]:
    torch = environment.modules.get("torch")
    if torch is None or torch.origin in (None, "namespace"):
        seen = [f"{environment.python} finds no torch in {environment.prefix}"]
        yield Finding.of("missing-module", seen, headline="torch is not installed", fix=fix)
        return
    if missing := list(environment.unresolved):
        needer = environment.unresolved[missing[0]]
        seen = [f"{needer} needs {missing[0]}", f"not found: {', '.join(missing[:6])}"]
        advice = f"add their folder to LD_LIBRARY_PATH, or {fix}"
        yield Finding.of("missing-shared-library", seen, fix=advice)
    if build := environment.builds.get("torch"):
        yield from _dependants(environment, build, fix)
        yield from _mixed_cudas(environment, build, fix)
    yield from _several_torches(environment, fix)
    if build:
        yield from _numpy(environment, build)
    yield from _extensions(environment)


def _dependants(environment: Environment, torch: Build, fix: str) -> Iterator[Finding]:
    seen, version = f"torch is {describe_build(torch)}", parse_version(torch.version)
    for name, (package, *_) in environment.packages.items():
        if name == "torch":
            continue
        build, wanted = environment.builds.get(name), _required_torch(package)
        if wanted and not _satisfies(version, wanted):
            line = f"{name} {package.version}, from {package.source}, needs torch {wanted}"
            if build:
                yield Finding.of("torch-abi-mismatch", [seen, line], fix=fix)
            else:
                advice = f"install a release of {name} for this torch, or the torch that it needs"
                yield warning("package-version-mismatch", [seen, line], inference="", fix=advice)
        elif build:
            differs = (build.flavour, build.runtime[:1]) != (torch.flavour, torch.runtime[:1])
            if "+" in build.version and differs:
                line = f"{name} is {describe_build(build)}"
                yield Finding.of("torch-abi-mismatch", [seen, line], fix=fix)
        elif match := re.search(r"\+.*?(?:torch(\d+)\.(\d+)|pt(\d)(\d+))", package.version):
            built_for = tuple(int(part) for part in match.groups() if part)
            if built_for != version[:2]:
                yield Finding.of("torch-abi-mismatch", [seen, f"{name} is {package.version}"])


def _mixed_cudas(environment: Environment, torch: Build, fix: str) -> Iterator[Finding]:
    """Conda packages name their CUDA in their name or build, as magma-cuda80 does."""
    if torch.flavour != "cuda":
        return
    cudas = {f"torch {torch.version}": torch.runtime}
    for name, packages in environment.packages.items():
        for package in (each for each in packages if each.source == "conda"):
            match = re.search(r"cu(?:da)?(\d+)\.?(\d)(?!\d)", f"{name} {package.build}")
            # Pip's wheels bring their own runtime, so conda's matters only to conda's torch.
            if name in ("cudatoolkit", "pytorch-cuda") and environment.has_conda_torch:
                cudas[f"{name} {package.version}"] = parse_version(package.version)[:2]
            elif match and re.search(r"torch|magma|nccl|cudnn|^cuda\d", name):
                cudas[f"{name} {package.version} {package.build}"] = (int(match[1]), int(match[2]))
    # From CUDA 11 on, minor releases are compatible.
    if len({cuda[:1] if cuda >= (11,) else cuda for cuda in cudas.values()}) > 1:
        headline = "packages were built for different CUDA versions"
        seen = [f"{name} is for CUDA {spell_version(version)}" for name, version in cudas.items()]
        why = "such a mix can hang or crash as torch starts"
        yield Finding.of(
            "package-version-mismatch", seen, headline=headline, inference=why, fix=fix
        )


def _several_torches(environment: Environment, fix: str) -> Iterator[Finding]:
    copies = environment.packages.get("torch", [])
    if len({parse_version(copy.version)[:2] for copy in copies}) > 1:
        headline, why = "more than one torch is installed", "their files may be mixed"
        seen = [f"torch {copy.version}, from {copy.source}" for copy in copies]
        yield warning("package-version-mismatch", seen, headline=headline, inference=why, fix=fix)


def _numpy(environment: Environment, torch: Build) -> Iterator[Finding]:
    numpy = environment.packages.get("numpy")
    if numpy and parse_version(torch.version) < (2, 3) and parse_version(numpy[0].version) >= (2,):
        versions = f"torch is {torch.version}, and NumPy is {numpy[0].version}"
        seen = [versions, "torch supports NumPy 2 from 2.3 on"]
        fix = f"upgrade torch, or go back to NumPy 1:\n  {environment.pip} install 'numpy<2'"
        yield Finding.of("numpy-abi-mismatch", seen, inference="", fix=fix)


def _extensions(environment: Environment) -> Iterator[Finding]:
    for name, (pattern, settings) in _COMPILED_PARTS.items():
        folders = environment.modules[name].folders if name in environment.modules else []
        if folders and not any(file for folder in folders for file in folder.glob(pattern)):
            flags = "--force-reinstall --no-deps --no-build-isolation --no-cache-dir"
            command = f"{settings}{environment.pip} install {flags}"
            source = name if name in environment.packages and settings else "ITS_SOURCE_FOLDER"
            yield Finding.of(
                "extension-not-built",
                [f"{folders[0]} has no {pattern.rpartition('/')[2]}"],
                headline=f"{name}'s torch extension was not built",
                fix=f"build it again, now that torch is installed:\n  {command} {source}",
            )


def _required_torch(package: Package) -> str:
    for line in package.requires:
        match = re.match(r"([\w.-]+) *\(?([^ )]*)", re.sub(r"(?<=[,=<>]) +", "", line))
        if match and match[1].lower() in ("torch", "pytorch"):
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
