"""Read the weights of an fconv checkpoint that fairseq wrote. None of its code is run."""

import argparse
import collections
import re
from pathlib import Path

import torch
from torch import Tensor

from thinwire import ThinwireError
from thinwire.recipes.model_files import SavedModel

_NAMES = {
    r"embed_tokens\.weight": "embedding.words",
    r"embed_positions\.weight": "embedding.positions",
    r"fc1": "first",
    r"fc2": "last",
    r"fc3": "vocabulary",
    r"projections\.(\d+)": r"layers.\1.shortcut",
    r"convolutions\.(\d+)": r"layers.\1.convolution",
    r"attention\.(\d+)\.in_projection": r"layers.\1.query",
    r"attention\.(\d+)\.out_projection": r"layers.\1.answer",
    r"weight_v": "direction",
    r"weight_g": "gain",
}


def read(path: Path) -> SavedModel:
    try:
        with torch.serialization.safe_globals([argparse.Namespace, collections.defaultdict]):
            theirs = torch.load(path, "cpu", weights_only=True)["model"]
    except Exception as error:  # A damaged pickle fails in many ways.
        needed = re.search(r"GLOBAL (\S+)", str(error))
        reason = f"it would run {needed[1]}" if needed else "it is cut short, or is not fairseq's"
        raise ThinwireError(f"{path} cannot be read: {reason}") from None
    try:
        weights = dict(_converted(*each) for each in theirs.items() if "version" not in each[0])
        shape = {
            "embedding": weights["encoder.embedding.words"].shape[1],
            "output_embedding": weights["decoder.vocabulary.direction"].shape[1],
            **{side: _layers(theirs, side) for side in ("encoder", "decoder")},
        }
    except (AttributeError, LookupError, TypeError):
        raise ThinwireError(
            f"{path} is not an fconv model with an output layer of its own"
        ) from None
    return SavedModel(path, {"shape": shape}, weights)


def _converted(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    for pattern, ours in _NAMES.items():
        name = re.sub(pattern, ours, name)
    if name.endswith("gain"):
        return name, tensor.flatten()
    # Its convolutions are width by inputs by outputs.
    return name, tensor.flatten(0, 1).T.contiguous() if tensor.dim() == 3 else tensor


def _layers(theirs: dict[str, Tensor], side: str) -> list[tuple[int, int]]:
    layers: list[tuple[int, int]] = []
    while (weight := theirs.get(f"{side}.convolutions.{len(layers)}.weight_v")) is not None:
        layers.append((weight.shape[2] // 2, weight.shape[0]))
    return layers
