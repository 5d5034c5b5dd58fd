"""`thinwire text train|sample`."""

import functools

from thinwire.cli.parsing import choose_action, parse
from thinwire.terminal import plain


def main(arguments: list[str]) -> int:
    return choose_action("text", arguments, {"train": _train, "sample": _sample})


def _train(arguments: list[str]) -> int:
    """Train a byte-level language model on text files."""
    from thinwire.recipes.start import start
    from thinwire.recipes.text.corpus import load_corpus
    from thinwire.recipes.text.train import TextTraining, train

    options = parse(TextTraining, "text train", arguments)
    load = functools.partial(load_corpus, options.files, options.shape.context)
    return start(options, ["text", "train", *arguments], load, train)


def _sample(arguments: list[str]) -> int:
    """Continue a prompt with a trained model."""
    from thinwire.recipes.text.sample import Sampling, sample

    for piece in sample(parse(Sampling, "text sample", arguments)):
        print(plain(piece), end="", flush=True)
    print()
    return 0
