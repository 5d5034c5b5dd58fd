"""Try torch for real, in children, and judge how that went."""

import dataclasses
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from thinwire.diagnose.causes import NO_KNOWN_CAUSE, Strength
from thinwire.diagnose.doctor.children import Outcome, Stage, run_stages
from thinwire.diagnose.doctor.environment import Environment
from thinwire.diagnose.explain import scan_text
from thinwire.diagnose.finding import Finding
from thinwire.diagnose.logs.verdict import finding_for, root_clue

IMPORT = Stage("importing torch", "import_torch")
COUNT = Stage("counting devices", "count_devices")
_ALONE = (
    Stage("a forward and backward pass", "train"),
    Stage("passing an array to NumPy", "use_numpy"),
    Stage("pinning memory", "pin_memory"),
    Stage("a loader worker", "load_in_a_worker"),
)
_ALL_REDUCE = "a two-rank all-reduce"
_CURED_BY_REINSTALLING = (
    "wrong-gpu-vendor-build",
    "torch-abi-mismatch",
    "missing-shared-library",
    "gpu-arch-unsupported",
)


def run_trials(environment: Environment, deadline: float) -> dict[str, Outcome]:
    """The passes run beside the all-reduce, so that one's crash does not hide the other."""
    if "torch" not in environment.modules:
        return {}
    companions = [name for name in ("torchvision", "torchaudio") if name in environment.modules]
    imports = [Stage(f"importing {name}", "import_package", name) for name in companions]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        plans = [
            [IMPORT, COUNT, *_ALONE],
            [IMPORT, Stage(_ALL_REDUCE, "all_reduce", (0, f"{folder}/store")), *imports],
            [IMPORT, Stage(_ALL_REDUCE, "all_reduce", (1, f"{folder}/store"))],
        ]
        alone, *ranks = pool.map(
            lambda plan: run_stages(environment.python, plan, deadline, loopback), plans
        )
    if alone[IMPORT.label].status != "passed":
        return alone
    # A rank that raised is the reason that the other hung.
    order = ("passed", "hung", "crashed", "raised")
    both = [rank[_ALL_REDUCE] for rank in ranks if _ALL_REDUCE in rank]
    worst = (
        {_ALL_REDUCE: max(both, key=lambda outcome: order.index(outcome.status))} if both else {}
    )
    return {**alone, **ranks[0], **worst, IMPORT.label: alone[IMPORT.label]}


def check_trials(outcomes: Mapping[str, Outcome], reinstall: str) -> Iterator[Finding]:
    for label, outcome in outcomes.items():
        if outcome.status == "hung":
            yield _hang(label, outcome, reinstall)
        elif finding := _failure(label, outcome):
            is_startup = label in (IMPORT.label, COUNT.label) and finding.id in (
                NO_KNOWN_CAUSE,
                "native-crash",
            )
            cured = is_startup or finding.id in _CURED_BY_REINSTALLING
            yield dataclasses.replace(finding, fix=reinstall) if cured else finding


def _hang(label: str, outcome: Outcome, reinstall: str) -> Finding:
    stack = [f"  {frame}" for frame in outcome.stack if not frame.path.startswith("<")][-5:]
    seen = (
        [f"after {outcome.seconds:.0f} s it was at:", *stack]
        if stack
        else [f"it gave no stack after {outcome.seconds:.0f} s"]
    )
    headline, slow = (
        f"{label} never finished",
        "if this machine is only slow, raise --timeout. Otherwise",
    )
    if label == _ALL_REDUCE:
        inference = "a firewall, VPN or sandbox blocks connections on loopback"
        return Finding.of(
            "network-misconfigured",
            seen,
            headline=headline,
            inference=inference,
            fix=f"{slow} allow them",
        )
    if label.startswith("importing") or label == COUNT.label:
        return Finding.of("import-hang", seen, headline=headline, fix=f"{slow} {reinstall}")
    inference = "a GPU, its driver or a threading library is stuck"
    return Finding.of(
        "rank-stalled", seen, headline=headline, inference=inference, fix=f"{slow} {reinstall}"
    )


def _failure(label: str, outcome: Outcome) -> Finding | None:
    clue = root_clue(scan_text(outcome.output))
    if outcome.status == "passed":
        warns = (
            clue
            and clue.strength == Strength.SIGN
            and clue.cause in ("driver-too-old", "gpu-arch-unsupported", "numpy-abi-mismatch")
        )
        return finding_for(clue, "warning", where=f"{label} warned") if clue and warns else None
    if clue and clue.strength > Strength.ECHO:
        return finding_for(clue, "error", where=f"{label} failed")
    code = outcome.exit_code or 0
    ending = f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else "failed"
    last = outcome.output.decode(errors="replace").strip().splitlines()[-3:]
    return Finding.of("native-crash" if code < 0 else NO_KNOWN_CAUSE, [f"{label} {ending}", *last])
