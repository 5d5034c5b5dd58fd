"""Gather the facts, then let every check judge them."""

import dataclasses
import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from thinwire.diagnose.causes import CAUSES, NO_FAILURE
from thinwire.diagnose.compat import with_compat_advice
from thinwire.diagnose.doctor import hardware_checks, trials
from thinwire.diagnose.doctor.children import Outcome
from thinwire.diagnose.doctor.environment import Environment, examine_environment
from thinwire.diagnose.doctor.limit_checks import check_limits
from thinwire.diagnose.doctor.machine import Machine, examine_machine, spell_version
from thinwire.diagnose.doctor.package_checks import check_packages
from thinwire.diagnose.doctor.project import Project, examine_project
from thinwire.diagnose.doctor.project_checks import check_project, neighbours
from thinwire.diagnose.doctor.wheels import reinstall
from thinwire.diagnose.finding import Diagnosis, Finding
from thinwire.diagnose.installing import advice_on_missing
from thinwire.errors import UsageError


def examine(
    script: Path | None, python: str | None, deadline: float, root: Path = Path("/")
) -> Diagnosis:
    project = examine_project(script) if script else None
    names = (
        {each.module.partition(".")[0] for each in project.imports} | neighbours(project)
        if project
        else set()
    )
    with ThreadPoolExecutor() as pool:
        machine = pool.submit(examine_machine, root)
        environment = examine_environment(_interpreter(python), names, deadline)
        outcomes = trials.run_trials(environment, deadline)
    findings = judge(machine.result(), environment, outcomes, project)
    return Diagnosis.of([*findings, *([] if python else _other_environment(environment))])


def judge(
    machine: Machine,
    environment: Environment,
    outcomes: Mapping[str, Outcome],
    project: Project | None = None,
) -> list[Finding]:
    fix = reinstall(machine, environment)
    tried = list(trials.check_trials(outcomes, fix))
    if "numpy" not in environment.modules:  # Old torch reports an absent NumPy as a broken one.
        advice = advice_on_missing("numpy", environment.python)
        tried = [
            Finding.of("missing-module", each.evidence, fix=advice)
            if each.id == "numpy-abi-mismatch"
            else each
            for each in tried
        ]
    counted = outcomes.get(trials.COUNT.label)
    devices = (
        counted.result if counted and counted.result else {"capabilities": [], "architectures": []}
    )
    findings = _merged(
        [
            # A hang is certain, where the checks only offer reasons for it.
            *(finding for finding in tried if finding.id == "import-hang"),
            *hardware_checks.check_hardware(machine, environment),
            *hardware_checks.check_architectures(
                list(map(tuple, devices["capabilities"])), devices["architectures"], fix
            ),
            *check_packages(machine, environment),
            *(check_project(machine, environment, project) if project else ()),
            *check_limits(machine),
        ],
        [finding for finding in tried if finding.id != "import-hang"],
    )
    imported = [f"{each.module} {each.line.text}" for each in project.imports] if project else []
    findings = [with_compat_advice(finding, imported) for finding in findings]
    build = environment.builds.get("torch")
    unseen = (
        build
        and build.flavour == "cuda"
        and machine.nvidia_devices
        and counted
        and not devices["capabilities"]
    )
    if unseen and all(finding.severity == "note" for finding in findings):
        seen = [hardware_checks.describe_gpus(machine), "torch.cuda.is_available() is False"]
        findings.append(Finding.of("gpu-not-visible", seen))
    if all(finding.severity == "note" for finding in findings):
        findings.insert(0, _all_clear(machine, environment, outcomes, project))
    return findings


def _merged(checked: list[Finding], tried: Iterable[Finding]) -> list[Finding]:
    """A trial that fails as a check foretold confirms that finding, and makes no new one."""
    findings = list(checked)
    for trial in tried:
        causes = (
            at
            for at, each in enumerate(findings)
            if trial.id in (each.id, *CAUSES[each.id].explains)
        )
        if (at := next(causes, None)) is None:
            findings.append(trial)
        elif not set(trial.evidence[1:2]) <= set(findings[at].evidence):
            severity = "error" if trial.severity == "error" else findings[at].severity
            evidence = (*findings[at].evidence, *trial.evidence[:2])
            findings[at] = dataclasses.replace(findings[at], severity=severity, evidence=evidence)
    return findings


def _all_clear(
    machine: Machine,
    environment: Environment,
    outcomes: Mapping[str, Outcome],
    project: Project | None,
) -> Finding:
    build = environment.builds.get("torch")
    seen = [
        f"Python {spell_version(environment.version)} at {environment.python}",
        *([f"torch {hardware_checks.describe_build(build)}"] if build else []),
        hardware_checks.describe_gpus(machine),
        f"{len(outcomes)} trials of torch passed, in child processes",
        *([f"{project.script}: all {len(project.imports)} imports were found"] if project else []),
    ]
    script = shlex.quote(str(project.script)) if project else "SCRIPT"
    fix = f"start the job under supervision:\n  thinwire run -n 2 {script}"
    return Finding.of(NO_FAILURE, seen, severity="note", headline="no problem was found", fix=fix)


def _interpreter(choice: str | None) -> str:
    if choice is None:
        return sys.executable
    path = Path(choice).expanduser()
    path = path / "bin/python" if path.is_dir() else path
    found = shutil.which(path.absolute() if path.exists() else choice)
    if not found:
        raise UsageError(
            f"--python {choice} is not a Python that can be run, or an environment's folder"
        )
    return str(Path(found).absolute())  # Not resolved: a virtual environment's python is a link.


def _other_environment(environment: Environment) -> Iterator[Finding]:
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        if not (active := os.environ.get(variable)):
            continue
        if Path(active).resolve() != environment.prefix.resolve():
            yield Finding.of(
                "other-environment",
                [f"{variable} is {active}", f"thinwire examined its own, {environment.prefix}"],
                severity="note",
                fix="examine the active one:\n"
                f"  thinwire doctor --python {shlex.quote(active + '/bin/python')}",
            )
        return  # A virtual environment on top of conda's is the one that counts.
