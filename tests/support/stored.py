"""The run whose checkpoints are kept in tests/checkpoints/stored/, and what it held at the time.

To store those of a release, with its `src` and then this `tests` on PYTHONPATH:

    python -m support.stored FOLDER
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import thinwire
from support.forked import Job

RANKS, SAVED_AT, END_OF_EPOCH = 2, 11, 16
RUNS = {
    "int4": ("int4", "AdamW"),
    "dgc": ("dgc:density=0.05", "SGD"),
    "thin": ("thin", "AdamW"),
    "auto-thin": ("auto", "AdamW"),
    "auto-dgc": ("auto", "SGD"),
}


class StoredRun:
    def __init__(self, name, folder):
        spec, kind = RUNS[name]
        torch.manual_seed(0)
        self.inputs = torch.randn(64, 24)
        self.net = nn.Sequential(nn.Linear(24, 48), nn.Tanh(), nn.Dropout(0.1), nn.Linear(48, 1))
        self.model = DistributedDataParallel(self.net)
        settings = {"momentum": 0.9} if kind == "SGD" else {}
        self.optimizer = getattr(torch.optim, kind)(self.net.parameters(), 0.01, **settings)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.98)
        self.wire = thinwire.compress(self.model, spec, optimizer=self.optimizer)
        self.loader = thinwire.DataLoader(range(64), 4, shuffle=True)
        parts = ("model", "optimizer", "schedule", "wire", "loader")
        self.saved = thinwire.Checkpoints(folder, **{part: getattr(self, part) for part in parts})

    def loss(self, model, indices):
        inputs = self.inputs[indices]
        return (model(inputs) - inputs[:, :1]).square().mean()

    def steps(self):
        """Train, and give each step's samples."""
        while True:
            for indices in self.loader:
                self.optimizer.zero_grad()
                self.loss(self.model, indices).backward()
                self.optimizer.step()
                self.schedule.step()
                yield indices

    def tensors(self):
        moments = self.optimizer.state_dict()["state"]
        held = {
            **{f"model/{key}": each for key, each in self.net.state_dict().items()},
            **{f"wire/{key}": each for key, each in self.wire.state_dict()["tensors"].items()},
            **{f"optimizer/{at}/{key}": v for at in moments for key, v in moments[at].items()},
            "rate": torch.tensor(self.schedule.get_last_lr()),
            "steps": torch.tensor(self.wire.stats().steps),
            "random": torch.get_rng_state(),
        }
        return {key: each.clone() for key, each in held.items() if each is not None}


def store(rank, name, folder):
    from support.network import Network

    with Network(50) if name.startswith("auto") else nullcontext():
        run = StoredRun(name, folder / name)
        steps = run.steps()
        for _ in range(SAVED_AT):
            next(steps)
        assert run.wire.stats().method == name.removeprefix("auto-")
        run.saved.save(SAVED_AT, score=0.5)
        held = run.tensors()
        held["rest"] = torch.cat([next(steps) for _ in range(SAVED_AT, END_OF_EPOCH)])
    safetensors.torch.save_file(held, folder / name / f"held-{rank}.safetensors")


if __name__ == "__main__":
    for each in RUNS:
        assert Job(RANKS, store, each, Path(sys.argv[1])).results
        Path(sys.argv[1], each, ".lock").unlink()
