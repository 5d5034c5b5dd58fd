"""`thinwire demo`."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from thinwire.bench import links
from thinwire.cli.parsing import parse
from thinwire.recipes.options import require_positive
from thinwire.terminal import in_bytes, say, table


@dataclass(frozen=True, kw_only=True)
class Demo:
    """Train a small language model on two ranks over an emulated link, dense and compressed."""

    link: Annotated[str, arg(metavar="SPEED")] = "100mbit"
    """The link's speed."""
    delay: Annotated[str | None, arg(metavar="TIME")] = None
    """Time to add to each round trip, such as 40ms."""
    compress: Annotated[str, arg(metavar="SPEC")] = "int4"
    """The method to set against dense training."""
    steps: int = 250
    """Training steps in each run."""


def main(arguments: list[str]) -> int:
    demo = parse(Demo, "demo", arguments)
    rate, delay = links.parse_rate(demo.link), links.parse_delay(demo.delay)
    require_positive(demo, "steps")
    from thinwire.bench.demo import train_text
    from thinwire.sync.spec import families, parse_method

    needs_sgd = "dgc" in families(str(parse_method(demo.compress)))
    with ExitStack() as stack:
        try:
            hosts = stack.enter_context(links.emulated(2, rate, delay))
            setting = links.describe(demo.link, demo.delay)
        except links.CannotEmulate as error:
            say(
                f"links cannot be emulated here: {error}. Running on loopback, where compression "
                "saves bytes but no time.",
                "warning",
            )
            hosts, setting = links.on_loopback(2), "loopback"
        results = []
        for spec in ("dense", demo.compress):
            print(f"\n{spec}, over {setting}:", flush=True)
            results.append(train_text(hosts, spec, demo.steps, "sgd" if needs_sgd else "adamw"))

    dense, compressed = results
    rows = [
        [each.spec, f"{each.seconds:.1f} s", in_bytes(each.bytes), f"{each.validation_loss:.3f}"]
        for each in results
    ]
    print(f"\n{demo.steps} steps on 2 ranks over {setting}, on {compressed.kernels} kernels:\n")
    print(table(["method", "time", "bytes sent", "validation loss"], rows))
    print(
        f"\n{demo.compress} ran at {dense.seconds / compressed.seconds:.1f}× the speed, with "
        f"{dense.bytes / compressed.bytes:.1f}× fewer bytes."
    )
    return 0
