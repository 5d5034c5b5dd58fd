"""Train the text recipe over a link, once with each method."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from thinwire.bench.compare.outcome import Outcome
from thinwire.bench.compare.plan import Trial
from thinwire.bench.compare.trials import TrialRunner
from thinwire.bench.compare.workloads import Recipe
from thinwire.bench.links import Host
from thinwire.errors import ThinwireError
from thinwire.recipes.options import Training
from thinwire.sync.methods.spec import families
from thinwire.terminal import plain


def train_text(
    hosts: Sequence[Host], specs: Sequence[str], steps: int, setting: str
) -> dict[str, Outcome]:
    """All use one optimizer, which is SGD if `dgc` is among them."""
    optimizer = "sgd" if any("dgc" in families(spec) for spec in specs) else "adamw"
    flags = [f"--steps={steps}", f"--evaluate-every={steps}", f"--optimizer={optimizer}"]
    runner, runs = TrialRunner(Recipe("text", flags), shows_output=True), {}
    with tempfile.TemporaryDirectory(prefix="thinwire-demo-") as folder:
        for spec in specs:
            print(plain(f"\n{spec}, over {setting}:"), flush=True)
            trial = Trial(spec, Training.seed, None)
            runs[spec] = run = runner.run_on(hosts, [], trial, Path(folder))
            if run.status != "finished":
                raise ThinwireError(f"{spec} {run.status}: {run.reason}")
    return runs
