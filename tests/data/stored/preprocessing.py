"""The calls whose results are in cache-format-1. Editing a function here loses its results.

To store more, run this in an empty folder, with thinwire at fa4567f and Python 3.11.
"""

import argparse
import dataclasses
import functools
import os
import random
import string
import sys
from math import sqrt
from pathlib import Path

import numpy as np

import thinwire

# Only the middle item is long enough to show the changes that tests make.
TEXTS = ["a", "bcdef", "g"]
FILES = ["a.txt", "bcdef.txt", "g.txt"]
FOLDERS = ["clips/a", "clips/bcdef", "clips/g"]
SCALE = 2

calls = []
args = argparse.Namespace(length=2)
length = 2


def write(name, text, time=1):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (time, time))


def write_inputs():
    for text, file, folder in zip(TEXTS, FILES, FOLDERS, strict=True):
        write(file, text)
        write(f"{folder}/frame", text)
    write("words", "old")
    write("own_helper.py", "def clean(text): return text[:2]")


def counted(text):
    calls.append(text)
    return text


@dataclasses.dataclass
class Encoder:
    offset: int

    def __call__(self, text):
        codes = [string.ascii_letters.index(each) * SCALE for each in counted(text)]
        return {"codes": np.array(codes) + self.offset, "size": sqrt(len(text))}


class Cutter:
    def __getitem__(self, text):
        return text[:2]


CUTTER = Cutter()


def drawn(text):
    return counted(text), random.random()


def logged(text):
    with Path("calls.log").open("a") as log:
        log.write(text)
    return counted(text)


def read(file):
    path = Path(counted(file))
    return path.read_text() if path.exists() else None


def frames(folder):
    return [each.read_text() for each in sorted(Path(counted(folder)).iterdir())]


def looked_up(text, path):
    return Path(path).read_text() if len(counted(text)) > 1 else text


def by_flag(text):
    return counted(text)[: args.length]


def by_global(text):
    return counted(text)[:length]


def by_argv(text):
    return counted(text)[: 2 if "--long" not in sys.argv else 4]


def by_helper(text):
    import own_helper

    return own_helper.clean(counted(text))


def by_special_method(text):
    return CUTTER[counted(text)]


def by_variable(text):
    return counted(text)[: int(os.getenv("LENGTH", "2"))]


def by_derived_path(text):
    return Path(f"{counted(text)}.txt").read_text()


# The function, the items and the settings.
CALLS = {
    "object": (Encoder(1), TEXTS, None),
    "random": (drawn, TEXTS, None),
    "log": (logged, TEXTS, None),
    "files": (read, FILES, None),
    "missing file": (read, ["a.txt", "later.txt", "g.txt"], None),
    "folders": (frames, FOLDERS, None),
    "file in settings": (functools.partial(looked_up, path="words"), TEXTS, "words"),
    "bound file": (functools.partial(looked_up, path="words"), TEXTS, None),
    "flag": (by_flag, TEXTS, None),
    "global": (by_global, TEXTS, None),
    "argv": (by_argv, TEXTS, None),
    "helper": (by_helper, TEXTS, None),
    "special method": (by_special_method, TEXTS, None),
    "variable": (by_variable, TEXTS, None),
    "derived path": (by_derived_path, TEXTS, None),
}

if __name__ == "__main__":
    write_inputs()
    sys.path.insert(0, ".")
    for function, items, settings in CALLS.values():
        thinwire.cached_map(function, items, "cache-format-1", settings=settings, workers=0)
