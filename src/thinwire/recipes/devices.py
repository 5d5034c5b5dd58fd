"""The device for a command that runs in one process."""

import torch

from thinwire import UsageError


def choose_device(*, needs_gpu: bool = False) -> torch.device:
    if needs_gpu and not torch.cuda.is_available():
        raise UsageError("torch sees no GPU. Leave out --cuda, or ask `thinwire doctor` why")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
