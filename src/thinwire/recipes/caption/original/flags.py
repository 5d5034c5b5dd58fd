"""The original's flags that have no effect here. Each that is given gets a line that says why."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from thinwire.recipes.options import MaybeFloat, MaybeInt

_Text = Annotated[str | None, arg(metavar="TEXT")]

_START = ("--start_from", "--start-from")
_UNUSED = "the original does not use it either"
_CACHED = "matched anchors are always cached, in the run folder"
_REASONS = {
    **{
        name.format(split): _CACHED
        for name in ("save_{}_samplelist", "load_{}_samplelist", "{}_samplelist_path")
        for split in ("train", "valid")
    },
    "dist_backend": "the back end is chosen by the ranks' devices",
    "enable_visdom": "the curves are in the run folder, for TensorBoard and `thinwire report`",
    "densecap_eval_file": "the scorer is built in, and --scorer 2017 is the one for the paper",
    "num_workers": "features are read as they are needed",
    "attn_dropout": "nothing is dropped in a test",
    "cap_dropout": "nothing is dropped in a test",
}


def without_empty_start(arguments: list[str]) -> list[str]:
    """Scripts pass `--start_from "$model"`, and the original takes an empty one for none."""
    kept: list[str] = []
    for word in arguments:
        if not word and kept and kept[-1] in _START:
            kept.pop()
        elif not (word.endswith("=") and word[:-1] in _START):
            kept.append(word)
    return kept


@dataclass(frozen=True, kw_only=True)
class _Ignored:
    image_feat_size: MaybeInt = None
    vis_emb_dropout: MaybeFloat = None

    @property
    def remarks(self) -> list[str]:
        flags: dict[str, list[str]] = {}
        for name, value in dataclasses.asdict(self).items():
            if value is not None and value is not False:
                flags.setdefault(_REASONS.get(name, _UNUSED), []).append(f"--{name}")
        return [f"no effect from {', '.join(names)}: {why}" for why, names in flags.items()]


@dataclass(frozen=True, kw_only=True)
class IgnoredInTraining(_Ignored):
    """The original's flags that have no effect."""

    save_train_samplelist: bool = False
    load_train_samplelist: bool = False
    train_samplelist_path: _Text = None
    save_valid_samplelist: bool = False
    load_valid_samplelist: bool = False
    valid_samplelist_path: _Text = None
    dist_backend: _Text = None
    enable_visdom: bool = False
    loss_alpha_r: MaybeFloat = None
    losses_log_every: MaybeInt = None


@dataclass(frozen=True, kw_only=True)
class IgnoredInTesting(_Ignored):
    """The original's flags that have no effect."""

    densecap_eval_file: _Text = None
    num_workers: MaybeInt = None
    attn_dropout: MaybeFloat = None
    cap_dropout: MaybeFloat = None
    min_prop_num: MaybeInt = None
