"""Stand-in features for real annotations, to see the captioner learn without the real ones.

An event's rows are the mean of a fixed random vector for each of its words, and every row has
noise. The captions leak into the features by design, so this says nothing about seeing.

    python scripts/caption_synthetic.py ANNOTATIONS DURATIONS OUT [--dataset yc2]

`caption_control.py` makes the control.
"""

import argparse
import functools
import math
from pathlib import Path

import numpy as np

from thinwire.basics.randomness import derive_seed
from thinwire.recipes.caption.durations import Durations
from thinwire.recipes.caption.features import ENDINGS
from thinwire.recipes.caption.vocabulary import words_of
from thinwire.recipes.documents import read_json

WIDTHS = (128, 64)
NOISE = 0.5


@functools.cache
def vector_of(word):
    return np.random.default_rng(derive_seed("word", word)).standard_normal(sum(WIDTHS))


def write_features(annotations, durations, out):
    for video, entry in read_json(annotations)["database"].items():
        step = durations.seconds_per_row(video)
        size = (math.ceil(entry["duration"] / step), sum(WIDTHS))
        rows = np.random.default_rng(derive_seed("video", video)).normal(0, NOISE, size)
        for event in entry["annotations"]:
            start, end = (round(seconds / step) for seconds in event["segment"])
            rows[start:end] += np.mean([*map(vector_of, words_of(event["sentence"]))], axis=0)
        (folder := out / entry["subset"]).mkdir(parents=True, exist_ok=True)
        for ending, stream in zip(ENDINGS, np.hsplit(rows, WIDTHS[:1]), strict=True):
            np.save(folder / f"{video}{ending}", stream.astype(np.float32))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("annotations", "durations", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--dataset", choices=["anet", "yc2"], default="yc2")
    flags = parser.parse_args()
    write_features(flags.annotations, Durations(flags.durations, flags.dataset), flags.out)
