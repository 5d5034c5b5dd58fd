"""Which torch suits a machine, and the commands that install it."""

import shlex

from thinwire.diagnose.doctor.environment import Environment
from thinwire.diagnose.doctor.machine import Machine, Version

_INDEX = "https://download.pytorch.org/whl"
_ROCM = "rocm6.4"

# From CUDA 11 on, any minor release runs on its family's first driver.
_LEAST_DRIVER: dict[Version, Version] = {
    (13,): (580,),
    (12,): (525,),
    (11,): (450, 80, 2),
    (10, 2): (440, 33),
    (10, 1): (418, 39),
    (10, 0): (410, 48),
    (9, 2): (396, 26),
    (9, 1): (390, 46),
    (9, 0): (384, 81),
    (8, 0): (367, 48),
}
# The oldest CUDA whose code runs on each generation, by its first compute capability.
_FIRST_CUDA: dict[Version, Version] = {(7,): (9, 0), (8,): (11, 0), (9,): (11, 8), (10,): (12, 8)}


def least_driver(runtime: Version) -> Version:
    return _LEAST_DRIVER.get(runtime[:1]) or _LEAST_DRIVER.get(runtime[:2], ())


def cuda_can_target(runtime: Version, capability: Version) -> bool:
    first = max((cuda for least, cuda in _FIRST_CUDA.items() if capability >= least), default=())
    dropped = capability < ((7, 5) if runtime >= (13,) else (5,) if runtime >= (12,) else ())
    return runtime >= first and not dropped


def index_for(machine: Machine) -> str | None:
    """None stands for PyPI, whose wheel is the right one on a Mac."""
    if "apple" in machine.vendors:
        return None
    if "nvidia" in machine.vendors:
        for cuda in ((13, 0), (12, 6), (12, 8), (11, 8)):
            driven = (machine.nvidia_driver or (999,)) >= least_driver(cuda)
            if driven and all(cuda_can_target(cuda, each) for each in machine.capabilities):
                return f"{_INDEX}/cu{cuda[0]}{cuda[1]}"
    return f"{_INDEX}/{_ROCM if machine.amd_device is not None else 'cpu'}"


def reinstall(machine: Machine, environment: Environment) -> str:
    """Advice that ends in commands: for this environment, or for a fresh one if it is too old."""
    names, index = " ".join(["torch", *environment.companions]), index_for(machine)
    wanted = f"{names} --index-url {index}" if index else names
    if environment.version < (3, 10):
        return (
            "start afresh, since no current torch installs in this environment:\n"
            "  conda create -y -n fresh -c conda-forge python=3.12 && conda activate fresh\n"
            f"  python -m pip install {wanted}"
        )
    lines = ["install the torch that suits this machine:"]
    if environment.has_conda_torch:
        lines.append(f"  conda remove -y --force -p {shlex.quote(str(environment.prefix))} pytorch")
    if "torch" in environment.modules:
        lines.append(f"  {environment.pip} uninstall -y {names}")
    return "\n".join([*lines, f"  {environment.pip} install {wanted}"])
