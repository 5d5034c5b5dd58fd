"""A toy language pair: the numbers in German, and the same in English from last to first."""

import random
from pathlib import Path

from support.commands import in_process

GERMAN = ["eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht"]
ENGLISH = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
TINY = [
    *("--encoder-layers", "[(32, 3)] * 2", "--decoder-layers", "[(32, 3)] + [(48, 1)]"),
    *("--encoder-embed-dim", "32", "--decoder-out-embed-dim", "24"),
]
PREFIXES = ["--trainpref", "train", "--validpref", "valid", "--testpref", "test"]


def write_texts(sizes=(400, 40, 30)):
    chance = random.Random(0)
    for split, size in zip(("train", "valid", "test"), sizes, strict=True):
        numbers = [chance.choices(range(8), k=chance.randint(2, 6)) for _ in range(size)]
        for language, words, step in (("de", GERMAN, 1), ("en", ENGLISH, -1)):
            lines = (" ".join(words[n] for n in each[::step]) + "\n" for each in numbers)
            Path(f"{split}.{language}").write_text("".join(lines), encoding="utf-8")


def translate(*arguments, status=0):
    return in_process("translate", *arguments, status=status)


def preprocess(*flags, prefixes=PREFIXES, status=0):
    flags = ("-s", "de", "-t", "en", "--workers", "1", *prefixes, *flags)
    return translate("preprocess", *flags, status=status)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def replace_line(name, number, line):
    lines = Path(name).read_bytes().split(b"\n")
    lines[number - 1] = line
    Path(name).write_bytes(b"\n".join(lines))
