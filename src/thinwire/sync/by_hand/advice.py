"""The lines that a script must add and remove, in its own names."""

import linecache
import os
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from thinwire.sync.by_hand import script
from thinwire.sync.by_hand.script import Call, Line
from thinwire.sync.wire import wires_of


def to_compress(calls: list[Call], reduced: set[Tensor], trained: list[Tensor], spec: str) -> str:
    """For a script whose all-reduces hold the gradients of `reduced`, and perhaps of others."""
    # The same lines may serve a model that has yet to take a step, as in a GAN.
    left = reduced | {param for param in trained if param.requires_grad}
    left -= {param.tensor for wire in wires_of(nn.ParameterList(left)) for param in wire.params}
    modules, additions = script.variables(nn.Module), []
    while name := _holder_of_most(left, modules):
        params: set[Tensor] = set(modules[name].parameters())
        additions.append(f"thinwire.compress({name}, {spec!r}{_optimizers_of(params)})")
        left -= params
    caveat = ""
    if not additions:
        additions = [f"thinwire.compress(model, {spec!r}, optimizer=optimizer)"]
    elif left:
        caveat = f"\n{len(left)} more trained tensors are outside that, and must be moved into it."
    return (
        f"--compress has NO EFFECT on gradients that the script all-reduces by hand, at "
        f"{_places(calls)}. To compress them, add this before the training loop:\n"
        f"    import thinwire; {'; '.join(additions)}\n"
        f"backward() then leaves the ranks' mean in .grad, so {_removal(calls)}{caveat}"
    )


def to_remove(calls: list[Call], *, is_exchanging: bool) -> str:
    """For a script that all-reduces gradients which a wire has too."""
    duty = "backward() has already left the ranks' mean in .grad, so"
    if not is_exchanging:
        duty = "Run each step's last pass through the compressed model, outside no_sync(), and"
    return (
        f"the script all-reduces a compressed model's gradients by hand, at {_places(calls)}, "
        f"which sends them at full size. {duty} {_removal(calls)}"
    )


def _removal(calls: list[Call]) -> str:
    lines = sorted({line for call in calls for line in script.lines_serving(call)})
    quoted = "".join(f"\n    {_place(line)}: {linecache.getline(*line).rstrip()}" for line in lines)
    what = "the all-reduce from these lines" if script.does_more(quoted) else "these lines"
    return f"remove {what}, and any other division of .grad by the number of ranks:{quoted}"


def _places(calls: list[Call]) -> str:
    places = (" from ".join(map(_place, call[:2])) for call in calls)
    return " and ".join(dict.fromkeys(places))


def _place(line: Line) -> str:
    file = line.file.removeprefix(f"{Path.cwd()}{os.sep}")
    return f"{file}:{line.number}"


def _holder_of_most(params: set[Tensor], modules: dict[str, nn.Module]) -> str | None:
    counts = {name: len(params.intersection(each.parameters())) for name, each in modules.items()}
    return max(filter(counts.get, counts), key=counts.__getitem__, default=None)


def _optimizers_of(params: set[Tensor]) -> str:
    # Of two names for one, the last wins: a place in a list, and not the variable of a loop.
    names = {each: name for name, each in script.variables(Optimizer).items()}
    own = sorted(name for each, name in names.items() if params.intersection(script.held_by(each)))
    listed = ", ".join(own)
    return listed and f", optimizer={listed if len(own) == 1 else f'[{listed}]'}"
