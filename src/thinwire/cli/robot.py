"""`thinwire robot train|trainer|samplers|evaluate`."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from thinwire.cli.parsing import choose_action, parse
from thinwire.recipes.robot import commands
from thinwire.recipes.robot.options import SamplersCommand, TrainerOptions, TrainOptions
from thinwire.recipes.robot.stores.address import without_password
from thinwire.terminal import plain

if TYPE_CHECKING:
    from thinwire.recipes.robot.evaluate import Evaluation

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
    options = parse(SamplersCommand, "robot samplers", arguments)
    if not options.only_evaluates:
        return commands.run_samplers(options)
    from thinwire.recipes.robot.evaluate import Evaluation

    return _show_results(
        Evaluation(
            run=options.resume or options.tutorial.resume or options.run_dir,
            config=options.config,
            env=options.env,
            env_options=options.env_options,
            seed=options.seed,
        )
    )


def _evaluate(arguments: list[str]) -> int:
    """Run a trained policy on fixed seeds."""
    from thinwire.recipes.robot.evaluate import Evaluation

    return _show_results(parse(Evaluation, "robot evaluate", arguments))


def _show_results(options: "Evaluation") -> int:
    from thinwire.recipes.robot.evaluate import evaluate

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
