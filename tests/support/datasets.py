"""Small datasets, sound and faulty. They are here so that a spawned worker can import them."""

import ctypes
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from thinwire import UsageError
from thinwire.comm.control import gather


class Numbers(Dataset):
    """`faults` maps an index to what goes wrong there. A fault that ends in `once` then heals."""

    def __init__(self, count, faults=None):
        self.count, self.faults, self.folder = count, faults or {}, Path.cwd()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        fault = self.faults.get(index, "")
        if fault and not (fault.endswith("once") and (self.folder / f"met-{index}").exists()):
            with (self.folder / f"met-{index}").open("a") as file:
                file.write("x")
            misbehave(fault, index)
        return index


def misbehave(fault, index):
    if fault.startswith("raise"):
        raise KeyError(f"no entry {index}")
    if fault.startswith("segfault"):
        ctypes.string_at(0)
    if fault.startswith("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault.startswith("exit"):
        os._exit(3)
    if fault.startswith("block"):
        time.sleep(600)


class Augmented(Numbers):
    def __getitem__(self, index):
        noise = [torch.rand(()).item(), np.random.rand(), random.random()]
        return super().__getitem__(index), torch.tensor(noise)


class Stream(IterableDataset):
    """`splits` says whether it divides itself between workers."""

    def __init__(self, items, splits=False):
        self.items, self.splits = items, splits

    def __iter__(self):
        info = get_worker_info() if self.splits else None
        for index in (
            range(len(self.items))[info.id :: info.num_workers] if info else range(len(self.items))
        ):
            yield self.items[index]


class ByTokens:
    """A batch sampler as people write them: no length, and a list that it shuffles in place."""

    def __init__(self, count):
        self.order = list(range(count))

    def __iter__(self):
        random.shuffle(self.order)
        batch = []
        for index in self.order:
            batch.append(index)
            if sum(each % 5 + 1 for each in batch) >= 8:
                yield batch
                batch = []
        if batch:
            yield batch


def indices(batches):
    return [
        i for batch in batches for i in (batch[0] if isinstance(batch, list) else batch).tolist()
    ]


def plain(batches):
    return [[part.tolist() for part in b] if isinstance(b, list) else b.tolist() for b in batches]


def on_all(batches):
    """Each rank's number of steps, and the samples of all ranks."""
    shares = gather(plain(batches))
    return [len(share) for share in shares], sorted(i for s in shares for b in s for i in b)


def complaint(batches):
    try:
        list(batches)
    except UsageError as error:
        return str(error)
    return ""


def shaken(samples):
    """A collate_fn that draws random numbers."""
    return torch.tensor(samples) + torch.rand(())
