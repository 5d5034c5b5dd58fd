"""The actor in a `.pth` checkpoint of the catalyst-rl tutorial."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire import ThinwireError, UsageError
from thinwire.recipes.reading import require_fetched
from thinwire.recipes.robot.options import Environment
from thinwire.recipes.robot.policy import Policy, details_of, empty_actor
from thinwire.recipes.robot.settings import settings_for
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.torch_files import read_torch_file

_IN_OUR_ORDER = ("state_net.image_net.", "state_net.main_net.", "head_net.")


def read_policy(
    path: Path, environment: Environment, spaces: Spaces, given: Mapping[str, Any]
) -> Policy:
    """The file does not describe its networks, so `given` has the settings of its config."""
    theirs = _tensors(path)
    details = details_of(environment, spaces, settings_for(spaces, {**given, "teacher": False}))
    ours = empty_actor(details).state_dict()
    have, want = ([tuple(each.shape) for each in side] for side in (theirs, ours.values()))
    if have != want:
        pairs = zip([*have, None], [*want, None], strict=False)
        found, expected = next(pair for pair in pairs if pair[0] != pair[1])
        raise UsageError(
            f"{path} does not fit the actor for {environment}: it has a tensor of shape {found} "
            f"in place of {expected}. Give the --config and the pictures' size that it trained with"
        )
    theirs[0] = theirs[0] * 255  # Its pixels run to 255, and ours to 1.
    return Policy(details, dict(zip(ours, theirs, strict=True)))


def _tensors(path: Path) -> list[Tensor]:
    if not path.is_file():
        raise UsageError(f"there is no checkpoint at {path}")
    with path.open("rb") as file:
        require_fetched(path, file.read(64))
    content = read_torch_file(path, _numpy_numbers())
    actor = content.get("actor_state_dict") if isinstance(content, dict) else None
    if not (isinstance(actor, dict) and all(map(torch.is_tensor, actor.values()))):
        raise ThinwireError(f"{path} has no actor_state_dict, as catalyst-rl's checkpoints have")
    return [
        tensor.float()
        for part in _IN_OUR_ORDER
        for name, tensor in actor.items()
        if str(name).startswith(part)
    ]


def _numpy_numbers() -> list[Any]:
    """Its validating samplers save their rewards beside the actor."""
    scalar = np.float64().__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [*names, np.dtype, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8"))]
