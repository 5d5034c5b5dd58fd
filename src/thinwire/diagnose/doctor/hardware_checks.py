"""Judge torch's build against the hardware, its driver, and the variables that hide GPUs."""

import re
from collections.abc import Iterator, Sequence

from thinwire.diagnose.doctor.environment import Build, Environment
from thinwire.diagnose.doctor.machine import Machine, Version, spell_version
from thinwire.diagnose.doctor.wheels import cuda_can_target, least_driver, reinstall
from thinwire.diagnose.finding import Finding, Severity

_MAKERS = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel", "apple": "Apple"}
_NEEDS = {"cuda": "nvidia", "rocm": "amd", "xpu": "intel"}


def check_hardware(machine: Machine, environment: Environment) -> Iterator[Finding]:
    if build := environment.builds.get("torch"):
        fix = reinstall(machine, environment)
        yield from _flavour(machine, build, fix)
        if build.flavour == "cuda" and "nvidia" in machine.vendors:
            yield from _nvidia(machine, build, fix)
        if build.flavour == "rocm" and "amd" in machine.vendors and not machine.amd_device:
            seen = (
                "/dev/kfd is missing"
                if machine.amd_device is None
                else "this user cannot open /dev/kfd"
            )
            fix = (
                "load the amdgpu driver; in Docker add `--device /dev/kfd --device /dev/dri`. "
                "Then log in again after:\n  sudo usermod -aG render,video $USER"
            )
            yield Finding.of("gpu-not-visible", [seen], inference="", fix=fix)
    yield from _visibility(machine)


def check_architectures(
    capabilities: Sequence[Version], compiled: Sequence[str], fix: str
) -> Iterator[Finding]:
    """Against the list that a working torch gives of itself."""
    targets = [
        match.groups() for each in compiled if (match := re.match(r"(sm|compute)_(\d+)(\d)", each))
    ]
    for capability in sorted(set(capabilities)) if targets else ():
        # Binary code runs within its generation, and PTX is compiled for any later one.
        if not any(
            (int(major), int(minor)) <= capability
            and (kind == "compute" or int(major) == capability[0])
            for kind, major, minor in targets
        ):
            seen = [
                f"a GPU has capability {spell_version(capability)}",
                f"torch has code for {' '.join(compiled)}",
            ]
            yield Finding.of("gpu-arch-unsupported", seen, inference="", fix=fix)


def describe_build(build: Build) -> str:
    target = {"cpu": "the CPU only", "cuda": "CUDA", "rocm": "ROCm (AMD)", "xpu": "Intel GPUs"}[
        build.flavour
    ]
    return f"{build.version}, built for {target} {spell_version(build.runtime)}".rstrip()


def describe_gpus(machine: Machine) -> str:
    makers = " and ".join(_MAKERS[vendor] for vendor in sorted(machine.vendors))
    driver = f", driver {spell_version(machine.nvidia_driver)}" if machine.nvidia_driver else ""
    return f"this machine has {makers} graphics{driver}" if makers else "this machine has no GPU"


def visible_count(value: str, devices: int) -> int:
    """The first entry that is not valid ends the list, and a repeat empties it."""
    if value.startswith(("GPU-", "MIG-")):
        return 1
    chosen: list[int] = []
    for entry in value.split(","):
        match = re.match(r"\s*\+?(\d{1,9})", entry)
        if not match or int(match[1]) >= devices:
            break
        if int(match[1]) in chosen:
            return 0
        chosen.append(int(match[1]))
    return len(chosen)


def _flavour(machine: Machine, build: Build, fix: str) -> Iterator[Finding]:
    seen = [f"torch is {describe_build(build)}", describe_gpus(machine)]
    usable = "nvidia" in machine.vendors or machine.amd_device is not None
    if build.flavour == "cpu":
        if usable:
            # Many CPUs hold an AMD GPU that nobody means to train on.
            severity: Severity = "warning" if "nvidia" in machine.vendors else "note"
            yield Finding.of(
                "cpu-only-build",
                seen,
                severity=severity,
                headline="this torch cannot use the GPU",
                fix=fix,
            )
    elif _NEEDS[build.flavour] in machine.vendors:
        return
    elif build.flavour != "cuda":
        inference = (
            "a requirements file, or a command copied from another machine, chose that wheel"
        )
        yield Finding.of("wrong-gpu-vendor-build", seen, inference=inference, fix=fix)
    elif usable:
        yield Finding.of(
            "wrong-gpu-vendor-build",
            seen,
            severity="warning",
            inference="PyPI's default wheel is the NVIDIA one",
            fix=fix,
        )
    elif machine.wsl and not machine.wsl_gpu:
        fix = (
            "if there is an NVIDIA GPU, install its driver in Windows, not in Linux, and run "
            "`wsl --shutdown`"
        )
        seen = [seen[0], "/usr/lib/wsl/lib has no libcuda"]
        yield Finding.of(
            "gpu-not-visible",
            seen,
            severity="note",
            headline="WSL has no GPU, so torch will use the CPU",
            inference="",
            fix=fix,
        )


def _nvidia(machine: Machine, build: Build, fix: str) -> Iterator[Finding]:
    seen = [f"torch is {describe_build(build)}", describe_gpus(machine)]
    if machine.nvidia_driver is None:
        yield Finding.of(
            "gpu-not-visible",
            [*seen, "no NVIDIA driver is loaded"],
            inference="the driver is not installed, or a kernel update or Secure Boot has disabled "
            "it",
            fix="install NVIDIA's driver and reboot, until `nvidia-smi` lists the GPU",
        )
    elif not machine.nvidia_devices:
        yield Finding.of(
            "gpu-not-visible",
            [*seen, "there is no /dev/nvidia0"],
            inference="this container or job was given no GPU",
        )
    elif machine.nvidia_driver < (least := least_driver(build.runtime)):
        need = f"CUDA {spell_version(build.runtime)} needs driver {spell_version(least)} or later"
        yield Finding.of("driver-too-old", [*seen, need], fix=f"upgrade the driver, or {fix}")
    for capability in sorted(set(machine.capabilities)):
        if build.runtime and not cuda_can_target(build.runtime, capability):
            line = (
                f"a GPU has capability {spell_version(capability)}, which that CUDA does not cover"
            )
            yield Finding.of("gpu-arch-unsupported", [seen[0], line], inference="", fix=fix)


def _visibility(machine: Machine) -> Iterator[Finding]:
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if (value := machine.variables.get(name)) is None:
            continue
        # AMD's GPUs are not counted, so there only a list that is wrong in itself shows.
        devices = (
            64
            if machine.amd_device is not None
            else machine.nvidia_devices
            if name[0] == "C"
            else 0
        )
        hides_all, seen = (
            value.strip() in ("", "-1"),
            [f"{name}={value[:100]!r}", describe_gpus(machine)],
        )
        if not devices and not hides_all:
            inference = "the variable only chooses among GPUs that exist"
            fix = f"train on the CPU, and drop the variable:\n  unset {name}"
            yield Finding.of(
                "gpu-not-visible",
                seen,
                severity="warning",
                headline=f"{name} names a GPU, but there is none to use",
                inference=inference,
                fix=fix,
            )
        elif devices and not visible_count(value, devices):
            fix = f"number GPUs from 0, without repeats, or show them all:\n  unset {name}"
            yield Finding.of(
                "gpu-not-visible",
                seen,
                severity="warning" if hides_all else "error",
                headline=f"{name} hides every GPU",
                inference="",
                fix=fix,
            )
