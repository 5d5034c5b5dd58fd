"""A small captioning dataset in the original's layout, where each event's rows name its dish."""

import json
from pathlib import Path

import numpy as np

from support.commands import in_process

DISHES = ["rice", "beans", "soup", "bread"]
TINY = [
    *("--preset", "small", "--d_model", "32", "--d_hidden", "32", "--n_layers", "1"),
    *("--slide_window_size", "32", "--max_sentence_len", "6", "--batch_size", "8"),
]
CONFIG = """\
# dataset specific settings
dataset: "yc2"
dataset_file: "./annotations.json"
feature_root: "features"
densecap_references: ["./references.json"]
dur_file: "./durations.csv"
kernel_list: [3, 5, 7, 9, 13]
"""


def write_dataset(sizes=(8, 3)):
    """Two videos in three are longer than the tiny model's window."""
    rng, database = np.random.default_rng(0), {}
    for subset, size in zip(("training", "validation"), sizes, strict=True):
        Path("features", subset).mkdir(parents=True)
        for number in range(size):
            rows, events, start = rng.normal(0, 0.2, ((28, 50, 90)[number % 3], 12)), [], 0
            while (start := start + rng.integers(2, 9)) + 12 <= len(rows):
                end, dish = start + rng.integers(4, 13), rng.integers(len(DISHES))
                rows[start:end, dish::4] += 2
                events.append(
                    {"segment": [start / 2, end / 2], "sentence": f"Cook {DISHES[dish]}."}
                )
                start = end
            name = f"{subset[0]}{number}"
            database[name] = {"subset": subset, "duration": len(rows) / 2, "annotations": events}
            for ending, stream in zip(("resnet", "bn"), np.hsplit(rows, [8]), strict=True):
                np.save(f"features/{subset}/{name}_{ending}.npy", stream.astype(np.float32))
    references = {
        f"v_{name}": {
            "timestamps": [event["segment"] for event in entry["annotations"]],
            "sentences": [event["sentence"] for event in entry["annotations"]],
        }
        for name, entry in database.items()
        if entry["subset"] == "validation"
    }
    write_json("annotations.json", {"database": database})
    write_json("references.json", references)
    lines = (f"{name},{e['duration']},{e['duration'] * 30:.0f}\n" for name, e in database.items())
    Path("durations.csv").write_text("".join(lines))
    Path("yc2.yml").write_text(CONFIG)


def write_json(name, content):
    Path(name).write_text(json.dumps(content))
    return name


def read_json(name):
    return json.loads(Path(name).read_text())


def caption(*arguments, status=0):
    return in_process("caption", *arguments, status=status)


def train(*flags, status=0):
    return caption("train", "--cfgs_file", "yc2.yml", *TINY, *flags, status=status)
