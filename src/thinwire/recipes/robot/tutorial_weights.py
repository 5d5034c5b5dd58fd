"""The actor in a `.pth` checkpoint of the catalyst-rl tutorial."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire import ThinwireError, UsageError
from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.policy import Policy, details_of, empty_actor
from thinwire.recipes.robot.settings import Layers, settings_for
from thinwire.recipes.robot.spaces import Spaces
from thinwire.recipes.torch_files import is_torch_file, read_torch_file

_IMAGE_NET = "state_net.image_net."
_IN_OUR_ORDER = (_IMAGE_NET, "state_net.main_net.", "head_net.")


def is_checkpoint(path: Path) -> bool:
    return path.is_file() and (is_torch_file(path) or path.suffix == ".pth")


def read_policy(
    path: Path, environment: Environment, spaces: Spaces, given: Mapping[str, Any]
) -> Policy:
    """The file does not describe its networks, so `given` has the settings of its config."""
    theirs = _actor_in(path)
    if "actor_image" not in given:
        raise UsageError(f"{path} does not describe its layers: give the --config that has them")
    details = details_of(environment, spaces, settings_for(spaces, {**given, "teacher": False}))
    ours = empty_actor(details).state_dict()
    if misfit := _misfit(theirs, ours, given["actor_image"]):
        raise UsageError(
            f"{path} does not fit the actor for {environment}: {misfit}. Give the --config and the "
            "pictures' size that it was trained with"
        )
    first, *rest = theirs.values()
    try:  # Its pixels run to 255, and ours to 1.
        return Policy(details, dict(zip(ours, [first * 255, *rest], strict=True)))
    except ValueError as error:
        raise ThinwireError(f"{path} cannot be played: {error}") from None


def _misfit(theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor], image: Layers) -> str | None:
    block = 3 + image.norm + image.dropout  # A convolution, an activation and a pool at least.
    for number in range(len(image.widths)):
        if (name := f"{_IMAGE_NET}{number * block}.weight") not in theirs:
            return f"it has no {name}"
    for (name, tensor), wanted in zip(theirs.items(), ours.values(), strict=False):
        if tensor.shape != wanted.shape:
            return f"its {name} is {tuple(tensor.shape)}, and not {tuple(wanted.shape)}"
    return None if len(theirs) == len(ours) else f"it has {len(theirs)} tensors, not {len(ours)}"


def _actor_in(path: Path) -> dict[str, Tensor]:
    content = read_torch_file(path, _numpy_arrays())
    try:
        actor = {
            name.removeprefix("module."): torch.tensor(np.asarray(values, np.float32))
            for name, values in content["actor_state_dict"].items()
        }
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise ThinwireError(f"{path} has no actor_state_dict, as catalyst-rl's files do") from None
    return {name: actor[name] for part in _IN_OUR_ORDER for name in actor if name.startswith(part)}


def _numpy_arrays() -> list[Any]:
    """The trainer saves tensors, but `best.pth` and `last.pth` hold arrays and their rewards."""
    makers: list[Any] = [each.__reduce__()[0] for each in (np.float64(), np.empty(0))]
    named = [
        (maker, f"numpy.{core}.multiarray.{maker.__name__}")
        for maker in makers
        for core in ("core", "_core")
    ]
    return [*named, np.ndarray, np.dtype, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8"))]
