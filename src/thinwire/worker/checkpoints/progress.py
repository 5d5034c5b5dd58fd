"""Note the end of each step, so that a close can tell whether it would still save that step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from thinwire.sync.params import Key
from thinwire.sync.wire import Wire
from thinwire.worker.checkpoints.fingerprints import Fingerprint, Sampler, are_alike
from thinwire.worker.checkpoints.objects import Objects


@dataclass(frozen=True)
class Unsaved:
    step: int
    score: float | None
    weights: Fingerprint
    positions: Mapping[str, Any]
    """Each loader's."""
    wires: list[Wire]
    """Held, since a model's wire may go before its `Checkpoints` does."""


class Progress:
    def __init__(self, objects: Objects) -> None:
        self._objects, self._sample = objects, Sampler()
        self.unsaved: Unsaved | None = None
        self._samplers: dict[str, Any] = {}
        """Each loader's, as its epoch began. It may be large, so it is read once an epoch."""

    def note(self, step: int, score: float | None) -> None:
        objects, earlier = self._objects, self.unsaved
        positions = {name: loader._loops.to_data() for name, loader in objects.loaders.items()}
        for name, loader in objects.loaders.items():
            if not earlier or earlier.positions[name]["epoch"] != positions[name]["epoch"]:
                self._samplers[name] = loader.state_dict()["sampler"]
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
        states = {name: loader.state_dict() for name, loader in self._objects.loaders.items()}
        for name, position in unsaved.positions.items():
            loops = self._objects.loaders[name]._loops
            has_ended = position["ended"] or not loops.current or loops.steps == loops.cut_at
            if states[name]["done"] or not has_ended:
                states[name] |= {**position, "sampler": self._samplers[name]}
        return states


def _is_flushed(wire: Wire) -> bool:
    tensors = wire.state_dict()["tensors"]
    own = {key: each for key, each in tensors.items() if key.startswith(Key.OWN)}
    return bool(own) and all(
        torch.equal(each, tensors[key.replace(Key.OWN, Key.SHARED, 1)].to(each.dtype))
        for key, each in own.items()
    )
