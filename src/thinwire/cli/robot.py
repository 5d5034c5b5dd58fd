"""`thinwire robot train|trainer|samplers|evaluate`."""

import json
from collections.abc import Iterator

from thinwire.cli.parsing import choose_action, parse
from thinwire.recipes.robot import commands
from thinwire.recipes.robot.options import SamplerOptions, TrainerOptions, TrainOptions
from thinwire.recipes.robot.stores.address import without_password
from thinwire.terminal import plain

_FOR_SAMPLERS = ("--samplers", "--train", "--sampler-timeout")


def main(arguments: list[str]) -> int:
    actions = {"train": _train, "trainer": _trainer, "samplers": _samplers, "evaluate": _evaluate}
    return choose_action("robot", list(map(without_password, arguments)), actions)


def _train(arguments: list[str]) -> int:
    """Start a trainer and its samplers on this machine, and supervise them."""
    options = parse(TrainOptions, "robot train", arguments)
    return commands.run_together(options, list(_for_the_trainer(arguments)))


def _trainer(arguments: list[str]) -> int:
    """Train on the episodes that samplers send."""
    return commands.run_trainer(parse(TrainerOptions, "robot trainer", arguments), arguments)


def _samplers(arguments: list[str]) -> int:
    """Play episodes for a trainer."""
    return commands.run_samplers(parse(SamplerOptions, "robot samplers", arguments))


def _evaluate(arguments: list[str]) -> int:
    """Run a trained policy on fixed seeds."""
    from thinwire.recipes.robot.evaluate import Evaluation, evaluate

    options = parse(Evaluation, "robot evaluate", arguments)
    results = evaluate(options)
    lines = (f"{k} {v:.4f}" if isinstance(v, float) else f"{k} {v}" for k, v in results.items())
    print(json.dumps(results) if options.json else plain("\n".join(lines)))
    return 0


def _for_the_trainer(arguments: list[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag.replace("_", "-") not in _FOR_SAMPLERS:
            yield word
        elif not equals:
            next(words)
