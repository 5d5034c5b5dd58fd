"""The loaders whose states are stored here. Run under the release that wrote format 1, with
`tests` on the path and on one and on two ranks, it stores them and the batches that follow."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils import data

import thinwire
from support.datasets import Augmented, ByTokens, Numbers, Stream, plain, shaken
from thinwire import DataLoader

SIZE, EPOCHS = 14, 3


def with_generator():
    return data.RandomSampler(range(SIZE), True, generator=torch.Generator().manual_seed(5))


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(SIZE), 3, shuffle=True),
    "generator": lambda: DataLoader(Augmented(SIZE), 3, sampler=with_generator()),
    "by tokens": lambda: DataLoader(Numbers(SIZE), batch_sampler=ByTokens(SIZE)),
    "distributed": lambda: DataLoader(
        Numbers(SIZE), 3, sampler=data.DistributedSampler(range(SIZE))
    ),
    "stream": lambda: DataLoader(Stream(Numbers(SIZE)), 3, collate_fn=shaken),
    "own streams": lambda: DataLoader(Stream(range(dist.get_rank(), 2 * SIZE, 2)), 3),
    "split stream": lambda: DataLoader(
        Stream(Numbers(SIZE), True), 3, num_workers=2, multiprocessing_context="fork"
    ),
}


def loops(loader):
    return [plain(loader) for _ in range(loader.epoch, EPOCHS)]


if __name__ == "__main__":
    job, stored = thinwire.init(), {}
    for name, build in LOADERS.items():
        loader = build()
        list(loader)
        states = [loader.state_dict(), *(loader.state_dict() for _ in loader)]
        stored[name] = []
        for state in (states[0], states[1], states[-1]):
            (resumed := build()).load_state_dict(state)
            stored[name].append({"state": state, "loops": loops(resumed)})
    path = Path(__file__).with_name(f"rank-{job.rank}-of-{job.world_size}.json")
    path.write_text(json.dumps(stored, separators=(",", ":")) + "\n")
