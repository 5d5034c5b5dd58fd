"""`thinwire text train|sample`."""

from thinwire.cli.parsing import choose_action, parse
from thinwire.terminal import plain


def main(arguments: list[str]) -> int:
    return choose_action("text", arguments, {"train": _train, "sample": _sample})


def _train(arguments: list[str]) -> int:
    """Train a byte-level language model on text files."""
    from thinwire.recipes.start import start
    from thinwire.recipes.text.train import TextTraining, prepare, train

    options = parse(TextTraining, "text train", arguments)
    return start(options, ["text", "train", *arguments], prepare, train)


def _sample(arguments: list[str]) -> int:
    """Continue a prompt with a trained model."""
    from thinwire.recipes.text.sample import Sampling, sample

    for piece in sample(parse(Sampling, "text sample", arguments)):
        print(plain(piece), end="", flush=True)
    print()
    return 0
