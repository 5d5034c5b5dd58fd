"""Note the end of each step, so that a close can tell whether it would still save that step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from thinwire.sync.params import Key
from thinwire.sync.wire import Wire
from thinwire.worker.checkpoints.state.fingerprints import Fingerprint, Sampler, are_alike
from thinwire.worker.checkpoints.state.objects import Objects


@dataclass(frozen=True)
class Unsaved:
    step: int
    score: float | None
    weights: Fingerprint
    positions: Mapping[str, Any]
    """Each loader's."""
    wires: list[Wire]
    """Held, since a model's wire may go before its `Checkpoints` does."""


class LastStep:
    def __init__(self, objects: Objects) -> None:
        self._objects, self._sample = objects, Sampler()
        self.unsaved: Unsaved | None = None
        self._samplers: dict[str, Any] = {}
        """Each loader's, as its epoch began. It may be large, so it is read once an epoch."""

    def note(self, step: int, score: float | None) -> None:
        objects, earlier = self._objects, self.unsaved
        positions = {name: each.loops.to_data() for name, each in objects.pipelines.items()}
        for name, pipeline in objects.pipelines.items():
            if not earlier or earlier.positions[name]["epoch"] != positions[name]["epoch"]:
                self._samplers[name] = pipeline.state()["sampler"]
        self.unsaved = Unsaved(
            step,
            score,
            self._sample(objects.parameters()),
            positions,
            earlier.wires if earlier else objects.wires.live(),
        )

    def were_weights_edited(self, unsaved: Unsaved) -> bool:
        """Since that step, as when an average is copied in. A flush is no edit."""
        if are_alike(unsaved.weights, self._sample(self._objects.parameters())):
            return False
        wires = self._objects.wires.live()
        return not (wires and all(map(_is_flushed, wires)))

    def loader_states(self, unsaved: Unsaved) -> dict[str, Any]:
        """As at that step, since a loop that breaks may have taken a batch that it never used.

        One that has ended its epoch has also done what follows, such as to step a scheduler. It
        may have ended some batches after that step, or where the script always leaves it.
        """
        states = {name: self._objects.named[name].state_dict() for name in unsaved.positions}
        for name, position in unsaved.positions.items():
            has_ended = position["ended"] or self._objects.pipelines[name].loops.is_between_epochs
            if states[name]["done"] or not has_ended:
                states[name] |= {**position, "sampler": self._samplers[name]}
        return states


def _is_flushed(wire: Wire) -> bool:
    states = (param.saved() for param in wire.params if Key.SHARED in param.state)
    return wire.traits.keeps_weights_apart and all(
        torch.equal(each[Key.OWN], each[Key.SHARED].to(each[Key.OWN].dtype)) for each in states
    )
