"""Train the text recipe over a link, and read what it cost."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import thinwire
from thinwire.bench.links import Host
from thinwire.bench.ranks import call_on
from thinwire.recipes.text.corpus import load_corpus
from thinwire.recipes.text.train import Optimizer, TextTraining, train
from thinwire.worker.metrics import latest_values


@dataclass(frozen=True, kw_only=True)
class DemoResult:
    spec: str
    kernels: str
    seconds: float
    """In training steps, without start-up and validation."""
    bytes: int
    """Sent by rank 0: all that crossed its interface, or on loopback its payloads."""
    validation_loss: float


def train_text(hosts: Sequence[Host], spec: str, steps: int, optimizer: Optimizer) -> DemoResult:
    with tempfile.TemporaryDirectory(prefix="thinwire-demo-") as folder:
        before = hosts[0].bytes_sent() or 0
        call_on(hosts, _train, folder, spec, steps, optimizer)
        after, values = hosts[0].bytes_sent(), latest_values(Path(folder))
    return DemoResult(
        spec=spec,
        kernels=values["settings"]["kernels"],
        seconds=values["time/training"],
        bytes=values["wire/bytes_sent"] if after is None else after - before,
        validation_loss=values["validation/loss"],
    )


def _train(folder: str, spec: str, steps: int, optimizer: Optimizer) -> None:
    options = TextTraining(
        run_dir=Path(folder), compress=spec, steps=steps, evaluate_every=steps, optimizer=optimizer
    )
    train(thinwire.init(), load_corpus((), options.shape.context), options)
