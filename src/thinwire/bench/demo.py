"""Train a stock script over a link, once with each method."""

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from thinwire.bench.compare.outcome import Outcome
from thinwire.bench.compare.plan import Trial
from thinwire.bench.compare.trials import TrialRunner
from thinwire.bench.compare.workloads import Script
from thinwire.bench.links import Host
from thinwire.bench.ranks import agents_on
from thinwire.errors import ThinwireError
from thinwire.sync.methods.spec import families
from thinwire.terminal import plain

SCRIPT = Path(__file__).with_name("demo_script.py")
_WORTH_SHOWING = ("thinwire:", "validation loss")


def train_with_each(
    hosts: Sequence[Host], specs: Sequence[str], steps: int, setting: str
) -> dict[str, Outcome]:
    """All use one optimizer, which is SGD if `dgc` is among them."""
    flags = [f"--steps={steps}", *["--sgd"] * any("dgc" in families(spec) for spec in specs)]
    python, score = [sys.executable, "-P", str(SCRIPT)], re.compile(r"validation loss (\S+)")
    script, runs = Script(python, flags, SCRIPT, score), {}
    print(plain(f"The script is {SCRIPT}, which does not import thinwire."))
    with tempfile.TemporaryDirectory(prefix="thinwire-demo-") as folder:
        for spec in specs:
            print(plain(f"\n{steps} steps with --compress {spec}, over {setting}:"), flush=True)
            trial, agents = Trial(spec, 0, None), agents_on(hosts, [])
            with TrialRunner(script).measured(trial, agents, Path(folder)) as measurements:
                runs[spec] = run = script.read(measurements, Path(folder))
            if run.status != "finished":
                raise ThinwireError(f"{spec} {run.status}: {run.reason}")
            lines = measurements.output.splitlines()
            print(*(plain(line) for line in lines if line.startswith(_WORTH_SHOWING)), sep="\n")
    return runs
