"""Read the weights in a `.t7` file of the original, and rebuild the words that it lacks.

Torch's restricted reader opens it, so nothing in the file is run.
"""

import dataclasses
import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from thinwire import ThinwireError, UsageError
from thinwire.recipes.caption import annotations
from thinwire.recipes.caption.model import MaskedTransformer
from thinwire.recipes.caption.original.tokens import tokens_of
from thinwire.recipes.caption.shape import Shape, Sizes
from thinwire.recipes.caption.vocabulary import Vocabulary
from thinwire.recipes.documents import read_json
from thinwire.recipes.model_files import SavedModel
from thinwire.recipes.torch_files import is_torch_file, read_torch_file

Weights = dict[str, Tensor]

_MARKERS = ("<unk>", "<pad>", "<init>", "<eos>")
_OUR_MARKERS = [1, 2, 3, 0]
_USED_OUTPUTS = [0, 2, 3]
_LEAST_COUNT = 5
_BATCH_NORM_EPSILON = 1e-5
_NAMES = {
    r"^rgb_emb": "encoder.streams.0",
    r"^flow_emb": "encoder.streams.1",
    r"^mask_model": "masker.network",
    r"^(cap_model|vis_emb)\.": "",
    r"^(decoder.*)\.attention": r"\1.to_rows",
    r"^(decoder.*)\.selfattn": r"\1.to_words",
    r"selfattn": "attention",
    r"feedforward": "feed_forward",
    r"layernorm\.gamma": "norm.weight",
    r"layernorm\.beta": "norm.bias",
    r"layer\.wq": "query",
    r"layer\.wk": "key_and_value",
    r"layer\.wo": "out",
    r"layer\.linear1": "widen",
    r"layer\.linear2": "narrow",
}


@dataclass(frozen=True, kw_only=True)
class Untold:
    """What a `.t7` file does not say, and the original takes from its flags."""

    dataset_file: Path
    sizes: Sizes
    mask: Literal["binary", "learned", "gated"]
    row_dropout: float


