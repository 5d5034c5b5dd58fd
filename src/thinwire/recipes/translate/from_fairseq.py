"""Read the weights of an fconv checkpoint that fairseq wrote. None of its code is run."""

import argparse
import collections
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thinwire import ThinwireError
from thinwire.recipes.model_files import SavedModel
from thinwire.recipes.torch_files import read_torch_file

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

_METERS = ("AverageMeter", "TimeMeter", "StopwatchMeter")


class _Meter:
    """Stands in for the statistics that fairseq pickled up to 0.9."""


def read(path: Path) -> SavedModel:
    harmless: list[Any] = [argparse.Namespace, collections.defaultdict, dict]
    harmless += [(_Meter, f"fairseq.meters.{name}") for name in _METERS]
    whole = read_torch_file(path, harmless)
    try:
        theirs = _normed_by_outputs(whole["model"])
        weights = dict(_converted(*each) for each in theirs.items() if "version" not in each[0])
        output = weights.pop("decoder.vocabulary.weight", None)
        if output is not None and not torch.equal(output, weights["decoder.embedding.words"]):
            raise LookupError
        layers = {side: _layers(theirs, side) for side in ("encoder", "decoder")}
        shape = {
            "embedding": weights["encoder.embedding.words"].shape[1],
            "output_embedding": len(weights["decoder.last.bias"]),
            **layers,
            "without_attention": [
                number
                for number in range(len(layers["decoder"]))
                if f"decoder.layers.{number}.query.bias" not in weights
            ],
            "shares_embedding": output is not None,
        }
        task = _settings(whole, "task")
        dropout = _settings(whole, "model").get("dropout")
        languages = [task.get("source_lang"), task.get("target_lang")]
    except (AttributeError, LookupError, RuntimeError, TypeError):
        raise ThinwireError(f"{path} is not an fconv model for translation") from None
    return SavedModel(path, {"shape": shape, "languages": languages, "dropout": dropout}, weights)


def _settings(whole: dict[str, Any], group: str) -> dict[str, Any]:
    found = whole.get("args") or whole.get("cfg", {}).get(group) or {}
    return vars(found) if isinstance(found, argparse.Namespace) else found


def _normed_by_outputs(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The first releases normalised the decoder's convolutions along their width."""
    changed = {}
    for name, gain in theirs.items():
        if name.endswith("weight_g") and gain.dim() == 3 and gain.shape[2] == 1:
            direction = theirs[other := f"{name[:-1]}v"]
            changed[other] = direction * gain / direction.norm(dim=(1, 2), keepdim=True)
            changed[name] = changed[other].norm(dim=(0, 1))
    return {**theirs, **changed}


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
