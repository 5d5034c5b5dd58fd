"""`thinwire translate preprocess|train|generate|interactive|score`."""

import functools
import os
from collections.abc import Iterable

from thinwire.cli.parsing import choose_action, parse
from thinwire.terminal import plain

_SYNONYMS = {"--fp16": "--precision=fp16", "--bf16": "--precision=bf16"}
_parse = functools.partial(parse, imitating="fairseq")


def main(arguments: list[str]) -> int:
    actions = {
        "preprocess": _preprocess,
        "train": _train,
        "generate": _generate,
        "interactive": _interactive,
        "score": _score,
    }
    return choose_action("translate", arguments, actions)


def _preprocess(arguments: list[str]) -> int:
    """Build dictionaries, and store aligned text as ids."""
    from thinwire.recipes.translate.preprocess import Preprocessing, preprocess

    preprocess(_parse(Preprocessing, "translate preprocess", arguments))
    return 0


def _train(arguments: list[str]) -> int:
    """Train a convolutional translation model."""
    from thinwire.recipes.start import start
    from thinwire.recipes.translate.options import TranslationTraining
    from thinwire.recipes.translate.train import prepare, train

    arguments = [_SYNONYMS.get(each, each) for each in arguments]
    options = _parse(TranslationTraining, "translate train", arguments)
    if options.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return start(options, ["translate", "train", *arguments], prepare, train)


def _generate(arguments: list[str]) -> int:
    """Translate a split, and score it."""
    from thinwire.recipes.translate.generate import Generating, generate

    return _print(generate(_parse(Generating, "translate generate", arguments)))


def _interactive(arguments: list[str]) -> int:
    """Translate standard input."""
    from thinwire.recipes.translate.generate import Interactive, interactive

    return _print(interactive(_parse(Interactive, "translate interactive", arguments)))


def _score(arguments: list[str]) -> int:
    """Print the BLEU of a file of translations."""
    from thinwire.recipes.translate.bleu import Scoring, score

    return _print(score(_parse(Scoring, "translate score", arguments)))


def _print(lines: Iterable[str]) -> int:
    for line in lines:
        print(plain(line), flush=True)
    return 0