def is_torchs(path: Path) -> bool:
    """This recipe's own .t7 files are safetensors, where JSON follows a length."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    return is_torch_file(path) or (path.suffix == ".t7" and not is_safetensors)


def read(path: Path, untold: Untold) -> tuple[MaskedTransformer, Vocabulary, list[str]]:
    """With any remarks for the user."""
    theirs = _tensors(path)
    try:
        shape = _shape(theirs, untold)
        ours, rows = _converted(theirs, shape, untold), len(theirs["cap_model.decoder.out.bias"])
        has_learned_mask = bool(theirs["mask_model.1.running_mean"].any())
    except (LookupError, RuntimeError, TypeError) as error:
        raise ThinwireError(f"{path} is not a model of the original ({error!r:.200})") from None
    vocabulary = Vocabulary(words_in(untold.dataset_file), is_original=True)
    if len(vocabulary) != rows:
        raise UsageError(
            f"{path} has {rows:,} words, and the captions in {untold.dataset_file} give "
            f"{len(vocabulary):,}. The original saves no words, so --dataset-file must have all "
            "the training and validation captions that the model was trained with"
        )
    remarks = []
    if has_learned_mask != (shape.mask != "binary"):
        state = "a learned mask" if has_learned_mask else "no learned mask"
        remarks.append(f"{path} was trained with {state}, and the flags give a {shape.mask} one")
    with torch.device("meta"):
        model = MaskedTransformer(shape, rows)
    for name in model.state_dict():
        if name.endswith("num_batches_tracked"):  # Torch 0.4.0 had none.
            ours[name] = torch.tensor(0)
    SavedModel(path, {}, ours).load_into(model)
    return model, vocabulary, remarks


def words_in(dataset_file: Path) -> list[str]:
    """As torchtext orders them: by falling count, and then alphabetically."""
    counts = Counter[str]()
    for video, entry in annotations.database_of(read_json(dataset_file), dataset_file).items():
        if entry["subset"] in ("training", "validation"):
            try:
                for event in annotations.annotated_events(entry):
                    counts.update(tokens_of(event.sentence))
            except ThinwireError as error:
                raise ThinwireError(f"{dataset_file}, video {video}: {error}") from None
    words = (word for word, n in counts.items() if n >= _LEAST_COUNT and word not in _MARKERS)
    return sorted(words, key=lambda word: (-counts[word], word))


def _tensors(path: Path) -> Weights:
    content = read_torch_file(path)
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise ThinwireError(f"{path} does not hold weights, as the original's best_model.t7 does")
    return {str(name).removeprefix("module."): each.float() for name, each in content.items()}


def _shape(theirs: Weights, untold: Untold) -> Shape:
    def series(name: str) -> list[Tensor]:
        names = itertools.takewhile(theirs.__contains__, map(name.format, itertools.count()))
        return [theirs[each] for each in names]

    widening = series("vis_emb.encoder.layers.{}.feedforward.layer.linear1.weight")
    free = ["n_heads", "stride_factor", "max_sentence_len"]
    free += ["slide_window_size"] * (untold.mask == "binary")
    shape = Shape(
        d_model=theirs["cap_model.decoder.out.weight"].shape[1],
        d_hidden=len(widening[0]),
        n_layers=len(widening),
        slide_window_size=len(theirs["mask_model.3.bias"]),
        kernel_list=tuple(each.shape[2] for each in series("prop_out.{}.1.weight")),
        streams=tuple(theirs[f"{name}_emb.weight"].shape[1] for name in ("rgb", "flow")),
        mask=untold.mask,
        is_original=True,
    )
    given = {name: value for name in free if (value := getattr(untold.sizes, name)) is not None}
    (shape := dataclasses.replace(shape, **given)).check()
    if max(shape.kernel_list, default=math.inf) > shape.slide_window_size:
        raise UsageError(
            f"the model's anchors {shape.kernel_list} do not fit a window of "
            f"{shape.slide_window_size} rows"
        )
    return shape


def _converted(theirs: Weights, shape: Shape, untold: Untold) -> Weights:
    ours = _proposer(theirs, len(shape.kernel_list))
    # The captioner's encoder is the same one again, and the values go with the keys.
    skipped = ("prop_out", "cap_model.encoder", ".wv.", *["mask_model"] * (shape.mask == "binary"))
    for name, tensor in theirs.items():
        if any(part in name for part in skipped):
            continue
        if ".wk." in name:
            tensor = torch.cat([tensor, theirs[name.replace(".wk.", ".wv.")]])
        elif name.endswith("gamma"):  # Its norm divides by the unbiased deviation.
            tensor = tensor * math.sqrt(1 - 1 / shape.d_model)
        elif name.startswith(("rgb_emb", "flow_emb")):  # Its dropout scales when it is off.
            tensor = tensor * (1 - untold.row_dropout)
        elif name.startswith("cap_model.decoder.out"):
            tensor = torch.cat([tensor[_OUR_MARKERS], tensor[len(_MARKERS) :]])
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        ours[name] = tensor
    return ours


def _proposer(theirs: Weights, heads: int) -> Weights:
    """What a head's first norm does beyond the shared one goes into the two layers after it."""
    mean, variance = theirs["prop_out.0.0.running_mean"], theirs["prop_out.0.0.running_var"]
    ours = {"proposer.norm.running_mean": mean, "proposer.norm.running_var": variance}
    for number in range(heads):
        prefix = f"prop_out.{number}."
        head = {k.removeprefix(prefix): v for k, v in theirs.items() if k.startswith(prefix)}
        gain = head["0.weight"] * (head["0.running_var"] + _BATCH_NORM_EPSILON).rsqrt()
        shift = head["0.bias"] + gain * (mean - head["0.running_mean"])
        gain = gain * (variance + _BATCH_NORM_EPSILON).sqrt()
        head["2.running_mean"] = head["2.running_mean"] - shift * head["1.weight"].sum((1, 2))
        head["1.weight"] = head["1.weight"] * gain[:, None, None]
        head |= {name: head[name][_USED_OUTPUTS] for name in ("7.weight", "7.bias")}
        for name, tensor in head.items():
            layer, _, field = name.partition(".")
            if layer != "0":
                ours[f"proposer.heads.{number}.{int(layer) - 1}.{field}"] = tensor
    return ours
