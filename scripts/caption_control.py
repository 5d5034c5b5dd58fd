"""Copy a folder of features with the rows shuffled among each subset's videos.

Every video keeps its length, so a model can still learn where events tend to lie and what captions
tend to say, but nothing from the features.

    python scripts/caption_control.py FEATURES OUT
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

from thinwire.recipes.caption.features import ENDINGS


def write_shuffled(features, out):
    shutil.copytree(features, out)
    for folder in sorted({file.parent for file in out.rglob(f"*{ENDINGS[0]}")}):
        for ending in ENDINGS:
            if streams := {file: np.load(file) for file in sorted(folder.glob(f"*{ending}"))}:
                rows = np.random.default_rng(0).permutation(np.concatenate([*streams.values()]))
                for file, stream in streams.items():
                    own, rows = np.split(rows, [len(stream)])
                    np.save(file, own)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("features", type=Path)
    parser.add_argument("out", type=Path)
    write_shuffled(**vars(parser.parse_args()))
