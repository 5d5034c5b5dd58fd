"""`thinwire image train|evaluate`."""

import json

from thinwire.cli.parsing import choose_action, parse


def main(arguments: list[str]) -> int:
    return choose_action("image", arguments, {"train": _train, "evaluate": _evaluate})


def _train(arguments: list[str]) -> int:
    """Train a classifier on CIFAR, IDX files or image folders."""
    from thinwire.recipes.image.train import ImageTraining, prepare, train
    from thinwire.recipes.start import start

    options = parse(ImageTraining, "image train", arguments)
    return start(options, ["image", "train", *arguments], prepare, train)


def _evaluate(arguments: list[str]) -> int:
    """Score a trained classifier on held-out images."""
    from thinwire.recipes.image.evaluate import Evaluation, evaluate

    options = parse(Evaluation, "image evaluate", arguments)
    scores = evaluate(options)
    lines = (f"{name} {value:.4f}" for name, value in scores.items())
    print(json.dumps(scores) if options.json else "\n".join(lines))
    return 0
