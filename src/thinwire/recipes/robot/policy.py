"""An actor with all that it takes to build it again: for the samplers, and in the model's file."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinwire.recipes.robot.environment import Environment
from thinwire.recipes.robot.networks import Actor
from thinwire.recipes.robot.settings import Layers, Settings, require_in_range, without_defaults
from thinwire.recipes.robot.spaces import Arrays, Spaces

RECIPE = "robot"


def details_of(environment: Environment, spaces: Spaces, settings: Settings) -> dict[str, Any]:
    return {
        "environment": dataclasses.asdict(environment.without_secrets()),
        "spaces": without_defaults(spaces.observed),
        "image": without_defaults(settings.actor_image),
        "main": without_defaults(settings.actor_main),
        "history_len": settings.history_len,
    }


def empty_actor(details: Mapping[str, Any]) -> Actor:
    image, main = (Layers.of(details[part]) for part in ("image", "main"))
    with torch.device("meta"):
        return Actor(Spaces.of(details["spaces"]), image, main, _history_len_in(details)).eval()


def _history_len_in(details: Mapping[str, Any]) -> int:
    history_len = operator.index(details.get("history_len", 1))
    require_in_range("history_len", history_len, "the model's history_len")
    return history_len


class Policy:
    def __init__(self, details: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
        """Raises a LookupError, TypeError or ValueError if they do not make an actor."""
        self.spaces, self._history_len = Spaces.of(details["spaces"]), _history_len_in(details)
        self._actor = empty_actor(details)
        try:
            self._actor.load_state_dict({k: v.float() for k, v in weights.items()}, assign=True)
        except RuntimeError:
            raise ValueError("the weights do not fit the network") from None
        if not all(each.isfinite().all() for each in weights.values()):
            raise ValueError("the weights are not finite")

    @torch.inference_mode()
    def __call__(self, seen: Sequence[Arrays]) -> NDArray[np.float32]:
        """The action after an episode's observations so far."""
        batch = {}
        for name in self.spaces.parts:
            frames = [each[name] for each in seen[-self._history_len :]]
            blanks = [np.zeros_like(frames[0])] * (self._history_len - len(frames))
            batch[name] = torch.from_numpy(np.concatenate(blanks + frames))[None]
        return self._actor(batch)[0].numpy()
