"""An actor with all that it takes to build it again: for the samplers, and in the model's file."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinwire.recipes.robot.networks import Actor
from thinwire.recipes.robot.options import Environment
from thinwire.recipes.robot.settings import Layers, Settings
from thinwire.recipes.robot.spaces import Arrays, Spaces

RECIPE = "robot"


def details_of(environment: Environment, spaces: Spaces, settings: Settings) -> dict[str, Any]:
    parts: dict[str, Any] = {
        "environment": environment.without_secrets(),
        "spaces": spaces,
        "image": settings.actor_image,
        "main": settings.actor_main,
    }
    return {name: dataclasses.asdict(part) for name, part in parts.items()}


class Policy:
    def __init__(self, details: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        """Raises a LookupError, TypeError or ValueError if they do not make an actor."""
        self.spaces = Spaces.of(details["spaces"])
        with torch.device("meta"):
            self._actor = Actor(self.spaces, *(Layers.of(details[k]) for k in ("image", "main")))
        try:
            self._actor.load_state_dict({k: v.float() for k, v in weights.items()}, assign=True)
        except RuntimeError:
            raise ValueError("the weights do not fit the network") from None

    @torch.inference_mode()
    def __call__(self, observation: Arrays) -> NDArray[np.float32]:
        batch = {name: torch.from_numpy(part)[None] for name, part in observation.items()}
        return self._actor(batch)[0].numpy()
